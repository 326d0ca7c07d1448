"""Buffered, fenced appends to one session's journal, and the thread that renews their leases."""

import asyncio
import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from functools import partial

from msgspec import Struct

from loopwright.errors import Error, StoreError
from loopwright.journal.database import Transaction
from loopwright.journal.entries import Entry
from loopwright.journal.state import State
from loopwright.messages import Prompt, ToolResult, count_content_bytes
from loopwright.store import inbox, leases, search_index
from loopwright.store.backends import Backend
from loopwright.store.checkpoints import (
    EncodedCheckpoint,
    load_state,
    load_writer_state,
    save_checkpoint,
)
from loopwright.store.entry_rows import append_entries
from loopwright.store.leases import Lease, UserFilter, renew_leases
from loopwright.threads import spawn

log = logging.getLogger("loopwright")

_MAX_DEFERRED_ENTRIES = 200
_MAX_DEFERRED_BYTES = 2**21
_CANCELLATION_POLL_SECONDS = 0.2

on_writer_open: ContextVar[Callable[[JournalWriter], object] | None]
on_writer_open = ContextVar("on_writer_open", default=None)
"""If it is set, it is called with each writer that the current task opens."""


class _Buffer(Struct, frozen=True):
    """Unsaved `entries` from index `start`. One object, so that threads read both atomically."""

    start: int
    entries: list[Entry]


