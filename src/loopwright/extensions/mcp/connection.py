"""One connection to an MCP server.

The SDK's client must be closed by the task that opened it, so each connection runs in its own task
on a background loop. Any task, thread or event loop can then use it and close it, in any order.
"""

import asyncio
import atexit
import contextlib
import logging
import os
import shutil
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, NamedTuple

import httpx2
from mcp import Client, ClientSession, StdioServerParameters, types
from mcp.client.session import ClientRequestContext
from mcp.client.sse import sse_client
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.dispatcher import ProgressFnT
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError

from loopwright.background import get_background_loop
from loopwright.errors import Error
from loopwright.extensions.mcp.config import ServerConfig
from loopwright.extensions.mcp.forms import convert_params, list_required_urls
from loopwright.extensions.mcp.listing import ListingCache
from loopwright.extensions.mcp.open_calls import STATE_PREFIX, OpenCall, OpenCalls, RoundResult
from loopwright.extensions.mcp.stdio import (
    MAX_MESSAGE_BYTES,
    RequestDetached,
    StdioDispatcher,
)
from loopwright.threads import in_thread, spawn

log = logging.getLogger("loopwright.mcp")

LOOP_NAME = "loopwright-mcp"
DISCONNECTION_ERRORS = ConnectionClosedError, SessionNotFoundError


class MCPServerError(Error):
    """An MCP server failed to start, to connect, to list its tools or to answer a query."""


class ToolRequest(NamedTuple):
    """One round of a call of the tool `name` with `arguments`, reporting to `on_progress`.

    A later round has the `responses` to the previous one, and its `request_state`.
    """

    name: str
    arguments: dict[str, Any]
    on_progress: ProgressFnT
    responses: types.InputResponses | None = None
    request_state: str | None = None

    def send_to(self, session: ClientSession) -> Awaitable[RoundResult]:
        return session.call_tool(
            self.name,
            self.arguments,
            progress_callback=self.on_progress,
            input_responses=self.responses,
            request_state=self.request_state,
            allow_input_required=True,
        )


