"""The JSON API. A handler's annotations define its request and response schemas."""

import contextlib
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, Literal, get_type_hints
from urllib.parse import quote

import msgspec
import pydantic
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from loopwright.errors import Error
from loopwright.history.follower import Follower
from loopwright.history.fork import fork
from loopwright.history.transcript import find_parent_calls
from loopwright.journal.entries import RememberedApproval, Started, generate_id
from loopwright.journal.names import check_name, get_tenant, qualify_name
from loopwright.server import schemas
from loopwright.server.account import get_account
from loopwright.server.agui import run_agui
from loopwright.server.auth import Authenticator, authenticate_request
from loopwright.server.errors import RequestError, build_error_response
from loopwright.server.evaluations import get_evaluation, list_evaluations
from loopwright.server.media import get_media
from loopwright.server.model_input import get_model_input
from loopwright.server.pending_calls import get_call_context, list_pending, record_decisions
from loopwright.server.presenter import adapt_to_caller, convert_usage
from loopwright.server.request_context import RequestContext, StreamCursor
from loopwright.server.service import Service
from loopwright.server.streaming import (
    EventStream,
    count_subscriber,
    encode_batches,
    encode_frame,
    follow_session,
)
from loopwright.store import SessionInfo
from loopwright.threads import in_thread

type RunResponse = schemas.ResultEvent | schemas.RunAccepted | EventStream

_MAX_CHILD_SESSIONS = 1000


async def get_server_info(
    context: RequestContext, params: schemas.EmptyRequest
) -> schemas.ServerInfo:
    """Return the name of the served agent and the caller's identity."""
    agent, identity = await context.get_agent(), context.identity
    agent_name, can_decide = agent.name if agent else None, bool(identity.decides)
    permissions = identity.operator, can_decide
    return schemas.ServerInfo(agent_name, identity.user, *permissions, identity.tenant)


async def start_run(context: RequestContext, params: schemas.StartRequest) -> RunResponse:
    """Start a run. Requests with the same Idempotency-Key share one run."""
    idempotency_key = context.request.headers.get("idempotency-key")
    check_name("Idempotency-Key", idempotency_key)
    cursor = await context.start_run(params, idempotency_key, keep_pending=params.keep_pending)
    return await _build_run_response(context, cursor, params.mode)


async def resume_run(context: RequestContext, params: schemas.ResumeRequest) -> RunResponse:
    """Record any decisions on pending calls, and resume the run."""
    cursor = await context.resume_run(context.session_name, params)
    return await _build_run_response(context, cursor, params.mode)


async def _build_run_response(
    context: RequestContext, cursor: StreamCursor, mode: schemas.ResponseMode
) -> RunResponse:
    name = context.identity.localize_name(cursor.session)
    if mode == "background":
        return schemas.RunAccepted(name, cursor.after)
    batches = follow_session(context, cursor, single_run=True, only_results=mode != "stream")
    if mode == "stream":
        stream = EventStream(encode_batches(batches, b"id: %d\n\n" % cursor.after), context.service)
        stream.headers["Loopwright-Session"] = quote(name, safe="")
        return stream
    result = None
    with count_subscriber(context.service):
        if cursor.live_run:  # After a local run finishes, one journal read is sufficient.
            await cursor.live_run.finished_event.wait()
        async for batch in batches:
            if not batch and await context.request.is_disconnected():
                raise ClientDisconnect
            for _, event in batch:
                result = event if isinstance(event, schemas.ResultEvent) else result
    if result is None:
        message = f"This server is shutting down. Read session {name!r} from another."
        raise RequestError(503, "shutting_down", message)
    return result


async def stream_events(context: RequestContext, params: schemas.EventsQuery) -> EventStream:
    """Stream a session's events after Last-Event-ID, until a run's result."""
    service, last_id = context.service, context.request.headers.get("last-event-id")
    with _reject_invalid_input():
        start_index = msgspec.convert(last_id or params.after, schemas.Index, strict=False)
    service.check_not_draining()
    # A fleet accepts a run before its session exists.
    check_access = context.find_session if service.has_fleet else context.get_session
    await check_access(context.session_name)
    service.check_capacity()
    cursor = StreamCursor(context.qualify_session(context.session_name), start_index)
    batches = follow_session(context, cursor, single_run=False)
    prefix = encode_frame(None, schemas.RetryEvent()) if last_id else b""
    return EventStream(encode_batches(batches, prefix), service)


async def list_sessions(
    context: RequestContext, params: schemas.SessionsQuery
) -> list[SessionInfo]:
    """List sessions, most recently active first."""
    filters = msgspec.structs.asdict(params)
    filters["user"] = context.identity.build_user_filter(params.user)
    infos = await context.store.sessions(**filters, tenant=context.identity.tenant)
    return [adapt_to_caller(info, context.identity) for info in infos]


