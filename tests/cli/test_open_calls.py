"""Questions, external calls, kept calls, rewinds and imported history on the command line."""

import io
import os
import shlex
from types import SimpleNamespace
from urllib.request import Request, urlopen

import pytest

import loopwright as lw
from loopwright.cli.rendering import EventRenderer
from loopwright.testing import ScriptedModel
from tests.cli.test_processes import Terminal

BROWSER_SOURCE = '''
import loopwright as lw

@lw.tool(external=True)
def open_page(url: str) -> None:
    """Open a page."""
'''
TENANTS_SOURCE = """
import loopwright as lw

def get_agent(request):
    return lw.Agent("auto", name=request.headers["x-agent"])
"""
TOKEN = "t" * 32
QUESTION = 'ask_user {"question": "Which size?", "choices": ["small", "large"]}'
OPEN_PAGE = 'open_page {"url": "/a"}'
PNG = b"\x89PNG\r\n\x1a\n" + bytes(10)

requires_posix = pytest.mark.skipif(os.name == "nt", reason="Requires a POSIX terminal and quoting")


@pytest.fixture
def cli(cli):
    cli.write_file("browser.py", BROWSER_SOURCE)
    (cli.directory / "page.png").write_bytes(PNG)
    return cli


@requires_posix
def test_question_without_a_terminal_prints_the_answer_command(cli):
    output = cli("run", "--questions", QUESTION, exit_code=3).stderr
    assert '2. "large"' in output and "approve" not in output + cli("pending").stderr
    [command] = [shlex.split(line) for line in output.splitlines() if "loopwright answer" in line]
    for flags in [], ["--record-only"]:
        assert "loopwright answer" in cli("approve", command[2], *flags, exit_code=2).stderr
    cli("answer", command[2], exit_code=2)
    assert cli("answer", command[2], input="large\n").stdout == "got: large\n"


@pytest.mark.parametrize("flags", [[], ["--record-only"]])
def test_call_that_needs_approval_cannot_be_answered(cli, flags):
    pending = cli.start_paused_run()
    assert "loopwright approve" in cli("answer", pending["id"], "yes", *flags, exit_code=2).stderr
    cli("approve", pending["id"])
    assert cli.ledger == ["refund 7 1"]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["No tab", "--error"], ("error", "No tab", 0)),
        (["Home", "-a", "page.png"], ("ok", "Home", 1)),
    ],
)
def test_external_call_takes_an_error_or_media(cli, arguments, expected):
    pending = cli.start_paused_run("-T", "browser.py", prompt=OPEN_PAGE)
    cli("answer", pending["id"], *arguments)
    step = next(node for node in cli.run_json("show")["children"] if node["type"] == "reply")
    result = step["children"][0]["children"][-1]
    assert (result.get("status", "ok"), result["text"], len(result.get("media", ()))) == expected


@requires_posix
def test_chat_prompts_for_answers_and_results_and_regenerates(cli):
    with Terminal("chat", "--questions", "-T", "browser.py") as terminal:
        terminal.expect_text("> ", "!rewind\n")
        terminal.expect_text("Error: ")
        terminal.expect_text("> ", f"{QUESTION}\n")
        assert '1. "small"' in terminal.expect_text("for later): ", "2\n")
        terminal.expect_text("got: large")
        terminal.expect_text("> ", "!regenerate\n")
        terminal.expect_text("for later): ", "medium\n")
        terminal.expect_text("got: medium")
        terminal.expect_text("> ", f"{OPEN_PAGE}\n")
        for path in "absent.png", "page.png":
            terminal.expect_text("[l]ater: ", "f\n")
            terminal.expect_text("File: ", f"{path}\n")
        terminal.expect_text("[image/png]")
    assert sum(message.text == QUESTION for message in cli.provider.requests[-1].messages) == 1


