"""Connects a workspace to a run: its directory, its threads, and what the journal records of it."""

import asyncio
import hashlib
import os
import threading
from copy import replace
from pathlib import Path
from typing import Any

from loopwright.context import Context
from loopwright.errors import ConfigError, ToolError
from loopwright.extension import AskAgain, Extension, ProceedModel, ProceedRun, list_own_extensions
from loopwright.messages import Prompt, Reply, clean
from loopwright.models import Request
from loopwright.result import Result
from loopwright.session_directories import create_session_directory
from loopwright.threads import in_thread
from loopwright.toolkits._workspace.exposure import (
    collect_exposed_directories,
    list_mountable_paths,
)
from loopwright.toolkits._workspace.offer import format_paths
from loopwright.toolkits._workspace.sandbox import SandboxUnavailable
from loopwright.toolkits._workspace.session import Operation, Workspace, open_workspace
from loopwright.toolkits._workspace.settings import Settings

NOTE_NAME = "workspace"
"""Each note has the `root`, and the `count` and a list of the `files` that are staged in it."""

_CANCEL_SECONDS = 4


class WorkspaceExtension(Extension):
    """Runs the operations of the workspace with `settings`, and reminds the model of its work."""

    default_steps = 100

    def __init__(self, settings: Settings) -> None:
        self._settings, self._root_name = settings, clean(str(settings.root))

    async def wrap_run(
        self, ctx: Context[Any], prompt: Prompt | None, proceed: ProceedRun
    ) -> Result[Any]:
        ctx.scratch[self, "has_new_prompt"] = bool(prompt and prompt.source == "user")
        return await proceed(prompt)

    async def wrap_model(self, ctx: Context[Any], request: Request, proceed: ProceedModel) -> Reply:
        if failure := ctx.scratch.get((self, "failure")):  # Only a person can repair the sandbox.
            raise ConfigError(failure)
        # A router's hooks also wrap its specialists, which do not have its tools.
        key, agent = (self, "has_new_prompt"), ctx.agent
        if ctx.scratch.get(key) and self in list_own_extensions(agent.extensions, agent.tools):
            ctx.scratch[key] = False
            if self._get_last_note(ctx)["count"]:
                await self._send_reminder(ctx)
                raise AskAgain
        return await proceed(request)

    async def _send_reminder(self, ctx: Context[Any]) -> None:
        """Tell the model of `ctx` about the changes staged in the root, or that they are lost."""
        await self._get_directory(ctx)
        if file_count := self._get_last_note(ctx)["count"]:
            # File names are untrusted text, so the reminder has only their number.
            text = (
                f"The workspace has changes that are not applied (files: {file_count}). "
                "Call apply_changes when they are ready, unless the user has declined them."
            )
            ctx.say(text, source=NOTE_NAME)

    async def run_operation[T](self, ctx: Context[Any], operation: Operation[T]) -> T:
        """Run `operation` on a thread, in the workspace of the top-level session of `ctx`."""
        root_ctx, cancellation = ctx.root, threading.Event()
        directory = await self._get_directory(root_ctx)
        database_path = ctx.store.database.path
        settings = await self._get_settings(ctx)
        staged_paths: list[list[str]] = []

        def run_on_thread() -> T:
            try:
                with open_workspace(settings, directory, database_path) as workspace:
                    if cancellation.is_set():
                        raise ToolError("Not run: the call was cancelled.")
                    try:
                        return operation(workspace, cancellation)
                    finally:
                        staged_paths.append(workspace.modified_paths)
            except SandboxUnavailable as error:
                ctx.scratch[self, "failure"] = str(error)
                raise ToolError(str(error)) from None
            except OSError as error:
                raise ToolError(f"The workspace cannot access its files: {error}.") from None

        future = in_thread(run_on_thread)
        try:
            await asyncio.wait([future])  # `shield` would log the error of a cancelled command.
            return future.result()
        except asyncio.CancelledError:
            cancellation.set()
            future.add_done_callback(asyncio.Future.exception)
            await asyncio.wait([future], timeout=_CANCEL_SECONDS)
            raise
        finally:
            for paths in staged_paths:
                self._record_staged_paths(root_ctx, paths)

    async def run_write[T](self, ctx: Context[Any], operation: Operation[T]) -> T:
        """Like `run_operation`, but the call in `ctx` starts at most once, even after a crash.

        A tool that writes only to the view can then be `idempotent`, and never pauses a run.
        """
        call_key = f"{ctx.idempotency_key} {ctx.call.id if ctx.call else ''}"

        def run_once(workspace: Workspace, cancellation: threading.Event) -> T:
            workspace.record_call(call_key)
            return operation(workspace, cancellation)

        return await self.run_operation(ctx, run_once)

    async def _get_settings(self, ctx: Context[Any]) -> Settings:
        """Return the settings, with the paths that the extensions of `ctx` expose."""
        settings = self._settings
        if not (directories := collect_exposed_directories(ctx)):
            return settings
        if (key := (self, frozenset(directories))) not in ctx.scratch:
            arguments = directories, settings.policy, ctx.store.database.path
            ctx.scratch[key] = await in_thread(list_mountable_paths, *arguments)
        return replace(settings, expose=settings.expose + ctx.scratch[key])

    async def _get_directory(self, ctx: Context[Any]) -> Path:
        """Return the workspace's directory for the session of `ctx`, and report lost changes."""
        if (directory := ctx.scratch.get((self, "directory"))) is None:
            parent = await create_session_directory(ctx.store.database, ctx.session)
            digest = hashlib.sha256(os.fsencode(self._settings.root)).hexdigest()
            directory = parent / f"workspace-{digest[:12]}"
            if self._get_last_note(ctx)["count"] and not await in_thread(directory.exists):
                self._record_staged_paths(ctx, [])
                text = "The changes staged earlier are not in this workspace, which starts afresh."
                ctx.say(text, source=NOTE_NAME)
            ctx.scratch[self, "directory"] = directory
        return Path(directory)

    def _get_last_note(self, ctx: Context[Any]) -> dict[str, Any]:
        notes = (note for note in reversed(ctx.notes(NOTE_NAME)) if note["root"] == self._root_name)
        return next(notes, {"root": self._root_name, "count": 0, "files": ""})

    def _record_staged_paths(self, ctx: Context[Any], paths: list[str]) -> None:
        note = {"root": self._root_name, "count": len(paths), "files": format_paths(paths)}
        if note != self._get_last_note(ctx):
            ctx.note(NOTE_NAME, note)
