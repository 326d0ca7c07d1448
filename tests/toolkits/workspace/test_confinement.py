"""What a command in the sandbox cannot reach or use up."""

import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

import pytest

import loopwright as lw
from loopwright.testing import call
from loopwright.toolkits import workspace
from tests.support.workspace import (
    SECRET,
    WITHOUT_OVERLAY,
    Driver,
    commit_all,
    install_bubblewrap_script,
    run_git,
    write_files,
)

pytestmark = pytest.mark.sandbox

NOBODY = 65534
REPOSITORY = Path(__file__).parents[3]


def build_setuid_command(user_id, paths):
    """Return the arguments that run a program as `user_id`, with `paths` made reachable."""
    arguments = [shutil.which("bwrap"), "--dev-bind", "/", "/"]
    private_parents = set()
    for path in paths:
        for parent in reversed(path.parents):
            if not parent.stat().st_mode & 1 and parent not in private_parents:
                private_parents.add(parent)
                arguments += ["--tmpfs", parent]
        if not private_parents.isdisjoint(path.parents):
            arguments += ["--dir", path, "--ro-bind", path, path]
    return [*arguments, "setpriv", f"--reuid={user_id}", f"--regid={user_id}", "--clear-groups"]


@pytest.mark.parametrize("kind", ["overlay", "copy"])
@pytest.mark.parametrize("user_id", [0, NOBODY] if os.geteuid() == 0 else [os.geteuid()])
def test_files_keys_sockets_and_processes_outside_are_unreachable(user_id, kind):
    python = Path(sys.executable).resolve()
    import_paths = [REPOSITORY, Path(lw.__file__).parents[1], Path(sysconfig.get_path("purelib"))]
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        env = {"HOME": directory, "PYTHONPATH": os.pathsep.join(map(str, import_paths))}
        env["PATH"] = os.environ["PATH"]
        if kind == "copy":
            env["PATH"] = install_bubblewrap_script(Path(directory, "old"), WITHOUT_OVERLAY)
        command = [python, Path(__file__).with_name("confinement_checks.py"), directory]
        if user_id != os.geteuid():
            os.chown(directory, user_id, user_id)
            command = [*build_setuid_command(user_id, [python.parents[1], *import_paths]), *command]
        process = subprocess.run(command, env=env, cwd=directory, capture_output=True, text=True)
    assert process.stdout == f"{user_id} {kind}\n", process.stderr


def test_a_missing_sandbox_is_refused_with_the_way_to_get_one(root, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(lw.ConfigError, match="apt install bubblewrap"):
        workspace(root)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("echo 'bwrap: No permissions to create new namespace' >&2; exit 1", "No permissions"),
        ('case "$*" in --help) exec $real --help;; esac; while [ "$1" != --chdir ]; do shift; done;'
         'cd "$2"; shift 2; program=$1; shift 6; exec $program -I '
         f'{Path(lw.__file__).parent}/toolkits/_workspace/guest/supervisor.py',
         "does not block files outside the root or network connections or writes to the root"),
        ('case "$*" in --help) exec $real --help;; esac; first=$1; shift; '
         'exec $real "$first" --share-net "$@"', "does not block network connections"),
    ],
    ids=["failing", "unconfined", "networked"],
)  # fmt: skip
def test_a_sandbox_that_does_not_confine_runs_nothing(root, tmp_path, monkeypatch, body, cause):
    monkeypatch.setenv("PATH", install_bubblewrap_script(tmp_path / "broken", body))
    with pytest.raises(lw.ConfigError, match=f"{cause}.*install bubblewrap"):
        Driver(root).run_command(f"touch {tmp_path}/ran ran")
    assert not list(tmp_path.rglob("ran"))


def test_the_stores_files_and_the_data_directory_are_withheld(root, monkeypatch):
    monkeypatch.setenv("LOOPWRIGHT_HOME", str(root / "state"))
    driver = Driver(root, store=f"sqlite:///{root}/runs.db")
    assert driver.run_command("ls") == "app.py\ndocs\n"
    driver.run_command("echo x | tee runs.db runs.db-wal new.txt")
    assert "Not applied (withheld): runs.db, runs.db-wal\n" in driver.apply()


