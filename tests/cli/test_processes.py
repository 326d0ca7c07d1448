"""Tests that need a subprocess: signals, pipes and terminals."""

import os
import select
import signal
import subprocess
import sys

import pytest

from tests.support.provider import Turn

pytestmark = pytest.mark.skipif(os.name == "nt", reason="Requires POSIX signals and terminals")


class Terminal:
    """A subprocess whose controlling terminal is a pseudo-terminal."""

    def __init__(self, *arguments, env=None, **streams):
        self.master_fd, slave_fd = os.openpty()
        bootstrap = (
            "import fcntl, runpy, termios; fcntl.ioctl(2, termios.TIOCSCTTY, 0);"
            "runpy.run_module('loopwright', run_name='__main__')"
        )
        self.process = subprocess.Popen(
            [sys.executable, "-c", bootstrap, *arguments],
            start_new_session=True,
            env=os.environ | {"TERM": "xterm", "NO_COLOR": "1"} | (env or {}),
            **dict.fromkeys(("stdin", "stdout", "stderr"), slave_fd) | streams,
        )
        os.close(slave_fd)
        self.buffer = b""

    def expect_text(self, text, response=""):
        while text.encode() not in self.buffer:
            assert select.select([self.master_fd], [], [], 60)[0], self.buffer
            self.buffer += os.read(self.master_fd, 4096)
        preceding_output, _, self.buffer = self.buffer.partition(text.encode())
        os.write(self.master_fd, response.encode())
        return preceding_output.decode()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self.process:
            self.process.kill()
        os.close(self.master_fd)


def test_approval_prompt_uses_the_terminal_when_stdin_is_piped(cli):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with Terminal("run", "shop.py:agent", **pipes) as terminal:
        os.write(terminal.master_fd, b"y\n")  # Typeahead, which must not approve any call.
        terminal.process.stdin.write(b'read_inbox {}; refund {"order": "1"}; refund {"order": "2"}')
        terminal.process.stdin.close()
        assert "Untrusted text came from: read_inbox" in terminal.expect_text("[l]ater: ", "n\n")
        terminal.expect_text("(optional): ", "Not that one\n")
        terminal.expect_text("[l]ater: ", "y\n")
        terminal.expect_text("4 steps")
        assert terminal.process.stdout.read() == b"got: refunded\n"
        assert terminal.process.wait() == 0
    assert cli.ledger == ["refund 2 1"]
    assert "Not that one" in cli.provider.requests[-1].results[1]


def test_edited_arguments_are_shown_and_later_pauses_the_run(cli, monkeypatch):
    cli.write_file("editor.py", """import sys; open(sys.argv[1], "w").write('{"order": "new"}')""")
    monkeypatch.setenv("VISUAL", f"{sys.executable} editor.py")
    prompt = 'refund {"order": "%s"}; refund {"order": "2"}' % ("x" * 300)
    with Terminal("run", "shop.py:agent", prompt) as terminal:
        terminal.expect_text("[l]ater: ", "e\n")
        assert 'order: "new"' in terminal.expect_text("[l]ater: ", "y\n")
        terminal.expect_text("[l]ater: ", "l\n")
        terminal.expect_text("loopwright deny ask_")
        assert terminal.process.wait() == 3
    assert cli.ledger == ["refund new 1"]


def test_approval_prompt_is_repeated_after_an_invalid_edit(cli, monkeypatch):
    cli.write_file("editor.py", """import sys; open(sys.argv[1], "w").write('{"usd": 2}')""")
    monkeypatch.setenv("VISUAL", f"{sys.executable} editor.py")
    order = "x" * 300
    with Terminal("run", "shop.py:agent", f'refund {{"order": "{order}"}}') as terminal:
        assert "usd: 1 (default)" in terminal.expect_text("[l]ater: ", "e\n")
        assert "(default)" not in terminal.expect_text("[l]ater: ", "y\n")
        assert "The edit was rejected" in terminal.expect_text("[l]ater: ", "y\n")
        terminal.expect_text("2 steps")
        assert terminal.process.wait() == 0
    assert cli.ledger == [f"refund {order} 1"]


