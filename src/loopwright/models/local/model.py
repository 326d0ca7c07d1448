"""The embedded model: a Chat Completions client for this process's llama.cpp server."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from msgspec import to_builtins
from msgspec.structs import replace

from loopwright.errors import ConfigError
from loopwright.messages import Call, Media, Part, Prompt, Reply, Text, ToolResult
from loopwright.models.errors import ModelError
from loopwright.models.http_model import CallResult, Json
from loopwright.models.local.reply_checks import (
    CallTextBuffer,
    RepetitionLimitedParser,
    check_reply,
    get_call_bias,
)
from loopwright.models.local.server import DEFAULT_CONTEXT_WINDOW, Server, get_server
from loopwright.models.model import Request, ToolSpec, TransportState
from loopwright.models.options import Options, validate_options
from loopwright.models.pricing import Price
from loopwright.models.protocols.openai_chat import ChatModel
from loopwright.models.request_guard import check_request_allowed
from loopwright.models.transport.http import Address
from loopwright.threads import in_thread

_HOSTED_OPTIONS = ("base_url", "api_key", "headers", "provider_tools", "region", "project")
_ZERO_WIDTH_SPACE = "\u200b"

# SmolLM3's tokens <think>, <tool_response> and their closing tags.
_BANNED_TOKENS = [[token, False] for token in (128002, 128003, 128013, 128014)]
_TOOL_CALL_TOKEN = 128015  # SmolLM3's token <tool_call>.


class LocalModel(ChatModel):
    """A GGUF model on llama.cpp, which is downloaded and loaded by the first request.

    Create one with `lw.model("local:...")`. A named model uses its own chat template and
    llama.cpp's default sampling, and can call tools only if that template renders them.

    Args:
        id: The text after `local:`. An empty string selects SmolLM3. Otherwise it is a GGUF path,
            `owner/repository`, `owner/repository:QUANTIZATION` or `owner/repository:file.gguf`. A
            repository alone selects its only GGUF file, or else its `Q4_K_M`, `Q4_0` or `Q8_0`. A
            split file is downloaded with all its shards.
        options: The options of `lw.model`. `context_window` defaults to 8,192 or the model's
            training length, whichever is less, and a longer request raises `ModelError` with
            `kind="overflow"`. `max_tokens` defaults to a quarter of the window, and `price` to
            zero. `cache=False` disables the prefix cache. `extra` holds request fields for
            llama.cpp's server.

    Downloads:
        Models are stored in `models` under `LOOPWRIGHT_CACHE`, which defaults to the user's cache
        directory. `HF_TOKEN` gives access to a private or gated repository, and `HF_ENDPOINT`
        selects a mirror. Free disk space is checked first, and the size and progress go to standard
        error. An interrupted download resumes, large files are verified by SHA-256, and concurrent
        processes wait for one download. A cached model causes no network request. Delete its file
        to download it again.

    Server:
        The first request starts llama.cpp's server in a child process, which all agents in this
        process share and which exits with it. The server listens on loopback, requires a random
        key, is never reached through a proxy, and answers one request at a time. It is restarted if
        it dies. Cancelling a run stops its generation, but not a download or load.

        Control tokens such as `<|im_end|>` in a prompt or result cannot end or forge a turn. The
        model receives them with a zero-width space inside, which is removed from its calls and
        final text.

    Prefix cache:
        The first request saves llama.cpp's state for the instructions and tool schemas, and later
        processes restore it. Instructions that change on every run get no benefit. The files
        contain no messages. They are in `prefixes` under the cache directory, with mode 0600 in a
        directory of mode 0700, and can be deleted at any time. SmolLM3 needs 74 kB per token. The
        least recently used files are deleted above 1 GiB, and a file that fails its checksum is
        rebuilt.
    """

    _server: Server
    _escaper: ControlTokenEscaper

    def __init__(self, id: str, options: Options) -> None:
        validate_options(options)
        if unsupported_options := [name for name in _HOSTED_OPTIONS if name in options]:
            raise ConfigError(
                f"A local model does not accept the option {unsupported_options[0]}. For a server "
                "that you run yourself, use 'llamacpp:NAME', 'ollama:NAME' or 'openai-chat:NAME'."
            )
        self._requested_window = options.get("context_window") or DEFAULT_CONTEXT_WINDOW
        defaults: Options = {
            "price": Price(0, 0),
            "context_window": self._requested_window,
            "max_tokens": max(self._requested_window // 4, 1),
            "concurrency": 1,  # The server has one slot, and a queued request must not time out.
            "idle_timeout": 1200,  # Processing a long prompt takes minutes and sends no data.
        }
        super().__init__("llamacpp", id, defaults | options)
        self.name = self.origin = f"local:{id}" if id else "local"
        self.image_tokens = 30

    async def reply(self, request: Request) -> Reply:
        """Send `request` to the server, starting the server first if it is not running."""
        check_request_allowed(self.name)
        last_message = request.messages[-1] if request.messages else None
        if type(last_message) is Prompt and not all(map(_is_text_file, last_message.media)):
            raise ModelError("The model accepts only text and text files.", model=self.name)
        if not (self.endpoint.cached_target and self._server.is_running):
            await self._connect_server()
        # A call cannot start early, because its arguments are not final until they are unescaped.
        request = request.replace(transport=TransportState(cache=request.transport.cache))
        if self.cache and (prefix_cache := self._server.prefix_cache):
            await prefix_cache.load_prefix([self._encode_probe(request, text) for text in "a1"])
        reply = await self._generate_reply(request)
        return replace(reply, parts=tuple(map(self._unescape_part, reply.parts)))

    async def _generate_reply(self, request: Request) -> Reply:
        return await super().reply(request)

    def _encode_probe(self, request: Request, text: str) -> bytes:
        probe = request.replace(messages=(Prompt(text),), transport=TransportState())
        return self.encode_body(probe, 1)

    async def _connect_server(self) -> None:
        server = self._server = await in_thread(get_server, self.id, self._requested_window)
        self._escaper = ControlTokenEscaper(server.control_tokens)
        address = Address(f"{server.url}/v1{self.build_path()}")
        address.proxy = None
        # The server sometimes drops a connection that is reused after a stream.
        headers = {"Authorization": f"Bearer {server.api_key}", "Connection": "close"}
        self.endpoint.cached_target = address, headers
        if server.context_window < self._requested_window:  # It was trained on a smaller window.
            self.context_window, self._cached_info = server.context_window, None
            half_window = server.context_window // 2
            self.max_tokens = min(self.max_tokens or half_window, half_window)

    def build_system_message(self, request: Request) -> Json | None:
        return self._escaper.escape_tokens(super().build_system_message(request))

    def build_tools(self, tools: Sequence[ToolSpec]) -> list[Json]:
        declarations: list[Json] = to_builtins(super().build_tools(tools))
        return self._escaper.escape_tokens(declarations)

    def build_user_turn(self, results: list[CallResult], prompts: list[Prompt]) -> list[Json]:
        results = [(call, _remove_media(result)) for call, result in results]
        prompts = [_remove_media(prompt) for prompt in prompts]
        return self._escaper.escape_tokens(super().build_user_turn(results, prompts))

    def build_model_turn(self, parts: Sequence[Part], is_complete: bool) -> list[Json]:
        return self._escaper.escape_tokens(super().build_model_turn(parts, is_complete))

    def _unescape_part(self, part: Part) -> Part:
        unescape = self._escaper.unescape_tokens
        if type(part) is Call:
            return replace(part, arguments=unescape(part.arguments))
        return replace(part, text=unescape(part.text)) if type(part) is Text else part


class SmolLM3(LocalModel):
    """The default model, with its sampling settings and the checks for its failure modes.

    It runs at 4 bits and temperature 0, with thinking disabled, and makes one call per step. The
    file is downloaded from `ggml-org/SmolLM3-3B-GGUF`. If the hub refuses that repository, the
    original weights (6.2 GB) are downloaded, converted to a 1.9 GB file and deleted. Weights in
    Hugging Face's own cache are used in place.

    A grammar makes each call's arguments match the tool's schema. The retries below are stored in
    the journal and count against the budget.

    Reply checks:
        - A reply that is exactly one call without its tags is taken as that call, with the usual
          approvals.
        - A reply with a call inside its text is retried. After three consecutive retries, the run
          raises `ModelError`.
        - An answer directly after a tool error is retried once per prompt, with a request to
          correct the call or report the error.
        - A call that rewrites a user's timestamp that has an offset is retried, if this prompt has
          had no retry. So is an answer after a tool result that contains a number of two or more
          digits that is in no message. The next answer is accepted.
        - A repeated call that keeps returning the same result is not run, and the model can make no
          more calls for this prompt.
        - Generation stops when one string repeats at least four times over 400 characters. A call
          is then retried, and an answer raises `Halted`.
    """

    parser_class = RepetitionLimitedParser  # Greedy decoding can loop.

    def build_fields(self, request: Request, max_tokens: int | None) -> Json:
        fields = super().build_fields(request, max_tokens)
        fields |= {"temperature": 0, "logit_bias": _BANNED_TOKENS}
        if request.tools:
            fields["stop"] = ["</tool_call>"]  # Otherwise it guesses its next call's arguments.
            fields["logit_bias"] = [*_BANNED_TOKENS, [_TOOL_CALL_TOKEN, get_call_bias(request)]]
        return fields

    async def _generate_reply(self, request: Request) -> Reply:
        if request.output or not request.tools:
            return await super()._generate_reply(request)
        buffer = CallTextBuffer(request.emit) if request.emit else None
        reply = check_reply(await super()._generate_reply(request.replace(emit=buffer)), request)
        if buffer and not reply.calls:
            buffer.flush()
        return reply


def create_local_model(id: str, options: Options) -> LocalModel:
    """Return the GGUF model `id` with `options`, or SmolLM3 if `id` is empty."""
    return (LocalModel if id else SmolLM3)(id, options)


class ControlTokenEscaper:
    """Prevents text from being tokenized as one of the control tokens in `tokens`.

    llama.cpp parses `<|im_end|>` as the end of a turn even inside a tool result. A zero-width
    space after the token's first character makes it ordinary text.
    """

    def __init__(self, tokens: Iterable[str]) -> None:
        # Some vocabularies mark runs of whitespace as special, but those are not control tokens.
        tokens = [token for token in tokens if len(token.strip()) > 1]
        initials = "|".join(map(re.escape, {token[0] for token in tokens})) or "(?!)"
        alternatives = "|".join(map(re.escape, tokens))
        suffixes = "|".join(re.escape(token[1:]) for token in tokens)
        self._unescaped_pattern = re.compile(f"(?={initials})(?={alternatives})(.)", re.DOTALL)
        self._escaped_pattern = re.compile(f"({initials}){_ZERO_WIDTH_SPACE}(?={suffixes})")

    def escape_tokens[T](self, value: T) -> T:
        """Escape every control token in the strings of the JSON value `value`."""
        return _map_strings(value, partial(self._unescaped_pattern.sub, rf"\1{_ZERO_WIDTH_SPACE}"))

    def unescape_tokens[T](self, value: T) -> T:
        """Restore the escaped tokens that the model copied into the JSON value `value`."""
        return _map_strings(value, partial(self._escaped_pattern.sub, r"\1"))


def _map_strings[T](value: T, transform: Callable[[str], str]) -> T:
    result: Any = value
    if isinstance(value, str):
        result = transform(value)
    elif isinstance(value, dict):
        result = {transform(str(key)): _map_strings(item, transform) for key, item in value.items()}
    elif isinstance(value, list | tuple):
        result = [_map_strings(item, transform) for item in value]
    return result  # type: ignore[no-any-return]


def _is_text_file(media: Media) -> bool:
    return media.kind == "text" and not media.url


def _remove_media[M: (Prompt, ToolResult)](message: M) -> M:
    """Replace the media in `message` with a note. The server would reject every later request."""
    if all(map(_is_text_file, message.media)):
        return message
    note = "[An image or PDF was omitted here, because you can read only text.]"
    return replace(message, text=f"{message.text}\n{note}".lstrip(), media=())
