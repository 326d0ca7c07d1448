"""The result or error of a run, as derived from its journal."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from loopwright import errors
from loopwright.config import AgentConfig
from loopwright.errors import Error
from loopwright.journal import State
from loopwright.journal.entries import Charge, Ended, now
from loopwright.messages import Call, clean
from loopwright.models import Model
from loopwright.models.errors import ModelError
from loopwright.output import FINAL_ANSWER, OutputType
from loopwright.result import NO_OUTPUT, Halted, Result
from loopwright.secret_patterns import format_stored_error, mask_secrets

_MODEL_ERROR_FIELDS = (
    "model",
    "status",
    "retryable",
    "retry_after",
    "kind",
    "billed",
    "request_id",
)


class RunFailed(Error):
    """A stored run ended with a non-loopwright exception, with class name `kind` and `message`."""

    def __init__(self, kind: str, message: str = "") -> None:
        super().__init__(kind, message)
        self.kind = kind
        self.message = message

    def __str__(self) -> str:
        return self.message or f"The run raised {self.kind}. Its process's log has the traceback."


def get_outcome(state: State, config: AgentConfig[Any]) -> Result[Any] | Error:
    """Return what the latest start or resume in `state` returned or raised under `config`."""
    models = {model.name: model for model in config.models}
    if state.ended and state.ended.status == "done":
        return build_result(state, models, read_output(state, config.output))
    result, error = build_result(state, models), state.ended and restore_error(state.ended)
    if isinstance(error, Halted):
        error.result = result
    return error or result


def build_result(state: State, models: Mapping[str, Model], output: Any = NO_OUTPUT) -> Result[Any]:
    """Return the current run of `state` as a result with `output`. `models` provide prices."""
    run_usage = state.tally
    compute_cost = partial(_compute_cost, run_usage.usd, state.run.unpriced_charges[:], models)
    return Result(
        state.session,
        state.pending,
        state.snapshot_messages(),
        state.new_messages,
        run_usage.usage,
        run_usage.steps,
        run_usage.estimated,
        compute_cost,
        output,
    )


def _compute_cost(
    usd: float, charges: Sequence[Charge], models: Mapping[str, Model]
) -> float | None:
    """Add the cost of `charges` to `usd`, loading the prices of `models` on first use."""
    for charge in charges:
        price = models[charge.model].get_info_sync().price if charge.model in models else None
        if price is None or (cost := price.cost(charge.usage)) is None:
            return None
        usd += cost
    return usd


def read_output(state: State, output_type: OutputType | None) -> Any:
    """Return the latest answer in `state`. Raise `ToolError` if it is not a valid `output_type`."""
    text = state.reply.text if state.reply else ""
    if output_type is None:
        return text
    call = find_final_call(state)
    return output_type.parse_json(call.arguments) if call else output_type.parse_text(text)


def find_final_call(state: State) -> Call | None:
    """Return the latest `final_answer` call in `state`, unless the model has an unread failure."""
    if state.reply is None or any(result.failed for result in state.results.values()):
        return None
    return next((call for call in reversed(state.reply.calls) if call.name == FINAL_ANSWER), None)


def describe_error(error: Exception) -> Ended:
    """Return the entry for a run that raised `error`. Only loopwright's errors have a `message`."""
    if not isinstance(error, Error):
        text = format_stored_error(error)
        return Ended("failed", type(error).__name__, at=now(), exception_text=text)
    details: dict[str, Any] = {"parameter": error.parameter} if error.parameter else {}
    if isinstance(error, Halted):
        return Ended("halted", error.reason, clean(error.message), at=now(), details=details)
    if isinstance(error, ModelError):
        details["message"] = mask_secrets(clean(error.message))
        details |= {name: getattr(error, name) for name in _MODEL_ERROR_FIELDS}
    message = mask_secrets(clean(str(error)))
    return Ended("failed", type(error).__name__, message, at=now(), details=details)


def restore_error(end_entry: Ended) -> Error | None:
    """Return the exception that `end_entry` describes, or None if the run returned a result."""
    if end_entry.status in ("done", "paused"):
        return None
    if end_entry.status == "halted":
        return Halted(end_entry.reason, end_entry.message, **end_entry.details)
    if end_entry.reason == ModelError.__name__:
        fields: dict[str, Any] = {"message": end_entry.message, **end_entry.details}
        return ModelError(**fields)
    error_type = getattr(errors, end_entry.reason, None)
    if isinstance(error_type, type) and issubclass(error_type, Error):
        return error_type(end_entry.message, **end_entry.details)
    return RunFailed(end_entry.reason, end_entry.message)
