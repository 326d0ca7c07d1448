"""The provider-independent messages of a conversation. They are also journal entries."""

import contextlib
import os
import re
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import Any, Literal
from urllib.parse import unquote

from msgspec import Struct
from msgspec.structs import force_setattr

from loopwright.errors import ConfigError, check_type

FINAL_ANSWER = "final_answer"
"""The name of the tool whose call is a typed answer."""

MAX_MEDIA_BYTES = 32 * 2**20
_MAX_STR_CHARS, _MAX_REPR_CHARS = 4000, 200

_ISO_MEDIA = rb"\0\0..ftyp"  # The container's brand follows.
_WEBM = rb"\x1aE\xdf\xa3.{0,64}webm"
# By MIME type: the file extensions, and the pattern of the first bytes. The first match applies.
_MEDIA_FORMATS = {
    "image/png": ("png", rb"\x89PNG\r\n\x1a\n"),
    "image/jpeg": ("jpg jpeg", rb"\xff\xd8\xff"),
    "image/gif": ("gif", rb"GIF8[79]a"),
    "image/webp": ("webp", rb"RIFF.{4}WEBP"),
    "application/pdf": ("pdf", rb"(\xef\xbb\xbf)?\s{0,1024}%PDF-"),
    "audio/wav": ("wav", rb"RIFF.{4}WAVE"),
    "audio/mpeg": ("mp3", rb"ID3[\2-\4]\0|\xff[\xe2\xe3\xf2\xf3\xfa\xfb]"),
    "audio/aac": ("aac", rb"\xff[\xf0\xf1\xf8\xf9]"),
    "audio/flac": ("flac", rb"fLaC[\0\x80]"),
    "audio/ogg": ("ogg oga opus", rb"OggS\0"),
    "audio/aiff": ("aiff aif", rb"FORM.{4}AIF[FC]"),
    "audio/mp4": ("m4a", _ISO_MEDIA + rb"M4[AB] "),
    "audio/webm": ("weba", _WEBM + rb"(?!.{0,8192}V_(VP|AV1|MPEG)).{0,8192}A_(OPUS|VORBIS)"),
    "video/mp4": ("mp4 m4v", _ISO_MEDIA + rb"(iso[m\d]|mp4[12]|avc1|dash|M4V |MSNV|XAVC)"),
    "video/quicktime": ("mov", _ISO_MEDIA + rb"qt  "),
    "video/3gpp": ("3gp", _ISO_MEDIA + rb"3gp"),
    "video/webm": ("webm", _WEBM),
    "video/mpeg": ("mpeg mpg", rb"\0\0\x01[\xb3\xba]"),
}
_TYPES_BY_EXTENSION = {
    extension: mime_type
    for mime_type, (extensions, _) in _MEDIA_FORMATS.items()
    for extension in extensions.split()
}
_TEXT_URL_EXTENSIONS = "txt|md|csv|tsv|json|xml|html"
# A file with such an extension is mislabelled if it contains text, such as an error page.
_BINARY_EXTENSIONS = "avi|avif|bin|bmp|docx?|gz|heic|mkv|pptx?|tiff?|wmv|xlsx?|zip"
_URL_PATTERN = r"(?:https?|gs)://[^\s/?#@]+(?P<path>/[^\s?#]*)?(?:[?#]\S*)?"
_YOUTUBE_PATTERN = r"https://((www\.|m\.)?youtube\.com|youtu\.be)/"


class Record(Struct, frozen=True, gc=False, omit_defaults=True, tag_field="type"):
    """Frozen data that is stored as JSON, with default values omitted.

    Records form no cycles, so the garbage collector need not traverse a long journal's.
    """


class MediaReadError(OSError, ConfigError):
    """`Media.read` could not read its path. Each subclass is also the error that `open` raised."""


class MediaNotFoundError(FileNotFoundError, MediaReadError):
    """The path does not exist."""


class MediaPermissionError(PermissionError, MediaReadError):
    """The process may not read the path."""


class MediaIsADirectoryError(IsADirectoryError, MediaReadError):
    """The path is a directory."""


class MediaNotADirectoryError(NotADirectoryError, MediaReadError):
    """A parent of the path is a file."""


