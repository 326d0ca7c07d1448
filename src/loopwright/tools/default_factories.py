"""The values that default factories add to a call. An approval or a rerun must keep them."""

import copy
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import reduce
from operator import getitem
from typing import Any

from pydantic.fields import FieldInfo

from loopwright.tools.signature import Signature, format_default

type _Path = tuple[str | int, ...]


def validate_with_defaults(
    signature: Signature, arguments: dict[str, Any], recorded_defaults: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return `arguments` validated by `signature`, and the generated ones as JSON by dotted path.

    A factory such as `uuid4` returns another value each time. Its value in `recorded_defaults` is
    then validated in its place.
    """
    values = signature.validate(arguments)
    changed_paths = [
        path
        for path, value in _find_generated_values(signature, arguments, values).items()
        if recorded_defaults.get(_join_path(path), value) != value
    ]
    if changed_paths:
        completed_arguments: Any = copy.deepcopy(arguments)
        for path in changed_paths:
            parent = reduce(getitem, path[:-1], completed_arguments)
            parent[path[-1]] = recorded_defaults[_join_path(path)]
        with suppress(Exception):  # The new values are then returned, and need a new approval.
            values = signature.validate(completed_arguments)
    generated_values = _find_generated_values(signature, arguments, values)
    return values, {_join_path(path): value for path, value in generated_values.items()}


def _join_path(path: _Path) -> str:
    return ".".join(map(str, path))


def _find_generated_values(
    signature: Signature, arguments: dict[str, Any], values: dict[str, Any]
) -> dict[_Path, Any]:
    aliases = {name: alias for alias, name in signature.parameter_names.items()}
    aliased_values = {aliases.get(name, name): value for name, value in values.items()}
    return {
        path: format_default(str(path[-1]), value)
        for path, value in _iter_generated_fields(arguments, aliased_values, ())
        if len(path) > 1 or path[0] not in signature.displayed_defaults
    }


def _iter_generated_fields(data: Any, value: Any, path: _Path) -> Iterator[tuple[_Path, Any]]:
    """Yield each generated field of `value`, which was validated from the JSON `data` at `path`."""
    if type(data) is list and isinstance(value, Sequence):
        for index, (item, item_value) in enumerate(zip(data, value, strict=False)):
            if isinstance(item, dict | list):
                yield from _iter_generated_fields(item, item_value, (*path, index))
    elif type(data) is dict:
        for keys, field_value, has_factory in _list_fields(value, len(data)):
            if input_keys := [key for key in keys if key in data]:
                yield from _iter_generated_fields(
                    data[input_keys[0]], field_value, (*path, input_keys[0])
                )
            elif has_factory:
                yield (*path, keys[0]), field_value


def _list_fields(value: Any, input_item_count: int) -> list[tuple[list[str], Any, bool]]:
    """Return (JSON keys, value, may be generated) for each field of `value`.

    A mapping may have generated items if it has more than `input_item_count`.
    """
    if isinstance(value, Mapping):
        return [([str(key)], item, len(value) > input_item_count) for key, item in value.items()]
    fields: dict[str, Any] = getattr(type(value), "__pydantic_fields__", {})
    if not fields and dataclasses.is_dataclass(value):
        fields = {
            field.name: field.default if isinstance(field.default, FieldInfo) else field
            for field in dataclasses.fields(value)
        }
    return [
        ([*_list_aliases(field), name], getattr(value, name, None), callable(field.default_factory))
        for name, field in fields.items()
    ]


def _list_aliases(field: object) -> list[str]:
    alias = getattr(field, "validation_alias", None)
    return [choice for choice in getattr(alias, "choices", [alias]) if isinstance(choice, str)]
