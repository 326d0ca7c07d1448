"""The first process in a sandbox. It answers JSON requests on stdin, one for each line.

An empty line interrupts the current request. Between requests, no other process runs.
"""

import base64
import json
import os
import resource
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NoReturn

type Json = dict[str, Any]

_RETAINED_BYTES = 50_000  # At each end of the output.
_MAX_THREADS_PER_PROCESS = 8  # On average. The kernel's limit counts threads.
_PR_SET_DUMPABLE = 4
_HAS_PID_NAMESPACE = os.getpid() == 1
_DIRECTORY = os.path.dirname(__file__)


class Child(subprocess.Popen[bytes]):
    """A new session that runs `arguments` with `environment`, and inherits `descriptors`."""

    def __init__(
        self, arguments: list[str], environment: dict[str, str], descriptors: Sequence[int] = ()
    ) -> None:
        super().__init__(
            arguments,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=descriptors,
            start_new_session=True,
        )
        assert self.stdout
        self.pipe, self.close_pipe = self.stdout.fileno(), self.stdout.close
        self._output, self._omitted_bytes = bytearray(), 0

    def read_pipe(self) -> bool:
        """Retain the first and last bytes of the output. Return False at the end of the pipe."""
        self._output += (chunk := os.read(self.pipe, 2**16))
        if (excess := len(self._output) - 2 * _RETAINED_BYTES) > 0:
            del self._output[_RETAINED_BYTES:-_RETAINED_BYTES]
            self._omitted_bytes += excess
        return bool(chunk)

    def pop_output(self) -> str:
        """Return the output since the last call, including what is still in the pipe."""
        for _ in range(32):  # A process that escaped may keep writing.
            if not (select.select([self.pipe], [], [], 0)[0] and self.read_pipe()):
                break
        marker = f"\n[{self._omitted_bytes} bytes omitted]\n" if self._omitted_bytes else ""
        head, tail = self._output[:_RETAINED_BYTES], self._output[_RETAINED_BYTES:]
        self._output, self._omitted_bytes = bytearray(), 0
        return (head + marker.encode() + tail).decode(errors="replace")

    def signal_group(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, number)


