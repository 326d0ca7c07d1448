"""Run the examples as subprocesses, with the `auto` model pointed at the scripted provider."""

import ast
import asyncio
import json
import os
import re
import socket
import subprocess
import sys
import sysconfig
from pathlib import Path

import httpx2
import pytest

from tests.support.processes import wait_until
from tests.support.provider import Provider, Turn, call
from tests.support.site import Site
from tests.support.workspace import commit_all, read_files, run_git, write_files

EXAMPLES = Path(__file__).parents[1] / "examples"
CLI = ("-m", "loopwright")
EXIT_PAUSED = 3


@pytest.fixture
def working_directory(tmp_path):
    (tmp_path / "project").mkdir()
    return tmp_path / "project"


@pytest.fixture
def start_python(working_directory, tmp_path):
    """Return a function that starts Python in `working_directory`, with its scripts on PATH."""
    processes = []

    def start_process(provider, *arguments):
        env = {key: value for key, value in os.environ.items() if not key.startswith("LOOPWRIGHT_")}
        env |= provider.get_environment() | {
            "LOOPWRIGHT_HOME": str(tmp_path / "home"),
            "PATH": sysconfig.get_path("scripts") + os.pathsep + env["PATH"],
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "PYTHONUTF8": "1",
        }
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [sys.executable, *map(str, arguments)]
        processes.append(
            subprocess.Popen(command, cwd=working_directory, env=env, encoding="utf-8", **pipes)
        )
        return processes[-1]

    yield start_process
    for process in processes:
        with process:
            process.kill()


@pytest.fixture
def run_python(start_python):
    def run_process(provider, *arguments, stdin="", status=0):
        process = start_python(provider, *arguments)
        stdout, stderr = process.communicate(stdin)
        assert process.returncode == status, stderr
        return stdout

    return run_process


# support.py

SUPPORT = EXAMPLES / "support.py"
REFUND_SCRIPT = [
    call("get_order", order_id="17"),
    call("refund_order", order_id="17"),
    call("send_email", text="We refunded $80."),
    "You have your $80 back.",
]


def test_the_support_agent_takes_at_most_15_lines_beyond_its_tools():
    source = SUPPORT.read_text("utf-8")
    module = ast.parse(source)
    sample_data_prefixes = ("from dataclasses", "class Order", "SAMPLE_ORDERS")
    lines = []
    for statement in module.body[1:]:  # After the docstring.
        text = ast.get_source_segment(source, statement)
        is_tool = "@lw.tool" in ast.unparse(statement)
        if not is_tool and not text.startswith(sample_data_prefixes):
            lines += text.splitlines()
    assert len(lines) <= 15
    for part in ("store=", "budget=", ".run_sync(", ".resume_sync("):
        assert any(part in line for line in lines)


def test_support_refunds_and_emails_after_approval(run_python):
    with Provider(REFUND_SCRIPT) as provider:
        stdout = run_python(provider, SUPPORT, stdin="y\n")
        [run] = json.loads(run_python(provider, *CLI, "runs", "--store", "support.db", "--json"))
    order, *other_results = provider.requests[-1].results
    assert json.loads(order)["item"] == "desk lamp"
    assert other_results == ["Refunded $80.00.", "Sent."]
    assert "We refunded $80." in stdout and stdout.endswith("You have your $80 back.\n")
    assert (run["user"], run["status"]) == ("u42", "done")


def test_support_refunds_nothing_after_denial(run_python):
    with Provider([REFUND_SCRIPT[1], REFUND_SCRIPT[0], "I cannot."]) as provider:
        run_python(provider, SUPPORT, stdin="n\n")
    denial, order = provider.requests[-1].results
    assert "denied" in denial and json.loads(order)["status"] == "delivered"


def test_support_rejects_an_approved_refund_that_is_a_duplicate_or_for_another_customer(run_python):
    turn = Turn(calls=[("refund_order", {"order_id": number}) for number in ("17", "17", "18")])
    with Provider([turn, "I refunded one."]) as provider:
        run_python(provider, SUPPORT, stdin="y\n" * 3)
    first_result, duplicate_result, other_customer = provider.requests[-1].results
    assert first_result == "Refunded $80.00."
    assert "already refunded" in duplicate_result and "no order 18" in other_customer


def test_support_pauses_in_one_command_and_is_approved_in_another(run_python):
    agent = ("--agent", f"{SUPPORT}:agent")
    with Provider(REFUND_SCRIPT) as provider:
        run_python(
            provider, *CLI, "run", *agent, "Refund order 17", "--user", "u42", status=EXIT_PAUSED
        )
        [pending] = json.loads(run_python(provider, *CLI, "pending", *agent, "--json"))
        stdout = run_python(provider, *CLI, "approve", pending["id"], *agent)
    assert stdout == "You have your $80 back.\n"
    assert provider.requests[-1].results[1] == "Refunded $80.00."


