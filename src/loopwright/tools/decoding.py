"""Decoding of the arrays and objects that a model or its server sent as JSON or Python text."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec

from loopwright.content.python_literal import convert_python_literal
from loopwright.tools.json_schema import Schema

_MAX_DEPTH = 64
_CONTAINER_TYPES = {"[": "array", "{": "object"}


def decode_arguments(arguments: dict[str, Any], schema: Schema) -> dict[str, Any]:
    """Decode each string in `arguments` where `schema` allows its container and no string."""

    def decode_value(value: Any, nodes: list[Any], depth: int) -> Any:
        if depth > _MAX_DEPTH:
            raise RecursionError
        branches = [branch for node in nodes for branch in iter_branches(node, schema)]
        if isinstance(value, str) and not _select_branches(branches, "string"):
            container_type = _CONTAINER_TYPES.get(value.lstrip()[:1])
            if container_type and _select_branches(branches, container_type):
                value = _decode_container(value)
        if isinstance(value, dict):
            objects = _select_branches(branches, "object")
            return {
                key: decode_value(item, [_get_field(node, key) for node in objects], depth + 1)
                for key, item in value.items()
            }
        if isinstance(value, list):
            arrays = _select_branches(branches, "array")
            return [
                decode_value(item, [_get_item(node, index) for node in arrays], depth + 1)
                for index, item in enumerate(value)
            ]
        return value

    decoded_arguments: dict[str, Any] = decode_value(arguments, [schema], 0)
    return decoded_arguments


def _decode_container(text: str) -> Any:
    """Return the value of `text` as JSON or as a Python literal, or else `text`."""
    with suppress(ValueError):
        return msgspec.json.decode(text)
    with suppress(ValueError):
        return msgspec.json.decode(convert_python_literal(text))
    return text


def iter_branches(node: Any, root: Schema, visited: set[str] | None = None) -> Iterator[Schema]:
    """Yield the schemas that `node` combines, following references in `root` not yet `visited`.

    A reference that is not a pointer allows any value.
    """
    if not isinstance(node, dict):
        yield from [{}] if node else []
        return
    children = [child for key in ("anyOf", "oneOf", "allOf") for child in node.get(key, ())]
    visited = set() if visited is None else visited
    if "$ref" in node and node["$ref"] not in visited:
        children.append(resolve_pointer(node["$ref"], root))
        visited.add(node["$ref"])
    if not (children or "$ref" in node) or node.keys() & {"type", "properties", "items"}:
        yield node
    for child in children:
        yield from iter_branches(child, root, visited)


def resolve_pointer(reference: str, root: Schema) -> Any:
    """Return the node of `root` that the JSON pointer `reference` identifies."""
    base, *keys = reference.split("/")
    node: Any = root
    try:
        for key in keys:
            node = node[int(key) if isinstance(node, list) else key]
    except LookupError, TypeError, ValueError:
        return True
    return node if base == "#" else True


def _select_branches(branches: list[Schema], type_name: str) -> list[Schema]:
    # `type` is a name or a list of names, and no name contains another.
    return [branch for branch in branches if type_name in branch.get("type", type_name)]


def _get_field(node: Schema, key: str) -> Any:
    properties = node.get("properties", {})
    if key in properties:
        return properties[key]
    return "patternProperties" in node or node.get("additionalProperties", not properties)


def _get_item(node: Schema, index: int) -> Any:
    prefix = node.get("prefixItems", ())
    return prefix[index] if index < len(prefix) else node.get("items", True)
