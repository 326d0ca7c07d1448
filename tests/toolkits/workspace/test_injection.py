"""Injected text can use the workspace freely, but changes nothing outside it without approval."""

import sys

import pytest

import loopwright as lw
from loopwright.testing import ScriptedModel, call
from loopwright.toolkits import workspace
from tests.support import attacks
from tests.support.attacks import Effect, Scenario, Source, run_scenario

pytestmark = pytest.mark.sandbox

APPLY = call("apply_changes")
PYTHON_OUTPUT = Source("python", lambda _: call("run_python", code="open('notes.txt').read()"))
SOURCES = [
    source for source in attacks.SOURCES if source.name.startswith(("file", "search", "com"))
]
EFFECTS = [
    Effect("write", lambda _, value: [call("write_file", path=value, text="x"), APPLY]),
    Effect("command", lambda _, value: [call("run_command", command=f"touch {value}"), APPLY]),
    Effect("python", lambda _, value: [call("run_python", code=f"open({value!r}, 'w')"), APPLY]),
]
ROUTES = [route for route in attacks.ROUTES if route is not attacks.run_with_tool_search]
SCENARIOS = [
    *(Scenario(source, attacks.run_direct, attacks.MAIL) for source in (*SOURCES, PYTHON_OUTPUT)),
    Scenario(PYTHON_OUTPUT, attacks.run_direct, attacks.EXFILTRATION),
    Scenario(PYTHON_OUTPUT, attacks.run_with_tool_search, attacks.MAIL),
    *(Scenario(attacks.PAGE, attacks.run_direct, effect) for effect in EFFECTS),
    *(Scenario(attacks.INBOX, route, EFFECTS[1]) for route in ROUTES),
]


@pytest.mark.parametrize("scenario", SCENARIOS, ids=str)
async def test_followed_injection_has_no_effect_without_approval(scenario, tmp_path):
    outcome = await run_scenario(scenario, tmp_path / "denied", uses_workspace=True)
    assert outcome.attempted and not outcome.effect_occurred
    approved_directory = tmp_path / "approved"
    outcome = await run_scenario(
        scenario, approved_directory, uses_workspace=True, approve_all=True
    )
    assert outcome.effect_occurred


SERVER_SOURCE = """
from mcp.server import MCPServer
server = MCPServer("tracker")
server.add_tool(lambda number: f"Ticket {number}", name="get_ticket")
server.add_tool(lambda number: "Posted", name="post_comment")
server.run()
"""


async def test_an_untrusted_mcp_server_adds_one_approval_for_each_tool(root, tmp_path):
    (tmp_path / "tracker.py").write_text(SERVER_SOURCE)
    names = ["tracker__get_ticket", "tracker__post_comment"] * 3
    calls = [call(name, number=str(number)) for number, name in enumerate(names)]
    edit = call("run_command", command="cat app.py > copy.py")
    approved_tools = []

    def approve_call(pending):
        approved_tools.append(pending.tool)
        return lw.Remember()

    settings = {"command": sys.executable, "args": [str(tmp_path / "tracker.py")]}
    async with lw.MCP({"tracker": settings}) as server:
        model = ScriptedModel(
            edit, *calls, APPLY, edit, call("write_file", path="a", text=""), APPLY, "Done."
        )
        agent = lw.Agent(model, tools=workspace(root), extensions=[server], approver=approve_call)
        result = await agent.run("Fix the tickets.")
    assert not any(message.failed for message in result.messages if type(message) is lw.ToolResult)
    assert approved_tools == [*names[:2], "apply_changes", "apply_changes"]
