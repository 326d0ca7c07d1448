"""Derivation of a tool's `Signature` from its function's parameters, type hints and docstring."""

import inspect
import math
import re
import sys
from annotationlib import Format
from collections.abc import Callable
from enum import Enum
from functools import partial
from inspect import Parameter
from typing import (
    Any,
)

from loopwright.errors import ConfigError
from loopwright.tools.docstrings import parse_docstring
from loopwright.tools.hints import (
    is_field_info,
    iter_descriptions,
    iter_union_members,
    resolve_hint,
)
from loopwright.tools.json_schema import Schema, Validator
from loopwright.tools.signature import (
    SCALAR_HINTS,
    Signature,
    add_descriptions,
    compile_scalar_hints,
    reject_names,
)

_VARIADIC_KINDS = {Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD}


def build_signature(
    function: Callable[..., Any],
    name: str,
    description: str,
    compiled_schema: tuple[Schema, Validator] | None,
    context_type: type,
) -> Signature:
    """Return the signature of the tool `name`. A `context_type` parameter receives the context.

    `description` and `compiled_schema` override those of `function`.
    """
    try:
        signature, bound_names = _read_signature(function)
    except (TypeError, ValueError) as error:
        raise ConfigError(
            f"{name} has no readable signature ({type(error).__name__}). Check the arguments of "
            "any partial, or wrap it in a function."
        ) from None
    parameters = [item for item in signature.parameters.values() if item.name not in bound_names]
    if parameters and parameters[0].name == "self":
        raise ConfigError(f"{name} is an unbound method. Pass a bound method.")
    namespace = _get_namespace(function)
    context_names = (item.name for item in parameters if _is_context(item, namespace, context_type))
    context_name = next(context_names, None)
    positional_names = tuple(item.name for item in parameters if item.kind is item.POSITIONAL_ONLY)
    hidden_names = bound_names | ({context_name} if context_name else set())
    parameters = [item for item in parameters if item.name != context_name]
    defaults = {
        item.name: item.default
        for item in parameters
        if item.default is not item.empty and not is_field_info(item.default)
    }
    docstring = _get_docstring(function)
    if compiled_schema:
        schema, validate = compiled_schema
        summary = parse_docstring(docstring, hidden_names)[0]
        names = {key: key for key in schema.get("properties", ())}
    else:
        hints, schema, validate, names = _compile_parameters(name, parameters, namespace)
        known_names = {*signature.parameters, *hidden_names, *hints}
        untyped_names = [item.name for item in parameters if item.annotation is item.empty]
        summary, descriptions = parse_docstring(docstring, known_names, untyped_names)
        for key, field in getattr(function, "__pydantic_fields__", {}).items():  # A model class.
            descriptions.setdefault(field.alias or key, field.description)
        _describe_properties(schema, names, hints, descriptions, defaults)
    # The model must not set a bound or hidden parameter, or bypass the validation of an alias.
    reserved_names = {*hidden_names, *names.values()} - schema.get("properties", {}).keys()
    is_closed = schema.get("additionalProperties") is False
    if reserved_names & names.keys() or (reserved_names and not is_closed):
        validate = reject_names(validate, reserved_names)
    expects_aliases = hasattr(function, "raw_function")  # `pydantic.validate_call` sets it.
    return Signature(
        description or summary,
        schema,
        validate,
        defaults,
        names,
        context_name,
        positional_names,
        {name: alias for alias, name in names.items()} if expects_aliases else {},
    )


def _compile_parameters(
    tool_name: str, parameters: list[Parameter], namespace: dict[str, Any]
) -> tuple[dict[str, Any], Schema, Validator, dict[str, str]]:
    """Return the hints, schema, validator and names by property of `tool_name`'s `parameters`.

    String annotations are resolved in `namespace`.
    """
    if (hints := collect_scalar_hints(parameters, namespace)) is not None:
        return hints, *compile_scalar_hints(hints, parameters), {name: name for name in hints}
    from loopwright.tools.parameter_types import collect_hints, compile_hints  # Imports pydantic.

    hints = collect_hints(tool_name, parameters, namespace)
    return hints, *compile_hints(tool_name, hints)


def collect_scalar_hints(
    parameters: list[Parameter], namespace: dict[str, Any]
) -> dict[str, Any] | None:
    """Resolve `parameters` in `namespace`. Return None unless each is a scalar or optional one."""
    hints = {}
    for parameter in parameters:
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        try:
            hint = resolve_hint(parameter.annotation, namespace)
        except NameError, AttributeError, SyntaxError, TypeError:
            return None
        if is_variadic or is_field_info(parameter.default) or hint not in SCALAR_HINTS:
            return None
        hints[parameter.name] = hint
    return hints


def _describe_properties(
    schema: Schema,
    names: dict[str, str],
    hints: dict[str, Any],
    descriptions: dict[str, str],
    defaults: dict[str, Any],
) -> None:
    """Add `descriptions` and scalar `defaults` of `hints` to `schema`. `names` resolves aliases."""
    fields = {names[alias]: field for alias, field in schema["properties"].items()}
    if schema["additionalProperties"] is True:
        schema["additionalProperties"] = {}
    for key, hint in hints.items():
        field = schema["additionalProperties"] if key.startswith("**") else fields.get(key, {})
        add_descriptions(field, [*iter_descriptions(hint), descriptions.get(key.lstrip("*"))])
        value = defaults.get(key)
        if type(value) in (str, int, bool) or (type(value) is float and math.isfinite(value)):
            field.setdefault("default", value)


