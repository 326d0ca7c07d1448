import asyncio
import copy
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import loopwright as lw
from loopwright import testing
from loopwright.cli.rendering import format_duration
from loopwright.cli.terminal import escape_text, format_json
from loopwright.journal import State
from loopwright.journal.entries import Ended, Queued, Reservation, Started
from loopwright.messages import Prompt


@given(st.text())
def test_control_characters_are_escaped_and_json_round_trips(text):
    for escaped_text in (escape_text(text), format_json(text)):
        assert not any(
            ord(character) < 32 or 127 <= ord(character) < 160
            for character in escaped_text
            if character not in "\n\t"
        )
    assert json.loads(format_json(text + "\U000e0041\u202e")) == text + "\U000e0041\u202e"


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [(0.9994, "999 ms"), (0.9997, "1.0 s"), (119.97, "2 min 0 s"), (179.7, "3 min 0 s")],
)
def test_rounded_duration_carries_into_the_next_unit(seconds, expected):
    assert format_duration(seconds) == expected


def test_runs_are_listed_and_filtered(cli):
    cli("run", "about \x1b[2J [red]cats", "--session", "a", "--user", "u1")
    cli.start_paused_run("--session", "b")
    header, newest_row, oldest_row = cli("runs").stdout.splitlines()
    assert header.split()[:3] == ["SESSION", "UPDATED", "STATUS"] and newest_row.startswith("b ")
    assert oldest_row.endswith(r"about \x1b[2J [red]cats")
    for arguments, expected_ids in {
        ("cats",): ["a"],
        ("--user", "u1"): ["a"],
        ("--status", "paused"): ["b"],
        ("--name", "shop"): ["b"],
        ("-n", "1"): ["b"],
        ("--since", "1h"): ["b", "a"],
        ("--since", "0s"): [],
    }.items():
        assert [info["id"] for info in cli.run_json("runs", *arguments)] == expected_ids


def test_show_nests_a_subagent_under_its_call(cli):
    cli(
        "run", "shop.py:agent", 'helper {"task": "think"}; read_inbox {}; nope {}', "--session", "s"
    )
    text = cli("show", "s").stdout
    assert '─ helper(task="think")\n│     ├─ sub-agent helper · done · 1 step' in text
    assert r"mail \x1b[2J" in text and "\x1b" not in text

    def get_steps(*arguments):
        return [
            node["step"] for node in cli.run_json("show", *arguments)["children"] if "step" in node
        ]

    assert get_steps() == [1, 2, 3, 4]
    assert (get_steps("--tool", "read_inbox"), get_steps("--errors")) == ([2], [3])
    assert (get_steps("--last", "2"), get_steps("--step", "1")) == ([3, 4], [1])
    [call] = cli.run_json("show", "--step", "1")["children"][1]["children"]
    assert call["children"][0]["type"] == "session"


def test_show_truncates_long_text_unless_full(cli):
    cli("run", "word " * 500 + "END", "-s", "Be kind.")
    assert "END" not in cli("show").stdout
    assert all(part in cli("show", "--full").stdout for part in ("END", "Be kind."))


def test_usage_totals_match_the_provider_bill(cli):
    costs = [cli.run_json("run", "hi", "--user", user)["cost"] for user in ("u1", "u1", "u2")]
    rows = cli.run_json("usage", "--by", "user")
    assert [(row["user"], row["requests"]) for row in rows] == [("u1", 2), ("u2", 1)]
    assert sum(row["cost"] for row in rows) == pytest.approx(sum(costs))
    total = cli("usage", "--by", "model,user", "--since", "7d").stdout.splitlines()[-1].split()
    assert total[:3] == ["total", "3", f"{cli.provider.billed.input_tokens:,}"]
    cli("usage", "--by", "colour", exit_code=2)


def test_paused_session_moves_to_another_store(cli):
    pending = cli.start_paused_run("--session", "s")
    cli("export", "--all", "--output", "s.jsonl")
    assert "exists" in cli("export", "s", "--output", "s.jsonl", exit_code=1).stderr
    export_bytes = b"\xef\xbb\xbf" + (cli.directory / "s.jsonl").read_bytes().replace(
        b"\n", b"\r\n"
    )
    assert cli("import", "--store", "new.db", input=export_bytes).stdout == "s\n"
    cli("approve", pending["id"], "--store", "new.db")
    assert cli.ledger == ["refund 7 1"]


