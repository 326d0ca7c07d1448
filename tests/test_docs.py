"""The manual's `python` blocks run, its `py` blocks type-check, and its links resolve."""

import functools
import inspect
import json
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import loopwright as lw
from loopwright.loop import loop
from tests.support.provider import Provider, call
from tests.support.type_checking import run_mypy

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])

# Runs one page's blocks in a shared namespace, and writes each block's traceback or "" to a file.
BLOCK_RUNNER = """
import ast, asyncio, inspect, json, pathlib, sys, traceback
async def _run_blocks():
    tracebacks = []
    for block in json.load(sys.stdin):
        try:
            code = compile(block, "<page>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
            if inspect.iscoroutine(coroutine := eval(code, globals())):
                await coroutine
            tracebacks.append("")
        except Exception:
            tracebacks.append(traceback.format_exc())
    pathlib.Path(sys.argv[1]).write_text(json.dumps(tracebacks))
asyncio.run(_run_blocks())
"""

# The names that a `py` block may use without defining them.
NO_RUN_PRELUDE = """
# mypy: allow-untyped-defs, allow-untyped-calls
import os
from datetime import timedelta
import psycopg
from temporalio.client import Client
from temporalio.worker import Worker
import loopwright as lw
from loopwright.temporal import Fleet
class Shop:
    def __init__(self, argument: object) -> None: ...
class OrderWorkflow: ...
agent: lw.Agent
client: Client
"""
INVALID_BLOCK = "await (await Fleet.connect(agent)).no_such_method()\n"


def read_blocks(page, fence):
    return re.findall(rf"^```{fence}\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


PAGE_MARKS = {"workspace.md": pytest.mark.sandbox}
RUNNABLE_BLOCKS = [
    pytest.param(page, index, id=f"{page.name}-{index}", marks=PAGE_MARKS.get(page.name, ()))
    for page in PAGES
    for index in range(len(read_blocks(page, "python")))
]
NO_RUN_BLOCKS = {
    f"{page.name}-{index}": block
    for page in PAGES
    for index, block in enumerate(read_blocks(page, "py"))
    if block != inspect.getsource(loop)  # It is type-checked as part of the source.
}


def generate_refund_reply(request):
    """Reply in place of the hosted model that the README's example selects."""
    return "Refunded." if request.results else call("refund", order="17", usd=20)


@pytest.fixture(scope="session")
def run_page(tmp_path_factory):
    """Return a function that runs a page's blocks once, and returns a traceback or "" for each."""

    @functools.cache
    def run_blocks(page):
        directory = tmp_path_factory.mktemp("page")
        report = tmp_path_factory.mktemp("report") / "tracebacks.json"
        with Provider(generate_refund_reply) as provider:
            process = subprocess.run(
                [sys.executable, "-X", "utf8", "-c", BLOCK_RUNNER, report],
                input=json.dumps(read_blocks(page, "python")),
                cwd=directory,
                env=os.environ | provider.get_environment() | {"LOOPWRIGHT_HOME": str(directory)},
                capture_output=True,
                encoding="utf-8",
            )
        assert process.returncode == 0, process.stderr
        return json.loads(report.read_text())

    return run_blocks


@pytest.fixture(scope="session")
def type_errors(tmp_path_factory):
    """Map each `py` block, and INVALID_BLOCK, to the errors that mypy reports in it."""
    directory = tmp_path_factory.mktemp("no_run")
    blocks = [*NO_RUN_BLOCKS.values(), INVALID_BLOCK]
    file_blocks = {f"block_{index}.py": block for index, block in enumerate(blocks)}
    for name, block in file_blocks.items():
        function = f"async def run_block() -> None:\n{textwrap.indent(block, '    ')}"
        (directory / name).write_text(NO_RUN_PRELUDE + function, "utf-8")
    errors = {block: [] for block in blocks}
    for (name, _), message in run_mypy(directory).items():
        errors[file_blocks[name]].append(message)
    return errors


@pytest.mark.parametrize(("page", "index"), RUNNABLE_BLOCKS)
def test_a_code_block_runs(run_page, page, index):
    traceback = run_page(page)[index]
    assert not traceback, traceback


@pytest.mark.parametrize("name", NO_RUN_BLOCKS)
def test_a_no_run_block_has_no_type_errors(type_errors, name):
    assert type_errors[NO_RUN_BLOCKS[name]] == []


def test_an_unknown_method_in_a_no_run_block_is_a_type_error(type_errors):
    [message] = type_errors[INVALID_BLOCK]
    assert "no_such_method" in message


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_relative_link_resolves(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
            anchors += re.findall(r"^::: (\S+)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in anchors, link


def test_the_readme_quotes_the_source_of_the_loop():
    assert inspect.getsource(loop) in read_blocks(ROOT / "README.md", "py")


def test_the_readme_and_the_site_list_every_page():
    readme, site = ((ROOT / name).read_text("utf-8") for name in ("README.md", "zensical.toml"))
    names = [page.relative_to(ROOT / "docs").as_posix() for page in ROOT.glob("docs/**/*.md")]
    assert [name for name in names if f'"{name}"' not in site] == []
    guide_names = [name for name in names if "/" not in name and name != "index.md"]
    assert [name for name in guide_names if f"docs/{name}" not in readme] == []


def test_the_reference_has_every_public_name():
    reference = "".join(page.read_text("utf-8") for page in ROOT.glob("docs/reference/*.md"))
    # griffe resolves `loopwright.model` to the module `models.model`, so the page uses a full path.
    reference = reference.replace("loopwright.models.factory.model", "loopwright.model")
    assert [name for name in lw.__all__ if f"::: loopwright.{name}\n" not in reference] == []
