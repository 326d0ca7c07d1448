"""The commands that continue or control a session, and those that decide its pending calls."""

from typing import Any

import click
import msgspec

from loopwright.cli.input import read_prompt
from loopwright.cli.interactive_run import add_run_options, open_run
from loopwright.cli.options import by_option, combine_decorators, repeatable_option
from loopwright.cli.rendering import format_count, print_removed_turns, quote_name
from loopwright.cli.session_lookup import Resolver, Session, add_store_options
from loopwright.cli.terminal import ExitCode, print_status
from loopwright.errors import ConfigError, ToolError
from loopwright.store import Store

_ids_argument = click.argument("ids", nargs=-1, required=True, metavar="ID...")
_add_decision_options = combine_decorators(
    click.option("--record-only", is_flag=True, help="Do not continue the run."),
    by_option,
    add_run_options,
)
_add_control_options = combine_decorators(
    click.argument("session_id", metavar="SESSION"), by_option, add_store_options
)


@click.command("resume")
@click.argument("session_id", required=False, metavar="[SESSION]")
@add_run_options
async def resume_session(session_id: str | None, resolver: Resolver, **flags: Any) -> int:
    """Continue SESSION, or your latest session, after a pause, a halt or a crash.

    Completed steps are not repeated or billed again. The session's options are saved, so pass only
    those that change, such as a larger --steps or --usd.

    --store is not saved. Another -m drops the saved --base-url and -o, and another agent drops
    every saved option. Limits such as --steps stay with the run, in any program, until a resume
    replaces them. A run that your own program started with deps needs --deps if an open call takes
    ctx.
    """
    async with open_run(await resolver.find_session(session_id), **flags) as run:
        return await run.resume_session()


@click.command("rewind")
@click.argument("session_id", metavar="SESSION")
@click.option(
    "-n",
    "--turns",
    "turn_count",
    type=click.IntRange(1),
    default=1,
    metavar="N",
    help="The number of prompts to remove (default 1).",
)
@click.option("--regenerate", is_flag=True, help="Then send the first removed prompt again.")
@by_option
@add_run_options
async def rewind_session(
    session_id: str,
    turn_count: int,
    regenerate: bool,
    by: str | None,
    resolver: Resolver,
    **flags: Any,
) -> int:
    """Remove the last prompt of SESSION and its reply. Spend, taint and writes are not undone.

    Pending calls of the removed turns are closed, and the model is told of their writes. To edit a
    prompt, rewind and then send the new one with `run --session`.
    """
    session = await resolver.find_session(session_id)
    if regenerate:
        async with open_run(session, **flags) as run:
            return await run.regenerate_answer(turn_count, by)
    print_removed_turns(await session.location.store.rewind(session.id, turn_count, by=by))
    return ExitCode.DONE


@click.command("approve")
@_ids_argument
@click.option("--arguments", metavar="JSON", help="Run the call with these arguments instead.")
@click.option("--result", metavar="TEXT", help="Record this result without running the call.")
@click.option("--remember", is_flag=True, help="Also approve the session's later calls like these.")
@_add_decision_options
async def approve_calls(
    ids: tuple[str, ...], arguments: str | None, result: str | None, remember: bool, **flags: Any
) -> int:
    """Approve pending calls of one session, and continue its run.

    The run continues if its options are saved or --agent is passed. Otherwise the next resume, in
    any process, applies the decision. If --arguments is invalid, the call stays pending under the
    same ID, and the command asks again or exits with code 3.
    """
    override_count = (arguments is not None) + (result is not None)
    if override_count > 1 or (override_count and len(ids) > 1):
        raise click.UsageError("Pass either --arguments or --result, with exactly one ID.")
    if remember and result is not None:
        raise click.UsageError("--result does not approve the call, so omit --remember.")
    if result is not None:
        return await _apply_decisions(ids, {"results": {ids[0]: result}}, **flags)
    try:
        edit = None if arguments is None else msgspec.json.decode(arguments, type=dict[str, Any])
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise click.UsageError(f"--arguments must be a JSON object: {error}") from None
    decisions = {"approve": dict.fromkeys(ids, edit), "remember": remember}
    return await _apply_decisions(ids, decisions, **flags)


@click.command("deny")
@_ids_argument
@click.option("--reason", metavar="TEXT", help="The reason to send to the model.")
@_add_decision_options
async def deny_calls(ids: tuple[str, ...], reason: str | None, **flags: Any) -> int:
    """Deny pending calls of one session, and continue its run."""
    return await _apply_decisions(ids, {"deny": dict.fromkeys(ids, reason)}, **flags)


@click.command("answer")
@click.argument("pending_id", metavar="ID")
@click.argument("text", required=False)
@repeatable_option(
    "-a", "--attach", "attachments", metavar="FILE", help="A file to send with TEXT."
)
@click.option("--error", "is_error", is_flag=True, help="The call failed, and TEXT is the error.")
@_add_decision_options
async def answer_call(
    pending_id: str, text: str | None, attachments: tuple[str, ...], is_error: bool, **flags: Any
) -> int:
    """Supply TEXT, or piped input, as the result of a question or an external call.

    TEXT is literal, so pass the words of a choice and not its number. The run continues as it does
    after `approve`. Such a call can be denied, but not approved.
    """
    if is_error and attachments:
        raise click.UsageError("--error takes only TEXT, so omit --attach.")
    if not (parts := read_prompt(text, attachments)):
        raise click.UsageError("Pass the result as TEXT, with --attach or on standard input.")
    text = "\n\n".join(part for part in parts if isinstance(part, str))
    media = [part for part in parts if not isinstance(part, str)]
    content = [*filter(None, [text]), *media] if media else text
    result = ToolError(text) if is_error else content
    decisions = {"results": {pending_id: result}}
    return await _apply_decisions((pending_id,), decisions, is_answer=True, **flags)


