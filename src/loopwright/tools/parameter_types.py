"""Compilation of a function's parameters to a schema and a validator, with pydantic."""

from collections.abc import Collection, Iterable, Iterator
from inspect import Parameter
from typing import (
    Annotated,
    Any,
    NotRequired,
    Required,
    Unpack,
    get_args,
    get_origin,
    get_type_hints,
)

from pydantic import AfterValidator, AliasPath, with_config
from pydantic.fields import FieldInfo
from typing_extensions import TypedDict

from loopwright.errors import ConfigError
from loopwright.tools.hints import iter_metadata, iter_union_members, resolve_hint
from loopwright.tools.json_schema import Schema, Validator
from loopwright.tools.msgspec_meta import convert_meta
from loopwright.tools.schema import compile_type


def collect_hints(
    tool_name: str, parameters: Collection[Parameter], namespace: dict[str, Any]
) -> dict[str, Any]:
    """Resolve `parameters` of `tool_name` in `namespace` to TypedDict items, or `**name` keys."""
    hints: dict[str, Any] = {}
    for parameter in parameters:
        name = parameter.name
        if parameter.kind is parameter.VAR_POSITIONAL:
            raise ConfigError(
                f"Parameter '*{name}' of {tool_name} cannot be passed by name. Make it a list, "
                "or apply functools.wraps if the function is a decorator's wrapper."
            )
        try:
            items = _build_items(parameter, namespace)
        except (NameError, AttributeError, SyntaxError, TypeError) as error:
            raise ConfigError(
                f"The type of {name!r} in {tool_name} cannot be resolved: {error}. "
                "Use a type that is defined or imported at the top level of the module."
            ) from None
        try:
            hints |= {key: convert_meta(hint) for key, hint in items.items()}
        except (NameError, TypeError) as error:
            raise ConfigError(f"Parameter {name!r} of {tool_name} is invalid: {error}") from None
    for name, hint in hints.items():
        if any(
            isinstance(getattr(item, "validation_alias", None), AliasPath)
            for item in iter_metadata(hint)
        ):
            raise ConfigError(
                f"Parameter {name!r} of {tool_name} has an AliasPath, which a JSON Schema cannot "
                "describe. Use a string as its alias."
            )
    return hints


def _build_items(parameter: Parameter, namespace: dict[str, Any]) -> dict[str, Any]:
    is_annotated = parameter.annotation is not parameter.empty
    hint = resolve_hint(parameter.annotation, namespace) if is_annotated else Any
    if get_origin(hint) is Unpack:
        return _collect_items(get_args(hint)[0])
    if Iterable in iter_union_members(hint):
        hint = Annotated[hint, AfterValidator(_convert_iterator)]
    if parameter.kind is parameter.VAR_KEYWORD:
        return {f"**{parameter.name}": hint}
    if isinstance(parameter.default, FieldInfo):
        return {parameter.name: Annotated[hint, parameter.default]}
    return {parameter.name: hint if parameter.default is parameter.empty else NotRequired[hint]}


def _convert_iterator(value: Any) -> Any:
    """Materialize an iterator `value`, which would be validated lazily and be empty in a retry."""
    return list(value) if isinstance(value, Iterator) else value


def _collect_items(typed_dict: Any) -> dict[str, Any]:
    return {
        key: hint
        if get_origin(hint) in (Required, NotRequired) or key in typed_dict.__required_keys__
        else NotRequired[hint]
        for key, hint in get_type_hints(typed_dict, include_extras=True).items()
    }


def compile_hints(
    tool_name: str, hints: dict[str, Any]
) -> tuple[Schema, Validator, dict[str, str]]:
    """Return the schema, validator and parameter names by property for `hints` of `tool_name`."""
    try:
        schema, validate = _compile_arguments(hints, f"The parameters of {tool_name}")
    except ConfigError:
        for key, hint in hints.items():
            _compile_arguments({key: hint}, f"Parameter {key!r} of {tool_name}")
        raise
    keys = [key for key in hints if not key.startswith("**")]
    if len(schema["properties"]) == len(keys):  # pydantic keeps the order of the fields.
        return schema, validate, dict(zip(schema["properties"], keys, strict=True))
    names: dict[str, str] = {}
    for key in keys:  # `SkipJsonSchema` omits a field, or two fields have the same alias.
        properties = _compile_arguments({key: hints[key]}, tool_name)[0]["properties"]
        if names.setdefault(alias := next(iter(properties), key), key) != key:
            raise ConfigError(
                f"Parameters {names[alias]!r} and {key!r} of {tool_name} are both named {alias!r}."
            )
    return schema, validate, names


def _compile_arguments(hints: dict[str, Any], subject: str) -> tuple[Schema, Validator]:
    items = {key: hint for key, hint in hints.items() if not key.startswith("**")}
    extra_hints = [hint for key, hint in hints.items() if key not in items]
    options = {"extra_items": extra_hints[0]} if extra_hints else {}
    create_type: Any = TypedDict
    config_decorator = with_config(extra="allow" if options else "forbid")
    return compile_type(config_decorator(create_type("Arguments", items, **options)), subject)
