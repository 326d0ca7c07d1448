"""Conversion of a Python literal to JSON.

`ast.literal_eval` would accept text with a second reading: it joins `'it''s'` to `its`, drops what
follows a `#`, and reads `(1)` as a number.
"""

import json
import re

_MAX_CHARS = 250_000  # The conversion runs on the event loop.
_TOKEN = re.compile(
    r"""(?P<quote>'{3}|"{3}|['"])(?P<body>(?:(?!(?P=quote))[^\\]|\\.)*+)(?P<end>(?P=quote))?"""
    r"|[\w.+-]+|\S",
    re.DOTALL,
)
_STRING_TOKEN = re.compile(r'\\(?:x[0-9a-fA-F]{2}|U[0-9a-fA-F]{8}|.)|["\n\r\t]', re.DOTALL)
_JSON_TOKENS = {"True": "true", "False": "false", "None": "null", "(": "[", ")": "]"}
_CLOSING_BRACKETS = {"(": ")", "[": "]", "{": "}"}


def convert_python_literal(text: str) -> str:
    """Return the Python literal `text` as JSON, which the caller must still validate.

    Raise `ValueError` if `text` is too long or is ambiguous.
    """
    if len(text) > _MAX_CHARS:
        raise ValueError(f"the literal exceeds {_MAX_CHARS} characters")
    tokens: list[str] = []
    open_brackets: list[tuple[str, bool]] = []  # The closing bracket, and whether a comma occurred.
    for match in _TOKEN.finditer(text):
        token = match[0]
        if match["quote"]:
            if not match["end"]:
                raise ValueError("a string is not terminated")
            token = f'"{_STRING_TOKEN.sub(_convert_escape, match["body"])}"'
        elif token in _CLOSING_BRACKETS:
            open_brackets.append((_CLOSING_BRACKETS[token], False))
        elif token == "," and open_brackets:
            open_brackets[-1] = open_brackets[-1][0], True
        elif token in _CLOSING_BRACKETS.values():
            expected_bracket, has_comma = open_brackets.pop() if open_brackets else ("", False)
            if token != expected_bracket or (token == ")" and not has_comma and tokens[-1] != "["):
                raise ValueError(f"{token} closes no list, dict or tuple")
            if tokens[-1] == "," and tokens[-2] not in ("[", "{"):
                tokens.pop()
        tokens.append(_JSON_TOKENS.get(token, token))
    return " ".join(tokens)


def _convert_escape(match: re.Match[str]) -> str:
    r"""Return `match` as part of a JSON string. An unknown escape, such as `\d`, stays invalid."""
    token = match[0]
    if token == r"\/":
        raise ValueError(r"\/ has different values in Python and JSON")
    if len(token) > 2:
        return json.dumps(chr(min(int(token[2:], 16), 0x110000)))[1:-1]  # chr rejects the bound.
    return json.dumps(token[-1])[1:-1] if len(token) == 1 or token == r"\'" else token
