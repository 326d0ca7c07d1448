"""The `workspace` function and its tools."""

import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from loopwright.content import Content
from loopwright.context import Context
from loopwright.errors import (
    ConfigError,
    check_count,
    check_flags,
    check_iterable,
    check_seconds,
    parse_path,
    parse_strings,
)
from loopwright.messages import Media
from loopwright.toolkits._files.path_policy import PathPolicy
from loopwright.toolkits._files.tools import files
from loopwright.toolkits._shell import check_environment
from loopwright.toolkits._workspace.confinement import find_executable
from loopwright.toolkits._workspace.extension import WorkspaceExtension
from loopwright.toolkits._workspace.settings import Settings
from loopwright.tools import Tool, tool


def workspace(
    root: str | os.PathLike[str] = ".",
    *,
    network: bool = False,
    withhold: Iterable[str] = (),
    expose: Iterable[str | os.PathLike[str]] = (),
    env: Mapping[str, str] | None = None,
    timeout: float = 300,
    max_memory_mb: int = 4096,
    max_disk_mb: int = 4096,
    max_processes: int = 256,
) -> list[Tool]:
    """Return tools that work on a private, sandboxed view of `root`, and one that applies the work.

    Args:
        root: The directory that only `apply_changes` changes, after approval.
        network: Whether commands can use the network. They then need approval when tainted.
        withhold: Glob patterns for additional file and directory names to treat as secret.
        expose: Additional paths outside `root` that commands can read, such as a package cache.
        env: Environment variables to add for commands. The model can read them.
        timeout: Seconds after which a command is killed, or Python code is interrupted.
        max_memory_mb: The limit on the total memory of the sandbox's processes.
        max_disk_mb: The limit on the total size of the files that the session has written.
        max_processes: The limit on the number of the sandbox's processes.

    Commands:
        `run_command(command)` runs Bash at the top of the view, and leaves no process running. The
        first and last 50 kB of output are kept. A command that exceeds a limit is killed, and the
        model is told why. Without `network`, an interrupted call is not rerun and needs no
        decision: the model is told that it may have run in part. The default of 100 steps also
        applies to a router that can hand off to the agent.

    The sandbox:
        Each new sandbox tries to read a file outside `root` and to connect to a loopback port. If
        either succeeds, or the sandbox does not start, the run raises `ConfigError`.

        The view is at the path of `root`, so virtual environments and editable installs work.
        Commands can read the `bin`, `lib`, `include` and `share` directories of the system, of
        Python and of each installation on `PATH`, and a few public files in `/etc`. `/tmp` is also
        the home directory, and lasts as long as the session. The session's SQLite store and the
        data directory are withheld.

        With bubblewrap 0.11 or later, the view is an overlay mount. Renaming a directory of `root`
        then fails with `EXDEV`, which `mv` handles but `git mv` and `os.rename` do not. The view is
        a copy with an older bubblewrap, on macOS, if a file that is not ignored has another owner
        or group, or if `root` contains the data directory or a mount point. A copy opens more
        slowly, has default file permissions, and has read-only `node_modules` and `site-packages`.

    Git:
        The view has a private copy of the branches and index, without hooks or the credentials of
        remotes, also for up to 32 submodules and nested repositories. After a commit or a branch
        switch in `root`, it follows, and keeps only its stash and the branches that it created.

        Git sees a single commit, without withheld files, if the index or any commit has a withheld
        name, if a withheld file's current content was ever staged, if the history has over 20,000
        commits, or if `root` is only part of a repository. Otherwise all of the repository's
        objects are readable.

    Python:
        `run_python(code)` returns the printed text and the last expression. It uses the virtual
        environment in `root`, or else the activated one, or else the Python that runs loopwright.
        Variables are lost when the process exits, when the session continues in another process,
        when a file is added to or replaced in `root`, and after 30 idle minutes. The model is then
        told. A process keeps at most 32 idle sandboxes.

        A call attaches up to ten figures and ten files: images and PDFs of up to 5 MB, and text of
        up to 8 kB. Other files are named in the result, and stay staged.

    Applying changes:
        The approval of `apply_changes()` cannot be remembered. Its preview covers new, changed,
        deleted, renamed and executable files, and lists excluded paths except caches and empty
        directories. If nothing is staged, or the changes exceed 10,000 files or `max_disk_mb`, the
        model is told and no approval is requested. Each file is replaced atomically, and sessions
        on one root apply their changes in turn. Edits to `root` appear in the view before the next
        call, or within a few seconds in a very large root.

    Staged changes:
        Sub-agents with a workspace on the same root share the session's view. It is in the data
        directory (`LOOPWRIGHT_HOME`) with a durable store, and otherwise in a temporary one.
        `store.delete`, `delete_user` and `prune` remove it. If a run ends with staged changes, the
        note `workspace` has their file `count`, and the CLI shows the diff at a terminal or else
        prints the command that does. The model is told when a fork or another machine starts from
        `root`.
    """
    check_flags(network=network)
    check_iterable("expose", expose, "a list of paths")
    check_environment(env)
    check_seconds("timeout", timeout)
    check_count("max_memory_mb", max_memory_mb, 128)
    check_count("max_disk_mb", max_disk_mb)
    check_count("max_processes", max_processes, 4)
    policy = PathPolicy(root, withhold := parse_strings("withhold", withhold))
    exposed_paths = tuple(parse_path("expose", path) for path in expose)
    _check_paths(policy.root, exposed_paths, network)
    settings = Settings(
        policy.root,
        find_executable(),
        network,
        tuple(withhold),
        exposed_paths,
        {name: os.fspath(value) for name, value in (env or {}).items()},
        timeout,
        max_memory_mb << 20,
        max_disk_mb << 20,
        max_processes,
        policy,
    )
    extension = WorkspaceExtension(settings)
    tools = [*_build_file_tools(extension, policy.root), *_build_command_tools(extension, network)]
    # The sandbox enforces the timeouts, which exclude the wait for other calls.
    return [item.replace(timeout=None, extensions=(extension,)) for item in tools]


