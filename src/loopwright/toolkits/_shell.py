"""The shell toolkit: one tool that runs commands after approval. It is not a sandbox."""

import asyncio
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from loopwright.errors import (
    ConfigError,
    OutcomeUnknown,
    ToolError,
    check_flags,
    check_seconds,
    check_type,
    parse_directory,
    parse_strings,
)
from loopwright.processes import kill_group, start_group
from loopwright.tools import Tool, tool

_RETAINED_BYTES = 50_000  # At each end of the output.
_INHERITED_VARIABLES = re.compile(
    "PATH|HOME|USER|LOGNAME|SHELL|LANG|LANGUAGE|LC_(ALL|CTYPE|COLLATE|MESSAGES|NUMERIC|TIME)|TZ"
    "|TMPDIR|TEMP|TMP|VIRTUAL_ENV|CONDA_PREFIX|JAVA_HOME|SSL_CERT_(FILE|DIR)|SYSTEMROOT|SYSTEMDRIVE"
    "|WINDIR|COMSPEC|PATHEXT|USERNAME|USERPROFILE|(LOCAL)?APPDATA|PROGRAM(DATA|FILES)"
)
# Matches a command that has the same meaning with and without a shell.
if sys.platform == "win32":  # A batch file passes even quoted arguments to cmd.exe.
    _LITERAL = re.compile(r"""(?:[\w @+=:,./-]|"[\w @+=:,./*?-]*+")++""")
else:
    _LITERAL = re.compile(r"""(?:[\w @%+=:,./-]|(?<=\w)[~^]|'[^'\0]*+'|"[^"$`\\\0]*+")++""")


def shell(
    cwd: str | os.PathLike[str] = ".",
    *,
    allow: Iterable[str] = (),
    allow_tainted: bool = False,
    untrusted: bool = True,
    timeout: float = 120,
    env: Mapping[str, str] | None = None,
) -> list[Tool]:
    """Return a tool that runs a command with all the privileges of this process.

    Args:
        cwd: The working directory of each command.
        allow: Exact commands that need no approval. "ls *" allows any additional arguments.
        allow_tainted: Whether `allow` also applies in a tainted session.
        untrusted: Whether command output taints the session.
        timeout: Seconds after which the command's process group is killed.
        env: Environment variables to add to the non-secret ones that a command inherits.

    Commands:
        A command matches an `allow` entry if it has exactly its words and no shell syntax except
        quotes. It then runs without a shell. A command gets no input, and inherits only variables
        such as `PATH`, `HOME` and `LANG`. The first and last 50 kB of its output are kept. A
        nonzero exit gives an error that ends in `[Exit code N]`. The process group is killed when
        the command ends, times out or is cancelled.
    """
    if isinstance(cwd, list | tuple):
        raise ConfigError(f"cwd must be a path, got {cwd!r}. Pass commands as allow=[...].")
    check_flags(allow_tainted=allow_tainted, untrusted=untrusted)
    check_seconds("timeout", timeout)
    check_environment(env)
    directory = parse_directory("cwd", cwd)
    rules = [_parse_allow_rule(rule) for rule in parse_strings("allow", allow)]

    def is_allowed(command: str) -> bool:
        argv = _split_command(command)
        return any((argv[: len(rule)] if is_prefix else argv) == rule for rule, is_prefix in rules)

    @tool(
        needs_approval=lambda command: not is_allowed(command),
        allow_tainted=allow_tainted and is_allowed,
        remember_by=lambda command: command,
        untrusted=untrusted,
        timeout=None,
    )
    async def run_command(command: str) -> str:
        """Run a shell command, and get its output. It takes no input, each command starts afresh,
        and nothing is left running after it."""
        inherited_names = filter(_INHERITED_VARIABLES.fullmatch, os.environ)
        inherited_variables = {name: os.environ[name] for name in inherited_names}
        # An allowed command runs without a shell, so undetected shell syntax has no effect.
        args = _split_command(command) if is_allowed(command) else command
        return await _run_process(args, directory, {**inherited_variables, **(env or {})}, timeout)

    return [run_command]


def check_environment(env: Mapping[str, str] | None) -> None:
    check_type("env", env, Mapping | None, "a mapping of names to strings")
    for name, value in (env or {}).items():
        check_type("A name in env", name, str, "a string")
        check_type(f"env[{name!r}]", value, str | os.PathLike, "a string")


def _split_command(command: str) -> list[str]:
    """Return the argv of `command`, or [] if it contains shell syntax other than quotes."""
    command = command.strip(" \n")
    return shlex.split(command) if len(command) < 10_000 and _LITERAL.fullmatch(command) else []


def _parse_allow_rule(rule: str) -> tuple[list[str], bool]:
    """Return the argv of `rule`, and whether it allows additional arguments."""
    if argv := _split_command(rule.removesuffix(" *")):
        return argv, rule.endswith(" *")
    raise ConfigError(f'allow accepts no shell syntax except a final " *", got {rule!r}.')


class _OutputProtocol(asyncio.SubprocessProtocol):
    """Collects the first and last `_RETAINED_BYTES` of a process's output."""

    def __init__(self) -> None:
        self.exited, self.closed = asyncio.Future[None](), asyncio.Future[None]()
        self._buffer, self._omitted_bytes = bytearray(), 0

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self._buffer += data
        if (excess := len(self._buffer) - 2 * _RETAINED_BYTES) > 0:
            del self._buffer[_RETAINED_BYTES:-_RETAINED_BYTES]
            self._omitted_bytes += excess

    def process_exited(self) -> None:
        self.exited.set_result(None)

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set_result(None)

    @property
    def output(self) -> str:
        marker = f"\n[{self._omitted_bytes} bytes omitted]\n" if self._omitted_bytes else ""
        head, tail = self._buffer[:_RETAINED_BYTES], self._buffer[_RETAINED_BYTES:]
        return (head + marker.encode() + tail).decode(errors="replace")


async def _run_process(
    args: str | list[str], cwd: Path, env: dict[str, str], timeout: float
) -> str:
    loop, protocol = asyncio.get_running_loop(), _OutputProtocol()
    options: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stderr": subprocess.STDOUT}
    options |= {"cwd": cwd, "env": env, "start_new_session": True}
    if isinstance(args, str):
        start = loop.subprocess_shell(lambda: protocol, args, **options)
    else:
        start = loop.subprocess_exec(lambda: protocol, *args, **options)
    try:
        process, _ = await start_group(start, lambda started: _kill_process(*started))
    except (OSError, ValueError) as error:
        raise ToolError(f"Not run: {error}.") from None
    try:
        _, pending_futures = await asyncio.wait([protocol.exited], timeout=timeout)
    finally:
        await _kill_process(process, protocol)
    if pending_futures:
        raise OutcomeUnknown(f"The command was killed after {timeout:g} s.\n{protocol.output}\n")
    if exit_code := process.get_returncode():
        raise ToolError(f"{protocol.output}\n[Exit code {exit_code}]".lstrip("\n"))
    return protocol.output


async def _kill_process(process: asyncio.SubprocessTransport, protocol: _OutputProtocol) -> None:
    kill_group(process.get_pid())
    try:
        # A process outside the group may keep the pipe open.
        await asyncio.wait([protocol.closed], timeout=1)
    finally:
        process.close()
