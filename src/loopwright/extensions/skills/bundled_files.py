"""Blocking access to a skill's bundled files, confined to its directory."""

import os
import stat
from itertools import islice
from pathlib import Path

from loopwright.errors import ConfigError, ToolError
from loopwright.messages import Media
from loopwright.toolkits._files.path_policy import PathPolicy
from loopwright.toolkits._files.tools import files

MAX_LISTED_FILES = 50
_MAX_SCANNED_ENTRIES = 2000
_OS_METADATA_PREFIXES = ("._", ".DS_Store", "Thumbs.db", "desktop.ini")


def list_bundled_files(directory: Path, path: str = ".") -> str:
    """Return one line for each file under `path` in `directory`, shallowest first."""
    policy = _create_policy(directory)
    entries = policy.walk_allowed(policy.resolve_path(path), lambda _: False)
    paths = [
        relative_path
        for entry in islice(entries, _MAX_SCANNED_ENTRIES)
        if entry.is_file()
        and not entry.name.startswith(_OS_METADATA_PREFIXES)
        and (relative_path := policy.get_relative_path(entry.path)).lower() != "skill.md"
    ]
    if len(paths) > MAX_LISTED_FILES:
        paths[MAX_LISTED_FILES:] = ["[There are more. Read a subdirectory to list its files.]"]
    return "\n".join(paths)


def read_bundled_file(directory: Path, path: str, line: int) -> str | Media:
    """Return the file `path` in `directory` from `line` on, or a listing if it is a directory."""
    path = path.replace("\\", "/")  # A skill written on Windows may use either separator.
    try:
        resolved_path = _create_policy(directory).resolve_path(path)
        if stat.S_ISDIR(resolved_path.stat().st_mode):
            os.scandir(resolved_path).close()  # The listing would suppress a permission error.
            return list_bundled_files(directory, path) or "(no files)"
    except FileNotFoundError:
        listing = list_bundled_files(directory) or "(no files)"
        raise ToolError(f"{path} does not exist. The skill's files are:\n{listing}") from None
    except OSError as error:
        raise ToolError(f"{path}: {error.strerror}.") from None
    read_file = next(item for item in files(directory, read_only=True) if item.name == "read_file")
    content: str | Media = read_file(path, line)
    return content


def _create_policy(directory: Path) -> PathPolicy:
    try:
        policy = PathPolicy(directory, ())
    except ConfigError:
        raise ToolError(f"The skill's directory {directory} no longer exists.") from None
    if policy.root != directory:
        raise ToolError(f"The skill's directory {directory} was replaced by a symlink.")
    return policy
