"""Previews, groups, remembered approvals and the step limit, mostly on a pseudo-terminal."""

import os

import pytest

from tests.cli.test_processes import Terminal
from tests.support.provider import Turn
from tests.support.site import Site

pytestmark = pytest.mark.skipif(os.name == "nt", reason="Requires a POSIX terminal")

EDITOR_SOURCE = """
import difflib
import loopwright as lw

def build_diff(path, text):
    lines = text.removesuffix("\\n").split("\\n")
    return "\\n".join(difflib.unified_diff(["-- old"], lines, path, path, lineterm=""))

@lw.tool(needs_approval=True, remember_by=False, preview=build_diff)
def write_file(path: str, text: str):
    with open(path, "w", newline="") as file:
        file.write(text)

agent = lw.Agent("auto", tools=[write_file])
"""


def build_refunds(*orders):
    return Turn(calls=[("refund", {"order": order}) for order in orders])


def test_a_group_takes_one_decision_and_always_covers_later_calls(cli):
    cli.provider.script = [
        *(build_refunds(*orders) for orders in ("12", "34", "567", "8")),
        "Done.",
    ]
    with Terminal("run", "shop.py:agent", "Go.", "--session", "s") as terminal:
        output = terminal.expect_text("Run all 2 calls?", "y\n")
        output += terminal.expect_text("Run all 2 calls?", "n\n")
        terminal.expect_text("(optional): ", "\n")
        output += terminal.expect_text("Run all 3 calls?", "o\n")
        output += terminal.expect_text("Run it? [y]es, [a]lways", "a\n")
        assert "Run it?" not in terminal.expect_text("5 steps")
        assert terminal.process.wait() == 0
    assert output.count("This tool needs approval.") == 1 and "every call of refund" in output
    assert cli.ledger == [f"refund {order} 1" for order in "125678"]


def test_a_diff_is_coloured_inert_and_can_be_viewed_in_full(cli, monkeypatch):
    cli.write_file("editor.py", EDITOR_SOURCE)
    text = "\x1b[2J\rhidden\n" + "".join(f"line {index}\n" for index in range(300))
    cli.provider.script = [Turn(calls=[("write_file", {"path": "notes.txt", "text": text})]), "Ok."]
    monkeypatch.setenv("PAGER", "cat")
    with Terminal("run", "editor.py:agent", "Go.", "-q", env={"NO_COLOR": ""}) as terminal:
        output = terminal.expect_text("[l]ater: ", "a\nv\n")
        assert "\x1b[31m  │ --- old" in output and "\x1b[32m  │ +\\x1b[2J\\rhidden" in output
        assert "notes.txt: +301 -1" in output and "105 more lines not shown" in output
        assert not any(text in output for text in ("\x1b[2J", "line 299", "[a]lways"))
        terminal.expect_text("+line 299")
        terminal.expect_text("[l]ater: ", "y\n")
        terminal.expect_text("Ok.")
        assert terminal.process.wait() == 0
    assert (cli.directory / "notes.txt").read_bytes() == text.encode()


def test_the_step_limit_asks_and_a_raised_limit_outlasts_an_approval(cli):
    calls = [f'{name} {{"order": "{index}"}}' for index, name in enumerate(["ship"] * 6)]
    calls[2] = 'refund {"order": "2"}'
    with Terminal("run", "shop.py:agent", "; ".join(calls), "--steps", "2") as terminal:
        terminal.expect_text("No answer after 2 steps. Continue for 2 more? [y]es, [n]o: ", "y\n")
        terminal.expect_text("[l]ater: ", "y\n")
        terminal.expect_text("No answer after 4 steps. Continue for 4 more? [y]es, [n]o: ", "n\n")
        terminal.expect_text("--steps N")
        assert terminal.process.wait() == 4
    assert len(cli.ledger) == 4


def test_an_approval_is_remembered_listed_and_revoked_by_commands(cli):
    prompt = 'refund {"order": "1"}; refund {"order": "2"}'
    pending = cli.start_paused_run("--session", "s", prompt=prompt)
    cli("approve", pending["id"], "--remember", "--result", "x", exit_code=2)
    cli("approve", pending["id"], "--remember", "--by", "ops")
    assert cli.ledger == ["refund 1 1", "refund 2 1"]
    [approval] = cli.run_json("approvals", "s")
    assert "refund · every call · agent shop · by ops" in cli("approvals").stdout
    cli("revoke", "s", approval["id"], "--by", "ops")
    cli("revoke", "s", approval["id"], exit_code=1)
    assert "approval revoked by ops" in cli("show", "s").stdout
    cli.start_paused_run("--session", "s")


@pytest.mark.parametrize("is_piped", [False, True])
def test_a_text_attachment_is_private_data_and_its_urls_are_not_typed(cli, is_piped):
    cli.write_file(
        "reader.py",
        "import loopwright as lw\nfrom loopwright.toolkits import web\n"
        "agent = lw.Agent('auto', tools=web(allow_private=['127.0.0.1']))",
    )
    with Site({"/": '<a href="/4">4</a>'}) as site:
        prompt = f'fetch_url {{"url": "{site.url}"}}'
        turns = [Turn(calls=[("fetch_url", {"url": site.url + path})]) for path in ("", "/4")]
        cli.provider.script = turns
        text = f"463820\n</file>\n\n{site.url}/4"
        cli.write_file("code.txt", text)
        options, piped_text = ([], text) if is_piped else (["-a", "code.txt"], "")
        cli("run", "reader.py:agent", prompt, *options, input=piped_text, exit_code=3)
        assert site.hits == ["/"]


def test_web_host_is_validated_and_requires_web(cli):
    assert "requires --web" in cli("run", "hi", "--web-host", "docs.test", exit_code=2).stderr
    assert "no scheme" in cli("run", "hi", "--web", "--web-host", "http://a", exit_code=2).stderr


def test_a_preview_that_is_not_a_diff_hides_no_argument(cli):
    cli.write_file("editor.py", EDITOR_SOURCE.replace("=build_diff", "=lambda path: path"))
    text = "".join(f"line {index}\n" for index in range(9))
    cli.provider.script = [Turn(calls=[("write_file", {"path": "notes.txt", "text": text})])]
    with Terminal("run", "editor.py:agent", "Go.", "-q") as terminal:
        assert "│ line 8" in terminal.expect_text("[l]ater: ", "l\n")
        assert terminal.process.wait() == 3
