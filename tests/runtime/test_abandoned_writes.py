"""Blocking writes whose threads keep running after a timeout or a cancellation."""

import asyncio
import threading

import pytest

import loopwright as lw
from loopwright.testing import ScriptedModel, call
from tests.support.scripts import get_tool_results

REFUND_CALL, CLOSE_CALL, READ_LOG_CALL = call("refund", order=1), call("close"), call("read_log")


class BlockingTools:
    """Tools whose `refund` blocks until `release_event` is set."""

    def __init__(self):
        self.log, self.started_event, self.release_event = [], threading.Event(), threading.Event()

    def refund(self, order: int):
        self.started_event.set()
        self.release_event.wait()
        self.log.append(f"refund {order}")

    def close(self):
        self.log.append("close")

    async def read_log(self):
        """Return the log, and unblock `refund` after the next call has had time to wait."""
        asyncio.get_running_loop().call_later(0.05, self.release_event.set)
        return self.log[:]

    def build_agent(self, *replies, refund_options=None, close_options=None):
        tools = [
            lw.tool(self.refund, **{"timeout": 0.01} | (refund_options or {})),
            lw.tool(self.close, **close_options or {}),
            lw.tool(self.read_log, read_only=True),
        ]
        return lw.Agent(ScriptedModel(*replies), tools=tools)


@pytest.fixture
def blocking_tools():
    blocking_tools = BlockingTools()
    yield blocking_tools
    blocking_tools.release_event.set()


def get_statuses(result):
    return [tool_result.status for tool_result in get_tool_results(result)]


@pytest.mark.parametrize("keys", [(None, None), ("a", None), (None, "a"), ("a", "a")])
async def test_the_next_write_waits_and_a_read_does_not(blocking_tools, keys):
    script = REFUND_CALL, [READ_LOG_CALL, CLOSE_CALL], "ok"
    result = await blocking_tools.build_agent(
        *script, refund_options={"lock": keys[0]}, close_options={"lock": keys[1]}
    ).run("go")
    assert get_statuses(result) == ["unknown", "ok", "ok"]
    assert (get_tool_results(result)[1].text, blocking_tools.log) == ("[]", ["refund 1", "close"])


async def test_a_write_that_exceeds_its_lock_timeout_is_not_run(blocking_tools):
    agent = blocking_tools.build_agent(
        [REFUND_CALL, CLOSE_CALL], "ok", close_options={"timeout": 0.01}
    )
    result = await agent.run("go")
    assert (get_statuses(result), blocking_tools.log) == (["unknown", "not_run"], [])
    assert get_tool_results(result)[1].reason == "lock_timeout"
    assert "refund" in get_tool_results(result)[1].text


async def test_a_write_with_another_key_does_not_wait(blocking_tools):
    script = REFUND_CALL, CLOSE_CALL, "ok"
    await blocking_tools.build_agent(
        *script, refund_options={"lock": "a"}, close_options={"lock": "b"}
    ).run("go")
    assert blocking_tools.log == ["close"]


async def test_a_session_of_the_same_name_in_another_store_does_not_wait(blocking_tools):
    await blocking_tools.build_agent(REFUND_CALL, "ok").run("go", session="s")
    await blocking_tools.build_agent(CLOSE_CALL, "ok").run("go", session="s")
    assert blocking_tools.log == ["close"]


async def cancel_during_refund(blocking_tools, *replies, close_options=None, **options):
    refund_options = {"timeout": 60} | options
    agent = blocking_tools.build_agent(
        REFUND_CALL, *replies, refund_options=refund_options, close_options=close_options
    )
    run = asyncio.create_task(agent.run("go", session="s"))
    await asyncio.to_thread(blocking_tools.started_event.wait)
    run.cancel()
    await asyncio.wait([run])
    return agent


async def test_a_new_run_can_call_the_tool_with_other_arguments(blocking_tools):
    agent = await cancel_during_refund(
        blocking_tools, [READ_LOG_CALL, call("refund", order=2)], "ok"
    )
    await agent.run("again", session="s")
    assert blocking_tools.log == ["refund 1", "refund 2"]


async def test_an_approved_write_that_exceeded_its_lock_timeout_replays(blocking_tools):
    agent = blocking_tools.build_agent(
        REFUND_CALL, CLOSE_CALL, "ok", close_options={"timeout": 0.01, "needs_approval": True}
    )
    paused_result = await agent.run("go", session="s")
    result = await agent.resume("s", approve=[paused_result.pending[0].id])
    assert get_statuses(result) == ["unknown", "not_run"]
    assert await lw.replay(agent, "s") is None


async def test_a_replay_does_not_wait_for_a_running_write(blocking_tools):
    agent = blocking_tools.build_agent(
        "hello", REFUND_CALL, "ok", [READ_LOG_CALL, CLOSE_CALL], "ok"
    )
    await agent.run("hi", session="s")
    await agent.run("go", session="s")
    assert await lw.replay(agent, "s") is None
    await agent.run("again", session="s")
    assert await lw.replay(agent, "s") is None
    assert blocking_tools.log == ["refund 1", "close"]


async def test_an_idempotent_call_is_rerun_once_its_first_start_has_ended(blocking_tools):
    agent = await cancel_during_refund(blocking_tools, "ok", idempotent=True)
    await blocking_tools.read_log()
    assert (get_statuses(await agent.resume("s")), blocking_tools.log) == (["ok"], ["refund 1"] * 2)


async def test_the_approval_predicate_is_evaluated_again_after_a_wait(blocking_tools):
    options = {"needs_approval": lambda: bool(blocking_tools.log)}
    agent = await cancel_during_refund(
        blocking_tools, READ_LOG_CALL, CLOSE_CALL, "ok", close_options=options
    )
    result = await agent.run("again", session="s")
    assert ([pending.tool for pending in result.pending], blocking_tools.log) == (
        ["close"],
        ["refund 1"],
    )


async def test_an_async_write_that_timed_out_does_not_block_the_next_write(blocking_tools):
    @lw.tool(timeout=0.01)
    async def refund(order: int):
        await asyncio.Event().wait()

    agent = lw.Agent(
        ScriptedModel([REFUND_CALL, CLOSE_CALL], "ok"), tools=[refund, blocking_tools.close]
    )
    assert get_statuses(await agent.run("go")) == ["unknown", "ok"]
