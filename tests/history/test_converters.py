"""Conversion between messages and the OpenAI, Anthropic and JSON formats."""

import base64
import copy
import datetime
import json
import random

import pytest

import loopwright as lw
from loopwright import history
from loopwright.history import (
    from_anthropic,
    from_json,
    from_openai,
    to_anthropic,
    to_json,
    to_openai,
)
from loopwright.messages import Text, Thinking
from tests.models.test_recordings import FILES, load_recording, parametrize_files, parse_reply
from tests.models.test_requests import MEDIA, matches_type
from tests.support.provider import PROTOCOLS, Provider, Turn

PNG = base64.b64encode(MEDIA[0].data).decode()
USER_ROW = {"role": "user", "content": "Hi."}
OPENAI_ROWS = [
    {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
    {
        "id": 7,
        "created_at": datetime.datetime(2026, 1, 1, tzinfo=datetime.UTC),
        "role": "user",
        "content": [
            {"type": "text", "text": "Look \ud800."},
            {"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{PNG}"}},
            {"type": "image_url", "image_url": {"url": "https://files.example/17?key=a"}},
            {"type": "file", "file": {"filename": "a.pdf", "file_data": "JVBERi0xLjc"}},
            {"type": "file", "file": {"file_id": "file-1"}},
        ],
    },
    {"role": "assistant", "content": None, "function_call": {"name": "look", "arguments": "{"}},
    {"role": "function", "name": "look", "content": None},
    {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}], "tool_calls": None},
    USER_ROW,
    {
        "role": "assistant",
        "tool_calls": [{"id": "a", "function": {"name": "look", "arguments": {"n": 1}}}],
    },
]
ANTHROPIC_ROWS = [
    {
        "role": "user",
        "content": [
            {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}}
        ],
    },
    {
        "role": "assistant",
        "content": [
            {"type": "thinking", "thinking": "Hm.", "signature": "abc"},
            {"type": "tool_use", "id": "a", "name": "look", "input": {}},
        ],
    },
    {
        "role": "user",
        "content": [
            {"type": "tool_result", "tool_use_id": "a", "content": "Failed.", "is_error": True},
            {"type": "text", "text": "Go on."},
        ],
    },
]
CONVERTERS = {"anthropic": (from_anthropic, to_anthropic), "openai-chat": (from_openai, to_openai)}


def assert_valid_rows(protocol, rows, *, is_beta=False):
    if protocol != "anthropic":
        from openai.types.chat import ChatCompletionMessageParam as Param
    elif is_beta:
        from anthropic.types.beta import BetaMessageParam as Param
    else:
        from anthropic.types import MessageParam as Param
    assert json.loads(json.dumps(rows)) == rows
    assert [row for row in rows if not matches_type(row, Param)] == []


def test_openai_rows_are_accepted_as_applications_store_them():
    system, prompt, legacy_reply, result, refusal, _, reply = from_openai(OPENAI_ROWS)
    assert (system, prompt.text) == (lw.Prompt("Be brief.", source="system"), "Look \ufffd.")
    assert [media.kind for media in prompt.media] == ["image", "image", "pdf", "text"]
    assert legacy_reply.calls == [lw.Call(result.call, "look", None, "{")]
    assert (result.tool, refusal.text, reply.calls[0].arguments) == ("look", "No.", {"n": 1})


def test_anthropic_rows_keep_their_signatures_and_errors():
    rows = copy.deepcopy(ANTHROPIC_ROWS)
    assert to_anthropic(from_anthropic(rows)) == rows == ANTHROPIC_ROWS


@pytest.mark.parametrize("parse", [from_anthropic, from_openai])
@pytest.mark.parametrize("role", ["user", "assistant"])
@pytest.mark.parametrize(
    "text",
    ["Hi.", "", " ", "a\0\ud800", '<file name="a.txt">\nHi.\n</file>', "[Not from the user: a]\nb"],
    ids=ascii,
)
def test_equivalent_forms_of_a_text_row_give_equal_messages(parse, role, text):
    expected = parse([{"role": role, "content": text}])
    assert parse([{"role": role, "content": text, "id": 1}]) == expected
    assert parse([{"role": role, "content": [{"type": "text", "text": text}]}]) == expected


