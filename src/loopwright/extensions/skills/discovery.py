"""Find the skills under a list of directories, and collect the errors of the invalid ones."""

import os
from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path

from loopwright.errors import ConfigError
from loopwright.extensions.skills.manifest import Skill, read_skill

MAX_SEARCH_DEPTH = 3
MAX_SEARCHED_DIRECTORIES = 2000

_SKIPPED_NAMES = ("node_modules", "__pycache__", "__MACOSX")


def discover_skills(directories: Iterable[Path]) -> tuple[dict[str, Skill], list[str]]:
    """Return the valid skills under `directories`, sorted by name, and the error messages."""
    skills: dict[str, Skill] = {}
    errors: list[str] = []
    for directory in directories:
        for path in _find_manifests(directory, 0, count(1), errors):
            try:
                skill = read_skill(path)
            except (ConfigError, OSError) as error:
                cause = f"{error.strerror}." if isinstance(error, OSError) else error
                errors.append(f"Skipped {path}: {cause}")
                continue
            if (first := skills.setdefault(skill.name, skill)).directory != skill.directory:
                errors.append(f"Skipped {path}: {first.directory} has the same name.")
    return dict(sorted(skills.items())), errors


def _find_manifests(
    directory: Path, depth: int, counter: Iterator[int], errors: list[str]
) -> list[Path]:
    """Return the SKILL.md paths under `directory`, which is at `depth`, and append to `errors`.

    `counter` counts the directories of the whole search.
    """
    if next(counter) > MAX_SEARCHED_DIRECTORIES:
        raise ConfigError(
            f"The search for skills exceeded {MAX_SEARCHED_DIRECTORIES} directories at "
            f"{directory}. Pass the directory that directly contains the skills."
        )
    try:
        names = sorted(os.listdir(directory))  # SKILL.md sorts before its other spellings.
    except OSError as error:
        errors.append(f"Skipped {directory}: {error.strerror}.")
        return []
    if manifest_names := [name for name in names if name.lower() == "skill.md"]:
        return [directory / manifest_names[0]]
    paths: list[Path] = []
    child_errors: list[str] = []
    for name in names if depth < MAX_SEARCH_DEPTH else ():
        child = directory / name
        is_searchable = os.path.isdir(child) or not os.path.exists(child)  # A dangling symlink.
        if is_searchable and not name.startswith(".") and name not in _SKIPPED_NAMES:
            paths += _find_manifests(child, depth + 1, counter, child_errors)
    if paths or (depth == 0 and child_errors):
        errors += child_errors
    else:
        similar_names = [name for name in names if name.lower().startswith("skill")]
        hint = f" It contains {similar_names[0]!r}." if similar_names else ""
        errors.append(
            f"Skipped {directory}: No SKILL.md was found, to a depth of {MAX_SEARCH_DEPTH}.{hint}"
        )
    return paths
