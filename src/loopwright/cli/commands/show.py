"""`loopwright show`."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import click
import msgspec

from loopwright.cli.model_input import print_model_input
from loopwright.cli.options import json_option
from loopwright.cli.program_calls import MAX_SIMILAR_CALLS
from loopwright.cli.rendering import (
    format_call,
    format_cost,
    format_count,
    format_duration,
    format_note,
    format_result,
    format_source,
    format_step,
    format_time,
    format_usage,
    join_fields,
    quote_name,
    truncate_line,
)
from loopwright.cli.session_lookup import Resolver, add_store_options
from loopwright.cli.terminal import append_hint, format_json, style_text
from loopwright.history.account import load_account
from loopwright.history.account_rows import Program, Row
from loopwright.history.account_summary import is_fork_end
from loopwright.history.model_input import build_model_input, describe_truncation
from loopwright.journal import entries
from loopwright.messages import Call, Prompt, Reply, ToolAttempt, ToolResult
from loopwright.store import SessionInfo

_INHERITED_TEXT = "spend is the original session's"


def _convert_to_dict(row: Row) -> dict[str, Any]:
    data: dict[str, Any] = {"type": "session", **msgspec.to_builtins(row.item)}
    for name in ("parts", "native", "details", "failed_attempts"):
        data.pop(name, None)
    if isinstance(row.item, Reply):
        data |= {"step": row.step, "text": row.item.text, "thinking": row.item.thinking}
    elif isinstance(row.item, entries.Imported):
        del data["messages"]  # They are its children.
    if row.attempt:
        data |= {"step": row.step, "attempt": row.attempt}
    if row.status:
        data["outcome"] = row.status
    if row.totals:
        data["totals"] = msgspec.to_builtins(row.totals)
    if row.ms is not None:
        data["total_ms"] = row.ms
    if row.author:
        data["author"] = row.author
    if row.is_removed:
        data["rewound"] = True
    if row.children:
        data["children"] = list(map(_convert_to_dict, row.children))
    return data


@click.command("show")
@click.argument("session_id", required=False, metavar="[SESSION]")
@click.option("--step", "steps", type=int, metavar="N", multiple=True, help="Only this step.")
@click.option("--last", type=click.IntRange(min=1), metavar="N", help="Only the last N steps.")
@click.option("--tool", "tools", metavar="NAME", multiple=True, help="Only steps that call NAME.")
@click.option("--errors", is_flag=True, help="Only failures, denials and halts.")
@click.option("--full", is_flag=True, help="Do not truncate; include instructions and reasoning.")
@click.option("--input", "input_step", type=int, metavar="N", help="What the model got at step N.")
@click.option("--attempt", type=int, metavar="N", help="With --input: that step's attempt N.")
@json_option
@add_store_options
async def show_session(
    session_id: str | None,
    input_step: int | None,
    attempt: int | None,
    full: bool,
    as_json: bool,
    resolver: Resolver,
    **filters: Any,
) -> None:
    """Show SESSION, or your latest session, as a tree of steps with their duration and cost."""
    if attempt is not None and input_step is None:
        raise click.UsageError("--attempt needs --input.")
    session = await resolver.find_session(session_id)
    store = session.location.store
    if input_step is not None:
        journal = await store.entries(session.id)
        model_input = build_model_input(session.id, journal, input_step, attempt)
        print_model_input(model_input, as_json=as_json)
        return
    root = (await load_account(store, await store.info(session.id))).root
    step_count = sum(isinstance(row.item, Reply) for row in root.children)
    root.children = [row for row in root.children if _is_selected(row, step_count, **filters)]
    if as_json:
        click.echo(format_json(_convert_to_dict(root), indent=2))
    else:
        click.echo("\n".join(_render_tree(root, None if full else 160, "", "")))


def _sample_calls(rows: list[Row]) -> tuple[list[Row], list[str]]:
    """Return the first similar calls in a program's `rows`, and lines that count the others."""
    counts, shown_rows = Counter[tuple[str, str]](), []
    for row in rows:
        if isinstance(row.item, Call):
            counts[key := (row.item.name, _describe_outcome(row))] += 1
            if counts[key] > MAX_SIMILAR_CALLS:
                continue
        shown_rows.append(row)
    return shown_rows, [
        join_fields(
            f"… {format_count(count - MAX_SIMILAR_CALLS, 'more call')} of {quote_name(tool)}",
            outcome,
            "--full shows all",
        )
        for (tool, outcome), count in counts.items()
        if count > MAX_SIMILAR_CALLS
    ]


def _describe_outcome(call: Row) -> str:
    items = [child.item for child in call.children]
    match items[-1:]:
        case [ToolResult(status=status)]:
            is_approved = any(
                isinstance(item, entries.Decision) and item.approved for item in items
            )
            return join_fields("approved" if is_approved else None, status.replace("_", " "))
        case [entries.Pending()]:
            return "pending"
    return "no result"


