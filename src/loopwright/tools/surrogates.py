"""Translation of the UTF-16 surrogates in an ECMAScript pattern to code points."""

import re
from collections.abc import Iterable

type _Ranges = list[tuple[int, int]]  # Inclusive bounds.

_HIGH, _LOW = (0xD800, 0xDBFF), (0xDC00, 0xDFFF)
_SCALAR_VALUES = ((0, 0xD7FF), (0xE000, 0x10FFFF))
_SURROGATE_ESCAPE = re.compile(r"\\u\{?0*[dD][89a-fA-F][0-9a-fA-F]{2}")
_PAIR = re.compile(r"\\u([dD][89abAB][0-9a-fA-F]{2})\\u([dD][c-fC-F][0-9a-fA-F]{2})|\\.")
_CHARACTER = r"\\u\{[0-9a-fA-F]+\}|\\u[0-9a-fA-F]{4}|\\x[0-9a-fA-F]{2}"
_SET_ATOM = rf"{_CHARACTER}|\\[pP]\{{[^}}]*\}}|\\.|[^\\]"
_SET_ITEM = re.compile(rf"(?P<first>{_SET_ATOM})(?:-(?P<last>{_SET_ATOM}))?", re.DOTALL)
_TOKEN = re.compile(rf"\[(?:\\.|[^\\\]])*\]|{_CHARACTER}|\\.|\{{2\}}|\(\?<?[=!]|.", re.DOTALL)


def escape_surrogates(pattern: str) -> str:
    """Return `pattern` with an escape for each raw surrogate, which JSON cannot encode."""
    return pattern.encode(errors="backslashreplace").decode()


def translate_surrogates(pattern: str) -> str:
    r"""Return `pattern` without surrogate escapes, for an engine that matches code points.

    A pair of escapes is one code point, as with ECMAScript's `u` flag. That flag would never match
    other surrogates, as in `\uD83D[\uDE00-\uDE4F]`, so they match as they do in UTF-16.
    """
    if not _SURROGATE_ESCAPE.search(pattern):
        return pattern
    tokens = _TOKEN.findall(_PAIR.sub(_join_pair, pattern))
    output: list[str] = []
    group_highs: _Ranges = []  # The high surrogates that precede the latest group.
    index = 0
    while index < len(tokens):
        token, next_token = tokens[index], "".join(tokens[index + 1 : index + 2])
        index += 1
        if not _SURROGATE_ESCAPE.search(token):
            output.append(token)
            continue
        others, highs, lows = _parse_set(token)
        next_others, next_highs, next_lows = _parse_set(next_token)
        next_lows = [_LOW] if next_token == "." and not lows else next_lows
        # Only a low surrogate can follow a high one, whatever else the next set contains.
        is_mixed = lows and (next_others or next_highs)
        is_next_low = next_lows and not (is_mixed or next_token.startswith("[^"))
        if token.startswith("[^"):
            output.append(f"[^{others}]" if others else r"[\s\S]")
        elif others:
            output.append(_format_set(others, highs, lows))
        elif highs and (is_next_low or (lows and next_token == "{2}")):
            output.append(_format_set("", highs, next_lows or lows))
            index += 1
        elif (
            highs and not lows and next_token == "("
        ):  # The group's branches consume the character.
            output.append(f"(?={_format_set('', highs, [_LOW])})")
            group_highs += highs
        else:
            output.append(_format_set("", highs or group_highs, lows))
    return "".join(output)


def _join_pair(match: re.Match[str]) -> str:
    if not match[1]:
        return match[0]
    return _format_code_point(_combine_surrogates(int(match[1], 16), int(match[2], 16)))


def _combine_surrogates(high: int, low: int) -> int:
    return 0x10000 + ((high - _HIGH[0]) << 10) + low - _LOW[0]


def _format_code_point(code_point: int) -> str:
    return rf"\u{{{code_point:X}}}"


def _parse_code_point(atom: str) -> int | None:
    if re.fullmatch(_CHARACTER, atom):
        return int(atom[2:].strip("{}"), 16)
    return ord(atom) if len(atom) == 1 else {r"\0": 0, r"\t": 9, r"\n": 10, r"\r": 13}.get(atom)


def _parse_set(token: str) -> tuple[str, _Ranges, _Ranges]:
    """Split the set or escape `token` into its other items, and its high and low surrogates."""
    others, highs, lows = "", [], []
    body = token[1:-1].removeprefix("^") if token.startswith("[") else token
    for item in _SET_ITEM.finditer(body):
        first, last = map(_parse_code_point, (item["first"], item["last"] or item["first"]))
        if first is None or last is None or first > last:
            others += item[0]  # A class escape, or an error for the validator to report.
            continue
        highs += _intersect_range(first, last, [_HIGH])
        lows += _intersect_range(first, last, [_LOW])
        others += _format_ranges(_intersect_range(first, last, _SCALAR_VALUES))
    return others, highs, lows


def _intersect_range(first: int, last: int, bounds: Iterable[tuple[int, int]]) -> _Ranges:
    ranges = [(max(first, start), min(last, end)) for start, end in bounds]
    return [(start, end) for start, end in ranges if start <= end]


def _format_ranges(ranges: _Ranges) -> str:
    return "".join("-".join(map(_format_code_point, bounds)) for bounds in ranges)


def _format_set(others: str, highs: _Ranges, lows: _Ranges) -> str:
    """Return the set of `others`, and of each character made of one of `highs` and of `lows`."""
    ranges: _Ranges = []
    for high in sorted({high for first, last in highs for high in range(first, last + 1)}):
        for low_bounds in lows:
            first, last = (_combine_surrogates(high, low) for low in low_bounds)
            is_adjacent = ranges and ranges[-1][1] + 1 == first
            ranges.append((ranges.pop()[0] if is_adjacent else first, last))
    return f"[{others}{_format_ranges(ranges)}]" if others or ranges else r"[^\s\S]"
