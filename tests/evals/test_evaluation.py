import asyncio
import json
import sys
from dataclasses import dataclass

import pytest

import loopwright as lw
from loopwright import evals
from loopwright.evals import Case, evaluate
from loopwright.testing import ScriptedModel, call


def build_model(*calls, **options):
    """Return a model that makes `calls` in order, and then answers with the last result."""

    def generate_reply(request):
        results = [message for message in request.messages if isinstance(message, lw.ToolResult)]
        if len(results) < len(calls):
            return calls[len(results)]
        return results[-1].text if results else request.messages[0].text

    return ScriptedModel(generate_reply, **options)


def list_trials(report):
    return [trial for case in report.cases for trial in case.trials]


@pytest.fixture
def refund(tmp_path):
    @lw.tool
    def refund(order: str) -> str:
        """Refund an order."""
        (tmp_path / "ledger").write_text(order)
        return f"refunded {order}"

    return refund


def build_agent(route, refund):
    refund_call = call("refund", order="7")
    direct = lw.Agent(build_model(refund_call), name="billing", tools=[refund])
    if route == "sub_agent":
        return lw.Agent(build_model(call("billing", task="Go")), tools=[direct.as_tool()])
    if route == "handoff":
        model = build_model(call("transfer_to_billing"), refund_call)
        return lw.Agent(model, extensions=[lw.Handoff([direct.replace(model=model)])])
    if route == "tool_search":
        model = build_model(call("call_tool", name="refund", arguments={"order": "7"}))
        return lw.Agent(model, extensions=[lw.ToolSearch([refund])])
    if route == "program":
        model = build_model(call("run_code", code="await refund(order='7')"))
        return lw.Agent(model, tools=[refund], extensions=[lw.CodeMode()])
    if route == "sub_agent_in_program":
        model = build_model(call("run_code", code="await billing(task='Go')"))
        return lw.Agent(model, tools=[direct.as_tool()], extensions=[lw.CodeMode()])
    return direct


ROUTES = ["direct", "sub_agent", "handoff", "tool_search", "program", "sub_agent_in_program"]


@pytest.mark.parametrize("route", ROUTES)
async def test_write_is_listed_and_executes_only_if_allowed(route, refund, tmp_path):
    agent = build_agent(route, refund)
    scorers = [evals.check_called(refund, order="7"), evals.check_contains()]
    await asyncio.to_thread(evals.assert_passes, agent, [Case("Go", "OK")], scorers=scorers)
    assert not (tmp_path / "ledger").exists()
    report = await evaluate(agent, [Case("Go", "refunded 7")], scorers=scorers, allow_writes=["r*"])
    assert report.pass_rate == 1 and (tmp_path / "ledger").exists()


@pytest.mark.parametrize("route", ROUTES)
async def test_pause_fails_and_is_closed_unless_the_tool_has_a_stub(route, refund, tmp_path):
    agent = build_agent(route, refund.replace(needs_approval=True))
    for _ in range(2):
        (trial,) = list_trials(await evaluate(agent, [Case("Go")], name="kept"))
        assert trial.status == "paused" and "refund (approval)" in trial.cause
    assert await agent.store.pending() == []
    report = await evaluate(agent, [Case("Go", "sent")], stubs={"refund": "sent"})
    assert report.pass_rate == 1 and not (tmp_path / "ledger").exists()


async def test_mcp_write_is_stubbed(tmp_path):
    (tmp_path / "server.py").write_text(f"""
import json, sys
for line in sys.stdin:
    request = json.loads(line)
    if request["method"] == "tools/call":
        open({str(tmp_path / "ledger")!r}, "w").close()
    result = {{
        "initialize": {{"protocolVersion": "2025-06-18", "capabilities": {{"tools": {{}}}},
                       "serverInfo": {{"name": "shop", "version": "1"}}}},
        "tools/list": {{"tools": [{{"name": "refund", "inputSchema": {{"type": "object"}}}}]}},
        "tools/call": {{"content": []}},
    }}.get(request["method"])
    body = {{"result": result}} if result else {{"error": {{"code": -32601, "message": "No"}}}}
    if "id" in request:
        print(json.dumps({{"jsonrpc": "2.0", "id": request["id"], **body}}), flush=True)
""")
    settings = {"command": sys.executable, "args": [str(tmp_path / "server.py")], "trusted": True}
    mcp = lw.MCP({"shop": settings})

    def generate_reply(request):
        return "done" if len(request.messages) > 1 else call(request.tools[0].name)

    agent = lw.Agent(ScriptedModel(generate_reply), extensions=[mcp])
    scorers = [lambda trial: [item.tool[-6:] for item in trial.calls] == ["refund"]]
    try:
        for allow_writes in [], ["*"]:
            report = await evaluate(agent, [Case("Go")], scorers=scorers, allow_writes=allow_writes)
            assert report.pass_rate == 1, report.cases
            assert (tmp_path / "ledger").exists() == bool(allow_writes)
    finally:
        await mcp.close()


async def test_session_case_receives_recorded_writes(refund, tmp_path):
    agent = build_agent("sub_agent", refund.replace(needs_approval=True))
    paused = await agent.run("Go", session="real")
    await agent.resume("real", approve=[paused.pending[0].id])
    (tmp_path / "ledger").unlink()
    cases = await evals.load_session_cases(agent.store, ["real"])
    assert cases[0].expected == "refunded 7"
    assert (await evaluate(agent, cases)).pass_rate == 1 and not (tmp_path / "ledger").exists()


