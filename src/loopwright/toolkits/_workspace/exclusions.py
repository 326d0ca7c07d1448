"""Which paths a view omits, and which of its changes are never applied."""

import fnmatch
import re
from collections.abc import Callable, Collection, Sequence
from functools import cache
from pathlib import Path
from typing import Literal

from loopwright.toolkits._files.path_policy import SKIPPED_DIRECTORIES, PathPolicy
from loopwright.toolkits._files.patterns import compile_gitignores

APPLY_DIRECTORY = ".loopwright-apply"
"""The directory in the root that holds new contents until they are renamed into position."""

CONFLICT_SUFFIX = ".loopwright-conflict"
DEPENDENCY_DIRECTORIES = frozenset({"node_modules", "site-packages"})
TEMPORARY_PATTERNS = (
    *("__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache", ".hypothesis", ".coverage"),
    *(".*.sw?", "*~", ".#*", "#*#", ".~lock.*", ".DS_Store", f"*{CONFLICT_SUFFIX}"),
)
"""The names of caches and editors' files, whose changes on either side are disregarded."""

is_temporary = re.compile("|".join(map(fnmatch.translate, TEMPORARY_PATTERNS))).match

type Reason = Literal["temporary", "withheld", "ignored", "unsafe link"]


def compile_withheld_paths(
    policy: PathPolicy, data_directory: Path, database_path: Path | None
) -> Callable[[str], bool]:
    """Return a predicate for the relative paths that `policy` withholds, by their last name.

    It includes `data_directory` and the files of `database_path`, which hold other sessions.
    """
    root = policy.root
    is_secret = cache(lambda name: name == APPLY_DIRECTORY or policy.is_secret(name))
    paths, prefixes = set(), []
    if data_directory.is_relative_to(root):
        paths.add(data_directory.relative_to(root).as_posix())
    if database_path and database_path.is_relative_to(root):
        paths.add(database_name := database_path.relative_to(root).as_posix())
        prefixes.append(f"{database_name}-")
    prefix_tuple = tuple(prefixes)
    return lambda path: (
        is_secret(path.rpartition("/")[2]) or path in paths or path.startswith(prefix_tuple)
    )


def compile_exclusions(
    is_withheld: Callable[[str], bool],
    withheld_paths: Collection[str],
    directories: Sequence[Path],
    exclude_rules: str,
    tracked_paths: Collection[str],
) -> Callable[[str, bool], Reason | None]:
    """Return a function of a path and whether it is a directory, for why it is not applied.

    A path is withheld if it or a parent `is_withheld` or is in `withheld_paths`. It is ignored if
    `exclude_rules` or the .gitignore files of any of `directories` match it or a parent, unless it
    is in `tracked_paths`.
    """
    matchers = [compile_gitignores(directory, exclude_rules) for directory in directories]

    @cache
    def classify_path(path: str, is_directory: bool) -> Reason | None:
        parent, _, name = path.rpartition("/")
        parent_reason = classify_path(parent, True) if parent else None
        if parent_reason == "withheld" or path in withheld_paths or is_withheld(path):
            return "withheld"
        if parent_reason or is_temporary(name):
            return parent_reason or "temporary"
        is_installed = name in DEPENDENCY_DIRECTORIES or (
            name in SKIPPED_DIRECTORIES and path not in tracked_paths
        )
        if is_installed or any(is_match(path, is_directory) for is_match in matchers):
            return "ignored"
        return None

    def get_reason(path: str, is_directory: bool) -> Reason | None:
        reason = classify_path(path, is_directory)
        return None if reason != "withheld" and path in tracked_paths else reason

    return get_reason