class Connection:
    """One connection for `config`. It is created on the background loop and cannot be reopened."""

    def __init__(self, config: ServerConfig) -> None:
        self._config = config
        self._loop = asyncio.get_running_loop()
        self.pid = os.getpid()
        self.client: asyncio.Future[Client] = self._loop.create_future()
        self.listing_cache = ListingCache(config.name)
        self._diagnostics: deque[str] = deque(maxlen=8)  # The latest stderr lines or HTTP errors.
        self._direct_session: ClientSession | None = None
        self._dispatcher: StdioDispatcher | None = None
        self._open_calls = OpenCalls()
        self._query_count = 0
        self._has_cancelled_query = False
        self._needs_reconnection = False
        self._is_closing = False
        self._close_event = asyncio.Event()
        self._task = asyncio.create_task(self._run_client())
        if not _connections:
            # Register again, so that this hook runs before the one that stops the background loop.
            atexit.unregister(_close_connections)
            atexit.register(_close_connections)
        _connections.add(self)

    @property
    def is_usable(self) -> bool:
        return self.pid == os.getpid() and not self._is_closing

    @property
    def is_connected(self) -> bool:
        is_started = self.client.done() and not self.client.exception()
        return self.is_usable and is_started and not self._needs_reconnection

    @property
    def uses_handshake(self) -> bool:
        """Whether the negotiated protocol precedes 2026-07-28."""
        return self.client.result().session.discover_result is None

    @property
    def has_open_request(self) -> bool:
        requests = self._dispatcher and self._dispatcher.list_attached_requests()
        return bool(requests or self._open_calls or self._query_count)

    def has_open_call(self, id: str) -> bool:
        return id in self._open_calls

    def request_close(self) -> None:
        """Start closing the connection. This method is thread-safe."""
        self._is_closing = True
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._close_event.set)

    async def close(self) -> None:
        self.request_close()
        if not self.client.done():
            self._task.cancel()
        await asyncio.wait([self._task])

    async def _run_client(self) -> None:
        config, reason = self._config, "the connection was closed during startup"
        # On Windows, the SDK starts the process in a job object, which also kills its descendants.
        is_direct = config.command and os.name == "posix"
        dispatcher = self._dispatcher = StdioDispatcher(self.request_close) if is_direct else None
        on_elicitation = self._handle_elicitation if config.elicitation else None
        transport = self._open_http() if config.url else self._open_stdio(dispatcher)
        # The model receives results as text, so one that violates its schema is still usable.
        client = Client(
            transport,
            message_handler=self.listing_cache.handle_message,
            middleware=[self.listing_cache.drop_invalid_tools],
            elicitation_callback=on_elicitation,
            cache=None,
            validate_tool_results=False,
        )
        try:
            async with asyncio.timeout(config.startup_timeout) as start_timeout, client:
                start_timeout.reschedule(None)
                if dispatcher:
                    self._direct_session = dispatcher.create_session(client.session, on_elicitation)
                async with self._direct_session or contextlib.nullcontext():
                    self.client.set_result(client)
                    try:
                        await self._close_event.wait()
                    finally:
                        self._open_calls.cancel_waiting_calls()
                        await self.listing_cache.cancel_subscription()
        except Exception as error:
            reason = describe_error(error)
        finally:
            if not self.client.done():
                message = f"MCP server {config.name!r} did not start: {reason}."
                if self._diagnostics:
                    message += f" Output: {' | '.join(self._diagnostics):.600}"
                self.client.set_exception(MCPServerError(config.redact_secrets(message)))
                self.client.exception()  # Mark it as retrieved, since there may be no waiter.
            self.request_close()
            _connections.discard(self)
            log.debug("Disconnected from MCP server %r.", config.name)

    @contextlib.asynccontextmanager
    async def _open_stdio(self, dispatcher: StdioDispatcher | None) -> AsyncIterator[Any]:
        config, command = self._config, self._config.command
        path = os.path.join(config.cwd or "", command) if os.sep in command else command
        if not shutil.which(path, path=config.env.get("PATH")):
            raise FileNotFoundError(f"the command {command!r} was not found")
        read_fd, write_fd = os.pipe()

        def read_stderr() -> None:
            with open(read_fd, encoding="utf-8", errors="replace") as file:
                while line := file.readline(2000):
                    self._diagnostics.append(config.redact_secrets(line.strip()))
                    log.debug("%s: %r", config.name, self._diagnostics[-1])
            self.request_close()

        spawn(read_stderr)
        parameters = StdioServerParameters(
            command=command, args=config.args, env=config.env, cwd=config.cwd
        )
        open_transport = dispatcher.open_transport if dispatcher else stdio_client
        with open(write_fd, "w") as stderr:
            async with open_transport(parameters, stderr) as streams:
                stderr.close()  # `read_stderr` now reaches EOF when the server exits.
                yield streams

    @contextlib.asynccontextmanager
    async def _open_http(self) -> AsyncIterator[Any]:
        config, auth = self._config, self._config.auth or None
        if config.oauth and config.oauth.enabled and not auth:
            auth = config.oauth.build_auth()

        async def record_status(response: httpx2.Response) -> None:  # The SDK's errors omit it.
            if response.is_error:
                self._diagnostics.append(f"HTTP {response.status_code}")

        timeout = httpx2.Timeout(30, read=None)  # The tool's timeout limits each call.
        async with httpx2.AsyncClient(headers=config.headers, auth=auth, timeout=timeout) as client:
            client.event_hooks["response"] += [record_status, _limit_body_size]
            transport = streamable_http_client(
                config.url,
                http_client=client,
                keep_open_on_network_error=True,
                max_sse_event_size=MAX_MESSAGE_BYTES,
            )
            if config.type.lower() == "sse" or (not config.type and config.url.endswith("/sse")):
                transport = sse_client(
                    config.url, config.headers, auth=auth, max_sse_event_size=MAX_MESSAGE_BYTES
                )
            async with transport as streams:
                yield streams

    async def _handle_elicitation(
        self, context: ClientRequestContext, params: types.ElicitRequestParams
    ) -> Any:
        """Pass `params` to the call that caused it. The request and its `context` name no call."""
        try:
            call = self._find_asker(context.request_id)
            await in_thread(convert_params, self._config, params)
            if call.task.done():
                raise ValueError("its call has ended")
        except ValueError as error:
            message = self._config.redact_secrets(f"The question was refused: {error!s:.500}.")
            log.warning("MCP server %r: %s", self._config.name, message)
            return types.ErrorData(code=types.INVALID_REQUEST, message=message)
        return await self._open_calls.ask_question(call, params)

    def _find_asker(self, question_id: object) -> OpenCall:
        """Return the call that the server's current request, `question_id`, belongs to.

        Raises ValueError if that is ambiguous, because a guess could show it to another user.
        """
        calls = self._open_calls.list_possible_askers()
        if self._open_calls.is_asker_identified:
            if not calls:
                raise ValueError("its call has ended")
            return calls[0]
        is_current = not self._dispatcher or self._dispatcher.pop_question(question_id)
        if self.has_cancelled_request() and self.uses_handshake:
            # A server need not respond to a cancelled request, so only a reconnection ends this.
            self._needs_reconnection = True
            raise ValueError(
                "it may belong to an earlier request that timed out or was cancelled. "
                "The client reconnects before its next call, once no other call is open"
            )
        requests = self._dispatcher.list_attached_requests() if self._dispatcher else []
        has_other_request = self._query_count or self.has_cancelled_request() or not is_current
        if len(calls) + len(requests) != 1 or has_other_request:
            raise ValueError(
                "it names no call, and a tool call is not the only open request. "
                "Raise max_connections if the server keeps no state between calls"
            )
        if self._dispatcher and requests:
            return self._dispatcher.detach_request(requests[0], self._open_calls)
        return calls[0]

    def has_cancelled_request(self) -> bool:
        """Return whether the server may still be executing a request that has no caller."""
        if self._dispatcher:
            return self._has_cancelled_query or bool(self._dispatcher.cancelled_ids)
        return self._has_cancelled_query or self._open_calls.has_cancelled_call

    async def close_if_reconnection_is_due(self) -> None:
        """Close the connection if it refuses all questions and has no open request."""
        if not (self._needs_reconnection and self.pid == os.getpid()):
            return
        self._needs_reconnection = self.has_cancelled_request()
        if self._needs_reconnection and not self.has_open_request:
            await self.close()

    async def run_query[T](self, query: Callable[[Client], Awaitable[T]]) -> T:
        self._query_count += 1
        try:
            return await query(self.client.result())
        except asyncio.CancelledError:
            self._has_cancelled_query = True
            raise
        finally:
            self._query_count -= 1

    async def call_tool(self, request: ToolRequest) -> RoundResult:
        """Send `request` from any loop, once connected."""
        try:
            return await self._send_call(request)
        except DISCONNECTION_ERRORS:
            self.request_close()
            raise

    async def _send_call(self, request: ToolRequest) -> RoundResult:
        state = request.request_state
        if self._direct_session and not (state and state.startswith(STATE_PREFIX)):
            try:
                return await request.send_to(self._direct_session)
            except RequestDetached as detached:
                request = request._replace(request_state=detached.call_id)
        return await get_background_loop(LOOP_NAME).wait_for(self._call_on_loop(request))

    async def _call_on_loop(self, request: ToolRequest) -> RoundResult:
        client, state = self.client.result(), request.request_state or ""
        if client.session.discover_result is None and not state:
            state = self._open_calls.add_call(
                lambda on_progress: client.call_tool(
                    request.name, request.arguments, progress_callback=on_progress
                )
            ).id
        if client.session.discover_result is None or state.startswith(STATE_PREFIX):
            return await self._open_calls.continue_call(
                state, request.responses, request.on_progress
            )
        try:
            return await request.send_to(client.session)
        except MCPError as error:
            if error.code != types.HEADER_MISMATCH:
                raise
        # The call was rejected because the tool's header parameters have changed.
        await self.listing_cache.fetch_listing(client)
        return await request.send_to(client.session)


