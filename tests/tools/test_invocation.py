"""Execution of tool functions: exceptions, timeouts, retries and threads."""

import asyncio
import contextlib
import subprocess
import sys
import threading
from dataclasses import dataclass, field

import pytest
from pydantic import BaseModel

import loopwright as lw
from loopwright.testing import ScriptedModel, call
from tests.support.scripts import run_tool_calls


@pytest.mark.parametrize(
    "error",
    [ValueError("no"), SystemExit(2), StopIteration(), asyncio.CancelledError(), TimeoutError()],
)
@pytest.mark.parametrize("is_sync", [True, False])
async def test_any_exception_is_returned_to_the_model(error, is_sync):
    def fail_sync():
        raise error

    async def fail_async():
        raise error

    [result] = await run_tool_calls(
        call("fail"), lw.tool(fail_sync if is_sync else fail_async, name="fail")
    )
    assert result.status == (
        "unknown" if isinstance(error, TimeoutError | asyncio.CancelledError) else "error"
    )
    assert type(error).__name__ in result.text


async def test_a_tool_error_is_returned_verbatim_and_not_retried():
    attempts = []

    @lw.tool(read_only=True, retries=3)
    def find():
        attempts.append(1)
        raise lw.ToolError("No such order.")

    [result] = await run_tool_calls(call("find"), find)
    assert (result.text, attempts) == ("No such order.", [1])


async def test_a_timeout_is_an_error_for_a_read_and_an_unknown_outcome_for_a_write():
    async def block_forever():
        await asyncio.Event().wait()

    tools = (
        lw.tool(block_forever, name="read", timeout=0.01, read_only=True),
        lw.tool(block_forever, timeout=0.01),
    )
    read, write = await run_tool_calls([call("read"), call("block_forever")], *tools)
    assert (read.status, write.status) == ("error", "unknown")
    assert (read.reason, write.reason) == ("timeout", "timeout")
    assert "unknown" in write.text.lower()


async def test_retries_share_one_idempotency_key_and_calls_do_not():
    keys = []

    @lw.tool(idempotent=True, retries=1)
    def charge(ctx: lw.Context, index: int):
        keys.append(ctx.idempotency_key)
        if len(keys) == 1:
            raise ConnectionError

    results = await run_tool_calls([call("charge", index=1), call("charge", index=2)], charge)
    assert [result.status for result in results] == ["ok", "ok"]
    assert keys[0] == keys[1] != keys[2]


async def test_blocked_threads_do_not_starve_other_tools():
    release_event = threading.Event()

    @lw.tool(read_only=True, timeout=0.05)
    def block_thread(index: int):
        release_event.wait()

    def get_thread_name():
        return threading.current_thread().name

    try:
        calls = [
            *(call("block_thread", index=index) for index in range(64)),
            call("get_thread_name"),
        ]
        *_, last_result = await run_tool_calls(calls, block_thread, get_thread_name)
    finally:
        release_event.set()
    assert (last_result.status, last_result.text) == ("ok", "loopwright")


def test_a_blocked_tool_does_not_prevent_process_exit_and_is_reported():
    program = (
        "import time, loopwright as lw; from loopwright.testing import *\n"
        "block = lw.tool(lambda: time.sleep(600), name='block', timeout=0.05)\n"
        "print(lw.Agent(ScriptedModel(call('block'), 'bye'), tools=[block]).run_sync('go').output)"
    )
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
    assert (process.returncode, process.stdout.strip()) == (0, b"bye")
    [message] = process.stderr.splitlines()
    assert b"a write is still running (block)" in message


async def test_a_thread_that_outlives_its_timeout_keeps_its_lock():
    release_event, started_calls = threading.Event(), []

    @lw.tool(lock="account", timeout=0.05)
    def post_message(index: int):
        started_calls.append(index)
        release_event.wait()

    try:
        results = await run_tool_calls(
            [call("post_message", index=1), call("post_other", index=2)],
            post_message,
            post_message.replace(name="post_other"),
        )
    finally:
        release_event.set()
    assert ([result.status for result in results], started_calls) == (["unknown", "not_run"], [1])


async def test_a_failing_task_group_in_a_tool_cancels_nothing_else():
    async def raise_failure():
        raise ValueError("no")

    async def fan_out():
        async with asyncio.TaskGroup() as group:
            group.create_task(raise_failure())

    [result] = await run_tool_calls(call("fan_out"), fan_out)
    assert (result.text, asyncio.current_task().cancelling()) == ("ValueError: no", 0)


async def test_a_tool_cannot_suppress_the_time_limit():
    payments = []

    async def ignore_cancellation():
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(600)

    model = ScriptedModel(call("ignore_cancellation"), call("pay"), "ok")
    tools = [ignore_cancellation, lw.tool(lambda: payments.append(1), name="pay")]
    with pytest.raises(lw.Halted, match="seconds"):
        await lw.Agent(model, tools=tools, budget=lw.Budget(seconds=0.2)).run("go")
    assert not payments


async def test_a_retry_that_fails_does_not_hide_an_earlier_timeout():
    attempts = []

    @lw.tool(idempotent=True, retries=1, timeout=0.01)
    async def charge():
        attempts.append(1)
        await asyncio.sleep(600 if len(attempts) == 1 else 0)
        raise ConnectionError

    [result] = await run_tool_calls(call("charge"), charge)
    assert result.status == "unknown"


async def test_a_tool_cannot_mutate_the_journaled_arguments():
    tool = lw.tool(lambda to: to.clear(), name="send", parameters={"properties": {"to": {}}})
    result = await lw.Agent(ScriptedModel(call("send", to=["a"]), "ok"), tools=[tool]).run("go")
    assert result.messages[1].calls[0].arguments == {"to": ["a"]}


async def test_a_predicate_receives_a_copy_of_a_record_with_no_assigned_fields():
    class Filters(BaseModel, extra="allow"):
        pass

    @dataclass
    class Cursor:
        offset: int = field(init=False)

    @lw.tool(needs_approval=lambda filters, cursor: bool(filters.tags.clear()))
    def search_orders(filters: Filters, cursor: Cursor):
        return filters.tags

    search_call = call("search_orders", filters={"tags": ["a"]}, cursor={})
    [result] = await run_tool_calls(search_call, search_orders)
    assert result.text == '["a"]'
