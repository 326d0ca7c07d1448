"""The limits on the total memory, processes and disk of a sandbox, which no rlimit can express."""

import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

import psutil

from loopwright.toolkits._workspace.settings import Settings

_WRITABLE_DIRECTORIES = ("files", "tmp", "git")
_MIN_ENTRY_BYTES = 4096  # Empty files use up inodes.
_RESERVE_BYTES = 2**19
_SLOW_MEASUREMENT_SECONDS = 0.003


class Watchdog:
    """Measures the workspace in `directory` against the limits in `settings`.

    The copy of the root, whose size is `base_bytes`, does not count.
    """

    def __init__(self, settings: Settings, directory: Path, base_bytes: int) -> None:
        self._settings, self._directory, self._base_bytes = settings, directory, base_bytes
        self._is_measurement_slow = False
        self._used_bytes = (self._measure_size() or base_bytes) - base_bytes
        self._free_bytes = self._free_bytes_at_start = shutil.disk_usage(directory).free

    def _measure_size(self) -> int | None:
        start_time = time.thread_time()
        size = measure_directory(self._directory)
        self._is_measurement_slow = time.thread_time() - start_time > _SLOW_MEASUREMENT_SECONDS
        return size

    def start_operation(self) -> None:
        self._free_bytes_at_start = shutil.disk_usage(self._directory).free

    def check_processes(self, pid: int) -> str:
        """Return the limit that the descendants of `pid` exceed, or ""."""
        settings, memory_bytes = self._settings, 0
        with suppress(psutil.Error):
            processes = psutil.Process(pid).children(recursive=True)
            if len(processes) > settings.max_processes:
                return f"it exceeded the limit of {settings.max_processes} processes"
            for process in processes:
                with suppress(psutil.Error):
                    memory_bytes += process.memory_info().rss
        if memory_bytes > settings.max_memory_bytes:
            return f"it exceeded the memory limit of {settings.max_memory_bytes >> 20} MB"
        return ""

    def check_disk(self) -> str:
        """Return the disk limit if the workspace exceeds it and is still growing, or "".

        A slow measurement is made only when the file system has lost enough free space. Other
        processes can free space meanwhile, so a quick one is always made.
        """
        limit, free_bytes = self._settings.max_disk_bytes, shutil.disk_usage(self._directory).free
        previous_bytes = self._used_bytes
        estimate = previous_bytes + self._free_bytes - free_bytes
        if self._is_measurement_slow and estimate <= limit and previous_bytes <= limit:
            return ""
        size = self._measure_size()
        self._used_bytes = estimate if size is None else size - self._base_bytes
        self._free_bytes = free_bytes
        # No listing shows a file that is deleted but still open.
        has_unlisted_files = self._free_bytes_at_start - free_bytes > max(2 * limit, 2**32)
        if self._used_bytes > max(limit, previous_bytes) or has_unlisted_files:
            return f"it exceeded the disk limit of {limit >> 20} MB. Delete some files"
        return ""


def measure_directory(directory: Path) -> int | None:
    """Return the bytes that a sandbox stores in `directory`, or None if some are unreadable."""
    paths, size = [str(directory / name) for name in _WRITABLE_DIRECTORIES], 0
    for path in paths:
        try:
            for entry in os.scandir(path):
                with suppress(FileNotFoundError):
                    size += max(entry.stat(follow_symlinks=False).st_blocks * 512, _MIN_ENTRY_BYTES)
                    paths += [entry.path] * entry.is_dir(follow_symlinks=False)
        except FileNotFoundError, NotADirectoryError:
            continue
        except OSError:
            return None
    return size


def update_reserve(directory: Path) -> None:
    """Keep some disk space in a file in `directory`, and release it when the disk is full.

    After a command fills the disk, the workspace must still mount, for the model to delete files.
    """
    path = directory / "reserve"
    with suppress(OSError):
        if (free_bytes := shutil.disk_usage(directory).free) < _RESERVE_BYTES // 2:
            path.unlink()
        elif free_bytes > 2 * _RESERVE_BYTES and not path.exists():
            path.write_bytes(os.urandom(_RESERVE_BYTES))  # A file system may compress zeros.
