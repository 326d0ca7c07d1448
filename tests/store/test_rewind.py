"""`store.rewind` removes turns from the model's view, and undoes no effect."""

import pytest

import loopwright as lw
from loopwright.testing import ScriptedModel, call
from tests.support.stores import store_url  # noqa: F401

PAY_CALL = call("pay", order="17")


def get_visible_texts(agent):
    return [message.text for message in agent.models[0].requests[-1].messages]


async def test_rewind_allows_editing_and_regenerating_a_turn(store_url):  # noqa: F811
    agent = lw.Agent(ScriptedModel("A", "B", "C", "D"), store=store_url)
    for prompt in ("One.", "Two."):
        await agent.run(prompt, session="s")
    await agent.run(await agent.store.rewind("s"), session="s")
    assert get_visible_texts(agent) == ["One.", "A", "Two."]
    await agent.store.rewind("s", turn_count=2)
    with pytest.raises(lw.ConfigError, match="at most 0"):
        await agent.store.rewind("s")
    result = await agent.run("Three.", session="s")
    assert get_visible_texts(agent) == ["Three."] and result.messages == result.new_messages
    assert sum(row.requests for row in await agent.store.usage()) == 4


async def test_a_rewound_write_is_reported_and_not_repeated_without_approval():
    payments = []
    pay_tool = lw.tool(lambda order: payments.append(order), name="pay")
    agent = lw.Agent(ScriptedModel(PAY_CALL, "Paid.", "Noted.", PAY_CALL), tools=[pay_tool])
    await agent.run("Pay.", session="s")
    for _ in range(2):
        result = await agent.run(await agent.store.rewind("s"), session="s")
        prompt, notice = get_visible_texts(agent)
        assert prompt == "Pay." and 'pay({"order":"17"}) took effect' in notice
    assert (result.pending[0].reason, payments) == ("interrupted", ["17"])


async def test_taint_is_retained_and_a_pending_call_is_closed():
    read_tool = lw.tool(lambda: "A mail.", name="read", read_only=True, untrusted=True)
    agent = lw.Agent(
        ScriptedModel(call("read"), PAY_CALL),
        tools=[read_tool, lw.tool(lambda order: 0, name="pay")],
    )
    paused_result = await agent.run("Read.", session="s")
    await agent.store.rewind("s")
    assert (await agent.store.state("s")).taint == ("read",)
    with pytest.raises(lw.NotPending):
        await agent.resume("s", approve=paused_result.pending)


async def test_a_summary_of_rewound_turns_is_removed():
    summarizer = ScriptedModel(lambda request: "The password was mentioned.")
    model = ScriptedModel(lambda request: "Noted. " * 200)
    agent = lw.Agent(model, extensions=[lw.Compaction(summarizer, at=1000)])
    for index in range(6):
        await agent.run(f"Turn {index}.", session="s")
    assert summarizer.requests
    await agent.store.rewind("s", 5)
    await agent.run("Go on.", session="s")
    assert get_visible_texts(agent) == ["Turn 0.", "Noted. " * 200, "Go on."]


async def test_call_kept_before_the_removed_turn_can_be_approved():
    @lw.tool(needs_approval=True)
    def refund_order() -> str:
        return "refunded"

    model = ScriptedModel(call(refund_order), "Not yet.", "Refunded.")
    agent = lw.Agent(model, tools=[refund_order])
    paused_result = await agent.run("Refund", session="s")
    await agent.run("Any update?", session="s", keep_pending=True)
    await agent.store.rewind("s")
    result = await agent.resume("s", approve=paused_result.pending)
    assert [message.text for message in result.new_messages] == ["", "refunded", "Refunded."]
    assert (await agent.resume("s")).output == "Refunded."


async def test_call_kept_before_the_removed_turn_still_requires_deps():
    @lw.tool(needs_approval=True)
    def refund_order(ctx: lw.Context) -> str:
        return ctx.deps

    agent = lw.Agent(ScriptedModel(call(refund_order), "Not yet."), tools=[refund_order])
    paused_result = await agent.run("Refund", session="s", deps="shop")
    await agent.run("Any update?", session="s", deps="shop", keep_pending=True)
    await agent.store.rewind("s")
    with pytest.raises(lw.ConfigError, match="deps="):
        await agent.resume("s", approve=paused_result.pending)


async def test_removed_kept_call_adds_no_notice_for_the_model():
    @lw.tool(needs_approval=True)
    def refund_order() -> None: ...

    model = ScriptedModel(call(refund_order), "Not yet.", "Hello.")
    agent = lw.Agent(model, tools=[refund_order])
    await agent.run("Refund", session="s")
    await agent.run("Any update?", session="s", keep_pending=True)
    await agent.store.rewind("s", 2)
    await agent.run("Hi", session="s")
    assert [message.text for message in model.requests[-1].messages] == ["Hi"]