def test_chat_escapes_streamed_text_and_survives_ctrl_c(cli):
    cli.provider.script = [Turn("clear \x1b[2J now", fault="silent"), "Second answer."]
    with Terminal("chat") as terminal:
        terminal.expect_text("> ", "first\n")
        terminal.expect_text(r"clear \x1b[2J now", "\x03")
        terminal.expect_text("To continue: !resume")
        terminal.expect_text("> ", "!resume\n")
        terminal.expect_text("Second answer.")
        assert "Second answer." not in terminal.expect_text("> ", "exit\n")
        terminal.expect_text("loopwright chat --session run_")
        assert terminal.process.wait() == 0


@pytest.mark.parametrize(
    "signal_number", [signal.SIGINT, signal.SIGTERM, getattr(signal, "SIGKILL", 9)]
)
def test_interrupted_write_is_not_repeated_without_approval(cli, signal_number):
    cli.write_file("hold-1", "")
    with cli.start_process("run", "shop.py:agent", 'ship {"order": "1"}') as process:
        cli.wait_until(lambda: cli.ledger)
        process.send_signal(signal_number)
        stdout, stderr = process.communicate()
    if signal_number != signal.SIGKILL:
        assert (process.returncode, stdout) == (128 + signal_number, "")
        hint, warning = stderr.splitlines()[-2:]
        assert hint.startswith("Stopped. To continue: loopwright resume run_")
        assert "exiting while a write is still running (ship)" in warning
    [pending] = cli.run_json("resume", exit_code=3)["pending"]
    assert pending["reason"] == "interrupted"
    assert cli("approve", pending["id"], "--result", "left today").stdout == "got: left today\n"
    assert cli.ledger == ["ship 1"]


def test_running_session_is_busy_and_can_be_cancelled(cli):
    cli.provider.script = [Turn("Thinking", fault="silent")]
    with cli.start_process("run", "hi", "--session", "s") as process:
        cli.wait_until(lambda: cli.provider.requests)
        cli("run", "me too", "--session", "s", exit_code=5)
        cli("cancel", "s")
        assert "cancelled" in process.communicate()[1]
    assert process.returncode == 4


def test_tool_output_is_redirected_to_stderr(cli):
    cli.write_file(
        "noisy.py", "import os\nprint('a')\ndef make_noise():\n print('b'); os.system('echo c')"
    )
    cli.provider.script = [Turn(calls=[("make_noise", {})]), "Done, café."]
    with cli.start_process("run", "go", "-T", "noisy.py", "-q") as process:
        assert process.communicate() == ("Done, café.\n", "a\nb\nc\n")


@pytest.mark.parametrize(
    ("arguments", "expected_output"), [(("run", "hi"), "echo: hi\n"), (("runs", "--json"), "[]\n")]
)
def test_subprocess_output_during_an_import_is_redirected(cli, arguments, expected_output):
    cli.write_file("noisy.py", "import os\nfrom shop import agent\nos.system('echo loading')")
    with cli.start_process(*arguments, "--agent", "noisy.py") as process:
        stdout, stderr = process.communicate()
    assert stdout == expected_output and "loading" in stderr


@pytest.mark.parametrize("arguments", [("run", "hi", "-q"), ("runs", "--json")])
def test_broken_pipe_exits_silently(cli, arguments):
    reader, writer = os.pipe()
    os.close(reader)
    with cli.start_process(*arguments, stdout=writer) as process:
        os.close(writer)
        assert (process.communicate()[1], process.returncode) == ("", 141)


def test_batch_shows_a_progress_bar_on_a_terminal(cli):
    cli.write_file("tasks.jsonl", '{"prompt": "a"}\n{"prompt": "b"}\n')
    with Terminal("run", "--batch", "tasks.jsonl", stdout=subprocess.PIPE) as terminal:
        terminal.expect_text("2/2")
        assert len(terminal.process.stdout.readlines()) == 2


def test_finalizers_in_user_code_run_at_exit(cli):
    cli.write_file(
        "finalizer.py",
        "import loopwright as lw\nclass Log:\n    def __del__(self, open=open):\n"
        "        with open('ledger', 'w') as file: file.write('closed')\n"
        "log = Log()\nlog.cycle = log\nagent = lw.Agent('auto')",
    )
    with cli.start_process("run", "finalizer.py", "hi") as process:
        assert process.communicate()[0] == "echo: hi\n"
    assert cli.ledger == ["closed"]
