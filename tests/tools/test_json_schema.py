"""Raw JSON Schemas of any draft, and the decoding of arguments that arrive as JSON text."""

import socket

import pytest

import loopwright as lw
from loopwright.testing import call
from tests.support.scripts import run_tool_calls

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
STRINGS = {"type": "array", "items": STRING}


def build_tool(field, **keywords):
    schema = {"type": "object", "properties": {"value": field}, **keywords}
    return lw.tool(lambda value: "ran", name="probe", parameters=schema)


@pytest.mark.parametrize("draft", ["http://json-schema.org/draft-04/schema#", "urn:unknown", None])
@pytest.mark.parametrize(
    ("field", "valid_value", "invalid_value"),
    [
        ({"pattern": r"^[\p{L} ]+$"}, "Café", "7"),
        ({"pattern": r"^(?<letter>.)\k<letter>(?!x)"}, "aa", "aax"),
        ({"pattern": r"^[\w-.]{2,}$"}, "a-b.c", "a b"),
        ({"pattern": r"^/{id}\<$"}, "/{id}<", "/7"),
        ({"pattern": r"^\d$"}, "7", "٧"),
        ({"pattern": r"\A(?P<code>[a-z]{,3})\Z"}, "ab", "abcd"),
        ({"pattern": r"^a\\Z$"}, r"a\Z", "a"),
        ({"pattern": r"^([(])(?:x)(?P<letter>.)(?P=letter)1$"}, "(xaa1", "(xab1"),
        ({"pattern": r"^[^]{2}[a-z]$"}, "a\nb", "ab"),
        ({"pattern": r"^(?!x)\cJ[\ci]$"}, "\n\t", "cJi"),
        ({"pattern": r"^a[]?$"}, "a", "ab"),
        ({"pattern": r"^[^\0\b]+\0?$"}, "b0", "a\b"),
        ({"pattern": r"^\[[^]]*\]$"}, "[a]", "[a]]"),
        ({"pattern": r"^[]a{]+[][]$"}, "]a{[", "]b["),
        ({"pattern": r"^\é[\é]$"}, "éé", "ee"),
        ({"pattern": r"^[\p{L}\p{N}]{1,300}$"}, "é" * 300, "é" * 301),
        ({"pattern": r"^(\p{L}|-){300}.{0,65535}$"}, "a" * 900, "a" * 299),
        ({"pattern": r"^(?<$a>.)(?<é$>b)\k<$a>(?<!x)$"}, "aba", "abb"),
        ({"pattern": r"^(?:(?<a>x)|(?<a>y))\k<a>$"}, "yy", "yx"),
        ({"minimum": "0.5", "multipleOf": "0.5"}, 0.5, 0),
        ({"maximum": "1", "exclusiveMaximum": "true"}, 0, 1),
        ({"minItems": "2", "uniqueItems": "True"}, [1, 2], [1, 1]),
        ({"maxLength": "1"}, "a", "ab"),
        ({"required": "a", "additionalProperties": "true"}, {"a": 1}, {}),
        ({"properties": {"minimum": {"required": "true"}}}, {"minimum": 1}, {}),
        ({"type": "STRING"}, "a", 1),
        ({"type": ["string", "string"]}, "a", 1),
        ({"type": "array", "items": []}, [1], 1),
        ({"type": "string", "enum": ["a"], "nullable": True}, None, "b"),
        ({"oneOf": [STRING, STRINGS], "nullable": True}, None, 1),
        ({"anyOf": [STRING, STRINGS], "nullable": True}, None, 1),
        ({"allOf": [{"$ref": "#"}], "nullable": True}, None, 1),
        ({"minimum": 0, "exclusiveMinimum": True}, 0.5, 0),
        ({"maximum": 1, "exclusiveMaximum": False}, 1, 2),
        ({"exclusiveMinimum": 1}, 2, 1),
        ({"multipleOf": 0.01}, 19.99, 0.001),
        ({"items": [STRING, {"$ref": "#/properties/value/items/0"}]}, ["a", "b"], ["a", 1]),
        ({"items": [STRING], "additionalItems": False}, ["a"], ["a", "b"]),
        ({"properties": {"a": {"type": "any", "required": True}}}, {"a": 1}, {}),
        ({"dependencies": {"a": ["b"]}}, {"a": 1, "b": 1}, {"a": 1}),
        ({"type": "string", "nullable": True}, None, 1),
        ({"type": "string", "description": None, "examples": "a", "required": None}, "a", 1),
        ({"properties": {"items": STRINGS, "required": STRING}}, {"items": []}, {"required": 1}),
        ({"const": {"exclusiveMinimum": True}}, {"exclusiveMinimum": True}, {}),
    ],
)
async def test_a_schema_of_any_draft_is_enforced(field, valid_value, invalid_value, draft):
    calls = [call("probe", value=valid_value), call("probe", value=invalid_value)]
    results = await run_tool_calls(calls, build_tool(field, **{"$schema": draft}))
    assert [result.reason for result in results] == ["", "invalid_arguments"]


def test_the_model_receives_an_older_draft_as_the_current_one():
    schema = build_tool({"minimum": 0, "exclusiveMinimum": True}).signature.schema
    assert schema["properties"]["value"] == {"exclusiveMinimum": 0}


