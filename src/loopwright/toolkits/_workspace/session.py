"""The blocking operations on one session's workspace, which its sub-agents share."""

import hashlib
import os
import posixpath
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from loopwright.content import Content
from loopwright.errors import ConfigError, ToolError
from loopwright.messages import Media
from loopwright.threads import spawn
from loopwright.toolkits._workspace import apply, offer
from loopwright.toolkits._workspace.claim import Claim
from loopwright.toolkits._workspace.confinement import get_layout
from loopwright.toolkits._workspace.exclusions import CONFLICT_SUFFIX
from loopwright.toolkits._workspace.mounted_view import MountedView
from loopwright.toolkits._workspace.sandbox import Response
from loopwright.toolkits._workspace.settings import Settings
from loopwright.toolkits._workspace.tree import Signature, get_signature
from loopwright.toolkits._workspace.watchdog import update_reserve

MAX_IDLE_SANDBOXES = 32
_POLL_SECONDS = 0.2
_FILE_TIMEOUT_SECONDS = 100
_MAX_ATTACHED_FILES = 10
_MAX_ATTACHMENT_BYTES = {"image": 5_000_000, "pdf": 5_000_000, "text": 8000}

_workspaces: dict[Path, Workspace] = {}
"""The workspaces of this process that are in use or have a sandbox, least recently used first."""
_registry_lock = threading.Lock()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_workspaces.clear)


@contextmanager
def open_workspace(
    settings: Settings, directory: Path, database_path: Path | None
) -> Iterator[Workspace]:
    """Yield the workspace in `directory` for exclusive use, mounted with `settings`.

    `database_path` is the file of the session's store, if it has one.
    """
    while True:
        with _registry_lock:
            workspace = _workspaces.pop(directory, None) or Workspace(directory, database_path)
            _workspaces[directory] = workspace
        with workspace.lock:
            if _workspaces.get(directory) is workspace:  # Otherwise it has just been closed.
                workspace.mount_view(settings)
                yield workspace
                return


