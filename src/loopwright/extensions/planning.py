"""A plan that the model writes and updates with a tool."""

from collections.abc import Sequence
from typing import Any, Literal, TypedDict

from loopwright.context import Context
from loopwright.errors import ToolError, check_flags
from loopwright.extension import Extension, Order, ProceedRun
from loopwright.messages import Prompt
from loopwright.result import Halted, Result
from loopwright.tools import Tool, tool

_PLAN_NOTE = "plan"
_MAX_STEPS = 100
_MAX_REMINDERS = 3


class Step(TypedDict):
    step: str
    status: Literal["pending", "in_progress", "done", "skipped"]


# Read-only because it changes only the journal. Not eager, so an incomplete reply saves no plan.
@tool(read_only=True, public=True, eager=False, in_programs=False)
async def update_plan(ctx: Context[Any], steps: list[Step]) -> str:
    """Write your plan, or update it as you work.

    Args:
        steps: The whole plan, in order, finished steps included. It replaces the last one.
    """
    plan = [Step(step=" ".join(item["step"].split()), status=item["status"]) for item in steps]
    if len(plan) > _MAX_STEPS or not all(item["step"] for item in plan):
        raise ToolError(f"Not saved: steps must have at most {_MAX_STEPS} items, all non-blank.")
    text = _format_steps(plan)
    if len(text) > ctx.room:  # The plan is pinned, so compaction cannot shorten it.
        raise ToolError(f"Not saved: the plan exceeds the limit of {ctx.room} characters.")
    ctx.note(_PLAN_NOTE, plan, pin=text and f"Your plan at this point:\n{text}")
    open_steps = _filter_open_steps(plan)
    if not open_steps:
        return "Saved. None is open."
    return f"Saved. {len(open_steps)} open; next: {open_steps[0]['step']}"


class Planning(Extension):
    """Add the `update_plan` tool. Each version of the plan is stored as a `plan` note.

    With `must_finish`, an answer is rejected while a step is neither done nor skipped, unless a
    call is pending, since the step may depend on it.

    A plan has up to 100 steps, each `pending`, `in_progress`, `done` or `skipped`. Tools and
    extensions read it from `ctx.state.conversation_notes["plan"][-1].data`. It lasts across the
    prompts of a session, and a rewind restores the earlier version. An update needs no approval in
    a tainted session, and a truncated reply changes no plan. A run that halts with reason `plan`
    can be resumed.
    """

    order = Order.PLANNING
    only_reads = True

    def __init__(self, *, must_finish: bool = False) -> None:
        check_flags(must_finish=must_finish)
        self._must_finish = must_finish

    async def tools(self, ctx: Context[Any]) -> Sequence[Tool]:
        return (update_plan,)

    async def instructions(self, ctx: Context[Any]) -> str:
        text = (
            f"For work of several steps, first write a plan with {update_plan.name}, and update "
            "it as you finish each step. A simple request needs no plan."
        )
        requirement = " Answer only when every step is done or skipped."
        return text + requirement if self._must_finish else text

    async def wrap_run(
        self, ctx: Context[Any], prompt: Prompt | None, proceed: ProceedRun
    ) -> Result[Any]:
        result = await proceed(prompt)
        reminders: list[list[Step]] = []
        while self._must_finish and result.done and (open_steps := _get_open_steps(ctx)):
            if result.pending:
                break
            if reminders.count(open_steps) >= _MAX_REMINDERS:
                message = f"The plan has open steps after {_MAX_REMINDERS} reminders"
                raise Halted("plan", f"{message}:\n{_format_steps(open_steps)}")
            reminders.append(open_steps)
            text = (
                f"Your plan has open steps:\n{_format_steps(open_steps)}\nDo them, or mark them "
                f"done or skipped with {update_plan.name}. Then give your whole answer."
            )
            result = await proceed(Prompt(text, source=_PLAN_NOTE))
        return result


def _get_open_steps(ctx: Context[Any]) -> list[Step]:
    notes, setup = ctx.state.conversation_notes.get(_PLAN_NOTE), ctx.state.setup
    # After a handoff, the active agent may not have update_plan.
    can_update = setup and update_plan.name in setup.tools
    return _filter_open_steps(notes[-1].data) if notes and can_update else []


def _filter_open_steps(plan: Sequence[Step]) -> list[Step]:
    return [item for item in plan if item["status"] in ("pending", "in_progress")]


def _format_steps(plan: Sequence[Step]) -> str:
    return "\n".join(f"- [{item['status']}] {item['step']}" for item in plan)
