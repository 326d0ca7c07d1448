"""The diff that an approver is shown, and the changes that it represents."""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from loopwright.errors import ToolError
from loopwright.messages import clean
from loopwright.toolkits._files.diff import (
    MAX_DIFF_BYTES,
    Revision,
    format_diff,
    quote_path,
)
from loopwright.toolkits._workspace.staging import Change
from loopwright.toolkits._workspace.tree import Tree, Version
from loopwright.toolkits._workspace.views import View, write_json

MAX_CHANGES = 10_000
_MAX_PREVIEW_CHARS = 2 * MAX_DIFF_BYTES
_MAX_LISTED_PATHS = 20
_HEX_TO_LETTERS = str.maketrans("0123456789abcdef", "ghjkmnpqrstvwxyz")
_TITLE_PATTERN = re.compile(r".*\(change set ([g-z-]{19})\)")


def format_paths(paths: list[str]) -> str:
    """Return the first of `paths` on one line, with the number of the others."""
    text, excess = (
        ", ".join(map(quote_path, paths[:_MAX_LISTED_PATHS])),
        len(paths) - _MAX_LISTED_PATHS,
    )
    return f"{text} and {excess} more" if excess > 0 else text


def format_skipped_paths(reasons: Mapping[str, str]) -> str:
    """Return a line for each reason in `reasons`, with the paths that it excludes."""
    paths_by_reason = defaultdict[str, list[str]](list)
    for path, reason in sorted(reasons.items()):
        paths_by_reason[reason].append(path)
    return "".join(
        f"Not applied ({reason}): {format_paths(paths)}\n"
        for reason, paths in paths_by_reason.items()
    )


def check_size(view: View, paths: list[str], max_bytes: int) -> None:
    """Raise `ToolError` if `paths` are too many to offer, or exceed `max_bytes` in `view`."""
    advice = "Delete generated files, or add them to .gitignore."
    if len(paths) > MAX_CHANGES:
        raise ToolError(
            f"{len(paths):,} files have changed, and the limit is {MAX_CHANGES:,}. {advice}"
        )
    # A sparse file or a hard link takes no space in the view, but its full size in the root.
    size = sum(status.st_size for status in map(view.tree.get_file_status, paths) if status)
    if size > max_bytes:
        raise ToolError(
            f"The changed files exceed the disk limit of {max_bytes >> 20} MB. {advice}"
        )


def create_offer(view: View, changes: list[Change], skipped_paths: Mapping[str, str]) -> str:
    """Return the preview of `changes` in `view`, with `skipped_paths`. Store what it stands for."""
    deletions = {change.old: change for change in changes if change.new is None}
    renames = {
        change: deletions.pop(change.new)
        for change in changes
        if change.old is None and change.new in deletions
    }
    renamed_changes, diffs, remaining_chars = set(renames.values()), [], _MAX_PREVIEW_CHARS
    for change in changes:
        if change not in renamed_changes:
            source = renames.get(change, change)
            old = _read_revision(view.root, source.path, source.old)
            new = _read_revision(view.tree, change.path, change.new)
            diffs.append(format_diff(old, new, remaining_chars))
            remaining_chars -= len(diffs[-1])
    offer_id = _compute_offer_id(changes)
    title = f"{len(diffs)} changed file{'s' * (len(diffs) > 1)} (change set {offer_id})\n"
    preview = clean(f"{title}{format_skipped_paths(skipped_paths)}\n{''.join(diffs)}")
    (view.directory / "offers").mkdir(exist_ok=True)
    write_json(_get_offer_path(view, offer_id), changes)
    return preview


def load_offer(view: View, preview: str) -> list[Change] | None:
    """Return the changes of `view` that `preview` shows, or None if it is from another view."""
    if not (match := _TITLE_PATTERN.match(preview)):
        raise ToolError(
            "Nothing was applied, because a guardrail masked the change set's id in the preview."
        )
    path = _get_offer_path(view, match[1])
    return [Change(*row) for row in json.loads(path.read_text())] if path.exists() else None


def _compute_offer_id(changes: list[Change]) -> str:
    """Return a digest of `changes`, which distinguishes previews that show the same text.

    It has only short groups of letters, because redactors mask numbers and long tokens.
    """
    letters = hashlib.sha256(json.dumps(changes).encode()).hexdigest().translate(_HEX_TO_LETTERS)
    return "-".join(letters[index : index + 4] for index in range(0, 16, 4))


def _get_offer_path(view: View, offer_id: str) -> Path:
    return view.directory / "offers" / f"{offer_id}.json"


def _read_revision(tree: Tree, path: str, version: Version) -> Revision | None:
    if not (version and (status := tree.get_status(path))):
        return None
    data = tree.read_bytes(path, MAX_DIFF_BYTES)
    return Revision(path, data, status.st_size, version.partition(" ")[0])