class Workspace:
    """The workspace in `directory`, which withholds `database_path`. Its methods require `lock`.

    Attributes:
        modified_paths: The files that are staged, as of the last operation.
    """

    def __init__(self, directory: Path, database_path: Path | None) -> None:
        self.lock, self._directory, self._database_path = threading.Lock(), directory, database_path
        self.modified_paths: list[str] = []
        self._claim: Claim | None = None
        self._mount: MountedView | None = None
        spawn(self._close_when_idle)

    @property
    def _view(self) -> MountedView:
        assert self._mount
        return self._mount

    @property
    def has_python(self) -> bool:
        return bool((mount := self._mount) and mount.sandbox.has_python)

    def mount_view(self, settings: Settings, conflict_paths: list[str] | None = None) -> None:
        """Mount a current view with `settings` and without `conflict_paths`, unless one is."""
        if (mount := self._mount) and self._claim and not self._claim.is_revoked():
            is_usable = mount.sandbox.is_running and mount.settings == settings
            if is_usable and not conflict_paths and mount.is_current():
                return
        self._unmount_view()
        if not settings.root.is_dir():
            raise ToolError(f"Not run: the root, {settings.root}, is no longer a directory.")
        if not self._directory.parent.exists():
            raise ToolError(
                "Not run: the session's directory was removed, with its staged changes."
            )
        self._directory.mkdir(exist_ok=True)
        update_reserve(self._directory)
        self._claim = Claim(self._directory)
        arguments = self._directory, self._database_path, conflict_paths or []
        self._mount = MountedView(settings, *arguments)
        self.modified_paths = self._mount.record_changes()

    def _unmount_view(self) -> None:
        if self._mount:
            self._mount.close()
        if self._claim:
            self._claim.release()
        self._mount = self._claim = None

    def _close_when_idle(self) -> None:
        """Stop the sandbox once it is unused, or the workspace is deleted or claimed elsewhere."""
        while True:
            time.sleep(_POLL_SECONDS)
            with self.lock:
                mount, claim = self._mount, self._claim
                idle_workspaces = [
                    item
                    for item in list(_workspaces.values())
                    if item is self or not item.lock.locked()
                ]
                # Of the sandboxes, only those with Python's variables lose anything by a restart.
                idle_workspaces.sort(key=lambda item: item.has_python)
                is_surplus = self not in idle_workspaces[-MAX_IDLE_SANDBOXES:]
                is_active = mount and claim and not (mount.sandbox.is_expired or claim.is_revoked())
                if is_surplus or not is_active:
                    self._unmount_view()
                    with _registry_lock:
                        del _workspaces[self._directory]
                    return

    def _send_request(self, timeout: float, cancellation: threading.Event, **body: Any) -> Response:
        try:
            return self._view.sandbox.send_request(body, timeout, cancellation)
        finally:
            update_reserve(self._directory)
            self.modified_paths = self._view.record_changes()

    def record_call(self, call_key: str) -> None:
        """Record the start of the call `call_key`. Raise `ToolError` if it has started before."""
        path = self._directory / "calls" / hashlib.sha256(call_key.encode()).hexdigest()[:32]
        if path.exists():
            raise ToolError(
                "This call was interrupted, and may have run in part or in full. "
                "Check the files before you repeat it."
            )
        with suppress(OSError):  # On a full disk, the call may be the one that deletes files.
            path.parent.mkdir(exist_ok=True)
            path.touch()

    def call_file_tool(
        self, cancellation: threading.Event, tool: str, arguments: dict[str, Any], is_exact: bool
    ) -> str | Media:
        """Run the file tool `tool` with `arguments` in the sandbox, until `cancellation`.

        `is_exact` is true for a read by a program.
        """
        staging, path = self._view.staging, self._get_relative_path(arguments["path"])
        signature = None
        with suppress(OSError, ValueError):  # The tool reports an invalid path.
            if tool in ("read_file", "write_file") and path not in staging.bases:
                signature = get_signature(staging.view.root.get_file_status(path))
        read_signature = staging.read_signatures.get(path)
        if tool == "write_file" and signature and read_signature not in (None, list(signature)):
            raise ToolError(f"{path} was edited outside the workspace. Read it again first.")
        response = self._send_request(
            _FILE_TIMEOUT_SECONDS,
            cancellation,
            type="file",
            tool=tool,
            arguments=arguments,
            is_exact=is_exact,
        )
        text = _require_success(response)
        if tool == "read_file" and signature and read_signature != list(signature):
            staging.read_signatures[path] = list(signature)
            staging.save_state()
        return next((Media(item.data, item.name) for item in response.attachments), text)

    def _get_relative_path(self, path: str) -> str:
        """Return `path` relative to the top of the view, or "" if it is outside the view."""
        view_path = get_layout(self._view.staging.view).view_path
        absolute_path = Path(posixpath.normpath(view_path / path))
        is_inside = absolute_path.is_relative_to(view_path)
        return absolute_path.relative_to(view_path).as_posix() if is_inside else ""

    def run_command(self, cancellation: threading.Event, command: str) -> str:
        """Return the output of `command`, which `cancellation` kills."""
        timeout = self._view.settings.timeout
        return _require_success(
            self._send_request(timeout, cancellation, type="command", command=command)
        )

    def run_python(self, cancellation: threading.Event, code: str) -> Content:
        """Return the output, figures and files of `code`, which `cancellation` interrupts."""
        mount, marker_path = self._view, self._directory / "has-run-python"
        has_lost_variables = marker_path.exists() and not mount.sandbox.has_python
        marker_path.touch()
        old_signatures = self._read_signatures()
        response = self._send_request(
            mount.settings.timeout, cancellation, type="python", code=code
        )
        if has_lost_variables:
            response.text = f"[Python was restarted, with no variables.]\n{response.text}"
        text = _require_success(response)
        paths = [
            path
            for path, signature in self._read_signatures().items()
            if signature and signature != old_signatures.get(path)
        ]
        files = {path: self._read_attachment(path) for path in paths[:_MAX_ATTACHED_FILES]}
        images = {path for path, file in files.items() if file and file.kind == "image"}
        figures = [
            Media(figure.data, figure.name)
            for figure in response.attachments
            if len(figure.data) <= _MAX_ATTACHMENT_BYTES["image"]
            and images.isdisjoint(map(self._get_relative_path, figure.saved_paths))
        ]
        lines = [text.rstrip("\n"), f"[Wrote {offer.format_paths(paths)}]" * bool(paths)]
        attachments = [*figures, *filter(None, files.values())]
        lines += [f"[Attached {figure.name}]" for figure in figures]
        return Content("\n".join(filter(None, lines)), tuple(attachments))

    def _read_signatures(self) -> dict[str, Signature]:
        tree = self._view.staging.view.tree
        return {path: get_signature(tree.get_file_status(path)) for path in self.modified_paths}

    def _read_attachment(self, path: str) -> Media | None:
        """Return the view's file `path`, if it is of a type and size that suits a model."""
        max_bytes = max(_MAX_ATTACHMENT_BYTES.values())
        with suppress(ConfigError):
            media = Media(self._view.staging.view.tree.read_bytes(path, max_bytes + 1), path)
            if len(media.data) <= _MAX_ATTACHMENT_BYTES.get(media.kind, 0):
                return media
        return None

    def preview_changes(self) -> str:
        """Return the diff of the staged changes. Raise `ToolError` if there are none to offer."""
        staging, paths = self._view.staging, self._view.record_changes()
        offer.check_size(staging.view, paths, self._view.settings.max_disk_bytes)
        changes, conflict_paths = staging.list_changes(paths)
        skipped_paths = staging.skipped_paths
        if conflict_paths:
            raise self._resolve_conflicts(conflict_paths)
        if not changes:
            details = offer.format_skipped_paths(skipped_paths)
            raise ToolError(f"There are no changes to apply.\n{details}".strip())
        return offer.create_offer(staging.view, changes, skipped_paths)

    def apply_changes(self, preview: str) -> str:
        """Apply the changes that `preview` shows, and return a summary."""
        mount = self._view
        if (changes := offer.load_offer(mount.staging.view, preview)) is None:
            raise ToolError(
                "Nothing was applied, because this workspace does not have the changes that were "
                "shown. They were staged on another machine, or have been removed."
            )
        paths = [change.path for change in changes]
        try:
            apply.apply_changes(mount.staging, changes)
        except apply.Conflict as conflict:
            raise self._resolve_conflicts(conflict.paths) from None
        self.modified_paths = mount.record_changes()
        if not (mount.sandbox.has_python and mount.is_current(paths)):
            self._unmount_view()
        skipped_lines = preview.partition("\n\n")[0].partition("\n")[2]
        return f"Applied: {offer.format_paths(paths)}\n{skipped_lines}".strip()

    def _resolve_conflicts(self, paths: list[str]) -> ToolError:
        """Restore the root's version of `paths`, and return the error that tells the model."""
        self.mount_view(self._view.settings, paths)
        return ToolError(
            f"Nothing was applied, because of edits outside the workspace to: "
            f"{offer.format_paths(paths)}. The workspace now has those edits. Your version of each "
            f"file is beside it, with the suffix {CONFLICT_SUFFIX}. Redo your changes to them, and "
            "call apply_changes again."
        )


type Operation[T] = Callable[[Workspace, threading.Event], T]
"""A function of a workspace, and of an event that is set when the call is cancelled."""


def _require_success(response: Response) -> str:
    if response.is_error:
        raise ToolError(response.text)
    return response.text
