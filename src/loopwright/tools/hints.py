"""Resolution of type hints, and the descriptions that `Annotated` holds."""

import sys
from annotationlib import Format, call_evaluate_function
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Annotated, Any, TypeAliasType, Union, get_args, get_origin, get_type_hints

from msgspec import Meta


def resolve_hint(annotation: Any, namespace: dict[str, Any]) -> Any:
    """Resolve one `annotation` in `namespace`, so that others may name `TYPE_CHECKING` imports."""
    if type(annotation) is type:  # A plain class has nothing to resolve.
        return annotation
    owner = SimpleNamespace(__annotations__={"hint": annotation})
    return get_type_hints(owner, namespace, include_extras=True)["hint"]


def is_field_info(value: Any) -> bool:
    """Return whether `value` is a `pydantic.Field(...)`, without importing pydantic."""
    return isinstance(value, getattr(sys.modules.get("pydantic.fields"), "FieldInfo", ()))


def iter_union_members(hint: Any, visited: tuple[Any, ...] = ()) -> Iterator[Any]:
    """Yield the bare member types of `hint`, expanding each alias that is not in `visited`."""
    origin = get_origin(hint) or hint
    if isinstance(origin, TypeAliasType):
        if origin not in visited:
            yield from iter_union_members(_get_alias_value(origin), (*visited, origin))
    elif origin is Annotated or origin is Union:
        for member in get_args(hint)[: 1 if origin is Annotated else None]:
            yield from iter_union_members(member, visited)
    else:
        yield origin


def iter_descriptions(hint: Any) -> Iterator[str]:
    """Yield the text of each string, `Doc` and `msgspec.Meta` in the metadata of `hint`."""
    texts = (
        item.description if isinstance(item, Meta) else getattr(item, "documentation", item)
        for item in iter_metadata(hint)
    )
    return (text for text in texts if isinstance(text, str))


def iter_metadata(hint: Any, visited: tuple[Any, ...] = ()) -> Iterator[Any]:
    """Yield the `Annotated` metadata of `hint` and its type arguments, except `visited` aliases."""
    origin, arguments = get_origin(hint) or hint, get_args(hint)
    if origin is Annotated:
        yield from arguments[1:]
        arguments = arguments[:1]
    elif isinstance(origin, TypeAliasType) and origin not in visited:
        arguments, visited = (_get_alias_value(origin), *arguments), (*visited, origin)
    for argument in arguments:
        yield from iter_metadata(argument, visited)


def _get_alias_value(alias: TypeAliasType) -> Any:
    return call_evaluate_function(alias.evaluate_value, Format.FORWARDREF, owner=alias)
