"""Directories on this machine that belong to a session, and are removed with it."""

import hashlib
import os
import stat
import threading
import weakref
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from loopwright.folders import get_data_path
from loopwright.journal.database import Database, Transaction, batch_parameters
from loopwright.threads import in_thread

_temp_directories = weakref.WeakKeyDictionary[Database, Path]()
_lock = threading.Lock()


def read_directory_names(tx: Transaction, sessions: Iterable[str]) -> list[str]:
    """Return the names of the directories of `sessions` in `tx`.

    A name includes the creation time, because other stores may use the same session id.
    """
    sql = "SELECT id, created FROM lw_sessions WHERE id IN ({})"
    return [
        hashlib.sha256(f"{session}\0{created:.3f}".encode()).hexdigest()[:32]
        for placeholders, ids in batch_parameters(sessions)
        for session, created in tx.execute(sql.format(placeholders), ids).fetchall()
    ]


async def create_session_directory(database: Database, session: str) -> Path:
    """Return the directory of the existing `session` in `database`, creating it if necessary."""
    [name] = await database.read(lambda tx: read_directory_names(tx, [session]))
    return await in_thread(_create_directory, database, name)


def _create_directory(database: Database, name: str) -> Path:
    with _lock:
        if database.durable:
            (parent := get_data_path()).mkdir(mode=0o700, parents=True, exist_ok=True)
            (parent := parent / "sessions").mkdir(mode=0o700, exist_ok=True)
        elif database in _temp_directories:
            parent = _temp_directories[database]
        else:
            import tempfile  # With shutil, it takes 5 ms to import, and most programs need neither.

            parent = _temp_directories[database] = Path(tempfile.mkdtemp(prefix="loopwright-"))
            weakref.finalize(database, _remove_temp_directory, parent, os.getpid())
    (parent / name).mkdir(mode=0o700, exist_ok=True)
    return (parent / name).resolve()


def _remove_temp_directory(path: Path, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # A forked child also runs the finalizer when it exits.
        with suppress(OSError):
            remove_directory(path)


async def remove_session_directories(database: Database, names: list[str]) -> None:
    """Remove the directories called `names`, whose sessions `database` has deleted."""
    parent = get_data_path() / "sessions" if database.durable else _temp_directories.get(database)
    if parent and names:
        await in_thread(_remove_directories, parent, names)


def _remove_directories(parent: Path, names: list[str]) -> None:
    for name in names:
        remove_directory(parent / name)


def remove_directory(path: Path) -> None:
    """Remove the directory `path` if it exists, whatever the permissions of those in it."""
    directories = [str(path)]
    for directory in directories:
        with suppress(OSError):
            os.chmod(directory, stat.S_IRWXU)
            entries = os.scandir(directory)
            directories += [entry.path for entry in entries if entry.is_dir(follow_symlinks=False)]
    import shutil

    with suppress(FileNotFoundError):
        shutil.rmtree(path)
