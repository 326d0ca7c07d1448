"""A model that returns predefined replies."""

import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from loopwright.budget import request_bytes, weigh
from loopwright.content import content_of
from loopwright.errors import ConfigError, check_count, check_type
from loopwright.events import TextEvent
from loopwright.messages import FINAL_ANSWER, Call, Reply, Text, Usage
from loopwright.models import Model, ModelInfo, Price, Request
from loopwright.models.answer_tool import AnswerDelta
from loopwright.models.errors import ModelError

type ScriptItem = str | Call | Sequence[str | Call] | Reply | Exception | Any
"""One reply: text, a call, a list of those, a `Reply`, an error to raise, or a typed answer."""


def call(tool: str | Callable[..., Any], /, **arguments: Any) -> Call:
    """Return a scripted call with `arguments` to `tool`, which is a tool or its name."""
    name = getattr(tool, "name", None) or getattr(tool, "__name__", tool)
    check_type("tool", name, str, "a tool, a function or a name")
    try:
        return Call("", str(name), msgspec.to_builtins(arguments))
    except TypeError as error:
        raise ConfigError(f"The arguments for {name} must be JSON data: {error}") from None


class ScriptedModel(Model):
    """Returns each item of a script in turn, and counts one token for every four bytes.

    A failed `assert` in a tool or a predicate, also a sub-agent's, ends the run and is raised to
    the test. With any other model, it is a tool error that the model reads.

    Args:
        script: The replies. An item may be a function of the request. A script of one function
            produces every reply, which suits runs that overlap or restart. Otherwise an item is
            text, a `call(...)`, a list of those, a `Reply`, an exception to raise, or a typed
            answer.
        name: The name of the model.
        price: Required under a cost limit.
        context_window: The window in tokens.
        max_tokens: The limit on output tokens.

    Attributes:
        requests: Every request that it received.
    """

    retries = 0
    raises_assertions = True  # A failed `assert` in a tool or predicate ends the run.

    def __init__(
        self,
        *script: ScriptItem | Callable[[Request], Any],
        name: str = "scripted",
        price: Price | None = None,
        context_window: int | None = None,
        max_tokens: int = 1000,
    ) -> None:
        check_type("name", name, str, "a string")
        check_type("price", price, Price | None, "a Price")
        check_type("context_window", context_window, int | None, "an integer or None")
        check_count("max_tokens", max_tokens)
        self.name = name
        self.price = price
        self.context_window = context_window
        self.max_tokens = max_tokens
        self.requests: list[Request] = []
        self._script = script

    async def get_info(self) -> ModelInfo:
        return self.get_info_sync()

    def get_info_sync(self) -> ModelInfo:
        return ModelInfo(self.price, self.context_window)

    async def reply(self, request: Request) -> Reply:
        """Record `request`, and return the next item of the script as a reply."""
        self.requests.append(request)
        item = await self._get_next_item(request)
        if isinstance(item, Exception):
            raise item
        if not isinstance(item, Reply):
            parts: Sequence[Any] = item if isinstance(item, list | tuple) else [item]
            if not all(isinstance(part, str | Call) for part in parts):
                parts = [content_of(item)[0]]
            item = Reply(tuple(Text(part) if isinstance(part, str) else part for part in parts))
        if request.emit:
            for word in re.findall(r"\S+\s*|\s+", item.text):
                request.emit(TextEvent(word))
            for answer in item.calls if request.streams_answer else ():
                if answer.name == FINAL_ANSWER:
                    text = answer.raw or msgspec.json.encode(answer.arguments).decode()
                    for index, word in enumerate(re.findall(r"\S+\s*|\s+", text)):
                        request.emit(AnswerDelta(word, is_first=index == 0))
        if item.usage != Usage():
            return item
        output_tokens = min(weigh(item) // 4, request.max_tokens or 10**9)
        usage = Usage(input=request_bytes(request) // 4, output=output_tokens)
        return msgspec.structs.replace(item, usage=usage)

    async def _get_next_item(self, request: Request) -> ScriptItem:
        script = self._script
        index = 0 if len(script) == 1 and callable(script[0]) else len(self.requests) - 1
        if index >= len(script):
            raise ModelError(f"The script is exhausted after {len(script)} replies.")
        item = script[index]
        value: Any = item(request) if callable(item) else item
        return await value if inspect.isawaitable(value) else value