def _is_selected(
    row: Row,
    step_count: int,
    steps: Sequence[int],
    last: int | None,
    tools: Sequence[str],
    errors: bool,
) -> bool:
    items = [descendant.item for descendant in row.iter_rows()]
    return (
        (not steps or row.step in steps)
        and (not last or row.step > step_count - last)
        and (not tools or any(isinstance(item, Call) and item.name in tools for item in items))
        and (not errors or any(map(_is_failure, items)))
    )


def _is_failure(item: object) -> bool:
    if isinstance(item, entries.Ended):
        return item.status in ("halted", "failed") and not is_fork_end(item)
    if isinstance(item, entries.Charge):
        return bool(item.error)
    return isinstance(item, entries.Write | ToolAttempt) or (
        isinstance(item, ToolResult) and item.failed and item.reason != "kept"
    )


def _render_tree(row: Row, width: int | None, prefix: str, indent: str) -> Iterator[str]:
    """Yield the lines of `row`, truncated to `width`, with `prefix` on the first.

    The others have `indent`, so stored text cannot imitate a tree node.
    """
    children = [child for child in row.children if _is_visible(child, row, width)]
    omissions: list[str] = []
    if width and isinstance(row.item, Program):
        children, omissions = _sample_calls(children)
    lines = _format_row(row, width)
    if row.is_removed:
        lines[0] = f"(rewound) {lines[0][0]}", "dim"
    for text, style in lines:
        for line in text.replace("\r\n", "\n").split("\n"):
            yield style_text(prefix, "dim") + style_text(line, style)
            prefix = indent + ("│  " if children else "   ")
    for child in children:
        is_last = child is children[-1] and not omissions
        branch, continuation = ("└─ ", "   ") if is_last else ("├─ ", "│  ")
        yield from _render_tree(child, width, indent + branch, indent + continuation)
    for line in omissions:
        yield style_text(f"{indent}{'└─' if line is omissions[-1] else '├─'} {line}", "dim")


def _is_visible(row: Row, parent: Row, width: int | None) -> bool:
    if isinstance(row.item, entries.Intent):  # Shown only if the call was interrupted.
        later_rows = parent.children[parent.children.index(row) + 1 :]
        if later_rows:
            return isinstance(later_rows[0].item, entries.Decision)
        return not row.item.idempotent
    return width is None or not isinstance(row.item, entries.Setup)


def _format_row(row: Row, width: int | None) -> list[tuple[str, str]]:
    """Return the text, truncated to `width`, and the style of each line of `row`."""
    match item := row.item:
        case SessionInfo():
            usage = row.totals and row.totals.known_usage
            tokens = format_count(usage.total_tokens, "token") if usage else None
            counts = format_count(item.steps, "step"), tokens
            cost = format_cost(row.totals.cost) if row.totals else _INHERITED_TEXT
            totals = join_fields(row.status, *counts, cost, _format_ms(row))
            if item.parent:
                return [(join_fields(f"sub-agent {quote_name(item.agent)}", totals), "bold")]
            user = item.user and f"user {quote_name(item.user)}"
            names = quote_name(item.id), quote_name(item.agent), user
            return [(join_fields(*names, format_time(item.created), totals), "bold")]
        case Prompt():
            author = f" (sent by {quote_name(row.author)})" if row.author else ""
            text = f"{quote_name(item.source)}{author}: {truncate_line(item.text, width)}"
            labels = [quote_name(media.name) if media.name else media.type for media in item.media]
            return [(text + "".join(f" [{label}]" for label in labels), "green")]
        case Reply():
            thinking = item.thinking if width is None else ""
            text = truncate_line(item.text, width and width * (1 if item.calls else 4))
            figures = _format_figures(row)
            title = "assistant" if row.is_imported else format_step(row.step, item, figures)
            lines = [(title, "bold"), (thinking, "dim"), (text, "")]
            return [line for line in lines if line[0]]
        case Program():
            cost = format_cost(row.totals.cost) if row.totals else ""
            title = join_fields("program", item.status, format_count(item.call_count, "call"), cost)
            return [(title, "bold"), (format_source(item.source, width), "")]
        case Call() if any(_has_source(child, item) for child in row.children):
            return [(quote_name(item.name), "cyan")]
        case Call():
            session_count = sum(isinstance(child.item, SessionInfo) for child in row.children)
            cost = format_cost(row.totals.cost) if row.totals and session_count > 1 else ""
            return [(join_fields(format_call(item, width), cost), "cyan")]
        case ToolAttempt():
            error = truncate_line(item.error, width)
            return [(join_fields("failed try", _format_ms(row), error), "red")]
        case entries.Charge():
            label = f"step {row.step}, attempt {row.attempt}" if row.attempt else item.purpose
            status = "no stored reply" if row.status == "no_reply" else row.status
            fields = label or "billed with it", status, item.model, *_format_figures(row)
            text = join_fields(*fields, truncate_line(item.error, width))
            return [(text, "red" if item.error else "yellow")]
        case ToolResult():
            lines = [(format_result(item, width), "red" if _is_failure(item) else "")]
            return lines + [(text, "yellow") for text in [describe_truncation(item)] if text]
        case entries.Note():
            return [(format_note(item.name, item.data, width), "magenta")]
        case entries.Ended(reason="forked"):
            action = "run --session" if item.status == "done" else "resume or run --session"
            return [(join_fields("forked", f"continue it with {action}"), "dim")]
        case entries.Ended():
            message = append_hint(item.message or item.exception_text, item.reason)
            message = truncate_line(message, width)
            duration = format_duration(item.seconds) if item.seconds else None
            style = "red" if _is_failure(item) else "dim"
            status = f"prompt rejected, {item.status}" if item.session_status else item.status
            return [(join_fields(status, item.reason, duration, message), style)]
        case entries.Write():
            outcome = "unknown outcome" if item.status == "unknown" else "result withheld"
            call = format_call(item, width)
            return [(join_fields(f"unresolved write ({outcome})", item.id, call), "red")]
        case entries.Setup():
            tools = f"tools: {', '.join(item.tools) or 'none'}"
            return [(f"{tools}\ninstructions: {item.instructions or 'none'}", "dim")]
    return [(truncate_line(_describe_entry(item), width), "yellow")]