# support_desk.py


async def test_support_desk_lets_only_staff_approve(start_python, run_python):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    with Provider(REFUND_SCRIPT) as provider, httpx2.Client(trust_env=False, timeout=60) as client:
        server = start_python(provider, EXAMPLES / "support_desk.py", port)
        tokens = dict(re.findall(r"(\S+): (\S+)", server.stdout.readline())[0] for _ in range(3))
        await wait_until(lambda: "running on" in server.stderr.readline())

        def send_request(account, path, body=None):
            return client.request(
                "POST" if body else "GET",
                f"http://127.0.0.1:{port}{path}",
                headers={"Authorization": f"Bearer {tokens.get(account)}"},
                json=body,
            )

        ticket = {"prompt": "Refund order 17", "session": "ticket-9"}
        assert send_request("anonymous", "/desk/api/runs", ticket).status_code == 401
        assert send_request("anonymous", "/orders").status_code == 401
        [pending] = send_request("u42", "/desk/api/runs", ticket).json()["pending"]

        approval = ("/desk/api/sessions/ticket-9/resume", {"approve": [pending["id"]]})
        assert send_request("u42", *approval).status_code == 403
        assert send_request("u43", "/desk/api/sessions/ticket-9").status_code == 404
        assert send_request("u42", "/orders").json()["17"]["status"] == "delivered"
        assert pending["id"] in send_request("staff-1", "/desk/api/pending").text
        agent = f"{EXAMPLES / 'support_desk.py'}:agent"
        assert pending["id"] in run_python(provider, *CLI, "pending", "--agent", agent)

        assert send_request("staff-1", *approval).json()["output"] == "You have your $80 back."
        assert send_request("staff-1", *approval).json()["output"] == "You have your $80 back."
        assert send_request("u42", "/orders").json()["17"]["status"] == "refunded"
        assert list(send_request("u43", "/orders").json()) == ["18"]


# researcher.py

RESEARCHER = EXAMPLES / "researcher.py"
TOPICS = ("tea", "coffee", "cocoa")


@pytest.fixture
def research_site():
    """An index that links to each topic, whose five pages each link to the next."""
    pages = {"/": " ".join(f'<a href="/{topic}/1">{topic}</a>' for topic in TOPICS)}
    for topic in TOPICS:
        for number in range(1, 5):
            pages[f"/{topic}/{number}"] = f'<a href="/{topic}/{number + 1}#top">Next</a>'
        pages[f"/{topic}/5"] = f"<p>The price of {topic} rose.</p>"
    with Site(pages) as site:
        yield site


def find_urls(text):
    return re.findall(r"http://[^\s)#]+", text)


def test_the_researcher_makes_20_calls_with_one_approval(
    run_python, working_directory, research_site
):
    reader_barrier = asyncio.Barrier(len(TOPICS))

    async def generate_reply(request):
        """Script both agents. Each URL comes from a real prompt or page."""
        latest_text = [*request.prompts, *request.results][-1]
        if "reader" not in request.tools:
            if not request.results:
                await reader_barrier.wait()  # It opens only if the readers run concurrently.
            urls = find_urls(latest_text)
            return call("fetch_url", url=urls[0]) if urls else latest_text.strip()
        match len(request.results):
            case 0:
                return call("fetch_url", url=find_urls(latest_text)[0])
            case 1:
                return Turn(calls=[("reader", {"task": url}) for url in find_urls(latest_text)])
            case 4:
                return call("write_file", path="report.md", text="\n".join(request.results[1:]))
        return "The report is in report.md."

    with Provider(generate_reply) as provider:
        arguments = f"Compare the prices at {research_site.url}", "--allow-private", "127.0.0.1"
        stdout = run_python(provider, RESEARCHER, *arguments, stdin="y\n")
    assert stdout.count("[y/N]") == 1 and "Run write_file?" in stdout
    assert sorted(research_site.hits) == sorted(research_site.pages)
    assert len(research_site.hits) + len(provider.requests[-1].results[1:]) == 20
    report = (working_directory / "report.md").read_text()
    assert report.splitlines() == [f"The price of {topic} rose." for topic in TOPICS]


# coder.py

