"""The order and concurrency of tool calls."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

import loopwright as lw
from loopwright.testing import ScriptedModel, call
from tests.support import provider as wire
from tests.support.processes import wait_until
from tests.support.scripts import build_call_script, get_tool_results, run_tool_calls

ACCESS_MODES = st.tuples(st.sampled_from(["read", "write"]), st.sampled_from([None, "a", "b"]))


@given(st.lists(st.tuples(ACCESS_MODES, st.integers(0, 4)), min_size=1, max_size=8))
async def test_conflicting_calls_keep_the_models_order(call_specs):
    log = []

    async def record_execution(index: int, key: str | None, yield_count: int):
        log.append(("start", index))
        for _ in range(yield_count):
            await asyncio.sleep(0)
        log.append(("end", index))
        return index

    read_tool = lw.tool(record_execution, name="read", read_only=True, lock=lambda key: key)
    calls = [
        call(kind, index=index, key=key, yield_count=yield_count)
        for index, ((kind, key), yield_count) in enumerate(call_specs)
    ]
    tool_results = await run_tool_calls(
        calls, read_tool, read_tool.replace(name="write", read_only=False)
    )
    assert [result.text for result in tool_results] == [
        str(index) for index in range(len(call_specs))
    ]
    for index, ((kind, key), _) in enumerate(call_specs):
        for earlier_index, ((earlier_kind, earlier_key), _) in enumerate(call_specs[:index]):
            is_exclusive = ("write", None) in ((kind, key), (earlier_kind, earlier_key))
            if (
                is_exclusive
                or (key and key == earlier_key)
                or (earlier_kind, kind) == ("write", "read")
            ):
                assert log.index(("end", earlier_index)) < log.index(("start", index))


@pytest.mark.parametrize("options", [{"read_only": True}, {"lock": lambda index: index}])
async def test_reads_and_writes_with_different_lock_keys_run_concurrently(options):
    barrier = asyncio.Barrier(3)

    async def wait_at_barrier(index: int):
        await barrier.wait()

    tool_results = await run_tool_calls(
        [call("wait_at_barrier", index=index) for index in range(3)],
        lw.tool(wait_at_barrier, **options),
    )
    assert [result.status for result in tool_results] == ["ok"] * 3


async def test_parallel_calls_limits_concurrency():
    active_count, max_active_count = 0, 0

    @lw.tool(read_only=True)
    async def read(index: int):
        nonlocal active_count, max_active_count
        active_count += 1
        max_active_count = max(max_active_count, active_count)
        await asyncio.sleep(0.001)
        active_count -= 1

    calls = [call("read", index=index) for index in range(12)]
    await run_tool_calls(calls, read, budget=lw.Budget(parallel_calls=3))
    assert max_active_count == 3


def test_a_lock_key_is_exclusive_across_runs_and_event_loops():
    counter = [0]

    @lw.tool(lock="counter")
    def increment(index: int):
        value = counter[0]
        time.sleep(0.002)
        counter[0] = value + 1

    agent = lw.Agent(
        ScriptedModel(build_call_script([call("increment", index=1), call("increment", index=2)])),
        tools=[increment],
    )
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda _: asyncio.run(agent.run("go")), range(12)))
    assert counter == [24]


def build_recording_tools(executed_calls):
    async def record(index: int):
        executed_calls.append(index)

    return [lw.tool(record, name="read", read_only=True), lw.tool(record, name="write")]


@pytest.mark.parametrize("protocol", wire.PROTOCOLS)
async def test_a_read_starts_during_the_stream_unless_a_write_precedes_it(protocol):
    executed_calls, calls = (
        [],
        [("read", {"index": 1}), ("write", {"index": 2}), ("read", {"index": 3})],
    )
    script = [wire.Turn(calls=calls, fault="silent"), wire.Turn(calls=calls), "ok"]
    with wire.Provider(script) as provider:
        agent = lw.Agent(
            provider.create_model(protocol), tools=build_recording_tools(executed_calls)
        )
        run = asyncio.create_task(agent.run("go", session="s"))
        await wait_until(lambda: executed_calls)  # The first reply never ends.
        await agent.store.cancel("s")
        with pytest.raises(lw.Halted):
            await run
        assert executed_calls == [1]
        await agent.resume("s")
    assert executed_calls == [1, 1, 2, 3]


async def test_a_reply_that_fails_during_the_stream_runs_no_write_and_is_not_stored():
    executed_calls, calls = [], [("read", {"index": 1}), ("write", {"index": 2})]
    script = [wire.Turn(calls=calls, fault="silent"), wire.Turn(calls=calls), "ok"]
    with wire.Provider(script) as provider:
        model = provider.create_model(idle_timeout=1)
        result = await lw.Agent(model, tools=build_recording_tools(executed_calls)).run("go")
    assert executed_calls == [1, 1, 2]
    assert (len(get_tool_results(result)), result.steps) == (2, 2)


async def test_a_large_reply_has_a_bounded_number_of_tasks():
    task_counts, indexes = [], []

    async def append_index(index: int):
        await asyncio.sleep(0)
        task_counts.append(len(asyncio.all_tasks()))
        indexes.append(index)

    await run_tool_calls([call("append_index", index=index) for index in range(600)], append_index)
    assert indexes == list(range(600))
    assert max(task_counts) < 200


async def test_a_pending_call_blocks_only_its_dependents_in_a_large_reply():
    indexes = []

    async def get_key(index: int):
        return index % 200

    async def is_first(index: int):
        return index == 0

    @lw.tool(lock=get_key, needs_approval=is_first)
    async def append_index(index: int):
        indexes.append(index)

    calls = [call("append_index", index=index) for index in range(401)]
    agent = lw.Agent(ScriptedModel(calls, "Done."), tools=[append_index])
    result = await agent.run("Go.")
    assert set(range(401)) - set(indexes) == {0, 200, 400}
    await agent.resume(result.session, approve=result.pending)
    assert indexes[398:] == [0, 200, 400]
