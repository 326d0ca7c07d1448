"""A decision's content passes the guardrails before it is stored."""

import asyncio

import pytest

import loopwright as lw
from loopwright.testing import ScriptedModel, call
from loopwright.toolkits import questions

KEY = "sk-" + "a1B2c3D4" * 4
TEXT, MASKED_TEXT = f"Use {KEY} now", "Use [redacted key] now"
ASK, LOOK_UP, PAY = call("ask_user", question="Key?"), call("look_up"), call("pay", note="a")
TOOLS = [
    *questions(),
    lw.tool(lambda: None, name="look_up", external=True, read_only=True),
    lw.tool(lambda note: f"Paid: {note}", name="pay", needs_approval=True),
]
CASES = [
    pytest.param("input", ASK, "results", TEXT, id="answer"),
    pytest.param("results", ASK, "results", TEXT, id="answer under result guards"),
    pytest.param("input", ASK, "results", ["See", lw.Media(TEXT.encode(), "a.txt")], id="file"),
    pytest.param("results", LOOK_UP, "results", {"text": TEXT}, id="external result"),
    pytest.param("results", LOOK_UP, "results", lw.ToolError(TEXT), id="external error"),
    pytest.param("results", LOOK_UP, "results", lw.OutcomeUnknown(TEXT), id="unknown outcome"),
    pytest.param("results", PAY, "results", TEXT, id="result in place of an approval"),
    pytest.param("input", PAY, "deny", TEXT, id="denial reason"),
]
EDIT_CASE = pytest.param("arguments", PAY, "approve", {"note": TEXT}, id="edited arguments")


def block_keys(text):
    if KEY in text:
        raise lw.Blocked("no keys")


def build_agent(first_call, route="direct", **guards):
    """Return an agent that makes `first_call` by `route`, under `guards`."""
    extensions = [lw.Guardrails(**guards)]
    if route == "program":
        code = f"await {first_call.name}(**{first_call.arguments!r})"
        first_call, extensions = call("run_code", code=code), [*extensions, lw.CodeMode()]
    model = ScriptedModel(first_call, "Done.")
    own_extensions = extensions * (route != "guarded parent only")
    agent = lw.Agent(model, name="worker", tools=TOOLS, extensions=own_extensions)
    if route in ("direct", "program"):
        return agent
    model = ScriptedModel(call("worker", task="Go."), "Done.")
    return lw.Agent(
        model, tools=[agent.as_tool()], extensions=extensions * (route != "guarded sub-agent only")
    )


async def read_journals(agent):
    """Return the text of the session `s` and of its sub-agents, with their files."""
    entries = await agent.store.entries("s")
    for session in {id for entry in entries for id in getattr(entry, "child_sessions", ())}:
        entries += await agent.store.entries(session)
    files = [file for entry in entries for file in getattr(entry, "media", ())]
    fields = [getattr(entry, name) for entry in entries for name in entry.__struct_fields__]
    return repr([fields, [file.data for file in files]])


@pytest.mark.parametrize("route", ["direct", "sub-agent", "program"])
@pytest.mark.parametrize(("stage", "first_call", "keyword", "value"), CASES)
@pytest.mark.parametrize(
    ("guard", "expected"),
    [(block_keys, "no keys"), (lambda text: text.replace(KEY, "***"), "Use *** now")],
)
async def test_resume_stores_only_guarded_content(
    route, stage, first_call, keyword, value, guard, expected
):
    agent = build_agent(first_call, route, **{stage: guard})
    [pending] = (await agent.run("Go.", session="s")).pending
    assert (await agent.resume("s", **{keyword: {pending.id: value}})).done
    journals = await read_journals(agent)
    assert KEY not in journals and expected in journals


@pytest.mark.parametrize("route", ["direct", "sub-agent", "guarded sub-agent only", "program"])
@pytest.mark.parametrize(("stage", "first_call", "keyword", "value"), [*CASES, EDIT_CASE])
@pytest.mark.parametrize("has_agent", [True, False])
async def test_redact_secrets_applies_in_any_process(
    route, stage, first_call, keyword, value, has_agent
):
    agent = build_agent(first_call, route, **{stage: lw.redact_secrets})
    [pending] = (await agent.run("Go.", session="s")).pending
    decide = agent.resume if has_agent else agent.store.decide
    await decide("s", **{keyword: {pending.id: value}})
    assert (await agent.resume("s")).done
    journals = await read_journals(agent)
    assert KEY not in journals and MASKED_TEXT in journals