def test_corrupt_import_reports_its_line_and_stores_nothing(cli):
    cli("run", "hi", "--session", "s")
    corrupt_export = cli("export", "s").stdout + "{oops\n"
    assert (
        "line 2"
        in cli("import", "--store", "new.db", input=corrupt_export, exit_code=1).stderr.lower()
    )
    assert cli.run_json("runs", "--store", "new.db") == []


def test_delete_removes_sessions_and_their_saved_options(cli):
    cli("run", "hi", "--session", "a", "-s", "A private instruction")
    cli("delete", "a", "typo", exit_code=1)
    assert len(cli.run_json("runs")) == 1
    cli("delete", "a")
    assert cli.run_json("runs") == []
    assert b"A private" not in (cli.directory.parent / "home" / "recipes.db").read_bytes()


def test_bulk_deletion_requires_confirmation(cli):
    cli("run", "hi", "--session", "a", "--user", "u1")
    cli("run", "hi", "--session", "b")
    cli.start_paused_run("--session", "c")
    for arguments, expected_ids in {
        ("delete", "--user", "u1"): ["c", "b"],
        ("prune", "--older-than", "0s"): ["c"],
    }.items():
        assert "--yes" in cli(*arguments, exit_code=2).stderr
        assert "Deleted 1 session" in cli(*arguments, "--yes").stderr
        assert [info["id"] for info in cli.run_json("runs")] == expected_ids
    for invalid_age in ("3m", "30", "2999-01-01"):
        cli("prune", "--older-than", invalid_age, "--yes", exit_code=2)


def test_replay_reports_a_divergence_without_requests_or_side_effects(cli):
    cli("run", "shop.py:agent", 'ship {"order": "1"}')
    assert cli("replay").stdout.startswith("No difference")
    assert (
        cli.run_json("replay", "-s", "New rules", exit_code=6)["divergence"]["aspect"]
        == "instructions"
    )
    cli("replay", "-s", "New rules", "--ignore", "instructions")
    assert cli.ledger == ["ship 1"] and len(cli.provider.requests) == 2


def test_fork_continues_with_another_model_or_prompt(cli):
    cli("run", "shop.py:agent", 'ship {"order": "1"}', "--session", "s")
    assert cli("fork", "s", "--step", "1", "--into", "f").stdout == "f\n"
    assert cli("resume", "f", "-m", "openai-chat:gpt-4o").stdout == "got: shipped\n"
    assert cli.provider.requests[-1].protocol == "openai-chat"
    assert cli("fork", "s", "Thanks").stdout == "echo: Thanks\n"
    assert cli.ledger == ["ship 1"]
    cli("fork", "s", "--resume", "-m", "nonsense", exit_code=2)
    assert len(cli.run_json("runs")) == 3


@pytest.mark.parametrize("command", ["pending", "runs", "usage"])
def test_empty_report_names_the_default_store(cli, command):
    cli.start_paused_run(agent="shop.py:stored")
    message = cli(command).stderr
    assert "runs.db" in message and "--agent" in message
    assert "--agent" not in cli(command, "--store", "other.db").stderr


def test_show_lists_every_subagent_of_one_call(cli):
    cli.write_file(
        "fan_out.py",
        "import loopwright as lw\nasync def fan_out(ctx: lw.Context):\n"
        "    return [await ctx.run_child(lw.Agent('auto', name=n), n) for n in 'abc']\n"
        "agent = lw.Agent('auto', tools=[fan_out])",
    )
    cli("run", "fan_out.py", "fan_out {}")
    assert cli("show").stdout.count("sub-agent") == 3
    [call] = cli.run_json("show", "--tool", "fan_out")["children"][0]["children"]
    assert [node["agent"] for node in call["children"] if node["type"] == "session"] == list("abc")


