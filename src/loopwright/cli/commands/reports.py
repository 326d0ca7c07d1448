"""`loopwright runs`, `pending` and `usage`."""

from collections import Counter
from datetime import UTC, datetime
from typing import Any, get_args

import click
import msgspec

from loopwright.batch import summarize_usage
from loopwright.cli.options import (
    NO_LIMIT,
    combine_decorators,
    get_default_store_path,
    json_option,
    omit_none,
    repeatable_option,
    timestamp_option,
)
from loopwright.cli.pending_calls import WarningFilter, format_pending_call
from loopwright.cli.rendering import (
    format_cost,
    format_count,
    format_time,
    join_fields,
    print_table,
    quote_name,
    truncate_line,
)
from loopwright.cli.session_lookup import Resolver, StoreLocation, add_store_options
from loopwright.cli.terminal import format_json, print_status, style_text
from loopwright.store import SessionInfo, SessionStatus, Store
from loopwright.store.spend import Grouping, Spend

_since_option = timestamp_option("--since", help="A start date, or an age such as 7d or 12h.")
_add_report_options = combine_decorators(
    click.option("--user", metavar="ID", help="Filter by user."), json_option, add_store_options
)


@click.command("runs")
@click.argument("search", nargs=-1)
@click.option("--name", help="Filter by agent name.")
@click.option("--status", type=click.Choice(get_args(SessionStatus), case_sensitive=False))
@_since_option
@click.option(
    "-n", "--limit", type=click.IntRange(0, NO_LIMIT), default=20, metavar="N", help="0 for all."
)
@_add_report_options
async def list_sessions(
    search: tuple[str, ...],
    name: str | None,
    since: float | None,
    limit: int,
    as_json: bool,
    resolver: Resolver,
    **filters: Any,
) -> None:
    """List the latest sessions.

    SEARCH is words from a session's prompts, answers and tool arguments, or part of its id, its
    user or its first prompt.
    """
    location = resolver.locate_store()
    filters = omit_none(agent=name, search=" ".join(search) or None, **filters)
    matches = await location.store.sessions(limit=limit + 1 if limit else NO_LIMIT, **filters)
    matches = [info for info in matches if info.updated >= (since or 0)]
    page = matches[: limit or None]
    # The status alone hides kept calls, because their run may be done.
    pending_counts = await _count_pending_calls(location.store, page)
    if as_json:
        rows = [
            msgspec.to_builtins(info) | {"pending_count": pending_counts[info.id]} for info in page
        ]
        click.echo(format_json(rows, indent=2))
    elif not page:
        is_filtered = since or any(filters.values())
        _print_empty_report("No sessions match" if is_filtered else "No sessions", location)
    else:
        _print_sessions(page, pending_counts)
        if len(matches) > len(page):
            print_status("There are more sessions. Pass -n 0 to list all.", "dim")


async def _count_pending_calls(store: Store, sessions: list[SessionInfo]) -> Counter[str]:
    """Count the pending calls in `store` by session, for at least `sessions`."""
    sql = "SELECT id FROM lw_sessions WHERE waiting > 0"
    rows = await store.database.read(lambda tx: tx.execute(sql).fetchall())
    ids = {row[0] for row in rows} & {info.id for info in sessions}
    return Counter({id: len(await store.pending(id)) for id in ids})


def _print_sessions(sessions: list[SessionInfo], pending_counts: Counter[str]) -> None:
    has_named_agent = any(info.agent != "agent" for info in sessions)
    rows = [
        (
            info.id,
            format_time(info.updated),
            _format_status(info),
            info.agent if has_named_agent else "",
            info.user or "",
            str(pending_counts[info.id] or ""),
            str(info.steps),
            "?" if info.cost is None else format_cost(info.cost),
            info.title,
        )
        for info in sessions
    ]
    headers = "SESSION", "UPDATED", "STATUS", "AGENT", "USER", "PENDING", "STEPS", "COST", "PROMPT"
    print_table(headers, rows, range(5, 8))


def _format_status(info: SessionInfo) -> str:
    if info.reason == "forked":
        return "forked" if info.status == "halted" else f"{info.status} (fork)"
    return f"{info.status} ({info.reason})" if info.reason else info.status


