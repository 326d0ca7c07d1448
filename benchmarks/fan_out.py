"""Measure how the cost of one reply grows with its number of calls, approvals and sub-agents.

    python benchmarks/fan_out.py [--counts 300,3000] [--scenarios NAME,...] [--stores NAME,...]

A linear cost has the same CPU time per call at each count. The stall is the most CPU time that one
iteration of the event loop took, garbage collection included.
"""

import argparse
import asyncio
import gc
import tempfile
import time
from functools import partial

import loopwright as lw
from loopwright.testing import ScriptedModel, call


async def get_record(index: int) -> str:
    await asyncio.sleep(0)
    return str(index)


async def get_index(index: int) -> int:
    return index


def build_model(count):
    return ScriptedModel([call("get_record", index=index) for index in range(count)], "Done.")


async def run_and_approve(agent):
    result = await agent.run("Go.")
    if result.pending:
        result = await agent.resume(result.session, approve=result.pending)
    return result


async def run_calls(count, store, **options):
    tools = [lw.tool(get_record, **options)]
    return await run_and_approve(lw.Agent(build_model(count), tools=tools, store=store))


async def run_with_approver(count, store):
    async def approve_call(pending):
        return True

    tools = [lw.tool(get_record, needs_approval=True)]
    agent = lw.Agent(build_model(count), tools=tools, store=store, approver=approve_call)
    return await agent.run("Go.")


async def run_mixed_calls(count, store):
    """Alternate reads and writes, so that each call depends on the one before it."""
    calls = [call(("get_index", "get_record")[index % 2], index=index) for index in range(count)]
    tools = [get_record, lw.tool(get_index, read_only=True)]
    return await lw.Agent(ScriptedModel(calls, "Done."), tools=tools, store=store).run("Go.")


class ChildModel(lw.Model):
    """Makes one call, and then answers. A shared `ScriptedModel` would retain every request."""

    async def reply(self, request):
        is_first = len(request.messages) == 1
        return await ScriptedModel(call("get_record", index=0) if is_first else "OK").reply(request)


async def run_sub_agents(count, store, *, is_one_call=False, **options):
    child = lw.Agent(ChildModel(), name="child", tools=[lw.tool(get_record, **options)])

    async def run_children(ctx: lw.Context) -> str:
        await asyncio.gather(*(ctx.run_child(child, f"Task {index}") for index in range(count)))
        return "Done."

    calls = [call("child", task=f"Task {index}") for index in range(count)]
    model = ScriptedModel([call("run_children")] if is_one_call else calls, "Done.")
    tools = [child.as_tool(), lw.tool(run_children, read_only=True)]
    return await run_and_approve(lw.Agent(model, tools=tools, store=store))


SCENARIOS = {
    "reads": partial(run_calls, read_only=True),
    "writes": run_calls,
    "mixed": run_mixed_calls,
    "one-lock": partial(run_calls, lock="key"),
    "distinct-locks": partial(run_calls, lock=get_index),
    "locked-reads": partial(run_calls, read_only=True, lock=get_index),
    "approvals": partial(run_calls, needs_approval=True),
    "approver": run_with_approver,
    "sub-agents": partial(run_sub_agents, read_only=True),
    "writing-sub-agents": run_sub_agents,
    "paused-sub-agents": partial(run_sub_agents, read_only=True, needs_approval=True),
    "gathered-sub-agents": partial(run_sub_agents, is_one_call=True, read_only=True),
}


async def measure_stall(coroutine):
    """Return the result of `coroutine`, and the CPU seconds of the longest stall while it ran."""
    max_stall = 0.0

    async def record_stalls():
        nonlocal max_stall
        while True:
            start_time = time.thread_time()
            await asyncio.sleep(0.001)  # With less, the loop would spin while a thread works.
            max_stall = max(max_stall, time.thread_time() - start_time)

    monitor = asyncio.create_task(record_stalls(), eager_start=True)
    result = await coroutine
    await asyncio.sleep(0.002)
    monitor.cancel()
    return result, max_stall


async def measure_scenario(run_scenario, count, store):
    """Return the CPU seconds of `run_scenario(count, store)`, and those of its longest stall."""
    gc.collect()
    start_time = time.process_time()
    result, max_stall = await measure_stall(run_scenario(count, store))
    assert result.output == "Done."
    assert not any(message.failed for message in result.messages if type(message) is lw.ToolResult)
    return time.process_time() - start_time, max_stall


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", default="300,3000")
    parser.add_argument("--scenarios", default=",".join(SCENARIOS))
    parser.add_argument("--stores", default="memory,sqlite")
    options = parser.parse_args()
    print(f"{'scenario':20}{'store':8}{'calls':>6}{'CPU µs per call':>17}{'stall ms':>10}")
    for name in options.scenarios.split(","):
        for store_name in options.stores.split(","):
            with tempfile.TemporaryDirectory() as directory:
                store = f"sqlite:///{directory}/store.db" if store_name == "sqlite" else None
                await SCENARIOS[name](5, store)  # It performs the lazy imports.
                for count in map(int, options.counts.split(",")):
                    seconds, stall = await measure_scenario(SCENARIOS[name], count, store)
                    figures = f"{count:6}{seconds / count * 1e6:17.0f}{stall * 1000:10.0f}"
                    print(f"{name:20}{store_name:8}{figures}", flush=True)


if __name__ == "__main__":
    asyncio.run(main())
