"""Parsing of the responses of servers that deviate from their protocol."""

import json
import tracemalloc

import pytest

import loopwright as lw
from loopwright.messages import Prompt, Usage
from loopwright.models import Request, ToolSpec, TransportState, model
from loopwright.models.errors import ModelError
from loopwright.models.transport.decoding import SSEDecoder
from tests.models.replay import build_chat_stream
from tests.support.provider import ErrorResponse, Provider, RawResponse, Turn
from tests.support.provider.replies import encode_sse

CALL_A, CALL_B = ("f", {"x": 1}), ("f", {"x": 2})


def build_delta(arguments, name=None, **fields):
    return {**fields, "function": {"name": name, "arguments": arguments}}


def build_chunks(*fragments, finish_reason="stop"):
    deltas = [
        {"tool_calls": fragment if isinstance(fragment, list) else [fragment]}
        for fragment in fragments
    ]
    events = [{"choices": [{"delta": delta}]} for delta in deltas]
    return [*events, {"choices": [{"delta": {}, "finish_reason": finish_reason}]}, "[DONE]"]


async def replay_body(events, protocol="openai-chat"):
    data = events if isinstance(events, bytes) else b"".join(map(encode_sse, events))
    with Provider([RawResponse(data)]) as provider:
        return await provider.create_model(protocol, retries=0).ask("Hello")


@pytest.mark.parametrize("index", [{}, {"index": 0}], ids=["no index", "index 0"])
@pytest.mark.parametrize("ids", [("a", "b"), ("a", "a"), ("", ""), (None, None)], ids=str)
@pytest.mark.parametrize("shape", ["whole", "one chunk", "fragments", "name repeated"])
async def test_parallel_calls_keep_their_own_arguments(index, ids, shape):
    fragments = []
    for call_number, call_id in enumerate(ids, 1):
        call_fields = {"name": "f", "id": call_id, **index}
        if shape in ("whole", "one chunk"):
            fragments.append(build_delta(f'{{"x": {call_number}}}', **call_fields))
        else:
            continuation_fields = call_fields if shape == "name repeated" else index
            fragments += [
                build_delta("", **call_fields),
                build_delta('{"x": ', **continuation_fields),
                build_delta(f"{call_number}}}", **continuation_fields),
            ]
    reply = await replay_body(
        build_chunks(fragments) if shape == "one chunk" else build_chunks(*fragments)
    )
    assert [(tool_call.name, tool_call.arguments) for tool_call in reply.calls] == [CALL_A, CALL_B]
    assert reply.stop == "end"


@pytest.mark.parametrize(
    ("fragments", "calls"),
    [
        (
            [
                build_delta('{"x":', "f", index=0),
                build_delta('{"x":2}', "f", index=1),
                build_delta("1}", index=0),
            ],
            [CALL_A, CALL_B],
        ),
        (
            [
                build_delta('{"x":', "f", id="a"),
                build_delta('{"x":2}', "f", id="b"),
                build_delta("1}", id="a"),
            ],
            [CALL_A, CALL_B],
        ),
        (
            [build_delta('{"x":', "f", id="a", index=0), build_delta("1}", id="new", index=0)],
            [CALL_A],
        ),
        ([build_delta('{"x":', "f", id="a", index=0), build_delta("1}", index=1)], [CALL_A]),
        ([build_delta({"x": 1}, "f", id=7)], [CALL_A]),
        ([build_delta("{}", "f", id="a"), build_delta('{"x":1}')], [CALL_A]),
        ([build_delta('{"x":1}', "f", id="a"), build_delta("", "f", id="a")], [CALL_A]),
        ([build_delta('{"x":1}', "f", id="a"), build_delta('{"x":1}', "f", id="a")], [CALL_A]),
        ([build_delta("", "get_", id="a"), build_delta("", "time")], [("get_time", {})]),
        ([build_delta("", "g"), build_delta("", "h")], [("g", {}), ("h", {})]),
        ([build_delta("null", "f"), build_delta('{"x":1}', "f")], [("f", {}), CALL_A]),
    ],
)
async def test_deltas_are_assigned_to_the_correct_call(fragments, calls):
    assert [
        (tool_call.name, tool_call.arguments)
        for tool_call in (await replay_body(build_chunks(*fragments))).calls
    ] == calls


