"""The validated arguments of `workspace`."""

from dataclasses import dataclass, field
from pathlib import Path

from loopwright.toolkits._files.path_policy import PathPolicy


@dataclass(frozen=True)
class Settings:
    """The parameters of `workspace`, with sizes in bytes. `executable` is the sandbox program.

    Agents with equal settings can share a running sandbox. `policy` is built from `withhold`.
    """

    root: Path
    executable: str
    network: bool
    withhold: tuple[str, ...]
    expose: tuple[Path, ...]
    env: dict[str, str] = field(repr=False)
    timeout: float
    max_memory_bytes: int
    max_disk_bytes: int
    max_processes: int
    policy: PathPolicy = field(compare=False)
