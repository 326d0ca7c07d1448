"""What the model received at one step, rebuilt from the journal by the fold that the run used."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from loopwright.errors import ConfigError
from loopwright.journal import State
from loopwright.journal import entries as e
from loopwright.messages import Message, Prompt, Reply, ToolResult


class InputMessage(NamedTuple):
    """A `message` as it was sent, and `changes`: sentences on how it differs from the original."""

    message: Message
    changes: list[str]


class ModelInput(NamedTuple):
    """The `setup` and `messages` that `model` received. `warnings` say what is not recorded."""

    model: str
    setup: e.Setup
    messages: list[InputMessage]
    warnings: list[str]


def build_model_input(
    session: str, journal: Sequence[e.Entry], step: int, attempt: int | None = None
) -> ModelInput:
    """Return the request of `attempt` of `step` in the `journal` of `session`. Both count from 1.

    By default, return the request that produced the reply, or the last one if none did.
    """
    end_index, outcome = _find_request(journal, step, attempt)
    state = State(session)
    refusals: dict[int, tuple[Message, Message]] = {}  # The reduced message keeps its `id()` valid.
    for entry in journal[:end_index]:
        indexes = entry.refused if type(entry) is e.Compacted and not entry.drop else ()
        originals = [state.view[index] for index in indexes]
        state.apply(entry)
        for index, original in zip(indexes, originals, strict=True):
            refusals[id(state.view[index])] = state.view[index], original
    if (isinstance(outcome, Reply) and outcome.restores_calls) or state.run.started.is_program:
        raise ConfigError(f"Step {step} sent no request: the runtime or a program wrote it.")
    messages = []
    for message in state.view:
        changes = _describe_reduction(message, state)
        if refusal := refusals.get(id(message)):
            changes.append(f"Left out, because the provider refused: {_list_files(refusal[1])}.")
        messages.append(InputMessage(message, changes))
    setup = state.setup or e.Setup("", "", (), "")
    warnings = list(_generate_warnings(outcome, setup, state.view))
    return ModelInput(outcome.model, setup, messages, warnings)


def is_step_attempt(entry: e.Entry) -> bool:
    """Return whether `entry` is the charge for one request of a step of its own session."""
    return type(entry) is e.Charge and not (entry.child or entry.purpose or entry.is_secondary)


def _find_request(
    journal: Sequence[e.Entry], step: int, attempt: int | None
) -> tuple[int, Reply | e.Charge]:
    """Return the index and the entry in `journal` that ends the request of `step` and `attempt`."""
    reply_count = step_count = 0
    outcomes: list[tuple[int, Reply | e.Charge]] = []
    for index, entry in enumerate(journal):
        if isinstance(entry, Reply) or (isinstance(entry, e.Charge) and is_step_attempt(entry)):
            step_count = reply_count + 1
            reply_count += isinstance(entry, Reply)
            if step_count == step:
                outcomes.append((index, entry))
    if not step_count:
        raise ConfigError("This session has no recorded model request.")
    if not outcomes:
        raise ConfigError(f"step must be from 1 to {step_count} in this session, got {step}.")
    if attempt is None:
        return outcomes[-1]
    attempts = [(index, entry) for index, entry in outcomes if isinstance(entry, e.Charge)]
    if not 1 <= attempt <= len(attempts):
        raise ConfigError(f"Step {step} has no attempt {attempt}: it has {len(attempts)}.")
    # The reply of a successful attempt records more about its request than the charge does.
    is_successful = attempt == len(attempts) and not attempts[-1][1].error
    return outcomes[-1] if is_successful else attempts[attempt - 1]


def describe_truncation(result: ToolResult) -> str:
    """Return a sentence if the model received only a part of the stored `result`, or else ""."""
    if result.shown is None or result.shown >= len(result.text):
        return ""
    return f"Truncated: the model received {result.shown:,} of {len(result.text):,} characters."


def _describe_reduction(message: Message, state: State) -> list[str]:
    if isinstance(message, Prompt) and message.source == "summary":
        return ["Compacted: this summary replaces earlier messages."]
    if not isinstance(message, ToolResult) or message.shown is None:
        return []
    original = state.all_results.get(message.call, message)
    if message.shown == 0:
        files = f" and {_list_files(original)}" if original.media else ""
        return [f"Cleared: {len(original.text):,} characters{files} were left out."]
    truncation = describe_truncation(replace(original, shown=message.shown))
    return [truncation] if truncation else []


def _list_files(message: Message) -> str:
    return ", ".join(file.name or file.type for file in getattr(message, "media", ()))


def _generate_warnings(
    outcome: Reply | e.Charge, setup: e.Setup, messages: Sequence[Message]
) -> Iterator[str]:
    if isinstance(outcome, e.Charge):
        has_files = any(getattr(message, "media", ()) for message in messages)
        yield (
            "The journal does not record whether an extension rewrote this attempt"
            + (", or whether it was a retry with fewer files." if has_files else ".")
        )
    elif outcome.rewritten:
        yield (
            f"An extension rewrote the {' and '.join(outcome.rewritten)} of this request. The "
            "journal has only the version before that change, which is shown here."
        )
    elif not outcome.sent:
        yield "No request is recorded for this reply. An extension may have supplied it."
    if setup.provider_digest:
        yield "The model also had provider-side tools, which the journal does not list."
