"""One execution of a program in a sandboxed interpreter, advanced from step to step.

The program is deterministic. Its clock and its random seed are supplied, and it receives the
results of a step together, in the order of its calls. Every method blocks.
"""

import os
import re
import signal
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from functools import cache
from itertools import islice
from typing import Any

import msgspec
import pydantic_monty as monty

from loopwright.errors import ConfigError, ToolError
from loopwright.extensions.code_mode import checks, prelude, values, workers
from loopwright.extensions.code_mode.limits import Limits
from loopwright.extensions.code_mode.rewriting import rewrite_source
from loopwright.extensions.code_mode.signatures import STUB_IMPORTS, format_stubs
from loopwright.messages import ToolResult
from loopwright.tools import Tool
from loopwright.tools.toolbox import legal_name

MAX_STEP_CALLS = 256
"""The calls of a larger `gather` take several steps, so that none holds the event loop for long."""

_MAX_ARGUMENT_BYTES = 4 * 2**20
_MAX_SLEEP_SECONDS = 600
_MAX_CLOCK_READS = 50_000

type Request = tuple[str, dict[str, Any]]
"""A tool's name, and the arguments of a call."""


@cache
def _get_first_pid() -> int:
    """Return the id of the process that first called this, which a forked child inherits."""
    return os.getpid()


