"""The route that returns a page of a session's account."""

from typing import Annotated

from msgspec import Meta, Struct

from loopwright.history.account import load_account
from loopwright.messages import Pending
from loopwright.server import schemas
from loopwright.server.account_rows import AccountRow, RowPresenter
from loopwright.server.presenter import adapt_to_caller
from loopwright.server.request_context import RequestContext, compute_digest
from loopwright.store import SessionInfo
from loopwright.threads import in_thread

_DEFAULT_PAGE_SIZE = 100
_CHILD_PAGE = slice(50)


class PageQuery(schemas.RequestBody, frozen=True):
    """`limit` items of `session` from index `start`. Without `start`, the last 100 or `limit`."""

    session: Annotated[str, Meta(min_length=1)]
    start: schemas.Index | None = None
    limit: schemas.PageSize | None = None

    def build_slice(self) -> slice:
        if self.start is None:
            return slice(-(self.limit or _DEFAULT_PAGE_SIZE), None)
        return slice(self.start, self.limit and self.start + self.limit)


class AccountQuery(PageQuery, frozen=True):
    version: Annotated[str, Meta(description="Respond with a 204 if this is current.")] = ""


class AccountPage(Struct, frozen=True):
    """A session's `info`, `pending` calls and queued `messages`, and a page of its account.

    `root` has the totals, and as its children the rows from index `start` of `row_count`.
    `earlier_step_count` steps precede them. The event stream continues after the id `position`.
    """

    info: SessionInfo
    root: AccountRow
    start: int
    row_count: int
    earlier_step_count: int
    pending: list[Pending]
    messages: list[schemas.QueuedMessage]
    position: int
    version: str


type AccountResponse = AccountPage | None


async def get_account(context: RequestContext, params: AccountQuery) -> AccountResponse:
    """Return a session's prompts, steps, attempts, calls and sub-agents, with time and cost."""
    info, identity = await context.get_session(params.session), context.identity
    version = compute_digest(info, await context.store.inbox(info.id))
    if version == params.version and info.status != "running":
        return None
    page, cache = params.build_slice(), context.service.outline_cache
    account = await load_account(context.store, info, page, _CHILD_PAGE, cache=cache)
    can_read_children = await context.can_read_children(info.id, info.user)
    presenter = RowPresenter(account, account.summary.clock, identity, can_read_children)
    pending = [] if info.parent else account.state.pending  # They are decided in the root session.
    if info.status == "running":  # A running write is journaled as interrupted until it returns.
        pending = [call for call in pending if call.reason != "interrupted"]
    return AccountPage(
        adapt_to_caller(info, identity),
        await in_thread(presenter.convert_root),
        account.start,
        account.row_count,
        account.earlier_step_count,
        [adapt_to_caller(call, identity) for call in pending],
        [schemas.QueuedMessage(*message) for message in account.messages],
        account.state.entry_count,
        version,
    )
