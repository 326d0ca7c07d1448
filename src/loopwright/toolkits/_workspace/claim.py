"""The lock that keeps two processes from mounting one view."""

import os
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from loopwright.errors import ToolError


class Claim:
    """The exclusive use of the workspace in `directory`, which any process can request.

    A sandbox outlives its run, but the session's next run may be in another process.
    """

    def __init__(self, directory: Path) -> None:
        self._token_path, self._token = directory / "owner", os.urandom(16)
        self._token_path.write_bytes(self._token)
        self._lock = FileLock(directory / "lock", thread_local=False)
        with suppress(Timeout):
            self._lock.acquire(timeout=10, poll_interval=0.02)
        if not self._lock.is_locked:  # A chained timeout would make the call's outcome unknown.
            raise ToolError("Not run: another process has the workspace, and does not respond.")

    def is_revoked(self) -> bool:
        """Return whether another claim is waiting, or the workspace has been deleted."""
        with suppress(OSError):
            return self._token_path.read_bytes() != self._token
        return True

    def release(self) -> None:
        self._lock.release()
