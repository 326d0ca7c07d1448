"""The table of the request parameters that each family of models accepts."""

import re
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from loopwright.models.options import EFFORTS, Effort


class Family(Struct, frozen=True):
    """What the models of one family accept. The defaults describe an unknown model.

    Args:
        efforts: The accepted levels, lowest first. Empty if the model does not reason.
        sampling: When the model accepts `temperature` and `top_p`.
        reasons_by_default: Whether the model reasons if the request has no effort.
        thinking: Whether the native protocol takes a level or a token budget.
        thinking_off: The `thinking.type` that Claude takes for the effort `none`, if it needs one.
        default_max_tokens: The output limit to send, for a protocol that requires one.
        max_output_tokens: The largest accepted output limit, if it is known.
        max_temperature: The largest accepted `temperature`.
        exclusive_sampling: Whether a request may have only one of `temperature` and `top_p`.
    """

    efforts: tuple[Effort, ...] = EFFORTS
    sampling: Literal["always", "without_reasoning", "never"] = "always"
    reasons_by_default: bool = False
    thinking: Literal["level", "budget"] = "level"
    thinking_off: str = ""
    default_max_tokens: int = 16_384
    max_output_tokens: int | None = None
    max_temperature: float = 2
    exclusive_sampling: bool = False

    def select_effort(self, effort: Effort | None) -> Effort | None:
        """Return the accepted level nearest to `effort`, or None if there is none to send.

        A tie selects the lower level, but only `none` itself disables reasoning.
        """
        if effort is None:
            return None
        levels = [level for level in self.efforts if level != "none" or effort == "none"]
        index = EFFORTS.index(effort)
        return min(levels, key=lambda level: abs(EFFORTS.index(level) - index), default=None)

    def select_sampling(
        self, effort: Effort | None, temperature: float | None, top_p: float | None
    ) -> dict[str, float]:
        """Return those of `temperature` and `top_p` that are set and accepted at `effort`."""
        level = self.select_effort(effort)
        is_reasoning = level != "none" if level else self.reasons_by_default
        if self.sampling == "never" or (self.sampling == "without_reasoning" and is_reasoning):
            return {}
        fields = {}
        if temperature is not None:
            fields["temperature"] = min(temperature, self.max_temperature)
        if top_p is not None and not (fields and self.exclusive_sampling):
            fields["top_p"] = top_p
        return fields


def _list_efforts(min_effort: Effort, max_effort: Effort, *excluded: Effort) -> tuple[Effort, ...]:
    levels = EFFORTS[EFFORTS.index(min_effort) : EFFORTS.index(max_effort) + 1]
    return tuple(level for level in levels if level not in excluded)


UNKNOWN_FAMILY = Family()

_CLAUDE = r"claude-([a-z]+-)?"  # The tier, such as `opus`, may precede or follow the version.
_LOW_TO_HIGH = _list_efforts("low", "high")
_LOW_TO_MAX = _list_efforts("low", "max")
_NONE_TO_MAX = _list_efforts("none", "max", "minimal")
_CLAUDE_4 = Family(
    sampling="without_reasoning", thinking="budget", max_temperature=1, exclusive_sampling=True
)
_CLAUDE_5 = Family(_LOW_TO_MAX, "never", True, default_max_tokens=64_000, max_output_tokens=128_000)