def _check_paths(root: Path, exposed_paths: Iterable[Path], network: bool) -> None:
    """Raise `ConfigError` unless `root` can be confined with `exposed_paths` and `network`."""
    if Path("/usr").is_relative_to(root):
        raise ConfigError(f"root must not contain the system's programs, got {root}.")
    if network and Path(sys.executable).resolve().is_relative_to(root):
        raise ConfigError(
            f"network=True requires a Python that is installed outside root, got {sys.executable}. "
            "An edit to its library would run without approval."
        )
    for path in exposed_paths:
        if path.is_relative_to(root) or not path.exists():
            raise ConfigError(f"expose takes existing paths outside root, got {path}.")


def _build_file_tools(extension: WorkspaceExtension, root: Path) -> list[Tool]:
    """Return the tools of `files(root)`, which `extension` runs in the sandbox."""

    async def call_tool(ctx: Context[Any], name: str, **arguments: Any) -> str | Media:
        run = (
            extension.run_write if name in ("write_file", "edit_file") else extension.run_operation
        )
        is_exact = ctx.is_in_program and name not in ("write_file", "edit_file")
        return await run(
            ctx, lambda workspace, event: workspace.call_file_tool(event, name, arguments, is_exact)
        )

    async def list_files(ctx: Context[Any], path: str = ".", glob: str = "") -> str | Media:
        return await call_tool(ctx, "list_files", path=path, glob=glob)

    async def read_file(ctx: Context[Any], path: str, line: int = 1) -> str | Media:
        return await call_tool(ctx, "read_file", path=path, line=line)

    async def search_files(
        ctx: Context[Any], pattern: str, path: str = ".", glob: str = "", ignore_case: bool = True
    ) -> str | Media:
        options = {"glob": glob, "ignore_case": ignore_case}
        return await call_tool(ctx, "search_files", pattern=pattern, path=path, **options)

    async def write_file(ctx: Context[Any], path: str, text: str) -> str | Media:
        return await call_tool(ctx, "write_file", path=path, text=text)

    async def edit_file(
        ctx: Context[Any], path: str, old: str, new: str, everywhere: bool = False
    ) -> str | Media:
        return await call_tool(ctx, "edit_file", path=path, old=old, new=new, everywhere=everywhere)

    functions: list[Any] = [list_files, read_file, search_files, write_file, edit_file]
    tools = []
    for function, original in zip(functions, files(root), strict=True):
        function.__doc__, is_read = original.__doc__, original.read_only
        tools.append(
            tool(
                function, read_only=is_read, idempotent=True, untrusted=is_read, allow_tainted=True
            )
        )
    return tools


def _build_command_tools(extension: WorkspaceExtension, network: bool) -> list[Tool]:
    """Return the other tools of `extension`. Commands are gated if they have the `network`."""

    # With the network, a command has effects outside the view, so a person decides on a repeat.
    run = extension.run_operation if network else extension.run_write
    options: dict[str, Any] = {"allow_tainted": not network, "idempotent": not network}

    @tool(untrusted=True, remember_by=lambda command: command, **options)
    async def run_command(ctx: Context[Any], command: str) -> str:
        """Run a shell command in the top folder of your private copy of the project, and get its
        output. It takes no input, each command starts afresh, and nothing is left running."""
        return await run(ctx, lambda workspace, event: workspace.run_command(event, command))

    @tool(untrusted=True, remember_by=lambda code: code, **options)
    async def run_python(ctx: Context[Any], code: str) -> Content:
        """Run Python code in your private copy of the project, with its packages. Variables and
        imported modules persist between calls. You get what it prints, the value of its last
        expression, its matplotlib figures and the files that it writes."""
        return await run(ctx, lambda workspace, event: workspace.run_python(event, code))

    async def preview_changes(ctx: Context[Any]) -> str:
        return await extension.run_operation(ctx, lambda workspace, _: workspace.preview_changes())

    @tool(needs_approval=True, idempotent=True, remember_by=False, preview=preview_changes)
    async def apply_changes(ctx: Context[Any]) -> str:
        """Show the user the diff of all your changes, and apply it to the real project if they
        approve. Nothing reaches the project otherwise, so call this once the work is done."""
        pending = ctx.state.calls[ctx.call.id].pending if ctx.call else None
        preview = pending.preview if pending else ""
        return await extension.run_operation(
            ctx, lambda workspace, _: workspace.apply_changes(preview)
        )

    if network:
        return [run_command, run_python, apply_changes]
    offline_tools = [
        item.replace(description=f"{item.signature.description} There is no network.")
        for item in (run_command, run_python)
    ]
    return [*offline_tools, apply_changes]
