"""Conversion of a JSON Schema of any draft to draft 2020-12, and validation against it."""

import re
import string
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

import msgspec

from loopwright.errors import ConfigError, ToolError
from loopwright.tools.surrogates import escape_surrogates, translate_surrogates

type Schema = dict[str, Any]
type Validator = Callable[[Any], Any]
"""Takes decoded JSON and returns the Python value, or raises `ToolError`."""

_MAX_REPORTED_ERRORS = 10
_SCHEMA_MAP_KEYWORDS = ("properties", "$defs", "patternProperties", "definitions")
_DEPENDENCY_KEYWORDS = ("dependencies", "dependentSchemas")
_VALUE_KEYWORDS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf")
_SUBSCHEMA_KEYWORDS = (
    *_VALUE_KEYWORDS,
    *("allOf", "not", "if", "then", "else", "contains", "propertyNames", "contentSchema"),
    *("additionalItems", "unevaluatedItems", "unevaluatedProperties"),
)
_ANNOTATION_TYPES = {"title": str, "description": str, "examples": list, "deprecated": bool}
_EXCLUSIVE_BOUNDS = {"exclusiveMinimum": "minimum", "exclusiveMaximum": "maximum"}
_BOUND_KEYWORDS = (*_EXCLUSIVE_BOUNDS, *_EXCLUSIVE_BOUNDS.values())
_SCALAR_KEYWORDS = {
    *(*_BOUND_KEYWORDS, "multipleOf", "minLength", "maxLength", "minItems", "maxItems"),
    *("minProperties", "maxProperties", "minContains", "maxContains", "uniqueItems"),
    *("additionalProperties", "additionalItems", "unevaluatedProperties", "unevaluatedItems"),
    *("required", "nullable", "deprecated", "readOnly", "writeOnly"),
}

# ECMAScript syntax that jsonschema-rs 0.60 rejects, `\cJ` only beside a lookaround.
# Inside a set, `\b` is a backspace.
_EMPTY_SETS = {"[^]": r"[\s\S]", "[]": r"[^\s\S]"}
_CONTROL_ESCAPES = {r"\0": r"\x00", r"\b": r"\x08"} | {
    rf"\c{letter}": rf"\x{ord(letter) % 32:02x}" for letter in string.ascii_letters
}

_PATTERN_TOKEN = re.compile(
    # If a `]` follows, as in `[^]a]`, the pattern is for Python, where the first one is a literal.
    r"(?P<empty_set>\[\^?\](?!(?:\\.|[^\\\[\]])*\[?\]))|(?P<control>\\0(?!\d)|\\c[A-Za-z])|"
    r"(?P<set>\[\^?+\]?(?:\\.|[^\\\]])*\])|\\[pPu]\{[^}]*\}|\{\d+(?:,\d*)?\}"
    r"|\\(?P<literal>[<>]|[^\x00-\x7f])|\\.|\{(?P<maximum>,\d+)\}|(?P<brace>[{}])"
)
_GROUP_NAME = r"[^\s<>=!()]+"
_GROUP_TOKEN = re.compile(
    rf"\\k<(?P<reference>{_GROUP_NAME})>|\(\?P=(?P<python_reference>\w+)\)|\\."
    rf"|\[(?:\\.|[^\\\]])*\]|(?P<group>\((?:\?P?<(?P<name>{_GROUP_NAME})>|(?!\?)))"
)
_REPETITION = re.compile(
    r"(?P<atom>\[(?:\\.|[^\\\]])*\]|\\[pPu]\{[^}]*\}|\\u[0-9a-fA-F]{4}|\\x[0-9a-fA-F]{2}|\\?.)"
    r"(?P<count>\{(?:\d+,)?\d{2,},?\})?"
)
_SET_TOKEN = re.compile(r"(?P<before>\\[dDsSwW])-(?!\])|(?<!\[)-(?P<after>\\[dDsSwW])|\\0\d|\\c?.")