class Interpreter:
    """Runs `source` under `limits`, with `functions` by their Python names and a random `seed`.

    A failure of the program raises `ToolError`.

    Attributes:
        requests: The calls that the program is waiting for. It is empty once the program ends.
        clock: The program's Unix time. Only `advance` and the program's sleeps change it.
        value_text: The value of its last expression, once it has ended.
    """

    def __init__(
        self, source: str, functions: Mapping[str, Tool], limits: Limits, seed: str
    ) -> None:
        self._source, self._functions, self._limits, self._seed = source, functions, limits, seed
        self.requests: list[Request] = []
        self.clock, self.value_text = 0.0, ""
        self._unsent_requests: dict[int, Request] = {}  # By the interpreter's call id.
        self._wake_times: dict[int, float] = {}  # Of each `asyncio.sleep`, by call id.
        self._prelude_session: monty.MontySession | None = None
        self._call_count = self._data_bytes = self._omitted_chars = 0
        self._sleep_seconds, self._output = 0.0, ""
        self._type_names = frozenset[str]()
        self._stack, self._lock = ExitStack(), threading.Lock()
        self._snapshot: Any = None
        self._worker_pid: int | None = None
        self._is_closed = False

    @property
    def output(self) -> str:
        """What the program has printed, without the middle if that is too long."""
        offset = self._limits.max_output_chars // 2
        marker = f"\n[{self._omitted_chars:,} characters omitted]\n" if self._omitted_chars else ""
        return f"{self._output[:offset]}{marker}{self._output[offset:]}"

    def _collect_output(self, stream: str, text: str) -> None:
        self._output += text
        if (excess := len(self._output) - self._limits.max_output_chars) > 0:
            offset = self._limits.max_output_chars // 2
            self._output = self._output[:offset] + self._output[offset + excess :]
            self._omitted_chars += excess

    def start(self, timestamp: float, *, check_types: bool) -> None:
        """Run from the start, at `timestamp`, to the first step. `check_types` comes first."""
        if _get_first_pid() != os.getpid():  # A request to a worker would never complete.
            raise ConfigError(
                "A program cannot run in a process that was forked after its parent ran one, "
                "because the interpreter's threads do not survive a fork. Fork before the first "
                "program, or use the spawn or forkserver start method."
            )
        self.clock = timestamp
        if check_types and (errors := checks.find_unsupported_code(self._source, self._functions)):
            raise checks.build_error(errors)
        try:
            self._run_to_step(lambda: self._feed_source(check_types))
            return
        except monty.MontyTypingError as error:
            errors = checks.parse_type_errors(self._source, error.display())
        if errors:
            raise checks.build_error(errors)
        self._run_to_step(lambda: self._feed_source(check_types=False))

    def advance(self, timestamp: float, results: Sequence[ToolResult]) -> None:
        """Give the program the `results` of `requests` at `timestamp`, and run to the next step."""
        ids = list(islice(self._unsent_requests, len(results)))
        for id in ids:
            del self._unsent_requests[id]
        self.clock = timestamp
        self._count_bytes(sum(len(result.text) for result in results))
        answers = dict(zip(ids, map(values.convert_result, results), strict=True))
        self._run_to_step(lambda: self._snapshot.resume(answers))

    def _feed_source(self, check_types: bool) -> Any:
        source, limits = self._source, self._limits
        self._stack.close()
        used_names = self._functions.keys() & re.findall(r"\w+", source)
        stubs = format_stubs(self._functions[name] for name in sorted(used_names))
        self._type_names = stubs.type_names
        session = self._stack.enter_context(
            workers.open_session(
                limits.max_cpu_seconds,
                {
                    "max_memory": limits.max_memory_mb << 20,
                    "max_suspensions": 4 * limits.max_calls + _MAX_CLOCK_READS,
                },
                type_check=check_types,
                type_check_stubs=STUB_IMPORTS + stubs.text if check_types else None,
                type_check_format="json",
                os_policy={
                    "datetime": "call_host",
                    "sleep": "call_host",
                    "random_start": {"seed": self._seed},
                },
            )
        )
        self._worker_pid = session.worker_pid
        source = rewrite_source(source)
        if prelude_source := prelude.build_prelude(source, used_names):
            session.feed_run(prelude_source, skip_type_check=True)
            self._prelude_session = session
        return session.feed_start(source, print_callback=self._collect_output)

    def _run_to_step(self, resume: Callable[[], Any]) -> None:
        """Call `resume`, and answer the interpreter until it waits only for tools, or ends."""
        with self._lock:
            try:
                if not self._is_closed:
                    self._answer_snapshots(resume())
                    return
                message = "The program was stopped."
            except (monty.MontyRuntimeError, monty.MontySyntaxError) as error:
                message = self._describe_error(error)
            except monty.MontyCrashedError as error:
                is_cpu_limit = error.timed_out or "SIGXCPU" in str(error)
                message = self._limits.describe_cpu_limit() if is_cpu_limit else str(error)
            except monty.MontyTypingError:
                raise
            except monty.MontyError as error:
                message = str(error)
        raise ToolError(message)  # A chained timeout would make the outcome unknown.

    def _answer_snapshots(self, snapshot: Any) -> None:
        while not self._is_closed:
            kind = type(snapshot)
            if kind is monty.FunctionSnapshot:
                snapshot = self._answer_call(snapshot)
            elif kind is monty.FutureSnapshot and self._wake_times and not self._unsent_requests:
                snapshot = snapshot.resume(self._end_sleeps())
            elif kind is monty.FutureSnapshot:
                self._snapshot = snapshot
                self.requests = list(islice(self._unsent_requests.values(), MAX_STEP_CALLS))
                return
            elif kind is monty.NameLookupSnapshot:
                snapshot = self._answer_name(snapshot)
            else:
                self.requests, self.value_text = [], self._format_value(snapshot.output)
                return

    def _end_sleeps(self) -> dict[int, Any]:
        """Advance the clock to the earliest wake time, and return the results of its sleeps."""
        wake_time = min(self._wake_times.values())
        self._advance_clock(wake_time - self.clock)
        ids = [id for id, time in self._wake_times.items() if not time > wake_time]
        for id in ids:
            del self._wake_times[id]
        return {id: {"return_value": None} for id in ids}

    def _format_value(self, value: Any) -> str:
        text, limit = values.format_value(value), self._limits.max_output_chars
        if len(text) > limit:
            text = f"{text[:limit]}\n[{len(text) - limit:,} characters omitted]"
        unawaited_names = {name for name, _ in self._unsent_requests.values()}
        if session := self._prelude_session:
            unawaited_names.update(session.feed_run(prelude.UNAWAITED_NAMES, skip_type_check=True))
        if names := sorted(unawaited_names):
            text += f"\n[Not run, because they were never awaited: calls of {', '.join(names)}.]"
        return text

    def _answer_name(self, snapshot: monty.NameLookupSnapshot) -> Any:
        name = snapshot.variable_name
        if name not in self._functions and name not in self._type_names:
            return snapshot.resume()

        def placeholder() -> None:
            """The interpreter calls a host function by its name."""

        placeholder.__name__ = name
        return snapshot.resume(value=placeholder)

    def _answer_call(self, snapshot: monty.FunctionSnapshot) -> Any:
        name = snapshot.function_name
        if snapshot.is_os_function:
            return self._answer_system_call(snapshot)
        if name not in self._functions:
            name = name.removesuffix(prelude.TOOL_SUFFIX)
        if (tool := self._functions.get(name)) is None:
            if name in self._type_names:  # Calling a TypedDict returns a dict.
                return snapshot.resume({"return_value": snapshot.kwargs})
            return snapshot.resume({"exc_type": "NameError", "message": f"{name} is not defined"})
        try:
            if snapshot.args:
                raise TypeError("It takes only keyword arguments.")
            arguments = values.convert_to_json(snapshot.kwargs)
            if (size := len(msgspec.json.encode(arguments))) > _MAX_ARGUMENT_BYTES:
                raise ValueError(f"Its arguments exceed {_MAX_ARGUMENT_BYTES >> 20} MB.")
        except (TypeError, ValueError) as error:
            return snapshot.resume({"exc_type": "TypeError", "message": f"{name}: {error}"})
        self._call_count += 1
        if self._call_count > (max_calls := self._limits.max_calls):
            raise ToolError(f"The program was stopped at the limit of {max_calls:,} calls.")
        self._count_bytes(size)
        self._unsent_requests[snapshot.call_id] = legal_name(tool.name), arguments
        return snapshot.resume({"future": ...})

    def _answer_system_call(self, snapshot: monty.FunctionSnapshot) -> Any:
        value: Any = None
        match snapshot.function_name, snapshot.args:
            case "time.time", _:
                value = self.clock
            case "date.today", _:
                value = datetime.fromtimestamp(self.clock, UTC).date()
            case "datetime.now", [zone]:
                value = datetime.fromtimestamp(self.clock, zone or UTC).replace(tzinfo=zone)
            case "time.sleep", [seconds]:
                self._advance_clock(seconds)
            case "asyncio.sleep", [seconds]:
                self._wake_times[snapshot.call_id] = self.clock + seconds
                return snapshot.resume({"future": ...})
            case _:  # Files, the environment and entropy.
                return snapshot.resume_not_handled()
        return snapshot.resume({"return_value": value})

    def _advance_clock(self, seconds: float) -> None:
        self.clock += max(seconds, 0)
        self._sleep_seconds += max(seconds, 0)
        if not self._sleep_seconds <= _MAX_SLEEP_SECONDS:
            raise ToolError(f"The program was stopped, for sleeping over {_MAX_SLEEP_SECONDS} s.")

    def _count_bytes(self, size: int) -> None:
        self._data_bytes += size
        if self._data_bytes > (max_mb := self._limits.max_memory_mb) << 20:
            raise ToolError(
                f"The program was stopped, for passing over {max_mb} MB to and from tools."
            )

    def _describe_error(self, error: monty.MontyRuntimeError | monty.MontySyntaxError) -> str:
        message = error.display("type-msg")
        if message.startswith("TimeoutError") and "limit" in message:
            message = self._limits.describe_cpu_limit()
        elif message.startswith("MemoryError"):
            message = f"The program exceeded the memory limit of {self._limits.max_memory_mb} MB."
        prelude_name = prelude.FILE_NAME if self._prelude_session else None
        frames = [frame.line for frame in error.traceback() if frame.filename != prelude_name]
        callers = "".join(f"\nCalled from line {line}." for line in reversed(frames[-6:-1]))
        message = f"{message:.2000}"
        return (
            checks.format_error(self._source, frames[-1], message) + callers if frames else message
        )

    def close(self) -> None:
        """Release the worker. If another thread is running the program, kill the worker first."""
        self._is_closed = True
        if not self._lock.acquire(timeout=0.05):
            if self._worker_pid:
                with suppress(OSError):
                    os.kill(self._worker_pid, signal.SIGTERM)
            self._lock.acquire()
        try:
            with suppress(monty.MontyError):
                self._stack.close()
        finally:
            # They hold `_collect_output`, in a cycle that the garbage collector cannot traverse.
            self._snapshot = self._prelude_session = None
            self._lock.release()
