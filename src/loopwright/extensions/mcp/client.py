"""The client of one MCP server, which reconnects and converts the SDK's errors."""

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable

import httpx2
from mcp import Client, types
from mcp.shared.exceptions import MCPError, SessionNotFoundError

from loopwright.background import get_background_loop
from loopwright.errors import InternalToolError, OutcomeUnknown, ToolError
from loopwright.extensions.mcp.config import ServerConfig
from loopwright.extensions.mcp.connection import (
    DISCONNECTION_ERRORS,
    LOOP_NAME,
    Connection,
    MCPServerError,
    ToolRequest,
    describe_error,
)
from loopwright.extensions.mcp.forms import list_required_urls
from loopwright.extensions.mcp.listing import Listing
from loopwright.extensions.mcp.open_calls import RoundResult
from loopwright.extensions.mcp.pool import ConnectionPool

log = logging.getLogger("loopwright.mcp")

URL_REQUIRED_STATE = "loopwright-url-required"
"""The `request_state` of a call that was rejected until its user has visited some URLs."""

_REFRESH_TIMEOUT_SECONDS = 5
_REJECTION_CODES = (
    types.INVALID_PARAMS,
    types.INVALID_REQUEST,
    types.METHOD_NOT_FOUND,
    types.URL_ELICITATION_REQUIRED,
)


class ServerClient:
    """A thread-safe client for `config` that connects on first use and after a disconnection."""

    def __init__(self, config: ServerConfig) -> None:
        self.config = config
        self._connection: Connection | None = None
        self._pool = ConnectionPool(config)

    @property
    def fresh_listing(self) -> Listing | None:
        """The latest result of `fetch_listing`, or None if it may be stale."""
        connection = self._connection
        if connection and connection.is_usable and connection.listing_cache.is_fresh:
            return connection.listing_cache.listing
        return None

    def request_close(self) -> None:
        if self._connection:
            self._connection.request_close()
        self._pool.request_close()

    async def close(self) -> None:
        if self._connection and self._connection.pid == os.getpid():
            await get_background_loop(LOOP_NAME).wait_for(self._close_connections(self._connection))

    async def _close_connections(self, primary: Connection) -> None:
        await asyncio.gather(primary.close(), self._pool.close())

    async def _get_connection(self) -> Connection:
        if self._connection:
            await self._connection.close_if_reconnection_is_due()
        if not (self._connection and self._connection.is_usable):
            self._connection = Connection(self.config)
        connection = self._connection
        await asyncio.shield(connection.client)
        return connection

    async def fetch_listing(self) -> Listing:
        """Return the server's tools, or its previous list if a refresh fails."""
        return await get_background_loop(LOOP_NAME).wait_for(self._refresh_listing())

    async def _refresh_listing(self) -> Listing:
        connection = await self._get_connection()
        previous_listing = connection.listing_cache.listing
        timeout = _REFRESH_TIMEOUT_SECONDS if previous_listing else self.config.timeout
        try:
            async with asyncio.timeout(timeout):
                return await connection.listing_cache.fetch_listing(connection.client.result())
        except Exception as error:
            reason = describe_error(error)
            message = f"MCP server {self.config.name!r} did not list its tools: {reason}."
            message = self.config.redact_secrets(message)
            if not previous_listing or isinstance(error, DISCONNECTION_ERRORS):
                connection.request_close()
            if not previous_listing:
                raise MCPServerError(message) from None
            # The server may be busy with another run's call, which closing would interrupt.
            log.warning("%s Its previous list is used.", message)
            return previous_listing

    async def send_query[T](self, action: str, query: Callable[[Client], Awaitable[T]]) -> T:
        """Return the result of `query`, which has no side effects. `action` names it in errors."""

        async def run_query(*, retry: bool) -> T:
            connection = await self._get_connection()
            try:
                async with asyncio.timeout(self.config.timeout):
                    return await connection.run_query(query)
            except Exception as error:
                if isinstance(error, DISCONNECTION_ERRORS):
                    connection.request_close()
                    if retry:
                        return await run_query(retry=False)
                reason = describe_error(error)
                message = f"MCP server {self.config.name!r} did not {action}: {reason}."
                raise MCPServerError(self.config.redact_secrets(message)) from None

        return await get_background_loop(LOOP_NAME).wait_for(run_query(retry=True))

    async def call_tool(self, request: ToolRequest, *, retry: bool = True) -> RoundResult:
        """Send `request`, and return the call's result or what the server needs to continue.

        `retry` applies only to a rejected session id, never to a request that may have executed.
        """
        connection = self._connection
        if not (connection and connection.is_connected):
            try:
                connection = await get_background_loop(LOOP_NAME).wait_for(self._get_connection())
            except MCPServerError as error:
                raise InternalToolError(f"Not run: {error}") from None
        try:
            if self.config.max_connections > 1 and connection.uses_handshake:
                pooled_call = self._pool.call_tool(connection, request)
                return await get_background_loop(LOOP_NAME).wait_for(pooled_call)
            return await connection.call_tool(request)
        except Exception as error:
            if self.config.elicitation and (urls := list_required_urls(error)):
                requests: types.InputRequests = {
                    str(index): types.ElicitRequest(params=params)
                    for index, params in enumerate(urls)
                }
                return types.InputRequiredResult(
                    input_requests=requests, request_state=URL_REQUIRED_STATE
                )
            if isinstance(error, SessionNotFoundError) and retry:  # A restarted server rejected it.
                return await self.call_tool(request, retry=False)
            message = f"MCP server {self.config.name!r}: {describe_error(error)}."
            is_rejected = isinstance(error, MCPError) and error.code in _REJECTION_CODES
            if is_rejected or isinstance(error.__cause__, httpx2.ConnectError):
                raise ToolError(self.config.redact_secrets(message)) from None
            raise OutcomeUnknown(self.config.redact_secrets(message)) from None
