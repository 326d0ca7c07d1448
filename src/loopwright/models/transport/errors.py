"""Converts each provider's error format to a `ModelError`."""

import contextlib
import re
import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple

from loopwright.models.errors import ErrorKind, ModelError
from loopwright.models.transport.decoding import UNTYPED_DECODER, SSEDecoder, decode_json

_OVERFLOW_PATTERN = (
    r"context[ _-]?(length|window|size|limit)|(prompt|input) (is )?too (long|large)"
    r"|maximum prompt length|input token count.{0,40} exceeds|reduce the length of the"
    r"|exceeded model token limit|request_too_large"
    r"|too many (input |total text )?(tokens|bytes)(?!, please wait| per )"  # No rate limit.
    r"|maximum model length|input tokens exceed|input length.{0,40} exceeds|prompt exceeds max"
    r"|range of input length|`inputs` tokens \+|number of input tokens.{0,60} exceed"
    r"|input token count is \d+ but|prompt token count.{0,40} exceeds"
    r"|no user query found in messages"  # Ollama has truncated the history to fit its window.
)
_THINKING_PATTERN = (
    r"bound to a different conversation|invalid `?(signature|data)`? in `?(redacted_)?thinking"
    r"|thinking`? blocks.{0,60} cannot be modified|encrypted content.{0,200} could not be verified"
    r"|(corrupted|invalid) thought.signature|thought.signature is (not |in)valid"
    r"|without its required '?(reasoning|following)'? item"
)
_KINDS_BY_MESSAGE: dict[str, ErrorKind] = {
    r"error parsing tool call|failed to parse tool call": "bad_call",
    _THINKING_PATTERN: "bad_thinking",
    _OVERFLOW_PATTERN: "overflow",
}
# Bedrock's daily quota, and a request above OpenAI's whole quota, have a rate limit's error code.
_PERMANENT_RATE_LIMIT_PATTERN = r"too many tokens per day|output tokens must be reduced"
_DELAY_PATTERN = r"(?:try again in|retry after|retry in) ((?:[\d.]+ ?(?:ms|[hms]))+)"
_SECONDS_BY_UNIT = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}


class _ErrorClass(NamedTuple):
    status: int  # The equivalent HTTP status, for an error inside a 200 response.
    kind: ErrorKind | None = "other"  # None if it depends on the message.
    is_permanent: bool = True


# The first pattern that matches an error's type, code or status name applies.
_CLASSES_BY_LABEL = {
    r"misalignment_policy_violation|bio_policy|cyber_policy": _ErrorClass(403, "refusal"),
    r"insufficient_quota|billing_hard_limit|spend_limit|usage_limit|perday": _ErrorClass(429),
    r"exceeded_current_quota": _ErrorClass(429),  # Moonshot's exhausted balance.
    r"billing_error|billing_not_active|credit_balance": _ErrorClass(402),
    r"tool_use_failed": _ErrorClass(400, "bad_call"),
    r"invalid_encrypted_content": _ErrorClass(400, "bad_thinking"),
    r"context_length_exceeded|exceed_context_size": _ErrorClass(400, "overflow"),
    r"request_too_large": _ErrorClass(413, "overflow"),
    r"rate_limit|throttling|too_many_requests|resource_exhausted": _ErrorClass(429, "other", False),
    r"authentication_error|invalid_api_key": _ErrorClass(401),
    r"permission_error|accessdenied": _ErrorClass(403),
    r"not_found_error|model_not_found": _ErrorClass(404),
    r"(\b|_)image(\b|_)|data_residency_mismatch|content_filter|content_policy": _ErrorClass(400),
    r"invalid_request|invalid_prompt|validationexception": _ErrorClass(400, None),
}


def parse_error_response(status: int, headers: Mapping[str, str], body: bytes) -> ModelError:
    """Return the error for a response with `headers`, `body` and a `status` that is not 2xx."""
    if 300 <= status < 400:
        redirect_url = headers.get("location", "").partition("?")[0]
        message = (
            f"The redirect to {redirect_url} was not followed. If it is correct, change base_url."
        )
        return ModelError(message, status=status)
    try:
        decoder = SSEDecoder()  # Some servers send the error as an event stream.
        data = decode_json(UNTYPED_DECODER, [*decoder.feed_data(body), *decoder.flush_buffer()][0])
    except ValueError, IndexError, RecursionError:
        data = body.decode(errors="replace")
        if title := re.search(r"<title>([^<]+)", data):  # A gateway's error page.
            data = title[1]
    if error_type := headers.get("x-amzn-errortype"):
        data = {"type": error_type, "error": data}
    error = parse_error(data, status)
    error.retry_after = _parse_retry_after(headers) or error.retry_after
    if (should_retry := headers.get("x-should-retry")) in ("true", "false"):
        error.retryable = should_retry == "true"
    return error


