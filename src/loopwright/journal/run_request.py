"""The rules that decide whether a request starts a run, resumes one, or returns its answer."""

import hashlib
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

from loopwright.errors import ConfigError
from loopwright.journal.decisions import check_decisions
from loopwright.journal.entries import Decision, Started, encode, now
from loopwright.journal.state import State
from loopwright.messages import Message, Prompt
from loopwright.result import Halted

type RunAction = Literal["start", "resume", "return"]

MAX_PROMPT_CHARS = 20_000_000
MAX_PROMPT_MEDIA_BYTES = 128 * 2**20


class RunRequest(NamedTuple):
    """A request to start a run with `prompt` and `key`, or to resume one with `decisions`."""

    prompt: Prompt | None = None  # None for a resume.
    key: str = ""  # Identifies the run, so that a retried request does not start another.
    decisions: Sequence[Decision] = ()  # Recorded before resuming.
    limits: Mapping[str, Any] = MappingProxyType({})  # These override the agent's.
    last_message_id: int | None = None  # If it was queued, the last inbox message sent before it.
    history: tuple[Message, ...] = ()  # The messages that precede the prompt of a new session.
    keep_pending: bool = False  # Whether the prompt leaves pending calls open.

    @property
    def prompt_digest(self) -> str:
        """A hash that binds `key` to `prompt`, or an empty string if there is no key."""
        if not (self.key and self.prompt):
            return ""
        content = encode((self.key, self.prompt.text, self.prompt.media))
        return hashlib.sha256(content).hexdigest()[:24]

    def build_started(self, agent: str, action: RunAction, *, has_deps: bool = False) -> Started:
        """Return the entry that records this request with `agent`, `action` and `has_deps`."""
        key, digest = (self.key, self.prompt_digest) if action == "start" else ("", "")
        limits, keep_pending = dict(self.limits), self.keep_pending and action == "start"
        return Started(agent, action != "start", key, now(), limits, has_deps, digest, keep_pending)


def check_prompt_size(prompt: Prompt) -> None:
    """Raise `ConfigError` if `prompt` is too large to store, whatever the model."""
    if len(prompt.text) > MAX_PROMPT_CHARS:
        raise ConfigError(
            f"A prompt may have at most {MAX_PROMPT_CHARS:,} characters, got {len(prompt.text):,}."
        )
    if (byte_count := sum(len(media.data) for media in prompt.media)) > MAX_PROMPT_MEDIA_BYTES:
        raise ConfigError(
            f"A prompt may have at most {MAX_PROMPT_MEDIA_BYTES >> 20} MB of media, "
            f"got {byte_count:,} bytes."
        )


def check_run_request(state: State, request: RunRequest) -> RunAction:
    """Return the action that `request` needs in `state`, or raise the error that rejects it."""
    if request.decisions:
        check_decisions(state, request.decisions)
    run = state.prompted_run
    if request.prompt:
        check_prompt_size(request.prompt)
        run = state.get_keyed_run(request.key)
        is_cancelled = bool(run and run.ended and run.ended.is_requested_cancellation)
        if run is None or not (run.has_prompt or is_cancelled):
            if request.history and state.message_count:
                message = f"history= needs a new session, but {state.session!r} has messages."
                raise ConfigError(message, parameter="history")
            return "start"
        if run.started.prompt_digest not in ("", request.prompt_digest):
            message = f"The key {request.key!r} was used with a different prompt. Use a new key."
            raise ConfigError(message, parameter="key")
        if is_cancelled:
            raise Halted("cancelled", f"The run with key {request.key!r} was cancelled.")
        if run is not state.prompted_run:
            message = (
                f"The run with key {request.key!r} has ended, and the session has a later run."
            )
            raise ConfigError(message, parameter="key")
    has_decision = not request.prompt and (
        request.decisions or any(record.has_new_decision for record in state.kept_calls.values())
    )
    if has_decision:  # A kept call can outlive its run, which a rewind ends.
        return "resume"
    if run is None:
        raise ConfigError(
            f"Session {state.session!r} has no run to resume. Pass a prompt to start one."
        )
    return "return" if run.ended and run.ended.status == "done" else "resume"
