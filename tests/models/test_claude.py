"""Claude's request parameters, reply metadata and limits."""

import json

import pydantic
import pytest

import loopwright as lw
from loopwright.messages import Billing
from tests.support.provider import ErrorResponse, Provider, RawResponse, Turn, call, replies

ADAPTIVE_THINKING = {"type": "adaptive", "display": "summarized"}
SCHEMA_LIMIT_ERROR = ErrorResponse(400, "Schema is too complex for compilation.")


class Verdict(pydantic.BaseModel):
    is_approved: bool


def get_total() -> int:
    """Return the order total."""
    return 42


def build_message(*blocks, stop_reason="end_turn", **usage):
    message = {"type": "message", "id": "msg_1", "model": "claude-served", "content": blocks}
    usage = {"input_tokens": 20, "output_tokens": 5, **usage}
    return RawResponse(json.dumps(message | {"stop_reason": stop_reason, "usage": usage}).encode())


def build_text(text):
    return {"type": "text", "text": text}


async def capture_body(model_id, **options):
    with Provider(["Hi"]) as provider:
        await provider.create_model(f"anthropic:{model_id}", **options).ask("Go")
    return provider.requests[0].body


async def parse_response(response):
    with Provider([response]) as provider:
        return await provider.create_model().ask("Go")


@pytest.mark.parametrize(
    ("model_id", "options", "expected"),
    [
        ("claude-sonnet-5-6", {}, 64_000),
        ("claude-opus-7", {"effort": "max"}, 64_000),
        ("claude-haiku-4-5-20251001", {}, 64_000),
        ("claude-haiku-4-5", {"max_tokens": 100_000}, 64_000),
        ("claude-opus-4-1", {"effort": "max"}, 32_000),
        ("claude-3-haiku-20240307", {"effort": "max"}, 4096),
        ("claude-sonnet-5-6", {"max_tokens": 50}, 50),
        ("other-model", {}, 16_384),
    ],
)
async def test_max_tokens_depends_on_the_model(model_id, options, expected):
    assert (await capture_body(model_id, **options))["max_tokens"] == expected


@pytest.mark.parametrize(
    ("model_id", "options", "expected"),
    [
        ("claude-sonnet-5-6", {}, ADAPTIVE_THINKING),
        ("claude-mythos-preview", {}, ADAPTIVE_THINKING),
        ("claude-opus-4-8", {}, None),
        ("claude-default", {}, None),
        ("other-model", {}, None),
        ("other-model", {"effort": "high"}, ADAPTIVE_THINKING),
        ("claude-opus-5", {"extra": {"thinking": {"type": "disabled"}}}, {"type": "disabled"}),
        ("claude-opus-5", {"effort": "none"}, {"type": "disabled"}),
        ("claude-haiku-5-5", {"effort": "none"}, {"type": "disabled"}),
        ("claude-sonnet-5-5", {"effort": "none"}, {"type": "between_tools"}),
        ("claude-opus-5-5", {"effort": "none"}, ADAPTIVE_THINKING),
        ("claude-opus-4-8", {"effort": "none"}, None),
        (
            "alias",
            {"base_model": "claude-haiku-4-5", "effort": "low"},
            {"type": "enabled", "budget_tokens": 2048},
        ),
    ],
)
async def test_thinking_depends_on_the_model(model_id, options, expected):
    assert (await capture_body(model_id, **options)).get("thinking") == expected


@pytest.mark.parametrize(
    ("model_id", "options", "expected"),
    [
        ("claude-sonnet-5-6", {"temperature": 0, "top_p": 0.5}, {}),
        ("claude-opus-4-7", {"temperature": 0}, {}),
        ("claude-haiku-4-5", {"temperature": 0, "top_p": 0.5}, {"temperature": 0}),
        ("claude-haiku-4-5", {"top_p": 0.5}, {"top_p": 0.5}),
        ("claude-haiku-4-5", {"temperature": 1.5}, {"temperature": 1}),
        ("claude-haiku-4-5", {"temperature": 0, "effort": "low"}, {}),
    ],
)
async def test_only_accepted_sampling_parameters_are_sent(model_id, options, expected):
    body = await capture_body(model_id, **options)
    assert {key: body[key] for key in ("temperature", "top_p") if key in body} == expected


async def test_rejected_temperature_is_omitted_from_later_requests():
    with Provider(["Hi"]) as provider:
        client = provider.create_model("anthropic:alias", temperature=0)
        assert not client.adapt_to_error(lw.ModelError("Invalid tool.", status=400))
        assert client.adapt_to_error(lw.ModelError("`temperature` is deprecated.", status=400))
        await client.ask("Go")
    assert "temperature" not in provider.requests[0].body