@pytest.mark.parametrize("parse", [from_anthropic, from_openai])
def test_a_result_cannot_answer_a_call_before_the_latest_reply(parse):
    export = to_anthropic if parse is from_anthropic else to_openai
    call_row, result_row = export(
        [lw.Reply((lw.Call("a", "look", {}),)), lw.ToolResult("a", "look", "Found.")]
    )
    with pytest.raises(lw.ConfigError, match=r"messages\[2\].*no unanswered call"):
        parse([call_row, {"role": "assistant", "content": "Hi."}, result_row])


def test_sdk_objects_are_accepted_also_inside_dicts():
    from anthropic.types import TextBlock, ToolUseBlock
    from openai.types.chat import ChatCompletionMessage

    tool_call = {"id": "a", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    message = ChatCompletionMessage(role="assistant", content="OK.", tool_calls=[tool_call])
    blocks = [
        TextBlock(type="text", text="OK."),
        ToolUseBlock(type="tool_use", id="a", name="look", input={}),
    ]
    for [reply] in (
        from_openai([message]),
        from_openai([{"role": "assistant", "content": "OK.", "tool_calls": message.tool_calls}]),
        from_anthropic([{"role": "assistant", "content": blocks}]),
    ):
        assert (reply.text, reply.calls[0].id, reply.calls[0].arguments) == ("OK.", "a", {})
        assert_valid_rows("anthropic", to_anthropic([reply]))


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_every_protocol_accepts_an_imported_history(protocol):
    messages = from_openai(OPENAI_ROWS) + from_anthropic(ANTHROPIC_ROWS)
    with Provider(["Done."]) as provider:
        result = await lw.Agent(provider.create_model(protocol)).run("Go.", history=messages)
    assert (result.output, len(provider.requests)) == ("Done.", 1)


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_the_messages_of_every_protocol_are_exported(protocol):
    look = lw.tool(lambda: ["Seen.", MEDIA[0], MEDIA[4]], name="look")
    with Provider([Turn("On it.", [("look", {})] * 2, "Hm", search=False), "A", "B"]) as provider:
        agent = lw.Agent(provider.create_model(protocol), tools=[look])
        first = await agent.run("Look.")
        rows = [to_json(first.new_messages)]
        second = await agent.run("Thanks.", history=from_json(rows))
    rows.append(to_json(second.new_messages))
    for data in (rows, "".join(rows), "\n".join(rows).encode(), map(json.loads, rows)):
        assert from_json(data) == second.messages
    for name, (parse, build) in CONVERTERS.items():
        assert_valid_rows(name, rows := build(second.messages))
        assert list(map(str, parse(rows))) == list(map(str, second.messages))


@pytest.mark.parametrize("protocol", CONVERTERS)
def test_all_media_is_exported_as_valid_parts(protocol):
    parse, build = CONVERTERS[protocol]
    assert_valid_rows(protocol, rows := build([lw.Prompt("Look.", MEDIA)]))
    omitted_indexes = (2, 3, 7) if protocol == "anthropic" else ()  # Audio, video and a text URL.
    expected = [item for index, item in enumerate(MEDIA) if index not in omitted_indexes]
    [prompt] = parse(rows)
    assert [(item.data, item.url) for item in prompt.media] == [
        (item.data, item.url) for item in expected
    ]
    assert prompt.text.count("is omitted") == len(omitted_indexes)


@pytest.mark.parametrize("parse", [from_openai, from_anthropic])
@pytest.mark.parametrize(
    "row",
    [
        "Hi.",
        {"content": "Hi."},
        {"role": "user", "content": 5},
        {"role": "user", "content": [{"type": "text"}]},
        {"role": "user", "content": [{"type": "novel"}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a"}]},
        {"role": "tool", "tool_call_id": "a", "content": "Done."},
        {"role": "assistant", "tool_calls": [{"id": "a"}]},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a"}]},
    ],
)
def test_a_malformed_row_is_named_by_its_index(parse, row):
    with pytest.raises(lw.ConfigError, match=r"messages\[1\]"):
        parse([USER_ROW, row])


@pytest.mark.parametrize(
    ("data", "pattern"),
    [
        ("[]", "not valid output of to_json"),
        (None, "data must be"),
        ([to_json([]), None], r"data\[1\]"),
        ('{"version":2}', "Upgrade loopwright"),
        ([to_json([lw.Prompt("Hi.")]), '{"version":1,"messages":[{}]}'], r"messages\[1\]"),
    ],
)
def test_malformed_json_is_rejected(data, pattern):
    with pytest.raises(lw.ConfigError, match=pattern):
        from_json(data)


@pytest.mark.parametrize("name", history.__all__)
@pytest.mark.parametrize("argument", [None, "Hi.", USER_ROW, [None]])
def test_a_wrong_argument_is_rejected(name, argument):
    with pytest.raises(lw.ConfigError):
        getattr(history, name)(argument)


def corrupt_value(value, rng):
    if not (value and isinstance(value, dict | list)) or rng.random() < 0.15:
        return rng.choice([None, 5, "", "text", "data:", [], [5], {}, {"type": "text"}, object()])
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    value = copy.copy(value)
    value[key] = corrupt_value(value[key], rng)
    return value


def test_corrupt_rows_raise_only_config_errors():
    rng = random.Random(0)
    for _ in range(1000):
        for parse, rows in ((from_openai, OPENAI_ROWS), (from_anthropic, ANTHROPIC_ROWS)):
            try:
                messages = parse(corrupt_value(rows, rng))
            except lw.ConfigError:
                continue
            assert from_json(to_json(messages)) == messages
            json.dumps(to_openai(messages) + to_anthropic(messages))


def list_content(value):
    """Return the values in the rows `value` that a round trip must keep."""
    if isinstance(value, list):
        return [item for element in value for item in list_content(element)]
    if not isinstance(value, dict):
        return [value] if value else []
    keys = "content text thinking signature data citations url tool_calls function name id"
    items = list_content([value.get(key) for key in f"{keys} tool_use_id tool_call_id".split()])
    if value.get("arguments") or value.get("input"):
        items.append(value.get("input") or json.loads(value["arguments"]))
    return items


@pytest.mark.wire
@parametrize_files([file for file in FILES if file.parent.name in CONVERTERS])
def test_a_recording_survives_a_round_trip(file):
    protocol, recording = load_recording(file)
    parse, build = CONVERTERS[protocol]
    original_rows = (recording["request"] or {}).get("messages") or []
    messages = parse(original_rows)
    assert_valid_rows(protocol, rows := build(messages))
    assert build(parse(rows)) == rows and from_json(to_json(messages)) == messages
    assert [row["role"] for row in rows] == [row["role"] for row in original_rows]
    text = json.dumps(rows)
    for item in list_content(original_rows):
        assert item in list_content(rows) or json.dumps(item)[1:-1] in text
    if "error" not in recording["expect"]:
        client = lw.model(f"{protocol}:x", api_key="key")
        reply = parse_reply(client, [recording["body"].encode()])
        assert_valid_rows(protocol, rows := build([reply]), is_beta=True)
        assert {*reply.untrusted} <= {
            source for item in parse(rows) for source in (*item.taint, *item.untrusted)
        }


def test_messages_print_their_role_and_content():
    messages = [
        lw.Prompt("Look.", MEDIA[:1]),
        lw.Reply(
            (Thinking("Hm.", {"signature": "a"}), Text("OK."), lw.Call("a", "look", {"n": 1}))
        ),
        lw.ToolResult("a", "look", "Failed.", "error"),
    ]
    assert list(map(str, messages)) == [
        "user: Look. Media(image/png, 12 bytes, name='')",
        "assistant: OK. look({'n': 1})",
        "tool look (error): Failed.",
    ]
    assert str(messages[2:]) == "[ToolResult(tool look (error): 'Failed.')]"
    long_prompt = lw.Prompt("a" * 10**6)
    assert len(repr(long_prompt)) < 300 and str(long_prompt).endswith("(1,000,000 characters)")
