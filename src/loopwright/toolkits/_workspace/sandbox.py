"""A running sandbox: its start, the check that it confines, its requests and its end."""

import json
import os
import select
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec
import psutil

from loopwright.errors import ToolError
from loopwright.processes import kill_group
from loopwright.threads import spawn
from loopwright.toolkits._workspace.confinement import (
    SETUP_HINT,
    Mount,
    build_command,
    get_layout,
)
from loopwright.toolkits._workspace.settings import Settings
from loopwright.toolkits._workspace.toolchain import Toolchain
from loopwright.toolkits._workspace.views import View
from loopwright.toolkits._workspace.watchdog import Watchdog

IDLE_SECONDS = 60
PYTHON_IDLE_SECONDS = 1800
"""How long an unused sandbox lives, without and with the variables of `run_python`."""

_POLL_SECONDS = 0.1
_INTERRUPT_SECONDS = 3
_START_SECONDS = 30
_MAX_RESPONSE_BYTES = 2**27
_PACKAGES = ("loopwright", "msgspec", "wcmatch", "bracex")  # What the file tools import.


class SandboxUnavailable(Exception):
    """The sandbox did not start, or does not confine."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"The sandbox does not work, so nothing was run: {cause} {SETUP_HINT}")


class SandboxLost(ToolError):
    """The sandbox ended during a request."""


class Attachment(msgspec.Struct):
    """The `data` of a file or figure called `name`, which was also written to `saved_paths`."""

    name: str
    data: bytes
    saved_paths: list[str] = []


class Response(msgspec.Struct):
    """The `text` and `attachments` that result from a request. `has_python` shows a live kernel."""

    text: str
    is_error: bool = False
    attachments: list[Attachment] = []
    has_python: bool = False


class Sandbox:
    """The supervisor script, confined to `view`, `toolchain` and `mounts` under `settings`.

    It serves one request at a time, during which `watchdog` enforces the limits.
    """

    def __init__(
        self,
        settings: Settings,
        view: View,
        toolchain: Toolchain,
        mounts: list[Mount],
        watchdog: Watchdog,
    ) -> None:
        self.has_python, self.last_use_time = False, time.monotonic()
        self._watchdog, self._is_stopped = watchdog, threading.Event()
        layout = get_layout(view)
        packages_path = layout.runtime_path / "packages"
        mounts = [*mounts, *(Mount(path, path) for path in toolchain.paths)]
        # The originals may be in the view, where the model could edit them.
        mounts += [Mount(_find_package(name), packages_path / name) for name in _PACKAGES]
        guest_path = packages_path / "loopwright/toolkits/_workspace/guest"
        temp_variables = dict.fromkeys(("HOME", "TMPDIR"), str(layout.temp_path))
        config = {
            "packages_path": str(packages_path),
            "withhold": settings.withhold,
            "environment": temp_variables | toolchain.environment,
            "python": str(toolchain.python),
            "max_memory_bytes": settings.max_memory_bytes,
            "max_file_bytes": settings.max_disk_bytes,
            "max_processes": settings.max_processes,
        }
        command = build_command(settings, view, mounts)
        command += [os.path.realpath(sys.executable), "-I", "-S", "-B", "-X", "utf8"]
        command.append(str(guest_path / "supervisor.py"))
        self._error_path = view.directory / "stderr"
        started = Future[subprocess.Popen[bytes]]()
        spawn(lambda: self._own_process(command, view.tree.directory, started))
        self._process = started.result()
        try:
            self._verify_confinement(settings, view.directory)
            self._send_startup_request({"type": "configure", **config})
        except BaseException:
            self.stop()
            raise

    def _own_process(
        self, command: list[str], cwd: Path, started: Future[subprocess.Popen[bytes]]
    ) -> None:
        """Run `command` in `cwd`, and pass its process to `started`.

        This thread lives as long as the process, because bubblewrap dies with its parent thread.
        """
        try:
            with open(self._error_path, "wb") as error_file:
                pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
                process = subprocess.Popen(
                    command, cwd=cwd, env={}, stderr=error_file, start_new_session=True, **pipes
                )
        except OSError as error:
            started.set_exception(SandboxUnavailable(f"{error}."))
            return
        started.set_result(process)
        process.wait()
        self._is_stopped.set()

    def _verify_confinement(self, settings: Settings, directory: Path) -> None:
        """Raise if the sandbox reaches a file in `directory`, or what `settings` forbid."""
        canary_path = directory / "canary"
        canary_path.touch()
        with ExitStack() as stack:
            port = 0
            if not settings.network:
                port = stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            root_status = settings.root.stat()
            request = {"type": "probe", "path": str(canary_path), "port": port}
            root_identity = [root_status.st_dev, root_status.st_ino]
            if gaps := self._send_startup_request({**request, "root_identity": root_identity}).text:
                raise SandboxUnavailable(f"It does not block {gaps}.")

    def _send_startup_request(self, request: dict[str, Any]) -> Response:
        with suppress(SandboxLost):
            return self.send_request(request, _START_SECONDS, threading.Event())
        message = self._error_path.read_text(errors="replace").strip()[-500:].rstrip(".")
        raise SandboxUnavailable(f"{message or 'It did not start'}.")

    @property
    def is_running(self) -> bool:
        return not self._is_stopped.is_set()

    @property
    def is_expired(self) -> bool:
        idle_limit = PYTHON_IDLE_SECONDS if self.has_python else IDLE_SECONDS
        return time.monotonic() - self.last_use_time > idle_limit

    def send_request(
        self, request: dict[str, Any], timeout: float, cancellation: threading.Event
    ) -> Response:
        """Return the response to `request`, interrupting it after `timeout` or `cancellation`."""
        assert self._process.stdout
        descriptor, data = self._process.stdout.fileno(), bytearray()
        poller = select.poll()
        poller.register(descriptor, select.POLLIN)
        self._watchdog.start_operation()
        start_time = check_time = time.monotonic()
        interrupt_time, violation = None, ""
        self._write_line(json.dumps(request))
        while not data.endswith(b"\n") and not violation:
            if poller.poll(_POLL_SECONDS * 1000):
                data += (chunk := os.read(descriptor, 2**20))
                if not chunk or len(data) > _MAX_RESPONSE_BYTES:
                    violation = "its sandbox failed"
            if (current_time := time.monotonic()) - check_time < _POLL_SECONDS:
                continue
            violation = violation or self._watchdog.check_processes(self._process.pid)
            violation = violation or self._watchdog.check_disk()
            check_time = time.monotonic()
            if interrupt_time and current_time - interrupt_time > _INTERRUPT_SECONDS:
                violation = f"it did not end within the timeout of {timeout:g} s"
            elif not interrupt_time and (
                cancellation.is_set() or current_time - start_time > timeout
            ):
                interrupt_time = current_time
                self._write_line("")
        if violation:
            self.stop()
            raise SandboxLost(f"The call was killed, because {violation}.")
        response = msgspec.json.decode(data, type=Response)
        self.has_python, self.last_use_time = response.has_python, time.monotonic()
        if interrupt_time and response.is_error:
            response.text += f"\n[Interrupted after the timeout of {timeout:g} s.]"
        if violation := self._watchdog.check_disk():
            raise ToolError(f"{response.text}\n[The call ended, but {violation}.]")
        return response

    def _write_line(self, line: str) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError):  # The next read reports it.
            self._process.stdin.write(f"{line}\n".encode())
            self._process.stdin.flush()

    def stop(self) -> None:
        """Kill every process of the sandbox, and wait until the view is unmounted."""
        if self.is_running:
            with suppress(psutil.Error):
                for child in psutil.Process(self._process.pid).children(sys.platform != "linux"):
                    with suppress(psutil.Error):
                        child.kill()
            # bubblewrap exits once its PID namespace is empty.
            if not self._is_stopped.wait(_INTERRUPT_SECONDS if sys.platform == "linux" else 0):
                kill_group(self._process.pid)
                self._is_stopped.wait()
        for pipe in (self._process.stdin, self._process.stdout):
            with suppress(OSError):
                assert pipe
                pipe.close()


def _find_package(name: str) -> Path:
    spec = find_spec(name)
    assert spec and spec.origin
    return Path(spec.origin).resolve().parent
