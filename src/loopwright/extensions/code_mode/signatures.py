"""Typed Python signatures for tools, derived from their JSON Schemas."""

import builtins
import inspect
import keyword
import re
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple, get_type_hints
from weakref import WeakKeyDictionary

from loopwright.tools import Tool
from loopwright.tools.toolbox import legal_name

STUB_IMPORTS = "from typing import Any, Literal, NotRequired, TypedDict\n"

_RESERVED_NAMES = frozenset(
    {*keyword.kwlist, *vars(builtins), "Any", "Literal", "NotRequired", "TypedDict"}
    | {"asyncio", "json", "re", "math", "time", "datetime", "random", "csv"}
)
_SCALAR_TYPES = {"string": "str", "integer": "int", "number": "float", "boolean": "bool"}
_CONSTRAINT_KEYWORDS = (
    *("format", "pattern", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
    *("minLength", "maxLength", "minItems", "maxItems"),
)
_MAX_DEPTH = 12

_return_schemas = WeakKeyDictionary[Tool, Any]()


def get_function_name(tool: Tool) -> str:
    """Return the name of `tool` in a program, which must not hide a built-in or common name."""
    name = legal_name(tool.name).replace("-", "_")
    return f"{name}_" if name in _RESERVED_NAMES else name


class Stubs(NamedTuple):
    """The `text` of some signatures and their types, and the `type_names` that it defines."""

    text: str
    type_names: frozenset[str]


def format_stubs(tools: Iterable[Tool]) -> Stubs:
    """Return the definitions of `tools` as async functions, after those of their types."""
    writer = _StubWriter()
    functions = [writer.format_function(tool) for tool in tools]
    definitions = [f"class {name}(TypedDict):\n{body}" for name, body in writer.classes.items()]
    return Stubs("\n\n".join([*definitions, *functions]), frozenset(writer.classes))


def get_output_schema(tool: Tool) -> Any:
    """Return the JSON Schema of what `tool` returns, or {} if that is unknown."""
    if tool.output_schema is not None:
        return tool.output_schema
    if (schema := _return_schemas.get(tool)) is None:
        schema = _return_schemas[tool] = _build_return_schema(tool.function)
    return schema


def _build_return_schema(function: Any) -> Any:
    from pydantic import TypeAdapter  # The CLI imports this module in every run.

    while isinstance(function := inspect.unwrap(function), partial):
        function = function.func
    try:
        hints = get_type_hints(function if inspect.isroutine(function) else function.__call__)
        return TypeAdapter(hints["return"]).json_schema(mode="serialization")
    except Exception:  # There is no annotation, or pydantic cannot describe it.
        return {}


class _StubWriter:
    """Formats functions, and collects the body of each TypedDict that they use in `classes`."""

    def __init__(self) -> None:
        self.classes: dict[str, str] = {}

    def format_function(self, tool: Tool) -> str:
        name, schema = get_function_name(tool), tool.signature.schema
        type_name, parameters, notes = _to_pascal_case(name), [], []
        properties, extra_names = _get_properties(schema), []
        for key, field in properties.items():
            annotation = self._format_type(field, schema, type_name + _to_pascal_case(key))
            if note := _describe_field(field):
                notes.append(f"{key}: {note}")
            if not _is_identifier(key):
                extra_names.append(f"{key!r}: <{annotation}>")
            elif key in schema.get("required", ()):
                parameters.append(f"{key}: {annotation}")
            else:
                parameters.append(f"{key}: {annotation} = ...")
        parameters = ["*", *parameters] if parameters else []
        if extra_names or not schema.keys().isdisjoint({"anyOf", "oneOf", "allOf", "$ref"}):
            parameters.append("**kwargs: Any")
            notes.append(f"Pass as **{{{', '.join(extra_names)}}}" if extra_names else str(schema))
        elif schema.get("additionalProperties", "properties" not in schema) is not False:
            parameters.append("**kwargs: Any")
        output_schema = get_output_schema(tool)
        return_type = self._format_type(output_schema, output_schema, f"{type_name}Result")
        header = f"async def {name}({', '.join(parameters)}) -> {return_type}:"
        docstring = "\n".join(filter(None, [tool.signature.description, *notes]))
        docstring = docstring.replace("\\", "\\\\").replace('"""', "'''").replace("\n", "\n    ")
        body = f'"""{docstring}{" " * docstring.endswith('"')}"""' if docstring else "..."
        return f"{header}\n    {body}"

    def _format_type(self, schema: Any, root: Any, name: str, path: tuple[int, ...] = ()) -> str:
        """Return the annotation for `schema` in `root`. An object without a title is `name`.

        `path` identifies the enclosing schemas, so that a recursive one ends as `Any`.
        """
        if not isinstance(schema, dict) or id(schema) in path or len(path) > _MAX_DEPTH:
            return "Any"
        format_child = partial(self._format_type, root=root, path=(*path, id(schema)))
        if isinstance(reference := schema.get("$ref"), str):
            group, _, key = reference.removeprefix("#/").partition("/")
            return format_child(root.get(group, {}).get(key), name=_to_pascal_case(key) or name)
        values = [schema["const"]] if "const" in schema else schema.get("enum")
        if values and all(isinstance(value, str | int | None) for value in values):
            return f"Literal[{', '.join(map(repr, values))}]"
        kind = schema.get("type")
        branches = schema.get("anyOf") or schema.get("oneOf")
        if isinstance(kind, list):
            branches = [schema | {"type": item} for item in kind]
        if branches and not (kind == "object" and "properties" in schema):
            options = dict.fromkeys(format_child(branch, name=name) for branch in branches)
            return "Any" if "Any" in options else " | ".join(options)
        if kind == "array":  # A named tuple has this schema, but is returned as an object.
            item_type = format_child(schema.get("items"), name=f"{name}Item")
            return "Any" if "prefixItems" in schema else f"list[{item_type}]"
        if kind == "object":
            return self._format_object(schema, name, format_child)
        return "None" if kind == "null" else _SCALAR_TYPES.get(str(kind), "Any")

    def _format_object(self, schema: dict[str, Any], name: str, format_child: Any) -> str:
        properties, extra_schema = _get_properties(schema), schema.get("additionalProperties")
        if not properties:
            return f"dict[str, {format_child(extra_schema, name=f'{name}Value')}]"
        if extra_schema or not all(map(_is_identifier, properties)):
            return "dict[str, Any]"
        name = _to_pascal_case(str(schema.get("title", ""))) or name
        lines = []
        for key, field in properties.items():
            annotation = format_child(field, name=name + _to_pascal_case(key))
            if key not in schema.get("required", ()):
                annotation = f"NotRequired[{annotation}]"
            note = " ".join(_describe_field(field).split())
            lines.append(f"    {key}: {annotation}" + f"  # {note}" * bool(note))
        body = "\n".join(lines)
        while name in _RESERVED_NAMES or self.classes.setdefault(name, body) != body:
            name += "_"
        return name


def _get_properties(schema: dict[str, Any]) -> dict[str, Any]:
    return properties if isinstance(properties := schema.get("properties"), dict) else {}


def _describe_field(schema: Any) -> str:
    """Return the description, default and constraints in `schema`, which no annotation shows."""
    if not isinstance(schema, dict):
        return ""
    keys = [key for key in ("default", *_CONSTRAINT_KEYWORDS) if schema.get(key) is not None]
    details = ", ".join(f"{key}={schema[key]!r}" for key in keys)
    return f"{schema.get('description', '')} {details and f'({details})'}".strip()


def _is_identifier(name: str) -> bool:
    return name.isascii() and name.isidentifier() and not keyword.iskeyword(name)


def _to_pascal_case(name: str) -> str:
    words = re.findall(r"[A-Za-z][A-Za-z0-9]*", name)
    return "".join(word[0].upper() + word[1:] for word in words)