# The first pattern that matches at the start of a word applies. In the id, each "." is read as
# "-", and a date is removed. The last row of each vendor also covers its future models.
_FAMILIES = {
    rf"{_CLAUDE}3-7": replace(_CLAUDE_4, max_output_tokens=128_000),
    rf"{_CLAUDE}[123]|claude-v[12]": replace(
        _CLAUDE_4, efforts=(), default_max_tokens=4096, max_output_tokens=8192
    ),
    r"claude-opus-4(-[01]|(?!-\d))": replace(_CLAUDE_4, max_output_tokens=32_000),
    rf"{_CLAUDE}4(-[01]|(?!-\d))": replace(_CLAUDE_4, max_output_tokens=64_000),
    rf"{_CLAUDE}4-5": replace(_CLAUDE_4, default_max_tokens=64_000, max_output_tokens=64_000),
    rf"{_CLAUDE}4-6": replace(
        _CLAUDE_4,
        efforts=_list_efforts("none", "max", "minimal", "xhigh"),
        thinking="level",
        default_max_tokens=64_000,
        max_output_tokens=128_000,
    ),
    rf"{_CLAUDE}4": replace(_CLAUDE_5, efforts=_NONE_TO_MAX, reasons_by_default=False),
    r"claude-((sonnet|opus)-5(?!-\d)|haiku-5-5)": replace(
        _CLAUDE_5, efforts=_NONE_TO_MAX, thinking_off="disabled"
    ),
    r"claude-sonnet-5-5": replace(_CLAUDE_5, efforts=_NONE_TO_MAX, thinking_off="between_tools"),
    rf"{_CLAUDE}[5-9]|claude-(fable|mythos)": _CLAUDE_5,
    r"gpt-oss": Family(_LOW_TO_HIGH, reasons_by_default=True),
    r"(chat)?gpt-([34]|5-chat)": Family(()),
    r"gpt-5-\d-chat": Family(("medium",), "never", True),
    r"gpt-5-pro": Family(("high",), "never", True),
    r"gpt-5-\d-pro": Family(_list_efforts("medium", "xhigh"), "never", True),
    r"gpt-5(-1)?-codex(?!-max)|o[134](?!\w)": Family(_LOW_TO_HIGH, "never", True),
    r"gpt-5-[12]-codex": Family(_list_efforts("low", "xhigh"), "never", True),
    r"gpt-5(?!-\d)": Family(_list_efforts("minimal", "high"), "never", True),
    r"gpt-5-1": Family(_list_efforts("none", "high", "minimal"), "without_reasoning"),
    r"gpt-5-[234]": Family(_list_efforts("none", "xhigh", "minimal"), "without_reasoning"),
    r"gpt-5-5": Family(_list_efforts("none", "xhigh", "minimal"), "without_reasoning", True),
    r"gpt-(5-6|6-(sol|luna)|6-1-terra)": Family(_NONE_TO_MAX, "without_reasoning", True),
    r"gpt-[6-9]": Family(_LOW_TO_MAX, "never", True),
    r"gemini-(1|2-0|2-5-flash-image)|gemma-?[123]": Family((), thinking="budget"),
    r"gemini-2-5-flash-lite": Family(thinking="budget"),
    r"gemini-2-5": Family(_list_efforts("minimal", "max"), "always", True, "budget"),
    r"gemini-3-pro": Family(("low", "high"), reasons_by_default=True),
    r"gemini-3-1-flash(-lite)?-image": Family(("minimal", "high"), reasons_by_default=True),
    r"gemini-nano-banana-(2-1|3)": Family(("minimal", "medium", "high"), reasons_by_default=True),
    r"gemini-4-(hydrogen|neon)": Family(_list_efforts("low", "xhigh"), reasons_by_default=True),
    r"gemini-helium": Family(_list_efforts("minimal", "xhigh"), reasons_by_default=True),
    r"gemini-": Family(_LOW_TO_HIGH, reasons_by_default=True),
    r"gemma-4": Family(("minimal", "high")),
    r"(mistral|magistral)-(medium|small)(-latest|-26|-3(?!-[012])|$)": Family(
        ("none", "high"), max_temperature=1.5
    ),
    r"mistral-large-(4|latest)": Family(_LOW_TO_HIGH, "always", True, max_temperature=1.5),
    r"(mistral|ministral|magistral|codestral|devstral|pixtral)-": Family((), max_temperature=1.5),
    # The next two rows are for other vendors' models as Mistral hosts them.
    r"^zai-glm-5$|zai-glm-(5-3|latest)|glm-5-latest": Family(
        ("low", "high", "max"), "always", True
    ),
    r"deepseek-v4-1-flash-1017": Family(("none", "low", "high", "xhigh", "max")),
    r"grok-4-[5-7](?!\d)": Family(_LOW_TO_HIGH, reasons_by_default=True),
    r"grok-4-3(?!\d)": Family(_list_efforts("none", "high", "minimal"), reasons_by_default=True),
}

# The smallest window that any provider publishes for the text models that match each pattern.
_MIN_WINDOWS = {"claude-": 144_000, r"gpt-(4o|4\.1|[5-9])|gemini-[2-9]": 128_000}


def get_min_window(model_id: str) -> int:
    """Return a lower bound on the published window of `model_id` in tokens, or 0 if unknown."""
    if not re.search(r"realtime|transcribe|tts|image|live", model_id):
        for pattern, tokens in _MIN_WINDOWS.items():
            if re.search(pattern, model_id):
                return tokens
    return 0


def find_family(model_id: str, default: str = "") -> Family:
    """Return the family of `model_id`, or else that of the id `default`, or `UNKNOWN_FAMILY`.

    The id may have a vendor's or a region's prefix, and a date or a version as its suffix.
    """
    name = re.sub(r"-20\d\d-?\d\d-?\d\d", "", model_id.lower().replace(".", "-"))
    for pattern, family in _FAMILIES.items():
        if re.search(rf"\b(?:{pattern})", name):
            return family
    return find_family(default) if default else UNKNOWN_FAMILY
