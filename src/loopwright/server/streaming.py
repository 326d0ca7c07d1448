"""Server-sent event streams, which merge a session's journal with the deltas of a local run."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Container, Iterator
from typing import Any

import msgspec
from starlette.requests import ClientDisconnect
from starlette.responses import StreamingResponse
from starlette.types import Message, Receive, Scope, Send

from loopwright import events
from loopwright.errors import Error, StoreError
from loopwright.history.follower import MIN_POLL_SECONDS, Follower, compute_poll_delay
from loopwright.journal.entries import Ended, Entry, Started
from loopwright.journal.state import RunState
from loopwright.messages import Prompt, Reply
from loopwright.result import NO_OUTPUT
from loopwright.server import schemas
from loopwright.server.errors import RequestError, convert_error
from loopwright.server.presenter import adapt_to_caller
from loopwright.server.request_context import RequestContext, StreamCursor
from loopwright.server.runner import LiveRunState, PartialReply
from loopwright.server.service import Service

type EventBatch = list[tuple[int | None, schemas.StreamEvent]]
"""Pairs of an id and an event. Only stored events have an id. An empty batch is a heartbeat."""

HEARTBEAT_FRAME = b": \n\n"

_MAX_BATCH_SIZE = 200
_LIVENESS_CHECK_SECONDS = 2.0
_SUPERSEDED_MESSAGE = "This run was interrupted, and the session has since received another prompt."


class DeltaTracker:
    """Track the deltas sent to one subscriber, so that they concatenate to the step's text."""

    def __init__(self) -> None:
        self._sent_progress: dict[str, events.ProgressEvent] = {}
        self._reset_reply(None)

    def _reset_reply(self, reply: PartialReply | None) -> None:
        self._reply = reply
        self._thinking_count = self._text_count = 0
        self._sent_output: events.PartialOutputEvent | None = None

    def read_deltas(
        self, live_run: LiveRunState, call_ids: Container[str]
    ) -> Iterator[schemas.StreamEvent]:
        """Yield the unsent deltas of `live_run`, and new progress of the calls in `call_ids`."""
        if reply := live_run.partial_reply:
            if reply is not self._reply:
                yield from self.discard_reply()
                self._reset_reply(reply)
            if thinking := "".join(reply.thinking[self._thinking_count :]):
                yield schemas.ThinkingDelta(thinking)
            if text := "".join(reply.text[self._text_count :]):
                yield schemas.TextDelta(text)
            self._thinking_count, self._text_count = len(reply.thinking), len(reply.text)
            if reply.output and reply.output is not self._sent_output:
                self._sent_output = reply.output
                yield schemas.PartialOutput(reply.output.output)
        progress = {id: event for id, event in live_run.progress.items() if id in call_ids}
        for call_id, event in progress.items():
            if event is not self._sent_progress.get(call_id):
                yield schemas.ProgressEvent(call_id, event.message, event.done, event.total)
        self._sent_progress = progress

    def complete_step(self, step: schemas.StepEvent, output: Any) -> Iterator[schemas.StreamEvent]:
        """Yield the unsent part of `step` and its `output`, after a retry if the rest differs."""
        reply = self._reply or PartialReply()
        sent_thinking = "".join(reply.thinking[: self._thinking_count])
        sent_text = "".join(reply.text[: self._text_count])
        if not (step.text.startswith(sent_text) and step.thinking.startswith(sent_thinking)):
            yield schemas.RetryEvent()
            sent_thinking = sent_text = ""
            self._sent_output = None
        if thinking := step.thinking.removeprefix(sent_thinking):
            yield schemas.ThinkingDelta(thinking)
        if text := step.text.removeprefix(sent_text):
            yield schemas.TextDelta(text)
        if output is not NO_OUTPUT and events.PartialOutputEvent(output) != self._sent_output:
            yield schemas.PartialOutput(output)
        self._reset_reply(None)

    def discard_reply(self) -> Iterator[schemas.StreamEvent]:
        """Yield a retry event if deltas were sent since the last step."""
        if self._reply:
            yield schemas.RetryEvent()
        self._reset_reply(None)


