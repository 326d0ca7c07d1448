"""Recovery from SmolLM3's failure modes. A scripted provider replaces its server."""

import contextlib
from types import SimpleNamespace

import pytest

import loopwright as lw
from tests.support.provider import Provider, Turn, call

CALL_TEXT = '{"name": "pay", "arguments": {"usd": 5}}'


@lw.tool
def pay(usd: int) -> str:
    """Pay the bill."""
    if usd < 0:
        raise lw.ToolError("usd must be positive.")
    return f"Paid {usd}."


@pytest.fixture
def providers():
    return []


@pytest.fixture
def create_agent(monkeypatch, providers):
    with contextlib.ExitStack() as stack:

        def create_scripted_agent(*script, **options):
            provider = stack.enter_context(Provider(list(script)))
            providers.append(provider)
            server = SimpleNamespace(
                url=provider.get_base_url("openai-chat").removesuffix("/v1"),
                api_key="k",
                context_window=8192,
                control_tokens=[],
                prefix_cache=None,
                is_running=True,
            )
            monkeypatch.setattr("loopwright.models.local.model.get_server", lambda *_: server)
            return lw.Agent("local", **{"tools": [pay]} | options)

        yield create_scripted_agent


async def collect_stream(agent):
    events = [event async for event in agent.stream("Pay")]
    return [event.text for event in events if event.type == "text"], events[-1].result


def get_tool_results(result):
    return [message.text for message in result.messages if type(message) is lw.ToolResult]


@pytest.mark.parametrize(
    "script", [[CALL_TEXT], [f"\n{CALL_TEXT}\n"], [Turn(CALL_TEXT, fault="cut"), CALL_TEXT]]
)
async def test_untagged_call_runs_and_is_not_streamed_as_text(create_agent, script):
    deltas, result = await collect_stream(create_agent(*script, "It is paid."))
    assert get_tool_results(result) == ["Paid 5."]
    assert "".join(deltas) == result.output == "It is paid."
    assert len(deltas) > 1


async def test_untagged_call_requires_approval(create_agent):
    guarded_tool = lw.tool(lambda usd: "Paid.", name="pay", needs_approval=True)
    result = await create_agent(CALL_TEXT, tools=[guarded_tool]).run("Pay")
    assert len(result.pending) == 1


@pytest.mark.parametrize(
    "text",
    [
        f"You could send {CALL_TEXT}",
        f"{CALL_TEXT} is what I would send.",
        f"```json\n{CALL_TEXT}\n```",
        '{"name": "pay", "arguments": {}, "note": "an example"}',
        "I will pay now.\npay(usd=5)",
        "<tool_call>pay",
    ],
)
async def test_call_inside_text_is_neither_run_nor_returned(create_agent, text):
    result = await create_agent(text, call("pay", usd=7), "It is paid.").run("Pay")
    assert (get_tool_results(result), result.output) == (["Paid 7."], "It is paid.")


async def test_run_fails_if_every_reply_has_a_call_inside_text(create_agent):
    with pytest.raises(lw.ModelError, match="written as text"):
        await create_agent(*[f"Send {CALL_TEXT}"] * 4).run("Pay")


@pytest.mark.parametrize(
    "text",
    [
        '{"name": "Biscuit", "arguments": {}}',
        '{"name": "pay"}',
        '{"na',
        "I used pay(usd=5) for that.",
        "\n".join(f"Invoice {number} is paid in full." for number in range(60)),
        "A paragraph of moderate length that is quoted in full. " * 3,
    ],
)
async def test_other_text_is_the_answer(create_agent, text):
    deltas, result = await collect_stream(create_agent(text))
    assert "".join(deltas) == result.output == text


async def test_answer_after_a_tool_error_is_retried_and_its_tokens_are_counted(create_agent):
    usage = lw.Usage(input=1000, output=10)
    agent = create_agent(
        Turn(calls=[("pay", {"usd": -5})], usage=usage),
        Turn("I cannot pay.", usage=usage),
        Turn(calls=[("pay", {"usd": 5})], usage=usage),
        Turn("It is paid.", usage=usage),
    )
    result = await agent.run("Pay")
    assert (get_tool_results(result)[-1], result.output) == ("Paid 5.", "It is paid.")
    assert result.usage.input_tokens == 4000


