import subprocess
import sys

import pytest

from loopwright.cli.loader import load_agent, load_tools, open_deps


def test_decorated_tools_take_precedence_over_plain_functions(cli):
    assert [tool.name for tool in load_tools("shop.py")] == ["refund", "read_inbox", "get_deps"]


def test_public_functions_are_tools_but_imported_and_private_functions_are_not(cli):
    source = (
        "from shutil import rmtree\ndef add(a: int): ...\ndef _private(): ...\ndef main(): ...\n"
    )
    (cli.directory / "My tools.PY").write_bytes(
        b"\xef\xbb\xbf" + source.replace("\n", "\r\n").encode()
    )
    assert [tool.__name__ for tool in load_tools("My tools.PY")] == ["add"]


def test_agent_in_a_package_loads_by_module_or_by_file(cli):
    (cli.directory / "acme").mkdir()
    cli.write_file("acme/__init__.py", "NAME = 'acme'")
    cli.write_file(
        "acme/bot.py",
        "import loopwright as lw\nfrom . import NAME\nbot = lw.Agent('auto', name=NAME)\n"
        "def build_agent(): return bot.replace(name='built')",
    )
    assert load_agent("acme.bot:bot") is load_agent("acme/bot.py")
    assert load_agent("acme.bot:build_agent").name == "built"


def test_file_named_like_a_standard_module_does_not_shadow_it(cli):
    cli.write_file("email.py", "import loopwright as lw\nagent = lw.Agent('auto', name='mail')")
    assert load_agent("email.py").name == "mail"
    from email import message_from_string  # noqa: F401


@pytest.mark.parametrize("reference", ["support.agent:agent", "support/agent.py:agent"])
def test_agent_that_imports_django_models_loads_with_a_settings_module(cli, monkeypatch, reference):
    (cli.directory / "support").mkdir()
    cli.write_file("support/__init__.py", "")
    cli.write_file(
        "support/agent.py",
        "from django.contrib.contenttypes.models import ContentType\n"
        "import loopwright as lw\nagent = lw.Agent('auto', name=ContentType.__name__)",
    )
    cli.write_file("site_settings.py", "INSTALLED_APPS = ['django.contrib.contenttypes']")
    monkeypatch.setenv("DJANGO_SETTINGS_MODULE", "site_settings")
    # A subprocess, because Django's setup cannot be undone. -P omits the working directory.
    source = f"from loopwright.cli.loader import load_agent; print(load_agent({reference!r}).name)"
    process = subprocess.run([sys.executable, "-P", "-c", source], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert "ContentType" in process.stdout


def test_agent_without_django_ignores_the_settings_module(cli, monkeypatch):
    monkeypatch.setenv("DJANGO_SETTINGS_MODULE", "missing_settings")
    cli.write_file("plain.py", "import loopwright as lw\nagent = lw.Agent('auto', name='plain')")
    assert load_agent("plain.py").name == "plain"


DEPS_SOURCE = """
log = []
value = "ready"
def create_deps(): return "ready"
async def create_deps_async(): return "ready"
def yield_deps():
    yield "ready"
    log.append("closed")
async def yield_deps_async():
    yield "ready"
    log.append("closed")
"""


@pytest.mark.parametrize(
    "name", ["value", "create_deps", "create_deps_async", "yield_deps", "yield_deps_async"]
)
async def test_deps_load_from_a_value_or_any_kind_of_factory(cli, name):
    cli.write_file("dependencies.py", DEPS_SOURCE)
    async with open_deps("dependencies.py:log") as log:
        async with open_deps(f"dependencies.py:{name}") as deps:
            assert (deps, log) == ("ready", [])
        assert log == ["closed"] * name.startswith("yield")


def test_tools_receive_deps_and_missing_deps_print_a_hint(cli):
    cli.write_file("dependencies.py", DEPS_SOURCE)
    assert "--deps" in cli("run", "shop.py:agent", "get_deps {}").stderr
    assert (
        cli("run", "-c", "get_deps {}", "--deps", "dependencies.py:create_deps_async").stdout
        == "got: READY\n"
    )


def test_error_lists_the_agent_factories_in_a_file(cli):
    cli.write_file(
        "factories.py",
        "import loopwright as lw\ndef coder() -> lw.Agent[str]: ...\n"
        "def writer() -> 'lw.Agent': ...\ndef other() -> 'AgentPool': ...",
    )
    assert "Its agents are: coder, writer." in cli("run", "factories.py", "hi", exit_code=2).stderr


def test_resume_without_deps_names_the_flag(cli):
    cli.write_file(
        "payments.py",
        "import loopwright as lw\nshop = 'open'\n@lw.tool(needs_approval=True)\n"
        "def pay(ctx: lw.Context): return ctx.deps\n"
        "agent = lw.Agent('auto', tools=[pay], store='sqlite:///payments.db')",
    )
    [call] = load_agent(str(cli.directory / "payments.py")).run_sync("pay {}", deps="open").pending
    approve = "approve", call.id, "--agent", "payments.py"
    assert "--deps FILE.py:NAME" in cli(*approve, exit_code=2).stderr
    assert cli(*approve, "--deps", "payments.py:shop").stdout == "got: open\n"


def test_agent_loads_from_a_file_with_unresolvable_annotations(cli):
    cli.write_file(
        "typed_helpers.py",
        "import loopwright as lw\ndef parse(row: Row) -> Order: ...\nagent = lw.Agent('auto')",
    )
    assert cli("run", "typed_helpers.py", "hi").stdout == "echo: hi\n"
