"""The wording of the account rows that are neither messages nor requests nor calls."""

from typing import Literal, NamedTuple

import msgspec

from loopwright.journal import entries as e

_INTERNAL_NOTE_NAMES = ("tainted_answer", "model_error", "agui_message", "agui_source")
_PLAN_ICONS = {"done": "✓", "in_progress": "▸", "skipped": "–"}


class Notice(NamedTuple):
    """A row's `kind`, one-line `title`, longer `text` and `status`, and the `session` it cites."""

    title: str
    text: str = ""
    status: Literal["", "warning", "failed"] = ""
    kind: Literal["notice", "halt", "fork", "plan", "decision"] = "notice"
    session: str = ""


def describe_entry(entry: object) -> Notice | None:
    """Return the notice for `entry`, or None if it has nothing to report."""
    match entry:
        case e.Setup():
            text = f"{entry.instructions}\n\nTools: {', '.join(entry.tools) or 'none'}".strip()
            return Notice(f"Instructions and {_format_count(len(entry.tools), 'tool')}", text)
        case e.Ended(reason="forked"):
            action = "Send it a prompt" if entry.status == "done" else "Resume it or send a prompt"
            title = f"This session is a fork. {action} to continue from here."
            return Notice(f"{title} Earlier spend belongs to the original.", kind="fork")
        case e.Ended(status="halted" | "failed"):
            title = f"{entry.status.capitalize()} ({entry.reason})"
            return Notice(title, entry.message or entry.exception_text, "failed", "halt")
        case e.Decision():
            action = {"approve": "Approved", "supply": "Answered", "deny": "Denied"}[entry.action]
            if entry.approved and entry.arguments is not None:
                action = "Edited and approved"
            reason = f": {entry.reason}" if entry.reason else ""
            return Notice(f"{action} by {entry.by}{reason}", kind="decision")
        case e.Tainted():
            title = f"Read untrusted text from {entry.source}. Writes now need approval."
            return Notice(title, status="warning")
        case e.Cleared():
            return Notice(f"{entry.by} cleared the session's taint. {entry.reason}".strip())
        case e.Compacted():
            return Notice(describe_compaction(entry), entry.summary)
        case e.Imported():
            return Notice(f"Imported history: {_format_count(len(entry.messages), 'message')}")
        case e.Rewound():
            return Notice(f"{entry.by} rewound the conversation.")
        case e.Resolved():
            return Notice(f"{entry.by} resolved the unknown outcome of the write {entry.write}.")
        case e.Write():
            outcome = "an unknown outcome" if entry.status == "unknown" else "a withheld result"
            return Notice(f"The write {entry.id} of {entry.tool} has {outcome}.", status="warning")
        case e.Note() if entry.name not in _INTERNAL_NOTE_NAMES:
            return _describe_note(entry)
    return None


def describe_compaction(entry: e.Compacted) -> str:
    if entry.refused:
        count = _format_count(len(entry.refused), "message")
        return f"The provider refused the files of {count}, so they are left out"
    if not (entry.drop or entry.shown):
        return "The provider rejected earlier reasoning, so it is left out"
    dropped, shortened = _format_count(len(entry.drop), "message"), len(entry.shown)
    return f"The context was compacted: {dropped} dropped, {shortened:,} truncated"


def _describe_note(note: e.Note) -> Notice:
    match note.name, note.data:
        case "fork", {"session": str(session), "step": step}:
            return Notice(f"Forked from step {step} of", kind="fork", session=session)
        case "guardrail", {"stage": stage, "reason": reason}:
            return Notice(f"Guardrail ({stage}): {reason}", status="warning")
        case "handoff", {"from": source, "to": target}:
            return Notice(f"{source} handed the conversation to {target}.")
        case "injection", {"tool": tool, "reason": reason}:
            title = f"A result of {tool} may be a prompt injection: {reason}"
            return Notice(title, status="warning")
        case "plan", list(items) if all(isinstance(item, dict) for item in items):
            icons = (_PLAN_ICONS.get(str(item.get("status")), "○") for item in items)
            lines = (f"{icon} {item.get('step')}" for icon, item in zip(icons, items, strict=True))
            return Notice("Plan", "\n".join(lines), kind="plan")
    text = note.pin or msgspec.json.format(msgspec.json.encode(note.data)).decode()
    return Notice(f"Note: {note.name}", text)


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
