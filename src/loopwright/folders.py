"""The per-user data and cache directories."""

import os
from pathlib import Path


def get_data_path() -> Path:
    """Return `LOOPWRIGHT_HOME` or the platform's data directory, which may not exist."""
    from platformdirs import user_data_path

    override = os.environ.get("LOOPWRIGHT_HOME")
    path = Path(override).expanduser() if override else user_data_path("loopwright", False)
    return path.resolve()


def data_folder() -> Path:
    """Return the data directory, creating it with mode 0700."""
    (path := get_data_path()).mkdir(mode=0o700, parents=True, exist_ok=True)
    return path


def cache_folder() -> Path:
    """Return `LOOPWRIGHT_CACHE` or the platform's cache directory, which may not exist."""
    from platformdirs import user_cache_path

    override = os.environ.get("LOOPWRIGHT_CACHE")
    return Path(override).expanduser() if override else user_cache_path("loopwright", False)
