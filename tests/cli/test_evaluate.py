import json
import sys
from xml.etree import ElementTree

import pytest

from loopwright.cli.loader import load_agent

EVAL_COMMAND = "eval", "shop.py:agent", "cases.json"


def write_cases(cli, *cases):
    cli.write_file("cases.json", json.dumps(cases))


def test_report_is_escaped_and_its_sessions_can_be_shown(cli):
    text = "\x1b[2J\x00 ]]></failure> [red]"
    write_cases(cli, {"prompt": 'ship {"order": "7"}'}, {"prompt": text, "expected": "z"})
    result = cli(*EVAL_COMMAND, "--junit", "out.xml", "--output", "out.json", exit_code=1)
    assert "\x1b" not in result.output and "[red]" in result.stdout and cli.ledger == []
    assert "Any answer passes 1 case" in result.stderr
    (suite,) = ElementTree.parse(cli.directory / "out.xml").getroot()
    assert suite.get("failures") == "1" and "]]></failure>" in suite[1].get("name")
    report = json.loads((cli.directory / "out.json").read_text())
    assert report["pass_rate"] == 0.5
    assert "ship" in cli("show", report["cases"][0]["trials"][0]["session"]).stdout


def test_baseline_determines_the_exit_code(cli):
    write_cases(cli, *({"prompt": f"q{index}", "expected": "echo"} for index in range(6)))
    cli(*EVAL_COMMAND, "--output", "base.json")
    assert "within noise" in cli(*EVAL_COMMAND, "--baseline", "base.json").stdout
    cli.provider.script = lambda request: "no"
    report = cli.run_json(*EVAL_COMMAND, "--baseline", "base.json", exit_code=1)
    assert report["comparison"]["verdict"] == "regression"
    assert len(report["comparison"]["regressions"]) == 6


def test_rerun_after_a_kill_runs_only_unfinished_trials(cli):
    write_cases(cli, {"prompt": "a"}, {"prompt": 'ship {"order": "b"}'}, {"prompt": "c"})
    cli.write_file("hold-b", "")
    command = *EVAL_COMMAND, "-j", "1", "--allow-write", "ship"
    with cli.start_process(*command) as process:
        cli.wait_until(lambda: cli.ledger)
        process.kill()
    trials = [case["trials"][0] for case in cli.run_json(*command, exit_code=1)["cases"]]
    assert [trial["earlier"] for trial in trials] == [True, False, False]
    assert "interrupted" in trials[1]["cause"] and cli.ledger == ["ship b"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--output", "cases.json"], "overwrite"),
        (["--junit", "missing/out.xml"], "does not exist"),
        (["--baseline", "cases.json"], "not a report"),
        (["--baseline", "missing.json"], "does not exist"),
        (["--scorer", "exact"], "--scorer must be"),
        (["--fleet"], "workers would execute write tools"),
    ],
)
def test_invalid_option_is_rejected_before_any_request(cli, flags, message):
    write_cases(cli, {"prompt": "a"})
    assert message in cli(*EVAL_COMMAND, *flags, exit_code=2).stderr
    assert cli.provider.requests == []


@pytest.mark.parametrize("old_text", ["ledger.write(line", 'name="helper"', "Ship an order."])
def test_edit_to_a_helper_sub_agent_or_description_invalidates_answers(cli, old_text):
    write_cases(cli, {"prompt": "a"})
    cli(*EVAL_COMMAND, "--name", "kept")
    assert "earlier run" in cli(*EVAL_COMMAND, "--name", "kept").stderr
    suffix = ', instructions="New"' if "helper" in old_text else " * 2"
    source = (cli.directory / "shop.py").read_text()
    cli.write_file("shop.py", source.replace(old_text, old_text + suffix))
    del sys.modules["shop"]
    load_agent.cache_clear()
    stderr = cli(*EVAL_COMMAND, "--name", "kept").stderr
    assert "earlier run" not in stderr and "have changed since the previous run" in stderr


def test_rerun_says_whether_answers_are_reused(cli):
    write_cases(cli, {"prompt": "a"})
    assert "reus" not in cli(*EVAL_COMMAND).stderr
    assert "previous evaluation finished" in cli(*EVAL_COMMAND).stderr
    cli(*EVAL_COMMAND, "--name", "kept")
    stderr = cli(*EVAL_COMMAND, "--name", "kept", "-k", "2").stderr
    assert "data that tools read is not checked" in stderr and "1 of 2 results" in stderr
    assert len(cli.provider.requests) == 4


def test_rerun_explains_why_instructions_with_the_time_are_not_resumed(cli):
    write_cases(cli, {"prompt": "a"})
    source = "import time\nimport shop\n"
    source += "agent = shop.agent.replace(instructions=lambda ctx: str(time.time_ns()))\n"
    cli.write_file("timed.py", source)
    command = "eval", "timed.py:agent", "cases.json", "--name", "kept"
    cli(*command)
    stderr = cli(*command).stderr
    assert "No answers are reused" in stderr and "current time" in stderr
