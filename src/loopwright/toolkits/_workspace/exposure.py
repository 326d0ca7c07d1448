"""The read-only paths that extensions add to a sandbox, such as the directories of skills."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from loopwright.context import Context
from loopwright.folders import get_data_path
from loopwright.toolkits._files.path_policy import PathPolicy
from loopwright.toolkits._workspace.scan import scan_root


def collect_exposed_directories(ctx: Context[Any]) -> set[Path]:
    """Return the `exposed_directories` of the extensions of `ctx` and of its ancestors."""
    directories = collect_exposed_directories(ctx.parent) if ctx.parent else set()
    return directories.union(*(item.exposed_directories for item in ctx.extensions))


def list_mountable_paths(
    directories: Iterable[Path], policy: PathPolicy, database_path: Path | None
) -> tuple[Path, ...]:
    """Return paths that cover `directories`, except `database_path` and what `policy` withholds."""
    data_path = get_data_path().resolve()

    def list_allowed_paths(root: Path) -> list[Path]:
        if not os.access(root, os.R_OK):  # It is missing, or may contain withheld files.
            return []

        def is_withheld(relative_path: str) -> bool:
            path = root / relative_path
            is_database = database_path and str(path).startswith(str(database_path))  # Or its WAL.
            return bool(is_database or path == data_path or policy.is_secret(path.name))

        try:
            withheld_paths = {root / path for path in scan_root(root, is_withheld).withheld_paths}
            parents = {parent for path in withheld_paths for parent in path.parents}
            return _split_directory(root, withheld_paths, parents)
        except OSError:  # A directory was removed during the scan.
            return []

    roots = (directory for directory in sorted(directories) if not directory.is_symlink())
    return tuple(path for root in roots for path in list_allowed_paths(root))


def _split_directory(root: Path, withheld_paths: set[Path], parents: set[Path]) -> list[Path]:
    """Return paths that cover `root` except `withheld_paths`, whose ancestors are `parents`."""
    allowed_paths, pending_paths = [], [root]
    while pending_paths:
        if (path := pending_paths.pop()) in parents:
            pending_paths += path.iterdir()
        elif path not in withheld_paths and not path.is_symlink():  # A mount follows a symlink.
            allowed_paths.append(path)
    return sorted(allowed_paths)
