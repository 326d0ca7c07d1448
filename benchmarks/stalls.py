"""Measure the longest event loop stall in the first run of a process, and with large content.

    python -m benchmarks.stalls [SCENARIO ...]

Each scenario runs in a new process, so its lazy imports count. The provider is on loopback. The
stall is the most CPU time that one iteration of the event loop took.
"""

import asyncio
import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

import loopwright as lw
from benchmarks.fan_out import measure_stall
from loopwright import toolkits
from tests.support.provider import Provider, call

LARGE_TEXT = "Order 17 was shipped to a@example.com.\n" * 100_000
ROWS = [{"order": index, "status": "shipped"} for index in range(100_000)]
IMAGE = lw.Media(b"\x89PNG\r\n\x1a\n" + os.urandom(3_000_000))


async def get_text(repeat_count: int) -> str:
    return "Order 17. " * repeat_count


async def get_rows() -> list:
    return ROWS


async def raise_error() -> str:
    raise RuntimeError(LARGE_TEXT)


TOOLS = [lw.tool(function, read_only=True) for function in (get_text, get_rows, raise_error)]
SMALL_CALL, LARGE_CALL = (call("get_text", repeat_count=count) for count in (1, 400_000))


class Scenario(NamedTuple):
    build_settings: Callable[[], dict] = dict
    tool_call: Any = SMALL_CALL
    prompt: Any = "Go."
    reads_cost: bool = False


SCENARIOS = {
    "default": Scenario(),
    "sqlite": Scenario(lambda: {"store": "runs.db"}),
    "cost-limit": Scenario(lambda: {"budget": lw.Budget(usd=100)}),
    "first-cost-read": Scenario(reads_cost=True),
    "planning": Scenario(lambda: {"extensions": [lw.Planning()]}),
    "tracing": Scenario(lambda: {"extensions": [lw.Tracing()]}),
    "memory": Scenario(
        lambda: {"extensions": [lw.Memory(default_user="u")]}, call("remember", fact="I like tea.")
    ),
    "code-mode": Scenario(
        lambda: {"extensions": [lw.CodeMode()]}, call("run_code", code="len(await get_rows())")
    ),
    "workspace": Scenario(
        lambda: {"tools": toolkits.workspace(".")}, call("run_command", command="echo 1 > one")
    ),
    "4-mb-result": Scenario(tool_call=LARGE_CALL),
    "4-mb-redacted": Scenario(
        lambda: {"extensions": [lw.Guardrails(results=[lw.redact_personal_data])]}, LARGE_CALL
    ),
    "4-mb-error": Scenario(tool_call=call("raise_error")),
    "100000-rows": Scenario(tool_call=call("get_rows")),
    "15-mb-images": Scenario(prompt=["Compare them.", *[IMAGE] * 5]),
}


async def run_scenario(agent, scenario):
    result = await agent.run(scenario.prompt)
    assert result.output == "Done."
    tool_result = result.messages[2]
    assert tool_result.failed == (tool_result.tool == "raise_error")
    if scenario.reads_cost:
        assert result.cost > 0


def measure_scenario(name):
    scenario = SCENARIOS[name]
    with (
        tempfile.TemporaryDirectory() as directory,
        contextlib.chdir(directory),
        Provider([scenario.tool_call, "Done."]) as provider,
    ):
        settings = {"tools": TOOLS} | scenario.build_settings()
        agent = lw.Agent(provider.create_model("anthropic"), **settings)
        _, stall = asyncio.run(measure_stall(run_scenario(agent, scenario)))
    print(f"{name:20}{stall * 1000:4.0f} ms")


if __name__ == "__main__":
    if len(names := sys.argv[1:] or list(SCENARIOS)) == 1:
        measure_scenario(names[0])
    else:
        for name in names:
            subprocess.run([sys.executable, "-m", __spec__.name, name], check=True)