def test_a_bound_on_a_string_becomes_its_description():
    schema = build_tool({"type": "string", "minimum": "2020-01-01"}).signature.schema
    assert schema["properties"]["value"] == {"type": "string", "description": "minimum: 2020-01-01"}


async def test_an_error_in_a_union_names_the_field_of_the_matching_branch():
    field = {"anyOf": [{"type": "object", "properties": {"count": INTEGER}}, {"type": "null"}]}
    [result] = await run_tool_calls(call("probe", value={"count": "x"}), build_tool(field))
    assert "value.count: 'x' is not of type 'integer'" in result.text


@pytest.mark.parametrize(
    "field",
    [
        {"$ref": "#/$defs/Missing"},
        {"type": "text"},
        {"pattern": "("},
        {"type": "integer", "minimum": "low"},
        {"properties": []},
        {"anyOf": 1},
        {"required": [{}]},
        {"default": object()},
        "string",
    ],
)
def test_an_invalid_schema_raises_from_the_constructor(field):
    with pytest.raises(lw.ConfigError, match="parameters of probe"):
        build_tool(field)


def test_a_reference_reads_no_file_and_opens_no_connection(tmp_path):
    (path := tmp_path / "schema.json").write_text("{}")
    with socket.create_server(("127.0.0.1", 0)) as server:
        for url in (path.as_uri(), f"http://127.0.0.1:{server.getsockname()[1]}/schema.json"):
            with pytest.raises(lw.ConfigError, match=r"schema\.json"):
                build_tool({"$ref": url})
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize(
    ("field", "value", "expected"),
    [
        (STRINGS, '\n["a", "[1]"]', ["a", "[1]"]),
        ({"anyOf": [STRINGS, {"type": "null"}]}, '["a"]', ["a"]),
        ({"type": "array", "items": {"$ref": "#"}}, ['{"value": "[]"}'], [{"value": []}]),
        ({"type": "object"}, '{"text": "[1]"}', {"text": "[1]"}),
        ({"anyOf": [STRINGS, STRING]}, '["a"]', '["a"]'),
        ({"type": ["array", "string"]}, "[]", "[]"),
        ({}, "[]", "[]"),
        (STRINGS, '["a"', '["a"'),
        (STRINGS, "{}", "{}"),
        (STRINGS, "['a', 'None']", ["a", "None"]),
        (STRINGS, "['a' 'b']", "['a' 'b']"),
        (INTEGER, "5", "5"),
        ({"type": "array"}, "[" * 99 + "]" * 99, "[" * 99 + "]" * 99),
    ],
)
def test_json_text_is_decoded_only_where_it_has_one_reading(field, value, expected):
    assert build_tool(field).signature.decode_arguments({"value": value}) == {"value": expected}


@pytest.mark.parametrize(
    ("pattern", "valid_value", "invalid_value"),
    [
        (r"^[\uD83D\uDE00-\uD83D\uDE4F]+$", "😀🙏", "🚀"),
        ("^[\ud83d\ude00-\ud83d\ude4f]+$", "😀🙏", "🚀"),
        (r"^\ud83d\ude00{2}$", "😀😀", "😀"),
        (r"^\uD83D[\uDE00-\uDE4F]$", "🙏", "🚀"),
        (r"^(?:[\uD800-\uDBFF][\uDC00-\uDFFF]|a)+$", "a𠮷😀", "b"),
        (r"^(\u00a9|\ud83c[\ud000-\udfff]|\ud83d[\ud000-\udfff])+$", "©🌀😀", "𠮷"),
        (r"^\uD83D.$", "🚀", "🌀"),
        (r"^[\uD83C\uD83D]\uDE00$", "🈀", "😁"),
        (r"^(?:\uD83D(?:\uDE00|[\uDE80-\uDE81]!)|\uD83C(?:\uDF00))$", "🚀!", "🈀"),
        (r"^[^\uD800-\uDFFF]$", "😀", "ab"),
        (r"^[^\uD800-\uDFFFa-]+$", "é", "-"),
        (r"^[a-z\uD800-\uDFFF]+$", "a😀", "A"),
        (r"^[\uD800-\uDFFF]{2}$", "😀", "😀😀"),
        (r"^[\u0020-\uD7FF\uE000-\uFFFD\uD800\uDC00-\uDBFF\uDFFF\r\n\t]*$", "a\n😀", "\x01"),
        (r"^(?!.*[\uD800-\uDBFF](?![\uDC00-\uDFFF])).$", "😀", "ab"),
        (r"^[\w-.\u{D800}-\u{DFFF}]+$", "a-.", "/"),
        (r"^\\uD83D\uDE00?$", r"\uD83D", "😀"),
    ],
    ids=ascii,
)
async def test_surrogate_escapes_in_a_pattern_are_enforced(pattern, valid_value, invalid_value):
    calls = [call("probe", value=valid_value), call("probe", value=invalid_value)]
    results = await run_tool_calls(calls, build_tool({"pattern": pattern}))
    assert [result.reason for result in results] == ["", "invalid_arguments"]