async def _apply_decisions(
    ids: tuple[str, ...],
    decisions: dict[str, Any],
    *,
    is_answer: bool = False,
    record_only: bool,
    by: str | None,
    resolver: Resolver,
    **flags: Any,
) -> int:
    session = await resolver.find_pending_session(ids)
    for call in session.state.pending if session.state else ():
        if call.needs_result and call.id in decisions.get("approve", ()):
            command = session.location.format_command("answer", call.id, "TEXT")
            raise ConfigError(f"{call.id} needs a result, so it cannot be approved. Use: {command}")
        if is_answer and call.id in ids and not call.needs_result:
            command = session.location.format_command("approve", call.id)
            raise ConfigError(f"{call.id} needs approval, so it cannot be answered. Use: {command}")
        if decisions.get("remember") and call.id in ids and call.remember_scope is None:
            print_status(f"{call.id} cannot be remembered, so it is approved once.", "yellow")
    if session.is_agent_known and not record_only:
        async with open_run(session, **flags) as run:
            return await run.resume_session(by=by, **decisions)

    remaining_calls = await session.location.store.decide(session.id, by=by, **decisions)
    call_count = format_count(len(remaining_calls), "call")
    detail = f", with {call_count} still pending" if remaining_calls else ""
    if await _has_fleet_job(session.location.store, session.id):
        print_status(f"Recorded{detail}. The fleet's workers will continue the run.")
    else:
        reference = session.options.agent or "FILE.py:NAME"
        agent_flag = () if session.saved_options else ("--agent", reference)
        command = session.location.format_command("resume", session.id, *agent_flag)
        print_status(f"Recorded{detail}. To continue: {command}")
    return ExitCode.DONE


async def _has_fleet_job(store: Store, session_id: str) -> bool:
    """Query `store` directly for `session_id`, because `loopwright.temporal` needs its extra."""
    sql = "SELECT 1 FROM lw_jobs JOIN lw_sessions ON num = session WHERE id = ?"
    return await store.database.read(
        lambda tx: tx.has_table("lw_jobs") and bool(tx.execute(sql, (session_id,)).fetchone())
    )


@click.command("send")
@_add_control_options
@click.argument("message", required=False)
async def send_message(
    session_id: str, message: str | None, by: str | None, resolver: Resolver
) -> None:
    """Queue MESSAGE, or piped input, for the next step of SESSION."""
    text = message or "".join(map(str, read_prompt(None)))
    store = (await resolver.find_session(session_id)).location.store
    await store.send(session_id, text, by=by)
    if (await store.info(session_id)).status == "running":
        print_status("Sent.")
    else:
        print_status("Sent. The session is not running, so its next run will receive the message.")


@click.command("cancel")
@_add_control_options
async def cancel_run(session_id: str, by: str | None, resolver: Resolver) -> None:
    """Cancel the run of SESSION in any process. If it is paused, cancel its pending calls."""
    # A run that is queued for a fleet may have no session yet.
    session = await resolver.find_or_create_session(session_id)
    store = session.location.store
    initial_info = session.state and await store.info(session_id)
    has_job = await _has_fleet_job(store, session_id)
    await store.cancel(session_id, by=by)
    info = await store.info(session_id) if initial_info or not has_job else None
    if info and info.status == "running":
        print_status("Cancellation was requested. The run has not stopped yet.")
    elif has_job or info is None:  # A worker records the cancellation of a queued job.
        print_status("Cancelled.")
    elif initial_info and (initial_info.status, initial_info.length) == (info.status, info.length):
        print_status(f"Nothing to cancel: the session is {info.status}.")
    elif info.status == "halted":
        print_status("Cancelled.")
    else:
        print_status(f"The run ended before the cancellation: {info.status}.")


@click.command("resolve")
@_add_control_options
@click.argument("write_id")
async def resolve_write(session_id: str, write_id: str, by: str | None, resolver: Resolver) -> None:
    """Record that you checked the unknown outcome of WRITE_ID, so that it pauses no later call.

    `loopwright show SESSION` lists the unresolved writes. A call that is already pending still
    needs a decision.
    """
    session = await resolver.find_session(session_id)
    await session.location.store.resolve_write(session_id, write_id, by=by)
    print_status("Resolved.")
    _print_pending_hint(session)


@click.command("revoke")
@_add_control_options
@click.argument("approval_id", metavar="ID")
async def revoke_approval(
    session_id: str, approval_id: str, by: str | None, resolver: Resolver
) -> None:
    """Revoke the remembered approval ID of SESSION. `loopwright approvals SESSION` lists them."""
    session = await resolver.find_session(session_id)
    await session.location.store.revoke_approval(session.id, approval_id, by=by)
    print_status("Revoked.")


@click.command("clear-taint")
@click.option("--reason", default="", metavar="TEXT", help="The reason to record in the journal.")
@_add_control_options
async def clear_taint(session_id: str, reason: str, by: str | None, resolver: Resolver) -> None:
    """Mark all text that SESSION has read as trusted, so that taint no longer pauses its writes."""
    session = await resolver.find_session(session_id)
    if not (session.state and session.state.taint):
        print_status("The session is not tainted.")
        return
    await session.location.store.clear_taint(session_id, by=by, reason=reason)
    print_status(f"Cleared the taint from {', '.join(map(quote_name, session.state.taint))}.")
    _print_pending_hint(session)


def _print_pending_hint(session: Session) -> None:
    if session.state and session.state.pending:
        command = session.location.format_command("pending", session.id)
        print_status(f"Earlier calls are still pending: {command}")