def map_schemas(node: Any, convert: Callable[[Schema], Schema]) -> Any:
    """Return a copy of `node` with `convert` applied to every schema in it, outermost first."""
    if isinstance(node, list):
        return [map_schemas(item, convert) for item in node]
    if not isinstance(node, dict):
        return node
    schema = convert(dict(node))
    for key, value in schema.items():
        if key in _SCHEMA_MAP_KEYWORDS + _DEPENDENCY_KEYWORDS and isinstance(value, dict):
            schema[key] = {name: map_schemas(item, convert) for name, item in value.items()}
        elif key in _SUBSCHEMA_KEYWORDS:
            schema[key] = map_schemas(value, convert)
    return schema


def remove_keyword(schema: Schema, keyword: str) -> Schema:
    """Return a copy of `schema` without `keyword` at any depth."""
    stripped_schema: Schema = map_schemas(
        schema, lambda node: {key: value for key, value in node.items() if key != keyword}
    )
    return stripped_schema


def compile_schema(schema: object, subject: str) -> tuple[Schema, Validator]:
    """Return `schema` in draft 2020-12, and its validator. `subject` names it in errors."""
    if not isinstance(schema, dict) or schema.get("type", "object") not in ("object", "OBJECT"):
        actual = schema["type"] if isinstance(schema, dict) else type(schema).__name__
        raise ConfigError(f"{subject} must be a JSON Schema of type 'object', got {actual!r}.")
    try:
        encodable = map_schemas(schema, lambda node: _convert_patterns(node, escape_surrogates))
        original = msgspec.json.decode(msgspec.json.encode({"type": "object", **encodable}))
        upgraded = map_schemas(original, _upgrade_keywords)
        if upgraded != original:
            upgraded.pop("$schema", None)
        keywords = upgraded.keys() - {"type", "required"}
        has_no_parameters = keywords == {"properties"} and upgraded["properties"] == {}
        extra_keywords = {"additionalProperties": False} if has_no_parameters else {}
        return upgraded, build_validator(upgraded | extra_keywords)
    except (TypeError, ValueError, RecursionError) as error:
        path = "/".join(map(str, getattr(error, "instance_path", ())))
        cause = str(error).partition("\n")[0]
        location = f" at {path:.200}" if path else ""
        raise ConfigError(
            f"{subject} are not a valid JSON Schema{location}: {cause:.300}"
        ) from None


def build_validator(schema: Schema) -> Validator:
    """Return the validator for `schema`, in draft 2020-12. It fetches no URL and reads no file."""
    import jsonschema_rs

    schema = map_schemas(schema, _adapt_to_validator)
    # Closing the branches of an allOf would make each reject the others' fields.
    if b'"allOf"' not in msgspec.json.encode(schema):
        schema = _close_objects(schema)
    validator = jsonschema_rs.Draft202012Validator(schema, validate_formats=False, offline=True)

    def validate(value: Any) -> Any:
        value = msgspec.json.decode(msgspec.json.encode(value))  # The tool may mutate its copy.
        if validator.is_valid(value):
            return value
        raise build_error([*_describe_errors(validator.iter_errors(value))])

    return validate


def build_error(errors: list[tuple[Iterable[Any], str]]) -> ToolError:
    """Return the error that lists `errors`, each a path and a message, for the model."""
    lines = [
        f"- {'.'.join(map(str, path)):.100}: {message:.300}" if path else f"- {message:.300}"
        for path, message in errors[:_MAX_REPORTED_ERRORS]
    ]
    return ToolError("\n".join(lines))


def _describe_errors(errors: Iterable[Any]) -> Iterator[tuple[Iterable[Any], str]]:
    """Yield the path and message of `errors`. A union reports the branch of the value's type."""
    for error in errors:
        kind, path = error.kind, error.instance_path
        branches = [
            branch
            for branch in getattr(kind, "context", ())
            if not any(item.kind.name == "type" and item.instance_path == path for item in branch)
        ]
        if len(branches) == 1:
            yield from _describe_errors(branches[0])
        elif kind.name == "type":
            expected = " or ".join(map(repr, kind.types))
            yield path, f"{error.instance!r:.80} is not of type {expected}"
        elif kind.name == "required":
            yield path, f"{kind.property!r} is a required property"
        else:
            yield path, error.message