CODER = EXAMPLES / "coder.py"
PACKAGE_FILES = {
    "pyproject.toml": '[tool.pytest.ini_options]\npythonpath = ["src"]\n',
    "README.md": "# stats\n\nIt has mean.\n",
    "src/stats/__init__.py": "from stats.averages import mean\n",
    "src/stats/averages.py": "def mean(values):\n    return sum(values) / len(values)\n",
    "tests/test_mean.py": "import stats\n\ndef test_mean():\n    assert stats.mean([1, 3]) == 2\n",
}
MEDIAN_SOURCE = """def median(values):
    middle = len(values) // 2
    return mean([values[middle], values[~middle]])

def mean("""
MEDIAN_TEST = "import stats\n\ndef test_median():\n    assert stats.median([9, 1, 2]) == 2\n"
CODING_CALLS = [
    call("list_files"),
    call("read_file", path="README.md"),
    call("read_file", path="pyproject.toml"),
    call("search_files", pattern="mean"),
    call("read_file", path="src/stats/averages.py"),
    call("read_file", path="src/stats/__init__.py"),
    call("read_file", path="tests/test_mean.py"),
    call("run_command", command="git log --oneline"),
    call("write_file", path="tests/test_median.py", text=MEDIAN_TEST),
    call("edit_file", path="src/stats/averages.py", old="def mean(", new=MEDIAN_SOURCE),
    call("edit_file", path="src/stats/__init__.py", old="mean", new="mean, median"),
    call("run_command", command="pytest -q"),
    call("run_python", code="sorted([9, 1, 2])"),
    call(
        "edit_file", path="src/stats/averages.py", old="// 2", new="// 2; values = sorted(values)"
    ),
    call("run_command", command="pytest -q"),
    call("edit_file", path="README.md", old="mean", new="mean and median"),
    call("search_files", pattern="median"),
    call("run_command", command="git status --short"),
    call("run_command", command="git diff"),
    call("apply_changes"),
]


@pytest.fixture
def package_directory(working_directory):
    write_files(working_directory, PACKAGE_FILES)
    commit_all(working_directory)
    return working_directory


@pytest.mark.sandbox
def test_the_coder_makes_20_calls_with_one_approval(run_python, package_directory):
    with Provider([*CODING_CALLS, "Added median."]) as provider:
        stdout = run_python(provider, CODER, package_directory, "Add median.", stdin="y\n")
    results = provider.requests[-1].results
    assert len(results) == 20 and "1 failed" in results[11] and "2 passed" in results[14]
    assert stdout.count("[y/N]") == 1 and stdout.endswith("Added median.\n")
    assert "+def median(values):" in stdout
    status = run_git(package_directory, "status", "--short", "--ignored")
    assert status.splitlines() == [
        " M README.md",
        " M src/stats/__init__.py",
        " M src/stats/averages.py",
        "?? tests/test_median.py",
    ]


@pytest.mark.sandbox
def test_the_coder_waits_at_the_command_line_until_its_diff_is_approved(
    run_python, package_directory
):
    original_files = read_files(package_directory)
    with Provider([CODING_CALLS[8], CODING_CALLS[-1], "Added a test."]) as provider:
        run_python(provider, *CLI, "run", f"{CODER}:build_agent", "Add it", status=EXIT_PAUSED)
        assert read_files(package_directory) == original_files
        [pending] = json.loads(run_python(provider, *CLI, "pending", "--json"))
        assert run_python(provider, *CLI, "approve", pending["id"]) == "Added a test.\n"
    assert "+def test_median():" in pending["preview"]
    assert (package_directory / "tests/test_median.py").read_text() == MEDIAN_TEST


# analyst.py


@pytest.mark.sandbox
def test_the_analyst_charts_200000_rows_with_one_approval(run_python, working_directory):
    rows = (f"2026-{index % 12 + 1:02}-01,{index % 100}\n" for index in range(200_000))
    (working_directory / "sales.csv").write_text("date,revenue\n" + "".join(rows))
    cells = [
        "import pandas as pd; sales = pd.read_csv('sales.csv', parse_dates=['date']); sales.shape",
        "monthly = sales.groupby(sales.date.dt.month).revenue.sum(); int(monthly.sum())",
        "monthly.plot.bar().figure.savefig('revenue.png')",
    ]
    calls = [call("list_files"), *(call("run_python", code=cell) for cell in cells)]
    with Provider([*calls, call("apply_changes"), "Revenue is flat."]) as provider:
        stdout = run_python(provider, EXAMPLES / "analyst.py", ".", "Chart it.", stdin="y\n")
    assert provider.requests[-1].results[1:3] == ["(200000, 2)", "9900000"]
    assert stdout.count("[y/N]") == 1 and stdout.count("Media(image/png") == 1
    assert (working_directory / "revenue.png").read_bytes().startswith(b"\x89PNG")
