"""The HTTP server of the scripted provider."""

import asyncio
import contextlib
import inspect
import json
import socket
import threading
import uuid
from dataclasses import replace

from aiohttp import web
from msgspec import structs

from loopwright.messages import Usage
from loopwright.models import model
from tests.support.provider import replies
from tests.support.provider.billing import PromptCache, truncate_turn
from tests.support.provider.requests import InvalidRequest, RecordedRequest
from tests.support.provider.script import ErrorResponse, RawResponse, Turn

MODEL_IDS = {
    "anthropic": "claude-sonnet-5-6",
    "openai-chat": "gpt-4o",
    "openai": "gpt-6.2-sol",
    "gemini": "gemini-3.8-flash",
}
PROTOCOLS = list(MODEL_IDS)
API_KEY = "key-for-the-scripted-provider"


class Provider:
    """The scripted server. It starts on construction; `close` or a `with` block stops it.

    Attributes:
        script: May be replaced or extended at any time.
        requests: Every request that was not rejected, as a `RecordedRequest`.
        max_concurrency: The highest number of requests that were in flight at once.
        usage_records: The `Usage` of each reply that started. `billed` is their sum.
        peers: The client address of every connection.
    """

    def __init__(self, script=(), *, window=None, cache=False, strict=True, tls=None):
        self.script = script if callable(script) else list(script)
        self.window, self.strict = window, strict
        self.requests, self.rejected, self.usage_records, self.peers = [], [], [], set()
        self.overflows = self.max_concurrency = self._in_flight_count = 0
        self._cache = PromptCache() if cache else None
        self._paused_texts, self._script_errors = set(), []
        listener = socket.create_server(("127.0.0.1", 0), backlog=2048)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{listener.getsockname()[1]}"
        ready_event = threading.Event()
        coroutine = self._run_server(listener, tls, ready_event)
        self._thread = threading.Thread(target=asyncio.run, args=(coroutine,), daemon=True)
        self._thread.start()
        ready_event.wait()

    def get_base_url(self, protocol):
        return self.url if protocol in ("anthropic", "gemini") else f"{self.url}/v1"

    def create_model(self, protocol="anthropic", **options):
        """Return a model that uses this server. `protocol` may also be a `provider:name`."""
        prefix, _, name = protocol.partition(":")
        defaults = {"base_url": self.get_base_url(prefix), "api_key": API_KEY}
        client = model(f"{prefix}:{name or MODEL_IDS[prefix]}", **defaults | options)
        client.initial_retry_delay = 0.002
        return client

    def get_environment(self):
        """Return environment variables that direct each of `PROTOCOLS` to this server."""
        return {
            **dict.fromkeys(("ANTHROPIC_API_KEY", "OPENAI_API_KEY", "GOOGLE_API_KEY"), API_KEY),
            **dict.fromkeys(("ANTHROPIC_BASE_URL", "GOOGLE_GEMINI_BASE_URL"), self.url),
            "OPENAI_BASE_URL": self.get_base_url("openai"),
        }

    @property
    def billed(self):
        return sum(self.usage_records, Usage())

    def close(self):
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._stop_event.set)
            self._thread.join()

    def __enter__(self):
        return self

    def __exit__(self, exception_type, *_):
        self.close()
        if self._script_errors:
            raise self._script_errors[0]
        assert exception_type or not (self.strict and self.rejected), f"Rejected: {self.rejected}"

    async def _run_server(self, listener, tls, ready_event):
        self._loop, self._stop_event = asyncio.get_running_loop(), asyncio.Event()
        server = web.Server(self._handle_request, access_log=None, handler_cancellation=True)
        tcp_server = await self._loop.create_server(server, sock=listener, ssl=tls, backlog=2048)
        ready_event.set()
        await self._stop_event.wait()
        self._loop.remove_reader(listener)
        await asyncio.sleep(0)  # Connections that were already accepted get their transports.
        tcp_server.close()
        await asyncio.sleep(0)
        tcp_server.abort_clients()
        await server.shutdown(0.01)
        await asyncio.sleep(0)  # The aborted transports close their sockets.

    async def _handle_request(self, request):
        self.peers.add(request.transport.get_extra_info("peername"))
        headers = {name.lower(): value for name, value in request.headers.items()}
        raw = await request.content.read()
        recorded_request = RecordedRequest(
            _detect_protocol(request.path), request.raw_path, headers, raw, len(self.requests)
        )
        self._in_flight_count += 1
        self.max_concurrency = max(self.max_concurrency, self._in_flight_count)
        try:
            item = await self._get_next_item(recorded_request)
            await asyncio.sleep(item.delay)
            if isinstance(item, ErrorResponse):
                retry_headers = (
                    {} if item.retry_after is None else {"retry-after": str(item.retry_after)}
                )
                error = replies.build_error(
                    recorded_request.protocol, item.status, item.message, item.code
                )
                return web.json_response(
                    error, status=item.status, headers=retry_headers | item.headers
                )
            response = web.StreamResponse()
            with contextlib.suppress(ConnectionError):
                send_response = (
                    self._send_raw_response if isinstance(item, RawResponse) else self._send_turn
                )
                await send_response(item, recorded_request, request, response)
            return response
        finally:
            self._in_flight_count -= 1

    async def _get_next_item(self, recorded_request):
        try:
            recorded_request.parse_body(self._paused_texts)
        except (InvalidRequest, KeyError, ValueError, TypeError) as error:
            self.rejected.append(repr(error))
            return ErrorResponse(400, repr(error))
        if self.window and recorded_request.tokens > self.window:
            self.overflows += 1
            return ErrorResponse(
                400,
                replies.build_overflow_message(
                    recorded_request.protocol, recorded_request.tokens, self.window
                ),
            )
        self.requests.append(recorded_request)
        if not self.script:
            return ErrorResponse(400, "The script has no more items.")
        try:
            item = self.script(recorded_request) if callable(self.script) else self.script.pop(0)
            item = await item if inspect.isawaitable(item) else item
        except Exception as error:
            self._script_errors.append(error)
            return ErrorResponse(400, f"The script raised {error!r}")
        return Turn(item) if isinstance(item, str) else item

    async def _send_raw_response(self, body, recorded_request, request, response):
        response.set_status(body.status)
        response.headers.update(body.headers)
        await response.prepare(request)
        for chunk in [body.data] if isinstance(body.data, bytes) else body.data:
            await response.write(chunk)
            await asyncio.sleep(body.chunk_delay)

    def _record_usage(self, turn, recorded_request):
        turn, output_tokens = truncate_turn(turn, recorded_request.max_tokens)
        for tool_use in turn.calls:
            tool_use.id = f"call_{uuid.uuid4().hex[:16]}" if tool_use.id is None else tool_use.id
        usage = self._cache.compute_usage(recorded_request, output_tokens) if self._cache else None
        usage = structs.replace(
            usage or Usage(recorded_request.tokens, 0, 0, output_tokens), searches=+turn.search
        )
        self.usage_records.append(turn.usage or usage)
        if turn.stop == "pause":
            self._paused_texts.add(turn.text)
        return turn, self.usage_records[-1]

    async def _send_turn(self, turn, recorded_request, request, response):
        turn, usage = self._record_usage(
            replace(turn, calls=list(map(replace, turn.calls))), recorded_request
        )
        document, events, final_events = replies.REPLY_BUILDERS[recorded_request.protocol](
            turn, usage, recorded_request
        )
        error_body = replies.build_error(
            recorded_request.protocol, 503, "Overloaded", "overloaded_error"
        )
        response.content_type = (
            "text/event-stream" if recorded_request.stream else "application/json"
        )
        await response.prepare(request)
        if recorded_request.stream:
            buffer = bytearray()
            for event in [*events, replies.DELAY_MARKER]:
                if event is not replies.DELAY_MARKER:
                    buffer += replies.encode_sse(event)
                elif turn.chunk_delay or turn.finish_event:
                    await response.write(bytes(buffer))
                    buffer.clear()
                    await asyncio.sleep(turn.chunk_delay)
            while turn.finish_event and not turn.finish_event.is_set():
                await asyncio.sleep(0.005)
            trailing_events = {"": final_events, "error": [error_body]}.get(turn.fault, [])
            data = bytes(buffer) + b"".join(map(replies.encode_sse, trailing_events))
        else:
            data = json.dumps(error_body if turn.fault == "error" else document).encode()
            data = data if turn.fault in ("", "error") else data[:-9]
        if turn.fault in ("", "error", "eof"):
            return await response.write_eof(data)
        await response.write(data)
        while turn.fault != "cut":
            await asyncio.sleep(0.02)
            if turn.fault == "pings":
                await response.write(b": ping\n\n" if recorded_request.stream else b" ")
        return request.transport.close()


def _detect_protocol(path):
    if path.endswith("/chat/completions"):
        return "openai-chat"
    if path.endswith("/responses"):
        return "openai"
    return "gemini" if path.lower().endswith("generatecontent") else "anthropic"
