import sys

import pytest

import loopwright as lw
from loopwright.batch import run_batch
from loopwright.evals import Case, evaluate
from loopwright.testing import ScriptedModel, call


def build_model(*calls):
    def generate_reply(request):
        result_count = sum(isinstance(message, lw.ToolResult) for message in request.messages)
        return calls[result_count] if result_count < len(calls) else "Done"

    return ScriptedModel(generate_reply)


def build_agent(route, path):
    """Return an agent that reads `path` at run time, through `route`."""

    def read_instructions(ctx):
        return f"{path.read_text()} {ctx.user} {ctx.depth} {ctx.state.history[0].text}"

    class RemoteTools(lw.Extension):
        async def tools(self, ctx):
            return [lw.tool(lambda: "", name="search", description=path.read_text())]

    if route == "tools":
        return lw.Agent(build_model(), extensions=[RemoteTools()])
    if route == "skill_file":
        (path.parent / "SKILL.md").write_text("---\nname: tone\ndescription: Tone.\n---\nBody")
        return lw.Agent(build_model(), extensions=[lw.Skills(path.parent)])
    agent = lw.Agent(build_model(), name="billing", instructions=read_instructions)
    if route == "sub_agent":
        return lw.Agent(build_model(call("billing", task="Go")), tools=[agent.as_tool()])
    if route == "program":
        model = build_model(call("run_code", code="await billing(task='Go')"))
        return lw.Agent(model, tools=[agent.as_tool()], extensions=[lw.CodeMode()])
    if route == "handoff":
        handoff = lw.Handoff([agent], back=True)
        return lw.Agent(build_model(call("transfer_to_billing")), extensions=[handoff])
    return agent


@pytest.fixture
def path(tmp_path):
    (tmp_path / "tone").mkdir()
    (path := tmp_path / "tone" / "style.txt").write_text("Be brief.")
    return path


@pytest.mark.parametrize(
    "route", ["instructions", "tools", "skill_file", "sub_agent", "program", "handoff"]
)
async def test_evaluation_restarts_only_after_a_run_time_change(route, path):
    store = lw.Store()

    async def is_reused():
        agent = build_agent(route, path).replace(store=store)
        report = await evaluate(agent, [Case("Go", "Done", user="ann")], name="kept")
        assert report.pass_rate == 1
        return report.cases[0].trials[0].earlier

    assert [await is_reused(), await is_reused()] == [False, True]
    path.write_text("Be thorough.")
    assert [await is_reused(), await is_reused()] == [False, True]


async def list_outputs(agent, prompts=("one",), **options):
    return [item.output async for item in run_batch(agent, prompts, name="nightly", **options)]


async def test_run_batch_rejects_the_answers_of_another_agent(path, caplog):
    agent = build_agent("instructions", path)
    assert await list_outputs(agent) == await list_outputs(agent) == ["Done"]
    with pytest.raises(lw.ConfigError, match="allow_changed_agent"):
        await list_outputs(agent.replace(model=ScriptedModel("New")))
    path.write_text("Be thorough.")
    with pytest.raises(lw.ConfigError, match="has changed"):
        await list_outputs(agent)
    assert await list_outputs(agent, allow_changed_agent=True) == ["Done"]
    assert await list_outputs(agent, ["one", "two"]) == ["Done", "Done"]
    assert "keeps 1 result" in caplog.text


MCP_SERVER = """
import json, sys
RESULTS = {
    "initialize": {
        "protocolVersion": "2025-06-18",
        "capabilities": {"tools": {}},
        "serverInfo": {"name": "server", "version": "1"},
    },
    "tools/list": {"tools": [{"name": "find", "inputSchema": {"type": "object"}}]},
}
for request in map(json.loads, sys.stdin):
    if "id" in request:
        result = RESULTS.get(request["method"])
        body = {"result": result} if result else {"error": {"code": -32601, "message": "Unknown"}}
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **body}), flush=True)
"""


@pytest.mark.parametrize("uses_search", [False, True])
async def test_mcp_connection_is_not_a_change(uses_search):
    servers = lw.MCP({"server": {"command": sys.executable, "args": ["-c", MCP_SERVER]}})
    extension = lw.ToolSearch([servers]) if uses_search else servers
    agent = lw.Agent(build_model(), extensions=[extension])
    try:
        reports = [await evaluate(agent, [Case("Go")], name="kept") for _ in range(2)]
    finally:
        await servers.close()
    trials = [report.cases[0].trials[0] for report in reports]
    assert [(trial.status, trial.earlier) for trial in trials] == [
        ("passed", False),
        ("passed", True),
    ]
