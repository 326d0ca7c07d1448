"""How the commands show programs and their calls."""

import os

import pytest

from tests.cli.test_processes import Terminal
from tests.support.provider import Turn

LOOKUP_SOURCE = """
import loopwright as lw
from shop import refund

@lw.tool(read_only=True)
async def look_up(id: int) -> int:
    if id < 0:
        raise lw.ToolError("No such order.")
    return id

agent = lw.Agent("auto", tools=[look_up, refund])
"""
PROGRAM = """\
import asyncio
# \x1b[2J
await asyncio.gather(*[look_up(id=id) for id in range(299)])
try:
    await look_up(id=-1)
except RuntimeError:
    pass
await asyncio.gather(refund(order="1"), refund(order="2"))"""
ARGUMENTS = "run", "lookup.py:agent", "Go.", "--code", "--session", "s"


@pytest.fixture(autouse=True)
def script_program(cli):
    cli.write_file("lookup.py", LOOKUP_SOURCE)
    cli.provider.script = [Turn(calls=[("run_code", {"code": PROGRAM})]), "Done."]


def test_commands_show_a_program_and_a_sample_of_its_calls(cli):
    live_output = cli(*ARGUMENTS, exit_code=3).stderr
    pending_output = cli("pending").stdout
    assert pending_output.count("refund (from a program)") == 2
    assert "program · paused · 302 calls" in cli("show").stdout
    cli("approve", *(item["id"] for item in cli.run_json("pending")))
    assert cli.ledger == ["refund 1 1", "refund 2 1"]

    tree = cli("show").stdout
    for output in (live_output, tree):
        assert "┆ import asyncio\n" in output and "\x1b" not in output
        assert "No such order." in output and "more calls of look_up" in output
        assert "look_up(id=4)" in output and "look_up(id=5)" not in output
        assert output.count("\n") < 60
    assert "program · done · 302 calls" in tree and "… 294 more calls of look_up · ok" in tree
    assert "sub-agent" not in tree and "unknown" not in tree and "step 3" not in tree
    assert cli("show", "--full").stdout.count("─ look_up(") == 300

    step = next(node for node in cli.run_json("show")["children"] if node["type"] == "reply")
    program = step["children"][0]["children"][0]
    assert (program["type"], program["source"]) == ("program", PROGRAM)
    assert [node["name"] for node in program["children"]] == ["look_up"] * 300 + ["refund"] * 2
    [session], [usage] = cli.run_json("runs"), cli.run_json("usage")
    assert (session["steps"], usage["requests"], usage["unpriced"]) == (2, 2, 0)
    assert session["cost"] == pytest.approx(usage["cost"])
    assert "No difference" in cli("replay").stdout

    cli("fork", "s", "--into", "copy")
    cli("delete", "s", "--yes")
    assert "program · done · 302 calls" in cli("show", "copy").stdout


def test_a_program_that_a_new_prompt_closed_is_shown_as_stopped(cli):
    cli(*ARGUMENTS, exit_code=3)
    cli("run", "Never mind.", "--session", "s")
    tree = cli("show").stdout
    assert "program · stopped" in tree and "program · paused" not in tree


@pytest.mark.skipif(os.name == "nt", reason="Requires a POSIX terminal")
def test_the_calls_of_a_step_share_one_prompt(cli):
    with Terminal(*ARGUMENTS) as terminal:
        output = terminal.expect_text("Run all 2 calls?", "y\n")
        assert output.count("refund (from a program)") == 2
        assert "import asyncio" not in terminal.expect_text("2 steps")
    assert cli.ledger == ["refund 1 1", "refund 2 1"]