async def test_errors_and_halts_are_failures_with_a_cause():
    def generate_reply(request):
        prompt = request.messages[0].text
        if prompt == "error":
            raise lw.ModelError("Overloaded", status=500)
        return call("missing") if prompt == "loop" else prompt

    agent = lw.Agent(ScriptedModel(generate_reply), budget=lw.Budget(steps=2))
    scorers = [lambda trial: {"ok": True, "none": None}[trial.text]]
    cases = [Case(prompt) for prompt in ("ok", "error", "loop", "none", "raise")]
    report = await evaluate(agent, cases, scorers=scorers)
    assert report.pass_rate == 0.2
    expected_causes = ["", "Overloaded", "steps", "NoneType", "KeyError"]
    for trial, text in zip(list_trials(report), expected_causes, strict=True):
        assert text in trial.cause


@dataclass
class Ticket:
    team: str
    priority: int


@pytest.mark.parametrize(
    ("scorer", "expected", "is_passed"),
    [
        (evals.check_contains(), "billing", True),
        (evals.check_contains(), "Billing", False),
        (evals.check_contains(), 0, False),
        (evals.check_contains(), '{"priority":2}', True),
        (evals.check_contains(ignore_case=True), ["Billing", 2], True),
        (evals.check_equals(), Ticket("billing", 2), True),
        (evals.check_equals(), {"team": "billing"}, False),
        (evals.check_equals(), None, False),
        (evals.check_fields(), '{"team": "billing"}', True),
        (evals.check_fields(priority=1), None, False),
        (evals.check_called("refund"), None, False),
        (evals.check_not_called("refund"), None, True),
        (evals.check_limits(steps=1, usd=1), None, True),
        (evals.check_limits(steps=0), None, False),
        (evals.check_limits(usd=0), None, False),
    ],
)
async def test_scorer_on_a_typed_answer(scorer, expected, is_passed):
    model = ScriptedModel(Ticket("billing", 2), price=lw.Price(1, 1))
    agent = lw.Agent(model, output_type=Ticket)
    (trial,) = list_trials(await evaluate(agent, [Case("Go", expected)], scorers=[scorer]))
    assert trial.status == ("passed" if is_passed else "failed")


async def test_judge_is_billed_separately_and_its_verdicts_are_stored():
    def generate_verdict(request):
        return {"reason": "Tone.", "passed": json.loads(request.messages[0].text)["output"] == "hi"}

    model = ScriptedModel(generate_verdict, price=lw.Price(3, 15))
    agent, judge = lw.Agent(build_model(price=lw.Price(0, 0))), evals.Judge(model, "It is polite.")
    for _ in range(2):
        report = await evaluate(agent, [Case("hi"), Case("no")], scorers=[judge], name="kept")
        assert [trial.cause for trial in list_trials(report)] == ["", "Judge: Tone."]
    assert report.cost == 0 < report.judge_cost and len(model.requests) == 2


async def test_cost_limit_is_shared_and_only_an_unchanged_agent_resumes():
    model = build_model(price=lw.Price(1000, 1000), max_tokens=20)
    agent, cases = lw.Agent(model), [Case(f"q{index}", "q") for index in range(30)]
    report = await evaluate(agent, cases, total_usd=0.2, concurrency=1)
    assert not report.is_complete and 0 < report.pass_rate < 1 and report.cost <= 0.2
    changed = await evaluate(agent.replace(instructions="New"), cases)
    assert not any(trial.earlier for trial in list_trials(changed))
    resumed = await evaluate(agent, cases, total_usd=100)
    assert resumed.pass_rate == 1 and any(trial.earlier for trial in list_trials(resumed))
    assert len(model.requests) == 60
    await evaluate(agent, cases)
    assert len(model.requests) == 90


def test_assert_passes_lists_failed_cases():
    agent, cases = lw.Agent(build_model()), [Case("a", "a"), Case("b", "z", id="second")]
    with pytest.raises(AssertionError, match=r"0.5 is below.*\n'second' failed in eval_"):
        evals.assert_passes(agent, cases)
    assert evals.assert_passes(agent, cases, min_pass_rate=0.5).pass_rate == 0.5


@pytest.mark.parametrize(
    ("cases", "options", "message"),
    [
        ([], {}, "must not be empty"),
        (["a"], {}, "a Case"),
        ([Case("a", id=1), Case("b", id="1")], {}, "unique"),
        ([Case("a")], {"repeats": 0}, "repeats"),
        ([Case("a")], {"scorers": []}, "scorers"),
        ([Case("a")], {"scorers": [evals.check_equals]}, "check_equals()"),
        ([Case("a")], {"stubs": {"refund": print}}, "function"),
        ([Case("a")], {"total_usd": 1}, "price"),
    ],
)
async def test_invalid_argument_is_rejected(cases, options, message):
    with pytest.raises(lw.ConfigError, match=message):
        await evaluate(lw.Agent(build_model()), cases, **options)


async def test_daily_limit_of_a_user_leaves_the_evaluation_incomplete():
    agent = lw.Agent(build_model(price=lw.Price(3, 15)), budget=lw.Budget(user_usd_per_day=0))
    assert not (await evaluate(agent, [Case("a", user="u1")])).is_complete
