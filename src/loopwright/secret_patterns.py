"""Patterns that match secrets, and `mask_secrets` for error and log text.

Every pattern runs in linear time, and is compiled on first use.
"""

import os
import re
import traceback
from collections.abc import Callable, Container, Iterator
from typing import NamedTuple


class RedactionRule(NamedTuple):
    """A regular expression, `pattern`, whose `masked` group, or else whole match, is masked."""

    pattern: str
    predicate: Callable[[str], object] = bool  # Takes the text to mask. False skips the match.
    substring: str = ""  # Text that every match contains. Without it, the pattern is skipped.

    def find_spans(self, text: str) -> Iterator[tuple[int, int]]:
        """Yield the start and end index of each part of `text` to mask."""
        if self.substring in text:
            for match in re.finditer(self.pattern, text):
                start, end = match.span(match.re.groupindex.get("masked", 0))
                if start < end and self.predicate(text[start:end]):
                    yield start, end


def _is_high_entropy(text: str) -> bool:
    """Return whether `text` mixes digits or cases, as keys do and slugs do not."""
    is_mixed = re.search(r"\d", text) or not (text.islower() or text.isupper())
    return bool(is_mixed) and len(set(text[-12:])) > 3


def _is_literal(text: str) -> bool:
    """Return False if `text` is a placeholder, such as `${API_KEY}` or `<password>`."""
    return not re.search(
        r"(?i)^[$%{<\[*(]|^(?:pass(?:word|wd)?|pwd|secret|token|string|none|null|true|false)$"
        r"|^your|example|x{4}|\.\.\.",
        text,
    )


def _is_secret_value(text: str) -> bool:
    """Return False if `text` is a placeholder or an identifier, as in `token = self.token`."""
    identifier = r"[A-Za-z_./:-]+|[A-Za-z_]\w{0,23}(?:\.[A-Za-z_]\w{0,23})+"
    return _is_literal(text) and not re.fullmatch(identifier, text)


_MAX_ERROR_CHARS = 2000
_KEY_FORMATS = {
    "sk-": r"[\w-]{20,}+",
    "sk_": r"(?:live|test)_\w{16,}+",
    "rk_": r"(?:live|test)_\w{16,}+",
    "whsec_": r"[\w+/=]{24,}+",
    "gh": r"[pousr]_\w{30,}+",
    "github_pat_": r"\w{30,}+",
    "glpat-": r"[\w-]{20,}+",
    "gsk_": r"[A-Za-z0-9]{40,}+",
    "xox": r"[abeprs]-[\w-]{16,}+",
    "xai-": r"[A-Za-z0-9]{40,}+",
    "AKIA": r"[A-Z0-9]{16}\b",
    "ASIA": r"[A-Z0-9]{16}\b",
    "AIza": r"[\w-]{35,}+",
    "ya29": r"\.[\w-]{30,}+",
    "hf_": r"[A-Za-z0-9]{30,}+",
    "npm_": r"[A-Za-z0-9]{36,}+",
    "pypi-": r"AgE[\w-]{40,}+",
    "SG": r"\.[\w-]{22}\.[\w-]{40,}+",
}
# A key starts at a word boundary or after a JSON escape. A leading literal keeps the search fast.
_KEY_PATTERN = "(?a)" + "|".join(
    rf"{prefix}(?:(?<!\w{prefix})|(?<=\\[nrt]{prefix})){suffix}"
    for prefix, suffix in _KEY_FORMATS.items()
)
_SECRET_NAME = (
    r"pass(?:word|wd|phrase)|secret|(?:api|access|secret|private|account)[_-]?key"
    r"|(?:access|auth|api|refresh|session|bot|bearer)[_-]?token"
)

SECRET_FIELD_PATTERN = rf"(?i)(?:{_SECRET_NAME}|^authorization)$"
"""Matches the JSON keys whose string values `redact_secrets` masks entirely."""

