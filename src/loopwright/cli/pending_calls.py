"""Render pending calls for an approver: their arguments, previews and reasons."""

import re
from collections.abc import Iterable, Iterator

from loopwright.cli.rendering import format_count, quote_name, truncate_line
from loopwright.cli.terminal import format_json, print_status
from loopwright.messages import Pending

type Line = tuple[str, str]
"""Unescaped text, and its style."""

_MAX_PREVIEW_LINES = 200
_MAX_ARGUMENT_LINES = 5
_PENDING_REASONS = {
    "approval": "This tool needs approval.",
    "tainted": "The session has read untrusted text, which may have requested this call.",
    "interrupted": "The call was interrupted, and may already have taken effect.",
    "external": "This tool runs outside the agent, which needs its result.",
    "question": "The agent asks a question.",
}
_REPEATED_WRITE_REASON = "An earlier call may have taken effect, and this one may repeat it: {}"
_HUNK_HEADER = re.compile(r"@@ -\d+(?:,(\d{1,9}))? \+\d+(?:,(\d{1,9}))? @@")
_CHANGE_STYLES = {"+": "green", "-": "red"}


def get_choices(pending: Pending) -> list[str]:
    """Return the answers that `pending` offers, if it is a question."""
    choices = pending.arguments.get("choices") if pending.reason == "question" else None
    return [str(choice) for choice in choices] if isinstance(choices, list) else []


def format_pending_call(pending: Pending, *, abbreviate: bool = False) -> list[Line]:
    """Return the title, arguments and preview of `pending`.

    With `abbreviate`, a long preview is truncated, and so are the long arguments beside a diff.
    """
    origin = " (from a program)" if pending.from_program else ""
    if pending.agent:
        suffix = ", through a program" if pending.from_program else ""
        origin = f" (from the sub-agent {quote_name(pending.agent)}{suffix})"
    has_diff = any(map(_HUNK_HEADER.match, pending.preview.split("\n")))
    max_lines = _MAX_ARGUMENT_LINES if abbreviate and has_diff else None
    lines = [(f"{quote_name(pending.tool)}{origin}", "bold")]
    lines += [(text, "") for text in _format_arguments(pending, max_lines)]
    if pending.preview:
        lines += _format_preview(pending.preview, _MAX_PREVIEW_LINES if abbreviate else None)
    if pending.error:
        subject = "answer" if pending.reason == "question" else "edit"
        lines.append(
            (f"The {subject} was rejected: {truncate_line(pending.error, 1000)}", "yellow")
        )
    return lines


def _format_arguments(pending: Pending, max_lines: int | None) -> Iterator[str]:
    for name, value in pending.arguments.items():
        if name == "choices" and (choices := get_choices(pending)):
            for number, text in enumerate(choices, 1):
                yield f"    {number}. {format_json(text)}"
        elif isinstance(value, str) and "\n" in value:
            value_lines = _split_lines(value)
            if max_lines is not None and len(value_lines) > max_lines:
                yield f"  {quote_name(name)}: ({len(value_lines):,} lines, not shown)"
            else:
                yield f"  {quote_name(name)}:"
                yield from (f"    │ {line}" for line in value_lines)
        else:
            yield f"  {quote_name(name)}: {format_json(value)}"
    for name, value in (pending.defaults or {}).items():
        if name not in pending.arguments and pending.reason != "question":
            yield f"  {quote_name(name)}: {format_json(value)} (default)"


def _split_lines(text: str) -> list[str]:
    return text.replace("\r", "\\r").split("\n")


def _format_preview(preview: str, max_lines: int | None) -> list[Line]:
    """Return `max_lines` of `preview`, behind a margin so that it cannot imitate a prompt."""
    diff_lines = list(_style_diff(_split_lines(preview.removesuffix("\n"))))
    lines = [(f"  │ {text}", style) for text, style in diff_lines[:max_lines]]
    if omitted_count := len(diff_lines) - len(lines):
        lines.append((f"{format_count(omitted_count, 'more line')} not shown.", "yellow"))
        lines += [(f"  {text}", "") for text in _summarize_diff(diff_lines)]
    return lines


def _style_diff(lines: Iterable[str]) -> Iterator[Line]:
    """Yield `lines` with styles. Hunk lengths distinguish a file header from a changed line."""
    remaining_count = 0  # Of the old and the new lines in the current hunk.
    for line in lines:
        if remaining_count > 0:
            remaining_count -= {"+": 1, "-": 1, "\\": 0}.get(line[:1], 2)
            yield line, _CHANGE_STYLES.get(line[:1], "")
        elif match := _HUNK_HEADER.match(line):
            remaining_count = sum(map(int, match.groups("1")))
            yield line, "cyan"
        else:
            yield line, "bold" if line.startswith(("diff ", "--- ", "+++ ")) else ""


def _summarize_diff(lines: Iterable[Line]) -> Iterator[str]:
    """Yield each line of a diff that is outside its hunks, and the size of each file's change."""
    old_path, path, counts = "", "", {"green": 0, "red": 0}
    has_hunk = False
    for text, style in [*lines, ("--- ", "bold")]:
        if style in counts:
            counts[style] += 1
        elif style == "cyan":
            has_hunk = True
        elif style == "bold" and text.startswith("+++ "):
            path = old_path if text[4:] == "/dev/null" else text[4:]
        elif style == "bold":
            if has_hunk:
                yield f"{path}: +{counts['green']:,} -{counts['red']:,}"
            if text.startswith("diff "):  # A rename, a mode change or a binary file has no hunk.
                yield text
            old_path, counts, has_hunk = text[4:], dict.fromkeys(counts, 0), False


class WarningFilter:
    """Explains why calls are pending, and omits the general warnings that it has already given."""

    def __init__(self) -> None:
        self._shown_warnings: set[tuple[str, str]] = set()

    def format_warnings(self, pending: Pending) -> list[Line]:
        reason = _PENDING_REASONS[pending.reason]
        if pending.unknown_writes:
            reason = _REPEATED_WRITE_REASON.format(", ".join(pending.unknown_writes))
        is_general = pending.reason in ("approval", "tainted")
        warnings = [reason] if not is_general or self._add_warning(pending, reason) else []
        sources = f"Untrusted text came from: {', '.join(map(quote_name, pending.sources))}"
        if pending.sources and self._add_warning(pending, sources):
            warnings.append(sources)
        return [(text, "yellow") for text in warnings]

    def _add_warning(self, pending: Pending, text: str) -> bool:
        """Record `text` for the session of `pending`, and return whether it is new."""
        is_new = (pending.session, text) not in self._shown_warnings
        self._shown_warnings.add((pending.session, text))
        return is_new


def print_pending_call(
    pending: Pending, warnings: WarningFilter, prefix: str = "", *, abbreviate: bool = False
) -> None:
    """Print `pending` after `prefix`, with its new `warnings`. `abbreviate` truncates a preview."""
    (title, style), *lines = format_pending_call(pending, abbreviate=abbreviate)
    print_status(f"\n{prefix}{title}", style)
    for line in [*lines, *warnings.format_warnings(pending)]:
        print_status(*line)
