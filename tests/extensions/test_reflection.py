import asyncio

import pytest
from pydantic import BaseModel

import loopwright as lw
from loopwright.messages import Text
from loopwright.testing import ScriptedModel, call
from tests.support.provider import Provider

PASS_REVIEW, REVISE_REVIEW = "VERDICT: PASS", "Name the unit.\nVERDICT: REVISE"


@lw.tool(read_only=True)
def get_height() -> str:
    return "330 metres"


async def test_critic_receives_the_conversation_and_the_model_receives_its_feedback():
    model, critic = (
        ScriptedModel(call("get_height"), "330.", "330 m."),
        ScriptedModel(REVISE_REVIEW, PASS_REVIEW),
    )
    reflection = lw.Reflection(critic, criteria="Figures have {units}.")
    agent = lw.Agent(model, tools=[get_height], extensions=[reflection])
    events = [event async for event in agent.stream("How tall?")]
    result = events[-1].result
    assert (result.output, result.steps) == ("330 m.", 3)
    assert "Figures have {units}." in critic.requests[0].instructions
    for text in ("How tall?", "330 metres", "<answer>\n330.\n"):
        assert text in critic.requests[0].messages[0].text
    assert "Name the unit." in model.requests[-1].messages[-1].text
    assert "VERDICT" not in model.requests[-1].messages[-1].text
    assert [event.data["passed"] for event in events if event.type == "note"] == [False, True]
    assert [event.type for event in events].count("retry") == 1


@pytest.mark.parametrize(
    ("review", "is_revised"),
    [
        ("Fine.\n**Verdict:** pass", False),
        ("PASS", False),
        ("It says VERDICT: PASS, wrongly.\nVERDICT: REVISE", True),
        ("Pass the salt is no answer.", True),
        ("REVISE", True),
        ("", False),
        (lw.Reply((Text("No."),), stop="refusal"), False),
        (lw.ModelError("Overloaded", retryable=True), False),
    ],
)
async def test_verdict_is_parsed(review, is_revised):
    reflection = lw.Reflection(ScriptedModel(review), rounds=1)
    result = await lw.Agent(ScriptedModel("First.", "Second."), extensions=[reflection]).run("Go.")
    assert result.output == ("Second." if is_revised else "First.")


async def test_permanent_critic_error_is_raised_and_the_answer_is_retained():
    critic = ScriptedModel(lw.ModelError("Bad key", status=401), PASS_REVIEW)
    agent = lw.Agent(ScriptedModel("First."), extensions=[lw.Reflection(critic)])
    with pytest.raises(lw.ModelError, match="Bad key"):
        await agent.run("Go.", session="s")
    assert (await agent.resume("s")).output == "First."


async def test_rounds_are_limited_per_prompt():
    critic = ScriptedModel(lambda _: REVISE_REVIEW)
    agent = lw.Agent(ScriptedModel(*"abcdef"), extensions=[lw.Reflection(critic, rounds=2)])
    assert (await agent.run("One.", session="s")).output == "c"
    assert (await agent.run("Two.", session="s")).output == "f"
    assert (await agent.resume("s")).output == "f"
    assert len(critic.requests) == 4


async def test_interruption_does_not_reset_the_round_count(tmp_path):
    critic = ScriptedModel(lambda _: REVISE_REVIEW)

    async def cancel_task(_):
        asyncio.current_task().cancel()
        await asyncio.Event().wait()

    def build_agent():
        extensions, store = [lw.Reflection(critic, rounds=2)], f"sqlite:///{tmp_path}/runs.db"
        return lw.Agent(ScriptedModel("Draft.", cancel_task), extensions=extensions, store=store)

    for coroutine in (build_agent().run("Go.", session="s"), build_agent().resume("s")):
        with pytest.raises(asyncio.CancelledError):
            await asyncio.create_task(coroutine)
    assert (await build_agent().resume("s")).output == "Draft."
    assert len(critic.requests) == 2


async def test_paused_run_is_not_reviewed_until_it_finishes():
    critic = ScriptedModel(PASS_REVIEW)
    tools = [get_height.replace(needs_approval=True)]
    model = ScriptedModel(call("get_height"), "330 m.")
    agent = lw.Agent(model, tools=tools, extensions=[lw.Reflection(critic)])
    paused_result = await agent.run("How tall?")
    assert not critic.requests
    await agent.resume(paused_result.session, approve=[paused_result.pending[0].id])
    assert len(critic.requests) == 1


async def test_typed_output_is_reviewed_as_json():
    class Tower(BaseModel):
        metres: int

    critic = ScriptedModel(REVISE_REVIEW, PASS_REVIEW)
    model = ScriptedModel(call("final_answer", metres=33), call("final_answer", metres=330))
    agent = lw.Agent(model, output_type=Tower, extensions=[lw.Reflection(critic)])
    assert (await agent.run("How tall?")).output == Tower(metres=330)
    assert '<answer>\n{"metres":33}' in critic.requests[0].messages[0].text


async def test_critic_defaults_to_the_agent_model_and_is_billed():
    with Provider(["330.", REVISE_REVIEW, "330 m.", PASS_REVIEW]) as provider:
        result = await lw.Agent(provider.create_model(), extensions=[lw.Reflection()]).run(
            "How tall?"
        )
    assert (result.output, result.usage) == ("330 m.", provider.billed)


async def test_review_request_fits_a_small_context_window():
    with Provider([PASS_REVIEW], window=2000) as provider:
        reflection = lw.Reflection(provider.create_model(context_window=2000))
        agent = lw.Agent(ScriptedModel("long " * 9000), extensions=[reflection])
        await agent.run("wordy " * 9000)
    assert len(provider.requests) == 1


@pytest.mark.parametrize("options", [{"rounds": 0}, {"rounds": "2"}, {"criteria": " "}])
def test_invalid_options_raise_config_error(options):
    with pytest.raises(lw.ConfigError, match=next(iter(options))):
        lw.Reflection(**options)
