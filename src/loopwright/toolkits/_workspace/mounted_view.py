"""A view that is up to date with the root, and the sandbox that runs on it.

A mount caches the root's directories, so a change to the root requires a new mount.
"""

import hashlib
import logging
import os
import stat
import subprocess
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from loopwright.errors import ToolError
from loopwright.folders import get_data_path
from loopwright.session_directories import remove_directory
from loopwright.toolkits._workspace.confinement import Mount, get_layout, has_bubblewrap_option
from loopwright.toolkits._workspace.exclusions import compile_exclusions, compile_withheld_paths
from loopwright.toolkits._workspace.git import Repository, read_repository
from loopwright.toolkits._workspace.git_directory import update_git_directory
from loopwright.toolkits._workspace.monitor import DirectoryMonitor
from loopwright.toolkits._workspace.sandbox import Sandbox, SandboxUnavailable
from loopwright.toolkits._workspace.scan import scan_root
from loopwright.toolkits._workspace.settings import Settings
from loopwright.toolkits._workspace.staging import Classifier, Staging
from loopwright.toolkits._workspace.toolchain import find_toolchain
from loopwright.toolkits._workspace.tree import Signature, Tree, get_signature, list_parents
from loopwright.toolkits._workspace.views import CopyView, OverlayView, View
from loopwright.toolkits._workspace.watchdog import Watchdog

log = logging.getLogger("loopwright")

_MAX_NESTED_REPOSITORIES = 32
_CHECK_INTERVAL_FACTOR = 10
"""The minimum time between two slow checks of the root, as a multiple of the CPU time of one."""
_SLOW_CHECK_SECONDS = 0.01


