"""Cancellation, interruption, resumption and resource cleanup of runs."""

import asyncio
import contextlib
import gc
import os
import signal
import subprocess
import sys

import pytest

import loopwright as lw
from loopwright.testing import ScriptedModel, call
from tests.support import provider as wire
from tests.support.processes import filter_dev_mode_output, wait_until
from tests.support.scripts import build_call_script, get_tool_results


class BlockingTool:
    """A tool that blocks forever on its first call."""

    def __init__(self):
        self.keys, self.started_event = [], asyncio.Event()

    async def __call__(self, ctx: lw.Context):
        self.keys.append(ctx.idempotency_key)
        if len(self.keys) == 1:
            self.started_event.set()
            await asyncio.Event().wait()

    async def start_and_cancel(self, agent):
        task = asyncio.create_task(agent.run("go", session="s"))
        await self.started_event.wait()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task


def build_agent(blocking_tool, **options):
    return lw.Agent(
        ScriptedModel(build_call_script(call("BlockingTool"))),
        tools=[lw.tool(blocking_tool, **options)],
    )


@pytest.mark.parametrize("protocol", wire.PROTOCOLS)
async def test_a_new_prompt_after_a_cancellation_closes_each_call_with_its_status(protocol):
    blocking_tool = BlockingTool()
    turn = wire.Turn(calls=[("quick", {}), ("BlockingTool", {}), ("quick", {})])
    with wire.Provider([turn, "ok"]) as provider:
        tools = [blocking_tool, lw.tool(lambda: "fine", name="quick")]
        agent = lw.Agent(provider.create_model(protocol), tools=tools)
        await blocking_tool.start_and_cancel(agent)
        tool_results = get_tool_results(await agent.run("what now?", session="s"))
    assert [result.status for result in tool_results] == ["ok", "unknown", "not_run"]
    assert provider.requests[1].results == ["fine", *(result.text for result in tool_results[1:])]


@pytest.mark.parametrize("options", [{"read_only": True}, {"idempotent": True}])
async def test_a_read_only_or_idempotent_call_is_rerun_with_the_same_key(options):
    agent = build_agent(blocking_tool := BlockingTool(), **options)
    await blocking_tool.start_and_cancel(agent)
    assert (await agent.resume("s")).output == "done"
    assert blocking_tool.keys == [blocking_tool.keys[0]] * 2


@pytest.mark.parametrize(
    ("build_decision", "status", "start_count"),
    [
        (lambda pending_id: {"approve": [pending_id]}, "ok", 2),
        (lambda pending_id: {"deny": [pending_id]}, "unknown", 1),
        (lambda pending_id: {"results": {pending_id: {"refund": "r_1"}}}, "ok", 1),
    ],
)
async def test_an_interrupted_write_waits_for_a_decision(build_decision, status, start_count):
    agent = build_agent(blocking_tool := BlockingTool())
    await blocking_tool.start_and_cancel(agent)
    [pending] = (await agent.resume("s")).pending
    assert (pending.reason, len(blocking_tool.keys)) == ("interrupted", 1)
    [result] = get_tool_results(await agent.resume("s", **build_decision(pending.id)))
    assert (result.status, len(blocking_tool.keys)) == (status, start_count)


async def test_the_approval_of_an_interrupted_write_does_not_cover_its_rerun():
    agent = build_agent(blocking_tool := BlockingTool(), needs_approval=True)
    [first_pending] = (await agent.run("go", session="s")).pending
    task = asyncio.create_task(agent.resume("s", approve=[first_pending.id]))
    await blocking_tool.started_event.wait()
    await agent.store.cancel("s")
    with pytest.raises(lw.Halted, match="cancelled"):
        await task
    with pytest.raises(lw.NotPending):
        await agent.resume("s", approve=[first_pending.id])
    assert len(blocking_tool.keys) == 1


async def test_the_time_limit_interrupts_a_tool_and_a_larger_limit_resumes_it():
    agent = build_agent(BlockingTool(), read_only=True)
    with pytest.raises(lw.Halted, match="seconds"):
        await agent.run("go", session="s", budget=lw.Budget(seconds=0.3))
    with pytest.raises(lw.Halted, match="seconds"):
        await agent.resume("s", budget=lw.Budget(seconds=0.2))
    assert (await agent.resume("s", budget=lw.Budget(seconds=60))).output == "done"


async def test_a_second_run_on_a_session_is_rejected_before_any_request():
    agent = build_agent(blocking_tool := BlockingTool())
    first_pending = asyncio.create_task(agent.run("go", session="s"))
    await blocking_tool.started_event.wait()
    with pytest.raises(lw.SessionBusy):
        await agent.run("me too", session="s")
    assert len(agent.models[0].requests) == 1
    first_pending.cancel()


async def test_a_message_sent_to_a_run_is_received_at_its_next_step_even_after_an_answer():
    async def send_message(ctx: lw.Context):
        await ctx.store.send(ctx.session, "Use metric.")

    async def send_message_and_reply(request):
        await agent.store.send("s", "And be brief.")
        return "long"

    agent = lw.Agent(
        model := ScriptedModel(call("send_message"), send_message_and_reply, "brief"),
        tools=[send_message],
    )
    assert (await agent.run("go", session="s")).output == "brief"
    assert [request.messages[-1].text for request in model.requests] == [
        "go",
        "Use metric.",
        "And be brief.",
    ]


