"""Parsing of each kind of reply, on every protocol."""

import json
import threading

import msgspec
import pytest

from loopwright.messages import Prompt, Usage
from loopwright.models import Request, TransportState
from loopwright.models.errors import ModelError
from tests.support.provider import Provider, RawResponse, Turn, call

HELLO_MESSAGES = (Prompt("Hello"),)


def build_request(on_call):
    return Request(HELLO_MESSAGES, transport=TransportState(on_call=on_call))


async def fetch_reply(item, protocol, **options):
    with Provider([item]) as provider:
        return await provider.create_model(protocol, retries=0, **options).ask("Hello")


async def test_text_thinking_and_calls_are_parsed(protocol, stream):
    turn = Turn("Let me look, 世界.", [("find", {"q": 'a"}\\'}), ("now", {})], thinking="Hm, so.")
    reply = await fetch_reply(turn, protocol, stream=stream)
    assert (reply.text, reply.thinking, reply.stop) == (turn.text, "Hm, so.", "end")
    assert [(tool_call.name, tool_call.arguments) for tool_call in reply.calls] == [
        ("find", {"q": 'a"}\\'}),
        ("now", {}),
    ]
    assert reply.model.startswith(f"{protocol}:")


async def test_events_contain_the_same_text_as_the_reply(protocol, stream):
    events = []
    with Provider([Turn("one two three", thinking="let me see")]) as provider:
        await provider.create_model(protocol, stream=stream).reply(
            Request(HELLO_MESSAGES, emit=events.append)
        )
    assert "".join(event.text for event in events if event.type == "text") == "one two three"
    assert "".join(event.text for event in events if event.type == "thinking") == "let me see"
    assert not stream or len(events) == 6


@pytest.mark.parametrize(
    ("sent_stop", "stop"), [("length", "length"), ("refusal", "refusal"), ("novel", "unknown")]
)
async def test_abnormal_stop_reason_is_not_mapped_to_end(protocol, stream, sent_stop, stop):
    reply = await fetch_reply(Turn("Well", stop=sent_stop), protocol, stream=stream)
    assert (reply.stop, reply.text) == (stop, "Well")
    assert reply.detail


@pytest.mark.parametrize("limit", [20, 21, 24])
@pytest.mark.parametrize("stop", ["length", "end"])
async def test_call_truncated_by_max_tokens_is_marked_incomplete(protocol, stream, limit, stop):
    arguments = '{"order": "17", "usd": 5}'[: (limit - 20) * 4]
    turn = Turn(calls=[("refund", arguments)], stop=stop, usage=Usage(9, output=limit))
    reply = await fetch_reply(turn, protocol, stream=stream, max_tokens=limit)
    assert reply.stop == "length" or reply.calls[0].arguments is None


async def test_lower_max_tokens_is_sent(protocol):
    with Provider(lambda request: "Hi") as provider:
        model = provider.create_model(protocol, max_tokens=100)
        for limit in (None, 50, 500):
            await model.reply(Request(HELLO_MESSAGES, max_tokens=limit))
    assert [request.max_tokens for request in provider.requests] == [100, 50, 100]


async def test_cached_tokens_are_reported_identically_by_all_protocols(protocol, stream):
    usage = Usage(input=100, cache_read=900, output=7)
    assert (await fetch_reply(Turn("Hi", usage=usage), protocol, stream=stream)).usage == usage


async def test_provider_search_marks_the_reply_untrusted(protocol, stream):
    assert (await fetch_reply(Turn("Found", search=True), protocol, stream=stream)).untrusted
    assert not (await fetch_reply("Known", protocol, stream=stream)).untrusted


async def test_lone_surrogate_is_replaced(protocol, stream):
    reply = await fetch_reply(
        Turn("a\ud83d \\ud83d 😀", [("f", {"x": "\udc00"})]), protocol, stream=stream
    )
    assert reply.text == "a\ufffd \\ud83d 😀"
    assert reply.calls[0].arguments == {"x": "\ufffd"}
    assert msgspec.json.encode(reply)


@pytest.mark.parametrize(
    ("raw", "arguments"),
    [("", {}), ("null", {}), (" ", {}), ("[1]", None), ('{"a":', None), ('{"a": NaN}', None)],
)
@pytest.mark.parametrize("protocol", ["anthropic", "openai-chat", "openai"])
async def test_arguments_are_a_dict_or_none(protocol, raw, arguments):
    (tool_call,) = (await fetch_reply(Turn(calls=[("f", raw)]), protocol)).calls
    assert (tool_call.arguments, tool_call.raw) == (arguments, raw if arguments is None else "")


