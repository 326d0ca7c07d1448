"""Sends one POST request over a pooled connection, with timeouts."""

import asyncio
import contextlib
import ipaddress
import os
import socket
import ssl
import sys
from collections.abc import Mapping
from functools import cache, cached_property
from typing import Any
from urllib.request import getproxies, proxy_bypass

import aiohttp
from aiohttp.abc import AbstractStreamWriter
from yarl import URL

from loopwright.background import DeadlineMonitor, PerLoop
from loopwright.errors import ConfigError, extra
from loopwright.models.errors import ModelError
from loopwright.models.reply_parser import ReplyParser
from loopwright.models.transport.errors import parse_error_response

MAX_REPLY_BYTES = 128 * 2**20
_MAX_ERROR_BYTES = 2**18
_CONNECT_TIMEOUT_SECONDS = 10
_DRAIN_TIMEOUT_SECONDS = 0.25  # After the final event, so that the connection can be reused.
_REQUEST_ID_HEADERS = (
    "request-id",
    "x-request-id",
    "x-amzn-requestid",
    "apim-request-id",
    "mistral-correlation-id",
)
_POOL_OPTIONS: dict[str, Any] = {"limit": 0, "keepalive_timeout": 50}
_SOCKS_SCHEMES = ("socks4", "socks4a", "socks5", "socks5h")
# Probes stop a NAT from dropping a connection that is silent while the model thinks.
_KEEPALIVE_OPTIONS = {
    "TCP_KEEPIDLE": 60,
    "TCP_KEEPALIVE": 60,
    "TCP_KEEPINTVL": 60,
    "TCP_KEEPCNT": 5,
}


class Address:
    """A parsed `url`, and the proxy that the environment configures for it."""

    def __init__(self, url: str) -> None:
        self.url = parse_url(url)

    @cached_property
    def proxy(self) -> URL | None:
        # aiohttp's `trust_env` would start two threads on every request.
        proxies = getproxies()
        proxy = proxies.get(self.url.scheme) or proxies.get("all")
        if not proxy or proxy_bypass(f"{self.url.host}:{self.url.port}"):
            return None
        if _is_in_networks(self.url.host or "", proxies.get("no", "")):
            return None
        proxy = proxy if "://" in proxy else f"http://{proxy}"
        return parse_url(proxy, "The proxy variable", ("http", "https", *_SOCKS_SCHEMES))


def _is_in_networks(host: str, no_proxy: str) -> bool:
    """Return whether `host` is an IP address in one of the CIDR ranges that `no_proxy` lists."""
    for item in no_proxy.split(","):
        with contextlib.suppress(ValueError):
            if ipaddress.ip_address(host) in ipaddress.ip_network(item.strip(), strict=False):
                return True
    return False


def parse_url(
    url: str, setting_name: str = "base_url", schemes: tuple[str, ...] = ("http", "https")
) -> URL:
    """Parse `url`, which must have one of `schemes`. A `ConfigError` names `setting_name`."""
    try:
        parsed_url = URL(url)
    except ValueError:
        parsed_url = URL()
    if parsed_url.scheme not in schemes or not parsed_url.host:
        prefixes = " or ".join(f"{scheme}://" for scheme in schemes)
        raise ConfigError(f"{setting_name} must be a URL that starts with {prefixes}.")
    return parsed_url


class RequestBody(aiohttp.Payload):
    """A JSON payload `value`. Once `was_sent` is true, the provider may bill the request."""

    _autoclose = True
    was_sent = False

    def __init__(self, value: bytes) -> None:
        super().__init__(value, content_type="application/json")
        self._size = len(value)

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        return str(self._value, encoding, errors)

    async def write(self, writer: AbstractStreamWriter) -> None:
        self.was_sent = True
        value, self._value = self._value, b""  # Release the memory while the reply is pending.
        await writer.write(value)


@cache
def get_ssl_context() -> ssl.SSLContext | bool:
    """Return the value of aiohttp's `ssl` parameter that uses the system's certificate store."""
    if os.environ.get("SSL_CERT_FILE") or os.environ.get("SSL_CERT_DIR"):
        return ssl.create_default_context()
    if sys.platform in ("darwin", "win32"):  # OpenSSL cannot read these systems' stores.
        import truststore

        return truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    return True


def _create_socket(address_info: aiohttp.AddrInfoType) -> socket.socket:
    connection = socket.socket(*address_info[:3])
    with contextlib.suppress(OSError):  # Some sandboxes reject these options.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
        for name, value in _KEEPALIVE_OPTIONS.items():
            if hasattr(socket, name):  # The names differ between operating systems.
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return connection


