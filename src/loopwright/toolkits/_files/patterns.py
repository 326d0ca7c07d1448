"""Matching of relative paths against a model's glob and against .gitignore files."""

import re
from collections.abc import Callable
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize

from loopwright.errors import ToolError
from loopwright.toolkits._files.path_policy import open_file

_MAX_GITIGNORE_BYTES = 2**16
# Matching backtracks exponentially in the number of wildcards, and a repository is untrusted.
_MAX_WILDCARDS = 3
_MAX_RULE_CHARS = 1000
_RULE_SYNTAX = re.compile(r"(?!#)(?P<negation>!?+)(?P<glob>(?:\\.|[^\\])+?)(?P<slash>/?) *+")


class _Rule(NamedTuple):
    pattern: re.Pattern[str]
    is_negated: bool
    requires_directory: bool


def compile_glob(glob: str) -> Callable[[str], bool]:
    """Return a case-insensitive predicate that matches `glob` at any depth of a relative path."""
    from wcmatch.glob import BRACE, DOTGLOB, FORCEUNIX, GLOBSTAR, IGNORECASE, compile

    is_negated = glob.startswith("!")
    pattern = normalize("NFC", glob.removeprefix("!"))
    pattern = re.sub(r"\\(?![][{}() ])", "/", pattern)  # A Windows separator.
    pattern = re.sub(
        r"@\(([^()|]*\|[^()]*)\)", lambda match: f"{{{match[1].replace('|', ',')}}}", pattern
    )
    if pattern.startswith("/"):
        raise ToolError(f"glob must be a relative path, got {glob!r:.200}.")
    if "," in pattern and "{" not in pattern:  # A list of globs, or a name that has a comma.
        alternatives = [*map(str.strip, pattern.split(",")), pattern.replace(",", r"\,")]
        pattern = f"{{{','.join(alternatives)}}}"
    pattern = f"**/{pattern.removeprefix('./')}" + "**" * pattern.endswith("/")
    literal_pattern = re.sub(r"(?<!\\)\[", r"\\[", pattern)  # Web frameworks have names like [id].
    flags = BRACE | DOTGLOB | FORCEUNIX | GLOBSTAR | IGNORECASE
    try:
        matcher = compile([pattern, literal_pattern], flags=flags)
    except Exception as error:  # wcmatch does not export its exception types.
        raise ToolError(f"glob {glob!r:.200} is not valid: {error}") from None
    return lambda path: matcher.match(normalize("NFC", path)) != is_negated


def compile_gitignores(root: Path, exclude_rules: str = "") -> Callable[[str, bool], bool]:
    """Return a predicate for whether Git ignores a file or directory path relative to `root`.

    The predicate does not check the path's parents, since a scan never enters an ignored one.
    `exclude_rules` apply before the top .gitignore, as those in .git/info/exclude do.
    """

    @cache
    def load_rules(directory: str) -> list[_Rule]:
        text = f"{'' if directory else exclude_rules}\n{_read_gitignore(root / directory)}"
        lines = (line for line in text.splitlines() if len(line) <= _MAX_RULE_CHARS)
        return list(filter(None, map(_compile_rule, lines)))

    def is_ignored(path: str, is_directory: bool) -> bool:
        directory = path
        while directory:  # The last matching rule of the deepest file applies.
            directory = directory.rpartition("/")[0]
            subpath = path[len(directory) :].lstrip("/")
            for pattern, is_negated, requires_directory in reversed(load_rules(directory)):
                if (is_directory or not requires_directory) and pattern.match(subpath):
                    return not is_negated
        return False

    return is_ignored


def _read_gitignore(directory: Path) -> str:
    try:
        with open_file(directory / ".gitignore") as file:
            return (file.read(_MAX_GITIGNORE_BYTES) or b"").decode("utf-8-sig", "replace")
    except OSError:
        return ""


@lru_cache(4096)
def _compile_rule(line: str) -> _Rule | None:
    """Return the rule in `line`, or None if it is a comment, invalid or too expensive."""
    from wcmatch.glob import DOTGLOB, FORCEUNIX, GLOBSTAR, translate

    match = _RULE_SYNTAX.fullmatch(re.sub(r"\*{3,}", "**", line))
    if not match or len(re.findall(r"\*+", match["glob"].removeprefix("**/"))) > _MAX_WILDCARDS:
        return None
    glob = re.sub(r"/\*\*$", "/**/*", match["glob"])  # The contents, but not the directory itself.
    glob = glob.removeprefix("/") if "/" in glob else f"**/{glob}"
    try:
        (regex,), _ = translate(glob, flags=DOTGLOB | FORCEUNIX | GLOBSTAR)
        return _Rule(re.compile(regex), bool(match["negation"]), bool(match["slash"]))
    except ValueError, re.error:
        return None
