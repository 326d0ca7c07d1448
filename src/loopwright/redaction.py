"""Guards that mask secrets and personal data. Every built-in pattern runs in linear time."""

import re
from collections.abc import Mapping
from copy import replace
from typing import Any, cast

import msgspec

from loopwright.errors import ConfigError, check_type
from loopwright.messages import Call
from loopwright.secret_patterns import SECRET_FIELD_PATTERN, SECRET_RULES, RedactionRule

_JSON_STRING_OR_MASKED_NUMBER = re.compile(
    r'"(?:[^"\\]++|\\.)*+"|(?P<number>(?<![\d.])-?[\d.]*+\[redacted [^]"]*+\][\d.]*+)'
)


class Redactor:
    """A guard for any stage, which replaces each match with `[redacted LABEL]`.

    `masks` has a regular expression for each label. `keys` is a regular expression for the JSON
    keys whose string values are masked entirely.
    """

    def __init__(self, masks: Mapping[str, str | RedactionRule], *, keys: str = "(?!)") -> None:
        check_type("masks", masks, Mapping, "a dict of regular expressions by label")
        check_type("keys", keys, str, "a regular expression as a str")
        self._rules = {
            label: rule if isinstance(rule, RedactionRule) else RedactionRule(rule)
            for label, rule in masks.items()
        }
        try:
            self._key_pattern = re.compile(keys)
            for label, rule in self._rules.items():
                check_type(
                    f"The mask {label!r}", rule.pattern, str | re.Pattern, "a regular expression"
                )
                re.compile(rule.pattern)
        except re.error as error:
            raise ConfigError(
                f"The pattern {error.pattern!r} is not a regular expression: {error}."
            ) from None

    def __call__[T](self, value: T) -> T:
        """Return a masked copy of `value`, which is a string, a `Call` or JSON data."""
        return cast(T, self._redact_value(value))

    def _redact_value(self, value: Any, key: str = "") -> Any:
        if isinstance(value, str):
            is_secret_field = key and value and self._key_pattern.search(key)
            return "[redacted secret]" if is_secret_field else self._redact_text(value)
        if isinstance(value, Call):
            return replace(value, arguments=self(value.arguments), raw=self(value.raw))
        if isinstance(value, dict):
            return self._redact_dict(value)
        if isinstance(value, list | tuple):
            return [self._redact_value(item, key) for item in value]
        if type(value) is int and (masked_text := self(str(value))) != str(value):
            return masked_text
        return value

    def _redact_text(self, text: str) -> str:
        for label, rule in self._rules.items():
            parts, offset = [], 0
            for start, end in rule.find_spans(text):
                parts += [text[offset:start], f"[redacted {label}]"]
                offset = end
            text = "".join(parts) + text[offset:]
        return text

    def _redact_dict(self, data: dict[Any, Any]) -> dict[Any, Any]:
        masked_dict: dict[Any, Any] = {}
        for index, (key, value) in enumerate(data.items()):
            masked_key = self(key)
            unique_key = f"{masked_key} {index}" if masked_key in masked_dict else masked_key
            masked_dict[unique_key] = self._redact_value(value, str(key))
        return masked_dict


def restore_json(original_text: str, text: str) -> str | None:
    """Return the masked `text` as JSON if `original_text` was JSON, or None if it cannot be."""
    if _is_json(text) or not _is_json(original_text):
        return text
    text = _JSON_STRING_OR_MASKED_NUMBER.sub(
        lambda match: f'"{match[0]}"' if match["number"] else match[0], text
    )
    return text if _is_json(text) else None


def _is_json(text: str) -> bool:
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except msgspec.DecodeError, RecursionError:
        return False
    return True


redact_secrets = Redactor(SECRET_RULES, keys=SECRET_FIELD_PATTERN)
"""Masks API keys, tokens, private keys and passwords.

It matches keys with a well-known prefix (`sk-`, `ghp_`, `AKIA` and others), JWTs, bearer tokens,
passwords in URLs, and values assigned to names such as `password` or `API_KEY`.
"""


def _has_luhn_checksum(text: str) -> bool:
    digits = [int(digit) for digit in reversed(text) if digit.isdigit()]
    return (sum(digits[::2]) + sum(2 * value % 10 + value // 5 for value in digits[1::2])) % 10 == 0


def _has_iban_checksum(text: str) -> bool:
    text = text.replace(" ", "")
    number = "".join(str(int(character, 36)) for character in text[4:] + text[:4])
    return len(text) >= 15 and int(number) % 97 == 1


_START = r"(?:(?<![\w.+-].)|(?<=\\[nrt].))"  # Follows the first character of a match.
_END = r"(?!\w|[.-]\d)"

redact_personal_data = Redactor(
    {
        "email": RedactionRule(
            r"(?:\\[nrt]|(?<![\w.%+-])(?<!\\))(?P<masked>[\w.%+-]{1,64}+(?:'[\w.%+-]{1,64}+)?@"
            r"(?:[^\W_][\w-]{0,62}+\.){1,8}[^\W\d_]{2,24}+)(?![\w(])",
            lambda text: not re.search(r"^git@|@\dx\.", text),
            "@",
        ),
        "bank account": RedactionRule(
            rf"(?a)[A-Z]{_START}[A-Z]\d\d(?:[A-Z0-9]{{11,30}}+|(?: [A-Z0-9]{{4}}\b){{2,7}}+"
            r"(?: \d[A-Z0-9]{0,2}\b)?)\b",
            _has_iban_checksum,
        ),
        "card": RedactionRule(
            rf"(?a)[2-6]{_START}(?:(?<=3)[47]\d\d[ -]?\d{{6}}[ -]?\d{{5}}"
            rf"|\d{{3}}([ -]?)\d{{4}}\1\d{{4}}\1\d{{4}}){_END}",
            _has_luhn_checksum,
        ),
        "national id": rf"(?a)[0-8]{_START}\d\d(?<!000|666)-(?!00)\d\d-(?!0000)\d{{4}}{_END}",
        "phone": RedactionRule(
            rf"(?a)[+(2-9]{_START}(?:(?<=\+)[1-9](?:[ -]?\(?\d\)?){{7,13}}\d"
            rf"|(?<=\()[2-9]\d\d\) ?\d{{3}}[ .-]\d{{4}}|(?<=\d)\d\d([.-])\d{{3}}\1\d{{4}}){_END}",
            lambda text: not re.match(r"\+\d{4}-\d\d-\d\d", text),  # An added date in a diff.
        ),
    }
)
"""Masks email addresses, phone, card and IBAN numbers, and US social security numbers.

Phone numbers must be international or North American. Cards and IBANs need valid check digits.
"""
