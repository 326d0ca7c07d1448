"""`Case`, its identity, and cases from stored sessions."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
from msgspec import Struct, field
from pydantic_core import to_jsonable_python

from loopwright.errors import ConfigError, check_iterable, check_type
from loopwright.evals.tool_calls import ToolCall, load_tool_calls
from loopwright.history.transcript import StepTranscript, build_transcript
from loopwright.journal.entries import Ended
from loopwright.journal.names import check_name
from loopwright.messages import clean
from loopwright.output import FINAL_ANSWER
from loopwright.store import Store, open_store


class Case(Struct, frozen=True):
    """A `prompt` to run as `user`, with the `expected` answer and an `id` for reports.

    `metadata` holds other values for scorers. A write that equals one of `recorded_writes` receives
    that call's result.
    """

    prompt: str
    expected: Any = None
    id: str | int | None = None
    user: str | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
    recorded_writes: tuple[ToolCall, ...] = ()

    def __post_init__(self) -> None:
        check_type("prompt", self.prompt, str, "a string")
        check_type("id", self.id, str | int | None, "a string or an integer")
        check_name("user", self.user)
        if not self.prompt.strip():
            raise ConfigError("The prompt is empty.")

    @property
    def label(self) -> str:
        """The `id`, or else the start of the prompt."""
        return clean(" ".join(self.prompt[:500].split())[:60] if self.id is None else str(self.id))


def compute_case_keys(cases: Sequence[Case]) -> list[str]:
    """Return a distinct key for each of `cases`, which depends on its content and not its index."""
    keys, occurrence_counts, ids = [], Counter[bytes](), set[str]()
    for case in cases:
        check_type("Each of cases", case, Case, "a Case")
        if case.id is not None:
            if case.label in ids:
                raise ConfigError(f"Two cases have the id {case.id!r:.80}. Each id must be unique.")
            ids.add(case.label)
        expected = convert_to_json(case.expected)
        content = [clean(case.prompt), case.label, case.user, expected, case.recorded_writes]
        identity = hashlib.sha256(msgspec.json.encode(content, order="sorted")).digest()
        occurrence_counts[identity] += 1
        keys.append(f"{identity.hex()[:20]}-{occurrence_counts[identity]}")
    return keys


def convert_to_json(value: Any) -> Any:
    """Return `value`, such as a typed answer, as JSON data."""
    if isinstance(value, str):
        return clean(value)
    return to_jsonable_python(value, by_alias=False, fallback=_convert_object)


def _convert_object(value: Any) -> Any:
    return msgspec.to_builtins(value, enc_hook=str)


async def load_session_cases(store: Store | str, sessions: Iterable[str]) -> list[Case]:
    """Return a case for the first prompt of each of `sessions` in `store`.

    Its answer becomes `expected`, and its successful writes become `recorded_writes`.

    The write tools that the session used are approved, and a call with the same arguments receives
    the recorded result. A model seldom repeats its wording, so score these cases with a `Judge`. In
    the CLI, pass `--session ID`.
    """
    check_iterable("sessions", sessions, "a list of session ids")
    source, cases = open_store(store), []
    for session in sessions:
        runs = build_transcript(await source.entries(session))
        run = next((run for run in runs if run.prompt), None)
        statuses = [item.status for item in run.items if isinstance(item, Ended)] if run else []
        if run is None or run.prompt is None or "done" not in statuses:
            raise ConfigError(f"Session {session!r} has no answer to its first prompt.")
        if run.prompt.media:
            raise ConfigError(f"Session {session!r} has an attachment, but a case is only text.")
        reply = [item.reply for item in run.items if isinstance(item, StepTranscript)][-1]
        answers = (call.arguments or {} for call in reply.calls if call.name == FINAL_ANSWER)
        expected: Any = next(answers, reply.text)
        if isinstance(expected, dict) and expected.keys() == {"value"}:
            expected = expected["value"]
        calls = await load_tool_calls(source, run)
        writes = tuple(call for call in calls if call.is_write and call.status == "ok")
        cases.append(Case(run.prompt.text, expected, session, recorded_writes=writes))
    return cases