async def test_answer_after_a_tool_error_is_retried_once_for_each_prompt(create_agent):
    agent = create_agent(call("pay", usd=-5), "No.", call("pay", usd=-6), "It failed twice.")
    assert (await agent.run("Pay")).output == "It failed twice."


async def test_answer_after_a_denied_call_is_not_retried(create_agent):
    guarded_tool = lw.tool(lambda usd: "Paid.", name="pay", needs_approval=True)
    agent = create_agent(call("pay", usd=5), "It was denied.", tools=[guarded_tool])
    paused_result = await agent.run("Pay")
    result = await agent.resume(paused_result.session, deny=[paused_result.pending[0].id])
    assert result.output == "It was denied."


@pytest.mark.parametrize("unit", ["0", "Let me check the time again. "])
async def test_repeating_text_halts_the_run_before_the_stream_ends(create_agent, unit):
    agent = create_agent(Turn(unit * (1500 // len(unit)), fault="silent"))
    with pytest.raises(lw.Halted, match="repetition"):
        await agent.run("Pay")


async def test_repeating_arguments_are_retried_before_the_stream_ends(create_agent):
    looping_call = Turn(calls=[("pay", {"usd": 5, "note": "ab" * 700})], fault="silent")
    result = await create_agent(looping_call, call("pay", usd=7), "It is paid.").run("Pay")
    assert get_tool_results(result) == ["Paid 7."]


async def test_answer_with_a_number_from_no_message_is_retried_once(create_agent):
    agent = create_agent(call("pay", usd=15), "I paid 15 and 27.", "I paid 15, so 85 remain.")
    assert (await agent.run("Pay")).output == "I paid 15, so 85 remain."


async def test_answer_that_reads_a_fractional_part_as_a_number_is_retried(create_agent):
    agent = create_agent(call("pay", usd=15), "I paid 15 after 55 minutes.", "I waited 7.55 hours.")
    assert (await agent.run("Pay in 7.55 hours")).output == "I waited 7.55 hours."


async def test_answer_with_numbers_from_messages_is_not_retried(create_agent):
    agent = create_agent(call("pay", usd=1500), "1. I paid 1,500 for order 42.")
    assert (await agent.run("Pay order 42")).output == "1. I paid 1,500 for order 42."


async def test_call_bias_depends_on_the_previous_results(create_agent, providers):
    result = await create_agent(*[call("pay", usd=5)] * 3, "Paid.").run("Pay")
    assert result.messages[-2].status == "repeated"
    biases = [dict(request.body["logit_bias"])[128015] for request in providers[0].requests]
    assert biases == [0, 7, 0, -100]


async def test_call_as_text_after_a_repeated_call_is_sent_back_for_an_answer(
    create_agent, providers
):
    script = *[call("pay", usd=5)] * 3, f"I will send {CALL_TEXT}", "Paid."
    assert (await create_agent(*script).run("Pay")).output == "Paid."
    body = providers[0].requests[-1].body
    assert "Answer in words" in body["messages"][-1]["content"]
    assert dict(body["logit_bias"])[128015] == -100


async def test_call_bias_applies_after_only_the_first_error(create_agent, providers):
    await create_agent(*[call("pay", usd=usd) for usd in (-1, -2, 3)], "Paid.").run("Pay")
    biases = [dict(request.body["logit_bias"])[128015] for request in providers[0].requests]
    assert biases == [0, 7, 0, 7]


@pytest.mark.parametrize("timestamp", ["2030-01-11T17:00:00-03:00", "2030-01-11T17:00Z"])
async def test_call_that_drops_the_offset_of_a_timestamp_is_retried(create_agent, timestamp):
    def schedule(when: str) -> str:
        return when

    script = [call("schedule", when=text) for text in ("2030-01-11 at 17:00 in Zurich", timestamp)]
    result = await create_agent(*script, "Done.", tools=[schedule]).run(f"Schedule {timestamp}.")
    assert get_tool_results(result) == [timestamp]
