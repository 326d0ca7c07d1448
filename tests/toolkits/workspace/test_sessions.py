"""A workspace belongs to its session: it is private, survives processes and is deleted with it."""

import asyncio
import gc
import os
import subprocess
import sys
import threading
from datetime import timedelta
from pathlib import Path

import pytest

import loopwright as lw
from loopwright.testing import ScriptedModel, call
from tests.support.processes import Worker, wait_until
from tests.support.stores import durable_url  # noqa: F401
from tests.support.workspace import (
    Driver,
    commit_all,
    get_last_tool_result,
    read_files,
    run_git,
    write_files,
)

pytestmark = pytest.mark.sandbox


def test_git_works_in_the_view_and_follows_the_users_commits(view_kind, driver, root):
    assert driver.run_command("echo x >> app.py; git status --short") == " M app.py\n"
    assert driver.run_command("git diff").endswith(" two\n+x\n")
    driver.run_command("git stash -q && git stash pop -q && git commit -qam Private")
    assert run_git(root, "log", "--format=%s") == "First commit\n"
    driver.apply()
    run_git(root, "commit", "-qam", "Second")
    assert driver.run_command("git status -s; git log --format=%s") == "Second\nFirst commit\n"


def test_git_works_in_a_linked_worktree_and_before_the_first_commit(root, tmp_path):
    run_git(root, "worktree", "add", "-q", "-b", "topic", tmp_path / "linked")
    assert Driver(tmp_path / "linked").run_command("git status -sb") == "## topic\n"
    write_files(tmp_path / "new", {"a": ""})
    run_git(tmp_path / "new", "init", "-q")
    assert Driver(tmp_path / "new").run_command("git status -s") == "?? a\n"


def test_sessions_do_not_see_each_others_changes(root, tmp_path):
    url = f"sqlite:///{tmp_path}/runs.db"
    Driver(root, store=url).run_command("echo mine > new.txt")
    for other in (Driver(root, store=url, session="t"), Driver(root, store=tmp_path / "other.db")):
        assert other.run_command("ls") == "app.py\ndocs\n"
        other.agent.store.sync.delete(other.session)
    assert Driver(root, store=url).run_command("cat new.txt") == "mine\n"


async def test_parallel_sub_agents_share_the_view(driver, root):
    def build_child(name):
        model = ScriptedModel(call("run_command", command=f"echo {name} > {name}.txt"), "Done.")
        return lw.Agent(model, name=name, tools=driver.agent.tools).as_tool()

    calls = [call("a", task="Write."), call("b", task="Write.")]
    model = ScriptedModel(calls, call("apply_changes"), "Done.")
    agent = lw.Agent(model, tools=[*driver.agent.tools, build_child("a"), build_child("b")])
    result = await agent.run("Delegate.")
    await agent.resume(result.session, approve=result.pending)
    assert (root / "a.txt").read_text() + (root / "b.txt").read_text() == "a\nb\n"


def append_and_exit(root, url, data_directory):
    os.environ["LOOPWRIGHT_HOME"] = str(data_directory)
    Driver(root, store=url).run_command("echo second >> new.txt")
    os._exit(0)


def test_staged_work_moves_between_processes_and_is_offered_again(
    root,
    durable_url,  # noqa: F811
    data_directory,
):
    driver = Driver(root, store=durable_url)
    driver.run_python("print('first', file=open('new.txt', 'w'))")
    with Worker(append_and_exit, root, durable_url, data_directory) as worker:
        assert worker.wait_for_result() is None
    driver.run()
    assert "not applied (files: 1)" in driver.model.requests[-1].messages[-1].text
    assert "+first\n+second\n" in driver.apply()
    driver.run()
    assert driver.model.requests[-1].messages[-1].text == "Go on."
    assert not any(item for item in read_files(root) if item.startswith(".loopwright"))


@pytest.mark.parametrize("method", ["delete", "delete_user", "prune"])
async def test_staged_work_is_removed_with_its_session(
    driver,
    durable_url,  # noqa: F811
    data_directory,
    method,
):
    model = ScriptedModel(call("write_file", path="new.txt", text="x"), "Done.")
    agent = driver.agent.replace(model=model, store=durable_url)
    await agent.run("Write.", session="s", user="u")
    assert any(data_directory.rglob("new.txt"))
    argument = {"delete": "s", "delete_user": "u", "prune": timedelta(0)}[method]
    await getattr(agent.store, method)(argument)
    assert os.listdir(data_directory / "sessions") == []


def test_a_memory_stores_work_is_removed_with_the_store(root, tmp_path, monkeypatch):
    (tmp_path / "temp").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "temp"))
    driver = Driver(root)
    driver.run_command("touch new.txt")
    assert any((tmp_path / "temp").rglob("new.txt"))
    del driver
    asyncio.run(wait_until(lambda: gc.collect() >= 0 and not os.listdir(tmp_path / "temp")))


