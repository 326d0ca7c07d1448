"""A project directory with an agent, and a mock provider that follows commands in prompts."""

import json
import os
import subprocess
import sys
import time

import pytest
from click.testing import CliRunner

from loopwright.cli import main
from tests.support.provider import Provider, ToolUse, Turn

SHOP_SOURCE = '''
import os, time
from pathlib import Path
import loopwright as lw

def append_to_ledger(line):
    with open("ledger", "a") as ledger:
        ledger.write(line + "\\n")

@lw.tool(needs_approval=True)
def refund(order: str, usd: float = 1) -> str:
    """Refund an order."""
    append_to_ledger(f"refund {order} {usd:g}")
    return "refunded"

def ship(order: str) -> str:
    """Ship an order. Blocks while the file hold-ORDER exists."""
    append_to_ledger(f"ship {order}")
    if Path("carrier-down").exists():
        raise TimeoutError
    while Path(f"hold-{order}").exists():
        time.sleep(0.02)
    return "shipped"

@lw.tool(read_only=True, untrusted=True)
def read_inbox() -> str:
    """Read the mail."""
    return "mail \\x1b[2J [red]x[/red]"

@lw.tool(read_only=True)
def get_deps(ctx: lw.Context) -> str:
    """Return the deps in upper case."""
    return ctx.deps.upper()

helper = lw.Agent("auto", name="helper", tools=[refund])
agent = lw.Agent("auto", name="shop", tools=[refund, ship, read_inbox, get_deps, helper.as_tool()])
guarded = agent.replace(extensions=[lw.Guardrails(input=[lambda text: text != "forbidden"])])
stored = agent.replace(store="sqlite:///own.db")
'''


def generate_reply(request):
    """For the prompt `tool {json}; tool {json}`, make those calls in order. Echo other prompts."""
    index = max(
        index
        for index, message in enumerate(request.messages)
        if message.role == "user" and message.text
    )
    prompt = request.messages[index].text
    results = [message.text for message in request.messages[index:] if message.role == "tool"]
    if not prompt.endswith("}"):
        return f"echo: {prompt}"
    calls = prompt.split("; ")[len(results) :]
    return (
        Turn("One moment.", [ToolUse(*calls[0].split(" ", 1))]) if calls else f"got: {results[-1]}"
    )


class Project:
    def __init__(self, directory, provider):
        self.directory, self.provider = directory, provider

    def __call__(self, *arguments, input=None, exit_code=0):
        """Run a command in this process, and check its exit code."""
        result = CliRunner().invoke(main, arguments, input=input, catch_exceptions=False)
        assert result.exit_code == exit_code, result.output
        return result

    def run_json(self, *arguments, exit_code=0):
        return json.loads(self(*arguments, "--json", exit_code=exit_code).stdout)

    def start_process(self, *arguments, **streams):
        """Start a command in a subprocess."""
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        argv = [sys.executable, "-m", "loopwright", *arguments]
        return subprocess.Popen(argv, text=True, encoding="utf-8", **pipes | streams)

    def write_file(self, name, text):
        (self.directory / name).write_text(text, "utf-8")

    def start_paused_run(self, *arguments, agent="shop.py:agent", prompt='refund {"order": "7"}'):
        """Start a run that pauses for approval, and return the pending call."""
        return self.run_json("run", agent, prompt, *arguments, exit_code=3)["pending"][0]

    @property
    def ledger(self):
        path = self.directory / "ledger"
        return path.read_text().splitlines() if path.exists() else []

    def wait_until(self, condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.02)


@pytest.fixture
def cli(tmp_path, monkeypatch):
    directory = tmp_path / "project"
    directory.mkdir()
    (directory / "shop.py").write_text(SHOP_SOURCE, "utf-8")
    for name in list(os.environ):
        if name.startswith(("LOOPWRIGHT_", "OTEL_")) or name.endswith(("_API_KEY", "_AUTH_TOKEN")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("LOOPWRIGHT_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("LOOPWRIGHT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.chdir(directory)
    with Provider(generate_reply) as provider:
        for name, value in provider.get_environment().items():
            monkeypatch.setenv(name, value)
        yield Project(directory, provider)
    for name, module in list(sys.modules.items()):
        if module and str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]
