import json
import os
import subprocess
import sys

import pytest

import loopwright as lw
from loopwright.cli import main
from loopwright.cli.loader import load_agent
from tests.support.provider import ErrorResponse, Turn, call

PNG = b"\x89PNG\r\n\x1a\n" + bytes(30)


def test_help_lists_every_command_without_importing_any():
    script = (
        "import sys; from loopwright.cli import main; main(['--help'], standalone_mode=False);"
        "print([*{'rich', 'aiohttp', 'pydantic', 'loopwright.cli.commands'} & set(sys.modules)])"
    )
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
    assert all(f"\n  {name} " in output for name in main.list_commands(None))
    assert output.endswith("[]\n")


def test_only_the_final_output_is_written_to_stdout(cli):
    cli.provider.script = [
        Turn("Let me look.", [("get_current_time", {"city": "Tokyo"})]),
        Turn("Half an ans", fault="cut"),
        "It is late.",
    ]
    result = cli("run", "Time?")
    assert result.stdout == "It is late.\n"
    for text in ("Let me look.", 'get_current_time(city="Tokyo")', "Asia/Tokyo", "2 steps", "$0."):
        assert text in result.stderr
    assert "retrying" in result.stderr


def test_quiet_writes_nothing_to_stderr(cli):
    assert cli("run", "-q", 'get_current_time {"city": "Oslo"}').stderr == ""


def test_piped_text_precedes_the_prompt_argument(cli):
    piped_input = "\ufeffcafé\r\nline 2\r\n".encode()
    expected = 'echo: <file name="">\ncafé\nline 2\n</file>\n\nSum up\n'
    assert cli("run", "Sum up", input=piped_input).stdout == expected
    assert cli("run", "shop.py:agent", input="hi").stdout == "echo: hi\n"
    assert "UTF-8" in cli("run", input="hi".encode("utf-16"), exit_code=2).stderr


@pytest.mark.parametrize("prompt", ["explain shop.py", "shop.py", "see shop.py:agent", "a: b"])
def test_prompt_that_mentions_a_file_is_not_an_agent_reference(cli, prompt):
    assert cli("run", prompt).stdout == f"echo: {prompt}\n"
    assert "refund" not in cli.provider.requests[0].tools


def test_attachments_are_media_or_named_text(cli):
    (cli.directory / "a.png").write_bytes(PNG)
    (cli.directory / "a.zip").write_bytes(b"PK\x03\x04\xff\0")
    cli.write_file("notes.txt", "Buy milk")
    cli("run", "Look", "-a", "a.png", "-a", "notes.txt")
    [message] = cli.provider.requests[0].messages
    assert (message.media, message.text) == (
        1,
        '<file name="notes.txt">\nBuy milk\n</file>\n\nLook',
    )
    assert "a.zip cannot be attached" in cli("run", "Look", "-a", "a.zip", exit_code=2).stderr


def test_model_flags_apply_to_the_request(cli, monkeypatch):
    url = cli.provider.get_base_url("openai-chat") + "?via=flag"
    flags = "-m", "openai-chat:gpt-4o", "--base-url", url, "-o", "max_tokens", "77"
    cli("run", "hi", *flags, "-s", "Be brief.", "--no-tools")
    [request] = cli.provider.requests
    assert (request.protocol, request.max_tokens, request.system) == (
        "openai-chat",
        77,
        "Be brief.",
    )
    assert request.tools == [] and request.path.endswith("via=flag")

    cli("run", "-c", "again")
    assert cli.provider.requests[1].path.endswith("via=flag")
    cli("run", "-c", "elsewhere", "-m", "anthropic:claude-sonnet-5-6")
    assert "via=flag" not in cli.provider.requests[2].path


def test_json_contains_the_output_usage_and_cost(cli):
    outcome = cli.run_json("run", "hi \x9b", "--session", "s1")
    assert (outcome["status"], outcome["output"], outcome["session"]) == (
        "done",
        "echo: hi \x9b",
        "s1",
    )
    assert outcome["usage"]["output_tokens"] == cli.provider.billed.output and outcome["cost"] > 0


def test_typed_output_is_printed_as_json(cli):
    cli.write_file(
        "typed.py",
        "import datetime, pydantic, loopwright as lw\n"
        "class Day(pydantic.BaseModel):\n    on: datetime.date\n"
        "agent = lw.Agent('auto', output_type=Day)",
    )
    cli.provider.script = ['{"on": "2027-01-31"}']
    assert json.loads(cli("run", "typed.py", "When?").stdout) == {"on": "2027-01-31"}


