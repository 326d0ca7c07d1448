"""Definitions that run before a program, so that its asynchronous calls behave as in CPython."""

import ast
from collections.abc import Collection, Iterator

TOOL_SUFFIX = "__tool"
"""Ends the name under which a deferred function calls its tool."""

FILE_NAME = "<python-input-0>"
"""The file name of the prelude's frames in a traceback."""

GATHER_WRAPPER = "wrap_gather__"
UNAWAITED_NAMES = "[name__ for name__, count__ in unawaited_counts__.items() if count__]"
"""An expression for the functions that were called and never awaited."""

_HELPERS = f"""
unawaited_counts__ = {{}}

async def catch_error__(awaitable):
    try:
        return await awaitable
    except Exception as error:
        return error

def {GATHER_WRAPPER}(gather):
    def gather_all(*awaitables, return_exceptions=False):
        if return_exceptions:
            return gather(*[catch_error__(item) for item in awaitables])
        return gather(*awaitables)
    return gather_all
"""
_DEFERRED_FUNCTION = """
unawaited_counts__["{name}"] = 0

def {name}(*args__, **kwargs__):
    async def call_tool__():
        unawaited_counts__["{name}"] -= 1
        return await {name}{suffix}(*args__, **kwargs__)
    unawaited_counts__["{name}"] += 1
    return call_tool__()
"""


def build_prelude(source: str, function_names: Collection[str]) -> str:
    """Return the code to run before the rewritten `source`, or "" if it needs none.

    The interpreter requests a tool call when it is made, even if it is never awaited. So unless
    `source` awaits each use of `function_names` at once, they are wrapped in coroutines.
    """
    nodes = list(ast.walk(ast.parse(source)))
    uses = {node for node in nodes if isinstance(node, ast.Name) and node.id in function_names}
    awaits = (node.value for node in nodes if isinstance(node, ast.Await))
    if uses <= {function for value in awaits for function in _iter_awaited_functions(value)}:
        return _HELPERS if GATHER_WRAPPER in source else ""
    names = sorted({node.id for node in uses})
    return _HELPERS + "".join(
        _DEFERRED_FUNCTION.format(name=name, suffix=TOOL_SUFFIX) for name in names
    )


def _iter_awaited_functions(awaitable: ast.expr) -> Iterator[ast.expr]:
    """Yield the function of each call that is certain to be awaited with `awaitable`."""
    match awaitable:
        case ast.Call(ast.Attribute(ast.Name("asyncio"), "gather"), arguments):
            for argument in arguments:
                yield from _iter_awaited_functions(argument)
        case ast.Starred(ast.ListComp(element) | ast.GeneratorExp(element)):
            yield from _iter_awaited_functions(element)
        case ast.Call(function):
            yield function
