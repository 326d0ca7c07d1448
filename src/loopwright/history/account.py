"""The account of a session and its sub-agents, which the page, the API and `show` all render."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from loopwright.errors import UnknownSession
from loopwright.history.account_outline import Outline, OutlineCache
from loopwright.history.account_rows import Program, Row, RowBuilder, count_steps, sum_rows
from loopwright.history.account_summary import JournalSummary, is_fork_end
from loopwright.history.programs import is_program
from loopwright.journal import State
from loopwright.journal import entries as e
from loopwright.journal.recovery import close_reservations
from loopwright.messages import Call, Prompt, Reply, ToolResult
from loopwright.store import SessionInfo, Store
from loopwright.store.inbox import InboxMessage
from loopwright.store.sessions import list_child_ids
from loopwright.store.snapshot import JournalSnapshot, load_snapshot
from loopwright.threads import in_thread

_ALL_ROWS = slice(None)
_BATCH_ENTRIES = 1000
"""A longer journal is outlined in batches, so that garbage collection never traverses all of it."""


@dataclass
class Account:
    """A session's `info`, `state`, `summary` and queued `messages`, and a page of its rows.

    Attributes:
        root: It has the session's totals, and the page as its children.
        row_count: The number of top-level rows on all pages.
        entries: The entries that were read for the page, by index.
        start: The index of the page's first row.
        earlier_step_count: The number of steps before that row.
        children: The account of each sub-agent and program on the page, by session id.
    """

    info: SessionInfo
    state: State
    summary: JournalSummary
    messages: Sequence[InboxMessage]
    root: Row
    row_count: int
    entries: dict[int, e.Entry]
    start: int = 0
    earlier_step_count: int = 0
    children: dict[str, Account] = field(default_factory=dict)


async def load_account(
    store: Store,
    info: SessionInfo,
    page: slice = _ALL_ROWS,
    child_page: slice = _ALL_ROWS,
    *,
    is_closed: bool = False,
    cache: OutlineCache | None = None,
) -> Account:
    """Read from `store` the `page` of rows of the session `info`, and `child_page` of each child.

    `is_closed` means that the call that ran the session has a final result. With `cache`, a later
    call reads only the page, the new entries and the state.
    """
    # The inbox is read first, so a message that moves to the journal meanwhile is not missed.
    messages = await store.inbox(info.id)
    # The outline is taken first, because it must not be newer than the snapshot.
    outline = cache.get_outline(info) if cache else Outline()
    snapshot = await load_snapshot(store, info.id)
    child_ids = await store.database.read(lambda tx: list_child_ids(tx, info.id))
    if cache:
        outline, entries = await _update_outline(outline, info, snapshot, child_ids)
        cache.set_outline(info, outline)
    else:
        entries = await snapshot.read_entries(0)
    account, rows = await in_thread(
        _build_last_rows, info, snapshot.state, messages, outline, entries, is_closed
    )
    call_ids = await in_thread(outline.match_children, entries, snapshot.state, child_ids)
    orphans = await _load_infos(store, account, (id for id, call in call_ids.items() if not call))
    has_program = isinstance(account.root.item, Program)
    if not has_program:
        rows += map(Row, reversed(orphans))
        account.row_count += len(orphans)
    await _select_page(account, page, rows, outline, snapshot)
    rows = rows if has_program else account.root.children
    await _insert_children(store, account, rows, outline.parent_calls | call_ids)
    await _load_children(store, account, account.root, rows, child_page)
    if has_program:  # Its journal lacks its sub-agents' charges.
        account.root.totals = sum_rows(rows)
    return account


async def _update_outline(
    outline: Outline, info: SessionInfo, snapshot: JournalSnapshot, child_ids: Sequence[str]
) -> tuple[Outline, list[e.Entry]]:
    """Extend the cached `outline` of the session `info`. Return it, and the entries after it."""
    entries = await snapshot.read_entries(outline.end.entry_count) if outline.next_entry else []
    if not await in_thread(outline.matches_session, info, entries):
        outline, entries = Outline(), []
    while True:
        start = outline.end.entry_count
        stop = start + len(entries)
        entries += await snapshot.read_entries(stop, stop + max(len(entries), _BATCH_ENTRIES))
        outline = await in_thread(outline.add_sections, entries, snapshot.state, child_ids)
        del entries[: outline.end.entry_count - start]
        if outline.end.entry_count + len(entries) == snapshot.state.entry_count:
            return outline, entries


def _build_last_rows(
    info: SessionInfo,
    state: State,
    messages: Sequence[InboxMessage],
    outline: Outline,
    entries: Sequence[e.Entry],
    is_closed: bool,
) -> tuple[Account, list[Row]]:
    """Return the account of `info` without a page, and the rows of `entries` after `outline`."""
    status = _get_status(info, entries, is_closed)
    # After a crash, only the parent has charged the attempts that were in progress.
    entries = [*entries, *close_reservations(state)] if is_closed else entries
    summary = outline.summary.add_entries(entries, is_running=status == "running")
    rows = list(RowBuilder(entries, outline.end, summary, status, state.calls).build_rows())
    # A sub-agent's unknown writes are also those of the root session, where they are resolved.
    writes = [] if info.parent else list(state.unknown_writes.values())
    # A kept call is listed as pending, and its decision resolves its writes.
    kept_ids = {id for record in state.kept_calls.values() for id in record.kept_write_ids}
    queued = [*state.queued, *(e.Queued(item.text, item.sender) for item in messages)]
    rows += [Row(item, info.steps) for item in queued]
    rows += [Row(write, info.steps) for write in writes if write.id not in kept_ids]
    ms = summary.clock.total_ms
    root = Row(info, status=status, totals=summary.totals, at=state.created, ms=ms)
    if is_program(entries):  # Its steps are not the model's, so its rows are its calls.
        source = next((row.item.text for row in rows if isinstance(row.item, Prompt)), "")
        rows = [child for row in rows if isinstance(row.item, Reply) for child in row.children]
        rows = [row for row in rows if not isinstance(row.item, e.Note)]
        call_count = sum(isinstance(row.item, Call) for row in rows)
        root.item = Program(info.id, status, source, call_count)
    row_count = outline.end.row_count + len(rows)
    entries_by_index = dict(enumerate(entries, outline.end.entry_count))
    return Account(info, state, summary, messages, root, row_count, entries_by_index), rows


async def _select_page(
    account: Account, page: slice, rows: list[Row], outline: Outline, snapshot: JournalSnapshot
) -> None:
    """Set the `page` of `account`, from the sections of `outline` and the `rows` after them."""
    account.start, stop, _ = page.indices(account.row_count)
    start, end = outline.find_sections(account.start, stop)
    if entries := await snapshot.read_entries(start.entry_count, end.entry_count):
        account.entries.update(enumerate(entries, start.entry_count))
        rows = await in_thread(
            lambda: [*RowBuilder(entries, start, account.summary).build_rows(), *rows]
        )
    skipped_count = account.start - start.row_count
    account.root.children = rows[skipped_count : stop - start.row_count]
    account.earlier_step_count = start.step_count + count_steps(rows[:skipped_count])


def _get_status(info: SessionInfo, journal: Sequence[e.Entry], is_closed: bool) -> str:
    if info.parent:  # Its own journal does not record that a new prompt closed its call.
        is_unfinished = info.status not in ("done", "failed")
        is_stopped = is_unfinished and (info.status != "halted" or is_program(journal))
        return "stopped" if is_closed and is_stopped else info.status
    ends = (entry for entry in reversed(journal) if isinstance(entry, e.Started | e.Ended))
    return "forked" if info.status == "halted" and is_fork_end(next(ends, None)) else info.status


async def _load_infos(store: Store, account: Account, ids: Iterable[str]) -> list[SessionInfo]:
    """Return those of the sessions `ids` that `account` owns or inherits, oldest first."""
    parent, is_fork, infos = account.info, account.summary.fork_index >= 0, []
    for id in ids:
        with contextlib.suppress(UnknownSession):  # The original of a fork was deleted.
            info = await store.info(id)
            is_inherited = is_fork and info.user == parent.user and info.parent and id != parent.id
            if info.parent == parent.id or is_inherited:
                infos.append(info)
    return sorted(infos, key=lambda info: (info.created, len(info.id), info.id))


async def _insert_children(
    store: Store, account: Account, rows: list[Row], call_ids: Mapping[str, str]
) -> None:
    """Add a placeholder for each session in `call_ids` whose call is in the `rows` of `account`."""
    candidates = (item for row in rows for item in (row, *row.children))
    calls = {row.item.id: row for row in candidates if type(row.item) is Call}
    ids = [id for id, call_id in call_ids.items() if call_id in calls]
    for info in reversed(await _load_infos(store, account, ids)):
        calls[call_ids[info.id]].children.insert(0, Row(info))


async def _load_children(
    store: Store, account: Account, parent: Row, rows: list[Row], page: slice
) -> None:
    """Replace the placeholders in `parent`'s `rows` of `account` with a `page` from `store`."""
    is_call = isinstance(parent.item, Call)
    is_closed = is_call and parent.status != "kept" and type(rows[-1].item) is ToolResult
    sessions = []
    for index, row in enumerate(rows):
        if isinstance(info := row.item, SessionInfo):
            child = await load_account(store, info, page, page, is_closed=is_closed)
            if info.parent != account.info.id:
                _mark_inherited(child.root)
            account.children[info.id] = child
            rows[index] = child.root
            sessions.append(child.root)
        elif row.children:
            await _load_children(store, account, row, row.children, page)
    if is_call and sessions:  # After a pause, the result covers only the last resume.
        get_offset = account.summary.clock.get_offset_ms
        start_time = min(parent.at if parent.ms is not None else sessions[0].at, sessions[0].at)
        if parent.ms is not None:
            parent.ms += get_offset(parent.at) - get_offset(start_time)
        parent.at, parent.totals = start_time, sum_rows(sessions)


def _mark_inherited(root: Row) -> None:
    for row in root.iter_rows():
        row.is_inherited, row.totals = True, None
