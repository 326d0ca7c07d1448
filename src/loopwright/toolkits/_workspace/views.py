"""The two kinds of private view of a root: an overlay mount, and a copy where none is possible."""

import json
import os
import stat
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from loopwright.session_directories import remove_directory
from loopwright.toolkits._workspace.scan import Scan
from loopwright.toolkits._workspace.tree import (
    PrivateTree,
    Signature,
    Tree,
    get_signature,
    list_parents,
)

type PathPredicate = Callable[[str, bool], bool]

_OPAQUE_ATTRIBUTE = "user.overlay.opaque"


class View(ABC):
    """A view of `root` that is stored in `directory`. `tree` has every file that was written to it.

    The methods that change it require that no sandbox is using it.
    """

    def __init__(self, root: Path, directory: Path) -> None:
        self.root, self.directory = Tree(root), directory
        self.tree = PrivateTree(directory / "files")
        self.tree.directory.mkdir(exist_ok=True)

    @abstractmethod
    def list_touched_paths(self, is_skipped: PathPredicate) -> Iterator[str]:
        """Yield the files that may have been written or deleted, except where `is_skipped`."""

    @abstractmethod
    def has_own_entry(self, path: str) -> bool:
        """Return whether the file or directory `path` is known to have been written in the view."""

    @abstractmethod
    def list_copies(self) -> Iterable[tuple[str, Signature]]:
        """Return the files that do not follow writes to the root, with their signature there."""

    @abstractmethod
    def restore_file(self, path: str) -> None:
        """Discard the changes to `path`, so that the view has the root's current version."""

    @abstractmethod
    def update_from_root(
        self, scan: Scan, touched_paths: Collection[str], git_files: dict[str, str]
    ) -> None:
        """Show the entries in `scan`, except at `touched_paths`. `git_files` are by path."""

    def _remove_empty_parents(self, path: str, is_removable: Callable[[str], bool]) -> None:
        """Remove the parents of `path` from `tree`, while each is empty and `is_removable`."""
        with suppress(OSError):
            for parent in takewhile(is_removable, reversed(list_parents(path))):
                with self.tree.open_parent(parent) as (descriptor, name):
                    os.rmdir(name, dir_fd=descriptor)

    def _remove_file(self, path: str) -> None:
        """Remove `path` from `tree`. If it was a file, also the parents that the root has lost."""
        is_file = self.tree.get_file_status(path)
        self.tree.remove_entry(path)
        if is_file:
            self._remove_empty_parents(path, lambda parent: not self.root.is_directory(parent))


class OverlayView(View):
    """`tree` is the upper layer of an overlayfs mount, above `mask` and the root.

    A character device in a layer, called a whiteout, hides that path in the layers below. So does
    a directory that is marked opaque.
    """

    def __init__(self, root: Path, directory: Path) -> None:
        super().__init__(root, directory)
        self.mask, self.work_directory = Tree(directory / "mask"), directory / "work"

    def list_touched_paths(self, is_skipped: PathPredicate) -> Iterator[str]:
        for path, entry in self.tree.walk_entries(is_skipped):
            is_directory = entry.is_dir(follow_symlinks=False)
            if not is_directory or self.root.get_file_status(path):
                yield path
            if (not is_directory or self._is_opaque(path)) and self.root.is_directory(path):
                for hidden_path, hidden_entry in self.root.walk_entries(is_skipped, path):
                    if not hidden_entry.is_dir(follow_symlinks=False):
                        yield hidden_path

    def has_own_entry(self, path: str) -> bool:
        return bool(self.tree.get_file_status(path)) or self.tree.is_directory(path)

    def list_copies(self) -> Iterable[tuple[str, Signature]]:
        return ()

    def restore_file(self, path: str) -> None:
        has_file = self.root.get_file_status(path) is not None
        if has_file or not self.tree.is_directory(path):
            self._remove_file(path)
        # A directory that adds nothing to the root's would outlast that one's removal.
        self._remove_empty_parents(
            path,
            lambda parent: self.root.is_directory(parent) and not self._is_hidden(f"{parent}/"),
        )
        if has_file and self._is_hidden(path):
            for directory in self.tree.make_directory(path.rpartition("/")[0]):
                os.setxattr(self.tree.directory / directory, _OPAQUE_ATTRIBUTE, b"y")
            self.root.copy_file(path, self.tree, path)

    def update_from_root(
        self, scan: Scan, touched_paths: Collection[str], git_files: dict[str, str]
    ) -> None:
        for directory in (self.mask.directory, self.work_directory):
            remove_directory(directory)
            directory.mkdir()
        self.tree.directory.chmod(stat.S_IMODE(scan.root.stat().st_mode) | stat.S_IRWXU)
        for path, text in git_files.items():
            (self.mask.directory / path).parent.mkdir(parents=True, exist_ok=True)
            (self.mask.directory / path).write_text(text)
        for path in scan.withheld_paths:
            _add_whiteout(self.mask, path)
        # A mount leaves no whiteout when it deletes a file that was applied while it was in use.
        for path in touched_paths:
            if path in scan.inodes and not self._is_hidden(path):
                _add_whiteout(self.tree, path)

    def _is_opaque(self, path: str) -> bool:
        with suppress(OSError):
            location = self.tree.directory / path
            return os.getxattr(location, _OPAQUE_ATTRIBUTE, follow_symlinks=False) == b"y"
        return False

    def _is_hidden(self, path: str) -> bool:
        """Return whether a parent of `path` in `tree` hides the root's entries."""
        return any(
            not stat.S_ISDIR(status.st_mode) or self._is_opaque(parent)
            for parent in list_parents(path)
            if (status := self.tree.get_status(parent))
        )