@pytest.mark.parametrize("store", [None, "sqlite:///runs.db"])
async def test_closing_a_stream_stops_the_run_and_releases_the_session(
    store, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    blocking_tool = BlockingTool()
    model = ScriptedModel(["Let me see.", call("BlockingTool")], "next")
    agent = lw.Agent(model, tools=[blocking_tool], store=store)
    async for _ in agent.stream("go", session="s"):
        break
    assert (await agent.run("again", session="s")).output == "next"
    assert not blocking_tool.keys


async def test_a_model_error_leaves_the_session_usable():
    agent = lw.Agent(ScriptedModel(lw.ModelError("down"), "up"))
    with pytest.raises(lw.ModelError, match="down"):
        await agent.run("go", session="s")
    assert (await agent.resume("s")).output == "up"


async def test_a_failing_extension_lets_a_running_write_finish_and_starts_no_other():
    executed_calls, write_started, extension_failed = [], asyncio.Event(), asyncio.Event()

    async def write(index: int):
        write_started.set()
        await extension_failed.wait()
        for _ in range(20):  # Yield, so that the runtime handles the exception first.
            await asyncio.sleep(0)
        executed_calls.append(index)

    class FailOnSecondCall(lw.Extension):
        async def wrap_tool(self, ctx, call, proceed):
            if call.arguments["index"] == 2:
                await write_started.wait()
                extension_failed.set()
                raise KeyError
            return await proceed(call)

    model = ScriptedModel([call("write", index=index) for index in (1, 2, 3)], "done")
    agent = lw.Agent(model, tools=[write], extensions=[FailOnSecondCall()])
    with pytest.raises(KeyError):
        await agent.run("go", session="s")
    assert executed_calls == [1]
    await agent.replace(extensions=[]).resume("s")
    assert executed_calls == [1, 2, 3]


async def test_no_tasks_sockets_or_memory_leak_over_1000_runs_with_a_third_cancelled():
    @lw.tool(read_only=True)
    async def read():
        await asyncio.sleep(0.001)

    with wire.Provider(lambda request: "ok" if request.results else wire.call("read")) as provider:
        agent = lw.Agent(provider.create_model(), tools=[read])

        async def stream_run(index):
            async for _ in agent.stream("go"):
                if index % 3 == 0:
                    break

        async def run_500_streams():
            for start in range(0, 500, 20):
                await asyncio.gather(*map(stream_run, range(start, start + 20)))
            await wait_until(lambda: len(asyncio.all_tasks()) <= task_count)
            provider.requests.clear()
            provider.usage_records.clear()
            gc.collect()
            return len(gc.get_objects()), len(provider.peers)

        await agent.run("go")
        task_count = len(asyncio.all_tasks())
        initial_object_count, _ = await run_500_streams()
        final_object_count, socket_count = await run_500_streams()
    assert final_object_count - initial_object_count < 2000
    assert socket_count < 100


@pytest.mark.skipif(os.name == "nt", reason="Windows has no signal for one process")
def test_sigint_in_run_sync_releases_the_session_and_reports_only_the_running_write(tmp_path):
    program = (
        "import time, loopwright as lw; from loopwright.testing import *\n"
        "def block(): print(flush=True); time.sleep(600)\n"
        "agent = lw.Agent(ScriptedModel(call('block'), 'ok'), tools=[block], store='sqlite:///db')\n"
        "try: agent.run_sync('go', session='s')\n"
        "except KeyboardInterrupt: print(agent.resume_sync('s').pending[0].reason)"
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        [sys.executable, "-X", "dev", "-c", program], cwd=tmp_path, **pipes
    ) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        stdout, stderr = process.communicate(timeout=60)
    assert stdout == b"interrupted\n"
    [message] = filter_dev_mode_output(stderr.decode()).splitlines()
    assert "a write is still running (block)" in message


async def test_an_approver_is_not_asked_to_rerun_an_interrupted_write():
    agent = build_agent(blocking_tool := BlockingTool(), needs_approval=True).replace(
        approver=lambda pending: True
    )
    await blocking_tool.start_and_cancel(agent)
    assert ((await agent.resume("s")).pending[0].reason, len(blocking_tool.keys)) == (
        "interrupted",
        1,
    )


async def test_an_invalid_edit_leaves_an_interrupted_write_pending():
    agent = build_agent(blocking_tool := BlockingTool())
    await blocking_tool.start_and_cancel(agent)
    [pending] = await agent.store.pending("s")
    with contextlib.suppress(lw.ConfigError):
        await agent.resume("s", approve={pending.id: {"invalid": 1}})
    [still_pending] = await agent.store.pending("s")
    assert (still_pending.reason, len(blocking_tool.keys)) == ("interrupted", 1)


async def test_a_refused_reply_whose_calls_were_left_open_resumes_with_a_valid_history():
    with wire.Provider(
        [wire.Turn("No.", [("BlockingTool", {})], stop="refusal"), "ok"]
    ) as provider:
        agent = lw.Agent(provider.create_model(), tools=[BlockingTool()])
        async for event in agent.stream("go", session="s"):
            if event.type == "step":
                break
        assert (await agent.resume("s")).output == "ok"


@pytest.mark.parametrize("call_count", [1, 2])
@pytest.mark.parametrize("error", [KeyboardInterrupt, GeneratorExit])
def test_a_base_exception_in_a_tool_propagates_and_run_sync_still_works(error, call_count):
    def raise_error():
        raise error

    agent = lw.Agent(ScriptedModel([call("raise_error")] * call_count, "ok"), tools=[raise_error])
    with pytest.raises(error):
        agent.run_sync("go")
    assert agent.run_sync("again").output == "ok"