class MountedView:
    """The view in `directory` of the root in `settings`, with its `staging` and `sandbox`.

    `database_path` is withheld. The view's versions of `conflict_paths` are first moved aside.
    """

    staging: Staging
    sandbox: Sandbox

    def __init__(
        self,
        settings: Settings,
        directory: Path,
        database_path: Path | None,
        conflict_paths: list[str],
    ) -> None:
        self.settings, self._directory = settings, directory
        self._is_withheld = compile_withheld_paths(settings.policy, get_data_path(), database_path)
        self._next_check_time, self._signatures = 0.0, dict[str, Signature]()
        self._start_time_ns = self._read_clock()
        self._scan = scan_root(settings.root, self._is_withheld)
        self._monitor = DirectoryMonitor(self._scan)
        try:
            self._read_repositories()
            self._mount_view(conflict_paths)
        except subprocess.CalledProcessError as error:
            message = error.stderr.decode(errors="replace").strip()
            raise ToolError(f"Git cannot read the repository: {message:.300}") from None

    def _read_repositories(self) -> None:
        """Find the root's repository, and those in it that are not ignored, such as submodules."""
        self._repositories: dict[str, Repository] = {}
        self._tracked_paths: set[str] = set()
        self._exclude_rules = ""
        if repository := read_repository(self._scan, self._is_withheld, ""):
            self._repositories[""], self._exclude_rules = repository, repository.exclude_rules
            self._tracked_paths |= repository.tracked_paths
        classify = self._compile_exclusions([self.settings.root])
        git_paths = sorted(path for path in self._scan.withheld_paths if path.endswith("/.git"))
        prefixes = [path.removesuffix(".git") for path in git_paths]
        prefixes = [prefix for prefix in prefixes if not classify(prefix[:-1], True)]
        for prefix in prefixes[:_MAX_NESTED_REPOSITORIES]:
            if repository := read_repository(self._scan, self._is_withheld, prefix):
                self._repositories[prefix] = repository
                self._tracked_paths |= {prefix + path for path in repository.tracked_paths}

    def _mount_view(self, conflict_paths: list[str]) -> None:
        """Start on the kind of view that the directory has, or else on the best one possible."""
        root, directory = self.settings.root, self._directory
        if (directory / "overlay").exists():
            self._start_sandbox(OverlayView(root, directory), conflict_paths)
        elif CopyView.exists_in(directory) or not self._try_overlay():
            self._start_sandbox(CopyView(root, directory), conflict_paths)

    def _try_overlay(self) -> bool:
        """Start on a new overlay, and return True, unless this system cannot mount one."""
        root, directory = self.settings.root, self._directory
        remove_directory(directory / "files")  # It may be an incomplete copy.
        if self._supports_overlay():
            try:
                self._start_sandbox(OverlayView(root, directory), [])
                (directory / "overlay").touch()
                return True
            except (SandboxUnavailable, PermissionError) as error:
                log.info("An overlay of %s failed, so it is copied: %s", root, error)
                remove_directory(directory / "files")
        return False

    def _supports_overlay(self) -> bool:
        return (
            has_bubblewrap_option(self.settings, "--overlay")
            and not self._directory.is_relative_to(self.settings.root)
            and not self._has_foreign_entry()
        )

    def _has_foreign_entry(self) -> bool:
        """Return whether the root has an entry to edit with another owner or group.

        In a user namespace, a mount cannot copy such an entry to its upper layer.
        """
        root, owner = str(self.settings.root), (os.geteuid(), os.getegid())
        classify = self._compile_exclusions([self.settings.root])
        for path in ("", *self._scan.inodes):
            try:
                status = os.lstat(f"{root}/{path}")
            except OSError:
                continue
            if (status.st_uid, status.st_gid) != owner and not (
                path and classify(path, stat.S_ISDIR(status.st_mode))
            ):
                return True
        return False

    def _start_sandbox(self, view: View, conflict_paths: list[str]) -> None:
        settings, directory, scan = self.settings, self._directory, self._scan
        staging = self.staging = Staging(view)
        staging.record_bases(self.build_classifier())  # A crash may have prevented that.
        staging.move_conflicts([path for path in conflict_paths if path in staging.bases])
        staging.discard_settled_files()

        self._shared_indexes: dict[str, Signature] = {}  # By the prefix of a shared repository.
        layout, mounts, git_files = get_layout(view), [], {}
        (directory / "tmp").mkdir(exist_ok=True)
        for prefix, repository in self._repositories.items():
            name = hashlib.sha256(os.fsencode(prefix)).hexdigest()[:8]
            git_path, objects_path = (
                layout.runtime_path / kind / name for kind in ("git", "objects")
            )
            mounts.append(Mount(directory / "git" / name, git_path, is_writable=True))
            index_signature = _read_signature(repository.git_directory / "index")
            if update_git_directory(repository, directory / "git" / name, objects_path):
                self._shared_indexes[prefix] = index_signature
                mounts.append(Mount(repository.common_directory / "objects", objects_path))
            git_files[f"{prefix}.git"] = f"gitdir: {git_path}\n"
            self._watch_files(repository.git_directory / name for name in ("HEAD", "logs/HEAD"))
        if isinstance(view, CopyView):
            paths = scan.dependency_paths
            mounts += [Mount(scan.root / path, layout.view_path / path) for path in paths]
        self._watch_files(f"{scan.root}/{path}" for path in staging.bases)
        view.update_from_root(scan, staging.bases, git_files)
        self._signatures |= {f"{scan.root}/{path}": item for path, item in view.list_copies()}
        staging.mark_synchronized(self._start_time_ns)

        copied_bytes = sum(max(item[0] + 4095, 4096) for _, item in view.list_copies() if item)
        watchdog = Watchdog(settings, directory, copied_bytes)
        toolchain = find_toolchain(settings, scan, layout, Tree(directory / "tmp"))
        self.sandbox = Sandbox(settings, view, toolchain, mounts, watchdog)

    def build_classifier(self) -> Classifier:
        """Return a function for why a path is not applied, from the current ignore rules."""
        return self._compile_exclusions([self.settings.root, self.staging.view.tree.directory])

    def _compile_exclusions(self, directories: list[Path]) -> Classifier:
        return compile_exclusions(
            self._is_withheld,
            self._scan.withheld_paths,
            directories,
            self._exclude_rules,
            self._tracked_paths,
        )

    def record_changes(self) -> list[str]:
        """Record the bases of what the last operation touched. Return all the modified paths."""
        self.staging.record_bases(classify := self.build_classifier())
        locations = (f"{self.settings.root}/{path}" for path in self.staging.bases)
        self._watch_files(location for location in locations if location not in self._signatures)
        return self.staging.list_modified_paths(classify)

    def is_current(self, applied_paths: Collection[str] = ()) -> bool:
        """Return whether the root is as the view shows it, apart from `applied_paths`."""
        if not applied_paths and time.monotonic() < self._next_check_time:
            return True
        start_time, time_ns = time.thread_time(), self._read_clock()
        self._watch_files(f"{self.settings.root}/{path}" for path in applied_paths)
        if any(_read_signature(path) != item for path, item in self._signatures.items()):
            return False
        if not all(map(self._is_still_shareable, self._shared_indexes)):
            return False
        has_changed_directory = self._monitor.has_change()
        if (seconds := time.thread_time() - start_time) > _SLOW_CHECK_SECONDS:
            self._next_check_time = time.monotonic() + seconds * _CHECK_INTERVAL_FACTOR
        if has_changed_directory:
            scan = scan_root(self.settings.root, self._is_withheld)
            parents = {parent for path in applied_paths for parent in list_parents(path)}
            if scan.differs_from(self._scan, {*applied_paths, *parents}):
                return False
            self._monitor.close()
            self._scan, self._monitor = scan, DirectoryMonitor(scan)
        self.staging.mark_synchronized(time_ns)
        return True

    def _is_still_shareable(self, prefix: str) -> bool:
        """Return False if a withheld file was staged in the shared repository at `prefix`."""
        signature = _read_signature(self._repositories[prefix].git_directory / "index")
        if signature == self._shared_indexes[prefix]:
            return True
        self._shared_indexes[prefix] = signature
        with suppress(subprocess.CalledProcessError):
            repository = read_repository(self._scan, self._is_withheld, prefix)
            return bool(repository and repository.check_shareable())
        return False

    def close(self) -> None:
        self.sandbox.stop()
        self._monitor.close()

    def _watch_files(self, paths: Iterable[str | Path]) -> None:
        self._signatures |= {str(path): _read_signature(path) for path in paths}

    def _read_clock(self) -> int:
        """Return the time as the file system would record it, which is coarser than the clock."""
        (self._directory / "clock").touch()
        return (self._directory / "clock").stat().st_ctime_ns


def _read_signature(path: str | Path) -> Signature:
    with suppress(OSError):
        return get_signature(os.lstat(path))
    return None
