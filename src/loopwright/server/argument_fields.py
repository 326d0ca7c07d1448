"""The form for editing a pending call's arguments, derived from its tool's JSON Schema."""

from typing import Any, Literal

from msgspec import Struct

from loopwright.messages import Pending
from loopwright.tools.decoding import iter_branches

type FieldKind = Literal["string", "number", "choice", "json"]

_KINDS_BY_TYPE: dict[type, FieldKind] = {str: "string", int: "number", float: "number"}
_KINDS_BY_SCHEMA_TYPE: dict[str, FieldKind] = {
    "string": "string",
    "integer": "number",
    "number": "number",
}


class ArgumentField(Struct, frozen=True):
    """The input of `kind` for the parameter `name`, which has a `description` and any `choices`.

    `error` is the part of the call's `error` that concerns this parameter.
    """

    name: str
    kind: FieldKind
    choices: list[Any]
    description: str
    is_required: bool
    error: str


def build_fields(call: Pending, schema: dict[str, Any]) -> list[ArgumentField]:
    """Return a field for each property of `schema`, and for each other argument of `call`."""
    properties, fields = schema.get("properties", {}), []
    for name in properties | call.arguments:
        node = properties.get(name, {})
        kind, choices = _select_input(list(iter_branches(node, schema)), call.arguments, name)
        description = node.get("description", "") if isinstance(node, dict) else ""
        is_required, error = name in schema.get("required", ()), _find_error(call.error, name)
        fields.append(ArgumentField(name, kind, choices, description, is_required, error))
    return fields


def _select_input(
    branches: list[dict[str, Any]], arguments: dict[str, Any], name: str
) -> tuple[FieldKind, list[Any]]:
    """Return the kind and choices for `branches`. The current value decides, if there is one."""
    typed_branches = [branch for branch in branches if branch.get("type") != "null"]
    branch = typed_branches[0] if len(typed_branches) == 1 else {}
    is_boolean = branch.get("type") == "boolean" or type(arguments.get(name)) is bool
    choices = branch.get("enum", [True, False] if is_boolean else [])
    if choices and arguments.get(name, choices[0]) in choices:
        return "choice", choices
    if name in arguments:
        return _KINDS_BY_TYPE.get(type(arguments[name]), "json"), []
    return _KINDS_BY_SCHEMA_TYPE.get(str(branch.get("type")), "json"), []


def _find_error(error: str, name: str) -> str:
    """Return the lines of the validation `error` whose path starts at `name`."""
    lines = [line for line in error.splitlines() if line.startswith((f"- {name}:", f"- {name}."))]
    return "\n".join(line.removeprefix("- ").removeprefix(f"{name}: ") for line in lines)