async def test_a_fork_is_told_that_it_has_no_staged_changes(driver):
    edit = call("write_file", path="new.txt", text="x")
    await driver.agent.replace(model=ScriptedModel(edit, "Done.")).run("Write.", session="s")
    model = ScriptedModel(call("list_files"), "Done.")
    await driver.agent.replace(model=model).run(
        "List.", session=await lw.fork(driver.agent.store, "s")
    )
    notice, _, listing = model.requests[-1].messages[-3:]
    assert "new.txt" not in listing.text and "not in this workspace" in notice.text


def test_an_approval_on_another_machine_applies_nothing(root, tmp_path, monkeypatch):
    driver = Driver(root, store=tmp_path / "runs.db")
    driver.run_command("echo x > new.txt")
    pending = driver.request_apply()
    monkeypatch.setenv("LOOPWRIGHT_HOME", str(tmp_path / "other"))
    assert "staged on another machine" in driver.approve(pending).text
    assert not (root / "new.txt").exists()


def test_a_session_replays_without_a_sandbox_or_a_change(driver, root):
    driver.run_command("echo x > new.txt")
    driver.run_command("cat new.txt")
    driver.apply()
    (root / "new.txt").unlink()
    assert asyncio.run(lw.replay(driver.agent, "s")) is None
    assert not (root / "new.txt").exists()


def test_the_default_step_limit_is_100_unless_the_budget_has_one(tmp_path):
    write_files(tmp_path / "root", {"a": ""})
    commit_all(tmp_path / "root")
    driver = Driver(tmp_path / "root")
    commands = [call("run_command", command=f"echo {index}") for index in range(101)]
    with pytest.raises(lw.Halted, match="100 steps"):
        driver.run(*commands)
    driver.agent = driver.agent.replace(budget=lw.Budget(steps=10))
    with pytest.raises(lw.Halted, match="10 steps"):
        driver.run(*commands)


async def test_a_cancelled_command_logs_nothing(driver, data_directory, tmp_path, caplog):
    model = ScriptedModel(call("run_command", command="touch started; sleep 60"))
    agent = driver.agent.replace(model=model, store=tmp_path / "runs.db")
    task = asyncio.ensure_future(agent.run("Wait.", session="s"))
    await wait_until(lambda: any(data_directory.glob("sessions/*/*/files/started")))
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert not caplog.records
    model = ScriptedModel(call("run_command", command="ls started"), "Done.")
    assert (
        get_last_tool_result(await agent.replace(model=model).run("List.", session="s")).text
        == "started\n"
    )


FILL_DISK = """
import sys
from pathlib import Path
from tests.support.workspace import Driver

root = Path(sys.argv[1])
driver = Driver(root)
print(driver.call_tool("run_command", command="echo new > app.py; cat /dev/zero > big").text)
(root / "mine.txt").touch()
driver.run_command("rm big")
driver.apply()
"""


@pytest.mark.skipif(os.geteuid() != 0, reason="Mounting a small disk requires root.")
def test_the_model_can_delete_the_file_that_filled_the_disk(root, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    command = ["bwrap", "--dev-bind", "/", "/", "--size", "4000000", "--tmpfs", disk]
    command += ["--setenv", "TMPDIR", disk, sys.executable, "-c", FILL_DISK, root]
    process = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert "cat: write error: No space left" in process.stdout, process.stderr
    assert (root / "app.py").read_text() == "new\n", process.stderr


def exit_during_command(root, url, data_directory, network):
    os.environ["LOOPWRIGHT_HOME"] = str(data_directory)
    driver, command = Driver(root, store=url, network=network), "echo x >> a; touch b; sleep 60"
    threading.Thread(target=driver.run_command, args=[command], daemon=True).start()
    asyncio.run(wait_until(lambda: any(data_directory.glob("sessions/*/*/files/b"))))
    os._exit(0)


@pytest.mark.parametrize("network", [False, True])
def test_a_crash_never_repeats_a_command_and_pauses_only_with_the_network(
    root, tmp_path, data_directory, network
):
    url = f"sqlite:///{tmp_path}/runs.db"
    with Worker(exit_during_command, root, url, data_directory, network) as worker:
        worker.wait_for_result()
    driver = Driver(root, store=url, network=network)
    result = driver.agent.resume_sync("s")
    assert [pending.reason for pending in result.pending] == ["interrupted"] * network
    if not network:
        assert "may have run in part" in get_last_tool_result(result).text
        assert driver.run_command("cat a") == "x\n"
