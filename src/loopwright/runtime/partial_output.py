"""Derives the `partial_output` events of a step from its deltas and its stored reply."""

from collections.abc import Callable
from typing import Any

from loopwright.events import Event, PartialOutputEvent, RetryEvent, TextEvent
from loopwright.messages import Reply
from loopwright.models import Request
from loopwright.models.answer_tool import AnswerDelta
from loopwright.models.json_schema import rename_keys
from loopwright.output import OutputType
from loopwright.result import NO_OUTPUT
from loopwright.runtime.run import Run

# Each event is parsed from the start of the answer, so events share no objects. The interval
# between parses grows with the answer, which keeps their total size linear in its length.
_INTERVAL_TIERS = ((2048, 64), (32_768, 16))  # (offset, divisor): (length - offset) // divisor.


class PartialOutputStream:
    """Passes a request's events to `emit`, and adds the partial values of `output_type`."""

    def __init__(self, output_type: OutputType, emit: Callable[[Event], None]) -> None:
        self._output_type, self._emit = output_type, emit
        self._last_output: Any = NO_OUTPUT
        self._reset_buffer()

    def attach_request(self, run: Run, request: Request) -> Request:
        """Return `request` with this stream as its consumer, unless `run` screens its replies."""
        if run.middleware.screens_replies:
            return request
        return request.replace(emit=self._handle_event, streams_answer=True)

    def finish_step(self, run: Run, reply: Reply) -> None:
        """Emit the complete answer in the `reply` that `run` stored, if it has one."""
        if reply.stop == "pause" and not reply.text:  # Gemini continues its text in the next step.
            run.scratch[PartialOutputStream] = self
        else:
            self._emit_output(self._output_type.decode_reply(reply))

    def _reset_buffer(self, first_delta: AnswerDelta | None = None) -> None:
        self._first_delta = first_delta  # None while the buffer holds text, and not arguments.
        self._fragments: list[str] = []
        self._char_count = self._next_parse_count = 0

    def _handle_event(self, event: Event) -> None:
        if type(event) is AnswerDelta:
            if event.is_first:
                self._reset_buffer(event)
            self._append_text(event.text)
            return
        self._emit(event)
        if type(event) is TextEvent and not self._first_delta:
            self._append_text(event.text)
        elif type(event) is RetryEvent:
            self._last_output = NO_OUTPUT
            self._reset_buffer()

    def _append_text(self, text: str) -> None:
        self._fragments.append(text)
        char_count = self._char_count = self._char_count + len(text)
        if char_count < self._next_parse_count:
            return
        interval = max((char_count - offset) // divisor for offset, divisor in _INTERVAL_TIERS)
        self._next_parse_count = char_count + interval
        self._fragments = [text := "".join(self._fragments)]
        output = self._output_type.decode_prefix(text)
        if self._first_delta and (names_by_alias := self._first_delta.names_by_alias):
            output = rename_keys(output, names_by_alias)
        self._emit_output(output)

    def _emit_output(self, output: Any) -> None:
        if output is not NO_OUTPUT and output != self._last_output:
            self._last_output = output
            self._emit(PartialOutputEvent(output))


def open_partial_stream(run: Run, output_type: OutputType) -> PartialOutputStream:
    """Return the stream that a paused reply left in `run`, or a new one for `output_type`."""
    return run.scratch.pop(PartialOutputStream, None) or PartialOutputStream(output_type, run.emit)
