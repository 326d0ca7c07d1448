"""Masking of the credentials in option values. A masked value keeps its syntax."""

import re
from typing import Any

from loopwright.redaction import redact_secrets

_MASK = "REDACTED"
# A gateway can take its key in a header of any name, so only these headers keep their values.
_PUBLIC_HEADER_PATTERN = (
    r"(?i)accept(-.+)?|content-type|user-agent|(http-)?referer|x-title"
    r"|(anthropic|openai)-(beta|version|organization|project)"
)
_SECRET_NAME_PATTERN = (
    r"(?i)(?!sslkey$|prompt_cache_key$)"
    r".*(pass(word|wd|phrase)s?|pwd|secrets?|token|key|api.?keys|sig|signature|auth|authorization"
    r"|jwt|credentials?)|code|(.*[_-])?pass"
)


def mask_url(url: str) -> str:
    """Return `url` without its password and secret parameters. An HTTP user may be a token."""
    url = re.sub(r"^(\s*[\w+]+://[^:/?]*:)(?!\d+[/?]).+(?=@)", rf"\1{_MASK}", url)
    url = re.sub(rf"(?i)^(\s*https?://)[^:/?]+(?=(:({_MASK})?)?@)", rf"\1{_MASK}", url)
    url = re.sub(r"(?<=[?&])([^=&]+)=[^&]+", _mask_parameter, url)
    # A key may also be a segment of the path.
    return re.sub(r"[^/?&=:@]+", lambda match: _mask_text(match[0]), url)


def mask_json(value: Any, name: str) -> Any:
    """Return the JSON `value` of the field `name` without its credentials."""
    if isinstance(value, dict) and name == "headers":
        return {
            key: item if not item or re.fullmatch(_PUBLIC_HEADER_PATTERN, key) else _MASK
            for key, item in value.items()
        }
    if isinstance(value, dict):
        return {key: mask_json(item, key) for key, item in value.items()}
    if isinstance(value, list):
        return [mask_json(item, name) for item in value]
    if not (isinstance(value, str) and value):
        return value
    if name == "headers" or re.fullmatch(_SECRET_NAME_PATTERN, name):
        return _MASK
    return mask_url(value) if re.match(r"\s*[\w+]+://", value) else _mask_text(value)


def _mask_parameter(match: re.Match[str]) -> str:
    return f"{match[1]}={_MASK}" if re.fullmatch(_SECRET_NAME_PATTERN, match[1]) else match[0]


def _mask_text(text: str) -> str:
    return text if redact_secrets(text) == text else _MASK