def test_show_nests_the_subagents_of_a_paused_call(cli):
    cli.write_file(
        "fan_out.py",
        "import loopwright as lw\nfrom shop import helper\n"
        "@lw.tool(idempotent=True)\nasync def fan_out(ctx: lw.Context):\n"
        """    return [await ctx.run_child(helper, t) for t in ('a', 'refund {"order": "1"}')]\n"""
        "agent = lw.Agent('auto', tools=[fan_out])",
    )
    cli.start_paused_run(agent="fan_out.py:agent", prompt="fan_out {}")
    [call] = cli.run_json("show", "--tool", "fan_out")["children"][0]["children"]
    statuses = [node["status"] for node in call["children"] if node["type"] == "session"]
    assert statuses == ["done", "paused"]


def test_show_lists_a_queued_or_delivered_message_once(cli):
    store, queued_entries = (
        lw.open_store("own.db"),
        [Started("shop", at=1), Queued("Hurry", "user")],
    )
    for session, journal in {
        "queued": queued_entries,
        "prompt": [*queued_entries, Prompt("Hurry")],
    }.items():
        asyncio.run(store.create(session, journal, user=None))
        nodes = cli.run_json("show", session, "--store", "own.db")["children"]
        assert [(node["type"], node["text"]) for node in nodes] == [(session, "Hurry")]


def test_show_omits_the_details_of_an_error(cli):
    journal = [Started("shop", at=1), Ended("failed", "ModelError", details={"status": 500})]
    asyncio.run(lw.open_store("own.db").create("s", journal, user=None))
    [node] = cli.run_json("show", "s", "--store", "own.db")["children"]
    assert node == {"type": "ended", "status": "failed", "reason": "ModelError"}


def test_show_lists_failed_attempts_and_the_input_of_a_step(cli):
    failure = lw.ModelError("Overloaded.", billed=True, usage=lw.Usage(input=50_000))
    models = [
        testing.ScriptedModel(lambda request: failure, name="first", price=lw.Price(3, 15)),
        testing.ScriptedModel(
            testing.call("read_log"), "Done.", name="second", price=lw.Price(3, 15)
        ),
    ]
    read_log = lw.tool(lambda: "x" * 900, name="read_log", read_only=True, max_chars=300)
    lw.Agent(models, tools=[read_log], store="own.db").run_sync("go", session="s")
    arguments = ("show", "s", "--store", "own.db")
    text = cli(*arguments, "--errors").stdout
    assert re.search(r"step 1, attempt 1 · failed · first · .* · \$0\.1500 · Overloaded\.", text)
    root = cli.run_json(*arguments)
    costs = [row["totals"]["cost"] for row in root["children"] if "totals" in row]
    assert sum(costs) == pytest.approx(root["cost"])
    attempt = cli.run_json(*arguments, "--input", "1", "--attempt", "1")
    assert (attempt["model"], attempt["messages"][0]["text"]) == ("first", "go")
    assert "received 300 of 900 characters" in cli(*arguments, "--input", "2").stdout
    messages = cli.run_json(*arguments, "--input", "2")["messages"]
    assert [item["text"] for item in messages] == [
        message.text for message in models[1].requests[1].messages
    ]


def test_show_has_the_reserved_cost_of_a_sub_agent_that_crashed(cli):
    store, reservation = lw.open_store("own.db"), Reservation("hold_1", "model", 0.5, at=1)
    journal = [Started("shop", at=1.0), lw.Prompt("go"), lw.Reply((lw.Call("c", "helper", {}),))]
    children = {State("s", journal).get_child_session("c"): [Started("helper", at=1), reservation]}
    journal.append(copy.replace(reservation, child=True))
    asyncio.run(store.create("s", journal, user=None, children=children))
    asyncio.run(store.cancel("s"))
    text = cli("show", "s", "--store", "own.db").stdout
    assert "sub-agent helper · stopped · 0 steps · $0.5000" in text
    assert "step 1, attempt 1 · no stored reply · model · $0.5000 · estimated" in text
    step = cli.run_json("show", "s", "--store", "own.db")["children"][1]
    assert step["children"][0]["children"][0]["outcome"] == "stopped"
