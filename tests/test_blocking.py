"""The blocking forms: `stream_sync`, `resume_stream_sync` and `store.sync`."""

import asyncio
import contextvars
import inspect
import signal
import sys
import threading
from contextlib import closing

import pytest

import loopwright as lw
from loopwright.events import TextEvent
from loopwright.testing import ScriptedModel, call


class HangingModel(lw.Model):
    def __init__(self):
        self.cancelled_event = threading.Event()

    async def reply(self, request):
        request.emit(TextEvent("Hello"))
        try:
            await asyncio.Event().wait()
        finally:
            self.cancelled_event.set()


def build_refund_agent(refunds, **options):
    @lw.tool(**options)
    def refund(order: str) -> str:
        refunds.append(order)
        return "Refunded."

    def generate_reply(request):
        return "It is done." if len(request.messages) > 1 else call("refund", order="17")

    return lw.Agent(ScriptedModel(generate_reply), tools=[refund])


async def test_stream_sync_yields_the_events_of_stream_even_inside_an_event_loop():
    agent = build_refund_agent([])
    events = list(agent.stream_sync("Go."))
    assert [event.type for event in events] == [event.type async for event in agent.stream("Go.")]
    assert events[-1].result.output == "It is done."


def test_resume_stream_sync_continues_a_paused_run():
    agent = build_refund_agent(refunds := [], needs_approval=True)
    *_, last_event = agent.stream_sync("Go.", session="s")
    [pending] = agent.store.sync.pending("s")
    assert last_event.result.pending == [pending]
    *_, last_event = agent.resume_stream_sync("s", approve=[pending.id])
    assert (last_event.result.output, refunds) == ("It is done.", ["17"])


@pytest.mark.parametrize("has_sub_agent", [False, True])
def test_no_tool_starts_until_the_consumer_has_handled_the_step(has_sub_agent):
    agent = build_refund_agent(refunds := [])
    if has_sub_agent:
        model = ScriptedModel(lambda _: call("agent", task="Go."))
        agent = lw.Agent(model, tools=[agent.as_tool()])
    for index in range(20):
        for event in agent.stream_sync("Go.", session=f"s{index}"):
            inner_event = event.event if event.type == "child" else event
            if inner_event.type == "step" and inner_event.reply.calls[0].name == "refund":
                agent.store.sync.sessions()  # The loop runs meanwhile.
                break
    assert refunds == []


def test_break_cancels_the_run_and_releases_the_session(tmp_path):
    agent = lw.Agent(model := HangingModel(), store=tmp_path / "runs.db")
    for _ in agent.stream_sync("Go.", session="s"):
        break
    assert model.cancelled_event.is_set()
    assert agent.store.sync.info("s").status == "halted"
    assert agent.replace(model=ScriptedModel("Hi.")).resume_sync("s").output == "Hi."


@pytest.mark.skipif(sys.platform == "win32", reason="It needs pthread_kill.")
def test_ctrl_c_cancels_the_run():
    agent = lw.Agent(model := HangingModel())
    with closing(agent.stream_sync("Go.", session="s")) as events:
        next(events)
        timer = threading.Timer(0.05, signal.pthread_kill, (threading.get_ident(), signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            next(events)
        assert model.cancelled_event.is_set()


def test_an_error_follows_the_events_and_an_invalid_option_raises_immediately():
    agent, event_types = build_refund_agent([]), []
    with pytest.raises(lw.Halted):
        for event in agent.stream_sync("Go.", budget=lw.Budget(steps=1)):
            event_types.append(event.type)
    assert event_types[-1] == "tool_result"
    with pytest.raises(lw.ConfigError, match="sesion"):
        agent.stream_sync("Go.", sesion="s")


def test_an_async_tool_of_a_blocking_run_can_use_the_blocking_forms():
    async def ask_other(ctx: lw.Context) -> str:
        *_, event = lw.Agent(ScriptedModel("Inner.")).stream_sync("Go.")
        return f"{event.result.output} {ctx.store.sync.info(ctx.session).status}"

    agent = lw.Agent(ScriptedModel(call("ask_other"), "Done."), tools=[ask_other])
    assert agent.run_sync("Go.").messages[2].text == "Inner. running"


def test_tools_and_predicates_inherit_the_context_variables_of_the_consumer():
    tenant, seen_values = contextvars.ContextVar("tenant"), []

    def read_tenant():
        seen_values.append(tenant.get())

    tool = lw.tool(read_tenant, needs_approval=read_tenant)
    tenant.set("acme")
    list(lw.Agent(ScriptedModel(call(tool), "Done."), tools=[tool]).stream_sync("Go."))
    assert seen_values == ["acme", "acme"]


def test_every_async_method_of_the_store_has_a_blocking_form():
    store = lw.open_store()
    for name, method in vars(lw.Store).items():
        if inspect.iscoroutinefunction(method) and not name.startswith("_"):
            assert getattr(store.sync, name).__wrapped__ is method
    with pytest.raises(lw.UnknownSession):
        store.sync.info("missing")
