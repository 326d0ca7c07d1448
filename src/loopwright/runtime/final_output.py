"""Acceptance or rejection of the reply that is meant as the answer."""

from typing import Any, NamedTuple

from loopwright.errors import ToolError
from loopwright.events import RetryEvent
from loopwright.journal import State
from loopwright.output import FINAL_ANSWER
from loopwright.result import Halted
from loopwright.runtime.outcome import find_final_call, read_output
from loopwright.runtime.run import Run

MAX_OUTPUT_RETRIES = 3
_INVALID_OUTPUT_MESSAGE = f"The output failed validation after {MAX_OUTPUT_RETRIES} retries"
_FAILED_CALL_MESSAGE = f"Another call in the reply failed, so {FINAL_ANSWER} was not accepted."


class OutputRetry(NamedTuple):
    """The `text` that tells the model what to correct. Retries are counted by `source`."""

    source: str
    text: str


def validate_output(run: Run) -> Any | OutputRetry:
    """Return `run`'s answer or a correction. Raise `Halted` if another attempt cannot help."""
    state = run.state
    reply = state.reply
    assert reply is not None
    if reply.stop == "refusal":
        raise Halted("refusal", f"The model refused the request: {reply.detail or reply.text:.300}")
    if reply.stop == "unknown":
        raise Halted("unknown_stop", f"The model stopped for the reason {reply.detail!r}.")
    if reply.stop == "length":
        message = "The answer was truncated by the model's max_tokens."
        raise run.locals.output_limit_error or Halted("truncated", message, parameter="max_tokens")
    if not state.results and not reply.text.strip():
        if state.retry_counts.get("empty"):
            raise Halted("empty", "The model returned an empty answer twice.")
        return OutputRetry("empty", "Your reply was empty. Give your answer, or call a tool.")
    try:
        return read_output(state, run.config.output)
    except ToolError as error:
        if state.retry_counts.get("output", 0) >= MAX_OUTPUT_RETRIES:
            raise Halted("invalid_output", f"{_INVALID_OUTPUT_MESSAGE}:\n{error}") from None
        if run.config.output and run.config.output.has_validators:
            run.add_private_source(FINAL_ANSWER)
        is_native = run.request_config.native_schema is not None
        expected = "only JSON that fits the schema" if is_native else f"a call to {FINAL_ANSWER}"
        return OutputRetry("output", f"That answer is not valid:\n{error}\nReply with {expected}.")


def check_final_call_retries(run: Run) -> None:
    """Emit `retry` if `run` rejected a `final_answer` call, or raise `Halted` after too many."""
    results = [result for result in run.state.results.values() if result.tool == FINAL_ANSWER]
    is_invalid = bool(results) and results[-1].failed
    run.locals.invalid_output_count = run.locals.invalid_output_count + 1 if is_invalid else 0
    if run.locals.invalid_output_count > MAX_OUTPUT_RETRIES:
        raise Halted("invalid_output", f"{_INVALID_OUTPUT_MESSAGE}:\n{results[-1].text}")
    if results and find_final_call(run.state) is None:  # Its partial output is discarded.
        run.emit(RetryEvent(results[-1].text if is_invalid else _FAILED_CALL_MESSAGE))


def has_halted_on_reply(state: State) -> bool:
    """Return whether `state` halted on an unfinished reply, which a resume must request again."""
    reply, end_entry = state.reply, state.run.ended
    if not (reply and end_entry and end_entry.status == "halted") or reply.stop in ("end", "pause"):
        return False
    return not (reply.stop == "length" and reply.calls)