@click.command("pending")
@click.argument("session_id", required=False, metavar="[SESSION]")
@_add_report_options
async def list_pending_calls(
    session_id: str | None, as_json: bool, resolver: Resolver, **filters: Any
) -> None:
    """List the pending calls of SESSION, or of every session in the store.

    Arguments and previews are never truncated. Queued messages that the model has not received are
    listed too.
    """
    session = await resolver.find_session(session_id) if session_id else None
    location = session.location if session else resolver.locate_store()
    calls = await location.store.pending(session_id, limit=NO_LIMIT, **omit_none(**filters))
    inboxes = {id: await location.store.inbox(id) for id in {call.session for call in calls}}
    if as_json:
        rows = msgspec.to_builtins(calls)
        for row in rows:
            if messages := inboxes[row["session"]]:
                row["messages"] = [message._asdict() for message in messages]
        click.echo(format_json(rows, indent=2))
    elif not calls:
        _print_empty_report("Nothing is pending", None if session else location)
    else:
        warnings = WarningFilter()
        for call in calls:
            details = join_fields(call.reason, quote_name(call.session), format_time(call.at))
            header = f"{style_text(quote_name(call.id), 'bold')}  {style_text(details, 'dim')}"
            lines = [*format_pending_call(call), *warnings.format_warnings(call)]
            lines += [
                (f"Undelivered message from {quote_name(sender)}: {truncate_line(text, 1000)}", "")
                for _, sender, text in inboxes[call.session]
            ]
            click.echo("\n  ".join([header, *(style_text(*line) for line in lines)]) + "\n")
        commands = [
            ("answer", "ID", "TEXT") if call.needs_result else ("approve", "ID") for call in calls
        ]
        hints = (
            location.format_command(*argv) for argv in dict.fromkeys([*commands, ("deny", "ID")])
        )
        print_status(f"Decide with: {', or: '.join(hints)}", "dim")


@click.command("approvals")
@click.argument("session_id", required=False, metavar="[SESSION]")
@json_option
@add_store_options
async def list_approvals(session_id: str | None, as_json: bool, resolver: Resolver) -> None:
    """List the remembered approvals of SESSION, or of your latest session."""
    session = await resolver.find_session(session_id)
    approvals = await session.location.store.list_approvals(session.id)
    if as_json:
        click.echo(format_json(approvals, indent=2))
    elif not approvals:
        print_status("No approval is remembered.")
    else:
        for item in approvals:  # A table would truncate a scope.
            scope = f"for {format_json(item.scope)}" if item.scope else "every call"
            names = quote_name(item.tool), scope, f"agent {quote_name(item.agent)}"
            details = join_fields(*names, f"by {quote_name(item.by)}", format_time(item.at))
            click.echo(f"{style_text(quote_name(item.id), 'bold')}  {style_text(details)}")
        command = session.location.format_command("revoke", session.id, "ID")
        print_status(f"Revoke with: {command}", "dim")


def _parse_groupings(ctx: click.Context, param: click.Parameter, values: list[str]) -> list[Any]:
    choice = click.Choice(get_args(Grouping), case_sensitive=False)
    keys = [choice.convert(key.strip(), param, ctx) for text in values for key in text.split(",")]
    return [*dict.fromkeys(keys)] or ["day", "user", "model"]


@click.command("usage")
@repeatable_option(
    "--by",
    metavar="USER,MODEL,DAY",
    callback=_parse_groupings,
    help="Grouping keys. Defaults to all.",
)
@_since_option
@_add_report_options
async def report_usage(
    by: list[Grouping], user: str | None, since: float | None, as_json: bool, resolver: Resolver
) -> None:
    """Report tokens and spend. Days are whole UTC days.

    A program's calls add no steps or requests.
    """
    start_date = None if since is None else datetime.fromtimestamp(since, UTC).date()
    location = resolver.locate_store()
    report = await location.store.usage(by=by, since=start_date, **omit_none(user=user))
    if as_json:
        click.echo(format_json([_serialize_spend(spend, by) for spend in report], indent=2))
    elif not report:
        _print_empty_report("No usage", location)
    else:
        _print_usage(report, by)


def _print_usage(report: list[Spend], keys: list[Grouping]) -> None:
    rows = [[getattr(row, key) or "-" for key in keys] + _format_totals([row]) for row in report]
    if len(rows) > 1:
        rows.append(["total", *[""] * (len(keys) - 1), *_format_totals(report)])
    headers = [*map(str.upper, keys), "REQUESTS", "INPUT", "CACHED", "OUTPUT", "COST"]
    print_table(headers, rows, range(len(keys), len(headers)))
    if unpriced_count := sum(spend.unpriced for spend in report):
        requests = format_count(unpriced_count, "request")
        print_status(f"+ The cost excludes {requests} of unknown price.")
    if usd := sum(spend.estimated for spend in report):
        print_status(f"{format_cost(usd)} is estimated, for attempts that reported no usage.")


def _format_totals(report: list[Spend]) -> list[str]:
    usage = sum((spend.usage for spend in report[1:]), report[0].usage)
    request_count = sum(spend.requests for spend in report)
    counts = request_count, usage.input_tokens, usage.cache_read, usage.output
    cost = format_cost(sum(spend.usd for spend in report))
    suffix = "+" if any(spend.unpriced for spend in report) else ""
    return [*(f"{count:,}" for count in counts), cost + suffix]


def _serialize_spend(spend: Spend, keys: list[Grouping]) -> dict[str, Any]:
    return {
        **{key: getattr(spend, key) or None for key in keys},
        "requests": spend.requests,
        "usage": summarize_usage(spend.usage),
        "cost": round(spend.usd, 9),
        "estimated": round(spend.estimated, 9),
        "unpriced": spend.unpriced,
    }


def _print_empty_report(message: str, location: StoreLocation | None) -> None:
    """Print `message`, with the store's path if `location` is the default store."""
    if location and location.kind == "usual":
        message += f" in {get_default_store_path()}. For another store, pass --agent or --store"
    print_status(f"{message}.")
