"""A listing of the root, which finds its withheld files."""

import os
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from loopwright.errors import ToolError
from loopwright.toolkits._workspace.exclusions import DEPENDENCY_DIRECTORIES, is_temporary
from loopwright.toolkits._workspace.tree import Tree, list_parents

MAX_ENTRIES = 1_000_000


@dataclass
class Scan:
    """The entries of `root`, by relative path.

    Attributes:
        inodes: The inode of each visible entry.
        directory_ctimes: The ctime of each listed directory before it was listed. "" is the top.
        withheld_paths: The entries that a view must omit, with their contents.
        dependency_paths: The directories of installed packages. They are not listed, since the
            certificates in them are public, and required.
    """

    root: Path
    inodes: dict[str, int] = field(default_factory=dict)
    directory_ctimes: dict[str, int] = field(default_factory=dict)
    withheld_paths: set[str] = field(default_factory=set)
    dependency_paths: set[str] = field(default_factory=set)

    def select_directory(self, prefix: str) -> Scan:
        """Return the visible and withheld entries of the directory `prefix`, relative to it."""
        scan, length = Scan(self.root / prefix), len(prefix)
        scan.inodes = {
            path[length:]: inode for path, inode in self.inodes.items() if path.startswith(prefix)
        }
        scan.withheld_paths = {
            path[length:] for path in self.withheld_paths if path.startswith(prefix)
        }
        return scan

    def differs_from(self, old_scan: Scan, expected_paths: Collection[str]) -> bool:
        """Return whether a view of `old_scan` is outdated, apart from its `expected_paths`."""
        paths = {path for path, _ in self.inodes.items() ^ old_scan.inodes.items()}
        return not self.withheld_paths <= old_scan.withheld_paths or any(
            path not in expected_paths and not any(map(is_temporary, path.split("/")))
            for path in paths
        )


def scan_root(root: Path, is_withheld: Callable[[str], bool]) -> Scan:
    """List `root`. A path that `is_withheld` is omitted, as is any other name of the same file."""
    scan = Scan(root, directory_ctimes={"": root.lstat().st_ctime_ns})

    def is_skipped(path: str, is_directory: bool) -> bool:
        if is_withheld(path):
            scan.withheld_paths.add(path)
        elif not is_directory:
            return False
        elif path.rpartition("/")[2] in DEPENDENCY_DIRECTORIES:
            scan.dependency_paths.add(path)
        else:
            with suppress(OSError):
                scan.directory_ctimes[path] = os.lstat(f"{root}/{path}").st_ctime_ns
            if not os.access(f"{root}/{path}", os.R_OK):  # It may contain withheld files.
                scan.withheld_paths.add(path)
                return True
            return False
        return True

    for path, entry in Tree(root).walk_entries(is_skipped):
        scan.inodes[path] = entry.inode()
        if len(scan.inodes) > MAX_ENTRIES:
            raise ToolError(f"{root} has over {MAX_ENTRIES:,} entries, too many for a workspace.")
    _withhold_aliases(scan)
    return scan


def _withhold_aliases(scan: Scan) -> None:
    """Withhold the hard links to withheld files of `scan`, and the targets of withheld symlinks."""
    secret_files = set[tuple[int, int]]()
    for path in scan.withheld_paths:
        if path.rpartition("/")[2] != ".git":
            contents = (scan.root / path).rglob("*") if not (scan.root / path).is_symlink() else ()
            for file in (scan.root / path, *contents):
                with suppress(OSError):
                    status = file.stat()
                    secret_files.add((status.st_dev, status.st_ino))
    secret_inodes = {inode for _, inode in secret_files}
    for path in [path for path, inode in scan.inodes.items() if inode in secret_inodes]:
        with suppress(OSError):
            status = (scan.root / path).lstat()
            if (status.st_dev, status.st_ino) in secret_files:
                scan.withheld_paths.add(path)
                for name in [name for name in scan.inodes if f"{name}/".startswith(f"{path}/")]:
                    del scan.inodes[name]
    # A mask can hide a directory only if it has no entries for the paths inside it.
    for paths in (scan.withheld_paths, scan.dependency_paths):
        paths -= {path for path in paths if not scan.withheld_paths.isdisjoint(list_parents(path))}
