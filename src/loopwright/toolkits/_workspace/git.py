"""Reads the repositories of a root, and decides whether a sandbox may see their history."""

import fnmatch
import os
import subprocess
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import batched
from pathlib import Path

from loopwright.toolkits._workspace.exclusions import DEPENDENCY_DIRECTORIES
from loopwright.toolkits._workspace.scan import Scan
from loopwright.toolkits._workspace.tree import list_parents

MAX_COMMITS = 20_000
"""The longest history that is searched for withheld files. A longer one is never shared."""


@dataclass(frozen=True)
class Repository:
    """The repository that contains the directory in `scan`.

    Attributes:
        scan: The entries of the root, or of a directory in it that has its own repository.
        is_withheld: Tests the last name of a path that is relative to that directory.
        git_directory: The directory of its HEAD and index.
        common_directory: The directory of its objects, which differs in a linked worktree.
        object_format: The name of its hash function.
        head: The id of its current commit, or "" if it has none.
        prefix: The path from its top to the directory, which is "" or ends in a slash.
        tracked_paths: The files in its index, and their parents, relative to the directory.
        exclude_rules: The ignore rules from outside the directory, rewritten relative to it.
    """

    scan: Scan
    is_withheld: Callable[[str], bool]
    git_directory: Path
    common_directory: Path
    object_format: str
    head: str
    prefix: str
    tracked_paths: set[str]
    exclude_rules: str

    def is_omitted(self, path: str) -> bool:
        """Return whether a view omits the file `path`, or would do so if it existed."""
        if path not in self.scan.inodes:
            for name in (*list_parents(path), path):
                if name in self.scan.withheld_paths or self.is_withheld(name):
                    return True
                if name.rpartition("/")[2] in DEPENDENCY_DIRECTORIES:
                    break
        return False

    def check_shareable(self) -> bool:
        """Return whether its objects have no withheld file, and no file outside the directory."""
        return not (
            self.prefix
            or os.path.exists(self.common_directory / "objects/info/alternates")
            or any(map(self.is_omitted, self.tracked_paths))
            or self._has_withheld_history()
            or self._has_withheld_blob()
        )

    def _has_withheld_history(self) -> bool:
        """Return whether any commit, including an amended or stashed one, may have such a file."""
        run, (listed_commits, paths) = (
            partial(run_git, self.scan.root),
            _get_history(self.common_directory),
        )
        try:
            commits = run("rev-list", "--all", "--reflog", f"--max-count={MAX_COMMITS + 1}").split()
            if len(commits) > MAX_COMMITS:
                return True
            if new_commits := set(commits) - listed_commits:
                options = "--root", "-r", "-c", "-z", "--name-only", "--no-commit-id"
                stdin = "".join(f"{commit}\n" for commit in commits if commit in new_commits)
                paths.update(run("diff-tree", "--stdin", *options, stdin=stdin).split("\0")[:-1])
                listed_commits.update(new_commits)
        except subprocess.CalledProcessError:  # A partial clone may lack the trees.
            return True
        return any(map(self.is_omitted, paths.copy()))

    def _has_withheld_blob(self) -> bool:
        """Return whether the content of a withheld file was ever staged, under any name."""
        root = self.scan.root
        files = [
            root / path for path in self.scan.withheld_paths if not f"/{path}".endswith("/.git")
        ]
        files = [
            file
            for file in files
            if os.access(file, os.R_OK) and file.is_file() and 0 < file.stat().st_size < 2**20
        ]
        if not files:
            return False
        ids = "".join(
            run_git(root, "hash-object", "--no-filters", "--", *batch)
            for batch in batched(files, 200, strict=False)
        )
        return " blob " in run_git(root, "cat-file", "--batch-check", stdin=ids)


@lru_cache(32)
def _get_history(common_directory: Path) -> tuple[set[str], set[str]]:
    """Return the mutable cache of the commits listed in `common_directory`, and of their paths."""
    return set(), set()


def read_repository(
    scan: Scan, is_withheld: Callable[[str], bool], directory: str
) -> Repository | None:
    """Return the repository of `directory`, which is "" or ends in a slash, in the root of `scan`.

    `is_withheld` tests a path that is relative to the root.
    """
    scan = scan.select_directory(directory) if directory else scan
    try:
        git_directory, common_directory, object_format, prefix, *head = run_git(
            scan.root,
            *("rev-parse", "--path-format=absolute", "--git-dir", "--git-common-dir"),
            *("--show-object-format", "--show-prefix", "--revs-only", "HEAD"),
        ).splitlines()
    except FileNotFoundError, subprocess.CalledProcessError:
        return None
    tracked_paths = set(run_git(scan.root, "ls-files", "-z").split("\0")[:-1])
    if prefix and (directory or not tracked_paths):
        return None
    for parent in {path.rpartition("/")[0] for path in tracked_paths}:
        tracked_paths.update(list_parents(f"{parent}/"))
    rules, names = _read_lines(Path(common_directory, "info/exclude")), prefix.split("/")[:-1]
    for index, name in enumerate(names):
        rules += _read_lines(scan.root.parents[len(names) - index - 1] / ".gitignore")
        rules = [new_rule for rule in rules for new_rule in _rebase_rule(rule, name)]
    return Repository(
        scan,
        lambda path: is_withheld(directory + path),
        Path(git_directory),
        Path(common_directory),
        object_format,
        "".join(head),
        prefix,
        tracked_paths,
        "\n".join(rules),
    )


def _read_lines(path: Path) -> list[str]:
    with suppress(OSError):
        return path.read_text("utf-8-sig", errors="replace").splitlines()
    return []


def _rebase_rule(rule: str, name: str) -> list[str]:
    """Return the rules that mean inside the directory `name` what `rule` means beside it."""
    negation, pattern = "!" * rule.startswith("!"), rule.removeprefix("!")
    if rule.startswith("#") or "/" not in pattern.rstrip("/ "):  # It matches at any depth.
        return [rule]
    first_segment, _, remainder = pattern.removeprefix("/").partition("/")
    if first_segment == "**":
        return [rule, *_rebase_rule(f"{negation}/{remainder}", name)]
    is_match = remainder.strip() and fnmatch.fnmatchcase(name, first_segment)
    return [f"{negation}/{remainder}"] if is_match else []


def run_git(cwd: Path, *arguments: str | Path, stdin: str = "", check: bool = True) -> str:
    """Return the output of Git for `arguments` and `stdin` in `cwd`. `check` requires success."""
    environment = {name: value for name, value in os.environ.items() if name[:4] != "GIT_"}
    environment |= {"GIT_NO_LAZY_FETCH": "1", "GIT_DEFAULT_REF_FORMAT": "files"}
    options = ("-c", "core.fsmonitor=false", "-c", f"core.hooksPath={os.devnull}")
    process = subprocess.run(
        ["git", *options, *arguments],
        cwd=cwd,
        env=environment,
        input=os.fsencode(stdin),
        capture_output=True,
        check=check,
    )
    return os.fsdecode(process.stdout)
