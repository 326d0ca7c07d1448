"""Parse a SKILL.md's frontmatter with StrictYAML, as the reference validator does."""

from typing import Any

import strictyaml
from strictyaml import exceptions

from loopwright.errors import ConfigError

MAX_FRONTMATTER_CHARS = 16_000
MAX_FRONTMATTER_LINES = 500  # StrictYAML's time is quadratic in the length of a collection.

_QUOTING_HINT = "If the value is text, enclose it in quotes."
_PROBLEMS = {
    exceptions.FlowMappingDisallowed: (
        f"flow style ([...] or {{...}}) is not allowed. Write one item per line. {_QUOTING_HINT}"
    ),
    exceptions.AnchorTokenDisallowed: f"anchors (&) are not allowed. {_QUOTING_HINT}",
    exceptions.TagTokenDisallowed: f"tags (!) are not allowed. {_QUOTING_HINT}",
    exceptions.InconsistentIndentationDisallowed: "sibling mappings must have equal indentation.",
}


def parse_frontmatter(source: str) -> dict[str, Any]:
    """Return the fields in the YAML `source`, or raise `ConfigError`. Scalars are strings."""
    if len(source) > MAX_FRONTMATTER_CHARS:
        raise ConfigError(f"The frontmatter exceeds {MAX_FRONTMATTER_CHARS} characters.")
    if source.count("\n") > MAX_FRONTMATTER_LINES:
        raise ConfigError(f"The frontmatter exceeds {MAX_FRONTMATTER_LINES} lines.")
    try:
        fields = strictyaml.load(source).data
    except RecursionError:
        raise ConfigError("The frontmatter is nested too deeply.") from None
    except Exception as error:  # StrictYAML also raises built-in exceptions for invalid input.
        raise ConfigError(_describe_error(error, source)) from None
    if not isinstance(fields, dict):
        raise ConfigError("The frontmatter must be a mapping, with lines such as 'name: value'.")
    return fields


def _describe_error(error: Exception, source: str) -> str:
    """Return the message for the `error` that StrictYAML raised for `source`."""
    mark = getattr(error, "problem_mark", None)
    if mark is None:
        if isinstance(error, AttributeError):  # StrictYAML fails to annotate its own ReaderError.
            error = error.__context__ if isinstance(error.__context__, Exception) else error
        return f"Invalid YAML: {str(error).partition('\n')[0] or type(error).__name__}."
    line = "".join(source.split("\n")[mark.line : mark.line + 1])
    hint = f" {_QUOTING_HINT}" if ": " in line else ""
    hint = " Replace the tab with spaces." if "\t" in line else hint
    if ":\xa0" in source or "\n\xa0" in source:
        hint = " Replace the no-break spaces (U+00A0) in the frontmatter with spaces."
    if isinstance(error, exceptions.DuplicateKeysDisallowed):
        hint = ""
    problem = _PROBLEMS.get(type(error)) or f"{getattr(error, 'problem', ''):.200}.{hint}"
    return f"Invalid YAML on line {mark.line + 1}, {line[:60]!r}: {problem}"
