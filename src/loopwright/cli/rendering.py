"""Render events, tool calls, numbers and tables as terminal text."""

import re
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any, TextIO

import click

from loopwright.cli.program_calls import CallSampler, get_source, is_program_event
from loopwright.cli.terminal import escape_text, format_json, print_status, style_text
from loopwright.events import ChildEvent, Event
from loopwright.journal.entries import Write
from loopwright.messages import Call, Pending, Prompt, Reply, ToolResult, Usage
from loopwright.result import Result

_MAX_SOURCE_LINES = 30
_CHECKBOXES = {"done": "[x]", "in_progress": "[>]", "skipped": "[-]"}
_STATUS_STYLES = {
    "running": "cyan",
    "paused": "yellow",
    "interrupted": "yellow",
    "halted": "red",
    "failed": "red",
}


class EventRenderer:
    """Write a run's output to `stdout`, and its other events to standard error.

    Text is streamed only to a terminal. A file or a pipe receives only the final output.
    `as_json`, `quiet` and `verbose` are the values of --json, --quiet and --verbose.
    """

    def __init__(self, stdout: TextIO, *, as_json: bool, quiet: bool, verbose: bool) -> None:
        self.stdout, self.as_json = stdout, as_json
        self._is_quiet, self._is_verbose = quiet and not verbose, verbose
        self._is_streaming = stdout.isatty() and not as_json
        self._width = None if verbose else 120
        self._text_chunks: list[str] = []
        self._has_step_ended = False
        self._unterminated_stream: TextIO | None = None  # Its last line has no newline yet.
        self._samplers = defaultdict[tuple[str, str], CallSampler](CallSampler)

    def render_event(self, event: Event[Any]) -> None:
        starts_reply = self._has_step_ended and event.type in ("text", "thinking")
        if starts_reply or event.type == "tool_call":
            self.flush_text()
        if event.type == "text":
            self._text_chunks.append(event.text)
            if self._is_streaming:
                self._write_chunk(self.stdout, escape_text(event.text))
        elif event.type == "thinking" and self._is_verbose:
            self._write_chunk(sys.stderr, style_text(event.text, "dim"))
        else:
            self._print_event(event)
        if event.type == "step":
            self._has_step_ended = True
        elif event.type == "retry":
            if self._is_streaming and self._text_chunks:
                self._end_line()
                print_status("  The text above was discarded.", "yellow")
            self._text_chunks.clear()

    def flush_text(self) -> None:
        """End the buffered text, which is not the final output, and print it if not streamed."""
        text = "".join(self._text_chunks).strip()
        self._text_chunks, self._has_step_ended = [], False
        self._end_line()
        if text and not self._is_streaming:
            self._print_line(text)

    def print_output(self, output: Any) -> None:
        text = output if isinstance(output, str) else format_json(output, indent=2)
        was_streamed = self._is_streaming and "".join(self._text_chunks).strip() == text.strip()
        if not (self.as_json or was_streamed):
            self._end_line()
            self._write_chunk(self.stdout, escape_text(text) if self._is_streaming else text)
        self._text_chunks.clear()
        self._end_line()

    def print_summary(self, result: Result[Any], seconds: float) -> None:
        cost = ("about " if result.estimated and result.cost else "") + format_cost(result.cost)
        fields = format_count(result.steps, "step"), format_usage(result.usage), cost
        line = join_fields(*fields, format_duration(seconds), quote_name(result.session))
        self._print_line(line, "dim")

    def _print_event(self, event: Event[Any], indent: str = "", session: str = "") -> None:
        """Print `event` after `indent`. `session` is that of its sub-agent or program, if any."""
        width, print_line = self._width, partial(self._print_line, indent=indent)
        match event.type:
            case "child" if is_program_event(event):
                sampler = self._samplers[session, event.call]
                self._print_program_event(event, f"{indent}  program │ ", sampler)
            case "child":
                indent = f"{indent}  {quote_name(event.agent)} │ "
                self._print_event(event.event, indent, event.session)
            case "tool_call" if (source := get_source(event.call)) is not None:
                is_resumed = (session, event.call.id) in self._samplers
                print_line(f"→ {event.call.name}{' (resumed)' if is_resumed else ''}", "cyan")
                if not is_resumed:
                    print_line(f"  {format_source(source, width)}")
            case "tool_call":
                print_line(f"→ {format_call(event.call, width)}", "cyan")
            case "tool_result":
                result = event.result
                self._samplers.pop((session, result.call), None)
                text = join_fields(f"← {quote_name(result.tool)}", format_result(result, width))
                print_line(text, "red" if result.failed else "dim")
                if result.failed and "'NoneType' object" in result.text:
                    hint = "  If this tool needs ctx.deps, pass --deps FILE.py:NAME."
                    self._print_line(hint, "yellow")
            case "progress":
                fraction = f" {event.done:g}/{event.total:g}" if event.done and event.total else ""
                print_line(f"  {truncate_line(event.message, width)}{fraction}", "dim")
            case "retry":
                delay = f" in {format_duration(event.wait)}" if event.wait else ""
                print_line(f"↻ retrying{delay}: {truncate_line(event.reason, width)}", "yellow")
            case "taint":
                print_line(f"! untrusted text from {quote_name(event.source)}", "yellow")
            case "note":
                print_line(f"• {format_note(event.name, event.data, width)}", "magenta")
            case "step" if self._is_verbose:
                print_line(format_step(event.step, event.reply), "dim")

    def _print_program_event(self, event: ChildEvent, indent: str, sampler: CallSampler) -> None:
        """Print the program's `event` after `indent`, unless `sampler` omits it."""
        if sampler.add_event(inner_event := event.event) or self._is_verbose:
            self._print_event(inner_event, indent, event.session)
        elif inner_event.type == "tool_call" and sampler.is_first_omission(inner_event.call.name):
            text = f"… more calls of {quote_name(inner_event.call.name)}, which --verbose shows"
            self._print_line(text, "dim", indent)

    def _print_line(self, text: str, style: str = "", indent: str = "") -> None:
        if not self._is_quiet:
            self._end_line()
            print_status(indent + text.replace("\n", f"\n{indent}  "), style)

    def _write_chunk(self, stream: TextIO, text: str) -> None:
        if text:
            if self._unterminated_stream is not stream:
                self._end_line()
            print(text, end="", file=stream, flush=True)
            self._unterminated_stream = None if text.endswith("\n") else stream

    def _end_line(self) -> None:
        stream, self._unterminated_stream = self._unterminated_stream, None
        if stream:
            print(file=stream, flush=True)