def _add_whiteout(layer: Tree, path: str) -> None:
    """Hide `path` in the layers below `layer`, unless it already has an entry there."""
    with suppress(FileExistsError), layer.open_parent(path, create=True) as (parent, name):
        os.mknod(name, stat.S_IFCHR, 0, dir_fd=parent)


class CopyView(View):
    """`tree` is a copy of the root, without its dependency directories."""

    def __init__(self, root: Path, directory: Path) -> None:
        super().__init__(root, directory)
        self._manifest_path = directory / "manifest.json"
        records = json.loads(self._manifest_path.read_text()) if self.exists_in(directory) else {}
        # The signatures of each file in the root and in the copy, when it was copied.
        self._manifest: dict[str, tuple[Signature, Signature]] = {
            path: (tuple(original), tuple(copy)) for path, (original, copy) in records.items()
        }
        self._is_saved = self.exists_in(directory)

    @staticmethod
    def exists_in(directory: Path) -> bool:
        return (directory / "manifest.json").exists()

    def list_touched_paths(self, is_skipped: PathPredicate) -> Iterator[str]:
        if not self._is_saved:  # The first copy is missing or incomplete.
            return
        missing_paths = set(self._manifest)

        def is_skipped_or_unchanged(path: str, is_directory: bool) -> bool:
            if path in self._manifest and not is_directory:
                missing_paths.discard(path)
                with suppress(OSError):
                    signature = get_signature(os.lstat(f"{self.tree.directory}/{path}"))
                    if signature == self._manifest[path][1]:
                        return True
            return is_skipped(path, is_directory)

        for path, entry in self.tree.walk_entries(is_skipped_or_unchanged):
            if not entry.is_dir(follow_symlinks=False):
                yield path
        for path in missing_paths:
            if not is_skipped(path, False) and not self.tree.get_file_status(path):
                yield path

    def has_own_entry(self, path: str) -> bool:
        if self.tree.is_directory(path):
            return not self.root.get_status(path)
        return not f"/{path}".endswith("/.git") and self.tree.get_file_status(path) is not None

    def list_copies(self) -> Iterable[tuple[str, Signature]]:
        return ((path, signatures[0]) for path, signatures in self._manifest.items())

    def restore_file(self, path: str) -> None:
        status = self.root.get_file_status(path)
        if status or not self.tree.is_directory(path):
            self._remove_file(path)
        self._manifest.pop(path, None)
        if status:
            if parent := path.rpartition("/")[0]:
                self.tree.make_directory(parent)
            with suppress(PermissionError, FileNotFoundError):
                self.root.copy_file(path, self.tree, path)
                copy_status = self.tree.get_status(path)
                self._manifest[path] = get_signature(status), get_signature(copy_status)

    def update_from_root(
        self, scan: Scan, touched_paths: Collection[str], git_files: dict[str, str]
    ) -> None:
        for path in self._manifest.keys() - scan.inodes.keys() - set(touched_paths):
            del self._manifest[path]
            if not self.tree.is_directory(path):
                self._remove_file(path)
        written_paths = filter(self.tree.get_file_status, touched_paths)
        written_parents = {parent for path in written_paths for parent in list_parents(path)}
        for path in scan.inodes:
            if path in written_parents or any(
                name in touched_paths for name in (path, *list_parents(path))
            ):
                continue
            if path in scan.directory_ctimes:
                if not self._is_saved:  # Later, a missing directory is one that was deleted.
                    self.tree.make_directory(path)
            elif self._manifest.get(path, (None,))[0] != get_signature(self.root.get_status(path)):
                self.restore_file(path)
        for path, text in git_files.items():
            if all(map(self.tree.is_directory, list_parents(path))) and not self.tree.get_status(
                path
            ):
                (self.tree.directory / path).write_text(text)
        write_json(self._manifest_path, self._manifest)
        self._is_saved = True


def write_json(path: Path, data: object) -> None:
    """Atomically replace `path` with `data`. The `json` module keeps names that are not UTF-8."""
    temp_path = path.with_suffix(".tmp")
    temp_path.write_text(json.dumps(data))
    temp_path.replace(path)
