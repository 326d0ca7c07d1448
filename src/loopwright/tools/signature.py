"""A tool's `Signature`: its schema and defaults, and the validation of scalar parameters."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from inspect import Parameter
from typing import Any

import msgspec

from loopwright.messages import MASKED_DEFAULT
from loopwright.secret_patterns import mask_secrets
from loopwright.tools.decoding import decode_arguments, iter_branches
from loopwright.tools.json_schema import Schema, Validator, build_error

_CONTAINER_START = re.compile(r"\s*[\[{]")
_COMPOSITION_KEYWORDS = {"$ref", "allOf", "anyOf", "oneOf"}
_JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean"}
_OPTIONAL_TYPES: dict[Any, type] = {scalar | None: scalar for scalar in _JSON_TYPES}
SCALAR_HINTS = (*_JSON_TYPES, *_OPTIONAL_TYPES)  # A tuple, because a hint may be unhashable.


@dataclass(frozen=True)
class Signature:
    """A tool's `description`, `schema` and `validate` function, and how its function is called.

    Attributes:
        defaults: The function's default values, by parameter name.
        parameter_names: The parameter name for each property of `schema`. An alias differs.
        context_name: The parameter that receives the `Context`.
        positional_names: The positional-only parameters.
        keyword_aliases: The keyword for each parameter, if the function is called with aliases.
    """

    description: str
    schema: Schema
    validate: Validator
    defaults: dict[str, Any]
    parameter_names: dict[str, str]
    context_name: str | None
    positional_names: tuple[str, ...]
    keyword_aliases: dict[str, str]

    @cached_property
    def schema_defaults(self) -> dict[str, Any]:
        """The default values that `schema` declares for top-level properties."""
        return _collect_defaults(self.schema)

    @cached_property
    def displayed_defaults(self) -> dict[str, Any]:
        """All default values as JSON, with secrets masked. A nested field is `Type.field`."""
        properties = {name: alias for alias, name in self.parameter_names.items()}
        values = self.schema_defaults | {
            properties[name]: value for name, value in self.defaults.items() if name in properties
        }
        for type_name, definition in self.schema.get("$defs", {}).items():
            fields = _collect_defaults(definition)
            values |= {f"{type_name}.{name}": value for name, value in fields.items()}
        return {name: format_default(name, value) for name, value in values.items()}

    @cached_property
    def secret_names(self) -> set[str]:
        """The properties, at any depth, that have the format `password`, as a `SecretStr` does."""
        return {
            name
            for node in (self.schema, *self.schema.get("$defs", {}).values())
            for name, field in _get_properties(node).items()
            if any(item.get("format") == "password" for item in iter_branches(field, self.schema))
        }

    @cached_property
    def may_generate_defaults(self) -> bool:
        """Whether an optional property has no fixed default, as with a `default_factory`."""
        nested_objects = self.schema.get("$defs", {}).values()
        return _has_optional_without_default(self.schema, self.displayed_defaults) or any(
            _has_optional_without_default(node, _collect_defaults(node)) for node in nested_objects
        )

    def describe_parameters(self) -> str:
        """Return the parameter names that `schema` accepts, for an error message to the model."""
        names = list(self.schema.get("properties", ()))
        patterns = self.schema.get("patternProperties", ())
        names += [f"any name that matches {pattern}" for pattern in patterns]
        if self.schema.get("additionalProperties", False) is not False:
            names.append("any other name" if names else "any name")
        is_closed = "properties" in self.schema and not self.schema.keys() & _COMPOSITION_KEYWORDS
        return ", ".join(names) or ("none" if is_closed else "as its schema specifies")

    def get_omitted_defaults(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Return the displayed defaults that can apply to a call with `arguments`."""
        defaults = self.displayed_defaults
        return {name: defaults[name] for name in defaults if name not in arguments}

    def decode_arguments(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Decode the JSON text in `arguments` where `schema` allows only an array or an object."""
        try:
            has_json_text = _has_json_text(arguments)
            return decode_arguments(arguments, self.schema) if has_json_text else arguments
        except RecursionError:
            return arguments


def _has_json_text(value: Any) -> bool:
    if type(value) is str:
        return _CONTAINER_START.match(value) is not None
    items = value.values() if type(value) is dict else value if type(value) is list else ()
    return any(map(_has_json_text, items))


def _get_properties(schema: Any) -> dict[str, Schema]:
    properties = schema.get("properties", {}) if isinstance(schema, dict) else {}
    return {name: field for name, field in properties.items() if isinstance(field, dict)}


def _collect_defaults(schema: Any) -> dict[str, Any]:
    fields = _get_properties(schema).items()
    return {name: field["default"] for name, field in fields if "default" in field}


def _has_optional_without_default(node: Schema, defaults: Collection[str]) -> bool:
    return bool(node.get("properties", {}).keys() - {*node.get("required", ()), *defaults})


def format_default(name: str, value: Any) -> Any:
    """Return `value`, the default of `name`, as JSON data that is equal in every process."""
    if isinstance(value, set | frozenset):
        value = sorted(value, key=repr)
    data = value
    if not (value is None or type(value) in (str, int, bool)):
        from pydantic_core import to_jsonable_python

        data = to_jsonable_python(
            value, bytes_mode="base64", fallback=lambda item: f"<{type(item).__name__}>"
        )
    encoded_field = msgspec.json.encode({name: data}).decode()
    may_hold_secret = isinstance(data, str | list | dict) and data
    if may_hold_secret and mask_secrets(encoded_field) != encoded_field:
        return MASKED_DEFAULT
    return msgspec.json.decode(encoded_field)[name]


def compile_scalar_hints(
    hints: dict[str, Any], parameters: Sequence[Parameter]
) -> tuple[Schema, Validator]:
    """Return the schema and validator of `parameters`, which have `SCALAR_HINTS` in `hints`.

    Both equal pydantic's, whose import would be a fifth of a short program's start-up time.
    """
    required_names = [item.name for item in parameters if item.default is item.empty]
    schema: Schema = {  # The keys are in pydantic's order, on which recorded digests depend.
        "additionalProperties": False,
        "properties": {name: _build_field(hint) for name, hint in hints.items()},
        **({"required": required_names} if required_names else {}),
        "type": "object",
    }

    def validate_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
        # An extension may have set values that are not JSON data.
        arguments = msgspec.json.decode(msgspec.json.encode(arguments))
        values, errors = {}, []
        for name, hint in hints.items():
            if name in arguments:
                try:
                    values[name] = _convert_value(arguments.pop(name), hint)
                except ValueError as error:
                    errors.append(((name,), str(error)))
            elif name in required_names:
                errors.append(((name,), "Field required"))
        if errors or arguments:
            raise build_error(errors + [((name,), "no such field") for name in arguments])
        return values

    return schema, validate_arguments


def _build_field(hint: Any) -> Schema:
    if hint in _OPTIONAL_TYPES:
        return {"anyOf": [_build_field(_OPTIONAL_TYPES[hint]), {"type": "null"}]}
    return {"type": _JSON_TYPES[hint]}


def _convert_value(value: Any, hint: Any) -> Any:
    """Return the JSON `value` as an instance of `hint`, or raise `ValueError`."""
    scalar = _OPTIONAL_TYPES.get(hint, hint)
    if type(value) is scalar or (value is None and scalar is not hint):
        return value
    value = convert_integral_floats(value)
    if type(value) is int and scalar in (int, float):
        return value if scalar is int else float(str(value))  # `float(value)` may overflow.
    raise ValueError(f"Input should be a valid {_JSON_TYPES[scalar]} (got {value!r:.80})")


def reject_names(validate: Validator, names: Collection[str]) -> Validator:
    """Return `validate`, extended to reject an argument that has one of `names`."""

    def validate_names(arguments: Any) -> Any:
        if reserved_names := [name for name in arguments if name in names]:
            raise build_error([((name,), "this name is reserved") for name in reserved_names])
        return validate(arguments)

    return validate_names


def add_descriptions(field: Schema, texts: Iterable[str | None]) -> None:
    """Append to the description of `field` each of `texts` that it does not contain."""
    for text in texts:
        if text and text not in (description := field.get("description", "")):
            field["description"] = f"{description}\n{text}".strip()
            for key in sorted(field):  # pydantic's order, on which recorded digests depend.
                field[key] = field.pop(key)


def convert_integral_floats(value: Any) -> Any:
    """Convert 2.0 to 2 in `value`. JSON Schema counts it as an integer, and some models emit it."""
    if isinstance(value, dict):
        return {key: convert_integral_floats(item) for key, item in value.items()}
    if isinstance(value, list):
        return [convert_integral_floats(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
