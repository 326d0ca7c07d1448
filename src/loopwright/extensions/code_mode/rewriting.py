"""Rewrites common idioms that the interpreter gets wrong or rejects. No line changes its number."""

import ast
import builtins
import re
from collections.abc import Iterator
from itertools import accumulate

from loopwright.extensions.code_mode.prelude import GATHER_WRAPPER

type _Insertion = tuple[int, int, str]
"""A line number, an offset in bytes, and the text to insert there."""

type _Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp

_BUILTIN_TYPES = ("str", "dict", "list", "set")


def rewrite_source(source: str) -> str:
    """Return `source`, which must be valid Python, with the same meaning in CPython."""
    insertions = sorted(set(_iter_insertions(ast.parse(source))))
    data = source.encode()
    line_offsets = [0, 0, *accumulate(map(len, re.findall(rb".*?(?:\r\n|\r|\n)", data)))]
    parts, start = [], 0
    for line_number, column, text in insertions:
        offset = line_offsets[line_number] + column
        parts += [data[start:offset], text.encode()]
        start = offset
    return b"".join([*parts, data[start:]]).decode()


def _iter_insertions(module: ast.Module) -> Iterator[_Insertion]:
    for node in ast.walk(module):
        if isinstance(node, ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp):
            yield from _rename_shadowed_builtins(node)
        if not isinstance(node, ast.Call):
            continue
        functions = [item.value for item in node.keywords if item.arg == "key"]
        match node:
            case ast.Call(ast.Name("next"), [ast.GeneratorExp() | ast.Call() as iterator, *_]):
                yield from _wrap_node(iterator, "(iter(", "))")  # It may be evaluated as a list.
            case ast.Call(
                ast.Attribute(attr="gather") | ast.Name("gather"),
                keywords=[ast.keyword("return_exceptions")],
            ):
                yield from _wrap_node(node.func, f"{GATHER_WRAPPER}(", ")")
            case ast.Call(ast.Name("map" | "filter"), [function, *_]):
                functions = [function]
            case ast.Call(
                ast.Name("max" | "min" | "sorted") | ast.Attribute(attr="sort" | "groupby")
            ):
                pass
            case _:
                continue
        for function in functions:  # A built-in method cannot be passed as a value.
            match function:
                case ast.Attribute(ast.Name(name), method) if name in _BUILTIN_TYPES:
                    prefix = f"(lambda self__, *rest__: self__.{method}(*rest__) if 1 else "
                    yield from _wrap_node(function, prefix, ")")
                case ast.Attribute():
                    yield from _wrap_node(function, "(lambda *rest__: ", "(*rest__))")


def _rename_shadowed_builtins(comprehension: _Comprehension) -> Iterator[_Insertion]:
    """Add a suffix to each variable of `comprehension` that would be read as a built-in name."""
    generators = comprehension.generators
    targets = (node for item in generators for node in ast.walk(item.target))
    names = {node.id for node in targets if isinstance(node, ast.Name)} & vars(builtins).keys()
    outer_nodes = set(ast.walk(generators[0].iter)) if names else set()
    for node in ast.walk(comprehension) if names else ():
        match node:
            case ast.Name(id=name) | ast.arg(arg=name) if name in names and node not in outer_nodes:
                yield node.lineno, node.col_offset + len(name), "__"


def _wrap_node(node: ast.expr, prefix: str, suffix: str) -> Iterator[_Insertion]:
    yield node.lineno, node.col_offset, prefix
    yield node.end_lineno or 0, node.end_col_offset or 0, suffix