@pytest.mark.parametrize(
    "counts",
    [
        {"prompt_tokens": 100, "prompt_tokens_details": {"cached_tokens": 60}},
        {"prompt_tokens": 100, "prompt_cache_hit_tokens": 60, "total_tokens": 105},
        {"prompt_tokens": 40, "cache_read_input_tokens": 60, "total_tokens": 105},
        {"prompt_tokens": 40, "cache_read_input_tokens": 60},
    ],
)
async def test_cached_tokens_are_normalized_and_cumulative_usage_is_counted_once(counts):
    chunk = {"choices": [{"delta": {"content": "a"}}], "usage": {**counts, "completion_tokens": 5}}
    reply = await replay_body([chunk, chunk, *build_chunks()])
    assert reply.usage == Usage(input=40, cache_read=60, output=5)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "body",
    [
        '\ufeff: hello\n\nid: 1\nevent: x\ndata:{"choices":\ndata: [CHOICE]}\n\n',
        'data: {"choices": [CHOICE]}',
        'data: {"choices": []}\ndata: {"choices": [CHOICE]}\ndata: [DONE]\n',
        '\n\n{"choices": [CHOICE]}',
    ],
)
async def test_every_valid_framing_is_parsed(body, newline):
    choice = json.dumps({"delta": {"content": "data: hi"}, "finish_reason": "stop"})
    reply = await replay_body(body.replace("CHOICE", choice).replace("\n", newline).encode())
    assert reply.text == "data: hi"


@pytest.mark.parametrize(
    ("protocol", "body"),
    [
        ("openai-chat", b'error: {"code": 500, "message": "It broke"}\n\n'),
        ("openai-chat", b'{"error": "It broke"}'),
        ("openai-chat", b'{"object": "error", "message": "It broke"}'),
        ("openai", b'data: {"type": "error", "code": "server_error", "message": "It broke"}\n\n'),
        ("openai", b'{"status": "failed", "output": [], "error": {"message": "It broke"}}'),
        ("gemini", b'data: {}\n\n{\n "error": {\n "code": 503, "message": "It broke"}}\n'),
        ("gemini", b'[{"error": {"code": 500, "message": "It broke"}}]'),
    ],
)
async def test_error_in_a_200_response_keeps_its_message(protocol, body):
    with pytest.raises(ModelError) as exception_info:
        await replay_body(body, protocol)
    assert (exception_info.value.message, exception_info.value.retryable) == ("It broke", True)


async def test_done_marker_does_not_complete_a_truncated_stream():
    with pytest.raises(ModelError, match="before it was complete"):
        await replay_body([{"choices": [{"delta": {"content": "The answer is"}}]}, "[DONE]"])


@pytest.mark.parametrize(
    ("protocol", "item"),
    [
        ("groq:x", ErrorResponse(400, "Failed to call a function.", "tool_use_failed")),
        ("gemini", Turn(stop="MALFORMED_FUNCTION_CALL")),
    ],
)
async def test_call_rejected_by_the_provider_raises_bad_call(protocol, item):
    with Provider([item]) as provider, pytest.raises(ModelError) as exception_info:
        await provider.create_model(protocol).reply(
            Request((Prompt("Go"),), tools=(ToolSpec("f", "", {}),))
        )
    assert (exception_info.value.kind, exception_info.value.billed) == ("bad_call", True)


async def test_block_marked_incomplete_has_no_arguments():
    tool_use = {"type": "tool_use", "id": "a", "name": "f", "input": {}}
    events = [
        {"type": "content_block_start", "index": 0, "content_block": tool_use},
        {"type": "content_block_delta", "index": 0, "delta": {"partial_json": '{"x": 1}'}},
        {"type": "content_block_stop", "index": 0, "incomplete": True},
        {"type": "message_delta", "delta": {"stop_reason": "tool_use"}},
        {"type": "message_stop"},
    ]
    assert (await replay_body(events, "anthropic")).calls[0].arguments is None


