"""Provider faults and features, tested through an agent."""

import itertools

import pydantic
import pytest

import loopwright as lw
from tests.support.provider import PROTOCOLS, ErrorResponse, Provider, ToolUse, Turn, call


@pytest.fixture
def payments():
    return []


@pytest.fixture
def send_payment(payments):
    def send_payment(usd: int = 0) -> str:
        """Send a payment of `usd` dollars."""
        payments.append(usd)
        return f"Paid {usd}."

    return send_payment


@pytest.fixture
def store(tmp_path):
    return f"sqlite:///{tmp_path / 'runs.db'}"


def list_replies(result):
    return [message for message in result.messages if isinstance(message, lw.Reply)]


@pytest.mark.parametrize(
    "call_id", ["", "same", "functions.pay:0" * 9], ids=["blank", "reused", "invalid"]
)
async def test_calls_with_invalid_ids_each_run_and_survive_a_reload(
    protocol, call_id, send_payment, payments, store
):
    turns = [
        Turn(calls=[ToolUse("send_payment", {"usd": usd}, call_id) for usd in pair])
        for pair in ((1, 2), (3, 4))
    ]
    with Provider([*turns, "Done", "Still here"]) as provider:
        for prompt in ("Pay", "And?"):
            agent = lw.Agent(provider.create_model(protocol), tools=[send_payment], store=store)
            result = await agent.run(prompt, session="s")
    assert payments == [1, 2, 3, 4]
    assert provider.requests[-1].results == [f"Paid {usd}." for usd in payments]
    assert len({tool_call.id for reply in list_replies(result) for tool_call in reply.calls}) == 4


@pytest.mark.parametrize("arguments", ["", "null"])
async def test_call_without_arguments_runs_when_finish_reason_is_stop(
    arguments, send_payment, payments
):
    with Provider([Turn(calls=[("send_payment", arguments)], stop="stop"), "Done"]) as provider:
        await lw.Agent(provider.create_model("openai-chat"), tools=[send_payment]).run("Pay")
    assert payments == [0]


async def test_tool_use_failed_error_is_sent_to_the_model(send_payment, payments):
    rejection = ErrorResponse(400, "usd must be an integer", "tool_use_failed")
    with Provider([rejection, call("send_payment", usd=5), "Done"]) as provider:
        await lw.Agent(provider.create_model("groq:x"), tools=[send_payment]).run("Pay")
    assert payments == [5] and "usd must be an integer" in provider.requests[1].last.text


@pytest.mark.parametrize("stop", ["length", "end"])
async def test_call_truncated_before_its_arguments_does_not_run(
    protocol, stream, stop, send_payment, payments
):
    truncated_turn = Turn(calls=[("send_payment", "")], stop=stop, usage=lw.Usage(9, output=50))
    with Provider([truncated_turn, "Sorry"]) as provider:
        model = provider.create_model(protocol, stream=stream, max_tokens=50)
        await lw.Agent(model, tools=[send_payment]).run("Pay")
    assert not payments and "limit" in provider.requests[1].results[0]


@pytest.mark.parametrize("fault", ["eof", "cut", "error", "silent"])
async def test_incomplete_stream_is_retried_and_its_write_does_not_run(
    protocol, fault, send_payment, payments
):
    broken_turn = Turn("Paying", [("send_payment", {"usd": 1})], chunk_delay=0.01, fault=fault)
    with Provider([broken_turn, call("send_payment", usd=2), "Done"]) as provider:
        model = provider.create_model(protocol, idle_timeout=0.5 if fault == "silent" else None)
        result = await lw.Agent(model, tools=[send_payment]).run("Pay")
    assert (payments, len(list_replies(result)), result.output) == ([2], 2, "Done")


async def test_agent_adds_no_retries_to_those_of_the_model(protocol):
    with (
        Provider(lambda request: ErrorResponse(429, retry_after=0.01)) as provider,
        pytest.raises(lw.ModelError),
    ):
        await lw.Agent(provider.create_model(protocol, retries=3)).run("Go")
    assert len(provider.requests) == 4


