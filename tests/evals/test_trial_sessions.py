import pytest

import loopwright as lw
from loopwright.evals import Case, evaluate
from loopwright.testing import ScriptedModel, call


async def test_only_the_evaluation_continues_a_trial(tmp_path):
    outage, ledger = tmp_path / "outage", tmp_path / "ledger"

    def refund() -> str:
        """Refund the order."""
        ledger.touch()
        return "refunded"

    def generate_reply(request):
        if outage.exists():
            raise RuntimeError("outage")
        return "Done" if isinstance(request.messages[-1], lw.ToolResult) else call("refund")

    agent = lw.Agent(ScriptedModel(generate_reply), tools=[refund])
    outage.touch()
    session = (await evaluate(agent, [Case("Go")], name="kept")).cases[0].trials[0].session
    outage.unlink()
    with pytest.raises(lw.ConfigError, match="from an evaluation"):
        await agent.resume(session)

    report = await evaluate(agent, [Case("Go")], name="kept")
    assert report.pass_rate == 1 and report.cases[0].trials[0].session == session
    for target in (session, await lw.fork(agent.store, session)):
        with pytest.raises(lw.ConfigError, match="from an evaluation"):
            await agent.run("Again", session=target)
    assert not ledger.exists()
