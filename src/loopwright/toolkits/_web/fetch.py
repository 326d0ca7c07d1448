"""The `fetch_url` tool: download a URL and convert the response to text or media."""

import contextlib
import re
import socket
from collections.abc import Callable, Iterable
from typing import Any

import aiohttp
from aiohttp.abc import AbstractResolver, ResolveResult
from yarl import URL

from loopwright.binary import is_binary
from loopwright.context import Context
from loopwright.errors import (
    ConfigError,
    ToolError,
    check_count,
    check_seconds,
    check_type,
    extra,
    parse_strings,
)
from loopwright.journal.links import normalize_url
from loopwright.messages import Media
from loopwright.models.transport.http import get_ssl_context
from loopwright.threads import in_thread
from loopwright.toolkits._web import url_policy
from loopwright.toolkits._web.exfiltration import (
    PRIVATE_HOST_PREFIX,
    ExfiltrationPolicy,
    parse_host,
)
from loopwright.tools import Tool, tool

_MAX_REDIRECTS = 10
_NO_CONTEXT: Any = None  # The application can call the tool outside a run.
_HEADERS = {"User-Agent": "loopwright", "Accept": "text/markdown, text/html;q=0.9, */*;q=0.8"}
_MEDIA_TYPES = ("application/pdf", "image/png", "image/jpeg", "image/gif", "image/webp")


def web(
    *,
    allow_hosts: Iterable[str] = (),
    allow_private: Iterable[str] = (),
    max_bytes: int = 10 * 2**20,
    timeout: float = 30,
    proxy: str | None = None,
    resolver: url_policy.Resolver = url_policy.resolve_with_system,
) -> list[Tool]:
    """Return a tool that fetches a URL. Its results taint the session.

    Args:
        allow_hosts: Hosts whose URLs never need approval. `*.example.com` matches subdomains.
        allow_private: Private host names, addresses and networks to allow.
        max_bytes: The maximum body size after decompression.
        timeout: Seconds for the entire fetch, including redirects.
        proxy: A proxy URL. The proxy resolves hosts again, so it must reject private addresses
            itself. For that reason, proxy environment variables are ignored.
        resolver: A function that returns the IP addresses of a host name.

    Fetching:
        `fetch_url(url)` returns HTML as Markdown with absolute links, other text unchanged, and
        images and PDFs as media. It runs no scripts, keeps no cookies, and detects the encoding as
        a browser does. At each redirect, the host is resolved once, every address is checked, and
        the connection goes to a checked address.

    Approval:
        A URL counts as typed if it is in the user's prompt or answer, also in a sub-agent. Links
        are whole URLs in the results of `public` tools, in this session or an ancestor. Errors,
        echoes of the model's arguments and pages from `read_result` do not count. A URL in a
        sub-agent's answer counts if it was a link for that sub-agent, and one in a task counts if
        the parent was not tainted.

        URLs are compared and sent with a lowercase host, and without a fragment, a default port,
        dot segments or needless percent-encoding. `allow_hosts` covers every port, and a private
        host also needs `allow_private`. A typed URL or a link that percent-encodes an ASCII letter
        or digit may still need approval.

        A URL that needed no approval only because its host is allowed, remembered or private may
        redirect only to the same host or an allowed one. Otherwise the model gets an error with the
        target, which it can fetch like any other URL.
    """
    with extra("web"):  # Fail now, rather than at the first fetch.
        import html_to_markdown  # noqa: F401
        import w3lib.encoding  # noqa: F401
    check_count("max_bytes", max_bytes)
    check_seconds("timeout", timeout)
    check_type("resolver", resolver, Callable, "a function")
    if proxy not in (None, "") and not re.match(r"(?i)https?://[^/]", str(proxy)):
        raise ConfigError("proxy must be an http:// or https:// URL.")  # It may contain a password.
    policy = url_policy.AddressPolicy(parse_strings("allow_private", allow_private), resolver)
    exfiltration_policy = ExfiltrationPolicy(parse_strings("allow_hosts", allow_hosts), policy)

    # Not eager: a provider-side search taints the session only when the reply is complete.
    @tool(
        read_only=True,
        untrusted=True,
        public=True,
        allow_tainted=exfiltration_policy.allows_url,
        remember_by=parse_host,
        eager=False,
        timeout=timeout,
    )
    async def fetch_url(url: str, ctx: Context[Any] = _NO_CONTEXT) -> str | Media:
        """Read a web page, an image or a PDF.

        Args:
            url: A whole http:// or https:// URL. Copy links exactly.
        """
        first_url = target = _parse_url(url, URL())
        for _ in range(_MAX_REDIRECTS + 1):
            addresses = await policy.resolve_host(target.raw_host or "")
            if ctx and not all(map(url_policy.is_public_address, addresses)):
                ctx.mark_private(f"{PRIVATE_HOST_PREFIX}{parse_host(str(target))}")
            response = await _download_url(target, addresses, max_bytes, proxy)
            if not isinstance(response, URL):
                return response
            target = response
            if ctx:
                await in_thread(
                    exfiltration_policy.check_redirect, ctx, str(first_url), str(target)
                )
        raise ToolError(f"Not fetched: more than {_MAX_REDIRECTS} redirects.")

    return [fetch_url]