async def get_transcript(
    context: RequestContext, params: schemas.TranscriptQuery
) -> schemas.Transcript:
    """Return a session's stored events, pending calls, queued messages and child sessions."""
    store, identity = context.store, context.identity
    info = await context.get_session(context.session_name)
    presenter = await context.get_presenter(info.id)
    # The inbox is read first, so a message that moves to the journal meanwhile is not missed.
    messages = await context.read_queued_messages(context.session_name)
    follower = Follower(store, info.id, params.after)
    entries, state = await follower.read_entries(), follower.state
    all_events = (
        presenter.convert_entry(
            entry, follower, is_operator=identity.operator, max_chars=params.clip
        )
        for entry in entries
    )
    numbered_events = (
        schemas.NumberedEvent(follower.position, adapt_to_caller(event, identity))
        for event in all_events
        if event
    )
    events = await in_thread(lambda: list(islice(numbered_events, params.limit)))
    position = follower.position
    await in_thread(lambda: list(entries))  # Fold the entries after `limit` into `state`.
    children = []
    child_infos = await store.sessions(parent=info.id, limit=_MAX_CHILD_SESSIONS)
    if child_infos and await context.can_read_children(info.id, info.user):
        call_ids = find_parent_calls(state, [child.id for child in child_infos])
        children = [
            schemas.ChildSession(call_ids[child.id], adapt_to_caller(child, identity))
            for child in child_infos
        ]
    pending = [adapt_to_caller(call, identity) for call in state.pending]
    if pending and info.parent and state.run.started.is_program:
        # Decisions and new prompts are recorded only in the parent, until the program resumes.
        pending_ids = {call.id for call in (await store.state(info.parent)).pending}
        pending = [call for call in pending if call.id in pending_ids]
    if info.status == "running":  # A running write is journaled as interrupted until it returns.
        pending = [call for call in pending if call.reason != "interrupted"]
    return schemas.Transcript(
        adapt_to_caller(info, identity), events, position, pending, children, messages
    )


async def list_approvals(
    context: RequestContext, params: schemas.ApprovalsQuery
) -> list[RememberedApproval]:
    """List a session's remembered approvals, oldest first."""
    return await context.store.list_approvals((await context.get_session(params.session)).id)


async def revoke_approval(context: RequestContext, params: schemas.RevokeRequest) -> None:
    """Revoke a remembered approval, so that later calls are pending again."""
    session, identity = (await context.get_session(context.session_name)).id, context.identity
    if not identity.decides:
        message = f"User {identity.name!r} is not permitted to revoke approvals."
        raise RequestError(403, "forbidden", message)
    await context.store.revoke_approval(session, params.id, by=identity.name)


async def cancel_run(context: RequestContext, params: schemas.EmptyRequest) -> None:
    """Cancel the session's run in any process. If it is paused, cancel its pending calls."""
    await context.cancel_run(context.session_name)


async def send_message(context: RequestContext, params: schemas.MessageRequest) -> None:
    """Queue a message that the model receives at its next step."""
    session = await context.authorize_inbox(context.session_name)
    if not context.identity.operator:
        info = await context.find_session(context.session_name)
        if info and info.parent:  # The message would not pass the served agent's input guardrails.
            raise RequestError(403, "forbidden", "Only an operator can message a sub-agent.")
    key = context.request.headers.get("idempotency-key")
    await context.store.send(session, params.text, by=context.identity.name, key=key)


async def fork_session(context: RequestContext, params: schemas.ForkRequest) -> SessionInfo:
    """Copy a session up to `step`. The copy can be resumed or given a new prompt."""
    store, info = context.store, await context.get_session(context.session_name)
    await context.authorize_continuation(info.id)
    # A fork keeps budget overrides and resets usage, which multiplies a raised limit.
    if not context.identity.decides and any(
        type(entry) is Started and entry.limits for entry in await store.entries(info.id)
    ):
        message = f"Session {info.id!r} has a budget override, so only an approver can fork it."
        raise RequestError(403, "forbidden", message)
    copy_id = qualify_name(get_tenant(info.user), generate_id("fork"))
    await fork(store, info.id, step=params.step, into=copy_id)
    copy_info: SessionInfo = adapt_to_caller(await store.info(copy_id), context.identity)
    return copy_info


async def rewind_session(
    context: RequestContext, params: schemas.RewindRequest
) -> schemas.RemovedPrompt:
    """Remove the last turns from the model's view. Spend, taint and writes are not undone."""
    prompt = await context.rewind_session(context.session_name, params.turn_count)
    return schemas.RemovedPrompt(prompt.text, tuple(file for file in prompt.media if not file.url))


async def get_usage(context: RequestContext, params: schemas.UsageQuery) -> list[schemas.UsageRow]:
    """Report spend, grouped by any of day (UTC), user, model, pool and tenant."""
    group_by: list[Any] = list(dict.fromkeys(params.by.split(",")))
    identity, user = context.identity, context.identity.build_user_filter(params.user)
    rows = await context.store.usage(
        by=group_by, since=params.since, user=user, tenant=identity.tenant
    )
    localize = identity.localize_name
    return [
        schemas.UsageRow(
            *(row.day, localize(row.user), row.model, localize(row.pool), row.tenant),
            *(row.usd, row.estimated, row.requests, row.unpriced),
            tokens=convert_usage(row.usage),
        )
        for row in rows
    ]


