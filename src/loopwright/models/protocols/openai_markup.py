"""Detects thinking and tool calls that a server left in the text of an open model's reply."""

import json
import re

from loopwright.events import Event, TextEvent, ThinkingEvent
from loopwright.messages import Call, Text, Thinking
from loopwright.models.errors import CallAsTextError
from loopwright.models.model import Request, ToolSpec
from loopwright.models.protocols import think_tags
from loopwright.models.reply_parser import Block, ReplyParser
from loopwright.models.transport.decoding import SSEDecoder

_BRACKET = re.compile(r"[{(<\[]")  # Every form of a call has one.

_CALL_MARKER = (
    r"(?:<(?:[a-z]+[:_])?(?:tool_?calls?|tool_use|tools|function_calls?)>|<function[= ]|<invoke "
    r"|\[TOOL_(?:CALLS|REQUEST)\]|<\|(?:python_tag|tool_call\w*)\|?>|<\uff5c(?:tool▁call|DSML)"
    r"|<TOOLCALL>|<\|START_ACTION\|>|<start_function_call>|<use_(?:mcp_)?tool>"
    r"|<\|(?:action_start|tools_prefix)\|>"
    r"|to=functions\.|functools(?=\[)|Action:(?=.{1,100}\s{1,9}Action Input:))"
    r"(?! [a-z]+ [a-z])"  # A marker that is followed by words is the subject of a sentence.
)
_NAME_KEY = r"""["'](?:(?:tool_|recipient_)?name|tool|function|action)["']\s*:\s*"""
_ARGUMENTS_KEY = r"""["'](?:arguments|args|parameters|params|(?:action_|tool_)?input)["']\s*:"""
_JSON_ENVELOPE = (
    r"""(?:[\s\[{,]|["'](?:type|id|tool_calls?|tool_uses|function|function_call)["']\s*:\s*"""
    r"""(?:["'][\w-]*["'](?=\s*,))?)++"""
)
# The closing quote is optional, so that an unterminated string is scanned only once.
_STRING_LITERAL = r""""(?:[^"\\]|\\.)*+"?|'(?:[^'\\]|\\.)*+'?"""
_INTENT = r"(?i)\b(?:I(?:.ll| will| need to|.m going to| am going to)|let(?: me|.s))\b"
_EXAMPLE_PHRASE_PATTERN = (
    r"(?i)\b(?:example|e\.g|format|syntax|would|like this|looks? like|you can)\b"
)
_MAX_SCANNED_CHARS = 2000  # Of the text that precedes a call, and of the call's header.
_CALL_AS_TEXT_MESSAGE = (
    "The call was written as text, so it did not run. Make it through the tool-calling interface. "
    "If it was only an example, say so in your answer."
)


class MarkupParser(ReplyParser):
    """A mixin that turns a leading block in think tags into thinking, and rejects calls as text.

    The blocks keep the raw text until the reply ends. Only the events are split as they arrive.
    """

    _splitter: think_tags.TagSplitter | None = None

    def __init__(self, request: Request, decoder: SSEDecoder) -> None:
        super().__init__(request, decoder)
        if request.emit:
            self._splitter = think_tags.TagSplitter(request)
            self.emit = self.emit_output = self._split_event

    def _split_event(self, event: Event) -> None:
        """Emit `event`, as thinking if it is inside the tags. A tag may span several events."""
        emit, splitter = self.request.emit, self._splitter
        assert emit and splitter
        if type(event) is not TextEvent:
            emit(event)
        elif splitter.stop_char not in event.text:
            emit(ThinkingEvent(event.text))
        else:
            for section in splitter.split_fragment(event.text):
                emit(section)
            if splitter.is_done:
                self.emit = self.emit_output = emit

    def finalize_blocks(self) -> None:
        super().finalize_blocks()
        emit = self.emit = self.emit_output = self.request.emit
        if emit and self._splitter and not self._splitter.is_done:
            for section in self._splitter.split_fragment("", is_last=True):
                emit(section)
        for block in self.blocks:
            if block.kind is Text and block.fragments:
                self._extract_thinking(block)
                break
        reject_call_as_text(self)

    def _extract_thinking(self, block: Block) -> None:
        """Move the thinking at the start of `block` to a block of its own."""
        text = "".join(block.fragments)
        if think_tags.has_opening_tag(text):
            tag, thinking, answer = self._split_tagged_text(text)
        elif (
            (sections := think_tags.split_prefilled_block(text, self.request))
            and not any(map(_is_thinking, self.blocks))
            and not _is_json(text)
        ):
            tag, thinking, answer = sections
        else:
            return
        if not tag:
            return
        if thinking := thinking.lstrip():
            thinking_block = Block(Thinking)
            thinking_block.fragments, thinking_block.native = [thinking], {"tag": tag}
            self.blocks.insert(self.blocks.index(block), thinking_block)
        block.fragments = [answer.lstrip()]
        if not answer.strip():
            self.blocks.remove(block)
        self.blocks.sort(key=lambda block: block.kind is Call)  # A truncated call must stay last.

    def _split_tagged_text(self, text: str) -> tuple[str, str, str]:
        """Return the first tag, the thinking and the answer of `text`. The tag may be ""."""
        splitter = think_tags.TagSplitter(self.request)
        sections = splitter.split_fragment(text, is_last=True)
        if splitter.open_text and self.max_tokens and self.usage.output >= self.max_tokens:
            self.stop_reason = "length"  # vLLM can report a truncated response as completed.
        answer = "".join(item.text for item in sections if type(item) is TextEvent)
        if not answer and _has_final_answer(self):  # The model may have answered inside the tag.
            if splitter.open_text:
                answer = think_tags.parse_unclosed_block(splitter.open_text)
                sections = sections[:-1] if answer else sections
            elif sections and think_tags.is_ambiguous_tag(splitter.first_tag):
                answer, sections = text.lstrip(), []
            if self.emit and answer:
                self.emit(TextEvent(answer))
        thinking = "".join(item.text for item in sections if type(item) is ThinkingEvent)
        return splitter.first_tag, thinking, answer