class _LimitedStream(httpx2.AsyncByteStream):
    def __init__(self, stream: httpx2.AsyncByteStream) -> None:
        self._stream = stream

    async def __aiter__(self) -> AsyncIterator[bytes]:
        byte_count = 0
        async for chunk in self._stream:
            if (byte_count := byte_count + len(chunk)) > MAX_MESSAGE_BYTES:
                raise httpx2.ReadError(f"the response exceeds {MAX_MESSAGE_BYTES >> 20} MB")
            yield chunk

    async def aclose(self) -> None:
        await self._stream.aclose()


async def _limit_body_size(response: httpx2.Response) -> None:
    """Limit a JSON `response`. The SDK limits only the events of a stream."""
    if not response.headers.get("content-type", "").lower().startswith("text/event-stream"):
        assert isinstance(response.stream, httpx2.AsyncByteStream)
        response.stream = _LimitedStream(response.stream)


_connections: set[Connection] = set()


def _close_connections() -> None:
    connections = [connection for connection in list(_connections) if connection.pid == os.getpid()]

    async def close_all_connections() -> None:
        await asyncio.gather(*(connection.close() for connection in connections))

    if connections:
        get_background_loop(LOOP_NAME).block_on(close_all_connections())


def describe_error(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, ConnectionClosedError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, TimeoutError):
        return "the request timed out"
    description = f"{error!s:.500}".rstrip(".") or type(error).__name__
    if urls := " and ".join(params.url for params in list_required_urls(error)):
        return f"{description}. It requires the user to visit {urls:.2000} first"
    return description
