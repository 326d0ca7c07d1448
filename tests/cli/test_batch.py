import json

from tests.support.provider import ErrorResponse


def write_tasks(cli, *prompts):
    cli.write_file(
        "tasks.jsonl", "".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts)
    )


def parse_outcomes(text):
    return sorted(map(json.loads, text.splitlines()), key=lambda outcome: outcome["line"])


BATCH_COMMAND = "run", "shop.py:agent", "--batch", "tasks.jsonl"


def test_rerun_after_a_kill_executes_only_unfinished_tasks(cli):
    prompts = [f'ship {{"order": "{order}"}}' for order in "abcd"]
    write_tasks(cli, *prompts[:3])
    cli.write_file("hold-b", "")
    with cli.start_process(*BATCH_COMMAND, "-j", "1") as process:
        cli.wait_until(lambda: "ship b" in cli.ledger)
        process.kill()

    write_tasks(cli, *reversed(prompts))
    result = cli(*BATCH_COMMAND, "--output", "out.jsonl", exit_code=3)
    task_d, task_c, task_b, task_a = parse_outcomes((cli.directory / "out.jsonl").read_text())
    assert [outcome.get("earlier") for outcome in (task_a, task_c, task_d)] == [True, None, None]
    assert task_b["pending"][0]["reason"] == "interrupted" and result.stdout == ""

    cli("approve", task_b["pending"][0]["id"], "--result", "shipped")
    assert {outcome["output"] for outcome in parse_outcomes(cli(*BATCH_COMMAND).stdout)} == {
        "got: shipped"
    }
    assert sorted(cli.ledger) == ["ship a", "ship b", "ship c", "ship d"]


def test_invalid_line_is_reported_and_other_tasks_run(cli):
    lines = [
        b'\xef\xbb\xbf{"prompt": "a", "id": 7}',
        b"",
        b'{"prompt": "caf\xe9"}',
        b'{"Prompt": "b"}',
    ]
    (cli.directory / "tasks.jsonl").write_bytes(b"\r\n".join(lines))
    result = cli(*BATCH_COMMAND, exit_code=1)
    summary = [
        (outcome["line"], outcome.get("id"), outcome["status"])
        for outcome in parse_outcomes(result.stdout)
    ]
    assert summary == [(1, 7, "done"), (3, None, "invalid"), (4, None, "done")]
    assert "Line 3: invalid: " in result.stderr and "UTF-8" in result.stderr


def test_total_usd_applies_across_tasks_and_reruns(cli):
    write_tasks(cli, *(f"task {number}" for number in range(12)))
    for _ in range(2):
        outcomes = parse_outcomes(cli(*BATCH_COMMAND, "--total-usd", "0.01", exit_code=4).stdout)
        assert {outcome.get("reason") for outcome in outcomes} == {None, "pool_usd"}
        assert cli.run_json("usage")[0]["cost"] <= 0.01
    cli(*BATCH_COMMAND, "--total-usd", "5")
    assert len(cli.provider.requests) == 12


def test_rejected_api_key_stops_the_batch_with_one_error_line(cli):
    write_tasks(cli, *"abcdefgh")
    cli.provider.script = lambda request: ErrorResponse(401, "bad key")
    [line] = cli(*BATCH_COMMAND, "-j", "2", exit_code=1).stderr.splitlines()
    assert "bad key" in line and len(cli.provider.requests) == 2


def test_new_name_reruns_every_task(cli):
    write_tasks(cli, "a")
    cli(*BATCH_COMMAND)
    assert "1 result came from an earlier run" in cli(*BATCH_COMMAND).stderr
    cli("run", "--batch", "-", "--name", "second", input='{"prompt": "a"}')
    assert len(cli.provider.requests) == 2


def test_options_that_would_lose_or_repeat_work_are_rejected(cli):
    write_tasks(cli, "a")
    assert "overwrite" in cli(*BATCH_COMMAND, "--output", "tasks.jsonl", exit_code=2).stderr
    assert "durable" in cli(*BATCH_COMMAND, "--store", "sqlite:///:memory:", exit_code=2).stderr
    assert "--name" in cli("run", "--batch", "-", input='{"prompt": "a"}', exit_code=2).stderr
    assert "requires --batch" in cli("run", "hi", "--total-usd", "1", exit_code=2).stderr
    assert cli.provider.requests == []


def test_finished_batch_with_a_changed_agent_stops_and_keeps_its_output(cli):
    write_tasks(cli, "a")
    cli(*BATCH_COMMAND, "--output", "out.jsonl")
    result = cli(*BATCH_COMMAND, "-s", "New", "--output", "out.jsonl", exit_code=2)
    assert "--name" in result.stderr and "echo: a" in (cli.directory / "out.jsonl").read_text()
    cli(*BATCH_COMMAND, "--steps", "20")
    assert "echo: a" in cli(*BATCH_COMMAND, "-s", "New", "--allow-changed-agent").stdout
    write_tasks(cli, "a", "b")
    assert "keeps 1 result" in cli(*BATCH_COMMAND, "-s", "New").stderr
    assert len(cli.provider.requests) == 2