async def test_schema_enforcement_failure_is_charged_and_resent(stream):
    failure = Turn('{"is_', [("get_total",)], stop="schema_enforcement_failed")
    with Provider([failure, '{"is_approved": true}']) as provider:
        client = provider.create_model(native_output=True, stream=stream)
        result = await lw.Agent(client, tools=[get_total], output_type=Verdict).run("Decide.")
    assert result.output.is_approved
    assert provider.requests[0].body == provider.requests[1].body
    assert result.usage == provider.billed


async def test_citations_and_response_metadata_are_parsed():
    citations = [
        {"url": "https://example.com", "title": None, "cited_text": "One"},
        {"source": "kb://1", "title": "Entry", "cited_text": "Two"},
        {"document_title": "Report", "cited_text": "Three"},
    ]
    block = build_text("Hi") | {"citations": citations}
    details = {"thinking_tokens": 3}
    reply = await parse_response(build_message(block, output_tokens_details=details))
    assert reply.citations == [
        lw.Citation("https://example.com", "", "One"),
        lw.Citation("kb://1", "Entry", "Two"),
        lw.Citation("", "Report", "Three"),
    ]
    assert (reply.response_id, reply.served_model) == ("msg_1", "claude-served")
    assert reply.usage == lw.Usage(20, output=5, reasoning=3)


async def test_stream_keeps_the_metadata_of_its_first_event():
    usage = {"input_tokens": 9, "inference_geo": "us"}
    events = [
        {"type": "message_start", "message": {"id": "msg_1", "model": "other", "usage": usage}},
        {"type": "content_block_start", "content_block": build_text("Hi")},
        {"type": "content_block_delta", "delta": {"citation": {"cited_text": "One"}}},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"speed": "fast"}},
        {"type": "message_stop"},
    ]
    reply = await parse_response(RawResponse(b"".join(map(replies.encode_sse, events))))
    assert (reply.response_id, reply.served_model) == ("msg_1", "other")
    assert reply.billing == Billing(speed="fast", region="us")
    assert reply.citations == [lw.Citation(quote="One")]


def build_iteration(kind, model_id=None, output_tokens=2):
    return {"type": kind, "model": model_id, "input_tokens": 7, "output_tokens": output_tokens}


@pytest.mark.parametrize(
    ("usage", "expected"),
    [
        ({"service_tier": "standard", "speed": "standard", "inference_geo": "global"}, None),
        ({"inference_geo": "not_available", "iterations": [build_iteration("message")]}, None),
        ({"service_tier": "priority"}, Billing(service_tier="priority")),
        (
            {"iterations": [build_iteration("advisor_message", "b"), build_iteration("message")]},
            Billing(other_usage=(("b", lw.Usage(7, output=2)),)),
        ),
        (
            {"iterations": [build_iteration("compaction"), build_iteration("message")]},
            Billing(other_usage=(("claude-served", lw.Usage(7, output=2)),)),
        ),
        (
            {
                "iterations": [
                    build_iteration("message", "a", output_tokens=0),
                    build_iteration("message", "b"),
                    build_iteration("message", "c"),
                    build_iteration("fallback_message", "c"),
                ]
            },
            Billing(other_usage=(("b", lw.Usage(7, output=2)),), model="c"),
        ),
    ],
)
async def test_billing_has_what_the_standard_price_excludes(usage, expected):
    assert (await parse_response(build_message(build_text("Hi"), **usage))).billing == expected


@pytest.mark.parametrize(
    ("category", "declined_tokens", "declined_usage"),
    [("cyber", 0, None), ("bio", 0, lw.Usage(7)), ("cyber", 2, lw.Usage(7, output=2))],
)
async def test_each_attempt_of_a_server_side_fallback_has_its_own_price(
    category, declined_tokens, declined_usage
):
    model_ids = "claude-haiku-4-5", "claude-opus-4-5"
    iterations = [
        build_iteration("message", model_ids[0], declined_tokens),
        build_iteration("fallback_message", model_ids[1]),
    ]
    marker = {"type": "fallback", "trigger": {"type": "refusal", "category": category}}
    response = build_message(marker, build_text("Hi"), iterations=iterations)
    with Provider([response] * 2) as provider:
        model, fallback = (provider.create_model(f"anthropic:{name}") for name in model_ids)
        result, reply = await lw.Agent(model).run("Go"), await model.ask("Go")
    expected = (await fallback.get_info()).price.cost(lw.Usage(20, output=5))
    expected += (await model.get_info()).price.cost(declined_usage or lw.Usage())
    assert [result.cost, reply.cost] == pytest.approx([expected] * 2)