def parse_error(data: Any, status: int = 200) -> ModelError:
    """Return the error in the decoded JSON `data`. `status` is 200 for an error inside a reply."""
    message, labels, code, retry_after = "", "", status, None
    for _ in range(6):  # Each level may add a label; the innermost message is the most specific.
        if isinstance(data, list) and data:
            data = data[0]
        if not isinstance(data, dict):
            message = data if isinstance(data, str) and data else message
            break
        for key in ("type", "code", "status", "status_code"):
            label = data.get(key)
            if isinstance(label, str):
                labels += f" {label}"
            is_scalar = type(label) in (str, int)
            if status == 200 and is_scalar and re.fullmatch(r"[45]\d\d", f"{label}"):
                code = int(f"{label}")
        if details := data.get("details"):
            detail_labels, delay = _parse_details(details)
            labels, retry_after = labels + detail_labels, delay or retry_after
        text = data.get("message") or data.get("Message") or data.get("msg")
        if isinstance(text, str):
            message = text
            match data.get("metadata"):
                case {"raw": str(upstream_message)}:  # OpenRouter quotes the upstream error.
                    message += f": {upstream_message}"
            if isinstance(data.get("loc"), list):  # The field that a FastAPI server rejected.
                message = f"{'.'.join(map(str, data['loc']))}: {message}"
            if isinstance(data.get("error"), str) and data["error"] not in message:
                message = f"{data['error']}: {message}"
            if not isinstance(data.get("error"), dict):
                break
        data = data.get("error") or data.get("detail") or data.get("errors") or text
    message = message.strip() or labels.strip() or "The server returned no error message."
    text = message[:2000].lower()
    code, kind, is_permanent = _classify_error(code, labels[:2000].lower(), text)
    if code == 429:
        is_permanent |= bool(re.search(_PERMANENT_RATE_LIMIT_PATTERN, text))
        if not retry_after and (match := re.search(_DELAY_PATTERN, text)):
            retry_after = _parse_duration(match[1])
    is_transient = code in (200, 408, 409, 429) or code >= 500
    return ModelError(
        message,
        status=code if code < 500 else status,
        retryable=is_transient and kind == "other" and not is_permanent,
        retry_after=retry_after,
        kind=kind,
        billed=status == 200 or kind == "bad_call",
    )


def _classify_error(status: int, labels: str, message: str) -> tuple[int, ErrorKind, bool]:
    """Return the fields of an `_ErrorClass`. `labels` and `status` override `message`."""
    matches = (value for key, value in _CLASSES_BY_LABEL.items() if re.search(key, labels))
    label_status, kind, is_permanent = next(matches, _ErrorClass(status, None, False))
    if status == 413:  # Groq labels a request that can never fit its quota as a rate limit.
        return 413, "overflow", True
    if status == 200 or (status, label_status) == (400, 429):  # AWS throttles with 400 too.
        status = label_status
    elif kind is None:  # Gateways attach a generic label to transient statuses too.
        is_permanent = False
    if kind is None and status not in (401, 403, 429):
        text = f"{labels} {message}"
        kind = next((kind for key, kind in _KINDS_BY_MESSAGE.items() if re.search(key, text)), None)
    return status, kind or "other", is_permanent


def _parse_details(details: Any) -> tuple[str, float | None]:
    """Return the labels and the retry delay in the `details` of an Anthropic or Google error."""
    labels, delay = "", None
    for detail in details if isinstance(details, list) else [details]:
        match detail:
            case {"error_code": str(code)}:
                labels += f" {code}"
            case {"violations": list(items)}:
                labels += "".join(f" {v.get('quotaId', '')}" for v in items if isinstance(v, dict))
            case {"retryDelay": str(duration)}:
                delay = _parse_duration(duration)
    return labels, delay


def _parse_duration(text: str) -> float | None:
    """Return the seconds in `text`, a duration such as "1m2.5s"."""
    terms = re.findall(r"(-?[\d.]+) ?(ms|[hms])", text[:50])
    with contextlib.suppress(ValueError):
        return _clamp_delay(sum(float(count) * _SECONDS_BY_UNIT[unit] for count, unit in terms))
    return None


def _parse_retry_after(headers: Mapping[str, str]) -> float | None:
    with contextlib.suppress(KeyError, ValueError):
        return _clamp_delay(float(headers["retry-after-ms"]) / 1000)
    with contextlib.suppress(KeyError, ValueError):
        return _clamp_delay(float(headers["retry-after"]))
    with contextlib.suppress(KeyError, ValueError, OverflowError):
        return _clamp_delay(parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return None


def _clamp_delay(seconds: float) -> float | None:
    return min(seconds, 86400.0) if seconds > 0 else None