SECRET_RULES = {
    "private key": RedactionRule(
        r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY[A-Z ]{0,6}-----"
        r"(?=(?:\s|\\+[nr]){0,40}+(?:[\w+/]{20}|Proc-Type|Version|Comment))"
        r"(?:[\w+/=\s:,.]|\\+[nr/]|-(?!-))++(?:-----END [A-Z ]{0,40}-----)?",
        substring="-----BEGIN",
    ),
    "key": RedactionRule(_KEY_PATTERN, _is_high_entropy),
    "token": RedactionRule(
        r"(?a)eyJ(?:(?<![\w-]eyJ)|(?<=\\[nrt]eyJ))[\w-]{8,}+\.eyJ[\w-]++\.[\w-]*+", substring="eyJ"
    ),
    "URL password": RedactionRule(
        r"://[^\s:/@\"\[]{0,100}+:(?P<masked>[^\s/\"]{1,200})@", _is_literal, "://"
    ),
    "credentials": RedactionRule(
        r"(?:[Bb]earer|(?:[Aa]uthorization\\?[\"']?: ?\\?[\"']?)(?:Basic|[Tt]oken))"
        r" (?P<masked>[\w.~+/-]{12,}+=*+)",
        _is_secret_value,
    ),
    "variable": RedactionRule(
        r"(?:PASSWORD|PASSWD|SECRET|TOKEN|(?:API|ACCESS|SECRET)_?KEY)=\\?[\"']?"
        r"(?P<masked>(?<=[\"'])[^\"'\\\n]{4,}+|[^\s\"'\\]{4,}+)",
        _is_literal,
        "=",
    ),
    "password": RedactionRule(
        r"""assword(?:\\?": ?\\?"(?P<quoted>)|\ is:?\ )(?P<masked>(?(quoted)"""
        r"""(?![Pp]assword)[^"\\\n]{4,200}+|(?=\S{0,30}\d)[^\s"'\\]{6,200}+))""",
        _is_literal,
        "assword",
    ),
    "secret": RedactionRule(
        rf"(?=[PSARBpsarb])(?i:{_SECRET_NAME})\\?[\"']?[ \t]{{0,20}}+[:=][ \t]{{0,20}}+\\?[\"']?"
        r"(?P<masked>(?<=[\"'])[^\s\"'\\]{6,500}+(?=\\?[\"'])"
        r"|[^\s\"'\\()\[\]{}<>,;&`=][^\s\"'\\()\[\]{}<>,;&`]{5,500}+(?![(\[]))",
        _is_secret_value,
    ),
}
"""The rules of `redact_secrets`, by label. They skip the placeholders and names in source code."""

# Error text contains runtime values and not source code, so the following rules match more.
# "token" after a space and before a colon is usually a parser's error message.
_FIELD = (
    rf"(?=[ABCEPRSTabceprst])(?i:{_SECRET_NAME}|(?<! )token|token(?= ?=)|pwd|(?<![a-z])pass"
    r"|(?:signing|encryption|subscription)[_-]?key|authorization|cookies?|credentials?)"
)
_QUOTE = r"\\{0,7}+[\"']"  # Each level of JSON or repr() nesting adds backslashes.
_QUOTED_VALUE = rf"\[?b?(?P<quote>{_QUOTE})(?P<masked>(?:(?!(?P=quote))\\*+[^\\])*+)"
_BARE_VALUE = r"(?:[^\s&;\"'\\,)}]|[,)}](?=[^\s\"'\\,)}]))++"
_NOT_NULL = r"(?!(?i:none|null|true|false)\b|b[\"'])"
_DIAGNOSTIC = r"(?i:required|missing|invalid|incorrect|expired|empty|denied|failed|str(?:ing)?)\b"
_ERROR_TEXT_PATTERNS = (
    # JSON, repr() of a dict, keyword arguments and header tuples.
    rf"{_FIELD}(?:(?:{_QUOTE})? ?[:=] {{0,20}}+){_QUOTED_VALUE}",
    rf"\(b?{_QUOTE}[\w-]{{0,30}}?{_FIELD}{_QUOTE}, {_QUOTED_VALUE}(?=(?P=quote)\))",
    # key=value text, including libpq and ODBC connection strings.
    rf"{_FIELD} ?= ?{_NOT_NULL}(?P<masked>\{{[^{{}}]{{1,200}}+\}}|(?!=){_BARE_VALUE})",
    # "name: value" is also the form of a message, so the value has a digit or ends the line.
    rf"{_FIELD}(?:{_QUOTE})?: {{0,20}}+{_NOT_NULL}(?!{_DIAGNOSTIC}|[\[{{])"
    rf"(?=[^\s\d]{{0,40}}+\d|\S{{4,200}}+(?:[\r\n]|$))(?=\S{{4}})(?P<masked>{_BARE_VALUE})",
    r" (?i:token):? (?=[\w.-]{0,40}\d)(?P<masked>[\w.~+/=-]{16,}+)",
    # Query parameters with names that are not secret in other contexts.
    r"[?&](?i:key|auth|jwt|appid|sig|(?:x-amz-|x-goog-)?signature|session_?id|code(?==[^\s&]{16}))"
    rf"=(?P<masked>{_BARE_VALUE})",
    # HTTP headers.
    r"(?i:authorization: ?(?:bearer|basic|token|digest|negotiate|api-?key|aws4-hmac-sha256)) "
    r"(?P<masked>[^\r\n]++)",
    r"(?i:cookie): ?(?P<masked>[\w.-]{1,100}+=[^\r\n]++)",
    r"(?:Bearer|Basic) (?=[\w.~+/-]{1,40}?[\dA-Z=])(?![A-Z]?[a-z]++[A-Z][a-z]++\b)"
    r"(?P<masked>[\w.~+/-]{8,}+=*+)",
    # URL passwords with unescaped delimiters, and DSNs without a scheme.
    r"://[^\s:/\"\[]{0,100}+:(?!\d{1,5}[/?#])(?P<masked>[^\s\"]{1,200})@",
    r":(?P<masked>[^\s:]{1,200})@(?:tcp|unix)\(",
    r"://(?=[\w.-]{0,100}\d)(?P<masked>[\w.-]{16,200}+)@",
    # Command lines, as text or as the repr() of a list.
    rf"--(?:[a-z]{{1,20}}-){{0,3}}{_FIELD}{_QUOTE}, {_QUOTED_VALUE}",
    rf"--(?:[a-z]{{1,20}}-){{0,3}}{_FIELD} (?!-|{_DIAGNOSTIC}|is\b)(?P<masked>{_BARE_VALUE})",
    rf"[ '\"](?:-u|--user)(?: |{_QUOTE}, {_QUOTE})[^\s:'\"]{{1,100}}+:(?P<masked>{_BARE_VALUE})",
    # pydantic prints the field name, and then its input on the next line.
    rf"{_FIELD}\n  [^\n]{{0,200}}?input_value=(?P<masked>[^\n]{{1,200}}), input_type=",
)
_VARIABLE_PATTERN = (
    r"(?i)(?!.*_(?:FILE|PATH|DIR|URL|URI|NAME|TYPE|HEADER|ENDPOINT)$)"
    r".*(?:PASS(?:WORD|WD|PHRASE)|SECRET|APIKEY|(?:TOKEN|_KEY|_PASS|_PWD|_PAT)(?:_|$))"
)
_MIN_VARIABLE_LENGTH = 8


