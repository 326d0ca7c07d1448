"""The workloads. Each has a default size, and overrides that make it ten times as large."""

from typing import NamedTuple

STEP_CPU, DELTA_CPU = "CPU ms per step", "CPU µs per delta"
STARTUP_TIME, WALL_TIME = "s to first answer", "s"
PEAK_MEMORY, DISK_USAGE = "peak MB", "kB per run"
WARM_UP_PROMPT = "Warm up."
DEFAULT_TARGET = 2.5


class Workload(NamedTuple):
    targets: dict  # For each metric, the target ratio of the best peer's value to loopwright's.
    large_overrides: dict
    step_count: int = 9
    run_count: int = 30
    concurrent: bool = False
    calls_per_step: int = 1
    delta_count: int = 1
    delay_ms: int = 0
    tool_delays_ms: tuple = (0,)
    tool_count: int = 10
    result_kb: int = 1
    protocol: str = "anthropic"
    store: str = ""
    history_length: int = 0
    features: frozenset = frozenset()
    leading_peers: tuple = ("bare_sdk",)  # The best in a full race. `--quick` runs only these.

    def __contains__(self, feature):
        return feature in self.features


def build_workload(*features, **overrides):
    defaults = Workload(
        {STEP_CPU: DEFAULT_TARGET}, {"step_count": 99, "run_count": 3}, features=frozenset(features)
    )
    return defaults._replace(**overrides)


def get_workload(name, size):
    workload = WORKLOADS[name]
    return workload._replace(**workload.large_overrides) if size == "large" else workload


STREAMING = {
    "step_count": 0,
    "run_count": 5,
    "delta_count": 2000,
    "large_overrides": {"delta_count": 20_000, "run_count": 1},
}
DURABLE_SIZES = {"step_count": 99, "run_count": 1, "large_overrides": {"step_count": 999}}
AGNO, OPENAI_AGENTS = ("agno",), ("openai_agents",)

CORE_WORKLOADS = {
    "cold": Workload(
        {STARTUP_TIME: 4},
        {"tool_count": 100},
        step_count=1,
        run_count=0,
        leading_peers=OPENAI_AGENTS,
    ),
    "short": build_workload(targets={STEP_CPU: 4}),
    "long": Workload({STEP_CPU: 9}, {"step_count": 1999}, step_count=199, run_count=1),
    "stream": build_workload("stream", targets={DELTA_CPU: 15}, **STREAMING),
    "concurrent": Workload(
        {WALL_TIME: 5, PEAK_MEMORY: 2},
        {"run_count": 5000},
        step_count=4,
        run_count=500,
        concurrent=True,
        delay_ms=100,
    ),
    "durable": Workload(
        {STEP_CPU: 7, DISK_USAGE: 1},
        store="sqlite",
        leading_peers=AGNO + OPENAI_AGENTS,
        **DURABLE_SIZES,
    ),
    "overlap": build_workload(
        "stream",
        targets={WALL_TIME: 1.5},
        large_overrides={"step_count": 30},
        step_count=3,
        run_count=1,
        calls_per_step=4,
        delay_ms=100,
        tool_delays_ms=(400, 300, 200, 100),
    ),
}

WORKLOADS = {
    **CORE_WORKLOADS,
    "run_sync": build_workload("sync"),
    "write tools": build_workload("writes"),
    "durable writes": build_workload("writes", store="sqlite", leading_peers=AGNO, **DURABLE_SIZES),
    **{name: build_workload(protocol=name) for name in ("openai-chat", "openai", "gemini")},
    "a write per delta": build_workload(
        "stream",
        "unbuffered",
        targets={DELTA_CPU: DEFAULT_TARGET},
        leading_peers=("tool_runner",),
        **STREAMING,
    ),
    "500 tools": build_workload(
        tool_count=500, run_count=5, large_overrides={"tool_count": 5000, "run_count": 1}
    ),
    "100 kB results": build_workload(
        result_kb=100, run_count=5, large_overrides={"result_kb": 1000, "run_count": 1}
    ),
    "typed output": build_workload("typed"),
    "USD limit": build_workload("usd_limit"),
    "tracing": build_workload("tracing", leading_peers=("strands",)),
    "postgres": build_workload(store="postgres", leading_peers=AGNO, **DURABLE_SIZES),
    "sub-agents": build_workload(
        "sub_agents", run_count=10, large_overrides={"step_count": 99, "run_count": 1}
    ),
    "MCP calls": build_workload("mcp"),
    "CLI start": build_workload(
        "cli",
        targets={STARTUP_TIME: DEFAULT_TARGET},
        leading_peers=OPENAI_AGENTS,
        step_count=1,
        run_count=0,
        large_overrides={"step_count": 10},
    ),
    "server": build_workload("server"),
    # Each run is one turn of the same stored session, all of which is sent to the model.
    "stored chat": build_workload(
        "chat",
        store="sqlite",
        step_count=0,
        delta_count=40,
        run_count=100,
        large_overrides={"run_count": 1000},
        leading_peers=AGNO,
    ),
    # Each run starts from a list of message dicts that the application keeps.
    "imported history": build_workload(
        "history",
        step_count=0,
        history_length=200,
        large_overrides={"history_length": 2000, "run_count": 3},
    ),
    # The consumer receives the typed answer so far, while it streams.
    "partial output": build_workload(
        "stream", "typed", "partial", targets={DELTA_CPU: DEFAULT_TARGET}, **STREAMING
    ),
}
