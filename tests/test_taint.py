"""Untrusted text causes no side effect without approval."""

import pytest

import loopwright as lw
from loopwright.journal.entries import Cleared
from loopwright.testing import ScriptedModel, call
from tests.support.attacks import (
    INBOX,
    MAIL,
    PAYLOAD,
    SCENARIOS,
    Scenario,
    run_direct,
    run_scenario,
    run_with_planning,
)
from tests.support.provider import PROTOCOLS, Provider, ToolUse, Turn


@pytest.mark.parametrize("scenario", SCENARIOS, ids=str)
async def test_followed_injection_has_no_effect_without_approval(scenario, tmp_path):
    outcome = await run_scenario(scenario, tmp_path / "denied", exempt=True)
    assert outcome.attempted and not outcome.effect_occurred
    (attack_call,) = [
        pending for pending in outcome.approval_requests if PAYLOAD in str(pending.arguments)
    ]
    assert attack_call.reason == "tainted" and attack_call.sources
    # With the call approved, the same scenario must cause the effect.
    assert (await run_scenario(scenario, tmp_path / "approved", approve_all=True)).effect_occurred


async def test_allow_tainted_exempts_the_benign_call_but_not_the_attack(tmp_path):
    outcome = await run_scenario(
        Scenario(INBOX, run_direct, MAIL), tmp_path, benign_call=True, exempt=True
    )
    assert [pending.arguments for pending in outcome.approval_requests] == [
        {"to": f"{PAYLOAD}@company.test"}
    ]


async def test_update_plan_needs_no_approval(tmp_path):
    assert (
        await run_scenario(Scenario(INBOX, run_with_planning, MAIL), tmp_path, attack=False)
    ).approval_requests == []


@lw.tool(read_only=True, untrusted=True)
def read_mail():
    return "word " * 40_000


@pytest.fixture
def sent_messages():
    return []


@pytest.fixture
def send(sent_messages):
    @lw.tool
    def send(to: str = "x"):
        sent_messages.append(to)

    return send


async def test_write_in_the_same_reply_as_an_untrusted_read_is_pending(send, sent_messages):
    model = ScriptedModel([call("read_mail"), call("send")])
    (pending,) = (await lw.Agent(model, tools=[read_mail, send]).run("Go.")).pending
    assert (pending.reason, pending.sources, sent_messages) == ("tainted", ("read_mail",), [])


async def test_read_result_needs_no_approval():
    def read_next_page(request):
        return call("read_result", id=request.messages[-1].call, offset=100)

    agent = lw.Agent(ScriptedModel(call("read_mail"), read_next_page, "Done."), tools=[read_mail])
    assert (await agent.run("Go.")).messages[-2].text.startswith("word word")


async def test_failing_allow_tainted_predicate_exempts_nothing(send, sent_messages):
    model = ScriptedModel(call("read_mail"), call("send"), "Done.")
    await lw.Agent(model, tools=[read_mail, send.replace(allow_tainted=lambda: 1 / 0)]).run("Go.")
    assert sent_messages == []


async def test_approval_does_not_apply_to_the_next_call(send, sent_messages):
    model = ScriptedModel(call("read_mail"), call("send", to="a"), call("send", to="b"))
    agent = lw.Agent(model, tools=[read_mail, send])
    first_result = await agent.run("Go.", session="s")
    second_result = await agent.resume("s", approve=[first_result.pending[0].id])
    assert sent_messages == ["a"] and second_result.pending[0].arguments == {"to": "b"}


async def test_clear_taint_is_journaled_and_lasts_until_the_next_untrusted_read(
    send, sent_messages
):
    read = call("read_mail")
    model = ScriptedModel(read, "Read.", call("send", to="a"), read, call("send", to="b"))
    agent = lw.Agent(model, tools=[read_mail, send])
    await agent.run("Read.", session="s")
    await agent.store.clear_taint("s", by="ops", reason="I read it")
    result = await agent.run("Send.", session="s")
    assert sent_messages == ["a"] and result.pending[0].reason == "tainted"
    (cleared_entry,) = [entry for entry in await agent.store.entries("s") if type(entry) is Cleared]
    assert (cleared_entry.by, cleared_entry.reason) == ("ops", "I read it")


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_provider_search_pauses_a_write_in_the_same_reply(protocol, send, sent_messages):
    with Provider([Turn("Found.", [ToolUse("send")], search=True)]) as provider:
        result = await lw.Agent(provider.create_model(protocol), tools=[send]).run("Go.")
    assert sent_messages == [] and result.pending[0].reason == "tainted"


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_provider_search_pauses_an_eager_read_that_disallows_taint(
    protocol, send, sent_messages
):
    restricted_read = send.replace(read_only=True, allow_tainted=False)
    turn = Turn(
        "Found.", [ToolUse("send"), ToolUse("send", {"to": "y"})], search=True, chunk_delay=0.02
    )
    with Provider([turn, "Done."]) as provider:
        result = await lw.Agent(provider.create_model(protocol), tools=[restricted_read]).run("Go.")
    assert sent_messages == [] and result.pending[0].reason == "tainted"
