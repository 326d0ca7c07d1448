"""The internal types with which a tool that has started asks a question, and gets the answer."""

from typing import Any, NamedTuple


class QuestionRequired(BaseException):
    """Makes the call pending as a question with `arguments`, and the `error` of the last answer.

    The JSON `state` is journaled, and the tool is called again with it in an `Answer`. This is not
    an `Exception`, so that it passes through the executor.
    """

    def __init__(self, arguments: dict[str, Any], state: Any, error: str = "") -> None:
        self.arguments, self.state, self.error = arguments, state, error


class RestartRequired(BaseException):
    """Leaves a write that is not idempotent pending as `interrupted`. The message says why."""


class Answer(NamedTuple):
    """The `text` that answers the question asked with `state`, or None if it was denied.

    With `is_restart`, the call was interrupted after the answer, and must start from the beginning.
    """

    state: Any
    text: str | None
    is_restart: bool
