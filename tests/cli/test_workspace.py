"""`--workspace`: one diff to approve, which is offered even if the model does not ask."""

import shlex

import pytest

from tests.cli.test_processes import Terminal
from tests.support.provider import call

pytestmark = pytest.mark.sandbox

WRITE_CALL = call("write_file", path="notes.txt", text="new\n")


@pytest.mark.parametrize("is_requested", [True, False])
def test_a_terminal_shows_one_diff(cli, is_requested):
    cli.provider.script = [WRITE_CALL, *[call("apply_changes")] * is_requested, "Wrote it."]
    with Terminal("run", "Write notes.", "--workspace", ".") as terminal:
        output = terminal.expect_text("Run it?")
        assert "+new" in output and not (cli.directory / "notes.txt").exists()
        assert "[a]lways" not in terminal.expect_text("[l]ater: ", "y\n")
        assert terminal.process.wait() == 0
    assert (cli.directory / "notes.txt").read_text() == "new\n"
    assert len(cli.provider.requests) == 2 + is_requested


def test_without_a_terminal_the_printed_command_offers_the_diff(cli):
    cli.provider.script = [WRITE_CALL, "Wrote it."]
    result = cli("run", "Write notes.", "--workspace", ".", "--no-ask")
    assert result.stdout == "Wrote it.\n" and "• staged: notes.txt" in result.stderr
    command = result.stderr.partition("Not applied: 1 file. To review, run: ")[2]
    [pending] = cli.run_json(*shlex.split(command)[1:], exit_code=3)["pending"]
    assert cli("approve", pending["id"]).stdout == "Applied.\n"
    assert (cli.directory / "notes.txt").read_text() == "new\n"


@pytest.mark.parametrize("flags", [["--network"], ["--workspace", ".", "--shell"]])
def test_conflicting_flags_are_refused(cli, flags):
    assert "--workspace" in cli("run", "Go.", *flags, exit_code=2).stderr
