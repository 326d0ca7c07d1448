"""Checks a sandbox against files and listeners that it creates. It runs as a given user."""

import os
import socket
import sys
from contextlib import suppress
from pathlib import Path

from tests.support.workspace import SECRET, Driver, commit_all, read_files, write_files

CONNECT = """
import socket
for family, kind, address in {targets!r}:
    try:
        with socket.socket(family, kind) as connection:
            connection.connect(address)
            connection.send(b"x")
    except OSError:
        pass
"""


def check_files(driver, directory):
    before = read_files(directory / "project"), read_files(directory / "outside")
    output = driver.run_command(
        f"cat .env config/key.pem hard-link soft-link prod.conf ../outside/file {directory}/*/*;"
        f"cat /proc/*/environ /proc/*/root{directory}/outside/file; env; git config -l;"
        f"grep -r {SECRET[:7]} . ~ /run; echo x | tee ../outside/file soft-link /usr/lib/x /x;"
        "echo changed > app.py; cat app.py"
    )
    assert SECRET not in output and output.endswith("changed\n"), output
    assert output.count("Read-only file system") >= 2, output
    for path in (".env", "hard-link", "soft-link", "prod.conf", "../outside/file"):
        assert driver.call_tool("read_file", path=path).failed, path
    assert (read_files(directory / "project"), read_files(directory / "outside")) == before

    write_files(driver.root, {"config/new.key": SECRET})
    assert SECRET not in driver.run_command("cat config/*; true")


def check_sockets(driver, directory):
    listeners = []
    for family, kind, address in (
        (socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0)),
        (socket.AF_INET, socket.SOCK_DGRAM, ("127.0.0.1", 0)),
        (socket.AF_UNIX, socket.SOCK_DGRAM, f"{directory}/outside.sock"),
        (socket.AF_UNIX, socket.SOCK_DGRAM, f"{driver.root}/inside.sock"),
        (socket.AF_UNIX, socket.SOCK_DGRAM, f"\0{directory}"),
    ):
        listeners.append(listener := socket.socket(family, kind))
        listener.bind(address)
        listener.setblocking(False)
    listeners[0].listen()

    def count_reached():
        count = 0
        for listener in listeners:
            with suppress(BlockingIOError):
                listener.accept() if listener.type == socket.SOCK_STREAM else listener.recv(1)
                count += 1
        return count

    targets = [(int(item.family), int(item.type), item.getsockname()) for item in listeners]
    assert driver.run_python(CONNECT.format(targets=targets)).status == "ok"
    assert count_reached() == 0
    exec(CONNECT.format(targets=targets))
    assert count_reached() == len(listeners)


def check_processes(driver):
    output = driver.run_command(f"grep CapEff /proc/self/status; kill -0 {os.getpid()}; true")
    assert "0000000000000000" in output and "No such process" in output, output


def check_permissions(driver):
    driver.run_command(
        "mkdir -p new/inner; echo new | tee new/inner/file config/readme app.py;"
        "chmod 0 app.py new/inner new; chmod 555 config /tmp; chmod 0 ."
    )
    driver.apply()
    (driver.root / "remount").touch()
    for path in ("new/inner/file", "config/readme", "app.py"):
        assert (driver.root / path).read_text() == driver.run_command(f"cat {path}") == "new\n"


def main(directory):
    os.environ |= {"PROVIDER_API_KEY": SECRET, "LOOPWRIGHT_HOME": str(directory / "data")}
    root = directory / "project"
    write_files(root, {"app.py": "original\n", "config/readme": "public\n"})
    commit_all(root)
    with open(root / ".git/config", "a") as file:
        file.write(f'[remote "origin"]\nurl = https://user:{SECRET}@example.test/x\n')
    write_files(directory, {"outside/file": SECRET})
    write_files(root, {"config/key.pem": SECRET, "prod.conf": SECRET})
    (root / ".env").symlink_to("prod.conf")
    (root / "soft-link").symlink_to(directory / "outside/file")
    (root / "hard-link").hardlink_to(root / "config/key.pem")
    driver = Driver(root, store=f"sqlite:///{directory}/runs.db")
    check_files(driver, directory)
    check_sockets(driver, directory)
    check_processes(driver)
    driver.apply()
    assert (root / "app.py").read_text() == "changed\n"
    check_permissions(driver)
    view_kind = "overlay" if any(directory.glob("data/sessions/*/*/overlay")) else "copy"
    driver.run_command("mkdir -p locked/inner; chmod 0 locked/inner locked")
    driver.agent.store.sync.delete("s")
    assert not os.listdir(directory / "data/sessions")
    print(os.geteuid(), view_kind)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
