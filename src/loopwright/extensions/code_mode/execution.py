"""Runs a program against its journal: first the recorded steps, and then new ones."""

from collections import Counter
from collections.abc import Sequence

from loopwright.content import EMPTY_TEXT, Content
from loopwright.context import ProgramJournal, ProgramStep
from loopwright.errors import InternalToolError, ToolError
from loopwright.extensions.code_mode.interpreter import Interpreter
from loopwright.messages import ToolResult, clean
from loopwright.threads import in_thread, spawn

_MAX_MEDIA = 10
_MAX_LISTED_CALLS = 10
_DIVERGENCE_MESSAGE = (
    "The program was stopped: when it was resumed, it did not make the calls that it had made "
    "before, as can happen after an upgrade. No call was repeated."
)


async def execute_program(interpreter: Interpreter, journal: ProgramJournal) -> Content:
    """Run the program of `interpreter` to its end. `journal` has and runs its calls."""
    steps = journal.list_steps()
    results = [result for step in steps for result in step.results or ()]
    try:
        step_time = await in_thread(_replay_steps, interpreter, steps, journal.read_clock())
        is_recorded = bool(steps) and steps[-1].results is None
        while interpreter.requests:
            if not is_recorded:
                if interpreter.clock > step_time:  # The program has slept.
                    await journal.sleep_until(interpreter.clock)
                journal.add_step(step_time, interpreter.requests)
            results += (step_results := await journal.finish_step())
            step_time, is_recorded = journal.read_clock(), False
            await in_thread(interpreter.advance, step_time, step_results)
    except ToolError as error:
        error_class = InternalToolError if _has_exception_text(results) else ToolError
        output = interpreter.output and f"Its output until then:\n{interpreter.output}"
        raise error_class(_join_lines(str(error), output, *journal.list_edits())) from None
    finally:
        spawn(interpreter.close)
    notices = [*_describe_failures(results), *journal.list_edits()]
    media = [item for result in results for item in result.media]
    if len(media) > _MAX_MEDIA:
        notices.append(f"[Only the last {_MAX_MEDIA} of {len(media)} files are attached.]")
    text = _join_lines(interpreter.output, interpreter.value_text, *notices)
    return Content(text or EMPTY_TEXT, tuple(media[-_MAX_MEDIA:]))


def _replay_steps(
    interpreter: Interpreter, steps: Sequence[ProgramStep], timestamp: float
) -> float:
    """Run `interpreter` past the finished `steps` at `timestamp`. Return the next step's time."""
    times = [*(step.timestamp for step in steps), timestamp]
    index = 0
    try:
        interpreter.start(times[0], check_types=not steps)
        for index, step in enumerate(steps):
            if interpreter.requests != [(call.name, call.arguments) for call in step.calls]:
                raise ToolError("")
            if step.results is None:
                return step.timestamp
            index += 1
            interpreter.advance(times[index], step.results)
    except ToolError as error:
        if index < len(steps):
            raise ToolError(_join_lines(_DIVERGENCE_MESSAGE, str(error))) from None
        raise
    return times[-1]


def _describe_failures(results: Sequence[ToolResult]) -> list[str]:
    """Return notices of the failed `results`, which the program may have caught and hidden."""
    counts = Counter((result.tool, result.status) for result in results if result.failed)
    labels = {"denied": "denied", "unknown": "with an unknown outcome"}
    return [
        f"[Calls of {tool} {labels.get(status, 'that failed')}: {count}.]"
        for (tool, status), count in counts.most_common(_MAX_LISTED_CALLS)
    ]


def _has_exception_text(results: Sequence[ToolResult]) -> bool:
    return any(result.has_exception_text for result in results)


def _join_lines(*texts: str) -> str:
    return clean("\n".join(filter(None, (text.strip("\n") for text in texts))))
