"""The JSON Schema and strict validator of a Python type, which pydantic builds."""

import re
from contextlib import suppress
from functools import cache, partial
from typing import Any, get_type_hints

import msgspec
from pydantic import PydanticUserError, TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import SchemaError
from typing_extensions import TypedDict

from loopwright.errors import ConfigError
from loopwright.tools.hints import iter_descriptions
from loopwright.tools.json_schema import (
    Schema,
    Validator,
    build_error,
    build_validator,
    map_schemas,
)
from loopwright.tools.msgspec_meta import convert_meta, has_meta
from loopwright.tools.signature import add_descriptions, convert_integral_floats

_META_MARKER = "x-msgspec-meta"  # On a field with constraints that pydantic does not check.
_INPUT_HOOK = re.compile(r"'function-(before|wrap)'|'custom_init': True")
"""Matches the core schema of a type whose own code receives the input before pydantic does."""


def compile_type(annotation: Any, subject: str) -> tuple[Schema, Validator]:
    """Return the schema and validator for `annotation`. `subject` names it in errors."""
    try:
        adapter = TypeAdapter(convert_meta(annotation))
        schema = adapter.json_schema(schema_generator=_SchemaGenerator)
    except (PydanticUserError, NameError, SchemaError, TypeError, ValueError) as error:
        # A SchemaError, as for an unsupported pattern, gives its cause on the last line.
        line = str(error).strip().split("\n")[-1 if isinstance(error, SchemaError) else 0]
        cause = line.strip().partition(". Set `arbitrary")[0]
        raise ConfigError(f"{subject} cannot be described as JSON: {cause}") from error
    open_objects: list[Schema] = []
    meta_fields: list[Schema] = []

    def remove_title(node: Schema) -> Schema:
        if "properties" in node and node.get("additionalProperties", False) is not False:
            open_objects.append(node)
        if node.pop(_META_MARKER, False):
            meta_fields.append(node)
        return {key: value for key, value in node.items() if key != "title"}

    schema = map_schemas(schema, remove_title)
    # An unknown key is a misnamed one. pydantic can forbid them only in every type or in none.
    extra: Any = None if open_objects else "forbid"
    validate_json = adapter.validator.validate_json

    @cache
    def get_schema_validator() -> Validator:
        definitions = [*schema.get("$defs", {}).values()] if meta_fields else []
        aliases = [node for node in definitions if "properties" not in node]
        meta_patterns = _collect_patterns(meta_fields + aliases)
        return build_validator(map_schemas(schema, partial(_remove_pattern, meta_patterns)))

    @cache
    def has_input_hook() -> bool:
        return _INPUT_HOOK.search(repr(adapter.core_schema)) is not None

    def validate(value: Any) -> Any:
        if open_objects or meta_fields:
            get_schema_validator()(value)
        try:
            return validate_json(msgspec.json.encode(value), strict=True, extra=extra)
        except ValidationError:
            value = convert_integral_floats(value)
        # A hook returns Python data, in which strict mode rejects a string for a date or a list
        # for a tuple. The JSON Schema then checks the types in its place.
        if has_input_hook():
            get_schema_validator()(value)
        try:
            strict = not has_input_hook()
            return validate_json(msgspec.json.encode(value), strict=strict, extra=extra)
        except ValidationError as error:
            details = error.errors(include_url=False)
            raise build_error([(item["loc"], _format_detail(item)) for item in details]) from None

    return schema, validate


class _SchemaGenerator(GenerateJsonSchema):
    """Adds the text and `msgspec.Meta` in the hints of a class's fields, which pydantic ignores."""

    _enclosing_fields: tuple[tuple[type, str], ...] = ()

    def is_subclass_schema(self, schema: Any) -> Schema:
        return self.handle_invalid_for_json_schema(schema, "type[...]")

    def model_schema(self, schema: Any) -> Schema:
        return self._describe_fields(super().model_schema(schema), schema["cls"])

    def dataclass_schema(self, schema: Any) -> Schema:
        return self._describe_fields(super().dataclass_schema(schema), schema["cls"])

    def typed_dict_schema(self, schema: Any) -> Schema:
        return self._describe_fields(super().typed_dict_schema(schema), schema.get("cls", object))

    def named_tuple_schema(self, schema: Any) -> Schema:
        array_schema = super().named_tuple_schema(schema)
        names = [field["name"] for field in schema["fields"]]
        properties = dict(zip(names, array_schema.get("prefixItems", ()), strict=True))
        self._describe_fields({"properties": properties}, schema["cls"])
        return array_schema

    def _describe_fields(self, schema: Schema, owner: type) -> Schema:
        properties, fields = schema.get("properties", {}), getattr(owner, "__pydantic_fields__", {})
        with suppress(NameError):  # pydantic also resolves names in the class's defining frame.
            for name, hint in get_type_hints(owner, include_extras=True).items():
                key = (fields[name].alias if name in fields else None) or name
                if key in properties and has_meta(hint):
                    self._add_constraints(properties[key], hint, (owner, name))
                add_descriptions(properties.get(key, {}), iter_descriptions(hint))
        return schema

    def _add_constraints(self, field: Schema, hint: Any, identity: tuple[type, str]) -> None:
        """Add the constraints in `hint` to `field`, unless `identity` is an enclosing field."""
        if identity in self._enclosing_fields:
            return
        self._enclosing_fields += (identity,)
        try:
            create_type: Any = TypedDict  # Only a TypedDict accepts a hint such as `NotRequired`.
            adapter = TypeAdapter(create_type("Field", {"value": convert_meta(hint)}))
            holder = self.resolve_ref_schema(self.generate_inner(adapter.core_schema))
            field |= {**next(iter(holder["properties"].values())), _META_MARKER: True}
        finally:
            self._enclosing_fields = self._enclosing_fields[:-1]


def _collect_patterns(fields: list[Schema]) -> set[str]:
    patterns = set()

    def record_pattern(node: Schema) -> Schema:
        patterns.add(node.get("pattern", ""))
        return node

    map_schemas(fields, record_pattern)
    return patterns


def _remove_pattern(kept_patterns: set[str], node: Schema) -> Schema:
    """Remove the pattern from `node`, unless it is in `kept_patterns`.

    pydantic checks the others, in a dialect unlike JSON Schema's.
    """
    if node.get("pattern") not in kept_patterns:
        node.pop("pattern", None)
    return node


def _format_detail(detail: Any) -> str:
    if detail["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
        return "no such field"
    actual = "" if detail["type"].startswith("missing") else f" (got {detail['input']!r:.80})"
    return f"{detail['msg']}{actual}"