def _upgrade_keywords(node: Schema) -> Schema:
    """Rewrite draft 3 to 2019-09 and OpenAPI 3.0 keywords in `node`. Drop invalid annotations."""
    node = {
        key: value
        for key, value in _decode_scalars(node).items()
        if (value is not None or key in ("const", "default"))
        and isinstance(value, _ANNOTATION_TYPES.get(key, object))
    }
    for exclusive_bound, bound in _EXCLUSIVE_BOUNDS.items():
        is_flag = isinstance(node.get(exclusive_bound), bool)
        if is_flag and node.pop(exclusive_bound) and bound in node:
            node[exclusive_bound] = node.pop(bound)
    if isinstance(node.get("items"), list):
        if prefix_items := node.pop("items"):
            node["prefixItems"] = prefix_items
        if "additionalItems" in node:
            node["items"] = node.pop("additionalItems")
    if "$recursiveRef" in node:
        node["$ref"] = node.pop("$recursiveRef")
    if isinstance(node.get("$ref"), str):
        node["$ref"] = re.sub(r"/items/(?=\d+(/|$))", "/prefixItems/", node["$ref"])
    for key in ("id", "$id"):
        if str(node.get(key)).startswith("#") and re.fullmatch(
            r"#[\w.-]+", anchor := node.pop(key)
        ):
            node["$anchor"] = anchor[1:]
    if isinstance(types := node.get("type"), str):
        node["type"] = types.lower()  # Gemini's schemas name their types in uppercase.
    elif isinstance(types, list):
        node["type"] = list(dict.fromkeys(types))
    if node.get("type") == "any":
        del node["type"]
    if isinstance(node.get("required"), bool):  # Draft 3. The parent schema has collected it.
        del node["required"]
    required_names = node.get("required", [])
    if isinstance(properties := node.get("properties", {}), dict) and type(required_names) is list:
        required_names = required_names + [
            name
            for name, field in properties.items()
            if isinstance(field, dict) and _decode_scalar(field.get("required")) is True
        ]
        if required_names:
            node["required"] = list(dict.fromkeys(required_names))
    return node


def _decode_scalars(node: Schema) -> Schema:
    """Decode the numbers and booleans in `node` that are strings, as Gemini's `minItems` is."""
    for key in [key for key in node if key in _SCALAR_KEYWORDS]:
        node[key] = _decode_scalar(node[key])
        is_string_type = node.get("type") in ("string", "STRING")
        if isinstance(node[key], str) and key in _BOUND_KEYWORDS and is_string_type:
            # No draft can check such a bound, as on a date, but the model can read it.
            description = f"{node.get('description') or ''}\n{key}: {node.pop(key)}"
            node["description"] = description.strip()
    if isinstance(node.get("required"), str):
        node["required"] = [node["required"]]
    return node


def _decode_scalar(value: Any) -> Any:
    if isinstance(value, str):
        with suppress(ValueError):
            return msgspec.json.decode(value.lower(), type=bool | int | float)
    return value


def _convert_patterns(node: Schema, convert: Callable[[str], str]) -> Schema:
    if isinstance(node.get("pattern"), str):
        node["pattern"] = convert(node["pattern"])
    if isinstance(patterns := node.get("patternProperties"), dict):
        node["patternProperties"] = {convert(str(key)): patterns[key] for key in patterns}
    return node


def _adapt_to_validator(node: Schema) -> Schema:
    node.pop("$schema", None)
    _convert_patterns(node, _translate_pattern)
    if node.get("nullable") is True:
        _allow_null(node)
    return node


def _allow_null(node: Schema) -> None:
    """Apply OpenAPI 3.0's `nullable` to `node`. Subschemas keep their JSON pointers."""
    null_schema = {"type": "null"}
    if isinstance(node.get("type"), str):
        node["type"] = list({node["type"], "null"})
    if isinstance(node.get("enum"), list) and None not in node["enum"]:
        node["enum"] = [*node["enum"], None]
    if isinstance(node.get("anyOf"), list):
        node["anyOf"] = [*node["anyOf"], null_schema]
    elif "$ref" in node:
        node["anyOf"] = [{"$ref": node.pop("$ref")}, null_schema]
    # A second branch that matches null would make a oneOf reject it.
    if isinstance(node.get("oneOf"), list) and b'"null' not in msgspec.json.encode(node["oneOf"]):
        node["oneOf"] = [*node["oneOf"], null_schema]
    if isinstance(node.get("allOf"), list):
        node["allOf"] = [
            branch | {"nullable": True} if isinstance(branch, dict) else branch
            for branch in node["allOf"]
        ]