def mask_secrets(text: str) -> str:
    """Return `text` with each secret replaced by `[redacted LABEL]`.

    Use this for exception messages, validation errors and logged arguments. It masks the matches
    of `SECRET_RULES`, the values of secret-named fields, headers and query parameters, and the
    values of this process's secret-named environment variables. Truncate `text` afterwards, not
    before, because a truncated key may no longer match.
    """
    rules = [*SECRET_RULES.items()]
    rules += [("secret", RedactionRule(pattern)) for pattern in _ERROR_TEXT_PATTERNS]
    for value in _read_environment_secrets():
        rules.append(("secret", RedactionRule(re.escape(value), substring=value)))
    # Every rule reads the original text, so that one replacement cannot hide another match.
    spans = [
        (start, end, label)
        for label, rule in rules
        for start, end in rule.find_spans(text)
        if not text.startswith("[redacted ", start)
    ]
    parts, index = [], 0
    for start, end, label in sorted(spans, key=lambda span: span[0]):
        if start >= index:
            parts += [text[index:start], f"[redacted {label}]"]
        index = max(index, end)
    return "".join(parts) + text[index:]


def format_traceback(error: BaseException) -> str:
    """Return the traceback and message of `error` for a log, with secrets masked."""
    return mask_secrets("".join(traceback.format_exception(error)))


def mask_secret_arguments(
    text: str, arguments: object, secret_names: Container[str] = (), name: str = ""
) -> str:
    """Return `text` without the values of the secret fields in the JSON `arguments`.

    A field is secret if its `name` is typical of a secret, or is in `secret_names`.
    """
    if isinstance(arguments, dict):
        for key, value in arguments.items():
            text = mask_secret_arguments(text, value, secret_names, key)
    elif isinstance(arguments, list):
        for value in arguments:
            text = mask_secret_arguments(text, value, secret_names, name)
    elif name in secret_names or re.search(SECRET_FIELD_PATTERN, name):
        for variant in (arguments, repr(arguments)[1:-1]) if isinstance(arguments, str) else ():
            text = text.replace(variant, "[redacted secret]") if len(variant) > 3 else text
    return text


def _read_environment_secrets() -> Iterator[str]:
    """Yield the value of each secret-named variable, and its URL, JSON and repr() encodings."""
    import json  # Imported here to keep `import loopwright` fast.
    from urllib.parse import quote

    for name in os.environ:
        value = os.environ.get(name, "").strip() if re.match(_VARIABLE_PATTERN, name) else ""
        if len(value) >= _MIN_VARIABLE_LENGTH:
            url_encoded = quote(os.fsencode(value), safe="")
            yield from {value, url_encoded, json.dumps(value)[1:-1], repr(value)[1:-1]}


def format_stored_error(error: object) -> str:
    """Return the text of `error` for a journal: encodable, with secrets masked, and truncated."""
    try:
        text = str(error)
    except Exception:  # Its __str__ raised.
        return ""
    text = mask_secrets(text.encode(errors="replace").decode().replace("\0", "\ufffd"))
    return text if len(text) <= _MAX_ERROR_CHARS else f"{text[:_MAX_ERROR_CHARS]}…"
