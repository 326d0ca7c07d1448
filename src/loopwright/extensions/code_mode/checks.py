"""The errors that are reported to the model before any call of a program runs."""

import ast
import json
import re
from collections.abc import Container, Iterator

from loopwright.errors import ToolError
from loopwright.extensions.code_mode.prelude import GATHER_WRAPPER

MAX_SOURCE_CHARS = 200_000
MODULES = (
    "asyncio, base64, collections, copy, csv, dataclasses, datetime, decimal, functools, "
    "hashlib, itertools, json, math, random, re, statistics, time and typing"
)
"""The most useful of the modules that a program can import."""

_MAX_ERRORS = 10
# The type checker accepts further modules, which the interpreter lacks.
_IMPORTABLE_MODULES = frozenset(
    {*re.split(", | and ", MODULES), "__future__", "annotationlib", "binascii", "bisect"}
    | {"colorsys", "fnmatch", "keyword", "os", "os.path", "pathlib", "posixpath", "stat", "sys"}
    | {"tomllib", "unicodedata"}
)
_IGNORED_METHODS = re.compile("__(bool|len|lt|le|gt|ge|ne|format|getattr|setattr)__")
"""The special methods that the interpreter never calls."""
# These need a narrowing or an annotation to pass, so they mostly reject correct programs.
_UNCERTAIN_RULES = re.compile("no-matching-overload|possibly-.*|invalid-(assignment|return-type)")
_UNCERTAIN_MESSAGES = re.compile(
    r"in union|found `[^`]*( \| |dict\[)|of type `([^`]* \| |None`)|`object`"
    # These arguments are converted to JSON.
    r"|Expected `list\[.*found `(tuple|set)\[|Expected `str`, found `(date|datetime|Decimal)`"
    # The type checker lacks these names, which the interpreter has.
    r"|Name `(map|filter|format|[gs]etattr|hasattr|issubclass|(Import|Unicode\w+)Error)` used"
    rf"|Name `{GATHER_WRAPPER}` used|__future__"
)
_HINTS = {
    "import-not-found": f"Use only {MODULES}.",
    "unresolved-import": f"Use only {MODULES}.",
    "unused-awaitable": "Put `await` before the call.",
    "too-many-positional-arguments": "Pass keyword arguments.",
}


def find_unsupported_code(source: str, function_names: Container[str]) -> list[str]:
    """Return a line for each error in `source`, which may call `function_names`."""
    if len(source) > MAX_SOURCE_CHARS:
        return [f"The code has {len(source):,} characters. The limit is {MAX_SOURCE_CHARS:,}."]
    try:
        module = ast.parse(source)
    except SyntaxError as error:
        return [format_error(source, error.lineno or 1, f"SyntaxError: {error.msg}.")]
    except RecursionError, MemoryError:
        return ["The code is nested too deeply. Use intermediate variables."]
    redefinitions = [  # A model that copies a signature would give it invented data.
        (node.lineno, f"`{node.name}` is already provided. Call it, and remove this definition.")
        for node in module.body
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name in function_names
    ]
    errors = sorted([*_iter_unsupported_nodes(module), *redefinitions])
    return [format_error(source, *error) for error in errors[:_MAX_ERRORS]]


def _iter_unsupported_nodes(module: ast.Module) -> Iterator[tuple[int, str]]:
    class_names = {node.name for node in ast.walk(module) if isinstance(node, ast.ClassDef)}
    function_names = {node.name for node in ast.walk(module) if isinstance(node, ast.FunctionDef)}
    for node in ast.walk(module):
        match node:
            case ast.Import(aliases):
                yield from _check_modules(node, [alias.name for alias in aliases])
            case ast.ImportFrom(str(name)):
                yield from _check_modules(node, [name])
            case ast.FunctionDef(name) if _IGNORED_METHODS.fullmatch(name):
                hint = "Use an ordinary method, or a `key` function to sort."
                yield node.lineno, f"`{name}` is not supported. {hint}"
            case ast.Yield() | ast.YieldFrom():
                yield node.lineno, "`yield` is not supported. Build a list and return it."
            case ast.Delete():
                yield node.lineno, "`del` is not supported. Use `.pop(key)`."
            case ast.ClassDef(bases=bases):
                for base in set(map(ast.unparse, bases)) - class_names - {"object"}:
                    hint = "Use a dataclass or a dict, and raise a built-in exception."
                    yield node.lineno, f"Subclassing `{base}` is not supported. {hint}"
            case ast.Call(ast.Attribute(attr="sub" | "subn"), arguments) if any(
                isinstance(item, ast.Lambda) or getattr(item, "id", None) in function_names
                for item in arguments
            ):
                yield node.lineno, "`sub` takes no function. Loop over `finditer`."
            case ast.Call(func=ast.Name(id="open" | "input" as name)):
                yield node.lineno, f"`{name}` is not supported. Use the listed functions for I/O."


def _check_modules(node: ast.stmt, names: list[str]) -> Iterator[tuple[int, str]]:
    for name in set(names) - _IMPORTABLE_MODULES:
        hint = "`csv` can read `text.splitlines()`." if name == "io" else f"Use only {MODULES}."
        yield node.lineno, f"The module `{name}` is not supported. {hint}"


def _is_added_key(source: str, message: str) -> bool:
    """Return whether `message` reports an unknown key that `source` itself adds to a dict."""
    if not (match := re.match(r'Unknown key "(.*?)" for', message)):
        return False
    key = re.escape(match[1])
    pattern = rf"""\[["']{key}["']\]\s*=[^=]|(setdefault|update)\(.*\b{key}\b"""
    return re.search(pattern, source) is not None


def parse_type_errors(source: str, report: str) -> list[str]:
    """Return a line for each certain error in the type checker's JSON `report` on `source`."""
    errors = []
    for item in json.loads(report):
        rule, message = item["code"] or "", item["message"]
        is_uncertain = _UNCERTAIN_RULES.fullmatch(rule) or _UNCERTAIN_MESSAGES.search(message)
        if not (is_uncertain or _is_added_key(source, message)):
            hint = _HINTS.get(rule, "")
            if "CoroutineType" in message:
                hint = _HINTS["unused-awaitable"]
            elif "Module `asyncio`" in message:
                hint = "Use `asyncio.gather`."
            errors.append(
                format_error(
                    source, item["location"]["row"], f"{message}. {hint}".replace("?. ", "? ")
                )
            )
    return errors[:_MAX_ERRORS]


def build_error(errors: list[str]) -> ToolError:
    return ToolError("\n".join(["The program did not start.", *errors]))


def format_error(source: str, line_number: int, message: str) -> str:
    line = "".join(source.split("\n")[line_number - 1 : line_number]).strip()
    return f"Line {line_number}: {message.strip()}\n    {line:.200}"
