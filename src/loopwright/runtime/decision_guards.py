"""The guards that a decision passes before it is stored."""

from collections.abc import Sequence

from msgspec.structs import replace

from loopwright.context import Context
from loopwright.journal.decisions import (
    block_decision,
    mask_decisions,
    needs_admission,
    rewrite_decision,
)
from loopwright.journal.entries import Decision
from loopwright.messages import Pending, Prompt, clean
from loopwright.result import Halted
from loopwright.runtime.middleware import admit_prompt
from loopwright.runtime.run import Run


async def guard_decisions(run: Run, decisions: Sequence[Decision]) -> list[Decision]:
    """Return `decisions`, whose calls are pending in `run`, as they may be stored."""
    if all(decision.approved and decision.arguments is None for decision in decisions):
        return list(decisions)
    calls, guarded_decisions = {pending.id: pending for pending in run.state.pending}, []
    for decision in decisions:
        if decision.is_guarded and not run.parent:  # A replay takes it from the journal.
            _mark_checked(run, decision, [*map(id, run.extensions), *run.middleware.admit])
        guarded_decisions.append(await guard_decision(run, calls[decision.id], decision))
    if any(decision.is_rewritten for decision in guarded_decisions):
        guarded_decisions = [replace(item, is_guarded=True) for item in guarded_decisions]
    return mask_decisions(run.state, guarded_decisions)


async def guard_decision(run: Run, pending: Pending, decision: Decision) -> Decision:
    """Return the `decision` on `pending` after the guards of `run` that have not checked it."""
    if needs_admission(pending):
        decision = await admit_answer(run, decision)
        _mark_checked(run, decision, run.middleware.admit)
    return await apply_guardrails(run, pending, decision)


def _mark_checked(run: Run, decision: Decision, checks: Sequence[object]) -> None:
    """Make `checks`, which are hooks or extensions' ids, skip `decision` under `run.root`."""
    run.root.scratch.update({(check, decision.id): True for check in checks})


async def apply_guardrails(run: Run, pending: Pending, decision: Decision) -> Decision:
    """Return the `decision` on `pending` after the guardrails of `run`, the innermost first."""
    for extension in reversed(run.extensions):
        decision = await extension._guard_decision(Context(run), pending, decision)
    return decision


async def admit_answer(run: Run, decision: Decision) -> Decision:
    """Return `decision` after the `admit` hooks of `run` that did not check it before storage."""
    if decision.result is None or decision.block_reason:
        return decision
    hooks = [hook for hook in run.middleware.admit if (hook, decision.id) not in run.root.scratch]
    try:
        answer = await admit_prompt(hooks, Context(run), Prompt(decision.result, decision.media))
    except Halted as halt:
        if halt.reason != "guardrail":
            raise
        return block_decision(decision, clean(str(halt)))
    return rewrite_decision(decision, result=clean(answer.text), media=answer.media)
