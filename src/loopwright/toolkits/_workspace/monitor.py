"""Detection of entries that are added to, replaced in or removed from the root."""

import os
import sys
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from loopwright.toolkits._workspace.scan import Scan

if sys.platform == "linux":
    from inotify_simple import INotify, flags, masks

_MIN_WATCHED_DIRECTORIES = 1000
"""Fewer directories are polled in under 4 ms, without using the user's quota of watches."""

_LOCAL_FILE_SYSTEMS = {"bcachefs", "btrfs", "ext4", "f2fs", "overlay", "tmpfs", "xfs", "zfs"}
"""On a network or FUSE file system, inotify omits the changes that another machine makes."""


class DirectoryMonitor:
    """Compares the ctimes of the directories in `scan`, unless inotify reports no event in them."""

    def __init__(self, scan: Scan) -> None:
        self._scan = scan
        self._inotify: INotify | None = None
        self._should_watch = len(scan.directory_ctimes) >= _MIN_WATCHED_DIRECTORIES

    def has_change(self) -> bool:
        """Return whether an entry may have changed. After True, call only `close`."""
        if self._inotify and not self._inotify.read(timeout=0):
            return self._has_new_ctime([""])  # Renaming a parent of the root causes no event.
        if self._should_watch:  # The comparison below covers the time before the watches.
            self._should_watch, self._inotify = False, _watch_directories(self._scan)
        return self._has_new_ctime(self._scan.directory_ctimes)

    def close(self) -> None:
        if self._inotify:
            self._inotify.close()

    def _has_new_ctime(self, paths: Iterable[str]) -> bool:
        root, ctimes = str(self._scan.root), self._scan.directory_ctimes
        try:
            return any(os.lstat(f"{root}/{path}").st_ctime_ns != ctimes[path] for path in paths)
        except OSError:
            return True


def _watch_directories(scan: Scan) -> INotify | None:
    """Return a watch on each directory of `scan`, or None if that cannot report every change."""
    if sys.platform == "linux" and _is_local(scan.root):
        events = flags.ATTRIB | flags.CREATE | flags.DELETE | masks.MOVE
        with suppress(OSError), ExitStack() as stack:  # The user's quota may be exhausted.
            inotify = stack.enter_context(INotify())
            for path in scan.directory_ctimes:
                inotify.add_watch(f"{scan.root}/{path}", events)
            stack.pop_all()
            return inotify
    return None


def _is_local(root: Path) -> bool:
    """Return whether `root` and every mount in it are on local file systems."""
    types = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    root_mount = next((path for path in (root, *root.parents) if path in types), root)
    mounts = [root_mount, *(path for path in types if path.is_relative_to(root))]
    return all(types.get(path) in _LOCAL_FILE_SYSTEMS for path in mounts)
