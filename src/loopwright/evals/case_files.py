"""Reading cases from JSON Lines, JSON and CSV files."""

import csv
import io
import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from loopwright.errors import ConfigError, check_type
from loopwright.evals.cases import Case

type _Records = Iterator[tuple[str, Iterable[tuple[str, Any]]]]
"""The location of each case in its file, and its names and values."""

_FIELD_NAMES = ("prompt", "expected", "id", "user")
_EXPECTED_ALIAS = re.compile(r"expected[ _-]?(output|answer|result|response|value)s?")
_MAX_TITLE_ROWS = 20


def read_cases(path: str | os.PathLike[str]) -> list[Case]:
    """Return the cases in the UTF-8 file at `path`. An invalid case raises `ConfigError`.

    The file is JSON Lines, a JSON array or CSV. Field names may be in any letter case, ids must be
    unique, and other fields go to `metadata`. Without `expected`, a field such as `Expected Output`
    or `expected_answer` is used. CSV may use commas, semicolons or tabs, and may have title rows.
    """
    check_type("path", path, str | os.PathLike, "a path")
    try:
        text = Path(path).read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text. Save it as CSV UTF-8, or JSON.") from None
    suffix = Path(path).suffix.lower()
    is_json = suffix in (".json", ".jsonl", ".ndjson") or (
        suffix not in (".csv", ".tsv") and text.lstrip().startswith(("{", "["))
    )
    cases = []
    try:
        for location, items in _parse_json(text) if is_json else _parse_csv(text):
            try:
                cases.append(_build_case(items))
            except ConfigError as error:
                raise ConfigError(f"{location}: {error}") from None
    except ConfigError as error:
        raise ConfigError(f"{path}, {error}") from None
    if not cases:
        raise ConfigError(f"{path} has no cases.")
    return cases


def _build_case(items: Iterable[tuple[str, Any]]) -> Case:
    fields: dict[str, Any] = {}
    metadata = {}
    for name, value in items:
        if (key := name.strip().lower()) not in _FIELD_NAMES:
            metadata[name.strip()] = value
        elif key in fields:
            raise ConfigError(f"The field {key!r} occurs twice.")
        else:
            fields[key] = None if isinstance(value, str) and not value.strip() else value
    aliases = [name for name in metadata if _EXPECTED_ALIAS.fullmatch(name.lower())]
    if aliases and "expected" not in fields:  # As mere metadata, it would let every answer pass.
        if len(aliases) > 1:
            raise ConfigError(f"Rename one of the fields {aliases} to 'expected'.")
        value = metadata[aliases[0]]
        fields["expected"] = None if isinstance(value, str) and not value.strip() else value
    if fields.get("prompt") is None:
        raise ConfigError("The field 'prompt' is missing or empty.")
    if type(fields.get("user")) is int:
        fields["user"] = str(fields["user"])
    return Case(**fields, metadata=metadata)


def _parse_json(text: str) -> _Records:
    """Yield the cases in `text`, which is a sequence of JSON objects or arrays of them."""
    decoder, index, line_number = json.JSONDecoder(), 0, 1
    while index < len(text):
        if text[index].isspace() or text[index] == "\ufeff":
            line_number += text[index] == "\n"
            index += 1
            continue
        try:
            value, end_index = decoder.raw_decode(text, index)
        except json.JSONDecodeError as error:
            location = f"line {error.lineno}, column {error.colno}"
            raise ConfigError(f"{location}: Invalid JSON: {error.msg}.") from None
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"line {line_number}: Invalid JSON: {error}.") from None
        if isinstance(value, dict):
            members = {name.strip().lower(): item for name, item in value.items()}
            value = value if "prompt" in members else members.get("cases", value)
        is_array = isinstance(value, list)
        for number, item in enumerate(value if is_array else [value], 1):
            location = f"case {number}" if is_array else f"line {line_number}"
            if not isinstance(item, dict):
                example = '{"prompt": "..."}'
                raise ConfigError(f"{location}: Expected {example}, got {item!r:.60}.")
            yield location, item.items()
        line_number += text.count("\n", index, end_index)
        index = end_index


def _parse_csv(text: str) -> _Records:
    lines = io.StringIO(text).readlines()
    header_index, delimiter = _find_header(lines)
    rows = csv.reader(lines[header_index:], delimiter=delimiter, skipinitialspace=True, strict=True)
    location = f"line {header_index + 1}"
    try:
        names = [name.strip() for name in next(rows)]
        while True:
            location = f"line {header_index + rows.line_num + 1}"
            if (row := next(rows, None)) is None:
                return
            cells = [cell.strip() for cell in row]
            if any(cells[len(names) :]):
                raise ConfigError(
                    f"{location}: The row has {len(cells)} cells, but the header has {len(names)}. "
                    f"Put a cell that contains {delimiter!r} in double quotes."
                )
            if any(cells) and cells != names:  # Concatenated exports repeat the header.
                yield location, [item for item in zip(names, cells, strict=False) if item[0]]
    except csv.Error as error:
        raise ConfigError(f"{location}: Invalid CSV: {error}.") from None


def _find_header(lines: list[str]) -> tuple[int, str]:
    """Return the index and delimiter of the first of `lines` that has the most field names."""
    best_count, header = 0, (0, ",")
    for index, line in enumerate(lines[:_MAX_TITLE_ROWS]):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True))
            names = {cell.strip().lower() for cell in cells}
            if "prompt" in names and (count := len(names.intersection(_FIELD_NAMES))) > best_count:
                # With one column, a prompt's commas are text. A spreadsheet quotes its tabs.
                best_count, header = count, (index, delimiter if len(cells) > 1 else "\t")
    if not best_count:
        first_line = "".join(lines[:1]).strip()
        raise ConfigError(f"line 1: Expected a column named 'prompt', got {first_line!r:.80}.")
    return header