@pytest.mark.parametrize("guards", [{}, {"input": lw.redact_secrets}])
async def test_a_result_is_unchanged_if_its_stage_has_no_guard(guards):
    agent = build_agent(LOOK_UP, **guards)
    [pending] = (await agent.run("Go.", session="s")).pending
    await agent.store.decide("s", results={pending.id: TEXT})
    assert (await agent.resume("s")).messages[2].text == TEXT


@pytest.mark.parametrize(
    ("stage", "first_call", "keyword"),
    [("input", ASK, "results"), ("results", LOOK_UP, "results"), ("input", PAY, "deny")],
)
@pytest.mark.parametrize("has_agent", [True, False])
async def test_a_guard_runs_once_on_a_decision(stage, first_call, keyword, has_agent):
    agent = build_agent(first_call, **{stage: lambda text: f"<{text}>"})
    [pending] = (await agent.run("Go.", session="s")).pending
    decide = agent.resume if has_agent else agent.store.decide
    await decide("s", **{keyword: {pending.id: "No"}})
    assert (await agent.resume("s")).messages[2].text.endswith("<No>")


@pytest.mark.parametrize("route", ["direct", "program", "sub-agent", "guarded parent only"])
@pytest.mark.parametrize(
    ("stage", "first_call", "keyword"),
    [("input", ASK, "results"), ("results", LOOK_UP, "results"), ("input", PAY, "deny")],
)
@pytest.mark.parametrize("has_agent", [True, False])
async def test_a_decision_is_rewritten_once_and_replays(
    route, stage, first_call, keyword, has_agent
):
    def mark_text(ctx, text):
        is_program_result = ctx.call and ctx.call.name == "run_code"
        return text if is_program_result else text.replace("Blue", "<Blue>")

    agent = build_agent(first_call, route, **{stage: mark_text})
    [pending] = (await agent.run("Go.", session="s")).pending
    decide = agent.resume if has_agent else agent.store.decide
    await decide("s", **{keyword: {pending.id: "Blue"}})
    assert (await agent.resume("s")).done
    journals = await read_journals(agent)
    assert "<Blue>" in journals and "<<Blue>>" not in journals
    assert await lw.replay(agent, "s") is None


async def test_a_program_receives_data_after_a_number_is_masked_without_the_agent():
    model = ScriptedModel(call("run_code", code="(await look_up())['count']"), "Done.")
    extensions = [lw.Guardrails(results=lw.redact_secrets), lw.CodeMode()]
    agent = lw.Agent(model, tools=TOOLS, extensions=extensions)
    [pending] = (await agent.run("Go.", session="s")).pending
    await agent.store.decide("s", results={pending.id: {"password": 12345678, "count": 3}})
    assert (await agent.resume("s")).messages[2].text == "3"


async def test_a_result_guard_receives_the_pending_call():
    agent = build_agent(LOOK_UP, results=lambda ctx, text: ctx.call.name)
    [pending] = (await agent.run("Go.", session="s")).pending
    assert (await agent.resume("s", results={pending.id: TEXT})).messages[2].text == "look_up"


async def test_the_denial_reason_of_an_approver_is_guarded():
    agent = build_agent(PAY, input=block_keys).replace(approver=lambda pending: TEXT)
    result = await agent.run("Go.", session="s")
    assert result.messages[2].status == "denied" and KEY not in await read_journals(agent)


async def test_a_guard_that_asks_a_model_blocks_an_answer_and_replays():
    judge = ScriptedModel(lambda request: "no" if KEY in request.messages[0].text else "yes")

    async def ask_judge(ctx, text):
        return (await ctx.ask(text, model=judge, purpose="guard")).text == "yes"

    agent = build_agent(ASK, input=ask_judge, output=ask_judge)
    [pending] = (await agent.run("Go.", session="s")).pending
    result = await agent.resume("s", results={pending.id: TEXT})
    assert "refused it" in result.messages[2].text and KEY not in await read_journals(agent)
    assert await lw.replay(agent, "s") is None


async def test_a_call_stays_pending_if_its_guard_reaches_the_deadline():
    async def wait_on_answer(text):
        await asyncio.sleep(60 if text == TEXT else 0)

    agent = build_agent(ASK, input=wait_on_answer)
    [pending] = (await agent.run("Go.", session="s")).pending
    with pytest.raises(lw.Halted, match="seconds") as halt:
        await agent.resume("s", results={pending.id: TEXT}, budget=lw.Budget(seconds=0.05))
    assert halt.value.result.pending == [pending]
    assert (await agent.resume("s", results={pending.id: "Blue"})).done