def _create_session(connector: aiohttp.TCPConnector | None = None) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=connector or aiohttp.TCPConnector(socket_factory=_create_socket, **_POOL_OPTIONS),
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(connect=_CONNECT_TIMEOUT_SECONDS),
    )


_sessions = PerLoop(_create_session, aiohttp.ClientSession.close)
_monitors = PerLoop(DeadlineMonitor, DeadlineMonitor.close)


@cache
def _get_socks_sessions(proxy: URL) -> PerLoop[aiohttp.ClientSession]:
    with extra("socks"):
        from loopwright.models.transport.socks import SocksConnector

    return PerLoop(
        lambda: _create_session(SocksConnector(proxy, **_POOL_OPTIONS)), aiohttp.ClientSession.close
    )


async def send_request(
    address: Address,
    headers: Mapping[str, str],
    body: RequestBody,
    parser: ReplyParser,
    timeout: float,
    idle_timeout: float,
    max_reply_bytes: int,
) -> None:
    """POST `body` with `headers` to `address`, and feed up to `max_reply_bytes` to `parser`.

    `timeout` and `idle_timeout` are in seconds. The caller must redact any `ModelError`.
    """
    sessions, proxy = _sessions, address.proxy
    if proxy and proxy.scheme in _SOCKS_SCHEMES:
        sessions, proxy = _get_socks_sessions(proxy), None
    session, monitor = await sessions.get(), await _monitors.get()
    get_time = asyncio.get_running_loop().time
    status, byte_count, start_time = None, 0, get_time()
    final_deadline, deadline = start_time + timeout, start_time + min(timeout, idle_timeout)
    monitor.set_deadline(timer := asyncio.timeout(None), deadline)
    try:
        async with timer:
            response = await session.post(
                address.url,
                data=body,
                headers=headers,
                proxy=proxy,
                allow_redirects=False,
                ssl=address.url.scheme == "http" or get_ssl_context(),
            )
            try:
                status, content = response.status, response.content
                parser.request_id = _get_request_id(response.headers)
                if status >= 300:
                    error_body = await _read_error_body(content)
                    raise parse_error_response(status, response.headers, error_body)
                while chunk := await content.readany():
                    if (byte_count := byte_count + len(chunk)) > max_reply_bytes:
                        message = f"The reply exceeds the {max_reply_bytes >> 20} MB limit."
                        raise ModelError(message, status=status, billed=True)
                    parser.feed_data(chunk)
                    if content.at_eof():
                        break
                    if parser.done:
                        deadline = min(deadline, get_time() + _DRAIN_TIMEOUT_SECONDS)
                    else:
                        parser.handle_idle()
                        deadline = min(final_deadline, get_time() + idle_timeout)
                    monitor.set_deadline(timer, deadline)
            finally:
                if not response.closed:  # The end of the body has already released it.
                    response.release()
        return
    except (aiohttp.ClientError, OSError) as error:
        if parser.done:
            return
        server = address.url.origin()
        if not timer.expired():
            summary = "Lost the connection to" if body.was_sent else "Cannot connect to"
            message = f"{summary} {server}: {_describe_connection_error(error)}"
        elif deadline == final_deadline:
            message = f"{server} did not finish within the timeout of {timeout:g} s."
        else:
            message = f"{server} sent no data within the idle_timeout of {idle_timeout:g} s."
        retryable = not isinstance(error, aiohttp.ClientConnectorCertificateError)
    except ValueError as error:
        message, retryable = f"The request cannot be sent: {error}", False
    finally:
        monitor.remove_deadline(timer)
    # Raised outside the handler: aiohttp's error contains the headers, and must not be chained.
    is_billed = body.was_sent and (status or 200) < 300
    raise ModelError(message, status=status, retryable=retryable, billed=is_billed)


def _get_request_id(headers: Mapping[str, str]) -> str:
    for name in _REQUEST_ID_HEADERS:
        if (value := headers.get(name)) and value.isascii():
            return value[:200]
    return ""


async def _read_error_body(content: aiohttp.StreamReader) -> bytes:
    try:
        return await content.readexactly(_MAX_ERROR_BYTES)
    except asyncio.IncompleteReadError as error:
        return error.partial


def _describe_connection_error(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientResponseError):
        return f"{error.status} {error.message}"
    if isinstance(error, aiohttp.ClientPayloadError):
        return "the connection closed before the end of the reply."
    if isinstance(error, TimeoutError):
        return f"the connection timed out after {_CONNECT_TIMEOUT_SECONDS} s."
    return str(error) or type(error).__name__