def test_withhold_expose_and_env_change_what_a_command_sees(root, tmp_path):
    write_files(tmp_path, {"cache/package": "cached\n"})
    driver = Driver(root, withhold=["docs"], expose=[tmp_path / "cache"], env={"MODE": "test"})
    output = driver.run_command(f"ls; echo $MODE; cd {tmp_path}/cache; cat package; ! touch x")
    assert output.startswith("app.py\ntest\ncached\n") and "Read-only" in output


def test_a_repositorys_virtual_environment_cannot_expose_another_directory(root, tmp_path):
    write_files(tmp_path, {"other/lib/file": SECRET, "other/bin/python": ""})
    write_files(root, {".venv/pyvenv.cfg": f"home = {tmp_path}/other/bin\n", ".venv/bin/x": ""})
    (root / ".venv/bin/python").symlink_to(tmp_path / "other/bin/python")
    assert SECRET not in Driver(root).run_command(f"cat {tmp_path}/other/lib/file; true")


@pytest.mark.parametrize(
    "state", ["tracked", "deleted", "untracked later", "unstaged", "removed", "amended"]
)
def test_git_does_not_reveal_a_withheld_file(root, state):
    run_git(root, "add", "-f", ".env")
    if state != "unstaged":
        run_git(root, "commit", "-qm", "Add a secret")
    if state == "deleted":
        (root / ".env").unlink()
    elif state in ("removed", "amended"):
        run_git(root, "rm", "-q", ".env")
        run_git(
            root, "commit", "--allow-empty", "-qm", "Remove", *["--amend"] * (state == "amended")
        )
    elif state != "tracked":
        run_git(root, "rm", "-q", "--cached", ".env")
        run_git(root, "commit", "--allow-empty", "-qm", "Remove it")
    driver = Driver(root)
    assert driver.run_command("echo x >> app.py; git status --short") == " M app.py\n"
    output = driver.run_command("git diff; git cat-file --batch-all-objects --batch | strings")
    assert "+x\n" in output and "Guide" in output and SECRET not in output


def test_git_shows_only_the_root_of_a_larger_repository(tmp_path):
    write_files(tmp_path / "all", {"private/file": SECRET, "part/app.py": "one\n"})
    commit_all(tmp_path / "all")
    driver = Driver(tmp_path / "all/part")
    assert driver.run_command("echo x >> app.py; git status --short") == " M app.py\n"
    assert SECRET not in driver.run_command("git cat-file --batch-all-objects --batch | strings")


def test_with_the_network_a_command_needs_approval_once_tainted(root):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = f"echo $RANDOM > /dev/tcp/127.0.0.1/{listener.getsockname()[1]}"
        driver = Driver(root, network=True)
        driver.run_command(command)
        edit = call("write_file", path="new.txt", text="x")
        calls = [edit, call("run_command", command=command), call("run_python", code="1")]
        pending_calls = driver.run(calls).pending
        assert [(item.tool, item.reason) for item in pending_calls] == [
            ("run_command", "tainted"),
            ("run_python", "tainted"),
        ]


def test_an_offline_agent_does_not_reuse_the_sandbox_of_one_with_the_network(root):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = f"echo x > /dev/tcp/127.0.0.1/{listener.getsockname()[1]}"
        Driver(root, store=(store := lw.Store()), network=True).run_command(command)
        assert Driver(root, store=store).call_tool("run_command", command=command).failed


ALLOCATE = "python -c 'import time; x = bytes(1) * 100_000_000; time.sleep(60)'"