@pytest.mark.parametrize("location", ["streamed", "at the end", "never"])
async def test_responses_items_are_parsed_from_events_or_the_final_response(location):
    item = {"type": "message", "content": [{"type": "output_text", "text": "Hi"}]}
    events = [{"type": "response.output_text.delta", "delta": "Hi"}]
    if location == "streamed":
        events.append({"type": "response.output_item.done", "item": item})
    output = [item] if location == "at the end" else []
    events.append({"type": "response.completed", "response": {"output": output}})
    reply = await replay_body(events, "openai")
    assert (reply.text, reply.stop) == ("Hi", "end")


@pytest.mark.parametrize(
    ("kind", "untrusted"), [("mcp_tool_use", ("mcp:code_execution",)), ("server_tool_use", ())]
)
async def test_mcp_tool_is_untrusted_regardless_of_its_name(kind, untrusted):
    message = {"content": [{"type": kind, "name": "code_execution"}], "stop_reason": "end_turn"}
    assert (await replay_body(json.dumps(message).encode(), "anthropic")).untrusted == untrusted


def build_item_event(phase, index, item):
    return {"type": f"response.output_item.{phase}", "output_index": index, "item": item}


def build_message_item(text, kind="output_text", **fields):
    return {"type": "message", "content": [{"type": kind, "text": text}], **fields}


COMPLETED_EVENT = {"type": "response.completed", "response": {"output": []}}
CALL_ITEM = {"type": "function_call", "call_id": "a", "name": "f", "arguments": '{"x": 1}'}
TEXT_DELTA = {"type": "response.output_text.delta", "output_index": 0, "delta": "Hi"}


@pytest.mark.parametrize(
    ("events", "text", "calls"),
    [
        ([build_item_event("done", 0, CALL_ITEM)] * 2, "", [CALL_A]),
        ([build_item_event("done", None, CALL_ITEM)] * 2, "", [CALL_A]),
        (
            [build_item_event("added", 0, CALL_ITEM), build_item_event("done", 1, CALL_ITEM)],
            "",
            [CALL_A],
        ),
        (
            [build_item_event(phase, 0, CALL_ITEM) for phase in ("added", "done")] * 2,
            "",
            [CALL_A, CALL_A],
        ),
        (
            [build_item_event("done", 0, CALL_ITEM), build_item_event("done", 1, CALL_ITEM)],
            "",
            [CALL_A, CALL_A],
        ),
        ([TEXT_DELTA, build_item_event("done", 1, build_message_item("Hi"))], "Hi", []),
        (
            [TEXT_DELTA, *[build_item_event("done", 0, build_message_item("Hi", id="m"))] * 2],
            "Hi",
            [],
        ),
        (
            [build_item_event("done", 0, build_message_item(text, id=text)) for text in "ab"],
            "ab",
            [],
        ),
        ([build_item_event("done", 0, build_message_item("Hm", "reasoning_text"))], "", []),
        ([build_item_event("done", 0, {"type": "reasoning", "summary": [{"text": None}]})], "", []),
    ],
)
async def test_each_responses_item_is_parsed_once_regardless_of_its_index(events, text, calls):
    reply = await replay_body([*events, COMPLETED_EVENT], "openai")
    assert (reply.text, [(tool_call.name, tool_call.arguments) for tool_call in reply.calls]) == (
        text,
        calls,
    )


@pytest.mark.parametrize(
    ("final_counts", "usage"),
    [
        ({}, Usage(10, 900, output=5)),
        ({"input_tokens": 0, "cache_read_input_tokens": 0}, Usage(10, 900, output=5)),
        ({"input_tokens": 20}, Usage(20, 900, output=5)),
        ({"input_tokens": 20, "cache_read_input_tokens": 0}, Usage(20, output=5)),
        (
            {"input_tokens": 0, "cache_read_input_tokens": 0, "cache_creation_input_tokens": 910},
            Usage(cache_write=910, output=5),
        ),
    ],
)
async def test_anthropic_final_counts_replace_initial_counts_unless_blank(final_counts, usage):
    initial_counts = {"input_tokens": 10, "cache_read_input_tokens": 900, "output_tokens": 1}
    events = [
        {"type": "message_start", "message": {"usage": initial_counts}},
        {"type": "message_delta", "usage": {**final_counts, "output_tokens": 5}},
        {"type": "message_stop"},
    ]
    assert (await replay_body(events, "anthropic")).usage == usage


