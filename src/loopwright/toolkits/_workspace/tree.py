"""File access by relative path that never follows a symlink, in any component of the path.

The sandbox controls the links in a view, and a repository those in the root.
"""

import errno
import hashlib
import os
import shutil
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from io import BufferedReader, BytesIO
from pathlib import Path

from loopwright.session_directories import remove_directory
from loopwright.toolkits._files.diff import EXECUTABLE_MODE, FILE_MODE, SYMLINK_MODE

type Signature = tuple[int, int, int] | None
"""The size, inode and ctime of a file, of which one changes with each write. None if absent."""

type Version = str | None
"""The Git mode and SHA-256 of a file or symlink, separated by a space. None if absent."""

_ABSENT_ERRNOS = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)


def get_signature(status: os.stat_result | None) -> Signature:
    return status and (status.st_size, status.st_ino, status.st_ctime_ns)


def list_parents(path: str) -> list[str]:
    """Return the directories that contain `path`, outermost first, without the top."""
    return [path[:index] for index, character in enumerate(path) if character == "/"]


class Tree:
    """The entries under `directory`. A path that passes through a symlink does not exist."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    @contextmanager
    def open_parent(self, path: str, *, create: bool = False) -> Iterator[tuple[int, str]]:
        """Yield a descriptor of the directory of `path`, and its name. `create` makes parents."""
        *parents, name = path.split("/")
        flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
        descriptor = os.open(self.directory, flags)
        try:
            for parent in parents:
                if create:
                    with suppress(FileExistsError):
                        os.mkdir(parent, dir_fd=descriptor)
                outer, descriptor = descriptor, os.open(parent, flags, dir_fd=descriptor)
                os.close(outer)
            yield descriptor, name
        finally:
            os.close(descriptor)

    def get_status(self, path: str) -> os.stat_result | None:
        """Return the `lstat` of `path`, or None if it does not exist."""
        try:
            with self.open_parent(path) as (parent, name):
                return os.lstat(name, dir_fd=parent)
        except OSError as error:
            if error.errno in _ABSENT_ERRNOS:
                return None
            raise

    def get_file_status(self, path: str) -> os.stat_result | None:
        """Return the `lstat` of `path`, or None unless it is a regular file or a symlink."""
        status = self.get_status(path)
        is_file = status and (stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode))
        return status if is_file else None

    def is_directory(self, path: str) -> bool:
        return bool((status := self.get_status(path)) and stat.S_ISDIR(status.st_mode))

    def open_content(self, path: str) -> BufferedReader | BytesIO:
        """Open the content of the file `path`. That of a symlink is its target."""
        with self.open_parent(path) as (parent, name):
            if stat.S_ISLNK(os.lstat(name, dir_fd=parent).st_mode):
                return BytesIO(os.fsencode(os.readlink(name, dir_fd=parent)))
            flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
            return open(os.open(name, flags, dir_fd=parent), "rb")

    def read_bytes(self, path: str, max_bytes: int) -> bytes:
        with self.open_content(path) as file:
            return file.read(max_bytes)

    def read_version(self, path: str) -> Version:
        if (status := self.get_file_status(path)) is None:
            return None
        mode = EXECUTABLE_MODE if status.st_mode & stat.S_IXUSR else FILE_MODE
        with self.open_content(path) as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        return f"{SYMLINK_MODE if stat.S_ISLNK(status.st_mode) else mode} {digest}"

    def copy_file(self, path: str, target: Tree, target_path: str) -> None:
        """Copy the file or symlink `path` to `target_path` in `target`, where it must not exist.

        The copy has the same mtime, and the default permissions with the same executable bit.
        """
        if (status := self.get_file_status(path)) is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        with (
            self.open_content(path) as source,
            target.open_parent(target_path, create=True) as (parent, name),
        ):
            if stat.S_ISLNK(status.st_mode):
                os.symlink(source.read(), name, dir_fd=parent)
                return
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            mode = 0o777 if status.st_mode & stat.S_IXUSR else 0o666
            with open(os.open(name, flags, mode, dir_fd=parent), "wb") as file:
                shutil.copyfileobj(source, file)
            os.utime(name, ns=(status.st_atime_ns, status.st_mtime_ns), dir_fd=parent)

    def move_file(self, path: str, target_path: str) -> None:
        """Atomically rename `path` to `target_path`, creating its parents."""
        with (
            self.open_parent(path) as (parent, name),
            self.open_parent(target_path, create=True) as (target_parent, target_name),
        ):
            os.replace(name, target_name, src_dir_fd=parent, dst_dir_fd=target_parent)

    def remove_entry(self, path: str) -> None:
        """Remove `path` if it exists, with all its contents."""
        if status := self.get_status(path):
            with self.open_parent(path) as (parent, name):
                if stat.S_ISDIR(status.st_mode):
                    shutil.rmtree(name, dir_fd=parent)
                else:
                    os.unlink(name, dir_fd=parent)

    def make_directory(self, path: str) -> list[str]:
        """Create the directory `path`. Return the paths at which another entry was replaced."""
        replaced_paths = []
        for directory in (*list_parents(path), path):
            if not self.is_directory(directory):
                if self.get_status(directory):
                    replaced_paths.append(directory)
                    self.remove_entry(directory)
                with self.open_parent(directory) as (parent, name):
                    os.mkdir(name, dir_fd=parent)
        return replaced_paths

    def list_entries(self, prefix: str) -> list[os.DirEntry[str]]:
        """Return the entries whose paths start with `prefix`, which is "" or ends in a slash."""
        return list(os.scandir(f"{self.directory}/{prefix}"))

    def walk_entries(
        self, is_skipped: Callable[[str, bool], bool], start: str = ""
    ) -> Iterator[tuple[str, os.DirEntry[str]]]:
        """Yield each path under the directory `start` and its entry, parents first.

        `is_skipped(path, is_directory)` omits an entry and its contents. An unreadable directory
        counts as empty.
        """
        prefixes = [start and f"{start}/"]
        for prefix in prefixes:
            try:
                entries = self.list_entries(prefix)
            except OSError:
                continue
            for entry in entries:
                path, is_directory = prefix + entry.name, entry.is_dir(follow_symlinks=False)
                if not is_skipped(path, is_directory):
                    yield path, entry
                    if is_directory:
                        prefixes.append(f"{path}/")


class PrivateTree(Tree):
    """A tree that a sandbox writes. It restores the permissions that its owner needs to use it."""

    def open_content(self, path: str) -> BufferedReader | BytesIO:
        try:
            return super().open_content(path)
        except PermissionError:
            self._add_permissions(path, stat.S_IRUSR)
            return super().open_content(path)

    def remove_entry(self, path: str) -> None:
        try:
            super().remove_entry(path)
        except PermissionError:
            for directory in ("", *list_parents(path)):
                self._add_permissions(directory, stat.S_IRWXU)
            if self.is_directory(path):
                remove_directory(self.directory / path)
            super().remove_entry(path)

    def list_entries(self, prefix: str) -> list[os.DirEntry[str]]:
        if ~os.lstat(f"{self.directory}/{prefix}".removesuffix("/")).st_mode & stat.S_IRWXU:
            self._add_permissions(prefix.removesuffix("/"), stat.S_IRWXU)
        return super().list_entries(prefix)

    def _add_permissions(self, path: str, permissions: int) -> None:
        status = self.get_status(path) if path else self.directory.lstat()
        if status and not stat.S_ISLNK(status.st_mode):
            (self.directory / path).chmod(stat.S_IMODE(status.st_mode) | permissions)