def test_continue_uses_the_latest_session_and_its_agent(cli):
    cli("run", "old")
    cli("run", "shop.py:agent", "one", "--user", "u1")
    cli("run", "-c", "two")
    request = cli.provider.requests[-1]
    assert [message.text for message in request.messages] == ["one", "echo: one", "two"]
    assert "refund" in request.tools


def test_empty_session_id_does_not_select_the_latest_session(cli):
    cli("run", "hi")
    assert "empty" in cli("resume", "", exit_code=2).stderr


def test_halt_prints_the_resume_command(cli):
    halted_result = cli(
        "run", "shop.py:agent", "read_inbox {}", "--steps", "1", "--session", "s", exit_code=4
    )
    assert halted_result.stdout == "" and "loopwright resume s --steps N" in halted_result.stderr
    assert cli("resume", "s", "--steps", "2").stdout.startswith("got: mail")
    assert len(cli.provider.requests) == 2


def test_usd_limit_prevents_the_request(cli):
    assert cli.run_json("run", "hi", "--usd", "0.00001", exit_code=4)["reason"] == "usd"
    assert cli.provider.requests == []


def test_store_flag_overrides_the_variable_which_overrides_the_agent_store(cli, monkeypatch):
    cli("run", "shop.py:stored", "own")
    monkeypatch.setenv("LOOPWRIGHT_STORE", "variable.db")
    cli("run", "shop.py:stored", "variable")
    cli("run", "shop.py:stored", "flag", "--store", "sqlite:///flag.db")
    for name in ("own", "variable", "flag"):
        assert [info["title"] for info in cli.run_json("runs", "--store", f"{name}.db")] == [name]


@pytest.mark.parametrize(
    ("arguments", "exit_code", "expected"),
    [
        (["-m", "claude-x"], 2, "'anthropic:claude-x'"),
        (["-m", "anthropic:new", "--usd", "1"], 2, "-o price"),
        (["-o", "api_key", "secret"], 2, "variable"),
        (["--agent", "shop.py:nope"], 2, "Its agents are: helper, agent, guarded, stored"),
        (["--agent", "shop.py:refund"], 2, "not an Agent"),
        (["--agent", "gone.py:agent"], 2, "gone.py does not exist"),
        (["--agent", "broken.py"], 2, "broken.py, line 2: KeyError"),
        (["--agent", "failing.py"], 1, "failing.py, line 2"),
        (["--agent", "no.such:agent"], 2, "No module named 'no'"),
        (["--store", "shop.py"], 1, "not a database"),
        (["-a", "gone.png"], 1, "gone.png"),
        (["-c"], 1, "no previous session"),
    ],
)
def test_invalid_option_prints_one_error_line(cli, arguments, exit_code, expected):
    cli.write_file("broken.py", "x = 1\n{}['key']")
    cli.write_file(
        "failing.py", "import loopwright\na = loopwright.Agent('auto', instructions=lambda c: 1/0)"
    )
    [line] = cli("run", "hi", *arguments, exit_code=exit_code).stderr.splitlines()
    assert expected in line


def test_missing_user_names_the_flag(cli):
    assert "use --user ID" in cli("run", "hi", "--user-usd-per-day", "1", exit_code=2).stderr


def test_truncated_reply_names_the_flag(cli):
    cli.provider.script = lambda request: Turn("Half an ans", stop="length")
    assert "use -o max_tokens N" in cli("run", "hi", exit_code=4).stderr
    assert "use -o max_tokens N" in cli("show", "--full").stdout


def test_missing_api_key_prints_one_error_line(cli, monkeypatch):
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    monkeypatch.delenv("ANTHROPIC_BASE_URL")
    for name in ("https_proxy", "HTTPS_PROXY"):  # Any request goes to loopback.
        monkeypatch.setenv(name, cli.provider.url)
    result = cli("run", "hi", "-m", "anthropic:claude-sonnet-5-6", exit_code=1)
    [line] = result.stderr.splitlines()
    assert "ANTHROPIC_API_KEY" in line and line.endswith("use the environment variable.")


def test_provider_error_text_is_escaped(cli):
    cli.provider.script = [ErrorResponse(404, "no such model \x1b[2J")]
    [line] = cli("run", "hi", exit_code=1).stderr.splitlines()
    assert "no such model" in line and "\x1b" not in line


def test_tool_result_text_is_escaped(cli):
    text = cli("run", "shop.py:agent", "read_inbox {}").stderr
    assert r"mail \x1b[2J [red]x[/red]" in text and "untrusted text from read_inbox" in text


def test_plan_is_rendered_as_a_checklist(cli):
    steps = [{"step": "Pack", "status": "done"}, {"step": "Go", "status": "pending"}]
    cli.provider.script = [call("update_plan", steps=steps), "Ready."]
    assert "[x] Pack\n  [ ] Go" in cli("run", "Trip", "--plan").stderr


