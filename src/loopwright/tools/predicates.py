"""Evaluation of the tool options that are functions, such as `needs_approval` and `lock`."""

import copy
import dataclasses
from functools import partial
from typing import Any

from msgspec import Struct

from loopwright import threads
from loopwright.context import Context
from loopwright.errors import ConfigError
from loopwright.messages import Call
from loopwright.tools.definition import Tool


class BoundCall(Struct, frozen=True):
    """A `call` of `tool` in the run `ctx`, whose validated arguments are `values`.

    `generated_defaults` has those of `values` that default factories supplied, as JSON by path.
    """

    tool: Tool
    ctx: Context[Any]
    call: Call
    values: dict[str, Any]
    generated_defaults: dict[str, Any]


def check_predicates(tool: Tool) -> None:
    """Raise `ConfigError` if a predicate of `tool` requires a parameter that has no value."""
    for option, parameters in tool.predicate_parameters.items():
        names = tool.signature.parameter_names
        valid_names = [*names.values(), *names, *tool.signature.defaults, "ctx", "call"]
        for parameter in parameters:
            is_required = parameter.default is parameter.empty
            is_named = parameter.kind is not parameter.VAR_KEYWORD
            if is_required and is_named and parameter.name not in valid_names:
                raise ConfigError(
                    f"Tool {tool.name!r}: the {option} function takes {parameter.name!r}, which is "
                    f"not one of {', '.join(dict.fromkeys(valid_names))}. Rename the parameter."
                )


async def evaluate_predicate(bound_call: BoundCall, option: str) -> Any:
    """Call the predicate in `option` with the arguments of `bound_call`, and their defaults."""
    tool, signature = bound_call.tool, bound_call.tool.signature
    arguments = signature.defaults | bound_call.values
    if tool.parameters is not None:  # Validation fills in no default of a raw schema.
        arguments = signature.schema_defaults | arguments
    names = signature.parameter_names.items()
    aliased_arguments = {alias: arguments[name] for alias, name in names if name in arguments}
    available_arguments = aliased_arguments | arguments
    declared_names = {*signature.parameter_names, *signature.parameter_names.values()}
    for name, runtime_value in (("ctx", bound_call.ctx), ("call", bound_call.call)):
        # An extra argument that the model names `ctx` or `call` must not replace the real one.
        if name not in declared_names or name not in available_arguments:
            available_arguments[name] = runtime_value
    keywords: dict[str, Any] = {}
    for parameter in tool.predicate_parameters[option]:
        if parameter.kind is parameter.VAR_KEYWORD:
            keywords |= aliased_arguments | arguments
        elif parameter.name in available_arguments or parameter.default is parameter.empty:
            keywords[parameter.name] = available_arguments.get(parameter.name)
    # A predicate that mutates an argument must not change the call that was approved.
    predicate = partial(getattr(tool, option), **copy_containers(keywords))
    return await threads.call(predicate)


def copy_containers(value: Any) -> Any:
    """Copy the containers and records in `value`. Other objects, as a lock key, are shared."""
    value_type: Any = type(value)
    if value_type is dict:
        return {key: copy_containers(item) for key, item in value.items()}
    if value_type is list or value_type is tuple:
        return value_type(map(copy_containers, value))
    is_record = hasattr(value_type, "__pydantic_fields__") or dataclasses.is_dataclass(value_type)
    if not is_record or value_type.__eq__ is object.__eq__:
        return set(value) if value_type is set else value
    record = copy.copy(value)
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    for name in getattr(value, "__dict__", None) or [field.name for field in fields]:
        if hasattr(value, name):  # A field with `init=False` may be unset.
            object.__setattr__(record, name, copy_containers(getattr(value, name)))
    if extra_fields := getattr(value, "__pydantic_extra__", None):
        object.__setattr__(record, "__pydantic_extra__", copy_containers(extra_fields))
    return record