@pytest.mark.parametrize("name", ["$filter", "page[size]", "größe", "名前", "a" * 65, "a/b"])
async def test_illegal_property_name_is_aliased_and_restored(name, stream):
    received_arguments = []

    def list_messages(**arguments):
        received_arguments.append(arguments)
        return "None."

    def generate_reply(request):
        if request.results:
            return "Done."
        schema = request.schemas["list_messages"]
        (alias,) = schema["required"]
        assert name in schema["properties"][alias]["description"]
        assert schema["properties"]["rows"]["items"]["properties"].keys() == {alias}
        arguments = {alias: "a", "filter": "b", "rows": [{alias: "c"}]}
        return Turn(calls=[("list_messages", arguments)], thinking="Hm")

    string_schema = {"type": "string"}
    rows = {"type": "array", "items": {"type": "object", "properties": {name: string_schema}}}
    properties = {name: string_schema, "filter": string_schema, "rows": rows}
    schema = {"type": "object", "properties": properties, "required": [name]}
    tool = lw.Tool(list_messages, description="List.", parameters=schema, read_only=True)
    with Provider(generate_reply) as provider:
        await lw.Agent(provider.create_model(stream=stream), tools=[tool]).run("Go")
    assert received_arguments == [{name: "a", "filter": "b", "rows": [{name: "c"}]}]
    first_request, second_request = provider.requests
    block = second_request.body["messages"][1]["content"][-1]
    assert block.keys() == {"type", "id", "name", "input"}
    assert block["input"].keys() == first_request.schemas["list_messages"]["properties"].keys()


async def test_reference_to_an_aliased_property_resolves():
    properties = {"$top": {"type": "integer"}, "skip": {"$ref": "#/properties/$top"}}
    tool = lw.Tool(
        lambda **_: "", name="f", description="F.", parameters={"properties": properties}
    )
    with Provider(["Hi"]) as provider:
        await lw.Agent(provider.create_model(), tools=[tool]).run("Go")
    sent_properties = provider.requests[0].schemas["f"]["properties"]
    assert sent_properties["skip"]["$ref"] == f"#/properties/{next(iter(sent_properties))}"


async def test_too_complex_schema_falls_back_to_a_tool():
    valid_answer = Turn("Here.", [("final_answer", {"is_approved": True})], "Hm")
    early_answer = Turn(calls=[("get_total",), ("final_answer", {"is_approved": False})])
    script = [SCHEMA_LIMIT_ERROR, early_answer, call("final_answer"), valid_answer, valid_answer]
    with Provider(script) as provider:
        client = provider.create_model(native_output=True)
        agent = lw.Agent(client, tools=[get_total], output_type=Verdict)
        for _ in range(2):
            assert (await agent.run("Decide.")).output.is_approved
    assert [bool(request.output) for request in provider.requests] == [True] + [False] * 4
    assert provider.requests[2].results == ["42"]


async def test_schema_limit_without_an_output_schema_is_raised():
    with (
        Provider([SCHEMA_LIMIT_ERROR]) as provider,
        pytest.raises(lw.ModelError, match="too complex"),
    ):
        await provider.create_model().ask("Go")


@pytest.mark.parametrize("spec", ["anthropic", "bedrock:claude-sonnet-5-6"])
@pytest.mark.parametrize(("call_count", "is_marked"), [(2, False), (10, True)])
async def test_previous_turn_is_marked_after_many_blocks(spec, call_count, is_marked):
    def echo(index: int) -> int:
        return index

    turn = Turn(calls=[("echo", {"index": index}) for index in range(call_count)], thinking="Hm")
    with Provider([turn, "Done."]) as provider:
        client = provider.create_model(spec, stream=False)
        await lw.Agent(client, instructions="Be brief.", tools=[echo]).run("Go")
    request = provider.requests[1]
    assert ("cache_control" in request.body["messages"][0]["content"][-1]) == is_marked
    assert request.raw.count(b"cache_control") == 3 + is_marked


@pytest.mark.parametrize(
    ("separators", "expected"),
    [
        ([], ["a", "b", "c"]),
        ([build_text("Note")], ["a", "b", "c"]),
        ([build_text("")], ["a"]),
        ([build_text("\n"), build_text("")], ["a"]),
        ([{"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}], ["a"]),
    ],
)
async def test_thinking_that_a_removal_would_make_adjacent_is_omitted(separators, expected):
    first_block, *other_blocks = [{"type": "redacted_thinking", "data": data} for data in "abc"]
    blocks = [first_block, *separators, *other_blocks, build_text("Hi")]
    with Provider([build_message(*blocks, stop_reason="max_tokens"), "Done."]) as provider:
        client = provider.create_model()
        reply = await client.ask("Go")
        await client.reply(lw.Request((lw.Prompt("Go"), reply, lw.Prompt("Continue"))))
    content = provider.requests[1].body["messages"][1]["content"]
    assert [block["data"] for block in content if "data" in block] == expected