@lru_cache(maxsize=1024)
def _translate_pattern(pattern: str) -> str:
    """Return the ECMAScript `pattern` in a form that jsonschema-rs compiles."""
    import jsonschema_rs

    pattern = translate_surrogates(_escape_literals(pattern))
    if (looped_pattern := _REPETITION.sub(_format_loop, pattern)) != pattern:
        try:
            jsonschema_rs.Draft202012Validator({"pattern": pattern})
        except ValueError:  # Each repetition is compiled separately, which exceeds the size limit.
            return looped_pattern
    return pattern


def _format_loop(match: re.Match[str]) -> str:
    """Add an empty lookahead to a repeated atom, so that it compiles to a loop with a counter."""
    atom, count = match["atom"], match["count"]
    if not count:
        return atom
    return f"(?=)){count}" if atom == ")" else f"(?:{atom}(?=)){count}"


def _escape_literals(pattern: str) -> str:
    r"""Escape literals in `pattern` that ECMAScript's `u` flag rejects, as in `[\w-.]` and `{id}`.

    Also translate `\Z` and `{,3}`, which schemas that are written for Python's `re` contain.
    """

    def escape_set_token(match: re.Match[str]) -> str:
        if match["before"] or match["after"]:
            return rf"{match['before'] or ''}\-{match['after'] or ''}"
        return _CONTROL_ESCAPES.get(match[0], match[0]) if match[0].isascii() else match[0][1:]

    def escape_token(match: re.Match[str]) -> str:
        if match["empty_set"]:
            return _EMPTY_SETS[match[0]]
        if match["control"]:
            return _CONTROL_ESCAPES[match[0]]
        if match["set"]:
            escaped_set = re.sub(r"^(\[\^?)\]", r"\1\\]", match[0])
            return _SET_TOKEN.sub(escape_set_token, escaped_set)
        if match["maximum"]:
            return f"{{0{match['maximum']}}}"
        if match[0] == r"\Z":
            return "$"
        return rf"\{match[0]}" if match["brace"] else match["literal"] or match[0]

    return _PATTERN_TOKEN.sub(escape_token, _number_backreferences(pattern))


def _number_backreferences(pattern: str) -> str:
    """Replace the group names in `pattern` with numbers.

    jsonschema-rs 0.60 rejects named backreferences, duplicate names, and names such as `$a`.
    """
    numbers_by_name: dict[str, list[int]] = {}
    groups = (match for match in _GROUP_TOKEN.finditer(pattern) if match["group"])
    for number, group in enumerate(groups, 1):
        if group["name"]:
            numbers_by_name.setdefault(group["name"], []).append(number)

    def replace_token(match: re.Match[str]) -> str:
        if numbers := numbers_by_name.get(match["reference"] or match["python_reference"]):
            return f"(?:{'|'.join(rf'\{number}' for number in numbers)})"
        return "(" if match["name"] else match[0]

    return _GROUP_TOKEN.sub(replace_token, pattern)


def _close_objects(node: Any) -> Any:
    """Forbid unknown fields in each object in `node` with properties and no rule for others."""
    if isinstance(node, list):
        return [_close_objects(item) for item in node]
    if not isinstance(node, dict):
        return node
    branches = [branch for key in ("anyOf", "oneOf") for branch in node.get(key, ())]
    is_extended = node.keys() & {"$ref", "if", *_DEPENDENCY_KEYWORDS} or any(
        isinstance(branch, dict) and branch.keys() & {"properties", "$ref"} for branch in branches
    )
    if "properties" in node and is_extended:
        return node
    closed_node = dict(node)
    for key, value in node.items():
        if key in _SCHEMA_MAP_KEYWORDS and isinstance(value, dict):
            closed_node[key] = {name: _close_objects(schema) for name, schema in value.items()}
        elif key in _VALUE_KEYWORDS:
            closed_node[key] = _close_objects(value)
    if node.get("properties") and "unevaluatedProperties" not in node:
        closed_node.setdefault("additionalProperties", False)
    return closed_node