class Supervisor:
    """Each `handle_` method returns the response to the type of request in its name."""

    def __init__(self) -> None:
        self.kernel: Child | None = None
        self._config: Json = {}
        self._file_tools: dict[str, Callable[..., Any]] = {}
        self._kernel_socket: socket.socket
        self._wakeup_pipe, write_end = os.pipe()
        os.set_blocking(write_end, False)
        signal.set_wakeup_fd(write_end, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # PID 1 then ignores it.

    def handle_probe(self, path: str, port: int, root_identity: list[int]) -> Json:
        """List which of the file `path`, the loopback `port` and the root itself are reachable."""
        gaps, status = [], os.stat(".")
        with suppress(OSError), open(path):
            gaps.append("files outside the root")
        with suppress(OSError), socket.socket() as connection:
            connection.connect(("127.0.0.1", port))
            gaps.append("network connections")
        if [status.st_dev, status.st_ino] == root_identity:
            gaps.append("writes to the root")
        return {"text": " or ".join(gaps)}

    def handle_configure(self, **config: Any) -> Json:
        self._config = config
        sys.path.append(config["packages_path"])
        limits = {resource.RLIMIT_CORE: 0, resource.RLIMIT_FSIZE: config["max_file_bytes"]}
        if sys.platform == "linux":
            import ctypes

            ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)  # No command can ptrace it.
            limits[resource.RLIMIT_DATA] = config["max_memory_bytes"]
            limits[resource.RLIMIT_NPROC] = config["max_processes"] * _MAX_THREADS_PER_PROCESS
        for name, value in limits.items():
            with suppress(ValueError):  # The hard limit is already lower.
                resource.setrlimit(name, (value, value))
        return {"text": ""}

    def handle_file(self, tool: str, arguments: Json, is_exact: bool) -> Json:
        from loopwright.errors import ToolError
        from loopwright.toolkits._files.tools import ProgramCall, files

        if not self._file_tools:
            tools = files(withhold=self._config["withhold"])
            self._file_tools = {item.name: item for item in tools}
        if is_exact:
            arguments = {**arguments, "ctx": ProgramCall()}
        try:
            result = self._file_tools[tool](**arguments)
        except ToolError as error:
            return {"text": str(error), "is_error": True}
        if isinstance(result, str):
            return {"text": result}
        data = base64.b64encode(result.data).decode()
        return {"text": "", "attachments": [{"name": result.name, "data": data}]}

    def handle_command(self, command: str) -> Json:
        shell = "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"
        child = Child([shell, "-c", command], self._config["environment"])
        self._wait_for_child(child, None)
        child.signal_group(signal.SIGKILL)
        self._stop_processes()
        text = child.pop_output()
        child.close_pipe()
        if child.returncode:
            return {
                "text": f"{text}\n[Exit code {child.returncode}]".lstrip("\n"),
                "is_error": True,
            }
        return {"text": text}

    def handle_python(self, code: str) -> Json:
        kernel = self.kernel = self.kernel or self._start_kernel()
        if _HAS_PID_NAMESPACE:
            with suppress(ProcessLookupError):
                os.kill(-1, signal.SIGCONT)
        kernel.signal_group(signal.SIGCONT)
        with suppress(OSError):  # The wait then reports the exit.
            self._kernel_socket.sendall(json.dumps(code).encode() + b"\n")
        if line := self._wait_for_child(kernel, self._kernel_socket):
            self._stop_processes()
            with suppress(ValueError, TypeError):
                return {**json.loads(line), "text": kernel.pop_output()}
        kernel.signal_group(signal.SIGKILL)
        self.kernel = None
        self._stop_processes()
        text = f"{kernel.pop_output()}\n[Python exited with code {kernel.returncode}."
        self._kernel_socket.close()
        kernel.close_pipe()
        return {"text": f"{text} Its variables are lost.]".lstrip("\n"), "is_error": True}

    def _start_kernel(self) -> Child:
        environment = self._config["environment"]
        search_path = filter(None, [environment.get("PYTHONPATH"), _DIRECTORY + "/backend"])
        overrides = {"PYTHONPATH": ":".join(search_path), "MPLBACKEND": "module://loopwright_agg"}
        arguments = [self._config["python"], "-u", "-X", "utf8", f"{_DIRECTORY}/kernel.py"]
        self._kernel_socket, kernel_end = socket.socketpair()
        with kernel_end:
            descriptor = kernel_end.fileno()
            return Child([*arguments, str(descriptor)], environment | overrides, [descriptor])

    def _wait_for_child(self, child: Child, connection: socket.socket | None) -> bytes:
        """Collect the output of `child` until it exits, or return its next line on `connection`.

        An interrupt kills it, or raises KeyboardInterrupt in it if there is a `connection`.
        """
        descriptors, line = [0, self._wakeup_pipe, child.pipe], bytearray()
        descriptors += [connection.fileno()] if connection else []
        while child.returncode is None and not line.endswith(b"\n"):
            for descriptor in select.select(descriptors, [], [])[0]:
                if descriptor == 0:
                    if not os.read(0, 1):
                        self.exit_process()
                    child.signal_group(signal.SIGINT if connection else signal.SIGKILL)
                elif descriptor == self._wakeup_pipe:
                    os.read(descriptor, 2**16)
                    self._reap_children(child)
                elif descriptor == child.pipe:
                    if not child.read_pipe():
                        descriptors.remove(descriptor)
                elif chunk := os.read(descriptor, 2**20):
                    line += chunk
                else:
                    descriptors.remove(descriptor)
        return bytes(line) if child.returncode is None else b""

    def _reap_children(self, current_child: Child) -> None:
        with suppress(ChildProcessError):
            while (result := os.waitpid(-1, os.WNOHANG))[0]:
                for child in (current_child, self.kernel):
                    if child and child.pid == result[0]:
                        child.returncode = os.waitstatus_to_exitcode(result[1])

    def _stop_processes(self) -> None:
        """Suspend the kernel and the processes of its session, and kill every other one."""
        if self.kernel:
            self.kernel.signal_group(signal.SIGSTOP)
        if _HAS_PID_NAMESPACE:
            with suppress(ProcessLookupError):
                os.kill(-1, signal.SIGSTOP)  # This is atomic, so no process escapes by forking.
            for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
                with suppress(ProcessLookupError):
                    if pid != 1 and not (self.kernel and os.getsid(pid) == self.kernel.pid):
                        os.kill(pid, signal.SIGKILL)

    def exit_process(self) -> NoReturn:
        if self.kernel:
            self.kernel.signal_group(signal.SIGKILL)
        os._exit(0)


def main() -> None:
    supervisor = Supervisor()
    while True:
        line = bytearray()
        while not (line.endswith(b"\n") and line.strip()):
            line += os.read(0, 2**16) or supervisor.exit_process()
        request = json.loads(line)
        try:
            response = getattr(supervisor, f"handle_{request.pop('type')}")(**request)
        except (OSError, ValueError) as error:
            response = {"text": f"Not run: {error}.", "is_error": True}
        response["text"] = response["text"].encode(errors="replace").decode()
        print(json.dumps(response | {"has_python": supervisor.kernel is not None}), flush=True)


if __name__ == "__main__":
    main()
