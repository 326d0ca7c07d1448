"""An activity's heartbeats, which a thread sends while a tool blocks the worker's event loop."""

import asyncio
import concurrent.futures
import logging
import time
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from temporalio import activity

from loopwright.background import get_background_loop
from loopwright.errors import Error
from loopwright.store import leases
from loopwright.store.writer import JournalWriter, on_writer_open

log = logging.getLogger("loopwright")

INTERVAL_SECONDS = 2.0


class Heartbeat:
    """The heartbeats of the current activity, which survive `max_blocked_seconds` without `send`.

    After that, they stop and the activity's leases expire, so that another worker can take over.
    """

    def __init__(self, max_blocked_seconds: float) -> None:
        self._max_blocked_seconds = max_blocked_seconds
        self._last_send_time = time.monotonic()
        self._writers: list[JournalWriter] = []

    def send(self) -> None:
        """Send a heartbeat. Call this from the worker's event loop every `INTERVAL_SECONDS`."""
        self._last_send_time = time.monotonic()
        activity.heartbeat()

    async def run_monitored[T](self, operation: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Return the result of `operation`, and monitor the event loop from a thread meanwhile."""
        on_writer_open.set(self._add_writer)
        completion: concurrent.futures.Future[None] = concurrent.futures.Future()
        # The monitor inherits this context, in which `activity.heartbeat` finds the activity.
        monitor_loop = get_background_loop("loopwright-heartbeat").loop
        monitor = asyncio.run_coroutine_threadsafe(self._monitor_loop(completion), monitor_loop)
        try:
            return await operation()
        finally:
            completion.set_result(None)
            # The SDK awaits its last heartbeat task, which fails if it is pending on another loop.
            await asyncio.wrap_future(monitor)

    def _add_writer(self, writer: JournalWriter) -> None:
        self._writers = [*(other for other in self._writers if other.is_open), writer]

    async def _monitor_loop(self, completion: concurrent.futures.Future[None]) -> None:
        waiter, expired_send_time = asyncio.wrap_future(completion), None
        while not (await asyncio.wait([waiter], timeout=INTERVAL_SECONDS))[0]:
            send_time = self._last_send_time
            blocked_seconds = time.monotonic() - send_time - INTERVAL_SECONDS
            if blocked_seconds > self._max_blocked_seconds:
                if send_time != expired_send_time and await self._expire_leases():
                    expired_send_time = send_time
            elif blocked_seconds > INTERVAL_SECONDS / 4:  # A shorter delay is scheduling latency.
                activity.heartbeat()

    async def _expire_leases(self) -> bool:
        """Expire the leases, which their own thread would renew forever. Return whether it did."""
        for writer in self._writers:
            if writer.is_open:
                try:
                    await writer.database.write(partial(leases.expire_lease, lease=writer.lease))
                except Error as error:
                    log.debug("Could not expire the lease of %r: %s", writer.session, error)
                    return False
                log.warning(
                    "The event loop has been blocked for over %g s, so another worker may take "
                    "over session %r. Define blocking tools with `def`, not `async def`.",
                    self._max_blocked_seconds,
                    writer.session,
                )
        return True