def _format_ms(row: Row) -> str | None:
    return None if row.ms is None else format_duration(row.ms / 1000)


def _format_figures(row: Row) -> list[str | None]:
    if not (totals := row.totals):
        return [_format_ms(row), _INHERITED_TEXT if row.is_inherited else None]
    estimate = "estimated" if totals.is_estimated else None
    usage = format_usage(totals.usage) if totals.known_usage else None
    return [_format_ms(row), usage, format_cost(totals.cost), estimate]


def _has_source(row: Row, call: Call) -> bool:
    """Return whether `row` is a program whose source is the only argument of `call`."""
    arguments = list((call.arguments or {}).values())
    return isinstance(row.item, Program) and arguments == [row.item.source]


def _describe_entry(entry: object) -> str:
    match entry:
        case entries.Pending():
            write_ids = ", ".join(entry.unknown_writes)
            return join_fields(
                f"pending ({entry.reason})",
                entry.id,
                write_ids and f"may repeat the write {write_ids}",
                entry.error and f"edit rejected: {entry.error}",
                ", ".join(entry.sources),
                f"defaults {format_json(entry.defaults)}" if entry.defaults else None,
            )
        case entries.Intent():
            return join_fields("started, with no result", entry.id)
        case entries.Resolved():
            return f"write {entry.write} resolved by {entry.by}"
        case entries.Decision():
            action = {"approve": "approved", "supply": "answered", "deny": "denied"}[entry.action]
            edit = None if entry.arguments is None else f"as {format_json(entry.arguments)}"
            details = entry.reason, edit, entry.covered_by and f"remembered as {entry.covered_by}"
            return join_fields(f"{action} by {entry.by}", format_time(entry.at), *details)
        case entries.RememberedApproval():
            scope = f"for {format_json(entry.scope)}" if entry.scope else "every call"
            return join_fields(f"approval remembered by {entry.by}", entry.tool, scope, entry.id)
        case entries.Revoked():
            return join_fields(f"approval revoked by {entry.by}", entry.id)
        case entries.Imported():
            return f"imported {format_count(len(entry.messages), 'message')}"
        case entries.Rewound():
            return join_fields(f"rewound by {entry.by}", format_time(entry.at))
        case entries.Tainted():
            return f"untrusted text from {entry.source}"
        case entries.Cleared():
            return join_fields(f"taint cleared by {entry.by}", entry.reason)
        case entries.Queued():
            return f"queued, from {entry.source}: {entry.text}"
        case entries.Compacted() if entry.refused:
            count = format_count(len(entry.refused), "message")
            return f"omitted content that the provider rejected: the files of {count}"
        case entries.Compacted() if not (entry.drop or entry.shown or entry.summary):
            return "omitted content that the provider rejected"
        case entries.Compacted():
            counts = f"{format_count(len(entry.drop), 'message')} dropped, {len(entry.shown)}"
            return join_fields(f"compacted: {counts} truncated", entry.summary)
        case entries.Started():
            return join_fields("resumed", format_time(entry.at))
    return type(entry).__name__.lower()