def format_cost(usd: float | None) -> str:
    if usd is None:
        return "price unknown"
    if 0 < usd < 0.00005:
        return "<$0.0001"
    return f"${usd:,.2f}" if usd >= 10 or not usd else f"${usd:.4f}"


def format_duration(seconds: float) -> str:
    if round(seconds, 3) < 1:
        return f"{seconds * 1000:.0f} ms"
    minutes, remainder = divmod(round(seconds, 0), 60)
    return f"{seconds:.1f} s" if round(seconds, 1) < 120 else f"{minutes:.0f} min {remainder:.0f} s"


def format_time(timestamp: float) -> str:
    try:
        return time.strftime("%Y-%m-%d %H:%M", time.localtime(timestamp))
    except OverflowError, OSError, ValueError:  # An imported session can contain any timestamp.
        return "?"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_usage(usage: Usage) -> str:
    cache_text = f" ({usage.cache_read:,} cached)" if usage.cache_read else ""
    return f"{usage.input_tokens:,} in{cache_text}, {usage.output:,} out"


def join_fields(*fields: str | None) -> str:
    return " · ".join(filter(None, fields))


def truncate_line(text: str, width: int | None) -> str:
    """Return `text` as one line of at most `width` characters, or unchanged if `width` is None."""
    if width is None:
        return text
    line = " ".join(text[: width * 8].split())
    return line if len(line) <= width and len(text) <= width * 8 else f"{line[: width - 1]}…"


def quote_name(name: str) -> str:
    """Return an untrusted `name`, as a JSON string if it contains spaces or special characters."""
    return name if re.fullmatch(r"[\w.:@/+-]+", name) else format_json(name)


