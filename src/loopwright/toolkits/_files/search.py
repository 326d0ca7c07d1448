"""Directory listing and regular expression search, with size and time limits."""

import codecs
import json
import os
import posixpath
import re
import stat
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import accumulate, islice
from pathlib import Path
from unicodedata import normalize

from loopwright.binary import SAMPLE_SIZE, is_binary
from loopwright.errors import ToolError
from loopwright.toolkits._files.path_policy import SKIPPED_DIRECTORIES, Entry, PathPolicy
from loopwright.toolkits._files.patterns import compile_gitignores, compile_glob

_MAX_ENTRIES = 300
_MAX_MATCHES = 100
_MAX_PATTERN_CHARS = 2000
_MAX_FILE_BYTES = 50 * 2**20
_GREP_SCRIPT = str(Path(__file__).with_name("grep.py"))


def list_directory(policy: PathPolicy, path: str, glob: str, timeout: float, is_exact: bool) -> str:
    """List `path`. If `is_exact`, return all the names and nothing else, or raise `ToolError`."""
    start_path = policy.resolve_path(path)
    if not stat.S_ISDIR(start_path.stat().st_mode):
        return policy.get_relative_path(start_path)
    entries = _find_entries(policy, start_path, glob, timeout, include_ignored=True)
    names = [
        policy.get_relative_path(entry.path) + "/" * entry.is_dir()
        for entry in islice(entries, _MAX_ENTRIES + 1)
    ]
    if is_exact and len(names) > _MAX_ENTRIES:
        raise ToolError(f"There are over {_MAX_ENTRIES} entries. Pass a subdirectory or a glob.")
    lines = sorted(names[:_MAX_ENTRIES])
    if len(names) > _MAX_ENTRIES:
        footer = f"[Only the {_MAX_ENTRIES} shallowest entries. Pass a subdirectory or a glob.]"
        lines.append(footer)
    return "\n".join(lines) or ("" if is_exact else "No files.")


def search_text(
    policy: PathPolicy,
    pattern: str,
    path: str,
    glob: str,
    ignore_case: bool,
    timeout: float,
    is_exact: bool,
) -> str:
    if len(pattern) > _MAX_PATTERN_CHARS:
        raise ToolError(f"pattern exceeds the limit of {_MAX_PATTERN_CHARS} characters.")
    pattern = normalize("NFC", pattern)  # The script normalizes each file likewise.
    try:
        re.compile(pattern)
    except (re.error, RecursionError, OverflowError) as error:
        raise ToolError(f"pattern is not a valid regular expression: {error}.") from None
    start_path = policy.resolve_path(path)
    paths: Iterable[str]
    if stat.S_ISDIR(start_path.stat().st_mode):
        entries = _find_entries(policy, start_path, glob, timeout, include_ignored=False)
        paths = (entry.path for entry in entries)
    else:
        paths = [str(policy.resolve_file(path))]
    files, skipped_notes = _select_text_files(policy, paths)
    request = {
        "pattern": pattern,
        "ignore_case": ignore_case,
        "files": files,
        "max_matches": _MAX_MATCHES + 1,
        "timeout": timeout,
    }
    process = subprocess.run(
        [sys.executable, "-I", "-S", _GREP_SCRIPT],
        input=json.dumps(request).encode(),
        capture_output=True,
        timeout=timeout + 30,
    )
    records = [json.loads(line) for line in process.stdout.split(b"\n")[:-1]]
    lines = [record for record in records if isinstance(record, str)]
    skipped_notes += [record["skipped"] for record in records if isinstance(record, dict)]
    if len(lines) > _MAX_MATCHES:
        if is_exact:
            raise ToolError(f"There are over {_MAX_MATCHES} matches. Narrow the search.")
        lines[_MAX_MATCHES:] = [f"[Only the first {_MAX_MATCHES} matches. Narrow the search.]"]
    if process.returncode:
        message = f"The search timed out after {timeout:g} s. Simplify pattern or narrow path."
        raise ToolError("\n".join([*lines, message]))
    if skipped_notes:
        lines.append(f"[Not searched: {', '.join(skipped_notes):.1000}]")
    return "\n".join(lines) or ("" if is_exact else "No matches.")


def _select_text_files(
    policy: PathPolicy, paths: Iterable[str]
) -> tuple[list[tuple[str, str]], list[str]]:
    """Return each searchable file in `paths` with its path in `policy`, and notes on skips."""
    is_secret_link, files, skipped_notes = policy.build_link_check(), [], []
    for path in paths:
        with suppress(OSError):
            file_stat, name = os.stat(path), policy.get_relative_path(path)
            if not stat.S_ISREG(file_stat.st_mode) or is_secret_link(file_stat):
                continue
            with open(path, "rb", buffering=0) as file:
                sample = file.read(SAMPLE_SIZE)
            if file_stat.st_size > _MAX_FILE_BYTES:
                skipped_notes.append(f"{name} (over {_MAX_FILE_BYTES >> 20} MB)")
            elif not is_binary(sample):
                files.append((path, name))
            elif sample.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                skipped_notes.append(f"{name} (UTF-16 or UTF-32)")
    return files, skipped_notes


def _find_entries(
    policy: PathPolicy, start_path: Path, glob: str, timeout: float, *, include_ignored: bool
) -> Iterator[Entry]:
    """Yield entries under `start_path` that `policy` allows and `glob` matches, in `timeout`.

    Ignored entries are included if `include_ignored` is true or `start_path` itself is ignored.
    """
    matches_glob, deadline = compile_glob(glob) if glob else None, time.monotonic() + timeout
    matches_gitignore = compile_gitignores(policy.root)
    parts = start_path.relative_to(policy.root).parts
    is_start_ignored = not SKIPPED_DIRECTORIES.isdisjoint(parts) or any(
        matches_gitignore(directory, True) for directory in accumulate(parts, posixpath.join)
    )

    def is_ignored(entry: Entry) -> bool:
        path = policy.get_relative_path(entry.path)
        return not is_start_ignored and matches_gitignore(path, entry.is_dir())

    for entry in policy.walk_allowed(start_path, is_ignored):
        if time.monotonic() > deadline:
            raise ToolError(f"The directory scan timed out after {timeout:g} s. Narrow path.")
        is_match = not matches_glob or matches_glob(policy.get_relative_path(entry.path))
        if is_match and (include_ignored or not is_ignored(entry)):
            yield entry
