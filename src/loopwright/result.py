"""How a run ends: with a `Result`, or with `Halted`, which carries a partial one."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from loopwright.errors import Error, NoOutput
from loopwright.messages import Media, Message, Pending, ToolResult, Usage

NO_OUTPUT: Any = ...


@dataclass(eq=False, repr=False)
class Result[Output = str]:
    """An answer or a pause. The totals cover the whole run, with its resumes and sub-agents.

    Attributes:
        session: The id of the session.
        pending: The calls that wait for a decision. With an answer, only kept calls do.
        new_messages: The messages that this run added, its prompt included.
        usage: The tokens used, including sub-agents and auxiliary calls such as summaries.
        steps: The number of replies from the agent's own model.
        estimated: Whether `usage` and `cost` include an estimate for unreported usage.
    """

    session: str
    pending: list[Pending]
    _load_messages: Callable[[], list[Message]]
    new_messages: list[Message]
    usage: Usage
    steps: int
    estimated: bool
    _compute_cost: Callable[[], float | None]
    _output: Any = NO_OUTPUT

    @cached_property
    def messages(self) -> list[Message]:
        """Every message of the session, including those that the model no longer receives.

        In a long, compacted session, the first access blocks while it reads those from the store.
        It fails if the session has been deleted. `new_messages` never reads the store.
        """
        return self._load_messages()

    @property
    def done(self) -> bool:
        """Whether there is an answer."""
        return self._output is not NO_OUTPUT

    @property
    def output(self) -> Output:
        """The answer. Raises `NoOutput` if there is none."""
        if self.done:
            output: Output = self._output
            return output
        resume = f"agent.resume({self.session!r}"
        if not self.pending:
            raise NoOutput(f"The run stopped before an answer. Continue it with {resume}).")
        tools, first = ", ".join(pending.tool for pending in self.pending), self.pending[0]
        decision = (
            f"results={{{first.id!r}: ...}}" if first.needs_result else f"approve=[{first.id!r}]"
        )
        raise NoOutput(
            f"The run is paused: {tools} must be decided. See result.pending, then "
            f"call {resume}, {decision})."
        )

    @property
    def cost(self) -> float | None:
        """The cost in USD, or None if any request had no known price.

        A run with no database, user or limit does not load the prices, so the first read in such a
        process blocks for about 0.1 s.
        """
        return self._compute_cost()

    @property
    def media(self) -> list[Media]:
        """The images and files that this run's tools returned, oldest first."""
        results = (message for message in self.new_messages if type(message) is ToolResult)
        return [item for result in results for item in result.media]

    def __getstate__(self) -> dict[str, Any]:
        """Replace the functions, which refer to the store, models and their connections."""
        return vars(self) | {
            "_load_messages": partial(_return_value, self.messages),
            "_compute_cost": partial(_return_value, self.cost),
        }

    def __repr__(self) -> str:
        outcome = f"output={self._output!r:.200}" if self.done else f"pending={self.pending!r}"
        return f"Result({outcome}, session={self.session!r}, steps={self.steps})"


def _return_value[T](value: T) -> T:
    return value


class Halted(Error):
    """The run stopped without an answer. `result` has its messages and totals at that time.

    The built-in values of `reason` are:

    - `steps`, `tokens`, `seconds`, `usd`, `user_usd`, `pool_usd`: that limit of the `Budget` was
      reached.
    - `repeating`: the model made the same call five times with no new result.
    - `truncated`: the answer reached the output limit.
    - `refusal`: the model declined, or the provider returned a policy error.
    - `unknown_stop`: the reply ended for an unknown reason.
    - `empty`: two consecutive answers were empty.
    - `invalid_output`: the answer did not fit `output_type` after three corrections.
    - `context`: the request exceeds the context window, and cannot be compacted further.
    - `guardrail`: a guardrail blocked the input or the output.
    - `plan`: a plan stayed open.
    - `cancelled`: `Store.cancel` was called.

    Args:
        reason: The limit or condition that stopped it. An extension may use its own string.
        message: What happened, and what to do next.
        parameter: The name of the parameter that the caller should change, if there is one.
    """

    result: Result[Any]

    def __init__(self, reason: str, message: str = "", *, parameter: str = "") -> None:
        super().__init__(reason, message, parameter=parameter)
        self.reason = reason
        self.message = message

    def __str__(self) -> str:
        return f"Halted ({self.reason}): {self.message}"


def build_timeout_error(seconds: float | None) -> Halted:
    message = f"No answer after {seconds:g} s. Raise the seconds limit to continue."
    return Halted("seconds", message, parameter="seconds")
