"""Thread primitives that keep blocking work off the event loop.

The standard executor is unsuitable: its size is fixed, so hung calls starve the others, and its
threads are joined at exit, so one hung call keeps the process alive.
"""

import asyncio
import contextlib
import contextvars
import importlib
import inspect
import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Hashable
from queue import Empty, SimpleQueue
from typing import Any

from loopwright.errors import ConfigError

type _Job = Callable[[], None]

_IDLE_TIMEOUT_SECONDS = 10
_preloaded_modules: set[str] = set()
_idle_queues: list[SimpleQueue[_Job]] = []
_fork_resettable: weakref.WeakSet[WorkerPool | KeyedSemaphore] = weakref.WeakSet()


def _reset_after_fork() -> None:
    """Discard the state of the parent's threads, which do not exist in a forked child."""
    _idle_queues.clear()
    for primitive in _fork_resettable:
        primitive.reset_state()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)


def check_native_threads() -> None:
    """Raise ConfigError if gevent has monkey-patched any module.

    Its threads are greenlets that cannot each run an event loop, and its queues and selectors fail
    across native threads, so runs would deadlock and leases would not be renewed.
    """
    gevent_monkey = sys.modules.get("gevent.monkey")
    if gevent_monkey and gevent_monkey.is_anything_patched():
        raise ConfigError(
            "loopwright needs native threads, but gevent has monkey-patched this process. "
            "Run agents in an unpatched process, such as gunicorn --worker-class gthread, celery "
            "--pool prefork or loopwright serve."
        )


def spawn(job: _Job) -> None:
    """Start `job` immediately on an idle daemon thread, or on a new one if none is idle."""
    try:
        queue = _idle_queues.pop()
    except IndexError:
        queue = SimpleQueue()
        threading.Thread(target=_run_jobs, args=(queue,), name="loopwright", daemon=True).start()
    queue.put(job)


def _run_jobs(queue: SimpleQueue[_Job]) -> None:
    while True:
        try:
            job = queue.get(timeout=_IDLE_TIMEOUT_SECONDS)
        except Empty:
            with contextlib.suppress(ValueError):  # spawn() took the queue during the timeout.
                _idle_queues.remove(queue)
                return _close_django_connections("close")
        else:
            job()
            del job
            _idle_queues.append(queue)


def in_thread[T](function: Callable[..., T], /, *args: Any) -> asyncio.Future[T]:
    """Call `function(*args)` on a thread, with the caller's context variables.

    Cancelling the returned future does not interrupt the call.
    """
    future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
    context = contextvars.copy_context()
    spawn(lambda: _call_into_future(future, context.run, _call_on_worker, function, *args))
    return future


def _call_on_worker[T](function: Callable[..., T], *args: Any) -> T:
    try:
        restore_django_locals()
        return function(*args)
    finally:
        _close_django_connections("close_if_unusable_or_obsolete")


def restore_django_locals() -> None:
    """Make the `asgiref.Local` values of the current context visible on this thread.

    They hold Django's active language and time zone, and are hidden from other threads until
    asgiref moves them, as `sync_to_async` does.
    """
    if restore_context := getattr(sys.modules.get("asgiref.sync"), "_restore_context", None):
        restore_context(contextvars.copy_context())


def _close_django_connections(method_name: str) -> None:
    """Call the method `method_name` of each database connection that Django opened on this thread.

    Django does that only for its own threads, after a request. Ours would keep broken connections,
    ignore `CONN_MAX_AGE`, and never return a connection to its pool.
    """
    connections: Any = getattr(sys.modules.get("django.db"), "connections", None)
    if connections and sys.modules["django.conf"].settings.configured:
        for connection in connections.all(initialized_only=True):
            with contextlib.suppress(Exception):  # It must not replace the outcome of a write.
                getattr(connection, method_name)()


def _call_into_future(
    future: asyncio.Future[Any], function: Callable[..., Any], *args: Any
) -> None:
    try:
        value = function(*args)
    except BaseException as error:
        settle(future, None, error)
    else:
        settle(future, value)


def settle(future: asyncio.Future[Any], value: Any, error: BaseException | None = None) -> None:
    """Resolve `future` from any thread with `value`, or with `error` if that is not None.

    Do nothing if the future is already done or its event loop is closed.
    """
    with contextlib.suppress(RuntimeError):
        future.get_loop().call_soon_threadsafe(_resolve_future, future, value, error)


