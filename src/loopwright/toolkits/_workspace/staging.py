"""The changes in a view, each with the version of the root's file from which it was made."""

import json
import os
import posixpath
import stat
from collections.abc import Callable
from contextlib import suppress
from itertools import dropwhile
from typing import NamedTuple

from loopwright.toolkits._workspace.exclusions import CONFLICT_SUFFIX, Reason
from loopwright.toolkits._workspace.tree import Signature, Version, get_signature, list_parents
from loopwright.toolkits._workspace.views import View, write_json

type Classifier = Callable[[str, bool], Reason | None]

_UNKNOWN_VERSION = "unknown"  # The root's file changed at about the time that the view's did.


class Change(NamedTuple):
    """The file `path` goes from the version `old` to `new`."""

    path: str
    old: Version
    new: Version


class Staging:
    """The staged changes of `view`. They are stored beside it, and survive the process.

    Attributes:
        bases: The root's version of each file when the view first touched it. A file that is
            listed here and absent from `view.tree` has been deleted.
        read_signatures: The root's signature of each file when the model last read it.
        skipped_paths: The paths that were written but are never applied, with the reason.
    """

    def __init__(self, view: View) -> None:
        self.view, self._path = view, view.directory / "staging.json"
        self._marker_path = view.directory / "synchronized"
        data = json.loads(self._path.read_text()) if self._path.exists() else {}
        self.bases: dict[str, Version] = data.get("bases", {})
        self.read_signatures: dict[str, list[int]] = data.get("read_signatures", {})
        self.skipped_paths: dict[str, Reason] = {}
        self._view_versions: dict[str, tuple[Signature, Version]] = {}

    def save_state(self) -> None:
        data = {"format": 1, "bases": self.bases, "read_signatures": self.read_signatures}
        write_json(self._path, data)

    def mark_synchronized(self, time_ns: int) -> None:
        """Record that the view has every change made to the root before `time_ns`."""
        self._marker_path.touch()
        os.utime(self._marker_path, ns=(time_ns, time_ns))

    def record_bases(self, classify: Classifier) -> None:
        """Record the base of each newly touched file that `classify` does not exclude."""
        self.skipped_paths = {}

        def is_skipped(path: str, is_directory: bool) -> bool:
            reason = classify(path, is_directory)
            if reason and reason != "temporary" and self.view.has_own_entry(path):
                self.skipped_paths[path + "/" * is_directory] = reason
            return reason is not None

        root = self.view.root
        if new_paths := set(self.view.list_touched_paths(is_skipped)) - self.bases.keys():
            synchronized_time = self._marker_path.stat().st_mtime_ns
            for path in new_paths:
                self.bases[path] = _UNKNOWN_VERSION
                with suppress(PermissionError):
                    status = root.get_file_status(path)
                    if not status or status.st_ctime_ns <= synchronized_time:
                        self.bases[path] = root.read_version(path)
            self.save_state()

    def read_view_version(self, path: str) -> Version:
        signature = get_signature(self.view.tree.get_file_status(path))
        if path not in self._view_versions or self._view_versions[path][0] != signature:
            self._view_versions[path] = signature, self.view.tree.read_version(path)
        return self._view_versions[path][1]

    def _is_modified(self, path: str) -> bool:
        if self.bases[path] is None:  # A new file may be large, so it is not hashed.
            return self.view.tree.get_file_status(path) is not None
        with suppress(PermissionError):  # It is in an ignored directory that cannot be listed.
            return self.read_view_version(path) != self.bases[path]
        return True

    def list_modified_paths(self, classify: Classifier) -> list[str]:
        """Return the files that differ from their base, unless `classify` excludes them.

        An unsafe link is added to `skipped_paths` instead.
        """
        paths = [
            path for path in self.bases if not classify(path, False) and self._is_modified(path)
        ]
        links = {path for path in paths if self._is_unsafe_link(path, classify)}
        self.skipped_paths |= dict.fromkeys(links, "unsafe link")
        return sorted(path for path in paths if path not in links)

    def _is_unsafe_link(self, path: str, classify: Classifier) -> bool:
        """Return whether `path` links out of the root, or to what `classify` withholds."""
        if not ((status := self.view.tree.get_status(path)) and stat.S_ISLNK(status.st_mode)):
            return False
        target = os.fsdecode(self.view.tree.read_bytes(path, 4096))
        target_path = posixpath.normpath(posixpath.join(posixpath.dirname(path), target))
        # After a name that is itself a link, ".." would lead elsewhere than the text suggests.
        has_inner_parent = ".." in dropwhile("..".__eq__, target.split("/"))
        is_outside = target_path.partition("/")[0] in ("", "..")
        return is_outside or has_inner_parent or classify(target_path, False) == "withheld"

    def list_changes(self, paths: list[str]) -> tuple[list[Change], list[str]]:
        """Return the changes to the modified `paths`, and the paths that conflict with the root."""
        changes = [
            Change(path, self.view.root.read_version(path), self.read_view_version(path))
            for path in paths
        ]
        if equal_versions := {path: old for path, old, new in changes if old == new}:
            self.bases |= equal_versions
            self.save_state()
        changes = [change for change in changes if change.old != change.new]
        deleted_paths = {change.path for change in changes if change.new is None}
        return changes, [
            path
            for path, old, new in changes
            if old != self.bases[path] or (new and self.is_obstructed(path, deleted_paths))
        ]

    def is_obstructed(self, path: str, deleted_paths: set[str]) -> bool:
        """Return whether the root has no room for the file `path`, even without `deleted_paths`."""
        root = self.view.root
        for parent in list_parents(path):
            if (status := root.get_status(parent)) and not stat.S_ISDIR(status.st_mode):
                return parent not in deleted_paths
        if not root.is_directory(path):
            return bool(root.get_status(path) and not root.get_file_status(path))
        return any(
            not entry.is_dir(follow_symlinks=False) and inner_path not in deleted_paths
            for inner_path, entry in root.walk_entries(lambda *_: False, path)
        )

    def discard_settled_files(self) -> None:
        """Let the root show through wherever the view has no change. No sandbox may be running."""
        modified_paths = set(filter(self._is_modified, self.bases))
        written_paths = set(filter(self.view.tree.get_file_status, modified_paths))
        written_paths |= {parent for path in written_paths for parent in list_parents(path)}
        self._restore_files(
            [
                path
                for path, base in self.bases.items()
                if path not in modified_paths
                # The user has added it where the view has deleted a directory, or has left one.
                or (base == _UNKNOWN_VERSION and path not in written_paths)
            ]
        )

    def move_conflicts(self, paths: list[str]) -> None:
        """Rename the view's version of `paths`, and restore them. No sandbox may be running."""
        for path in paths:
            if self.view.tree.get_file_status(path):
                self.view.tree.remove_entry(path + CONFLICT_SUFFIX)
                self.view.tree.copy_file(path, self.view.tree, path + CONFLICT_SUFFIX)
        self._restore_files(paths)

    def _restore_files(self, paths: list[str]) -> None:
        for path in paths:
            del self.bases[path]
        if paths:
            self.save_state()  # After a crash, a base without its file would be a deletion.
        for path in paths:
            if not any(parent in self.bases for parent in list_parents(path)):
                self.view.restore_file(path)
