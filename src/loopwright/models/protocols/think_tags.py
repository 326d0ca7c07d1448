"""Splits an open model's text into thinking and answer, by the tags of its chat template."""

import re

from loopwright.events import TextEvent, ThinkingEvent
from loopwright.messages import Prompt
from loopwright.models.model import Request

type Section = TextEvent | ThinkingEvent

# A prompt may also ask for one of these tags, as a part of the answer.
_AMBIGUOUS_TAGS = {
    f"<{name}>": f"</{name}>"
    for word in ("think", "thinking", "thought", "reasoning")
    for name in (word, word.title(), word.upper())
    if name != "think"
}
_ANSWER_TAGS = {
    "<|begin_of_solution|>": "<|end_of_solution|>",
    "<|START_RESPONSE|>": "<|END_RESPONSE|>",
}
_CLOSING_TAGS = {
    "<think>": "</think>",
    "<seed:think>": "</seed:think>",
    "<mm:think>": "</mm:think>",
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<|inner_prefix|>": "<|inner_suffix|>",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<|channel>thought": "<channel|>",
    "<|channel|>analysis<|message|>": "<|end|><|start|>assistant<|channel|>final<|message|>",
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
    **_AMBIGUOUS_TAGS,
    **_ANSWER_TAGS,
}
_PREFILLED_TAGS = ("<think>", "<thought>", "<|inner_prefix|>")  # A template may end with one.
_TAG_PREFIXES = {tag[:length] for tag in _CLOSING_TAGS for length in range(len(tag))}
_OPENING_TAG = re.compile(rf"\s*+({'|'.join(map(re.escape, _CLOSING_TAGS))})")
_MAX_BUFFERED_CHARS = 100


class TagSplitter:
    """Splits the text of a reply to `request`, in fragments of any size, at its leading tags.

    Attributes:
        first_tag: The opening tag of the first block, or "".
        stop_char: If set, a fragment without this character is thinking and needs no splitting.
        is_done: Whether all further text is the answer and needs no splitting.
        open_text: The unclosed block of thinking in the latest fragment, with its opening tag.
    """

    first_tag = stop_char = open_text = ""
    is_done = False
    _buffer = _tag = ""  # Text that may be the start of a tag, and the tag of the open block.
    _last_section_type: type[Section] | None = None

    def __init__(self, request: Request) -> None:
        self._request = request

    def split_fragment(self, fragment: str, *, is_last: bool = False) -> list[Section]:
        """Return the sections of `fragment`. Unless `is_last`, a partial tag is buffered."""
        text, self._buffer, self.stop_char = self._buffer + fragment, "", ""
        sections: list[Section] = []
        index = block_index = 0
        while True:
            if not self._tag:
                if not (match := self._match_opening_tag(text, index)):
                    break
                self._tag, block_index, index = match[1], match.start(1), match.end()
                self.first_tag = self.first_tag or self._tag
            closing_tag = _CLOSING_TAGS[self._tag]
            if (end_index := text.find(closing_tag, index)) < 0:
                self.open_text = "" if self._tag in _ANSWER_TAGS else text[block_index:]
                return sections + self._split_open_block(text[index:], is_last)
            content = text[index:end_index]
            sections += self._build_sections(
                content.rstrip() if self._tag in _ANSWER_TAGS else content
            )
            self._tag, index = "", end_index + len(closing_tag)
        text = text[index:]
        if not is_last and len(text) <= _MAX_BUFFERED_CHARS and text.lstrip() in _TAG_PREFIXES:
            self._buffer = text
        elif text.strip() or not self.first_tag:
            self.is_done = True
            sections += self._build_sections(text)
        return sections

    def _match_opening_tag(self, text: str, index: int) -> re.Match[str] | None:
        match = _OPENING_TAG.match(text, index)
        is_new_tag = match and match[1] != self.first_tag
        return None if match and is_new_tag and _is_requested(match[1], self._request) else match

    def _split_open_block(self, content: str, is_last: bool) -> list[Section]:
        """Return the section for `content`, without a suffix that may start the closing tag."""
        closing_tag, end_index = _CLOSING_TAGS[self._tag], len(content)
        for index in () if is_last else range(max(end_index - len(closing_tag), 0), end_index):
            if closing_tag.startswith(content[index:]):
                end_index = index
                break
        if self._tag in _ANSWER_TAGS:  # Whitespace before the closing tag is not in the answer.
            end_index = max(len(content[:end_index].rstrip()), end_index - _MAX_BUFFERED_CHARS)
        self._buffer = content[end_index:]
        sections = self._build_sections(content[:end_index])
        is_thinking = self._last_section_type is ThinkingEvent and self._tag not in _ANSWER_TAGS
        self.stop_char = closing_tag[0] if is_thinking and not self._buffer else ""
        return sections

    def _build_sections(self, text: str) -> list[Section]:
        section_type = ThinkingEvent if self._tag and self._tag not in _ANSWER_TAGS else TextEvent
        if self.first_tag and section_type is not self._last_section_type:
            text = text.lstrip()
        if not text:
            return []
        self._last_section_type = section_type
        return [section_type(text)]


def has_opening_tag(text: str) -> bool:
    """Return whether `text` starts with an opening tag."""
    return _OPENING_TAG.match(text) is not None


def is_ambiguous_tag(tag: str) -> bool:
    """Return whether the opening `tag` is an ordinary word, which an answer may also start with."""
    return tag in _AMBIGUOUS_TAGS


def parse_unclosed_block(text: str) -> str:
    """Return the answer in `text`, which starts with an opening tag that is never closed."""
    content = _OPENING_TAG.split(text, maxsplit=1)[-1]
    is_quoted = re.match(" [a-z]", content)  # The tag is the subject of a sentence.
    return text if is_quoted else content.lstrip()


def split_prefilled_block(text: str, request: Request) -> tuple[str, str, str] | None:
    """Return the opening tag that the chat template supplied, and the thinking and rest of `text`.

    Return None if `text` has no closing tag, or only quotes one, or `request` asks for the tag.
    """
    for tag in _PREFILLED_TAGS:
        if _CLOSING_TAGS[tag] not in text or _is_requested(tag, request):
            continue
        # It ends a line or a sentence, or has no space, quote or operator next to it.
        closing_tag = re.escape(_CLOSING_TAGS[tag])
        if match := re.search(
            rf"(?<![ =]){closing_tag}\n"
            rf"""|(?:(?<![ `'"(\[=*/|])|(?<=[.!?] )){closing_tag}(?![`'"])""",
            text,
        ):
            thinking = text[: match.start()]
            is_in_code = thinking.count("```") % 2 or thinking.rpartition("\n")[2].count("`") % 2
            if not (is_in_code or tag[:-1] in thinking or thinking.rstrip().endswith(":")):
                return tag, thinking, text[match.end() :]
    return None


def format_thinking(text: str, tag: str) -> str:
    """Return `text` in the opening `tag` and its closing tag, as the model wrote it."""
    return f"{tag}\n{text}{_CLOSING_TAGS[tag]}\n\n"


def _is_requested(tag: str, request: Request) -> bool:
    """Return whether `tag` is ambiguous, and the instructions or a prompt of `request` name it."""
    if tag not in _AMBIGUOUS_TAGS:
        return False
    name = tag[1:-1].lower()
    pattern = re.compile(rf"{name}(?:>|\W{{1,2}}(?:xml )?(?:tag|element)s?\b)")
    prompts = (message.text for message in request.messages if isinstance(message, Prompt))
    return any(pattern.search(text.lower()) for text in (request.instructions, *prompts))