async def test_gemini_null_fields_and_separate_counts_are_parsed():
    part = {"text": None, "functionCall": {"name": "f", "args": {"x": 1}}}
    candidate = {"content": {"parts": [part]}, "finishReason": "STOP"}
    events = [
        {"usageMetadata": {"promptTokenCount": 7}},
        {"candidates": [candidate], "usageMetadata": {"candidatesTokenCount": 5}},
    ]
    reply = await replay_body(events, "gemini")
    assert ([(tool_call.name, tool_call.arguments) for tool_call in reply.calls], reply.usage) == (
        [CALL_A],
        Usage(7, output=5),
    )


@pytest.mark.parametrize(
    ("status", "body", "message"),
    [
        (200, b"error: It broke\n\n", "It broke"),
        (200, b"event: error\ndata: It broke\n\n", "It broke"),
        (200, b'event: error\ndata: {"code": 500, "msg": "It broke"}\n\n', "It broke"),
        (400, b'data: {"error": {"message": "No \\"x\\""}}\n\ndata: [DONE]\n\n', 'No "x"'),
        (400, b"Plain words", "Plain words"),
        (
            422,
            b'{"detail": [{"loc": ["body", "seed"], "msg": "Not allowed"}]}',
            "body.seed: Not allowed",
        ),
    ],
)
async def test_error_message_is_extracted_from_every_format(protocol, status, body, message):
    with (
        Provider([RawResponse(body, status)]) as provider,
        pytest.raises(ModelError) as exception_info,
    ):
        await provider.create_model(protocol, retries=0).ask("Hello")
    assert exception_info.value.message == message


@pytest.mark.parametrize(
    ("protocol", "body"),
    [
        ("anthropic", {"type": "message", "content": None, "stop_reason": "end_turn"}),
        ("openai", {"status": "completed", "output": None}),
    ],
)
async def test_empty_reply_may_have_a_null_content_list(protocol, body):
    reply = await replay_body(json.dumps(body).encode(), protocol)
    assert (reply.parts, reply.stop) == ((), "end")


def test_whitespace_after_empty_arguments_does_not_cause_reparsing():
    parser = model("openai-chat:x").parser_class(
        Request((), transport=TransportState(on_call=print)), SSEDecoder()
    )

    def feed_arguments(arguments, name=None):
        parser.feed_data(encode_sse(build_chunks(build_delta(arguments, name))[0]))
        parser.handle_idle()

    feed_arguments("{ }", "f")
    feed_arguments(" " * 10**6)
    tracemalloc.start()
    try:
        for _ in range(50):
            feed_arguments(" ")
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 10**6  # Parsing the arguments again would first join all their text.


LEGACY_CALL = {"function_call": {"name": "add_one", "arguments": '{"x": 1}'}}


@pytest.mark.parametrize(
    ("deltas", "expected"),
    [
        ([LEGACY_CALL], [1]),
        (
            [
                {"function_call": {"name": "add_one"}},
                *({"function_call": {"arguments": text}} for text in '{"x": 1}'),
            ],
            [1],
        ),
        ([LEGACY_CALL, {"tool_calls": [build_delta('{"x": 1}', "add_one", id="c1")]}], [1]),
        ([{"content": "Done.", "function_call": {"name": "", "arguments": ""}}], []),
        ([{"content": "Done.", "function_call": ""}], []),
    ],
)
async def test_legacy_function_call_runs_once(deltas, expected):
    values = []

    async def add_one(x: int) -> int:
        values.append(x)
        return x + 1

    with Provider([build_chat_stream(*deltas, finish_reason="function_call"), "Done."]) as provider:
        result = await lw.Agent(provider.create_model("vllm:qwen3"), tools=[add_one]).run("Go.")
    assert (result.output, values) == ("Done.", expected)