class Media(Struct, frozen=True, omit_defaults=True, dict=True):
    """An image, PDF, audio, video or text file called `name`, with up to 32 MB of `data`.

    The type is detected from the bytes, because a provider rejects a mislabelled file in every
    later request of the session. A text file must be UTF-8, and its `name` must have an extension.
    `from_url` sets `url` and its MIME type `url_type`, and leaves `data` empty.

    **Formats.** Any other content raises `ConfigError`, including a blank file.

    - `image`: PNG, JPEG, GIF, WebP.
    - `pdf`: PDF.
    - `audio`: WAV, MP3, AAC, FLAC, Ogg, AIFF, M4A, WebM.
    - `video`: MP4, QuickTime, 3GP, WebM, MPEG.
    - `text`: UTF-8. In a tool result it becomes part of the text, so guardrails and paging apply.

    **Providers.** All of these accept inline images, PDFs and text files. In addition:

    - `anthropic`: URLs of images and PDFs.
    - `bedrock`, `bedrock-mantle`, `vertex-claude`: nothing else.
    - `gemini`, `vertex`: audio, video and URLs of every kind, including YouTube and `gs://`.
    - `openai`, `azure`, `xai`: URLs of images, PDFs and text. WAV, MP3, M4A, WebM and Ogg audio,
      only in a tool result.
    - `openrouter`: audio, video, and URLs of images, PDFs and video.
    - `vllm`: audio, video, and URLs of images, audio and video.
    - `openai-chat` and the other Chat Completions providers: WAV, MP3 and URLs of images.

    For other media, the model raises `ModelError` with `status=400` and sends nothing. The runtime
    treats that like a provider's rejection. If it resends the request without a file, the message
    loses all of its files.

    **Reservations** under `tokens` or a cost limit:

    - A text file: one token for each byte.
    - An image, inline or by URL: the most that one can cost on that model.
    - An inline PDF that the provider has not counted yet: the whole context window under a cost
      limit, and an estimate under `tokens`.
    - Inline audio or video that the provider has not counted yet: the whole context window.
    - Any other URL: the whole context window in every request, because its content can change.

    The window is the larger of `context_window=` and the published one. If it is unknown, a cost
    limit raises `ConfigError` and `tokens` reserves 10 million.

    Some models, such as `gpt-audio`, bill audio above the text rate. The reported cost includes
    that rate, but reservations use the text rate. Under a cost limit, audio or video for such a
    model therefore raises `ConfigError`, unless `price=` has the audio rate as its input rate.
    Audio that is billed by the hour, as on Voxtral, is refused in the same way, and is missing from
    the reported cost.
    """

    data: bytes
    name: str = ""
    url: str = ""
    url_type: str = ""

    def __post_init__(self) -> None:
        if not isinstance(self.data, bytes | bytearray):
            raise ConfigError(
                f"Media data must be bytes, got {type(self.data).__name__}. "
                "For a file, use Media.read(path). For a URL, use Media.from_url(url)."
            )
        check_type("name", self.name, str, "a str")
        force_setattr(self, "name", self.name.encode(errors="replace").decode())
        if len(self.data) > MAX_MEDIA_BYTES:
            name = self.name or "The file"
            raise ConfigError(f"{name} exceeds the {MAX_MEDIA_BYTES >> 20} MB limit.")
        if self.url or self.url_type:
            self._validate_url()
        _ = self.type

    def _validate_url(self) -> None:
        _parse_url_path(self.url)
        if self.data:
            raise ConfigError(f"Media takes data or a url, got a url and {len(self.data):,} bytes.")
        if self.url_type not in (mime_types := (*_MEDIA_FORMATS, "text/plain")):
            raise ConfigError(
                "The type of a media URL must be in its extension or in Media.from_url(url, "
                f"type=...), and be one of {', '.join(mime_types)}. Got {self.url_type!r:.80}."
            )

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Media:
        """Return the file at `path`. If it is unreadable, the `ConfigError` is an `OSError` too.

        For example, `except FileNotFoundError` catches a missing file.
        """
        check_type("path", path, str | os.PathLike, "a path")  # `open` would close an integer.
        try:
            with open(path, "rb") as file:
                data = file.read(MAX_MEDIA_BYTES + 1)
        except OSError as error:
            subclasses = MediaReadError.__subclasses__()
            matches = (item for item in subclasses if type(error) in item.__bases__)
            error_class = next(matches, MediaReadError)
            raise error_class(error.errno, error.strerror, os.fspath(path)) from None
        except ValueError:
            raise ConfigError(f"path must be a valid file path, got {path!r:.80}.") from None
        return cls(data, Path(path).name)

    @classmethod
    def from_url(cls, url: str, type: str = "") -> Media:
        """Return a reference to `url`, which the provider fetches. loopwright never does.

        `type` is the MIME type, which is required if the extension in `url` does not show it.

        The type is not checked against the content. `url` is stored in the session with its query
        string, and must not have a user name or password.
        """
        name = unquote(_parse_url_path(url).rpartition("/")[2])
        extension = _get_extension(name)
        if re.match(_YOUTUBE_PATTERN, url):
            type = type or "video/mp4"
        elif re.fullmatch(_TEXT_URL_EXTENSIONS, extension):
            type = type or "text/plain"
        return cls(b"", name, url, type or _TYPES_BY_EXTENSION.get(extension, ""))

    @cached_property
    def type(self) -> str:
        """The MIME type. Every text file is `text/plain`."""
        return self.url_type or _detect_type(self.data, self.name)

    @property
    def kind(self) -> str:
        """`image`, `pdf`, `audio`, `video` or `text`."""
        return "pdf" if self.type == "application/pdf" else self.type.partition("/")[0]

    @property
    def is_unbounded(self) -> bool:
        """Whether this is audio, video or a remote document, whose token count is unknown."""
        return self.kind != "image" if self.url else self.kind in ("audio", "video")

    def decode_text(self) -> str:
        """Return the content of a text file."""
        return self.data.decode("utf-8-sig")

    def format_text(self) -> str:
        """Return the name and the content of a text file, as a `<file>` element."""
        return f'<file name="{self.name}">\n{self.decode_text().rstrip()}\n</file>'

    def __repr__(self) -> str:
        source = "URL" if self.url else f"{len(self.data)} bytes"  # A URL may contain a signature.
        return f"Media({self.type}, {source}, name={self.name!r})"


