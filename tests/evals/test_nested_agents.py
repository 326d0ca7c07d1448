"""An evaluation also stubs the writes of the agents that a trial's code starts."""

import pytest

import loopwright as lw
from loopwright.evals import Case, evaluate
from loopwright.testing import ScriptedModel, call


def build_model(tool_call):
    def generate_reply(request):
        message = request.messages[-1]
        return message.text if isinstance(message, lw.ToolResult) else tool_call

    return ScriptedModel(generate_reply)


def build_clerk(ledger, **options):
    @lw.tool(**options)
    def refund() -> str:
        """Refund the order."""
        ledger.touch()
        return "refunded"

    return lw.Agent(build_model(call("refund")), name="clerk", tools=[refund])


def build_agent(clerk, route, **options):
    async def run_async() -> str:
        return (await clerk.run("Go", **options)).output

    async def run_stream() -> str:
        return [event async for event in clerk.stream("Go")][-1].result.output

    def run_sync() -> str:
        return clerk.run_sync("Go").output

    def run_stream_sync() -> str:
        return list(clerk.stream_sync("Go"))[-1].result.output

    async def read_instructions(ctx):
        await run_async()
        return "Be brief."

    if route == "instructions":
        return lw.Agent(ScriptedModel(lambda request: "OK"), instructions=read_instructions)
    functions = {item.__name__: item for item in (run_async, run_stream, run_sync, run_stream_sync)}
    tool = lw.tool(functions[route], name="ask", description="Ask the clerk.", read_only=True)
    return lw.Agent(build_model(call("ask")), tools=[tool])


@pytest.mark.parametrize(
    "route", ["run_async", "run_stream", "run_sync", "run_stream_sync", "instructions"]
)
async def test_nested_write_executes_only_if_allowed(tmp_path, route):
    agent = build_agent(build_clerk(ledger := tmp_path / "ledger"), route)
    for _ in range(2):  # The rerun loads the instructions again, outside any trial.
        assert (await evaluate(agent, [Case("Go", "OK")], name="kept")).pass_rate == 1
    assert not ledger.exists()
    await evaluate(agent, [Case("Go")], allow_writes=["refund"])
    ledger.unlink()
    await agent.run("Go")
    assert ledger.exists()


@pytest.mark.parametrize("route", ["run_async", "run_stream"])
async def test_stub_approves_a_nested_call(tmp_path, route):
    agent = build_agent(build_clerk(tmp_path / "ledger", needs_approval=True), route)
    report = await evaluate(agent, [Case("Go", "Stubbed")], stubs={"refund": "Stubbed"})
    assert report.pass_rate == 1 and not (tmp_path / "ledger").exists()


async def test_nested_agent_cannot_continue_a_real_session(tmp_path):
    clerk = build_clerk(tmp_path / "ledger")
    await clerk.run("Go", session="real")
    entries = await clerk.store.entries("real")
    await evaluate(build_agent(clerk, "run_async", session="real"), [Case("Go")])
    assert await clerk.store.entries("real") == entries
    assert (await clerk.run("Again", session="real")).output == "refunded"
