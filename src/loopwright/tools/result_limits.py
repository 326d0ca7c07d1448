"""The limits on how much of a result the model receives, and the tool that reads the rest."""

import re
from itertools import islice
from typing import Any

from loopwright.context import Context
from loopwright.errors import InternalToolError, ToolError
from loopwright.journal import State
from loopwright.journal.excerpt import READER
from loopwright.tools.definition import tool

SMALL_RESULT_CHARS = 1500
"""A result of this size fits any context window, so the window need not be looked up."""

MAX_RESULT_CHARS = 40_000
FULL_RESULTS_PER_REPLY = 3
_MIN_VISIBLE_CHARS = 200
_PAGE_CHARS = 8000
_MATCH_CONTEXT_CHARS = 120
_MAX_MATCHES = 20


def compute_max_result_chars(context_window: int) -> int:
    """Return the limit for one result: about an eighth of `context_window` tokens."""
    return min(MAX_RESULT_CHARS, max(context_window * 3 // 8, SMALL_RESULT_CHARS))


def compute_visible_chars(
    state: State, length: int, default_limit: int, tool_limit: int | None
) -> int | None:
    """Return how many of `length` characters to show under `tool_limit`, or None for all.

    `default_limit` applies if `tool_limit` is None. Each call in `state` gets an equal part of
    the reply's total, plus what finished calls did not use.
    """
    max_chars = default_limit if tool_limit is None else tool_limit
    total = max(default_limit * FULL_RESULTS_PER_REPLY, max_chars)
    per_call_limit = total // (len(state.calls) + len(state.results))
    available_chars = total - state.visible_result_chars - per_call_limit * (len(state.calls) - 1)
    limit = min(max_chars, max(available_chars, per_call_limit, _MIN_VISIBLE_CHARS))
    return limit if length > limit else None


# Public because it adds no data: the result that it reads has already been classified.
@tool(name=READER, read_only=True, public=True, in_programs=False)
def read_result(ctx: Context[Any], id: str, offset: int = 0, search: str = "") -> list[Any] | str:
    """Read or search a tool result that was cut short. Use only when a result tells you to."""
    result = ctx.state.get_result(id)
    if result is None:
        raise ToolError(f"No result has the id {id!r}. Use the id in the truncation notice.")
    text, offset = result.text, max(offset, 0)
    page_chars = max(min(_PAGE_CHARS, ctx.room - 200), 100)
    if search:
        page = _search_text(text, search, offset, page_chars)
    else:
        page = _read_page(text, offset, page_chars)
    if result.has_exception_text:
        raise InternalToolError(page)
    return [page, *result.media] if result.media and not (offset or search) else page


def _read_page(text: str, offset: int, page_chars: int) -> str:
    if offset > len(text):
        raise ToolError(f"offset exceeds the result length of {len(text)} characters.")
    end = min(offset + page_chars, len(text))
    hint = f"Continue with offset={end}." if end < len(text) else "End of result."
    return f"{text[offset:end]}\n[Characters {offset} to {end} of {len(text)}. {hint}]"


def _search_text(text: str, query: str, offset: int, max_chars: int) -> str:
    context_chars = _MATCH_CONTEXT_CHARS
    limit = max(min(_MAX_MATCHES, max_chars // (2 * context_chars + len(query) + 20)), 1)
    pattern = re.compile(re.escape(query), re.IGNORECASE)
    matches = list(islice(pattern.finditer(text, offset), limit + 1))
    lines = [
        f"[offset {match.start()}] "
        f"{text[max(match.start() - context_chars, 0) : match.end() + context_chars]}"
        for match in matches[:limit]
    ]
    if len(matches) > limit:
        lines.append(f"[There are more. Search again with offset={matches[limit].start()}.]")
    return "\n".join(lines) or f"{query!r} does not occur from offset {offset} on."
