"""Validate the output with a user function, and send each rejection to the model."""

from collections.abc import Callable
from typing import Any

from loopwright.context import Context
from loopwright.extension import Extension, ProceedRun, adapt_callback
from loopwright.messages import Prompt
from loopwright.result import Result


class Check(Extension):
    """Retry until `check` accepts the output. Each retry counts as a step of the budget.

    `check(output)` or `check(ctx, output)` returns None or True to accept the output, and a reason
    or False to reject it. It may be async. A stream emits a `retry` event after a rejection.
    """

    def __init__(self, check: Callable[..., Any]) -> None:
        self._check = adapt_callback(check, "A check")

    async def wrap_run(
        self, ctx: Context[Any], prompt: Prompt | None, proceed: ProceedRun
    ) -> Result[Any]:
        result = await proceed(prompt)
        while result.done:
            rejection = await self._check(ctx, result.output)
            if rejection is None or rejection is True or rejection == "":
                break
            suffix = f": {rejection}" if rejection else "."
            result = await proceed(Prompt(f"That answer was rejected{suffix}", source="check"))
        return result
