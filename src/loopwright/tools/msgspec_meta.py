"""Conversion of `msgspec.Meta` in type hints, which pydantic ignores, to pydantic's metadata."""

import re
from datetime import datetime, time
from functools import partial
from itertools import chain
from typing import Annotated, Any, TypeAliasType, Union, get_args, get_origin

from msgspec import Meta
from pydantic import AfterValidator, Field

from loopwright.tools.hints import iter_metadata

_FIELD_OPTIONS = ("gt", "ge", "lt", "le", "multiple_of", "min_length", "max_length", "examples")
# By `Meta.tz`: the pattern of an ISO 8601 time with or without a UTC offset.
_TIMEZONE_PATTERNS = {True: r"([Zz]|:[0-9.]+[+-][0-9:]+)$", False: r"^([0-9-]{10}[Tt ])?[0-9:.]+$"}


def has_meta(hint: Any) -> bool:
    """Return whether `hint` or one of its type arguments has a `Meta`."""
    return any(isinstance(item, Meta) for item in iter_metadata(hint))


def convert_meta(hint: Any, visited: tuple[Any, ...] = ()) -> Any:
    """Return `hint` with each `Meta` converted. `visited` holds the enclosing aliases."""
    if not has_meta(hint):
        return hint
    origin: Any = get_origin(hint) or hint
    arguments = tuple(convert_meta(argument, visited) for argument in get_args(hint))
    if origin is Annotated:
        groups = [_build_metadata(item) if isinstance(item, Meta) else [item] for item in arguments]
        return Annotated[*chain.from_iterable(groups)]
    if isinstance(origin, TypeAliasType) and has_meta(origin):
        if origin in visited:
            raise TypeError(f"the recursive alias {origin} has a msgspec.Meta. Use pydantic.Field.")
        value = convert_meta(origin.__value__, (*visited, origin))
        create_alias: Any = TypeAliasType
        origin = create_alias(origin.__name__, value, type_params=origin.__type_params__)
    if not arguments:
        return origin
    return origin[arguments if len(arguments) > 1 or origin is Union else arguments[0]]


def _build_metadata(meta: Meta) -> list[Any]:
    options = {name: value for name in _FIELD_OPTIONS if (value := getattr(meta, name)) is not None}
    if meta.pattern is not None:  # pydantic applies a compiled pattern with `re`, as msgspec does.
        options["pattern"] = re.compile(meta.pattern)
    keywords = {} if meta.tz is None else {"pattern": _TIMEZONE_PATTERNS[meta.tz]}
    if keywords := keywords | (meta.extra_json_schema or {}):
        options["json_schema_extra"] = keywords
    validators = [] if meta.tz is None else [AfterValidator(partial(_check_timezone, meta.tz))]
    return [Field(**options), *validators, *filter(None, [meta.description])]


def _check_timezone(is_required: bool, value: Any) -> Any:
    if isinstance(value, datetime | time) and (value.tzinfo is not None) != is_required:
        raise ValueError(f"it must {'have a' if is_required else 'have no'} UTC offset")
    return value