def _get_extension(name: str) -> str:
    return name.rpartition(".")[2].lower() if "." in name else ""


def _parse_url_path(url: str) -> str:
    if not (
        isinstance(url, str) and url.isprintable() and (match := re.fullmatch(_URL_PATTERN, url))
    ):
        raise ConfigError(
            "url must be a str that starts with https://, http:// or gs://, and has no spaces, "
            "user name or password. For a local file, use Media.read(path)."
        )
    return match["path"] or ""


def _detect_type(data: bytes, name: str) -> str:
    extension = _get_extension(name)
    for mime_type, (_, signature) in _MEDIA_FORMATS.items():
        if re.match(signature, data, re.DOTALL):  # Many M4A files have a video container's brand.
            return "audio/mp4" if (mime_type, extension) == ("video/mp4", "m4a") else mime_type
    is_binary_name = extension in _TYPES_BY_EXTENSION or re.fullmatch(_BINARY_EXTENSIONS, extension)
    if extension and not is_binary_name and b"\0" not in data:
        with contextlib.suppress(UnicodeDecodeError):
            if data.decode("utf-8-sig").strip():
                return "text/plain"
    raise ConfigError(
        f"{name or 'The data'} is not a PNG, JPEG, GIF, WebP, PDF, supported audio or video file, "
        f"or UTF-8 text with a name such as notes.txt: it starts with {data[:16]!r}."
    )