def _read_signature(function: Any) -> tuple[inspect.Signature, set[str]]:
    """Return the signature with which `function` is called, and the names the model cannot set.

    `inspect.signature` follows `__wrapped__` even past a partial or a wrapper's own parameters.
    """
    if inspect.ismethod(function):
        function = partial(function.__func__, function.__self__)
    if isinstance(function, partial):
        inner_signature, bound_names = _read_signature(function.func)

        def stub() -> None: ...

        vars(stub)["__signature__"] = inner_signature
        signature = inspect.signature(partial(stub, *function.args, **function.keywords))
        removed_names = inner_signature.parameters.keys() - signature.parameters.keys()
        return signature, {*bound_names, *removed_names, *function.keywords}
    read_signature = partial(inspect.signature, function, annotation_format=Format.FORWARDREF)
    is_wrapper = hasattr(function, "__wrapped__")
    if not is_wrapper or inspect.isclass(function) or hasattr(function, "__signature__"):
        return read_signature(), set()
    signature, bound_names = _read_signature(function.__wrapped__)
    if not inspect.isfunction(function) and hasattr(function, "register"):  # singledispatchmethod.
        parameters = [*signature.parameters.values()]
        first, *other_parameters = parameters[parameters[0].name in ("self", "cls") :]
        parameters = [first.replace(kind=first.POSITIONAL_ONLY), *other_parameters]
        return signature.replace(parameters=parameters), bound_names
    if not inspect.isfunction(function):  # Such as the object that `functools.cache` returns.
        return signature, bound_names
    own_signature = read_signature(follow_wrapped=False)
    kinds = {item.kind for item in own_signature.parameters.values()}
    if not kinds & _VARIADIC_KINDS:
        removed_names = signature.parameters.keys() - own_signature.parameters.keys()
        return own_signature, removed_names
    # `functools.singledispatch` selects an implementation by the first positional argument.
    if kinds == {Parameter.VAR_POSITIONAL} or hasattr(function, "dispatch"):
        parameters = [
            item.replace(kind=item.POSITIONAL_ONLY)
            if item.kind is item.POSITIONAL_OR_KEYWORD
            else item
            for item in signature.parameters.values()
        ]
        signature = signature.replace(parameters=parameters)
    wrapper_parameters = {
        name: item
        for name, item in own_signature.parameters.items()
        if item.kind in (item.POSITIONAL_OR_KEYWORD, item.KEYWORD_ONLY)
    }
    # Otherwise an extra argument for the function's `**kwargs` could set an option of the wrapper.
    option_names = wrapper_parameters.keys() - signature.parameters.keys()
    return _override_defaults(signature, wrapper_parameters), bound_names | option_names


def _override_defaults(
    signature: inspect.Signature, wrapper_parameters: dict[str, Parameter]
) -> inspect.Signature:
    """Return `signature` with the defaults of `wrapper_parameters`, which a call receives.

    A default of None, or any other object, is usually a sentinel that the wrapper does not pass on.
    """
    parameters = dict(signature.parameters)
    for name in parameters.keys() & wrapper_parameters.keys():
        item, default = parameters[name], wrapper_parameters[name].default
        has_default = item.default is not item.empty and not is_field_info(item.default)
        if has_default and isinstance(default, str | int | float | Enum):
            parameters[name] = item.replace(default=default)
    return signature.replace(parameters=[*parameters.values()])


def _is_context(parameter: Parameter, namespace: dict[str, Any], context_type: type) -> bool:
    if parameter.annotation is parameter.empty:
        return parameter.name == "ctx"
    try:
        hint = resolve_hint(parameter.annotation, namespace)
    except NameError, AttributeError, SyntaxError, TypeError:
        hint = parameter.annotation
    for member in iter_union_members(hint):
        source = getattr(member, "__forward_arg__", member)
        if isinstance(source, str) and re.match(r"(Optional\[)?(\w+\.)*Context\b", source):
            return True
        if isinstance(member, type) and issubclass(member, context_type):
            return True
    return False


def _unwrap_function(function: Any) -> Any:
    function = inspect.unwrap(function)
    return _unwrap_function(function.func) if isinstance(function, partial) else function


def _get_namespace(function: Callable[..., Any]) -> dict[str, Any]:
    function = _unwrap_function(function)
    if not inspect.isroutine(function):  # The method may be inherited from another module.
        method = function.__init__ if inspect.isclass(function) else type(function).__call__
        function = inspect.unwrap(method) if inspect.isfunction(method) else function
    module = sys.modules.get(getattr(function, "__module__", None) or "")
    namespace = getattr(function, "__globals__", None) or getattr(module, "__dict__", {})
    scopes = [namespace.get(getattr(function, "__qualname__", "").partition(".")[0]), function]
    type_parameters = {
        item.__name__: item for scope in scopes for item in getattr(scope, "__type_params__", ())
    }
    return namespace | type_parameters if type_parameters else namespace


def _get_docstring(function: Any) -> str:
    while function.__doc__ == partial.__doc__:  # A partial, or a wrapper that copied its docstring.
        function = function.func if isinstance(function, partial) else function.__wrapped__
    if isinstance(function, partial) or inspect.isroutine(function):
        return inspect.getdoc(function) or ""
    if inspect.isclass(function):
        constructor = vars(function).get("__init__")
        texts = [function.__doc__, constructor.__doc__ if inspect.isfunction(constructor) else ""]
        return "\n\n".join(map(inspect.cleandoc, filter(None, texts)))
    call_method = type(function).__call__
    call_docstring = inspect.isfunction(call_method) and call_method.__doc__
    is_wrapper = hasattr(function, "__wrapped__")
    return inspect.cleandoc((not is_wrapper and call_docstring) or function.__doc__ or "")