def test_kept_call_is_reported_with_the_answer_and_approved_later(cli):
    pending = cli.start_paused_run("--session", "s")
    result = cli("run", "-c", "--keep-pending", "Any update?")
    assert result.stdout == "echo: Any update?\n" and "Still pending: refund" in result.stderr
    outcome = cli.run_json("rewind", "s", "--regenerate")
    assert (outcome["status"], outcome["pending"]) == ("done", [pending])
    assert [(row["status"], row["pending_count"]) for row in cli.run_json("runs")] == [("done", 1)]
    assert "PENDING" in cli("runs").stdout and pending["id"] in cli("pending").stdout
    assert "refund" not in cli("show", "--errors").stdout
    cli("approve", pending["id"])
    assert cli.ledger == ["refund 7 1"] and "PENDING" not in cli("runs").stdout
    output = cli("show").stdout
    assert "kept pending across a prompt" in output and "restores kept calls" in output


def test_kept_external_call_is_an_unresolved_write_only_after_a_rewind(cli):
    cli.start_paused_run("-T", "browser.py", "--session", "s", prompt=OPEN_PAGE)
    cli("run", "-c", "--keep-pending", "Any update?")
    assert "unresolved write" not in cli("show").stdout
    cli("rewind", "s", "-n", "2")
    output = cli("show").stdout
    assert "unresolved write" in output and "has ended" not in output


def test_show_lists_imported_and_rewound_messages(cli):
    reply = lw.Reply((lw.Call("1", "look_up", {"id": 7}),))
    history = [
        lw.Prompt("First"),
        reply,
        lw.ToolResult("1", "look_up", "Found"),
        lw.Prompt("Second"),
    ]
    agent = lw.Agent(ScriptedModel("Answer"), store="own.db")
    agent.run_sync("Third", session="s", history=history)
    assert '"Second"' in cli("rewind", "s", "-n", "2", "--by", "ops", "--store", "own.db").stderr
    assert "at most 1" in cli("rewind", "s", "-n", "2", "--store", "own.db", exit_code=2).stderr
    output = cli("show", "s", "--store", "own.db").stdout
    expected = "imported 4 messages", "─ user: First", "Found", "(rewound) user: Second", "by ops"
    assert all(text in output for text in expected), output
    nodes = cli.run_json("show", "s", "--store", "own.db")["children"]
    assert [node["text"] for node in nodes if node.get("rewound")] == ["Third", "Answer"]


@requires_posix
@pytest.mark.parametrize("flags", [[], ["--store", "own.db"]])
def test_serve_takes_a_function_of_the_request(cli, monkeypatch, flags):
    cli.write_file("tenants.py", TENANTS_SOURCE)
    monkeypatch.setenv("LOOPWRIGHT_TOKEN", TOKEN)
    assert "one agent" in cli("serve", "tenants.py:get_agent", "--fleet", exit_code=2).stderr
    with Terminal("serve", "tenants.py:get_agent", "--port", "0", *flags) as terminal:
        terminal.expect_text("per request at ")
        url = terminal.expect_text("\r\n")
        for name in "sales", "support":
            headers = {"Authorization": f"Bearer {TOKEN}", "Content-Type": "application/json"}
            request = Request(f"{url}api/runs", b'{"prompt": "Hi"}', headers | {"X-Agent": name})
            urlopen(request).close()
    assert [row["agent"] for row in cli.run_json("runs", *flags)] == ["support", "sales"]


def test_unknown_event_type_is_ignored(capsys):
    renderer = EventRenderer(io.StringIO(), as_json=False, quiet=False, verbose=True)
    renderer.render_event(SimpleNamespace(type="partial_output", output={}))
    assert renderer.stdout.getvalue() + capsys.readouterr().err == ""


def test_runs_shows_a_fork_and_the_reason_of_a_halt(cli):
    cli.start_paused_run("--session", "s")
    cli("fork", "s")
    cli("cancel", "s")
    output = cli("runs").stdout
    assert "forked" in output and "halted (cancelled)" in output