class Usage(Struct, frozen=True, omit_defaults=True, gc=False):
    """Token counts in disjoint categories, and the number of billed provider-side `searches`.

    `cache_read` and `cache_write` count the input tokens that were read from and written to the
    prompt cache, and `input` counts the rest. `reasoning` is the part of `output` that the provider
    reported as reasoning.
    """

    input: int = 0
    cache_read: int = 0
    cache_write: int = 0
    output: int = 0
    searches: int = 0
    reasoning: int = 0

    @property
    def input_tokens(self) -> int:
        """All input tokens, cached or not."""
        return self.input + self.cache_read + self.cache_write

    @property
    def output_tokens(self) -> int:
        """All output tokens, including reasoning."""
        return self.output

    @property
    def total_tokens(self) -> int:
        """Input and output tokens together."""
        return self.input + self.cache_read + self.cache_write + self.output

    def __add__(self, other: Usage) -> Usage:
        return Usage(
            self.input + other.input,
            self.cache_read + other.cache_read,
            self.cache_write + other.cache_write,
            self.output + other.output,
            self.searches + other.searches,
            self.reasoning + other.reasoning,
        )


class Citation(Struct, frozen=True, omit_defaults=True):
    """A source's `url` and `title`, and the `quote` from it. Each is empty if it is unknown."""

    url: str = ""
    title: str = ""
    quote: str = ""


class Text(Record, frozen=True, tag="text"):
    """The `text` of a reply, with the `citations` that support it.

    `native` holds provider-specific data, such as a signature. `is_commentary` marks a progress
    note that precedes the reply's answer, and is not part of it.
    """

    text: str
    native: dict[str, Any] | None = None
    citations: tuple[Citation, ...] = ()
    is_commentary: bool = False


class Thinking(Record, frozen=True, tag="thinking"):
    """The reasoning `text` of a reply. `native` holds provider-specific data."""

    text: str
    native: dict[str, Any] | None = None


class Call(Record, frozen=True, tag="call"):
    """The model's call of the tool `name`, with an `id` that is unique within the session.

    If the model's text was not a JSON object, `arguments` is None and `raw` holds that text.
    `native` holds provider-specific data. `restores` is the id of the call that was kept pending
    across a prompt, and that this one continues.
    """

    id: str
    name: str
    arguments: dict[str, Any] | None
    raw: str = ""
    native: dict[str, Any] | None = None
    restores: str = ""


class Opaque(Record, frozen=True, tag="opaque"):
    """A provider's block that is stored uninterpreted in `native`, such as a web search."""

    native: dict[str, Any]


Part = Text | Thinking | Call | Opaque

StopReason = Literal["end", "length", "pause", "refusal", "unknown"]
"""Why a reply ended. `end` is a normal finish, with or without calls."""


class _PrintableMessage(Record, frozen=True):
    """A message that prints as its role and its content, with long text truncated."""

    def _format(self, format_text: Callable[[str], str]) -> str:
        """Return the role and the content, with `format_text` applied to each text."""
        raise NotImplementedError

    def __str__(self) -> str:
        return self._format(lambda text: _truncate_text(text, _MAX_STR_CHARS))

    def __repr__(self) -> str:
        content = self._format(lambda text: repr(_truncate_text(text, _MAX_REPR_CHARS)))
        return f"{type(self).__name__}({content})"


def _truncate_text(text: object, max_chars: int) -> str:
    if len(text := str(text)) <= max_chars:
        return text
    return f"{text[:max_chars]}... ({len(text):,} characters)"


def _join_content(role: str, items: Iterable[object]) -> str:
    return f"{role}: {' '.join(str(item) for item in items if item) or '(empty)'}"


class Prompt(_PrintableMessage, frozen=True, tag="prompt"):
    """A message to the model, with `text` and attached `media`, sent at the Unix time `at`.

    `source` is `user`, or the name of the component that wrote it. A rewind's notice lists the
    removed writes in `unknown_writes`, so that a stored history keeps them from being repeated.
    `author` names the operator who sent it to a server. The model does not receive that name.
    `taint` has the session's sources of untrusted text that no other message records.
    """

    text: str
    media: tuple[Media, ...] = ()
    source: str = "user"
    at: float = 0.0
    unknown_writes: tuple[Call, ...] = ()
    author: str = ""
    taint: tuple[str, ...] = ()

    def _format(self, format_text: Callable[[str], str]) -> str:
        return _join_content(self.source, [self.text and format_text(self.text), *self.media])


