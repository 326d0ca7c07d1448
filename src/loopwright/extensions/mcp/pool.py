"""Additional connections to a server whose questions name no call.

Such a question can be attributed only if its connection has one open request. A call that finds the
primary connection in use therefore gets another, and keeps it while it waits for an answer.
"""

import asyncio
import logging
from collections import Counter

from loopwright.extensions.mcp.config import ServerConfig
from loopwright.extensions.mcp.connection import Connection, MCPServerError, ToolRequest
from loopwright.extensions.mcp.open_calls import RoundResult

log = logging.getLogger("loopwright.mcp")

IDLE_TIMEOUT_SECONDS = 60


class ConnectionPool:
    """The additional connections for `config`. Its coroutines run on the connections' loop."""

    def __init__(self, config: ServerConfig) -> None:
        self._config = config
        self._idle_timers: dict[Connection, asyncio.TimerHandle] = {}
        self._caller_counts = Counter[Connection]()  # Includes callers that have not sent yet.

    async def call_tool(self, primary: Connection, request: ToolRequest) -> RoundResult:
        """Send `request` on its call's connection, or an idle one, or else on `primary`."""
        connection = self._select_connection(primary, request.request_state)
        self._caller_counts[connection] += 1
        try:
            await asyncio.shield(connection.client)
            return await connection.call_tool(request)
        except MCPServerError as error:  # For example, the primary process holds a lock.
            log.warning("%s The call shares the first connection instead.", error)
            return await primary.call_tool(request)
        finally:
            self._caller_counts -= Counter([connection])
            if connection in self._idle_timers:
                self._restart_idle_timer(connection)

    def request_close(self) -> None:
        """Start closing the connections. This method is thread-safe."""
        for connection in list(self._idle_timers):
            connection.request_close()

    async def close(self) -> None:
        await asyncio.gather(*(connection.close() for connection in self._list_connections()))

    def _list_connections(self) -> list[Connection]:
        return [connection for connection in self._idle_timers if connection.is_usable]

    def _select_connection(self, primary: Connection, call_id: str | None) -> Connection:
        if call_id:
            owners = (item for item in self._list_connections() if item.has_open_call(call_id))
            return next(owners, primary)
        if self._is_idle(primary):
            return primary
        for connection in self._list_connections():
            if self._is_idle(connection):
                if not connection.has_cancelled_request():
                    return connection
                connection.request_close()  # It would refuse every question.
        if len(self._list_connections()) + 1 >= self._config.max_connections:
            return primary
        connection = Connection(self._config)
        self._restart_idle_timer(connection)
        return connection

    def _is_idle(self, connection: Connection) -> bool:
        return not (self._caller_counts[connection] or connection.has_open_request)

    def _restart_idle_timer(self, connection: Connection) -> None:
        if timer := self._idle_timers.get(connection):
            timer.cancel()
        self._idle_timers[connection] = asyncio.get_running_loop().call_later(
            IDLE_TIMEOUT_SECONDS, self._close_if_idle, connection
        )

    def _close_if_idle(self, connection: Connection) -> None:
        if connection.is_usable and not self._is_idle(connection):
            self._restart_idle_timer(connection)
        else:
            del self._idle_timers[connection]
            connection.request_close()