@dataclass(frozen=True)
class Operation:
    """A `method` on `path`. `handler` receives the query of a GET or the JSON body of a POST.

    Attributes:
        id: The OpenAPI `operationId` and the route's name.
        header: The name of an optional request header that the handler reads.
    """

    id: str
    method: Literal["GET", "POST"]
    path: str
    handler: Callable[[RequestContext, Any], Awaitable[Any]]
    header: str = ""

    @cached_property
    def request_type(self) -> Any:
        return get_type_hints(self.handler)["params"]


OPERATIONS = [
    Operation("about", "GET", "/api/about", get_server_info),
    Operation("start", "POST", "/api/runs", start_run, "Idempotency-Key"),
    Operation("sessions", "GET", "/api/sessions", list_sessions),
    Operation("events", "GET", "/api/sessions/{session}/events", stream_events, "Last-Event-ID"),
    Operation("resume", "POST", "/api/sessions/{session}/resume", resume_run),
    Operation("decide", "POST", "/api/sessions/{session}/decisions", record_decisions),
    Operation("revoke", "POST", "/api/sessions/{session}/revoke", revoke_approval),
    Operation("cancel", "POST", "/api/sessions/{session}/cancel", cancel_run),
    Operation("send", "POST", "/api/sessions/{session}/messages", send_message, "Idempotency-Key"),
    Operation("fork", "POST", "/api/sessions/{session}/fork", fork_session),
    Operation("rewind", "POST", "/api/sessions/{session}/rewind", rewind_session),
    Operation("transcript", "GET", "/api/sessions/{session}", get_transcript),
    Operation("account", "GET", "/api/account", get_account),
    Operation("input", "GET", "/api/model-input", get_model_input),
    Operation("media", "GET", "/api/media", get_media),
    Operation("pending", "GET", "/api/pending", list_pending),
    Operation("call", "GET", "/api/pending/context", get_call_context),
    Operation("approvals", "GET", "/api/approvals", list_approvals),
    Operation("usage", "GET", "/api/usage", get_usage),
    Operation("evaluations", "GET", "/api/evaluations", list_evaluations),
    Operation("evaluation", "GET", "/api/evaluations/report", get_evaluation),
    Operation("run", "POST", "/ag-ui", run_agui),
]


def build_route(operation: Operation, service: Service, authenticator: Authenticator) -> Route:
    async def handle_request(request: Request) -> Response:
        try:
            identity = await authenticate_request(authenticator, request)
            with _reject_invalid_input():
                params = await _parse_request(operation, request)
            context = RequestContext(service, request, identity)
            if service.store is None:  # The first agent supplies the store.
                await context.get_agent()
            return build_response(await operation.handler(context, params))
        except ClientDisconnect:
            return Response(status_code=400)
        except Error as error:
            return build_error_response(error)

    path = operation.path.replace("{session}", "{session:path}")  # An id can contain a slash.
    return Route(path, handle_request, methods=[operation.method], name=operation.id)


@contextlib.contextmanager
def _reject_invalid_input() -> Iterator[None]:
    """Convert a decoding error to a 422. Its text is sent, so never wrap an application's hook."""
    try:
        yield
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RequestError(422, "invalid", f"The request is not valid: {error!s:.500}") from None


async def _parse_request(operation: Operation, request: Request) -> Any:
    if operation.method == "GET":
        return msgspec.convert(dict(request.query_params), operation.request_type, strict=False)
    body, content_type = await request.body(), request.headers.get("content-type", "")
    if body and content_type.partition(";")[0].strip().lower() != "application/json":
        raise RequestError(415, "not_json", "Send the body with 'Content-Type: application/json'.")
    try:
        if issubclass(operation.request_type, pydantic.BaseModel):
            return operation.request_type.model_validate_json(body)
        return msgspec.json.decode(body or b"{}", type=operation.request_type)
    except RecursionError:
        raise msgspec.DecodeError("the JSON is nested too deeply") from None
    except pydantic.ValidationError as error:
        first_error = error.errors()[0]
        json_path = ".".join(map(str, ("$", *first_error["loc"])))
        raise msgspec.DecodeError(f"{first_error['msg']} - at `{json_path}`") from None


def build_response(value: Any) -> Response:
    """Convert a handler's return `value` to a response."""
    if isinstance(value, Response):
        return value
    if value is None:
        return Response(status_code=204)
    status = 202 if isinstance(value, schemas.RunAccepted) else 200
    headers = {"Cache-Control": "no-store"}
    return Response(msgspec.json.encode(value), status, headers, "application/json")