async def follow_session(
    context: RequestContext,
    cursor: StreamCursor,
    *,
    single_run: bool,
    only_results: bool = False,
    on_entry: Callable[[Entry], object] = lambda entry: None,
) -> AsyncGenerator[EventBatch]:
    """Yield the events after `cursor` for `context`, until the last entry read ends a run.

    With `single_run`, wait for the cursor's run even while it is queued, and omit other runs.
    Otherwise stop after one idle heartbeat interval, so that the stream cannot delay a shutdown.
    `on_entry` is called with each entry that is not omitted, whether or not it has an event.
    With `only_results`, no entry but the end of a run is converted to an event.
    """
    service, identity = context.service, context.identity
    presenter = await context.get_presenter(cursor.session)
    follower = Follower(context.store, cursor.session, cursor.after)
    tracker = DeltaTracker()
    own_run: RunState | None = None
    last_commit: tuple[LiveRunState, int] | None = None
    has_ended, idle_poll_count = False, 0
    last_send_time = liveness_check_time = time.monotonic()

    def convert_entry(entry: Entry) -> EventBatch:
        event = presenter.convert_entry(entry, follower, is_operator=identity.operator)
        event = adapt_to_caller(event, identity)
        deltas: EventBatch = []
        if isinstance(event, schemas.StepEvent) and isinstance(entry, Reply):
            output = presenter.decode_answer(entry)
            deltas = [(None, delta) for delta in tracker.complete_step(event, output)]
        elif isinstance(event, schemas.ResultEvent):
            deltas = [(None, delta) for delta in tracker.discard_reply()]
        return [*deltas, (follower.position, event)] if event else []

    while True:
        batch: EventBatch = []
        is_closed, live_run = service.is_closed, context.find_live_run(cursor.session)
        previous_position = follower.position
        # A local run announces its commits. For any other run, the store is polled.
        commit = (live_run, live_run.commit_count) if live_run else None
        if not live_run or commit != last_commit:
            last_commit, user = commit, msgspec.UNSET if live_run else identity.build_user_filter()
            for entry in await _limit_read(follower.read_entries(user=user), cursor.live_run):
                if not cursor.key:
                    own_run = own_run or follower.state.prompted_run
                elif type(entry) is Started and entry.key == cursor.key:
                    own_run = follower.run
                if single_run and follower.run is not own_run:
                    if not (own_run and type(entry) is Prompt):  # A rejected prompt is not stored.
                        continue
                    yield batch
                    if has_ended:
                        return
                    raise RequestError(409, "superseded", _SUPERSEDED_MESSAGE)
                has_ended = has_ended or type(entry) is Ended
                on_entry(entry)
                if not only_results or type(entry) is Ended:
                    batch += convert_entry(entry)
                if len(batch) >= _MAX_BATCH_SIZE:
                    yield batch
                    batch = []
        state = follower.state
        if has_ended and (own_run.ended if single_run and own_run else state.ended):
            if live_run:  # A resume would be rejected until the run releases its lease.
                await _wait_for_event(live_run.finished_event, MIN_POLL_SECONDS)
            yield batch
            return
        has_new_commit = live_run and commit != (live_run, live_run.commit_count)
        if has_new_commit or (live_run and live_run.finished_event.is_set()):
            if batch:  # Entries must precede later deltas.
                yield batch
            continue
        change_event, now = live_run.change_event if live_run else None, time.monotonic()
        if live_run:
            batch += [(None, delta) for delta in tracker.read_deltas(live_run, state.calls)]
        elif follower.position and not state.run.ended and now >= liveness_check_time:
            liveness_check_time = now + _LIVENESS_CHECK_SECONDS
            if await context.is_orphaned(cursor.session, follower.position):
                result = adapt_to_caller(presenter.build_result(follower, None), identity)
                yield [*batch, (None, result)]
                return
        if batch or now - last_send_time > service.heartbeat_interval:
            if not (batch or single_run or live_run) and (state.ended or not follower.position):
                return
            last_send_time = now
            yield batch
        if is_closed:
            return
        if change_event:
            await _wait_for_event(change_event, _LIVENESS_CHECK_SECONDS)
        else:
            idle_poll_count = idle_poll_count + 1 if follower.position == previous_position else 0
            await asyncio.sleep(compute_poll_delay(idle_poll_count))


async def _limit_read[T](read: Awaitable[T], live_run: LiveRunState | None) -> T:
    """Await `read`, but only briefly if the store did not respond to the end of `live_run`."""
    if not (live_run and live_run.writer and live_run.writer.has_timed_out):
        return await read
    try:
        return await asyncio.wait_for(read, _LIVENESS_CHECK_SECONDS)
    except TimeoutError:
        message = f"The store did not respond within {_LIVENESS_CHECK_SECONDS} s after the run."
        raise StoreError(message) from None


async def _wait_for_event(event: asyncio.Event, timeout: float) -> None:
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(event.wait(), timeout)


@contextlib.contextmanager
def count_subscriber(service: Service) -> Iterator[None]:
    """Count the current request against `service.max_subscribers` until the block exits."""
    service.subscriber_count += 1
    try:
        yield
    finally:
        service.subscriber_count -= 1


class EventStream(StreamingResponse):
    """An SSE response of `chunks`, closed if the client stalls for `service.send_timeout`."""

    media_type = "text/event-stream"

    def __init__(self, chunks: AsyncIterator[bytes], service: Service) -> None:
        super().__init__(chunks, headers={"Cache-Control": "no-store", "X-Accel-Buffering": "no"})
        self._service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_timeout(message: Message) -> None:
            async with asyncio.timeout(self._service.send_timeout):
                await send(message)

        with count_subscriber(self._service), contextlib.suppress(TimeoutError, ClientDisconnect):
            await super().__call__(scope, receive, send_with_timeout)


def encode_frame(event_id: int | None, event: schemas.StreamEvent | schemas.ErrorBody) -> bytes:
    event_name = str(event.__struct_config__.tag).encode()
    id_line = b"" if event_id is None else b"id: %d\n" % event_id
    return b"%bevent: %b\ndata: %b\n\n" % (id_line, event_name, msgspec.json.encode(event))


async def encode_batches(batches: AsyncIterator[EventBatch], prefix: bytes) -> AsyncIterator[bytes]:
    """Yield `prefix`, then one chunk of SSE frames for each of `batches`, until an error."""
    if prefix:
        yield prefix
    try:
        async for batch in batches:
            yield b"".join([encode_frame(id, event) for id, event in batch]) or HEARTBEAT_FRAME
    except Error as error:
        yield encode_frame(None, convert_error(error)[1])