def format_step(number: int, reply: Reply, figures: Sequence[str | None] = ()) -> str:
    """Return the title of step `number`. `figures` replace the time, usage and cost of `reply`."""
    if reply.restores_calls:
        return join_fields(f"step {number}", "restores kept calls")
    stop = None if reply.stop == "end" else f"stopped: {reply.detail or reply.stop}"
    cost = None if reply.cost is None else format_cost(reply.cost)
    figures = figures or [format_duration(reply.ms / 1000), format_usage(reply.usage), cost]
    return join_fields(f"step {number}", reply.model, *figures, stop)


def format_call(call: Call | Pending | Write, width: int | None) -> str:
    name, raw = (call.name, call.raw) if isinstance(call, Call) else (call.tool, "")
    items = (call.arguments or {}).items()
    arguments = ", ".join(f"{quote_name(key)}={format_json(value)}" for key, value in items)
    return f"{quote_name(name)}({truncate_line(arguments or raw, width)})"


def format_source(source: str, width: int | None) -> str:
    """Return a program's `source` behind a margin. A `width` limits its lines and their count."""
    lines = source.strip("\r\n").replace("\r\n", "\n").split("\n")
    shown_lines = [
        f"┆ {line[: width - 1]}…" if width and len(line) > width else f"┆ {line}".rstrip()
        for line in lines[: width and _MAX_SOURCE_LINES]
    ]
    if omitted_count := len(lines) - len(shown_lines):
        shown_lines.append(f"… {format_count(omitted_count, 'more line')}")
    return "\n".join(shown_lines)


def format_result(result: ToolResult, width: int | None) -> str:
    if result.reason == "kept":
        return "kept pending across a prompt"
    media_types = [f"[{media.type}]" for media in result.media]
    status = result.status.replace("_", " ") if result.failed else None
    duration = format_duration(result.ms / 1000) if result.ms or not result.failed else None
    return join_fields(status, duration, *media_types, truncate_line(result.text, width))


def format_note(name: str, data: Any, width: int | None) -> str:
    """Return the `data` of the note `name` as one line of `width`, or a plan as a checklist."""
    if name == "plan" and isinstance(data, list) and all(isinstance(step, dict) for step in data):
        lines = ["plan"]
        for step in data:
            checkbox = _CHECKBOXES.get(str(step.get("status")), "[ ]")
            lines.append(f"{checkbox} {truncate_line(str(step.get('step', step)), width)}")
        return "\n".join(lines)
    if name == "workspace" and isinstance(data, dict) and "files" in data:
        return f"staged: {truncate_line(str(data['files'] or 'nothing'), width)}"
    return name if data is None else f"{name}: {truncate_line(format_json(data), width)}"


def print_removed_turns(first_prompt: Prompt) -> None:
    text = format_json(truncate_line(first_prompt.text, 60))
    print_status(f"Removed {text} and what followed it. Side effects are not undone.")


def print_table(
    headers: Sequence[str], rows: Sequence[Sequence[str]], right_aligned: range
) -> None:
    """Print `headers` and `rows` without empty columns. `right_aligned` has column indexes.

    Only the last column is truncated to fit the terminal.
    """
    import shutil

    from rich.cells import cell_len, set_cell_size

    rows = [[" ".join(escape_text(cell).split()) for cell in row] for row in rows]
    columns = [column for column in range(len(headers)) if any(row[column] for row in rows)]
    widths = {column: max(cell_len(row[column]) for row in [headers, *rows]) for column in columns}
    if sys.stdout.isatty():
        remaining_width = shutil.get_terminal_size().columns
        remaining_width -= sum(widths[column] + 2 for column in columns[:-1])
        widths[columns[-1]] = min(widths[columns[-1]], max(remaining_width, 16))

    def format_cell(cell: str, column: int) -> str:
        if (padding := widths[column] - cell_len(cell)) < 0:
            return set_cell_size(cell, widths[column] - 1) + "…"
        if headers[column] == "STATUS":
            cell = style_text(cell, _STATUS_STYLES.get(cell, ""))
        return " " * padding + cell if column in right_aligned else cell + " " * padding

    header, *lines = (
        "  ".join(format_cell(row[column], column) for column in columns).rstrip()
        for row in [headers, *rows]
    )
    click.echo("\n".join([style_text(header, "bold"), *lines]))
