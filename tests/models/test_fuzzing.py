"""Any response body yields a `ModelError`, or a reply that can be stored and sent back."""

import json
import random

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from loopwright.messages import Prompt, Reply, Usage
from loopwright.models import Request, TransportState, model
from loopwright.models.errors import ModelError
from loopwright.models.transport.decoding import AWSEventStreamDecoder, SSEDecoder
from tests.support.provider import RecordedRequest, Turn, replies

TURN = Turn("Hi there", [("f", {"a": [1]}, "a"), ("g", {}, "b")], thinking="Hm so", search=True)
INVALID_VALUES = [None, True, -1, 2**70, 1.5, "", "x", "\ud800", [], [None], [{}], {}, {"type": 1}]
HELLO_PROMPT = Prompt("Hello")


def build_reply_data(protocol, turn):
    document, events, final_events = replies.REPLY_BUILDERS[protocol](
        turn, Usage(5, 1, 0, 2), RecordedRequest("", "", {}, b"")
    )
    return document, [event for event in events + final_events if event is not replies.DELAY_MARKER]


def parse_reply(client, data, chunk_size, decoder_class=SSEDecoder):
    early_calls = []
    transport = TransportState(on_call=early_calls.append)
    request = Request((), emit=msgspec.json.encode, transport=transport)
    parser = client.parser_class(request, decoder_class())
    for start in range(0, len(data), chunk_size):
        parser.feed_data(data[start : start + chunk_size])
        parser.handle_idle()
    return parser.build_reply(client.origin, None), early_calls


def is_parseable(client, data, chunk_size, decoder_class=SSEDecoder):
    try:
        reply, _ = parse_reply(client, data, chunk_size, decoder_class)
    except ModelError as error:
        assert msgspec.json.encode(str(error))
        return False
    assert msgspec.json.decode(msgspec.json.encode(reply), type=Reply) == reply
    assert json.loads(client.encode_body(Request((HELLO_PROMPT, reply, HELLO_PROMPT)), 99))
    return True


@given(
    text=st.text(),
    arguments=st.lists(st.dictionaries(st.text('a{}"\\'), st.text('b{}"\\\n')), max_size=3),
    chunk_size=st.integers(1, 200),
    newline=st.sampled_from([b"\n", b"\r\n"]),
)
def test_stream_parses_identically_for_any_chunk_size(
    protocol, text, arguments, chunk_size, newline
):
    turn = Turn(text, [("f", value, f"id{index}") for index, value in enumerate(arguments)])
    data = b"".join(map(replies.encode_sse, build_reply_data(protocol, turn)[1])).replace(
        b"\n", newline
    )
    reply, early_calls = parse_reply(model(f"{protocol}:x"), data, chunk_size)
    assert (reply.text, [call.arguments for call in reply.calls]) == (text, arguments)
    assert early_calls == reply.calls[: len(early_calls)]


SSE_PAYLOADS = {
    b'data: {"a":1}': [b'{"a":1}'],
    b'event: delta\ndata: {"b":"data: "}': [b'{"b":"data: "}'],
    b'event:delta\ndata:{"c":1}': [b'{"c":1}'],
    b'id: 7\ndata: {"d":1}': [b'{"d":1}'],
    b'data: {"e":\ndata: 1}': [b'{"e":\n1}'],
    b'event: error\ndata: {"f":1}': [b'{"error":{"f":1}}'],
    b'event:error\ndata: {"g":1}': [b'{"error":{"g":1}}'],
    b": data: comment": [],
    b"data:  ": [],
}


@given(events=st.lists(st.sampled_from(list(SSE_PAYLOADS))), chunk_size=st.integers(1, 200))
def test_an_event_has_the_same_payloads_beside_any_others(events, chunk_size):
    data, decoder, payloads = b"".join(event + b"\n\n" for event in events), SSEDecoder(), []
    for start in range(0, len(data), chunk_size):
        payloads += decoder.feed_data(data[start : start + chunk_size])
    assert payloads == [payload for event in events for payload in SSE_PAYLOADS[event]]


def test_truncated_stream_never_parses_as_a_shorter_reply(protocol):
    client, data = (
        model(f"{protocol}:x"),
        b"".join(map(replies.encode_sse, build_reply_data(protocol, TURN)[1])),
    )
    expected, _ = parse_reply(client, data, len(data))
    for end in range(1, len(data), 3):
        if is_parseable(client, data[:end], end):
            assert parse_reply(client, data[:end], end)[0].parts == expected.parts


def mutate_node(node, rng):
    if not isinstance(node, dict | list) or not node or rng.random() < 0.1:
        return rng.choice(INVALID_VALUES)
    node_copy = node.copy()
    key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
    if rng.random() < 0.15:
        del node_copy[key]
    else:
        node_copy[key] = mutate_node(node[key], rng)
    return node_copy


def test_wrong_types_and_missing_fields_yield_a_reply_or_model_error(
    protocol, stream, iteration_count=1500
):
    client, rng = model(f"{protocol}:x"), random.Random(1)
    document, events = build_reply_data(protocol, TURN)
    outcomes = set()
    for _ in range(iteration_count):
        if stream:
            mutated_events = mutate_node(events, rng)
            lines = map(
                json.dumps, mutated_events if isinstance(mutated_events, list) else [mutated_events]
            )
            data = "".join(f"data: {line}\n\n" for line in lines).replace('"[DONE]"', "[DONE]")
        else:
            data = json.dumps(mutate_node(document, rng))
        outcomes.add(is_parseable(client, data.encode(), 500))
    assert outcomes == {True, False}


def test_corrupted_bytes_yield_a_reply_or_model_error(protocol, iteration_count=1000):
    client, rng = model(f"{protocol}:x"), random.Random(2)
    valid_data = b"".join(map(replies.encode_sse, build_reply_data(protocol, TURN)[1]))
    outcomes = set()
    for _ in range(iteration_count):
        data = bytearray(valid_data)
        for _ in range(rng.randint(1, 3)):
            offset = rng.randrange(len(data))
            data[offset : offset + rng.choice([0, 1, 1, 30])] = rng.randbytes(rng.randint(0, 2))
        outcomes.add(is_parseable(client, bytes(data), rng.choice([7, 5000])))
    assert outcomes == {True, False}


@given(data=st.binary(min_size=1), chunk_size=st.integers(1, 20))
def test_random_bytes_are_rejected_as_an_aws_event_stream(data, chunk_size):
    assert not is_parseable(
        model("anthropic:x"), b"\0\0\0" + data, chunk_size, AWSEventStreamDecoder
    )


@pytest.mark.parametrize("prefix", [b"", b"data: "])
def test_deeply_nested_json_is_rejected(protocol, prefix):
    data = prefix + b'{"error":' * 100_000
    assert not is_parseable(model(f"{protocol}:x"), data, len(data))


def test_deeply_nested_opaque_block_is_rejected():
    nested_json = '{"a":' * 200 + "1" + "}" * 200
    data = f'{{"content": [{{"type": "novel", "deep": {nested_json}}}], "stop_reason": "end_turn"}}'
    with pytest.raises(ModelError, match="nested too deeply"):
        parse_reply(model("anthropic:x"), data.encode(), 5000)