def _resolve_future(future: asyncio.Future[Any], value: Any, error: BaseException | None) -> None:
    if future.done():
        return
    if error is None:
        future.set_result(value)
    else:  # A future rejects StopIteration, and would then never resolve.
        future.set_exception(RuntimeError(repr(error)) if type(error) is StopIteration else error)


async def preload_module(name: str) -> None:
    """Import the module `name` on a thread, so that a later `import` does not block the loop."""
    if name not in _preloaded_modules:  # `sys.modules` also lists a module that is still loading.
        await in_thread(importlib.import_module, name)
        _preloaded_modules.add(name)


def is_async(function: Callable[..., Any]) -> bool:
    """Return whether `function` is a coroutine function or has an async `__call__`."""
    call_method = type(function).__call__
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(call_method)


async def call(function: Callable[..., Any], /, *args: Any) -> Any:
    """Return `function(*args)`, awaited if it is async and run on a thread otherwise."""
    value = function(*args) if is_async(function) else await in_thread(function, *args)
    return await value if inspect.isawaitable(value) else value


class WorkerPool:
    """A FIFO queue of blocking jobs that at most `worker_count` threads execute."""

    def __init__(self, worker_count: int) -> None:
        self._worker_count = worker_count
        self.reset_state()
        _fork_resettable.add(self)

    def reset_state(self) -> None:
        self._idle_indexes = list(reversed(range(self._worker_count)))
        self._queue: deque[tuple[Callable[[int], Any], asyncio.Future[Any]]] = deque()
        self._lock = threading.Lock()

    @property
    def is_idle(self) -> bool:
        return len(self._idle_indexes) == self._worker_count

    def submit_job[T](self, job: Callable[[int], T]) -> asyncio.Future[T]:
        """Queue `job(worker_index)`. Concurrent jobs never receive the same index.

        The job runs even if the returned future is cancelled.
        """
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        with self._lock:
            self._queue.append((job, future))
            if not self._idle_indexes:
                return future
            worker_index = self._idle_indexes.pop()
        spawn(lambda: self._drain_queue(worker_index))
        return future

    def _drain_queue(self, worker_index: int) -> None:
        while True:
            with self._lock:
                if not self._queue:
                    return self._idle_indexes.append(worker_index)
                job, future = self._queue.popleft()
            _call_into_future(future, job, worker_index)


class KeyedSemaphore:
    """A FIFO semaphore with `size` permits for each key, shared by all event loops and threads.

    An unused key takes no memory. In a forked child, every permit is available.
    """

    def __init__(self, size: int = 1) -> None:
        self._size = size
        self.reset_state()
        _fork_resettable.add(self)

    def reset_state(self) -> None:
        self._lock = threading.Lock()
        self._acquired_counts: dict[Hashable, int] = {}
        self._waiters: dict[Hashable, dict[asyncio.Future[None], None]] = {}

    async def acquire(self, key: Hashable = None) -> None:
        """Wait for a permit for `key`."""
        with self._lock:
            acquired_count = self._acquired_counts.get(key, 0)
            if acquired_count < self._size:
                self._acquired_counts[key] = acquired_count + 1
                return
            waiter = asyncio.get_running_loop().create_future()
            queue = self._waiters.setdefault(key, {})
            queue[waiter] = None
        try:
            await waiter
        except asyncio.CancelledError:
            with self._lock:
                was_granted = waiter not in queue
                queue.pop(waiter, None)
            if was_granted:
                self.release(key)
            raise

    def release(self, key: Hashable = None) -> None:
        """Pass a permit for `key` to its first waiter, or free it. This is thread-safe."""
        with self._lock:
            queue = self._waiters.get(key)
            while queue:
                waiter = next(iter(queue))
                del queue[waiter]
                if not waiter.get_loop().is_closed():
                    settle(waiter, None)
                    return
            self._waiters.pop(key, None)
            # The key is absent if the permit was acquired before a fork.
            if (acquired_count := self._acquired_counts.pop(key, 1)) > 1:
                self._acquired_counts[key] = acquired_count - 1
