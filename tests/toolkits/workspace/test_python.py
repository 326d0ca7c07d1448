"""`run_python`: its variables, its packages and its media."""

import asyncio
import os
import subprocess
import sys

import psutil
import pytest

from loopwright.testing import ScriptedModel, call
from tests.support.processes import wait_until
from tests.support.workspace import Driver, get_last_tool_result, write_files

pytestmark = pytest.mark.sandbox


def test_variables_survive_errors_commands_and_applies(view_kind, driver, root):
    assert driver.run_python("total = 20\nprint('set')\ntotal + 1").text == "set\n21"
    error = driver.run_python("def divide():\n    return total / 0\ndivide()")
    assert error.failed and "return total / 0" in error.text and "kernel.py" not in error.text
    assert "SyntaxError" in driver.run_python("total +").text
    assert driver.run_python("import helper").failed
    driver.call_tool("write_file", path="helper.py", text="OFFSET = 2\n")
    driver.run_command("true")
    driver.apply()
    write_files(root, {".app.py.swp": ""})
    assert driver.run_python("import helper\ntotal + helper.OFFSET").text == "22"


def test_the_model_is_told_when_variables_are_lost(driver, root):
    driver.run_python("total = 1")
    write_files(root, {"added.csv": "a,b\n"})
    result = driver.run_python("print(open('added.csv').read(), 'total' in dir())")
    assert result.text == "[Python was restarted, with no variables.]\na,b\n False"
    assert "exited with code 3" in driver.run_python("import os; os._exit(3)").text
    assert driver.run_python("1 + 1").text.endswith("2")


def test_a_timeout_interrupts_the_code_and_keeps_the_variables(root):
    driver = Driver(root, timeout=2)
    result = driver.run_python("total = 5\nwhile True: pass")
    assert result.status == "error" and "KeyboardInterrupt" in result.text
    assert driver.run_python("total").text == "5"


def test_a_process_pool_works(driver):
    code = "from multiprocessing import Pool\ndef f(x): return x * x\npool = Pool(2)"
    driver.run_python(code)
    assert driver.run_python("pool.map(f, [2, 3])").text == "[4, 9]"


def test_figures_and_new_files_are_media_of_the_result(driver):
    code = """
import matplotlib.pyplot as plt
plt.plot([1, 2]); plt.show(); plt.close()
plt.plot([2, 1]); plt.savefig("chart.png")
plt.figure(); plt.plot([3, 3])
open("totals.csv", "w").write("a,b\\n")
open("large.csv", "w").write("a,b\\n" * 10_000)
None
"""
    result = driver.run(call("run_python", code=code), call("run_python", code="1"))
    assert [(item.name, item.type) for item in result.media] == [
        ("figure-1-1.png", "image/png"),
        ("figure-1-3.png", "image/png"),
        ("chart.png", "image/png"),
        ("totals.csv", "text/plain"),
    ]
    assert "[Wrote chart.png, large.csv, totals.csv]" in result.messages[2].text
    assert not get_last_tool_result(result).media


def test_the_projects_virtual_environment_is_used(view_kind, root):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", root / ".venv"], check=True)
    [packages] = root.glob(".venv/lib/*/site-packages")
    write_files(packages, {"ca/__init__.py": "", "ca/cacert.pem": "public", "a.pth": f"{root}/src"})
    write_files(root, {"src/shop.py": "PRICE = 1\n"})
    driver = Driver(root)
    driver.call_tool("edit_file", path="src/shop.py", old="1", new="2")
    code = "import ca, shop; print(open(ca.__path__[0] + '/cacert.pem').read(), shop.PRICE)"
    assert driver.run_python(code).text == "public 2"
    assert driver.run_command(f'python -c "{code}"') == "public 2\n"
    assert driver.apply().startswith("1 changed file ")


async def test_cancelling_a_run_stops_its_command(driver, data_directory, tmp_path):
    model = ScriptedModel(call("run_command", command="touch started; sleep 60"))
    agent = driver.agent.replace(model=model, store=f"sqlite:///{tmp_path}/runs.db")
    task = asyncio.create_task(agent.run("Wait.", session="s"))
    await wait_until(lambda: any(data_directory.rglob("started")))
    task.cancel()
    await asyncio.wait([task])
    model = ScriptedModel(call("run_command", command="ls started; cat /proc/*/comm"), "Done.")
    result = await agent.replace(model=model).run("Check.", session="s")
    text = get_last_tool_result(result).text
    assert "started" in text and "sleep" not in text


def test_a_sandbox_with_variables_outlasts_newer_ones_without(driver, root, monkeypatch):
    def count_sandboxes():
        processes = [item.info for item in psutil.process_iter(["ppid", "cmdline"])]
        return sum(
            item["ppid"] == os.getpid() and str(root) in (item["cmdline"] or ())
            for item in processes
        )

    monkeypatch.setattr("loopwright.toolkits._workspace.session.MAX_IDLE_SANDBOXES", 1)
    driver.run_python("x = 1")
    (other := Driver(root)).run_command("true")
    asyncio.run(wait_until(lambda: count_sandboxes() < 2))
    assert driver.run_python("x").text == "1"
    assert other.run_command("echo restarted") == "restarted\n"