@pytest.mark.parametrize(
    ("first_protocol", "second_protocol"), list(itertools.permutations(PROTOCOLS, 2))
)
async def test_session_switches_between_providers(
    first_protocol, second_protocol, send_payment, payments, store
):
    def build_response(request):
        thinking = f"Thought of {request.protocol}."
        if request.last.role == "tool":
            return Turn("Done", thinking=thinking)
        return Turn(
            "Paying",
            [("send_payment", {"usd": request.index}), ("send_payment", {"usd": 9})],
            thinking,
        )

    with Provider(build_response) as provider:
        for protocol in (first_protocol, second_protocol, first_protocol):
            agent = lw.Agent(provider.create_model(protocol), tools=[send_payment], store=store)
            assert (await agent.run("Pay", session="s")).output == "Done"
    assert provider.requests[-1].results == [f"Paid {usd}." for usd in (0, 9, 2, 9, 4, 9)]
    thinking_texts = [
        "".join(message.thinking) for message in provider.requests[-1].messages if message.thinking
    ]
    assert thinking_texts == [f"Thought of {first_protocol}."] * 3
    assert f"Thought of {first_protocol}.".encode() not in provider.requests[3].raw


async def test_fallback_continues_between_a_call_and_its_result(send_payment, payments):
    with Provider(
        [Turn(calls=[("send_payment", {})], thinking="Hm"), ErrorResponse(529), "Done"]
    ) as provider:
        models = [provider.create_model("anthropic", retries=0), provider.create_model("gemini")]
        assert (await lw.Agent(models, tools=[send_payment]).run("Pay")).output == "Done"
    assert (payments, provider.requests[-1].protocol) == ([0], "gemini")


async def test_changed_instructions_omit_prefix_bound_thinking(send_payment, store):
    with Provider([Turn(calls=[("send_payment", {})], thinking="Hm"), "Done"] * 2) as provider:
        for instructions in ("Be kind.", "Be brief."):
            agent = lw.Agent(
                provider.create_model(),
                instructions=instructions,
                tools=[send_payment],
                store=store,
            )
            await agent.run("Pay", session="s")
    assert [message.thinking for message in provider.requests[-1].messages if message.calls] == [
        [],
        ["Hm"],
    ]


async def test_paused_reply_is_resent_without_an_added_prompt():
    with Provider([Turn("Searching", search=True, stop="pause"), "Found"]) as provider:
        await lw.Agent(provider.create_model()).run("Look")
    assert [message.role for message in provider.requests[1].messages] == ["user", "assistant"]


class Part(pydantic.BaseModel):
    name: str
    parts: list[Part] | None = None


class Receipt(pydantic.BaseModel):
    usd: int


async def test_recursive_argument_is_passed_to_the_tool(protocol):
    def get_first_name(assembly: Part) -> str:
        return assembly.parts[0].name

    with Provider(
        [call("get_first_name", assembly={"name": "a", "parts": [{"name": "b"}]}), "Done"]
    ) as provider:
        await lw.Agent(provider.create_model(protocol), tools=[get_first_name]).run("Build")
    assert provider.requests[1].results == ["b"]


async def test_tools_run_on_a_server_that_ignores_them_with_response_format(send_payment, payments):
    def build_response(request):
        if request.output:
            return '{"usd": 0}'
        return call("final_answer" if request.results else "send_payment", usd=5)

    with Provider(build_response) as provider:
        agent = lw.Agent(provider.create_model("vllm:x"), tools=[send_payment], output_type=Receipt)
        assert (await agent.run("Pay")).output == Receipt(usd=5)
    assert payments == [5]


async def test_native_output_works_with_tools(protocol, send_payment):
    with Provider([call("send_payment", usd=5), '{"usd": 5}']) as provider:
        model = provider.create_model(protocol, native_output=True)
        result = await lw.Agent(model, tools=[send_payment], output_type=Receipt).run("Pay")
    assert result.output == Receipt(usd=5)
    assert all(
        request.output and "final_answer" not in request.tools for request in provider.requests
    )


async def test_cost_matches_the_billed_usage(protocol, send_payment):
    price = lw.Price(2, 10, cache_read=0.2, cache_write=2.5)
    with Provider([call("send_payment"), "Done"], cache=True) as provider:
        result = await lw.Agent(
            provider.create_model(protocol, price=price), tools=[send_payment]
        ).run("Pay")
    assert result.usage == provider.billed and result.usage.cache_read
    assert result.cost == pytest.approx(price.cost(provider.billed))