def reject_call_as_text(parser: ReplyParser) -> None:
    """Raise `CallAsTextError` if the answer that `parser` read is a tool call written as text."""
    if not (parser.request.tools and _has_final_answer(parser)):
        return
    text = "".join(["".join(block.fragments) for block in parser.blocks if block.kind is Text])
    if _BRACKET.search(text) and _is_call_as_text(text, parser.request):
        usage = parser.usage if parser.usage.total_tokens else None
        raise CallAsTextError(_CALL_AS_TEXT_MESSAGE, kind="bad_call", billed=True, usage=usage)


def _has_final_answer(parser: ReplyParser) -> bool:
    for block in parser.blocks:
        if block.kind is Call:
            return False
    return parser.STOP_REASONS.get(parser.stop_reason) == "end"


def _is_thinking(block: Block) -> bool:
    return block.kind is Thinking and bool(block.fragments)


def _is_call_as_text(text: str, request: Request) -> bool:
    """Return whether `text` is an attempt to call a tool of `request`, and not a quotation."""
    text, names = text.strip(), [tool.name for tool in request.tools]
    if (request.output or "final_answer" in names) and _is_json(_remove_fence(text)):
        return False  # A typed output may have any fields, and is validated later.
    mentioned_names = "|".join([re.escape(name) for name in names if name in text]) or "(?!)"
    name = rf"(?:\w+\.)?(?:{mentioned_names})\b"
    if _has_marked_call(text, name) or _ends_with_bare_call(text, name):
        return True
    code = _remove_fence(text)
    return any(_is_name_with_arguments(code, tool) for tool in request.tools if tool.name in code)


def _is_name_with_arguments(code: str, tool: ToolSpec) -> bool:
    """Return whether all of `code` is the name of `tool` with JSON or XML arguments.

    An answer can have the same form, so each key must be a parameter of `tool`.
    """
    name = re.escape(tool.name)
    keys: list[str] = []
    if match := re.fullmatch(rf'(?s){name}:?\s*(\{{.*)|\{{\s*"{name}"\s*:\s*(\{{.*)\}}', code):
        arguments = match[1] or match[2]
        keys = list(json.loads(arguments)) if _is_json(arguments) else []
    elif match := re.fullmatch(rf"(?s)<{name}\b([^<>]*)(?:/>|>(.*)</{name}>)", code):
        keys = re.findall(r"""\s([\w-]+)=["']""", match[1])
        keys += re.findall(r"<([\w-]+)>", match[2] or "")
    return bool(keys) and set(keys) <= set(tool.parameters.get("properties", ()))


def _has_marked_call(text: str, name: str) -> bool:
    """Return whether `text` calls a tool matching `name` in chat template markup, outside code."""
    if text.count("```") == 2:
        text = _remove_fence(text)
    prose = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", text)
    if not (marker := re.search(_CALL_MARKER, prose)):
        return False
    preamble, header = prose[: marker.start()], prose[marker.end() :][:200]
    has_tool_name = re.search(rf"{name}|{_NAME_KEY}", header)
    if not has_tool_name or re.search(_EXAMPLE_PHRASE_PATTERN, preamble):
        return False
    return not preamble or prose.endswith(tuple(">}])")) or bool(re.search(_INTENT, preamble))


def _ends_with_bare_call(text: str, name: str) -> bool:
    """Return whether `text` is a JSON or Python call matching `name`, alone or after a preamble."""
    start_pattern = rf"(?m)(?:^|(?<=[:.] )) *(?:```|[\[{{]|(?:print\()?{name}\()"
    if not (start := re.search(start_pattern, text[:_MAX_SCANNED_CHARS])):
        return False
    preamble, code = text[: start.start()], _remove_fence(text[start.start() :].lstrip())
    if preamble and (
        re.search(_EXAMPLE_PHRASE_PATTERN, preamble) or not re.search(_INTENT, preamble)
    ):
        return False
    if code.startswith(("{", "[")) and code.endswith(("}", "]")):
        name_field = rf"""{_NAME_KEY}["']{name}["']"""
        if re.match(rf"{_JSON_ENVELOPE}{name_field}\s*,\s*{_ARGUMENTS_KEY}", code):
            return True
        if re.match(_JSON_ENVELOPE + _ARGUMENTS_KEY, code):
            return bool(re.search(rf"{name_field}[\s\]}}]+\Z", code[-_MAX_SCANNED_CHARS:]))
    if not re.match(rf"[\[\s]*(?:print\()?{name}\(", code):
        return False
    # The first argument is a keyword or a literal, which excludes a signature such as `f(city)`.
    python_call = rf"(?:print\()?{name}\(\s*+(?:(?:\w+\s*=|[\d\[{{-])[^()]*+)?\)\)?"
    code = re.sub(_STRING_LITERAL, "0", code)
    return bool(re.fullmatch(rf"\[?(?:\s*+{python_call}[,;]?)++\s*\]?", code))


def _remove_fence(text: str) -> str:
    """Return the content of `text` if it is a fenced code block, or else `text`."""
    match = re.fullmatch(r"(?s)```(?:\w*\n)?(.*)```|`(.*)`", text)
    return (match[1] or match[2] or "").strip() if match else text


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except ValueError, RecursionError:
        return False
    return True
