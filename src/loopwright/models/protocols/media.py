"""The media that each protocol accepts, and its encoding."""

from base64 import b64encode
from collections.abc import Sequence
from functools import cached_property

from msgspec.structs import replace

from loopwright.messages import Billing, Media, Reply, Usage
from loopwright.models.errors import ModelError
from loopwright.models.http_model import HTTPModel, Json
from loopwright.models.model import BilledItem, Request, Surcharge
from loopwright.models.pricing import Price

_AUDIO_FORMATS = {"audio/mpeg": "mp3", "audio/mp4": "m4a"}  # Any other format is its subtype.
_RESPONSES_AUDIO_TYPES = ("audio/wav", "audio/mpeg", "audio/mp4", "audio/webm", "audio/ogg")


class MediaModel(HTTPModel):
    """The base class of the four protocols. It rejects unsupported media before any request."""

    def accepts_media(self, media: Media, is_result: bool) -> bool:
        if media.url.startswith("gs://") and self.provider.protocol != "gemini":
            return False
        kind, is_inline = media.kind, not media.url
        match self.provider.protocol:
            case "anthropic" if is_inline:
                return kind in ("image", "pdf", "text")
            case "anthropic":
                return kind in ("image", "pdf") and not self.provider.cloud
            case "openai_responses" if kind == "audio":
                return is_result and is_inline and media.type in _RESPONSES_AUDIO_TYPES
            case "openai_responses":
                return kind != "video"
            case "openai_chat" if self.prefix == "openrouter":
                return is_inline or kind in ("image", "pdf", "video")
            case "openai_chat" if self.prefix == "vllm":
                return is_inline or kind in ("image", "audio", "video")
            case "openai_chat" if kind == "audio":
                return is_inline and media.type in ("audio/wav", "audio/mpeg")
            case "openai_chat":
                return kind == "image" or (is_inline and kind != "video")
        return True

    def build_media_parts(self, files: Sequence[Media], *, is_result: bool = False) -> list[Json]:
        """Encode `files`, of a tool result if `is_result`. Raise `ModelError` if unsupported."""
        for media in files:
            if not self.accepts_media(media, is_result):
                source = f"a URL ({media.url.partition(':')[0]}://)" if media.url else "inline data"
                message = (
                    f"This provider does not accept {media.type} as {source} in a "
                    f"{'tool result' if is_result else 'prompt'}, so the request was not sent. "
                    "Convert the file, or use a model that accepts it."
                )
                # The status selects the same fallback and recovery as a provider's own rejection.
                raise ModelError(message, model=self.name, status=400)
        return list(map(_PART_BUILDERS[self.provider.protocol], files))

    def get_surcharge(self, request: Request) -> Surcharge:
        surcharge = super().get_surcharge(request)
        if self.get_max_input_tokens() and not self._has_media_rate:
            return surcharge
        for message in request.messages:
            for media in () if type(message) is Reply else message.media:  # type: ignore[union-attr]
                if reason := self._get_unbounded_reason(media):
                    return replace(surcharge, unbounded_reason=reason)
        return surcharge

    def _get_unbounded_reason(self, media: Media) -> str:
        if not (media.is_unbounded and self.accepts_media(media, is_result=True)):
            return ""
        if self._has_media_rate and media.kind in ("audio", "video"):
            return "audio or video has its own rate; pass price= with that rate as the input rate"
        return "" if self.get_max_input_tokens() else f"it has {media.type}, and no context_window"

    def itemize_bill(
        self, usage: Usage, billing: Billing | None, price: Price | None
    ) -> list[BilledItem]:
        items = super().itemize_bill(usage, billing, price)
        if billing and billing.audio_tokens and billing.usd is None and (cost := items[0].cost):
            # The counts are assumed to have as much uncached audio as they allow.
            uncached_tokens = min(billing.audio_tokens, usage.input)
            cached_tokens = min(billing.audio_tokens - uncached_tokens, usage.cache_read)
            premium = uncached_tokens * self._get_premium("input_audio_mtok", "input_mtok")
            premium += cached_tokens * self._get_premium("cache_audio_read_mtok", "cache_read_mtok")
            items[0] = items[0]._replace(cost=cost + premium / 1e6)
        return items

    def _get_premium(self, media_key: str, text_key: str) -> float:
        """Return the excess of the `media_key` rate over `text_key`, in USD per million tokens."""
        rates = self._published_rates
        return max(rates.get(media_key, 0) - rates.get(text_key, 0), 0)

    @cached_property
    def _published_rates(self) -> dict[str, float]:
        """The base rates by their names in the catalog. Empty if `price` overrides them."""
        return {} if self.price else self._find_catalog_values().base_rates

    @cached_property
    def _has_media_rate(self) -> bool:
        """Whether audio or video input may cost more than the reserved rate, which is for text."""
        keys = "input_audio_mtok", "input_video_mtok"
        is_billed_by_time = "input_audio_hours" in self._published_rates
        return is_billed_by_time or any(self._get_premium(key, "input_mtok") for key in keys)


def _build_anthropic_part(media: Media) -> Json:
    if media.kind == "text":
        source: Json = {"type": "text", "media_type": media.type, "data": media.decode_text()}
        return {"type": "document", "source": source, "title": media.name}
    source = {"type": "base64", "media_type": media.type, "data": media.data}
    if media.url:
        source = {"type": "url", "url": media.url}
    return {"type": "image" if media.kind == "image" else "document", "source": source}


def _build_chat_part(media: Media) -> Json:
    if media.kind == "text":
        return {"type": "text", "text": media.format_text()}
    if media.kind == "pdf":
        return {"type": "file", "file": _build_pdf_fields(media)}
    if media.kind == "audio" and not media.url:
        audio_format = _AUDIO_FORMATS.get(media.type, media.type.removeprefix("audio/"))
        return {"type": "input_audio", "input_audio": {"data": media.data, "format": audio_format}}
    return {"type": f"{media.kind}_url", f"{media.kind}_url": {"url": _build_url(media)}}


def _build_responses_part(media: Media) -> Json:
    if media.kind == "image":
        return {"type": "input_image", "image_url": _build_url(media), "detail": "auto"}
    if media.kind == "audio":
        return {"type": "input_audio", "audio_url": _build_url(media)}
    if media.url:
        return {"type": "input_file", "file_url": media.url}
    if media.kind == "text":
        return {"type": "input_text", "text": media.format_text()}
    return {"type": "input_file", **_build_pdf_fields(media)}


def _build_gemini_part(media: Media) -> Json:
    if media.url:
        return {"fileData": {"mimeType": media.type, "fileUri": media.url}}
    if media.kind == "text":  # Inline data would not have the file's name.
        return {"text": media.format_text()}
    return {"inlineData": {"mimeType": media.type, "data": media.data}}


def _build_pdf_fields(media: Media) -> Json:
    filename = media.name if media.name.lower().endswith(".pdf") else "document.pdf"
    return {"filename": filename, "file_data": _build_url(media)}


def _build_url(media: Media) -> str:
    return media.url or f"data:{media.type};base64,{b64encode(media.data).decode()}"


_PART_BUILDERS = {
    "anthropic": _build_anthropic_part,
    "openai_chat": _build_chat_part,
    "openai_responses": _build_responses_part,
    "gemini": _build_gemini_part,
}
