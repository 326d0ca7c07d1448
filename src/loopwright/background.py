"""Event loops on background threads, and resources that are bound to one event loop."""

import asyncio
import atexit
import concurrent.futures
import contextlib
import os
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Iterator
from contextvars import Context
from typing import Any

from loopwright.errors import ConfigError
from loopwright.threads import check_native_threads, restore_django_locals, settle

_SHUTDOWN_TIMEOUT_SECONDS = 5
_CANCEL_TIMEOUT_SECONDS = 10  # It exceeds the time that a tool and a store get to clean up.
_DEFAULT_LOOP_NAME = "loopwright-loop"

WAIT_INTERVAL_SECONDS = 1
"""On Windows, Ctrl-C interrupts only a wait that has a timeout."""


class BackgroundLoop:
    """An event loop that runs on a daemon thread called `name` until the process exits."""

    def __init__(self, name: str) -> None:
        self.pid = os.getpid()
        self._is_stopping = False
        self.loop = asyncio.new_event_loop()
        self.thread = threading.Thread(target=self._run_loop, name=name, daemon=True)
        self.thread.start()
        atexit.register(self.stop)

    def _run_loop(self) -> None:
        # Exiting the runner cancels the remaining tasks and closes pooled connections.
        with contextlib.suppress(RuntimeError), asyncio.Runner(loop_factory=lambda: self.loop):
            while not self._is_stopping:
                # The task delivers the exception to its caller. Other tasks still need the loop.
                with contextlib.suppress(SystemExit, KeyboardInterrupt):
                    self.loop.run_forever()

    def stop(self) -> None:
        """Stop the event loop and join its thread."""
        atexit.unregister(self.stop)
        if self.pid == os.getpid():
            self.loop.call_soon_threadsafe(self._stop_loop)
            self.thread.join(_SHUTDOWN_TIMEOUT_SECONDS)

    def _stop_loop(self) -> None:
        self._is_stopping = True
        self.loop.stop()

    def _schedule_task[T](
        self, coroutine: Coroutine[Any, Any, T], on_done: Callable[[asyncio.Task[T]], object]
    ) -> Callable[[], object]:
        """Run `coroutine` in the caller's context, then `on_done`. Return a cancel function."""
        tasks: list[asyncio.Task[T]] = []

        def start_task() -> None:
            restore_django_locals()
            tasks.append(self.loop.create_task(coroutine))
            tasks[0].add_done_callback(on_done)

        self.loop.call_soon_threadsafe(start_task)
        return lambda: self.loop.call_soon_threadsafe(lambda: tasks[0].cancel())

    @contextlib.contextmanager
    def open_task[T](
        self, coroutine: Coroutine[Any, Any, T]
    ) -> Iterator[concurrent.futures.Future[asyncio.Task[T]]]:
        """Run `coroutine` on this loop, and yield a future of its finished task.

        Leaving the block earlier cancels the task, and waits until it has ended.
        """
        future: concurrent.futures.Future[asyncio.Task[T]] = concurrent.futures.Future()
        cancel_task = self._schedule_task(coroutine, future.set_result)
        try:
            yield future
        finally:
            # A generator that is garbage-collected can get here on any thread, or after a fork.
            if not future.done() and self.thread.is_alive():
                cancel_task()
                if threading.current_thread() is not self.thread:
                    concurrent.futures.wait([future], _CANCEL_TIMEOUT_SECONDS)

    def block_on[T](self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run `coroutine` on this loop, and block the calling thread until it returns."""
        with self.open_task(coroutine) as future:
            while not future.done():
                with contextlib.suppress(TimeoutError):
                    future.result(WAIT_INTERVAL_SECONDS)
        return future.result().result()

    async def wait_for[T](self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run `coroutine` on this loop, and await its result from another loop."""
        future: asyncio.Future[asyncio.Task[T]] = asyncio.get_running_loop().create_future()

        def forward_result(task: asyncio.Task[T]) -> None:
            if not task.cancelled():
                task.exception()  # Mark it as retrieved, in case the caller was cancelled.
            settle(future, task)

        cancel_task = self._schedule_task(coroutine, forward_result)
        try:
            return (await future).result()
        except asyncio.CancelledError:
            cancel_task()
            raise


_loops_lock = threading.Lock()
_loops_by_name: dict[str, BackgroundLoop] = {}


def get_background_loop(name: str) -> BackgroundLoop:
    """Return this process's background loop called `name`, starting it on first use."""
    check_native_threads()
    with _loops_lock:
        if name not in _loops_by_name or _loops_by_name[name].pid != os.getpid():
            _loops_by_name[name] = BackgroundLoop(name)
        return _loops_by_name[name]


def open_blocking_loop() -> contextlib.AbstractContextManager[BackgroundLoop]:
    """Return the loop for a blocking caller. It is usually shared, to reuse connections."""
    shared_loop = get_background_loop(_DEFAULT_LOOP_NAME)
    if threading.current_thread().name != _DEFAULT_LOOP_NAME:
        return contextlib.nullcontext(shared_loop)
    return _open_nested_loop()  # The caller is an async tool, so it is blocking the shared loop.


@contextlib.contextmanager
def _open_nested_loop() -> Iterator[BackgroundLoop]:
    nested_loop = BackgroundLoop(_DEFAULT_LOOP_NAME)
    try:
        yield nested_loop
    finally:
        nested_loop.stop()


def block_on[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Run `coroutine` on a background loop, and block the calling thread until it returns."""
    try:
        loop_context = open_blocking_loop()
    except ConfigError:
        coroutine.close()
        raise
    with loop_context as loop:
        return loop.block_on(coroutine)


class PerLoop[T]:
    """One resource for each event loop, such as a connection pool. Instantiate it at module level.

    `open` creates it on first use in a loop, and `close` releases it when that loop shuts down.
    """

    def __init__(self, open: Callable[[], T], close: Callable[[T], Awaitable[object]]) -> None:
        self._open_resource = open
        self._close_resource = close
        self._resources: dict[asyncio.AbstractEventLoop, tuple[T, AsyncGenerator[None]]] = {}
        self._pid = os.getpid()
        atexit.register(self._close_at_exit)

    async def get(self) -> T:
        """Return the running loop's resource."""
        loop = asyncio.get_running_loop()
        if cache_entry := self._resources.get(loop):
            return cache_entry[0]
        self._close_orphaned_resources()
        resource = self._open_resource()
        finalizer = self._close_on_shutdown(loop, resource)
        self._resources[loop] = resource, finalizer
        await anext(finalizer)
        return resource

    async def _close_on_shutdown(
        self, loop: asyncio.AbstractEventLoop, resource: T
    ) -> AsyncGenerator[None]:
        # A loop has no shutdown hook, but it closes its suspended async generators.
        try:
            yield
        finally:
            self._resources.pop(loop, None)
            await self._close_resource(resource)

    def _close_orphaned_resources(self) -> None:
        """Release the resources of loops that were closed without `shutdown_asyncgens`."""
        for loop in list(self._resources):
            if loop.is_closed() and (cache_entry := self._resources.pop(loop, None)):
                # Without a loop, the finalizer runs only up to its first suspension.
                with contextlib.suppress(StopIteration, RuntimeError):
                    cache_entry[1].aclose().send(None)

    def _close_at_exit(self) -> None:
        if os.getpid() != self._pid:  # A forked child must not close its parent's sockets.
            return
        self._close_orphaned_resources()
        for loop, (_, finalizer) in list(self._resources.items()):
            if not loop.is_running():
                loop.run_until_complete(finalizer.aclose())


class DeadlineMonitor:
    """Expires each registered `asyncio.Timeout` of the running loop at its deadline.

    It uses one timer for all of them, because a request's deadline moves with every chunk and is
    rarely reached.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._deadlines: dict[asyncio.Timeout, float] = {}
        self._timer: asyncio.TimerHandle | None = None

    def set_deadline(self, timeout: asyncio.Timeout, deadline: float) -> None:
        """Expire `timeout` at the loop time `deadline`. Call `remove_deadline` before it exits."""
        self._deadlines[timeout] = deadline
        if self._timer is None or deadline < self._timer.when():
            if self._timer:
                self._timer.cancel()
            # The timer outlives the request, so it must not retain the caller's context.
            self._timer = self._loop.call_at(deadline, self._expire_timeouts, context=Context())

    def remove_deadline(self, timeout: asyncio.Timeout) -> None:
        self._deadlines.pop(timeout, None)

    def _expire_timeouts(self) -> None:
        deadlines, self._deadlines, self._timer = self._deadlines, {}, None
        now = self._loop.time()
        for timeout, deadline in deadlines.items():
            if deadline > now:
                self.set_deadline(timeout, deadline)
            elif not timeout.expired():
                timeout.reschedule(now)

    async def close(self) -> None:
        if self._timer:
            self._timer.cancel()