class _PinnedResolver(AbstractResolver):
    """Returns the addresses that were checked, which prevents DNS rebinding."""

    def __init__(self, addresses: list[str]) -> None:
        self._addresses = addresses

    async def resolve(self, host: str, port: int = 0, family: int = 0) -> list[ResolveResult]:
        return [
            ResolveResult(
                hostname=host,
                host=address,
                port=port,
                family=socket.AF_INET6 if ":" in address else socket.AF_INET,
                proto=0,
                flags=socket.AI_NUMERICHOST,
            )
            for address in self._addresses
        ]

    async def close(self) -> None:
        pass


async def _download_url(
    url: URL, addresses: list[str], max_bytes: int, proxy: str | None
) -> str | Media | URL:
    """Return up to `max_bytes` of `url` from `addresses` or `proxy`, or a redirect's target."""
    connector = aiohttp.TCPConnector(
        resolver=None if proxy else _PinnedResolver(addresses),
        ssl=url.scheme == "http" or await in_thread(get_ssl_context),
    )
    try:
        async with (
            aiohttp.ClientSession(connector=connector, headers=_HEADERS) as session,
            session.get(url, allow_redirects=False, proxy=proxy) as response,
        ):
            location = response.headers.get("Location")
            if location and response.status in (301, 302, 303, 307, 308):
                return _parse_url(location, url)
            body = await _read_body(response, max_bytes)
            return await in_thread(_convert_response, url, response, body)
    except aiohttp.ClientError as error:
        reason = type(error).__name__ if proxy else error  # A proxy URL may contain a password.
        raise ToolError(f"Could not fetch from {url.host}: {reason}") from None


def _parse_url(text: str, base: URL) -> URL:
    """Return `text`, resolved against `base`, in the normal form that the policy checks."""
    with contextlib.suppress(ValueError):
        if url := normalize_url(str(base.join(URL(text))) if base else text):
            return URL(url, encoded=True)
    raise ToolError(f"Not fetched: {text!r:.200} is not a valid http:// or https:// URL.")


async def _read_body(response: aiohttp.ClientResponse, max_bytes: int) -> bytes:
    body = bytearray()
    while max(len(body), response.content_length or 0) <= max_bytes:
        if not (chunk := await response.content.read(2**16)):
            return bytes(body)
        body += chunk
    raise ToolError(f"Not fetched: the page exceeds the limit of {max_bytes} bytes.")


def _convert_response(url: URL, response: aiohttp.ClientResponse, body: bytes) -> str | Media:
    from w3lib.encoding import html_to_unicode

    status, content_type = response.status, response.content_type
    if status < 400 and content_type in _MEDIA_TYPES:
        try:
            return Media(body, url.name)
        except ConfigError as error:
            raise ToolError(str(error)) from None
    _, text = html_to_unicode(response.headers.get("Content-Type"), body)
    if is_binary(text):
        raise ToolError(f"HTTP {status}, but {content_type} is not text, an image or a PDF.")
    if content_type in ("text/html", "application/xhtml+xml"):
        text = _convert_html(text, url)
    if status >= 400:
        raise ToolError(f"HTTP {status}. {text:.2000}".strip())
    return text


def _convert_html(html: str, url: URL) -> str:
    from html_to_markdown import ConversionOptions, PreprocessingOptions, convert

    options = ConversionOptions(
        base_url=str(url),  # A tainted session can follow only absolute links without approval.
        extract_metadata=False,
        compact_tables=True,
        inline_data_media="alt_text_only",
        exclude_selectors=["svg"],
        preprocessing=PreprocessingOptions(remove_navigation=False, remove_forms=False),
    )
    return convert(html, options).content or ""
