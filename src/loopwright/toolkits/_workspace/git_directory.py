"""A private Git directory for a view, with no credentials, no hooks and no withheld content.

The root's own .git is withheld. Git runs outside the sandbox only on that, and on a directory that
it has just created, never on one that the sandbox has written.
"""

import os
import shutil
from contextlib import suppress
from functools import partial
from pathlib import Path

from loopwright.session_directories import remove_directory
from loopwright.toolkits._workspace.exclusions import DEPENDENCY_DIRECTORIES, TEMPORARY_PATTERNS
from loopwright.toolkits._workspace.git import Repository, run_git
from loopwright.toolkits._workspace.tree import PrivateTree, Tree

_COPIED_OPTIONS = r"^core\.(autocrlf|eol|filemode|ignorecase|symlinks|precomposeunicode)$"
_CONFIG = """\
[core]
bare = false
checkStat = minimal
trustctime = false
[gc]
auto = 0
[user]
name = loopwright
email = loopwright@localhost
"""


def update_git_directory(repository: Repository, directory: Path, objects_path: Path) -> bool:
    """Create `directory` for `repository`, unless it exists for the same branch and commit.

    Return whether it borrows the repository's objects, which the sandbox must then have at
    `objects_path`. Otherwise it has one commit, without the withheld files.
    """
    is_shareable = repository.check_shareable()
    omitted_paths = sorted(repository.scan.withheld_paths & repository.tracked_paths)
    head_file = (repository.git_directory / "HEAD").read_bytes()
    key = [ascii((is_shareable, omitted_paths)), ascii((repository.head, head_file))]
    key_path, new_directory = directory.with_suffix(".key"), directory.with_suffix(".new")
    old_key = key_path.read_text().splitlines() if key_path.exists() else []
    if old_key != key:
        _create_directory(repository, new_directory)
        if is_shareable:
            _copy_references(repository, new_directory)
            (new_directory / "objects/info/alternates").write_text(f"{objects_path}\n")
        elif repository.head:
            _commit_snapshot(repository, new_directory)
        if old_key[:1] == key[:1]:  # Otherwise the old objects may have what is now withheld.
            _copy_private_work(PrivateTree(directory), Tree(new_directory))
        key_path.unlink(missing_ok=True)
        remove_directory(directory)
        new_directory.rename(directory)
        key_path.write_text("\n".join(key))
    return is_shareable


def _create_directory(repository: Repository, directory: Path) -> None:
    """Create the empty Git directory `directory`, with the options and rules of `repository`."""
    remove_directory(directory)
    run = partial(run_git, repository.scan.root)
    run("init", "--bare", "--template=", f"--object-format={repository.object_format}", directory)
    options = run("config", "--get-regexp", _COPIED_OPTIONS, check=False).replace(" ", " = ")
    with open(directory / "config", "a") as file:
        file.write(f"[core]\n{options.replace('core.', '')}{_CONFIG}")
    (directory / "info").mkdir(exist_ok=True)
    rules = [repository.exclude_rules, *TEMPORARY_PATTERNS, *DEPENDENCY_DIRECTORIES, ""]
    (directory / "info/exclude").write_text("\n".join(rules))


def _copy_references(repository: Repository, directory: Path) -> None:
    """Copy the branches, tags and index of `repository` to `directory`."""
    run = partial(run_git, repository.scan.root)
    patterns = ("refs/heads", "refs/tags", "refs/remotes")
    references = run("for-each-ref", "--format=%(objectname) %(refname)", *patterns)
    (directory / "packed-refs").write_bytes(os.fsencode(references))
    branch = run("symbolic-ref", "-q", "HEAD", check=False)
    (directory / "HEAD").write_bytes(os.fsencode(f"ref: {branch}" if branch else repository.head))
    git_directory = repository.git_directory
    files = [git_directory / "index", repository.common_directory / "shallow"]
    for file in (*files, *git_directory.glob("sharedindex.*")):
        with suppress(FileNotFoundError):
            shutil.copy2(file, directory)


def _commit_snapshot(repository: Repository, directory: Path) -> None:
    """Commit in `directory` the HEAD of `repository`, less the files that a view omits."""
    entries = [
        f"{entry}\0"
        for entry in run_git(repository.scan.root, "ls-tree", "-r", "-z", "HEAD").split("\0")[:-1]
        if not repository.is_omitted(entry.partition("\t")[2])
    ]
    run = partial(run_git, directory, "--git-dir=.")
    alternates_path = directory / "objects/info/alternates"
    alternates_path.write_bytes(os.fsencode(repository.common_directory / "objects"))
    run("update-index", "-z", "--index-info", stdin="".join(entries))
    tree = run("write-tree").strip()
    commit = run("commit-tree", "--no-gpg-sign", "-m", "The last commit", tree).strip()
    run("update-ref", "HEAD", commit)
    run("-c", "pack.window=0", "-c", "pack.compression=1", "repack", "-adnq")
    alternates_path.unlink()


def _copy_private_work(source: Tree, target: Tree) -> None:
    """Copy the stash of the Git directory `source`, and the branches that `target` lacks."""
    packed_references = b""
    with suppress(FileNotFoundError):
        packed_references = (target.directory / "packed-refs").read_bytes()
    references = set(os.fsdecode(packed_references).split())
    paths = [
        path
        for path, entry in source.walk_entries(lambda *_: False)
        if entry.is_file(follow_symlinks=False)
    ]
    if private_paths := {
        path
        for path in paths
        if path.startswith(("refs/heads/", "refs/stash"))
        and not (path in references or target.get_status(path))
    }:
        for path in paths:
            is_object = path.startswith("objects/") and not path.startswith("objects/info/")
            if is_object or path.removeprefix("logs/") in private_paths:
                with suppress(FileExistsError, NotADirectoryError):
                    source.copy_file(path, target, path)