class Billing(Struct, frozen=True, omit_defaults=True):
    """The billing metadata of a provider's response.

    Attributes:
        usd: The amount that the provider reports having charged.
        service_tier: The tier that served the request, such as `priority` or `flex`.
        speed: The speed that served the request, such as `fast`.
        region: The geography that the request was confined to, such as `us`.
        other_usage: The id and usage of each other model that the provider ran for the request.
        model: The id of the model whose price applies, if the provider fell back to another one.
        audio_tokens: How many of the input tokens were audio, which may have its own rate.
    """

    usd: float | None = None
    service_tier: str = ""
    speed: str = ""
    region: str = ""
    other_usage: tuple[tuple[str, Usage], ...] = ()
    model: str = ""
    audio_tokens: int = 0


class Reply(_PrintableMessage, frozen=True, tag="reply"):
    """One response of the model named `model`, with the `usage` that the provider reported.

    Attributes:
        parts: Text, thinking, calls and opaque blocks, in order.
        stop: Why the reply ended.
        detail: The provider's stop reason, if `stop` is not `end`.
        origin: The only provider to which the parts' `native` fields are sent.
        untrusted: The provider-side tools that added external text to this reply.
        cost: USD, or None if the price is unknown. `models.pricing` looks it up on first use.
        sent: The size of the request in bytes, which identifies the history that `usage` counts.
        at: When the request started, as Unix time.
        ms: The duration of the request in milliseconds.
        request_id: The id of the request in the provider's logs, from a response header.
        response_id: The id in the response's body.
        served_model: The model that the response names, if it is not the requested one.
        billing: What the response says about its price, if that is not the standard one.
        taint: The sources of the untrusted text that the model had read.
        rewritten: The fields of the request that an extension changed without a journal entry.
    """

    parts: tuple[Part, ...] = ()
    stop: StopReason = "end"
    usage: Usage = Usage()
    detail: str = ""
    model: str = ""
    origin: str = ""
    untrusted: tuple[str, ...] = ()
    cost: float | None = None
    sent: int = 0
    at: float = 0.0
    ms: int = 0
    request_id: str = ""
    response_id: str = ""
    served_model: str = ""
    billing: Billing | None = None
    taint: tuple[str, ...] = ()
    rewritten: tuple[str, ...] = ()

    @property
    def text(self) -> str:
        """The text parts other than commentary, concatenated."""
        return "".join(
            [part.text for part in self.parts if type(part) is Text and not part.is_commentary]
        )

    @property
    def citations(self) -> list[Citation]:
        """The citations of the text parts, in order."""
        return [item for part in self.parts if type(part) is Text for item in part.citations]

    @property
    def thinking(self) -> str:
        """The thinking parts, concatenated."""
        return "".join([part.text for part in self.parts if type(part) is Thinking])

    @property
    def calls(self) -> list[Call]:
        """The tool calls, in order."""
        return [part for part in self.parts if type(part) is Call]

    @property
    def restores_calls(self) -> bool:
        """Whether the runtime wrote it to continue kept calls, so that no model was called."""
        return any(call.restores for call in self.calls)

    def _format(self, format_text: Callable[[str], str]) -> str:
        calls = [
            f"{call.name}({_truncate_text(call.arguments or call.raw, _MAX_REPR_CHARS)})"
            for call in self.calls
        ]
        role = "assistant" if self.stop == "end" else f"assistant ({self.stop})"
        return _join_content(role, [self.text and format_text(self.text), *calls])


Status = Literal["ok", "error", "denied", "not_run", "repeated", "unknown"]
"""How a call ended. `unknown` means that a write started and may have taken effect."""

ResultReason = Literal[
    "",
    # The function did not start.
    "unknown_tool",
    "invalid_arguments",
    "incomplete_reply",
    "repeated",
    "refused",
    "predicate_exception",
    "extension",
    "denied",
    "supplied",
    "lock_timeout",
    # The runtime ended the call.
    "cancelled",
    "new_prompt",
    "forked",
    "program_failed",
    "rewound",
    "kept",
    # The function started.
    "tool_error",
    "exception",
    "timeout",
    "unreadable_result",
    "withheld",
]


class ToolAttempt(Record, frozen=True, tag="attempt"):
    """A try of a tool at time `at` that failed with `error` after `ms`, and was retried."""

    error: str
    at: float
    ms: int