@pytest.mark.parametrize(
    ("raw", "expected"),
    [('"{\\"a\\": 1}"', {"a": 1}), ('```json\n{"a": 1}\n```', {"a": 1}), ('""', None)],
)
async def test_wrapped_arguments_are_unwrapped(raw, expected, stream):
    reply = await fetch_reply(Turn(calls=[("f", raw)]), "openai-chat", stream=stream)
    assert reply.calls[0].arguments == expected


@pytest.mark.parametrize(
    ("raw", "expected"),
    [
        ("{'a': True, 'b': [None, -1.5e-3, false],}", {"a": True, "b": [None, -0.0015, False]}),
        (r"""{'a': 'It\'s "None" }\x41\U0001f600\n'}""", {"a": 'It\'s "None" }A😀\n'}),
        ("{\"a\": (1,), 'b': (), 'c': '''x\ny'''}", {"a": [1], "b": [], "c": "x\ny"}),
        ("```python\n{'a': ''}\n```", {"a": ""}),
        ("{'a': 'it''s'}", None),
        ("{'a': (1)}", None),
        ("{'a': (1, 2]}", None),
        ("{'a': [,]}", None),
        ("{'a': {1, 2}}", None),
        ("{1: 2}", None),
        ("{'a': b'x'}", None),
        ("{'a': 1 + 2}", None),
        (r"{'a': 'C:\data'}", None),
        (r"{'a': '\Uffffffff'}", None),
        ("{'a': 'x}", None),
    ],
)
async def test_python_literal_is_decoded_only_if_it_has_one_reading(raw, expected):
    reply = await fetch_reply(Turn(calls=[("f", raw)]), "openai-chat")
    assert reply.calls[0].arguments == expected


async def test_control_token_is_removed_from_a_tool_name():
    reply = await fetch_reply(Turn(calls=[("f<|channel|>commentary", {})]), "openai-chat")
    assert reply.calls[0].name == "f"


@pytest.mark.parametrize("depth", [150, 5000])
async def test_arguments_over_the_depth_limit_are_not_parsed(depth):
    raw = '{"a":' * depth + "1" + "}" * depth
    assert (await fetch_reply(Turn(calls=[("f", raw)]), "openai-chat")).calls[0].arguments is None


@pytest.mark.parametrize("fault", ["cut", "eof", "error"])
async def test_incomplete_reply_raises_a_billed_retryable_error(protocol, stream, fault):
    with pytest.raises(ModelError) as exception_info:
        await fetch_reply(Turn("Half", [("f", {"a": 1})], fault=fault), protocol, stream=stream)
    assert exception_info.value.retryable and exception_info.value.billed


@pytest.mark.parametrize("body", [b"", b"<html>Sign in</html>", b"{}", b"OK", b"[]"])
async def test_body_without_a_reply_raises_model_error(protocol, body):
    with pytest.raises(ModelError):
        await fetch_reply(RawResponse(body), protocol)


async def test_on_call_receives_calls_in_order_during_the_stream(protocol):
    early_calls, calls_received = [], threading.Event()

    def record_call(tool_call):
        early_calls.append(tool_call)
        if len(early_calls) == 3:
            calls_received.set()

    calls = [("a", {"s": "}"}), ("b", {}), ("c", {"n": {"m": 1}}), ("d", {})]
    with Provider([Turn(calls=calls, chunk_delay=0.01, finish_event=calls_received)]) as provider:
        reply = await provider.create_model(protocol).reply(build_request(record_call))
    assert early_calls == reply.calls[:3]  # The last call is empty, so it may be truncated.


async def test_on_call_is_not_called_for_a_reply_in_one_chunk(protocol):
    early_calls = []
    with Provider([call("a", x=1)]) as provider:
        await provider.create_model(protocol).reply(build_request(early_calls.append))
    assert early_calls == []


async def test_on_call_is_not_called_after_an_invalid_call():
    early_calls = []
    with Provider([Turn(calls=[("a", "{oops}"), ("b", {"x": 1})], chunk_delay=0.02)]) as provider:
        await provider.create_model("openai-chat").reply(build_request(early_calls.append))
    assert early_calls == []


async def test_reply_returns_when_the_stream_stays_open_after_its_final_event():
    chunk = {"choices": [{"delta": {"content": "Hi"}, "finish_reason": "stop"}]}
    body = RawResponse(
        [f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n".encode()], chunk_delay=1000
    )
    assert (await fetch_reply(body, "openai-chat")).text == "Hi"