def test_toolkit_flags_add_their_tools(cli):
    cli.write_file("a.txt", "needle")
    assert (
        "needle" in cli("run", 'read_file {"path": "a.txt"}', "--files", ".", "--read-only").stdout
    )
    assert "write_file" not in cli.provider.requests[0].tools
    cli("run", "hi", "--files", ".", "--shell", "--web", "--sql", "../home/runs.db")
    expected = {"write_file", "run_command", "fetch_url", "query_database"}
    assert expected <= set(cli.provider.requests[-1].tools)


def test_only_allowed_commands_run_without_approval(cli):
    prompt = "; ".join(
        f'run_command {{"command": "{command}"}}' for command in ("echo a", "echo b", "ls")
    )
    [pending] = cli.run_json("run", prompt, "--shell", "--allow", "echo *", exit_code=3)["pending"]
    assert pending["arguments"] == {"command": "ls"}


def test_memory_persists_across_sessions(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "fastembed", None)  # Keywords need no download.
    cli.provider.script = [call("remember", fact="Likes green tea."), "Noted.", "Green."]
    cli("run", "I like green tea", "--memory")
    cli("run", "Which tea?", "--memory")
    assert b"Likes green tea." in cli.provider.requests[-1].raw


def test_chat_sends_each_piped_line_as_a_prompt(cli):
    assert cli("chat", input="one\r\n\r\ntwo\r\n").stdout == "echo: one\necho: two\n"
    assert len(cli.provider.requests[-1].messages) == 3


def test_limit_passed_on_resume_overrides_the_original_limit(cli):
    cli.write_file("tasks.jsonl", json.dumps({"prompt": "read_inbox {}"}))
    halted_result = cli(
        "run", "shop.py:agent", "--batch", "tasks.jsonl", "--steps", "1", exit_code=4
    )
    session = json.loads(halted_result.stdout)["session"]
    assert (
        cli.run_json("resume", session, "--steps", "2", "--usd", "0", exit_code=4)["reason"]
        == "usd"
    )
    assert cli("resume", session, "--usd", "1").stdout.startswith("got: mail")


def test_limit_applies_when_another_program_resumes_the_run(cli):
    cli("run", "shop.py:stored", "hi", "--usd", "0", "--session", "s", exit_code=4)
    with pytest.raises(lw.Halted) as halt:
        load_agent(str(cli.directory / "shop.py:stored")).resume_sync("s")
    assert halt.value.reason == "usd" and cli.provider.requests == []


def test_fallback_model_does_not_inherit_price_or_headers(cli):
    cli.provider.script = [ErrorResponse(403), "Hi"]
    models = "-m", "openai-chat:mine", "-m", "anthropic:claude-sonnet-5-6"
    settings = "-o", "price", "[0, 0]", "-o", "headers", '{"x-team": "secret"}'
    outcome = cli.run_json("run", "hi", *models, *settings, "-o", "max_tokens", "77")
    first_request, second_request = cli.provider.requests
    assert outcome["cost"] > 0 and second_request.max_tokens == 77
    assert (
        "secret" in first_request.headers.values()
        and "secret" not in second_request.headers.values()
    )


def test_missing_local_extra_prints_the_install_command(cli, monkeypatch):
    cli.write_file("xllamacpp.py", "raise ModuleNotFoundError(name='xllamacpp')")
    monkeypatch.syspath_prepend(cli.directory)
    [line] = cli("run", "hi", "-m", "local:other.gguf", exit_code=2).stderr.splitlines()
    assert "install" in line and "[local]" in line


@pytest.mark.parametrize(
    ("variable", "protocol"),
    [
        ("ANTHROPIC_API_KEY", "anthropic"),
        ("OPENAI_API_KEY", "openai"),
        ("GEMINI_API_KEY", "gemini"),
    ],
)
def test_any_single_api_key_selects_its_provider(cli, monkeypatch, variable, protocol):
    for name in [name for name in os.environ if name.endswith("_API_KEY")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv(variable, "test-key")
    assert cli.run_json("run", "hi", "--usd", "1")["cost"] > 0
    assert cli.provider.requests[0].protocol == protocol


@pytest.mark.parametrize(
    ("source", "exit_code"),
    [("connect(None)", 2), ("agent = lw.Agent('auto', instructions=connect)", 1)],
)
def test_secret_in_an_exception_is_masked(cli, source, exit_code):
    cli.write_file(
        "database.py",
        "import loopwright as lw\ndef connect(ctx):\n"
        f"    raise RuntimeError('postgresql://app:hunter2@db.test is down')\n{source}",
    )
    stderr = cli("run", "database.py", "hi", exit_code=exit_code).stderr
    assert "db.test is down" in stderr and "hunter2" not in stderr