class ToolResult(_PrintableMessage, frozen=True, tag="result"):
    """The only result of the call of `tool` whose id is `call`: its complete `text` and `media`.

    A tool's return value becomes `text` as it is if it is a string, and otherwise as JSON. These
    conversions apply at any depth, without importing the libraries:

    - A pandas or polars `DataFrame` or `Series`, or a DB-API cursor: `{"columns": [...], "rows":
      [[...]]}`, with a pandas index unless it is the default one.
    - An array, tensor, set or iterator: a list.
    - A database row, named tuple, dataclass, attrs instance or pydantic model: an object, or
      `[name, value]` pairs if a name repeats.
    - Another object with `to_dict()`: what that method returns.
    - A SQLAlchemy entity: every mapped column. A detached entity's expired columns read `(not
      loaded)`.
    - A Django model, queryset or manager: each row's loaded fields and annotations, except
      `password`.
    - A `requests` or `httpx` response: `{"status": ..., "body": ...}`.
    - An `ElementTree` element or a `minidom` node: its XML.
    - `Media`, the bytes or open file of an image, PDF, audio or video, a matplotlib figure or plot,
      or a PIL image: an attachment, with a numbered placeholder where it was nested.
    - Any other object: its `str`.

    The result is an error if an object has only the default `repr`, or if the value is not plain
    JSON and has over 5 million items. The model is then told that the tool ran, and repeating such
    a write needs a decision. A sync tool's `timeout` includes the conversion.

    `status` is `error` after an exception or a read-only tool's timeout, and `unknown` in the cases
    that `OutcomeUnknown` describes. Keys, tokens and passwords in an error message are masked
    before it is stored or sent.

    Attributes:
        status: How the call ended.
        shown: How many characters of `text` the model receives, or None for all.
        at: When the call started, as Unix time.
        ms: The duration of the call in milliseconds.
        reason: The cause of a failure, such as `invalid_arguments`, `timeout`, `tool_error` or
            `exception`, or `supplied` if a person provided the result.
        is_text: In a program, whether the tool returned a string, so that `text` is not JSON.
        child_sessions: The sessions of the sub-agents that the call ran.
        is_tainted: Whether one of those sub-agents had read untrusted text.
        taint: The sources of the session's untrusted text when the call ended.
        unknown_writes: The writes of those sub-agents that have an unknown outcome.
        is_public: Whether a `public` tool returned it, so that it adds no private data.
        links: The URLs in those sub-agents' answers that they had found, and not composed.
        failed_attempts: The tries before the last one. The model does not receive them.
    """

    call: str
    tool: str
    text: str
    status: Status = "ok"
    media: tuple[Media, ...] = ()
    shown: int | None = None
    at: float = 0.0
    ms: int = 0
    reason: ResultReason = ""
    child_sessions: tuple[str, ...] = ()
    is_tainted: bool = False
    taint: tuple[str, ...] = ()
    unknown_writes: tuple[Call, ...] = ()
    is_public: bool = False
    links: tuple[str, ...] = ()
    is_text: bool = False
    failed_attempts: tuple[ToolAttempt, ...] = ()

    @property
    def failed(self) -> bool:
        """Whether `status` is anything but `ok`."""
        return self.status != "ok"

    @property
    def has_exception_text(self) -> bool:
        """Whether `text` quotes an unexpected exception, which end users must not see."""
        return self.reason in ("exception", "predicate_exception", "unreadable_result")

    @property
    def may_hide_write(self) -> bool:
        """Whether the call may have taken effect, although the model received no success."""
        return self.status == "unknown" or self.reason in ("withheld", "unreadable_result")

    def _format(self, format_text: Callable[[str], str]) -> str:
        role = f"tool {self.tool} ({self.status})" if self.failed else f"tool {self.tool}"
        return _join_content(role, [self.text and format_text(self.text), *self.media])


Message = Prompt | Reply | ToolResult

PendingReason = Literal["approval", "interrupted", "tainted", "external", "question"]

MASKED_DEFAULT = "[secret]"
"""Replaces a secret value in `Pending.defaults`."""


