"""Conversion of an account's rows to the JSON rows that one caller may see."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType

from loopwright.history.account import Account
from loopwright.history.account_rows import Program, Row
from loopwright.history.active_time import ActiveClock
from loopwright.history.model_input import describe_truncation
from loopwright.journal import entries as e
from loopwright.messages import Call, Prompt, Reply, ToolAttempt, ToolResult, is_system_prompt
from loopwright.server import schemas
from loopwright.server.account_notices import describe_entry
from loopwright.server.auth import Identity
from loopwright.server.presenter import (
    REDACTED_TEXT,
    convert_call,
    convert_usage,
    index_media,
    list_attachments,
    redact_exception_text,
)
from loopwright.store import SessionInfo

_MAX_RESULT_CHARS = 4000

type RowKind = Literal[
    "session", "program", "prompt", "step", "attempt", "auxiliary", "call", "try", "result",
    "decision", "halt", "fork", "plan", "notice",
]  # fmt: skip


class AccountRow(Struct, omit_defaults=True, gc=False):
    """One row of an account. A field that does not apply to its `kind` is omitted.

    Attributes:
        title: An agent's, tool's or model's name, a prompt's source, or a notice.
        text: The content, a program's source, or an error.
        id: A call's id.
        index: The index of its journal entry. Its event has the next id.
        attempt: An attempt's number among those with the same `step`, from 1.
        start_ms: When it started, in the active time of the requested session.
        ms: Its duration without pauses, if that is known.
        tokens: With `cost`, the spend of an attempt, of a step's attempts, of a call's
            sub-agents, or of a session. An unknown count is omitted, and an unknown cost is null.
        session: The session that it summarizes or cites.
        warning: How the model's copy of a result differs from `text`.
        clipped: The number of characters that are omitted from `text`.
        has_input: Whether `/api/model-input` has the request of this step or attempt.
        is_inherited: Whether it precedes a fork, so that its spend is the original session's.
        omitted_count: The number of rows of a nested session that are not in `children`.
    """

    kind: RowKind
    title: str = ""
    text: str = ""
    status: str = ""
    id: str = ""
    index: int | None = None
    step: int = 0
    attempt: int = 0
    author: str = ""
    model: str = ""
    thinking: str = ""
    arguments: dict[str, Any] | str | None = None
    files: list[schemas.Attachment] = []
    start_ms: int | None = None
    ms: int | None = None
    tokens: schemas.TokenCounts | None = None
    cost: float | UnsetType | None = UNSET
    is_estimated: bool = False
    session: str = ""
    warning: str = ""
    clipped: int = 0
    has_input: bool = False
    is_removed: bool = False
    is_inherited: bool = False
    omitted_count: int = 0
    children: list[AccountRow] = []


@dataclass
class RowPresenter:
    """Converts `account` for `identity`, with times on `clock`.

    Without `can_read_children`, a sub-agent or program has only its totals.
    """

    account: Account
    clock: ActiveClock
    identity: Identity
    can_read_children: bool

    @cached_property
    def _media_ids(self) -> dict[int, str]:
        return index_media(self.account.entries.items())

    def convert_root(self, *, is_readable: bool = True) -> AccountRow:
        """Return the session's row, with its content only if it `is_readable`."""
        info, root = self.account.info, self.account.root
        output = AccountRow("session", info.agent, step=info.steps)
        if isinstance(root.item, Program):
            output = AccountRow("program", info.agent, root.item.source if is_readable else "")
        if is_readable:
            output.session = self.identity.localize_name(info.id)
            output.children = self._convert_rows(root.children)
            output.omitted_count = self.account.row_count - len(root.children)
            output.model = self.account.summary.model
        return self._add_figures(output, root)

    def _convert_rows(self, rows: list[Row]) -> list[AccountRow]:
        outputs: list[AccountRow] = []
        for row in rows:
            if isinstance(item := row.item, SessionInfo | Program):
                presenter = replace(self, account=self.account.children[item.id])
                outputs.append(presenter.convert_root(is_readable=self.can_read_children))
            elif type(item) is e.Pending and item.error:  # The edit before it was rejected.
                outputs = [output for output in outputs if output.kind != "decision"]
            elif output := self._convert_item(row):
                output.children = self._convert_rows(row.children)
                outputs.append(self._add_figures(output, row))
        return outputs

    def _add_figures(self, output: AccountRow, row: Row) -> AccountRow:
        output.index, output.ms, output.status = row.index, row.ms, row.status or output.status
        output.is_removed, output.is_inherited = row.is_removed, row.is_inherited
        if row.at:
            output.start_ms = self.clock.get_offset_ms(row.at)
        if totals := row.totals:
            output.tokens = convert_usage(totals.usage) if totals.known_usage else None
            output.cost, output.is_estimated = totals.cost, totals.is_estimated
        return output

    def _convert_item(self, row: Row) -> AccountRow | None:
        item: Any = row.item
        if not (is_operator := self.identity.operator):
            if isinstance(item, e.Setup) or is_system_prompt(item):
                return None
            item = redact_exception_text(item)
        match item:
            case Prompt():
                files = self._list_files(item)
                return AccountRow("prompt", item.source, item.text, author=row.author, files=files)
            case Reply():
                return AccountRow(
                    "step",
                    text=item.text,
                    status="" if item.stop == "end" else item.stop,
                    step=row.step,
                    model=item.model,
                    thinking=item.thinking,
                    has_input=not (row.is_imported or item.restores_calls),
                )
            case e.Charge():
                kind: RowKind = "auxiliary" if item.purpose else "attempt"
                output = AccountRow(kind, item.purpose, item.error, step=row.step, model=item.model)
                is_stored = (row.index or 0) < self.account.state.entry_count
                output.attempt, output.has_input = row.attempt, bool(row.attempt) and is_stored
                return output
            case Call():
                arguments = convert_call(item).arguments
                return AccountRow("call", item.name, id=item.id, arguments=arguments)
            case ToolAttempt():  # No guardrail has seen its error.
                return AccountRow("try", text=item.error if is_operator else REDACTED_TEXT)
            case ToolResult():
                text = item.text[:_MAX_RESULT_CHARS] if row.index else item.text
                output = AccountRow("result", item.tool, text, files=self._list_files(item))
                output.clipped = len(item.text) - len(text)
                output.warning = describe_truncation(item)
                return output
        if notice := describe_entry(item):
            output = AccountRow(notice.kind, notice.title, notice.text, notice.status)
            output.session = self.identity.localize_name(notice.session)
            output.arguments = item.arguments if isinstance(item, e.Decision) else None
            return output
        return None

    def _list_files(self, message: Prompt | ToolResult) -> list[schemas.Attachment]:
        return list_attachments(message, (self._media_ids.get(id(file)) for file in message.media))