@pytest.mark.parametrize(
    ("options", "command", "expected"),
    [
        ({"timeout": 0.3}, "echo begun; sleep 60", "begun\n\n[Exit code -9]\n[Interrupted after"),
        ({"max_memory_mb": 200}, "python -c 'bytearray(10**9)'", "MemoryError"),
        ({"max_memory_mb": 200}, f"for i in 1 2 3; do {ALLOCATE} & done; wait", "memory limit"),
        ({"max_processes": 10}, "for i in $(seq 20); do sleep 60 & done; wait", "10 processes"),
        ({"max_disk_mb": 5}, "head -c 9000000 /dev/zero > big", "File size limit exceeded"),
        (
            {"max_disk_mb": 5},
            "for i in 1 2 3 4; do head -c 4M /dev/zero > ~/$i; done",
            "disk limit",
        ),
    ],
    ids=["time", "allocation", "memory", "processes", "file size", "disk"],
)
def test_a_limit_ends_the_command_and_the_next_one_runs_unasked(root, options, command, expected):
    driver = Driver(root, **options)
    result = driver.call_tool("run_command", command=command)
    assert result.status == "error" and expected in result.text
    assert driver.run_command("rm -f big ~/[1-4]; echo next") == "next\n"


def test_output_is_bounded_and_no_process_is_left_running(driver):
    output = driver.run_command("setsid sleep 60 & (sleep 60 &); seq 1000000")
    assert len(output) < 101_000 and "bytes omitted" in output and output.endswith("1000000\n")
    assert "sleep" not in driver.run_command("cat /proc/[0-9]*/cmdline | tr -d '\\0'")


@pytest.mark.parametrize(
    "options",
    [{"network": "no"}, {"expose": "/usr"}, {"expose": ["/absent"]}, {"timeout": 0}, {"env": []}],
    ids=str,
)
def test_an_invalid_option_is_named(root, options):
    with pytest.raises(lw.ConfigError, match=next(iter(options))):
        workspace(root, **options)


@pytest.mark.parametrize("entry", ["home/.local/share/../bin", "link/.local/bin", "link/bin"])
def test_no_spelling_of_a_path_entry_exposes_the_users_data(root, tmp_path, monkeypatch, entry):
    write_files(tmp_path / "home", dict.fromkeys([".local/share/key", "share/key"], SECRET))
    write_files(tmp_path / "home", dict.fromkeys([".local/bin/tool", "bin/tool"], ""))
    (tmp_path / "link").symlink_to(tmp_path / "home")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{tmp_path}/{entry}")
    assert SECRET not in Driver(root).run_command(f"cat {tmp_path}/home/{{.local,.}}/share/key; :")


def test_a_virtual_environment_works_with_a_colon_in_the_roots_path(tmp_path):
    venv.create(tmp_path / "project/.venv", symlinks=True)
    root = (tmp_path / "project").rename(tmp_path / "a b,c:d")
    command = "python -c 'import os, sys; print(os.path.realpath(sys.prefix))'"
    assert Driver(root).run_command(command) == f"{root}/.venv\n"


def test_the_macos_profile_allows_packages_after_it_denies_the_root(root, tmp_path, monkeypatch):
    write_files(root, {"node_modules/a/index.js": ""})
    script_path = tmp_path / "sandbox-exec"
    script_path.write_text(f'#!/bin/sh\nprintf %s "$2" > {tmp_path}/profile\nshift 2\nexec "$@"\n')
    script_path.chmod(0o755)
    with monkeypatch.context() as patch:
        patch.setattr("shutil.which", lambda _: str(script_path))
        patch.setattr("sys.platform", "darwin")
        with pytest.raises(lw.ConfigError, match="does not block files outside the root"):
            Driver(root).run_command("true")
    *_, denial, read_rule, write_rule = (tmp_path / "profile").read_text().splitlines()
    assert denial == f'(deny file-read-data (subpath "{root}"))'
    assert " file-read-data " in read_rule and f'(subpath "{root}/node_modules")' in read_rule
    assert " file-read-data " in write_rule and str(root) not in write_rule


def test_the_target_of_a_withheld_link_is_hidden_with_all_its_contents(view_kind, driver, root):
    write_files(root / "vault", dict.fromkeys(["token", "a.pem", "node_modules/a"], SECRET))
    (root / ".secrets").symlink_to("vault")
    assert driver.run_command("ls") == "app.py\ndocs\n"


def test_disk_limit_applies_when_another_process_frees_space(root, monkeypatch):
    usage = shutil.disk_usage(root)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    command = "for i in 1 2 3; do head -c 4M /dev/zero > ~/$i; done"
    result = Driver(root, max_disk_mb=5).call_tool("run_command", command=command)
    assert result.status == "error" and "disk limit" in result.text
