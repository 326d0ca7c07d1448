"""A run as a stream of events, with backpressure. Closing the stream cancels the run."""

import asyncio
import threading
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Generator
from typing import Any

from loopwright.background import WAIT_INTERVAL_SECONDS, open_blocking_loop
from loopwright.events import Event, ResultEvent
from loopwright.result import Result

_open_streams: dict[str, tuple[EventQueue, asyncio.Task[Any]]] = {}


class EventQueue:
    """The events that the consumer has not read. The run waits for it between steps."""

    def __init__(self) -> None:
        self.buffer: deque[Event] = deque()
        self._consumer_future: asyncio.Future[None] | None = None
        self._drained_event = asyncio.Event()

    def put(self, event: Event) -> None:
        self.buffer.append(event)
        if self._consumer_future:
            self.wake_consumer()

    def wake_consumer(self, _: object = None) -> None:
        consumer_future, self._consumer_future = self._consumer_future, None
        if consumer_future and not consumer_future.done():
            consumer_future.set_result(None)

    async def wait_until_drained(self) -> None:
        if self.buffer:
            self._drained_event.clear()
            await self._drained_event.wait()

    async def wait_for_event(self) -> None:
        self._drained_event.set()
        self._consumer_future = asyncio.get_running_loop().create_future()
        await self._consumer_future


class _BlockingEventQueue(EventQueue):
    """The queue of a run on `loop`, which another thread reads directly."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__()
        self._loop = loop
        self._wakeup_event = threading.Event()
        self._waiter_count = 0

    def put(self, event: Event) -> None:
        self.buffer.append(event)
        if not self._wakeup_event.is_set():
            self._wakeup_event.set()

    def wake_consumer(self, _: object = None) -> None:
        self._wakeup_event.set()

    async def wait_until_drained(self) -> None:
        self._waiter_count += 1  # Before `buffer` is read, so that no wakeup is lost.
        try:
            while self.buffer:
                self._drained_event.clear()
                await self._drained_event.wait()
        finally:
            self._waiter_count -= 1

    def read_events(self, is_done: Callable[[], bool]) -> Generator[Event]:
        """Yield each event, blocking for the next one until `is_done` returns true."""
        buffer = self.buffer
        while True:
            self._wakeup_event.clear()
            was_done = is_done()
            while buffer:
                yield buffer[0]
                buffer.popleft()  # Until the consumer has handled it, the next step must not start.
            if was_done:
                return
            if self._waiter_count:
                self._loop.call_soon_threadsafe(self._drained_event.set)
            self._wakeup_event.wait(WAIT_INTERVAL_SECONDS)


def stream_events_sync(
    start_run: Callable[[EventQueue], Coroutine[Any, Any, Result[Any]]],
) -> Generator[Event]:
    """Run `start_run` on a background loop, and yield its events and then its result."""
    with open_blocking_loop() as background_loop:
        queue = _BlockingEventQueue(background_loop.loop)
        with background_loop.open_task(start_run(queue)) as future:
            future.add_done_callback(queue.wake_consumer)
            yield from queue.read_events(future.done)
    yield ResultEvent(future.result().result())


async def stream_events(
    start_run: Callable[[EventQueue], Awaitable[Result[Any]]], session: str | None
) -> AsyncGenerator[Event]:
    """Run `start_run` on `session` in a task, and yield its events and then its result."""
    queue = EventQueue()
    buffer = queue.buffer
    task = asyncio.ensure_future(start_run(queue))
    task.add_done_callback(queue.wake_consumer)
    if session and _open_streams.setdefault(session, (queue, task))[1] is task:
        task.add_done_callback(lambda _: _open_streams.pop(session))
    try:
        while buffer or not task.done():
            while buffer:
                yield buffer.popleft()
            if not task.done():
                await queue.wait_for_event()
        yield ResultEvent(task.result())
    finally:
        if task.cancel():
            await asyncio.wait([task])
        if not task.cancelled():
            task.exception()  # Retrieving it stops asyncio from logging it.


async def wait_for_abandoned_stream(session: str | None, own_queue: EventQueue | None) -> None:
    """Wait until a stream left by `break`, other than `own_queue`'s, has released `session`.

    Python closes such a generator a few iterations of the event loop later.
    """
    queue, task = _open_streams.get(session or "") or (own_queue, None)
    if task and queue is not own_queue and task.get_loop() is asyncio.get_running_loop():
        for _ in range(3):
            await asyncio.sleep(0)
        if task.cancelling():
            await asyncio.wait([task])