class JournalWriter:
    """The only writer of `session`, which holds its `lease` and is listed in `registry`.

    `add` updates `state` immediately, and `save` persists the added entries.
    """

    lease: Lease
    state: State

    def __init__(self, registry: WriterRegistry, session: str) -> None:
        self.session = session
        self.database = registry.backend
        self.is_open = False
        self.has_messages = False  # Whether the inbox held messages at the last `open` or `save`.
        self.is_cancelled = False  # Whether a cancellation was requested while it was open.
        self.was_cancelled_on_open = False  # Whether `open` cancelled the previous run.
        self.has_timed_out = False  # Whether `close` stopped waiting for the store.
        self.on_cancel: Callable[[], object] | None = None  # May be called from another thread.
        self.on_commit: Callable[[], object] | None = None  # Called when entries become readable.
        self._registry = registry
        self._checkpoint: EncodedCheckpoint | None = None  # It is stored on `close`.
        self._buffer = _Buffer(0, [])
        self._unsaved_bytes = 0  # The content of the buffered prompts and results.
        self._revision = self.database.revision
        self._submitted_length = 0
        self._published_length = 0
        self._save_error: StoreError | None = None
        self._save_lock = asyncio.Lock()
        self._scheduled_save: asyncio.Handle | asyncio.Task[None] | None = None

    @property
    def user(self) -> str | None:
        """The user who owns the session."""
        return self.lease.user

    @property
    def length(self) -> int:
        """The number of entries in the journal, including unsaved ones."""
        return self._buffer.start + len(self._buffer.entries)

    async def open(self, *, user: UserFilter, parent: str | None, create: bool) -> None:
        """Lease with `user`, `parent` and `create`, apply any cancellation, and load the state."""
        registry, session, database = self._registry, self.session, self.database

        def acquire_session(tx: Transaction) -> tuple[int, bool]:
            # Assigned here, so that the lease can be released if the caller stops waiting.
            self.lease = lease = leases.acquire_lease(
                tx, session, database.lease_owner, user, parent, create, registry.lease_seconds
            )
            if lease.is_new_session:
                return 0, False
            senders = inbox.get_senders_by_kind(tx, lease.session_number)
            if (canceller := senders.get(inbox.CANCELLATION_REQUEST)) is not None:
                state = load_state(tx, session, lease.session_number)
                lease = inbox.apply_cancellation(tx, lease, state, canceller)
            return lease.entry_count, inbox.MESSAGE in senders

        registry.add_writer(self)
        try:
            length, self.has_messages = await database.write_session(acquire_session)
            self.is_open, self.was_cancelled_on_open = True, length > self.lease.entry_count
            if length:
                self._buffer, self._published_length = _Buffer(length, []), length
                self._revision = -1  # The first save verifies the stored length.
                number = self.lease.session_number
                self.state, self._checkpoint = await database.read(
                    lambda tx: load_writer_state(tx, database, session, number)
                )
            else:
                self.state = State(session)
            if callback := on_writer_open.get():
                callback(self)
        except BaseException as error:
            try:
                if self.is_open or isinstance(error, asyncio.CancelledError):
                    with contextlib.suppress(Error, TimeoutError):
                        async with asyncio.timeout(registry.abort_timeout):
                            await database.write_session(self._abort_open)
            finally:
                registry.remove_writer(self)
            raise

    def _abort_open(self, tx: Transaction) -> None:
        if hasattr(self, "lease"):
            leases.delete_unused_session(tx, self.lease)
            leases.release_lease(tx, self.lease, 1)  # The state is unknown, as after a crash.

    def add(self, entry: Entry) -> None:
        """Apply `entry` to `state`, and buffer it for the next save."""
        self.state.apply(entry)
        self._buffer.entries.append(entry)
        if type(entry) is ToolResult or type(entry) is Prompt:
            self._unsaved_bytes += count_content_bytes(entry)

    def extend(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            self.add(entry)

    def _publish_entries(self, readable_length: int) -> None:
        if self.on_commit and readable_length > self._published_length:
            self._published_length = readable_length
            self.on_commit()

    async def save(self, *, sync: bool = False) -> None:
        """Store the buffered entries. With `sync`, also flush them to disk and verify the lease."""
        database = self.database
        if database.revision != self._revision:  # Force a transaction, which polls the inbox.
            self._revision, sync = database.revision, True
        elif len(self._buffer.entries) < _MAX_DEFERRED_ENTRIES and self._try_defer_save():
            return
        async with self._save_lock:
            while self._buffer.entries or sync:
                start_time = time.monotonic()
                start, entries = self._buffer.start, self._buffer.entries
                batch, self._submitted_length = entries[:], self.length
                append_batch = partial(append_entries, lease=self.lease, start=start, entries=batch)
                batch_bytes = self._unsaved_bytes
                try:
                    inbox_kind = await database.write_session(
                        append_batch, sync=sync, is_large=batch_bytes > _MAX_DEFERRED_BYTES
                    )
                except StoreError as error:
                    self._save_error = error
                    raise
                self._save_error = None
                self._unsaved_bytes -= batch_bytes
                self._buffer = _Buffer(start + len(batch), entries[len(batch) :])
                self._publish_entries(self._buffer.start)
                self.has_messages = inbox_kind == inbox.MESSAGE
                if inbox_kind == inbox.CANCELLATION_REQUEST:
                    self.signal_cancellation()
                # If the process was suspended after the commit, the lease may have expired since.
                if not sync or time.monotonic() - start_time < self.lease.seconds / 4:
                    return

    def _try_defer_save(self) -> bool:
        is_small = self._unsaved_bytes <= _MAX_DEFERRED_BYTES
        is_deferred = is_small and self.database.defer_write(self._append_buffer)
        if is_deferred and self.on_commit:
            self._publish_entries(self.length)
        return is_deferred

    def _append_buffer(self, tx: Transaction) -> None:
        """Append the buffered entries in `tx`. This is idempotent and thread-safe."""
        buffer = self._buffer
        if buffer.entries:
            append_entries(tx, self.lease, buffer.start, buffer.entries[:])

    def schedule_save(self) -> None:
        """Save in the background when the run next waits. The next `save` raises any failure."""
        if not self._try_defer_save() and self._scheduled_save is None:
            # Wait two loop iterations, so that an instant tool's result shares the transaction.
            self._schedule_background_save(iteration_count=2)

    def _schedule_background_save(self, iteration_count: int) -> None:
        """Start the save after `iteration_count` loop iterations, unless another has begun."""
        if not (self._buffer.entries and self.is_open and self._submitted_length < self.length):
            self._scheduled_save = None
        elif iteration_count:
            self._scheduled_save = asyncio.get_running_loop().call_soon(
                self._schedule_background_save, iteration_count - 1
            )
        else:
            self._scheduled_save = asyncio.create_task(self._save_in_background())

    async def _save_in_background(self) -> None:
        try:
            with contextlib.suppress(Error):
                while self._buffer.entries and self.is_open:
                    await self.save()
        finally:
            self._scheduled_save = None

    async def read_inbox(self) -> list[inbox.InboxMessage]:
        """Return the undelivered messages in order. Saving a `Received` entry removes one."""
        self.has_messages = False
        session_number = self.lease.session_number
        return await self.database.read(lambda tx: inbox.list_messages(tx, session_number))

    def signal_cancellation(self) -> None:
        """Set `is_cancelled` and call `on_cancel`. This is thread-safe."""
        self.is_cancelled = True
        if on_cancel := self.on_cancel:
            with contextlib.suppress(RuntimeError):  # The run's event loop is already closed.
                on_cancel()

    async def close(self, *, timeout: float | None = None) -> None:
        """Save the buffered entries and release the lease, in one transaction.

        Wait for `timeout` seconds, but at least the store's `abort_timeout`. A run that was
        cancelled, exceeded its time limit or failed to save waits only for `abort_timeout`. After
        that the transaction continues in the background, and the lease expires if it fails.
        """
        self.is_open = False
        self.database.discard_deferred_write(self._append_buffer)
        end_entry, unresolved_call_count = self.state.ended, self.state.unresolved_call_count

        def release_session(tx: Transaction) -> None:
            self._append_buffer(tx)
            if self._checkpoint:
                save_checkpoint(tx, self.lease, self._checkpoint)
            if not self.length:
                leases.delete_unused_session(tx, self.lease)
            elif self.is_cancelled and end_entry and end_entry.is_requested_cancellation:
                inbox.mark_cancellation_applied(tx, self.lease.session_number)
            leases.release_lease(tx, self.lease, unresolved_call_count)
            if self.database.durable:
                search_index.index_root_session(tx, self.lease.session_number)

        task = asyncio.current_task()
        end_reason = end_entry.reason if end_entry else ""
        is_aborted = (task and task.cancelling()) or end_reason in ("seconds", "cancelled")
        if is_aborted or self._save_error:
            timeout = 0
        if timeout is not None:
            timeout = max(timeout, self._registry.abort_timeout)
        try:
            is_large = self._unsaved_bytes > _MAX_DEFERRED_BYTES
            release = self.database.write_session(release_session, is_large=is_large)
            await (release if timeout is None else asyncio.wait_for(release, timeout))
            self._publish_entries(self.length)
        except TimeoutError:
            self.has_timed_out = True
            message = (
                f"The store did not respond within {timeout:.3g} s, so the last entries of "
                f"session {self.session!r} may not be saved."
            )
            if not is_aborted:
                raise self._save_error or StoreError(message) from None
            log.warning(message)  # Raising would replace the run's Halted or CancelledError.
        finally:
            self.on_cancel = None
            self._registry.remove_writer(self)


class WriterRegistry:
    """This process's writers on `backend`, with their `lease_seconds` and `abort_timeout`.

    A thread renews their leases and polls for cancellations, even while an event loop is blocked.
    """

    def __init__(self, backend: Backend, lease_seconds: float, abort_timeout: float) -> None:
        self.backend = backend
        self.lease_seconds = lease_seconds
        self.abort_timeout = abort_timeout
        self.writers: dict[str, JournalWriter] = {}
        self.completed_setups: set[object] = set()
        self._lock = threading.Lock()
        self._is_renewing = False

    def add_writer(self, writer: JournalWriter) -> None:
        with self._lock:
            if self.writers.setdefault(writer.session, writer) is not writer:
                raise leases.build_session_busy_error(writer.session)
            should_start = self.backend.durable and not self._is_renewing
            self._is_renewing |= should_start
        if should_start:
            spawn(lambda: asyncio.run(self._maintain_leases()))

    def remove_writer(self, writer: JournalWriter) -> None:
        with self._lock:
            del self.writers[writer.session]

    async def deliver_cancellations(self) -> None:
        """Signal each open writer whose session has an outstanding cancellation request."""
        lease_owner = self.backend.lease_owner
        tokens = await self.backend.read(lambda tx: inbox.list_cancelled_tokens(tx, lease_owner))
        for writer in self.writers.copy().values():
            if writer.is_open and writer.lease.fencing_token in tokens:
                writer.signal_cancellation()

    async def _maintain_leases(self) -> None:
        renewal_time = time.monotonic()
        while True:
            await asyncio.sleep(_CANCELLATION_POLL_SECONDS)
            with self._lock:
                self._is_renewing = bool(self.writers)
                if not self._is_renewing:
                    return
                active_leases = [writer.lease for writer in self.writers.values() if writer.is_open]
            try:
                if time.monotonic() - renewal_time > self.lease_seconds / 4:
                    renew_all_leases = partial(
                        renew_leases, leases=active_leases, seconds=self.lease_seconds
                    )
                    await self.backend.write(renew_all_leases)
                    renewal_time = time.monotonic()
                await self.deliver_cancellations()
            except Exception as error:  # Each run gets the error from its own next save.
                log.debug("Could not renew %d leases: %s", len(active_leases), error)
