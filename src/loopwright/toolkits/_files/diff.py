"""Unified diffs in Git's format, as an approver sees them."""

import json
from typing import NamedTuple

from loopwright.secret_patterns import mask_secrets
from loopwright.toolkits._files.line_matcher import LineMatcher

FILE_MODE, EXECUTABLE_MODE, SYMLINK_MODE = "100644", "100755", "120000"
MAX_DIFF_BYTES = 2**20
"""The size of a file above which its changes are summarized."""


class Revision(NamedTuple):
    """One side of a diff: `size` bytes at `path` with `mode`. `data` may be only their start."""

    path: str
    data: bytes
    size: int
    mode: str = FILE_MODE


def quote_path(path: str) -> str:
    """Return `path` in a form that occupies one line, and has no invisible character."""
    return path if path.isprintable() and '"' not in path else json.dumps(path)


def format_diff(old: Revision | None, new: Revision | None, max_chars: int = MAX_DIFF_BYTES) -> str:
    """Return the diff from `old` to `new`, of which one may be absent.

    If the changed lines exceed `max_chars`, a line says that they are not shown.
    """
    first, last = old or new, new or old
    assert first and last
    old_name, new_name = quote_path(f"a/{first.path}"), quote_path(f"b/{last.path}")
    lines = [f"diff --git {old_name} {new_name}"]
    if not (old and new):
        lines.append(f"{'deleted' if old else 'new'} file mode {first.mode}")
    elif old.mode != new.mode:
        lines += [f"old mode {old.mode}", f"new mode {new.mode}"]
    if first.path != last.path:
        lines += [f"rename from {quote_path(first.path)}", f"rename to {quote_path(last.path)}"]
        return "\n".join([*lines, ""])

    old_data, new_data = old.data if old else b"", new.data if new else b""
    old_size, new_size = old.size if old else 0, new.size if new else 0
    labels = old_name if old else "/dev/null", new_name if new else "/dev/null"
    summary = f"files {labels[0]} and {labels[1]} differ ({old_size:,} to {new_size:,} bytes)"
    is_large = max(old_size, new_size) > MAX_DIFF_BYTES
    if old_data == new_data and not is_large:
        return "\n".join([*lines, ""])
    if b"\0" in old_data or b"\0" in new_data:
        return "\n".join([*lines, f"Binary {summary}\n"])
    if is_large or max_chars <= 0 or len(hunks := _format_hunks(old_data, new_data)) > max_chars:
        return "\n".join([*lines, f"Text {summary}, but the changes are too large to show\n"])
    return "\n".join([*lines, f"--- {labels[0]}", f"+++ {labels[1]}", hunks])


def _format_hunks(old_data: bytes, new_data: bytes) -> str:
    old_lines, new_lines, lines = _split_lines(old_data), _split_lines(new_data), []
    for group in LineMatcher(old_lines, new_lines).get_grouped_opcodes():
        first, last = group[0], group[-1]
        lines.append(
            f"@@ -{_format_range(first[1], last[2])} +{_format_range(first[3], last[4])} @@\n"
        )
        for tag, old_start, old_stop, new_start, new_stop in group:
            marker = " " if tag == "equal" else "-"
            lines += [marker + line for line in old_lines[old_start:old_stop]]
            if tag != "equal":
                lines += [f"+{line}" for line in new_lines[new_start:new_stop]]
    # The old text may hold a key that no model has read. Added lines are never masked.
    masked_lines = iter(_mask_lines([line for line in lines if line[0] != "+"]))
    return "".join(line if line[0] == "+" else next(masked_lines) for line in lines)


def _mask_lines(lines: list[str]) -> list[str]:
    """Mask the secrets in each of `lines`. It bisects, since a call for each line is slow."""
    masked_text = mask_secrets(text := "".join(lines))
    if masked_text == text:
        return lines
    if middle := len(lines) // 2:
        return _mask_lines(lines[:middle]) + _mask_lines(lines[middle:])
    return [masked_text]


def _format_range(start: int, stop: int) -> str:
    count = stop - start
    return str(stop) if count == 1 else f"{start + bool(count)},{count}"


def _split_lines(data: bytes) -> list[str]:
    *lines, unterminated_line = data.decode(errors="backslashreplace").split("\n")
    suffix = "\n\\ No newline at end of file\n"
    return [f"{line}\n" for line in lines] + [unterminated_line + suffix] * bool(unterminated_line)
