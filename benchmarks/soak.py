"""Run a soak test with injected faults, and check for leaks of memory, tasks and descriptors.

    python benchmarks/soak.py [--runs 100000] [--store sqlite:///soak.db]

The provider runs in another process. It fails or truncates one response in ten. Tools raise and
time out, and runs are paused, cancelled, halted and abandoned in mid-stream. One run in 21 has a
program, and one in 199 edits a file in a sandboxed workspace. Linux only, with bubblewrap.
"""

import argparse
import asyncio
import collections
import gc
import itertools
import multiprocessing
import os
import random
import sys
import tempfile
import threading
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import psutil

import loopwright as lw
from loopwright.toolkits import workspace
from tests.support.provider import ErrorResponse, Provider, Turn

CONCURRENCY = 50
TOOL_NAMES = ["read_record", "write_record", "write_with_approval"]
PROGRAM = "print(await read_record())\nprint(await write_with_approval())"
PROGRAM_INTERVAL, WORKSPACE_INTERVAL = 21, 199
rng = random.Random(7)


def select_calls(request):
    if "run_command" in request.tools:
        calls = [("run_command", {"command": f"echo {rng.random()} > {rng.randrange(20)}.txt"})]
        return [*calls, ("apply_changes", {})][len(request.results) :][:1]
    if request.results:
        return []
    if "run_code" in request.tools:
        return [("run_code", {"code": PROGRAM})]
    return [(rng.choice(TOOL_NAMES), {})]


def run_provider(pipe):
    def generate_reply(request):
        provider.requests.clear()
        provider.usage_records.clear()
        if (random_value := rng.random()) < 0.05:
            return ErrorResponse(rng.choice([400, 500, 529]), retry_after=0.001)
        fault = rng.choice(["cut", "eof", "error"]) if random_value < 0.1 else ""
        return Turn("Some words.", select_calls(request), fault=fault)

    provider = Provider(generate_reply)
    pipe.send(provider.url)
    pipe.recv()


async def read_record():
    await asyncio.sleep(rng.choice([0, 0, 0, 60]))
    return "lorem ipsum " * 85


def write_record():
    return 1 / rng.randrange(4)


async def run_scenario(agent, scenario):
    if scenario == "abandon":
        async for _ in agent.stream("Go"):
            return "abandoned"
    if scenario == "cancel":
        task = asyncio.create_task(agent.run("Go"))
        await asyncio.sleep(rng.random() / 50)
        task.cancel()
        await asyncio.wait([task])
        if task.cancelled():
            return "cancelled"
        result = task.result()
    else:
        result = await agent.run("Go", budget=lw.Budget(steps=1) if scenario == "halt" else None)
    if result.pending:
        await agent.resume(result.session, approve=[result.pending[0].id])
        return "approved"
    return "done"


def measure_resources():
    gc.collect()
    page_count = int(Path("/proc/self/statm").read_text().split()[1])
    return {
        "MB": round(page_count * os.sysconf("SC_PAGE_SIZE") / 2**20, 1),
        "objects": len(gc.get_objects()),
        "tasks": len(asyncio.all_tasks()),
        "threads": threading.active_count(),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "processes": len(psutil.Process().children(recursive=True)),
    }


async def run_soak_test(url, run_count, store, root):
    tools = [lw.tool(read_record, read_only=True, timeout=0.01), write_record]
    tools.append(lw.tool(write_record, name="write_with_approval", needs_approval=True))
    model = lw.model("anthropic:claude-sonnet-5-6", base_url=url, api_key="x", retries=1)
    agent = lw.Agent(model, tools=tools, budget=lw.Budget(usd=1), store=store)
    program_agent = agent.replace(extensions=[lw.CodeMode()])
    workspace_agent = agent.replace(tools=workspace(root))
    scenarios = itertools.cycle(["run"] * 7 + ["abandon", "cancel", "halt"])
    outcomes, snapshots = collections.Counter(), []

    async def run_worker(run_indexes):
        for index in run_indexes:
            name, selected_agent = "", agent
            if index % WORKSPACE_INTERVAL == 0:
                name, selected_agent = "workspace ", workspace_agent
            elif index % PROGRAM_INTERVAL == 0:
                name, selected_agent = "program ", program_agent
            try:
                outcomes[name + await run_scenario(selected_agent, next(scenarios))] += 1
            except (lw.Halted, lw.ModelError) as error:
                outcomes[name + type(error).__name__] += 1

    for batch_number in range(1, 11):
        run_indexes = iter(range(run_count // 10))
        await asyncio.gather(*(run_worker(run_indexes) for _ in range(CONCURRENCY)))
        await asyncio.sleep(0.2)
        snapshots.append(measure_resources())
        print(f"{batch_number * run_count // 10:>7} runs", snapshots[-1], flush=True)
    print(dict(outcomes))
    baseline, final_snapshot = snapshots[1], snapshots[-1]
    max_growth = {
        "MB": 5,
        "objects": 10_000,
        "tasks": 0,
        "threads": CONCURRENCY,
        "descriptors": CONCURRENCY,
        "processes": CONCURRENCY,
    }
    growth = {name: final_snapshot[name] - baseline[name] for name in max_growth}
    if leaks := {name: amount for name, amount in growth.items() if amount > max_growth[name]}:
        sys.exit(f"Resource usage grew by {leaks}. The limits are {max_growth}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100_000)
    parser.add_argument("--store")
    options = parser.parse_args()
    parent_pipe, child_pipe = multiprocessing.Pipe()
    multiprocessing.Process(target=run_provider, args=[child_pipe], daemon=True).start()
    with tempfile.TemporaryDirectory() as home, tempfile.TemporaryDirectory() as root:
        os.environ["LOOPWRIGHT_HOME"] = home
        asyncio.run(run_soak_test(parent_pipe.recv(), options.runs, options.store, root))
