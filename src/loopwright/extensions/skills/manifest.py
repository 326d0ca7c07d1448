"""Read one SKILL.md, and validate it against the Agent Skills specification."""

import contextlib
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from loopwright.errors import ConfigError
from loopwright.extensions.skills.frontmatter import parse_frontmatter

MAX_MANIFEST_BYTES = 256_000

_DELIMITER = re.compile(r"---+")
_DELIMITER_LINE = re.compile(r"^---+", re.MULTILINE)
_FIELD_NAMES = ("name", "description", "license", "compatibility", "metadata", "allowed-tools")
_MAX_FIELD_CHARS = {"name": 64, "description": 1024, "compatibility": 500}


@dataclass(frozen=True)
class Skill:
    """A valid skill. `directory` is absolute, and contains no symlink."""

    name: str
    description: str
    compatibility: str
    body: str
    directory: Path


def normalize_name(name: str) -> str:
    return unicodedata.normalize("NFKC", name.strip())


def read_skill(manifest_path: Path) -> Skill:
    """Return the skill that `manifest_path` defines. Raise `ConfigError` if it is invalid."""
    text = _read_manifest(manifest_path)
    if not text.startswith("---"):
        raise ConfigError(f"Line 1 must be '---' to open the frontmatter, got {text[:20]!r}.")
    if not (delimiter := _DELIMITER.search(text, 3)):
        raise ConfigError("The frontmatter has no closing '---' line.")
    delimiter_line = _DELIMITER_LINE.search(text, 3)
    if not delimiter_line or delimiter_line.start() == delimiter.start():
        return _build_skill(text, delimiter, manifest_path.parent)
    # The reference validator ends the frontmatter at a '---' inside a line, so that part decides
    # validity. The rest is still read if it is valid, so that a description is not truncated.
    try:
        skill = _build_skill(text, delimiter, manifest_path.parent)
    except ConfigError as error:
        line_number = text.count("\n", 0, delimiter.start()) + 1
        hint = f"The '---' inside line {line_number} ends the frontmatter, so remove it."
        raise ConfigError(f"{error} {hint}") from None
    with contextlib.suppress(ConfigError):
        skill = _build_skill(text, delimiter_line, manifest_path.parent)
    return skill


def _build_skill(text: str, delimiter: re.Match[str], directory: Path) -> Skill:
    """Return the skill in `directory` whose manifest `text` has frontmatter up to `delimiter`."""
    fields = parse_frontmatter(text[3 : delimiter.start()])
    body = text[delimiter.end() :].strip().replace("\0", "\ufffd")
    for key in map(str, fields):
        if key not in _FIELD_NAMES:
            spelling = key.strip().lower().replace("_", "-")
            hint = f"The fields are {', '.join(_FIELD_NAMES)}. Move others under metadata."
            hint = f"Write it as {spelling!r}." if spelling in _FIELD_NAMES else hint
            raise ConfigError(f"Unknown field {key!r:.80}. {hint}")
    if isinstance(fields.get("name"), str):
        fields["name"] = normalize_name(fields["name"])
    name, description = _get_field(fields, "name"), _get_field(fields, "description")
    compatibility = _get_field(fields, "compatibility", is_required=False)
    _check_name(name, directory.name)
    return Skill(name, description, compatibility, body, directory.resolve())


def _read_manifest(path: Path) -> str:
    if not path.is_file():  # Opening a FIFO would block.
        raise ConfigError("It must be a regular file, or a symlink to one.")
    with path.open("rb") as file:
        data = file.read(MAX_MANIFEST_BYTES + 1)
    if len(data) > MAX_MANIFEST_BYTES:
        raise ConfigError(
            f"The file exceeds {MAX_MANIFEST_BYTES} bytes. Move details to bundled files."
        )
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(
            f"Line {line_number} is not UTF-8 (byte 0x{error.object[error.start]:02x}). "
            "Save the file as UTF-8."
        ) from None
    if "\0" in text[:2]:
        raise ConfigError("The file contains NUL bytes, as UTF-16 does. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _get_field(fields: dict[str, Any], key: str, *, is_required: bool = True) -> str:
    """Return the string `fields[key]` on one line, after validating its type and length."""
    value = fields.get(key, "")
    if not isinstance(value, str):
        raise ConfigError(f"{key} must be a string, got {type(value).__name__}.")
    if is_required and not value.strip():
        raise ConfigError(f"The required field {key} is missing or empty.")
    if len(value) > (limit := _MAX_FIELD_CHARS[key]):
        raise ConfigError(f"{key} must have at most {limit} characters, got {len(value)}.")
    return " ".join(value.split())


def _check_name(name: str, directory_name: str) -> None:
    if name != name.lower() or not all(part.isalnum() for part in name.split("-")):
        raise ConfigError(
            f"name must be lowercase letters and digits, joined by single hyphens, got {name!r}."
        )
    if name != unicodedata.normalize("NFKC", directory_name):
        raise ConfigError(f"name must equal the directory name {directory_name!r}, got {name!r}.")
