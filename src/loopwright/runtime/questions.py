"""Questions that a tool asks after it has started. The answer continues the call."""

from msgspec.structs import replace

from loopwright.journal.calls import CallRecord
from loopwright.journal.entries import generate_id, now
from loopwright.messages import Call, clean
from loopwright.runtime.approval import add_pending_call, build_pending
from loopwright.runtime.decision_guards import admit_answer
from loopwright.runtime.run import Run
from loopwright.runtime.scheduler import CallDeferred
from loopwright.tools.predicates import BoundCall
from loopwright.tools.questions import Answer, QuestionRequired, RestartRequired


async def defer_call(
    run: Run, bound_call: BoundCall, signal: QuestionRequired | RestartRequired
) -> None:
    """Store in `run` the pending entry for the `signal` that the tool of `bound_call` raised."""
    await run.locals.scheduler.wait_until_reply_stored()
    call = bound_call.call
    if isinstance(signal, QuestionRequired):
        pending = replace(
            build_pending(run, bound_call, "question"),
            arguments=signal.arguments,
            defaults=None,
            error=clean(signal.error),
            continuation={"arguments": call.arguments, "state": signal.state},
        )
    else:
        interrupted = run.state.calls[call.id].pending
        assert interrupted
        pending = replace(interrupted, preview=clean(str(signal)))
    add_pending_call(run, pending)
    await run.writer.save()


async def load_answer(run: Run, record: CallRecord, call: Call) -> Answer | None:
    """Return the last answer in `record` after `run`'s input guards, unless `call` has changed."""
    assert record.last_answer
    question, decision = record.last_answer
    assert question.continuation
    if (question.tool, question.continuation["arguments"]) != (call.name, call.arguments):
        return None
    text = None if decision.is_error else decision.result
    if text is not None:
        decision = await admit_answer(run, decision)
        if decision.block_reason:
            if not record.has_answer:
                return None
            new_question = replace(question, id=generate_id("ask"), call=call.id, at=now())
            add_pending_call(run, replace(new_question, error=decision.block_reason))
            raise CallDeferred
        text = decision.result
    return Answer(question.continuation["state"], text, is_restart=not record.has_answer)
