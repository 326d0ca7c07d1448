"""The only code that changes the root. Repeating it after a crash finishes the same changes."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from loopwright.errors import ToolError
from loopwright.toolkits._files.diff import EXECUTABLE_MODE, SYMLINK_MODE, quote_path
from loopwright.toolkits._workspace.exclusions import APPLY_DIRECTORY
from loopwright.toolkits._workspace.staging import Change, Staging
from loopwright.toolkits._workspace.tree import Tree, get_signature, list_parents


class Conflict(Exception):
    """The root has changed at `paths` since the diff was shown. Nothing was applied."""

    def __init__(self, paths: list[str]) -> None:
        self.paths = paths


def apply_changes(staging: Staging, changes: list[Change]) -> None:
    """Write `changes` from the view of `staging` to its root, or raise before the first write.

    All new contents are on the root's disk before any is renamed into position, so a full disk
    changes nothing, and no file is ever partly written.
    """
    with _lock_root(staging.view.root):
        _write_changes(staging, changes)
    staging.bases |= {change.path: change.new for change in changes}
    staging.save_state()


@contextmanager
def _lock_root(root: Tree) -> Iterator[None]:
    """Exclude the other sessions that apply changes to `root`, in any process."""
    import fcntl  # Windows has no such module.

    with root.open_parent("") as (descriptor, _):
        with suppress(OSError):  # NFS cannot lock a directory.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        try:
            yield
        finally:
            with suppress(OSError):  # A forked child would keep the lock after the close.
                fcntl.flock(descriptor, fcntl.LOCK_UN)


def _write_changes(staging: Staging, changes: list[Change]) -> None:
    root, view_tree = staging.view.root, staging.view.tree
    signatures = {path: get_signature(root.get_file_status(path)) for path, *_ in changes}
    versions = {path: root.read_version(path) for path in signatures}
    remaining = [change for change in changes if versions[change.path] != change.new]
    deleted_paths = {change.path for change in remaining if change.new is None}
    if conflicts := [
        path
        for path, old, new in remaining
        if versions[path] != old or (new and staging.is_obstructed(path, deleted_paths))
    ]:
        raise Conflict(conflicts)
    remaining.sort(key=lambda change: change.new is not None)  # A deletion may make room.
    applied_count, current_path = 0, APPLY_DIRECTORY
    try:
        root.remove_entry(APPLY_DIRECTORY)
        for index, change in enumerate(remaining):
            current_path = change.path
            _prepare_change(staging, change, f"{APPLY_DIRECTORY}/{index}")
        if conflicts := [
            path
            for path, *_ in remaining
            if get_signature(root.get_file_status(path)) != signatures[path]
        ]:
            raise Conflict(conflicts)
        for index, change in enumerate(remaining):
            current_path = change.path
            if get_signature(root.get_file_status(change.path)) != signatures[change.path] and (
                root.read_version(change.path)
                != change.old  # A hard link's removal sets the ctime.
            ):
                raise OSError(errno.EBUSY, "It was edited outside the workspace")
            if root.is_directory(change.path):
                _remove_empty_directories(root, change.path)
            if change.new:
                _move_file(root, change, f"{APPLY_DIRECTORY}/{index}")
            else:
                root.remove_entry(change.path)
            applied_count += 1
    except OSError as error:
        raise ToolError(
            f"{applied_count} of {len(remaining)} changes were applied, and the others are still "
            f"staged. {quote_path(current_path)}: {error.strerror}."
        ) from None
    finally:
        with suppress(OSError):
            root.remove_entry(APPLY_DIRECTORY)

    parents = {parent for change in changes for parent in list_parents(change.path)}
    for parent in sorted(parents, reverse=True):
        with suppress(OSError), root.open_parent(parent) as (descriptor, name):
            if not view_tree.is_directory(parent):
                os.rmdir(name, dir_fd=descriptor)  # It fails unless the directory is empty.
    for parent in (*parents, ""):
        with suppress(OSError), root.open_parent(f"{parent}/".lstrip("/")) as (descriptor, _):
            os.fsync(descriptor)


def _move_file(root: Tree, change: Change, temp_path: str) -> None:
    """Atomically replace the path of `change` in `root` with `temp_path`."""
    try:
        root.move_file(temp_path, change.path)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        # The path is under a mount point, such as a container's volume.
        sibling_path = f"{change.path.rpartition('/')[0]}/{APPLY_DIRECTORY}"
        try:
            root.remove_entry(sibling_path)
            root.copy_file(temp_path, root, sibling_path)
            _finish_file(root, change, sibling_path)
            root.move_file(sibling_path, change.path)
        finally:
            root.remove_entry(sibling_path)


def _remove_empty_directories(root: Tree, path: str) -> None:
    """Remove the directory `path` of `root`. Raise `OSError` if it has gained a file."""
    inner_paths = [inner_path for inner_path, _ in root.walk_entries(lambda *_: False, path)]
    for directory in (*reversed(inner_paths), path):
        with root.open_parent(directory) as (descriptor, name):
            os.rmdir(name, dir_fd=descriptor)


def _prepare_change(staging: Staging, change: Change, temp_path: str) -> None:
    """Check that the root of `staging` accepts `change`, and copy its content to `temp_path`."""
    root, name = staging.view.root, quote_path(change.path)
    parents = ["", *filter(root.is_directory, list_parents(change.path))]
    if not os.access(root.directory / parents[-1], os.W_OK):
        raise ToolError(f"Nothing was applied, because the directory of {name} is read-only.")
    if change.new and staging.view.tree.get_file_status(change.path):
        staging.view.tree.copy_file(change.path, root, temp_path)
    if root.read_version(temp_path) != change.new or (
        change.new is None and staging.read_view_version(change.path)
    ):
        raise ToolError(
            f"Nothing was applied, because {name} has changed in the workspace since the diff was "
            "shown. Call apply_changes again."
        )
    _finish_file(root, change, temp_path)


def _finish_file(root: Tree, change: Change, temp_path: str) -> None:
    """Give `temp_path` the owner and permissions of what `change` replaces in `root`. Sync it."""
    if not change.new or change.new.startswith(SYMLINK_MODE):
        return
    old_status = root.get_file_status(change.path)
    with root.open_content(temp_path) as file:
        descriptor = file.fileno()
        os.utime(descriptor)  # Build tools must see it as newer than their products.
        if change.old and old_status and stat.S_ISREG(old_status.st_mode):
            with suppress(PermissionError):
                os.fchown(descriptor, -1, old_status.st_gid)
                os.fchown(descriptor, old_status.st_uid, -1)
            mode = old_status.st_mode & 0o777
            if not change.new.startswith(EXECUTABLE_MODE):
                mode &= ~0o111
            elif not change.old.startswith(EXECUTABLE_MODE):
                mode |= (mode & 0o444) >> 2 | stat.S_IXUSR
            os.fchmod(descriptor, mode)
        os.fsync(descriptor)
