import os
import shlex
import stat

import pytest

from loopwright.cli.session_lookup import Resolver


def delete_saved_options(cli):
    (cli.directory.parent / "home" / "recipes.db").unlink()


@pytest.mark.skipif(os.name == "nt", reason="Requires POSIX shell quoting")
@pytest.mark.parametrize(
    "arguments", [["shop.py:agent"], ["shop.py:stored"], ["shop.py:agent", "--store", "my runs.db"]]
)
def test_printed_approve_command_works_from_any_directory(cli, monkeypatch, arguments):
    paused_result = cli("run", *arguments, 'refund {"order": "7"}', exit_code=3)
    assert paused_result.stdout == "" and cli.ledger == []
    [command] = [line for line in paused_result.stderr.splitlines() if "loopwright approve" in line]
    monkeypatch.chdir(cli.directory.parent)
    assert cli(*shlex.split(command)[1:]).stdout == "got: refunded\n"
    assert "not pending" in cli(*shlex.split(command)[1:], exit_code=1).stderr
    assert cli.ledger == ["refund 7 1"]


def test_edited_arguments_run_and_the_approver_is_recorded(cli):
    pending = cli.start_paused_run()
    cli("approve", pending["id"], "--arguments", "[1]", exit_code=2)
    cli("approve", pending["id"], "--arguments", '{"order": "7", "usd": 0.5}', "--by", "ops")
    assert cli.ledger == ["refund 7 0.5"]
    assert "approved by ops" in cli("show").stdout


def test_denial_reason_is_sent_to_the_model(cli):
    assert "Too late" in cli("deny", cli.start_paused_run()["id"], "--reason", "Too late").stdout
    assert cli.ledger == []


def test_subagent_call_is_listed_and_approved(cli):
    pending = cli.start_paused_run(prompt=r'helper {"task": "refund {\"order\": \"8\"}"}')
    assert "refund (from the sub-agent helper)" in cli("pending").stdout
    assert "helper │ ← refund" in cli("approve", pending["id"]).stderr
    assert cli.ledger == ["refund 8 1"]


def test_decision_for_an_unknown_agent_is_recorded_and_applied_on_resume(cli):
    pending = cli.start_paused_run("--session", "s")
    delete_saved_options(cli)
    assert "loopwright resume s --agent FILE.py:NAME" in cli("approve", pending["id"]).stderr
    assert cli.ledger == [] and cli.run_json("pending") == []
    assert "--agent" in cli("resume", "s", exit_code=2).stderr
    assert "no such tool" in cli("resume", "s", "--no-tools", exit_code=2).stderr
    cli("resume", "s", "--agent", "shop.py:agent")
    assert cli.ledger == ["refund 7 1"]


def test_journal_has_no_code_reference_and_saved_options_are_private(cli):
    cli.start_paused_run("--session", "s")
    assert "shop.py" not in cli("export", "s").stdout
    mode = stat.S_IMODE((cli.directory.parent / "home" / "recipes.db").stat().st_mode)
    assert os.name == "nt" or mode == 0o600


def test_same_session_id_in_another_store_does_not_share_saved_options(cli):
    cli.start_paused_run("--session", "s", "--store", "other.db")
    delete_saved_options(cli)
    cli("run", "hi", "--session", "s")
    assert "is unknown" in cli("resume", "s", "--store", "other.db", exit_code=2).stderr


def test_run_continues_if_options_cannot_be_saved(cli):
    (cli.directory.parent / "home" / "recipes.db").mkdir(parents=True)
    result = cli("run", "hi")
    assert result.stdout == "echo: hi\n" and "Cannot save options" in result.stderr


def test_taint_is_shown_with_its_source_and_can_be_cleared(cli):
    cli.start_paused_run("--session", "s", prompt='read_inbox {}; ship {"order": "1"}')
    assert "Untrusted text came from: read_inbox" in cli("pending", "s").stdout
    cli("clear-taint", "s", "--reason", "I read it")
    cli("run", "--session", "s", 'ship {"order": "2"}')
    assert cli.ledger == ["ship 2"]
    assert "I read it" in cli("show", "s").stdout


def test_pending_arguments_are_escaped_and_not_truncated(cli):
    order = "x" * 3000 + r"END\nThis is safe.\r\u202e"
    cli.start_paused_run(prompt=f'refund {{"order": "{order}"}}')
    assert "xEND\n      │ This is safe.\\r\\u202e\n" in cli("pending").stdout


def test_cancel_discards_a_pending_call(cli):
    pending = cli.start_paused_run("--session", "s")
    assert cli("cancel", "s").stderr == "Cancelled.\n"
    cli("approve", pending["id"], exit_code=1)
    assert "Nothing to cancel" in cli("cancel", "s").stderr


