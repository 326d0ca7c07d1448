"""Runs the code of `run_python` in one namespace. It uses the project's Python, 3.9 or later.

Its argument is a socket's descriptor. Each line on that is code as a JSON string, and gets a line
of JSON as its response.
"""

from __future__ import annotations

import ast
import base64
import importlib
import json
import linecache
import os
import signal
import socket
import sys
import traceback
from types import ModuleType
from typing import Any

_MAX_FIGURES = 10


def run_code(code: str, filename: str, namespace: dict[str, Any]) -> Any:
    """Execute `code` as `filename` in `namespace`. Return the value of a final expression."""
    linecache.cache[filename] = len(code), None, code.splitlines(keepends=True), filename
    module = ast.parse(code, filename)
    final_statement = module.body[-1] if module.body else None
    if isinstance(final_statement, ast.Expr):
        module.body.pop()
    exec(compile(module, filename, "exec", dont_inherit=True), namespace)
    if isinstance(final_statement, ast.Expr):
        expression = ast.Expression(final_statement.value)
        return eval(compile(expression, filename, "eval", dont_inherit=True), namespace)
    return None


def run_cell(code: str, filename: str, namespace: dict[str, Any]) -> list[tuple[bytes, list[str]]]:
    """Run `code` as `filename` in `namespace`, print its value, and return its figures."""
    importlib.invalidate_caches()
    value = run_code(code, filename, namespace)
    if backend := sys.modules.get("loopwright_agg"):
        figures: list[tuple[bytes, list[str]]] = backend.pop_figures(value)
    else:
        figures = []
    if hasattr(type(value), "_repr_png_") and isinstance(data := value._repr_png_(), bytes):
        return [*figures, (data, [])]
    if value is not None:
        print(repr(value))
    return figures


def print_exception(error: BaseException) -> None:
    """Print the traceback of `error`, from its first frame in the model's code."""
    frames = error.__traceback__
    while frames and not frames.tb_frame.f_code.co_filename.startswith("<cell"):
        frames = frames.tb_next
    traceback.print_exception(type(error), error, frames, file=sys.__stderr__)


def main() -> None:
    os.set_inheritable(descriptor := int(sys.argv.pop()), False)
    connection, pid = socket.socket(fileno=descriptor).makefile("rw"), os.getpid()
    sys.path[0] = os.getcwd()
    module = sys.modules["__main__"] = ModuleType("__main__")  # pickle finds classes in it.
    if sys.platform == "linux":  # The other start methods cannot import a cell's functions.
        importlib.import_module("multiprocessing").set_start_method("fork")
    for number, line in enumerate(iter(connection.readline, ""), 1):
        figures, is_error = [], False
        try:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            try:
                figures = run_cell(json.loads(line), f"<cell {number}>", vars(module))
            finally:
                signal.signal(signal.SIGINT, signal.SIG_IGN)
        except SystemExit as error:
            if is_error := bool(error.code):
                print_exception(error)
        except BaseException as error:
            is_error = True
            print_exception(error)
        if os.getpid() != pid:  # The code has forked.
            os._exit(is_error)
        if len(figures) > _MAX_FIGURES:
            print(f"[Only the first {_MAX_FIGURES} of {len(figures)} figures are attached.]")
        attachments = [
            {
                "name": f"figure-{number}-{index}.png",
                "data": base64.b64encode(data).decode(),
                "saved_paths": saved_paths,
            }
            for index, (data, saved_paths) in enumerate(figures[:_MAX_FIGURES], 1)
        ]
        response = {"is_error": is_error, "attachments": attachments}
        print(json.dumps(response), file=connection, flush=True)


if __name__ == "__main__":
    main()
