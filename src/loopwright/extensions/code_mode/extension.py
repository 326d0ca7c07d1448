"""The `CodeMode` extension, which lists an agent's tools as functions of one `run_code` tool."""

import re
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

from loopwright.content import Content
from loopwright.context import Context, ProgramJournal
from loopwright.errors import ToolError, check_type, extra
from loopwright.extension import Extension, ToolArrangement
from loopwright.extensions.code_mode.checks import MODULES
from loopwright.extensions.code_mode.limits import Limits
from loopwright.extensions.code_mode.signatures import format_stubs, get_function_name
from loopwright.tools import Tool, tool
from loopwright.tools.toolbox import legal_name

TOOL_NAME = "run_code"
_CODE_FENCE = re.compile(r"\s*+```\w*+\n(.*)```\s*+", re.DOTALL)
_DESCRIPTION = f"""\
Run a Python program that calls the functions below. Do a whole task in one program: loop, filter \
and join in code. You receive only what it prints and the value of its last expression.

- Call each function with `await` and keyword arguments. Use `asyncio.gather` for parallel calls.
- A function returns JSON data. It raises RuntimeError if it fails, or PermissionError if denied.
- Each program starts with no variables. It has no files or network. You can import {MODULES}.
- `yield`, `del` and subclasses of built-in types are not supported."""


class CodeMode(Extension):
    """Lets the model call the agent's tools from a Python program, through `run_code(code)`.

    Args:
        exclude: Tools, their names or glob patterns. The model calls these directly instead.
        max_calls: The limit on one program's tool calls.
        max_cpu_seconds: The limit on its own CPU time, which excludes that of its tools.
        max_memory_mb: The limit on its memory, and on the data that passes to and from its tools.
        max_output_chars: How much is kept of what it prints, and of its last expression.

    Tools in a program:
        Programs can call the agent's tools, MCP tools and sub-agents, except tools with
        `in_programs=False`. Plans, handoffs and a front end's tools are always called directly.
        With `ToolSearch`, a search returns signatures, and any searchable tool is callable. The
        tool option `output_schema` describes a result without an annotation.

        A string result stays a string, and an MCP tool returns its structured content. NaN,
        infinity and redacted numbers become strings. A result that a guard withholds, or rewrites
        from JSON to other text, raises `RuntimeError`. A program cannot catch a pause, a halt or a
        limit. A call runs only when awaited. The model is told of failed calls, even if caught, and
        of calls never awaited. It also gets the last ten images or files that the calls returned.

        Toolkit results are not paginated. `read_file` returns up to 20 million characters, and
        `query_database` returns CSV without a row count. A listing, search or query over its entry
        limit raises `RuntimeError`. Long cells, matching lines and command output are still
        truncated.

    Scheduling:
        Calls that are awaited together form a batch of up to 256, which is scheduled like one
        reply: reads run in parallel, writes keep their order, and pending calls are listed
        together. The program continues when all have a result. Only the check for repeated calls is
        skipped. `pending.from_program` and `ctx.is_in_program` are true for these calls. Their
        events arrive inside `child` events, and their spans inside that of `run_code`.

        The calls are stored in a child session, and the interpreter's state is never stored.
        Results arrive in call order, and the clock advances only between batches and in a sleep. A
        program may sleep for ten minutes in total.

    The interpreter:
        Each running program has a worker process, and a paused one has none. Outside Linux,
        `max_cpu_seconds` measures elapsed time. A process that was forked after its parent ran a
        program raises `ConfigError` instead of running one.

        Monty has classes, dataclasses and modules such as `json`, `re`, `csv`, `datetime`,
        `collections` and `statistics`. It lacks `yield`, `del`, subclasses of built-in types,
        properties, and special methods such as `__len__` and `__lt__`. `asyncio` has `gather`,
        `run` and `sleep`, but no tasks or semaphores. Generator expressions and `zip` are evaluated
        eagerly, as lists. An unsupported module is reported before any call runs, but a missing
        method of a built-in type may be found only when it is reached.
    """

    only_reads = True  # A program writes only through the agent's other tools.

    def __init__(
        self,
        *,
        exclude: Iterable[str | Callable[..., Any]] = (),
        max_calls: int = 20_000,
        max_cpu_seconds: float = 10,
        max_memory_mb: int = 256,
        max_output_chars: int = 100_000,
    ) -> None:
        with extra("code"):
            import pydantic_monty  # noqa: F401
        items = [exclude] if isinstance(exclude, str) or callable(exclude) else exclude
        check_type("exclude", items, Iterable, "a list of tools or names")
        self._excluded_patterns = []
        for item in items:
            check_type("Each item of exclude", item, str | Callable, "a tool or a name")
            self._excluded_patterns.append(item if isinstance(item, str) else tool(item).name)
        self._limits = Limits(max_calls, max_cpu_seconds, max_memory_mb, max_output_chars)

    def is_function(self, candidate: Tool) -> bool:
        """Return whether programs can call the tool `candidate`."""
        names = candidate.name, legal_name(candidate.name)
        return candidate.in_programs and not any(
            fnmatchcase(name, pattern) for name in names for pattern in self._excluded_patterns
        )

    def arrange_tools(self, tools: Sequence[Tool]) -> ToolArrangement:
        functions: dict[str, Tool] = {}
        for item in filter(self.is_function, tools):
            functions.setdefault(get_function_name(item), item)  # A later one is called directly.
        listed_tools = [item for item in functions.values() if not item.hidden]
        stubs = format_stubs(listed_tools)

        async def run_code(ctx: Context[Any], code: str) -> Content:
            from loopwright.extensions.code_mode.execution import execute_program
            from loopwright.extensions.code_mode.interpreter import Interpreter

            if fenced_code := _CODE_FENCE.fullmatch(code):
                code = fenced_code[1]
            if not code.strip():
                raise ToolError("Not run: code is empty. Pass the text of a Python program.")

            async def execute(journal: ProgramJournal) -> Content:
                interpreter = Interpreter(code, functions, self._limits, journal.session)
                return await execute_program(interpreter, journal)

            return await ctx.run_program(code, execute)

        runner = tool(
            run_code,
            description=f"{_DESCRIPTION}\n\n```python\n{stubs.text}\n```",
            runs_program=True,
            in_programs=False,
            idempotent=True,  # A rerun of the same call resumes the program.
            allow_tainted=True,  # Each inner call is gated by itself.
            public=True,  # The program reports any private data that it reads.
            forwards_untrusted=True,
            timeout=None,
        )
        return ToolArrangement([runner], listed_tools)