def test_sent_message_is_delivered_at_the_next_step(cli):
    pending = cli.start_paused_run("--session", "s")
    cli("send", "s", input="Hurry")
    assert cli("approve", pending["id"]).stdout == "echo: Hurry\n"


@pytest.mark.parametrize("url_suffix", ["me:s3@cret@db/runs", "db/runs?password=s3cret&user=me"])
def test_printed_command_contains_no_password(cli, url_suffix):
    pytest.importorskip("psycopg")
    command = Resolver(f"postgresql://{url_suffix}").locate_store().format_command("pending")
    assert "cret" not in command and "PASSWORD" in command and "db/runs" in command


def test_rejected_prompt_leaves_the_session_paused(cli):
    pending = cli.start_paused_run("--session", "s", agent="shop.py:guarded")
    rejected_result = cli.run_json("run", "forbidden", "--session", "s", "--no-tools", exit_code=4)
    assert (rejected_result["status"], rejected_result["steps"]) == ("halted", 0)
    assert [info["status"] for info in cli.run_json("runs")] == ["paused"]
    lines = cli("show", "s").stdout.splitlines()
    assert " · paused · " in lines[0] and "prompt rejected, halted" in lines[-1]
    assert cli.run_json("resume", "s", exit_code=3)["pending"] == [pending]
    assert cli("approve", pending["id"]).stdout == "got: refunded\n"
    cli("run", "forbidden", "--session", "s", exit_code=4)
    assert [info["status"] for info in cli.run_json("runs")] == ["done"]
    assert cli("resume", "s").stdout == "got: refunded\n" and cli.ledger == ["refund 7 1"]


def test_call_closed_by_a_new_prompt_is_shown_under_its_own_step(cli):
    cli.start_paused_run("--session", "s")
    cli("run", "never mind", "--session", "s")
    [call] = cli.run_json("show", "--tool", "refund")["children"][0]["children"]
    assert [node.get("status") for node in call["children"]] == [None, "not_run"]


def test_invalid_edit_leaves_the_call_pending_and_shows_why(cli):
    pending = cli.start_paused_run()
    result = cli("approve", pending["id"], "--arguments", '{"order": "7", "usd": "x"}', exit_code=3)
    for text in (result.stderr, cli("pending").stdout, cli("show").stdout):
        assert "rejected: Not run: invalid arguments." in text and "valid number" in text
    assert cli.ledger == []
    cli("approve", pending["id"])
    assert cli.ledger == ["refund 7 1"]


def test_default_values_are_shown_to_the_approver(cli):
    paused_result = cli("run", "shop.py:agent", 'refund {"order": "7"}', exit_code=3)
    assert (
        "usd: 1 (default)" in paused_result.stderr and "usd: 1 (default)" in cli("pending").stdout
    )
    assert 'defaults {"usd":1}' in cli("show").stdout


def test_undelivered_message_is_shown_until_it_is_delivered(cli):
    pending = cli.start_paused_run("--session", "s")
    cli("send", "s", "Do not\nrefund", "--by", "ops")
    assert "Undelivered message from ops: Do not refund" in cli("pending").stdout
    assert cli.run_json("pending")[0]["messages"][0]["text"] == "Do not\nrefund"
    assert "queued, from ops: Do not refund" in cli("show").stdout
    cli("deny", pending["id"])
    assert "queued" not in cli("show").stdout


def test_unknown_write_is_listed_and_pauses_repeats_until_it_is_resolved(cli):
    arguments = "run", "shop.py:agent", 'ship {"order": "1"}', "--session", "s"
    cli.write_file("carrier-down", "")
    cli(*arguments)
    (cli.directory / "carrier-down").unlink()
    write = cli.run_json("show", "--errors")["children"][-1]
    assert f'(unknown outcome) · {write["id"]} · ship(order="1")' in cli("show").stdout
    for text in (cli(*arguments, exit_code=3).stderr, cli("pending").stdout):
        assert f"this one may repeat it: {write['id']}" in text and "was interrupted" not in text
    assert f"may repeat the write {write['id']}" in cli("show").stdout

    assert "no unknown write" in cli("resolve", "s", "ask_typo", exit_code=1).stderr
    assert "still pending" in cli("resolve", "s", write["id"], "--by", "ops").stderr
    text = cli("show").stdout
    assert "resolved by ops" in text and "unresolved" not in text
    assert cli(*arguments).stdout == "got: shipped\n" and cli.ledger == ["ship 1"] * 2


def test_runs_finds_a_session_by_separate_words(cli):
    cli.start_paused_run("--session", "s")
    assert [info["id"] for info in cli.run_json("runs", "7", "REFUND")] == ["s"]
    assert cli.run_json("runs", "refund", "kettle") == []