class Pending(Record, frozen=True, tag="pending"):
    """A call of `tool` that waits for a decision, for `reason`, since the Unix time `at`.

    An approval covers the agent, the tool, `arguments` and `defaults`. If one of them changes, as
    after a redeploy or a guardrail's new rewrite, the call is pending again. If a default differs
    in each process, approve with that argument given.

    `defaults` includes what a `default_factory` generated, under a path such as `items.0.id`. The
    call runs with those values, also after a crash. A secret value is masked, and generated again.

    A `preview` that is a diff is recomputed just before the approved call runs. If it adds or
    removes other lines, the call is pending again. This does not apply to remembered approvals.
    After an edit of the arguments, the call is pending again only if its diff removes lines that
    were not shown. A tool with no arguments must itself apply only what was shown, as
    `apply_changes` does. A guardrail's `arguments` or `results` redactor also masks previews, so a
    `[redacted ...]` marker stands for text that the approver has not seen.

    Attributes:
        id: The id to approve or deny. Each id can be decided once.
        arguments: The arguments that an approval covers.
        session: The session on which to decide it.
        call: The id of the model's call in `session`.
        sources: The sources of the session's untrusted text.
        agent: The name of the sub-agent that made the call, if any.
        defaults: The default values of omitted parameters, which an approval also covers.
        error: Why the last edit of `arguments` was rejected.
        unknown_writes: The ids of earlier writes with an unknown outcome that it may repeat.
        from_program: Whether a program made the call. `call` is then that of `run_code`.
        preview: Text that shows the approver what the call would do, such as a unified diff.
        remember_scope: What a remembered approval would cover: the value of the tool's
            `remember_by` function, or "" for every call. None if it cannot be remembered.
        continuation: The runtime's data for continuing a tool that asked this question after it
            had started. The answer then goes to that tool, and is not the call's result.
        parameters: The JSON Schema for an edit of `arguments`, without default values.
        secret_stages: The stages at which the sub-agent's guardrails have `redact_secrets`.
    """

    id: str
    tool: str
    arguments: dict[str, Any]
    reason: PendingReason
    session: str
    call: str
    sources: tuple[str, ...] = ()
    agent: str = ""
    at: float = 0.0
    defaults: dict[str, Any] | None = None
    error: str = ""
    unknown_writes: tuple[str, ...] = ()
    preview: str = ""
    remember_scope: str | None = None
    from_program: bool = False
    continuation: dict[str, Any] | None = None
    parameters: dict[str, Any] | None = None
    secret_stages: tuple[str, ...] = ()

    @property
    def is_nested(self) -> bool:
        """Whether a sub-agent or a program made the call, so that `call` only contains it."""
        return bool(self.agent) or self.from_program

    @property
    def needs_result(self) -> bool:
        """Whether the caller must supply the result, so that there is nothing to approve."""
        return self.reason in ("external", "question")


def count_content_bytes(message: Prompt | ToolResult) -> int:
    """Return the approximate size of the text and inline files of `message`."""
    if not message.media:
        return len(message.text)
    return len(message.text) + sum(len(file.data) for file in message.media)


def is_system_prompt(message: Message) -> bool:
    """Return whether `message` is a system message from an imported history."""
    return type(message) is Prompt and message.source == "system"


def build_prompt(prompt: object, timestamp: float = 0.0) -> Prompt:
    """Convert the `prompt` argument of a public function, which was passed at `timestamp`."""
    author = ""
    if isinstance(prompt, Prompt):
        author, prompt = prompt.author, [prompt.text, *prompt.media]
    parts = prompt if isinstance(prompt, list | tuple) else [prompt]
    if not all(isinstance(part, str | Media) for part in parts):
        raise ConfigError(
            f"A prompt must be a string, a Media, or a list of those, got {prompt!r:.80}. "
            "Earlier messages come from session= or history=."
        )
    text = clean("\n\n".join([part for part in parts if isinstance(part, str)]))
    media = tuple(part for part in parts if isinstance(part, Media))
    if not text.strip() and not media:
        raise ConfigError(f"The prompt is empty, got prompt={prompt!r:.40}.")
    return Prompt(text, media, at=timestamp, author=author)


def clean(text: str) -> str:
    """Return `text` with NUL and lone surrogates, which encoders and databases reject, replaced."""
    if not text.isascii():
        text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text.replace("\0", "\ufffd")
