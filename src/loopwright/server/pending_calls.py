"""The endpoints that list pending calls, describe one for its approver, and record decisions."""

from functools import partial
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from loopwright.errors import NotPending
from loopwright.journal.database import Transaction
from loopwright.journal.decisions import build_decisions, check_decisions, mask_decisions
from loopwright.journal.entries import Decision, Entry, RememberedApproval
from loopwright.messages import Pending
from loopwright.server import schemas
from loopwright.server.argument_fields import ArgumentField, build_fields, find_edit_error
from loopwright.server.auth import Identity
from loopwright.server.call_history import (
    CallHistory,
    CallTracker,
    build_call_history,
    load_tracker,
    track_call,
)
from loopwright.server.presenter import adapt_to_caller
from loopwright.server.request_context import RequestContext, compute_digest
from loopwright.store import SessionInfo
from loopwright.store.entry_rows import read_entries
from loopwright.store.sessions import PendingCallCache, list_descendants, list_waiting_sessions
from loopwright.threads import in_thread

_MAX_CALL_SESSIONS = 50
_MAX_SOURCE_SESSIONS = 10


class PendingQuery(schemas.RequestBody, frozen=True):
    limit: Annotated[schemas.PageSize, Meta(description="The maximum number of sessions.")] = 100
    before: Annotated[float, Meta(ge=0, description="The last `updated` received.")] | None = None
    include_running: Annotated[
        bool, Meta(description="Prepend the pending calls of the latest `limit` running sessions.")
    ] = False


class PendingCall(Pending, frozen=True, tag="pending"):
    """A call that needs a decision, with its session's queued `messages` if there are any.

    Its session was last active at time `updated`, and accepts no decision while it `is_running`.
    """

    messages: tuple[schemas.QueuedMessage, ...] = ()
    updated: float = 0.0
    is_running: bool = False


class CallQuery(schemas.RequestBody, frozen=True):
    session: Annotated[str, Meta(min_length=1)]
    id: Annotated[schemas.Name, Meta(description="The id under which the call is or was pending.")]
    version: Annotated[str, Meta(description="Respond with a 204 if this is current.")] = ""


class CallContext(msgspec.Struct, frozen=True):
    """A `call` with its `history`, and its `session`'s queued `messages` and `approvals`.

    `fields` describe a form for its arguments, and are empty unless the caller can decide.
    """

    call: Pending
    session: SessionInfo
    history: CallHistory
    messages: tuple[schemas.QueuedMessage, ...]
    approvals: list[RememberedApproval]
    fields: list[ArgumentField]
    version: str


type CallResponse = CallContext | None


async def list_pending(context: RequestContext, params: PendingQuery) -> list[PendingCall]:
    """List the calls that need a decision, most recently active session first."""
    identity, cache = context.identity, context.service.pending_call_cache
    page = await context.store.database.read(lambda tx: _read_page(tx, params, identity, cache))
    items = []
    for info, calls in page:
        messages = await context.read_queued_messages(identity.localize_name(info.id))
        items += [
            PendingCall(
                **msgspec.structs.asdict(adapt_to_caller(call, identity)),
                messages=messages,
                updated=info.updated,
                is_running=info.status == "running",
            )
            for call in calls
        ]
    return items


def _read_page(
    tx: Transaction, params: PendingQuery, identity: Identity, cache: PendingCallCache
) -> list[tuple[SessionInfo, list[Pending]]]:
    """Read in `tx` the sessions of `identity` that `params` selects, with calls from `cache`."""

    def read_batch(conditions: dict[str, Any]) -> list[tuple[SessionInfo, list[Pending]]]:
        user = identity.build_user_filter()
        infos = list_waiting_sessions(tx, conditions, user, params.limit, identity.tenant)
        return [(info, cache.load_calls(tx, info)) for info in infos]

    page: list[tuple[SessionInfo, list[Pending]]] = []
    before = params.before
    # A crashed session is a candidate even with no pending call, and must not shorten the page.
    while remaining_count := params.limit - len(page):
        batch = read_batch({"live_status <> ?": "running", "updated < ?": before})
        page += [(info, calls) for info, calls in batch if calls][:remaining_count]
        if len(batch) < params.limit:
            break
        before = batch[-1][0].updated
    if not params.include_running:
        return page
    running_sessions = [  # A running write is journaled as interrupted until it returns.
        (info, undecided_calls)
        for info, calls in read_batch({"live_status = ?": "running"})
        if (undecided_calls := [call for call in calls if call.reason != "interrupted"])
    ]
    return running_sessions + page


async def get_call_context(context: RequestContext, params: CallQuery) -> CallResponse:
    """Return what led to a call that is or was pending, and any decision and result."""
    identity, info = context.identity, await context.get_session(params.session)
    # The inbox is read first, so a message that moves to the journal meanwhile is not missed.
    messages = await context.read_queued_messages(params.session)
    if (version := compute_digest(info, messages)) == params.version:
        return None
    tracker = await load_tracker(context.store, info.id, params.id)
    if (call := tracker.pending) is None:
        raise NotPending(f"Session {params.session!r} has no call with the id {params.id!r}.")
    descendants = []
    if (call.is_nested or call.sources) and await context.can_read_children(info.id, info.user):
        journals = await context.store.database.read(
            partial(_read_descendants, call=call, tracker=tracker)
        )
        descendants = [await in_thread(track_call, *journal, params.id) for journal in journals]
    history = await in_thread(build_call_history, call, tracker, descendants, identity)
    fields = build_fields(call) if identity.decides else []
    approvals = list(tracker.state.remembered_approvals.values())
    call, info = adapt_to_caller(call, identity), adapt_to_caller(info, identity)
    return CallContext(call, info, history, messages, approvals, fields, version)


def _read_descendants(
    tx: Transaction, call: Pending, tracker: CallTracker
) -> list[tuple[str, list[Entry]]]:
    """Read in `tx` the journals below `tracker`'s session that may hold `call` or its sources."""
    rows = list_descendants(tx, [tracker.state.session])
    own_rows = [row for row in rows if row[1].startswith(tracker.child_prefix)]
    source_rows = rows[-_MAX_SOURCE_SESSIONS:] if call.sources else []
    selected_rows = dict.fromkeys([*own_rows[-_MAX_CALL_SESSIONS:], *source_rows])
    return [(session, read_entries(tx, number)) for number, session, *_ in selected_rows]


async def record_decisions(
    context: RequestContext, params: schemas.DecisionsRequest
) -> list[Pending]:
    """Record decisions without resuming the run. Return the calls that are still pending.

    After an edit that violates its schema, a call stays pending and has an `error`.
    """
    session = (await context.get_session(context.session_name)).id
    decisions = build_decisions(**await context.authorize_decisions(session, params))
    async with context.store.edit(session) as writer:
        check_decisions(writer.state, decisions)
        decisions = await in_thread(mask_decisions, writer.state, decisions)
        rejected_calls = await in_thread(_list_rejected_edits, writer.state.pending, decisions)
        writer.extend([*decisions, *rejected_calls])
    return [adapt_to_caller(call, context.identity) for call in writer.state.pending]


def _list_rejected_edits(calls: list[Pending], decisions: list[Decision]) -> list[Pending]:
    """Return each of `calls` that has an invalid edit in `decisions`, with its `error`."""
    edits = {item.id: item.arguments for item in decisions if item.arguments is not None}
    return [
        msgspec.structs.replace(call, error=error)
        for call in calls
        if call.id in edits and (error := find_edit_error(call, edits[call.id]))
    ]
