"""The POSIX stdio transport to a local MCP server, with a low-overhead path for tool calls.

The SDK's client performs the handshake, lists tools and handles server requests. Its streams and
tasks cost more CPU than the rest of a step, so tool calls use a second session, whose dispatcher
writes directly to the server's stdin.
"""

import asyncio
import contextlib
import itertools
import json
import logging
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any, NamedTuple

import anyio
import msgspec
from anyio.abc import ObjectReceiveStream, ObjectSendStream, TaskStatus
from mcp import ClientSession, StdioServerParameters, types
from mcp.client.session import ElicitationFnT
from mcp.client.stdio import get_default_environment
from mcp.shared.dispatcher import CallOptions, ProgressFnT
from mcp.shared.exceptions import ConnectionClosedError, MCPError
from mcp.shared.message import SessionMessage
from opentelemetry.propagate import inject

from loopwright.extensions.mcp.open_calls import OpenCall, OpenCalls
from loopwright.processes import kill_group, start_group
from loopwright.threads import settle

log = logging.getLogger("loopwright.mcp")

MAX_MESSAGE_BYTES = 64 * 2**20
MAX_BLOCKS = 10_000  # In one tool result.
_EXIT_TIMEOUT_SECONDS = 2
_MAX_UNHANDLED_QUESTIONS = 100
# Kills the server's process group when the server exits, even if this process was killed first.
_CLEANUP_WRAPPER = ["/bin/sh", "-c", '"$@"; kill -s KILL -- -$$', "sh"]


class _PendingRequest(NamedTuple):
    response: asyncio.Future[dict[str, Any]]
    on_progress: ProgressFnT | None
    is_detached: bool = False


class RequestDetached(Exception):
    """The server asked a question, so the request continues as the open call `call_id`."""

    def __init__(self, call_id: str) -> None:
        self.call_id = call_id


class StdioDispatcher:
    """An SDK `Dispatcher` that sends from any event loop, and calls `on_close` when it closes."""

    def __init__(self, on_close: Callable[[], None]) -> None:
        self._on_close = on_close
        self._loop = asyncio.get_running_loop()
        self._request_counter = itertools.count()
        self._pending: dict[object, _PendingRequest] = {}
        self.cancelled_ids: set[object] = set()  # The server has not responded to these requests.
        self._request_ids_by_question: dict[object, set[object]] = {}
        self._stdin: asyncio.StreamWriter | None = None
        self._close_reason = "Connection closed"

    @contextlib.asynccontextmanager
    async def open_transport(
        self, server: StdioServerParameters, stderr: Any
    ) -> AsyncIterator[Any]:
        """Like the SDK's `stdio_client`, start `server` with `stderr` and yield its streams."""
        start = asyncio.create_subprocess_exec(
            *(*_CLEANUP_WRAPPER, server.command, *server.args),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=stderr,
            env=get_default_environment() | (server.env or {}),
            cwd=server.cwd,
            start_new_session=True,
            limit=MAX_MESSAGE_BYTES,
        )
        process = await start_group(start, _kill_process)
        assert process.stdin and process.stdout
        self._stdin = process.stdin
        to_client, read_stream = anyio.create_memory_object_stream[SessionMessage]()
        write_stream, from_client = anyio.create_memory_object_stream[SessionMessage]()
        tasks: list[asyncio.Task[Any]] = [
            asyncio.create_task(self._read_messages(process.stdout, to_client)),
            asyncio.create_task(self._forward_messages(from_client)),
        ]
        try:
            with read_stream, write_stream:
                yield read_stream, write_stream
        finally:  # The specified shutdown sequence: close stdin, then SIGTERM, then SIGKILL.
            self._mark_closed()
            process.stdin.close()
            tasks.append(asyncio.create_task(process.wait()))
            if (await asyncio.wait(tasks, timeout=_EXIT_TIMEOUT_SECONDS))[1]:
                for is_graceful in (True, False):
                    kill_group(process.pid, graceful=is_graceful)
                    await asyncio.wait(tasks, timeout=_EXIT_TIMEOUT_SECONDS)
            for task in tasks:
                task.cancel()

    def create_session(
        self, negotiated_session: ClientSession, on_elicitation: ElicitationFnT | None
    ) -> ClientSession:
        """Return a session on this dispatcher that reuses the handshake of `negotiated_session`.

        With `on_elicitation`, its requests declare that capability.
        """
        handshake = negotiated_session.discover_result or negotiated_session.initialize_result
        assert handshake
        session = ClientSession(
            dispatcher=self, elicitation_callback=on_elicitation, validate_tool_results=False
        )
        session.adopt(handshake)
        return session

    async def run(
        self, *_: Any, task_status: TaskStatus[None] = anyio.TASK_STATUS_IGNORED, **_handlers: Any
    ) -> None:
        """Report readiness to `task_status`. The SDK's client handles the server's requests."""
        task_status.started()

    async def notify(
        self, method: str, params: Mapping[str, Any] | None, opts: CallOptions | None = None
    ) -> None:
        line = _encode_message(method=method, params=params or {})
        self._loop.call_soon_threadsafe(self._write_line, line)

    async def send_raw_request(
        self, method: str, params: Mapping[str, Any] | None, opts: CallOptions | None = None
    ) -> dict[str, Any]:
        id = f"call-{next(self._request_counter)}"  # The SDK's client uses integer ids.
        params, on_progress = params or {}, opts.get("on_progress") if opts else None
        inject(meta := {**params.get("_meta", {}), "progressToken": id})
        line = _encode_message(id=id, method=method, params={**params, "_meta": meta})
        response = asyncio.get_running_loop().create_future()
        request = _PendingRequest(response, on_progress)
        self._loop.call_soon_threadsafe(self._write_request, id, request, line)
        try:
            return await request.response
        except asyncio.CancelledError:
            with contextlib.suppress(RuntimeError):  # The connection's loop is closed.
                self._loop.call_soon_threadsafe(self._cancel_request, id)
            raise

    def list_attached_requests(self) -> list[object]:
        """Return the id of each request whose caller waits for the response."""
        return [id for id, request in self._pending.items() if not request.is_detached]

    def pop_question(self, id: object) -> bool:
        """Forget the question `id`. Return whether the same requests are open as at its arrival.

        The SDK handles a question later than this dispatcher handles the response that follows it.
        """
        return self._request_ids_by_question.pop(id, None) == {*self._pending, *self.cancelled_ids}

    def detach_request(self, id: object, open_calls: OpenCalls) -> OpenCall:
        """Move the request `id` to `open_calls`, so that it can outlive its caller's event loop."""
        response: asyncio.Future[dict[str, Any]] = self._loop.create_future()

        async def wait_for_response(_: ProgressFnT) -> types.CallToolResult:
            try:
                return types.CallToolResult.model_validate(await response, by_name=False)
            finally:
                self._cancel_request(id)

        call, request = open_calls.add_call(wait_for_response), self._pending[id]
        self._pending[id] = _PendingRequest(response, call.report_progress, is_detached=True)
        settle(request.response, None, RequestDetached(call.id))
        return call

    def _write_request(self, id: str, request: _PendingRequest, line: bytes) -> None:
        self._pending[id] = request
        self._write_line(line)

    def _cancel_request(self, id: object) -> None:
        if self._pending.pop(id, None):
            self.cancelled_ids.add(id)
            line = _encode_message(method="notifications/cancelled", params={"requestId": id})
            self._write_line(line)

    def _write_line(self, line: bytes) -> None:
        if self._stdin and not self._stdin.is_closing():
            self._stdin.write(line)
        else:
            self._mark_closed()

    def _mark_closed(self) -> None:
        self._stdin = None
        self._on_close()
        while self._pending:
            error = ConnectionClosedError(types.CONNECTION_CLOSED, self._close_reason)
            settle(self._pending.popitem()[1].response, None, error)

    async def _forward_messages(self, from_client: ObjectReceiveStream[SessionMessage]) -> None:
        async with from_client:
            async for envelope in from_client:
                text = envelope.message.model_dump_json(by_alias=True, exclude_unset=True)
                self._write_line(f"{text}\n".encode())

    async def _read_messages(
        self, stdout: asyncio.StreamReader, to_client: ObjectSendStream[SessionMessage]
    ) -> None:
        try:
            async with to_client:
                while line := await stdout.readline():
                    if (message := _parse_message(line)) and not await self._route_message(message):
                        with contextlib.suppress(anyio.BrokenResourceError):  # The client closed.
                            await to_client.send(SessionMessage(message))
        except ValueError:
            self._close_reason = f"it sent a message over the {MAX_MESSAGE_BYTES >> 20} MB limit"
        except RecursionError:
            self._close_reason = "it sent a message that is nested too deeply to parse"
        finally:
            self._mark_closed()
        while await stdout.read(2**16):  # A server that is blocked on a full pipe cannot exit.
            pass

    async def _route_message(self, message: types.JSONRPCMessage) -> bool:
        """Deliver `message` to its pending request. Return False if it is for the SDK's client."""
        match message:
            case types.JSONRPCResponse(id=id) if id in self._pending:
                if isinstance(blocks := message.result.get("content"), list):
                    del blocks[MAX_BLOCKS + 1 :]  # The SDK would validate those that are omitted.
                settle(self._pending.pop(id).response, message.result)
            case types.JSONRPCError(id=id) if id in self._pending:
                error = MCPError.from_error_data(message.error)
                settle(self._pending.pop(id).response, None, error)
            case types.JSONRPCResponse(id=id) | types.JSONRPCError(id=id) if (
                id in self.cancelled_ids
            ):
                self.cancelled_ids.remove(id)
            case types.JSONRPCRequest(method="elicitation/create", id=id):
                if len(self._request_ids_by_question) >= _MAX_UNHANDLED_QUESTIONS:
                    self._request_ids_by_question.clear()  # The SDK rejected them by itself.
                self._request_ids_by_question[id] = {*self._pending, *self.cancelled_ids}
                return False
            case types.JSONRPCNotification(method="notifications/progress"):
                with contextlib.suppress(ValueError):
                    params = types.ProgressNotificationParams.model_validate(message.params)
                    request = self._pending.get(params.progress_token)
                    if request and request.on_progress:
                        await request.on_progress(params.progress, params.total, params.message)
            case _:
                return False
        return True


async def _kill_process(process: asyncio.subprocess.Process) -> None:
    kill_group(process.pid)
    await asyncio.wait_for(process.communicate(b""), _EXIT_TIMEOUT_SECONDS)  # Closes the pipes.


def _encode_message(**fields: Any) -> bytes:
    return msgspec.json.encode({"jsonrpc": "2.0", **fields}) + b"\n"


def _parse_message(line: bytes) -> types.JSONRPCMessage | None:
    """Parse `line` with `json`, which accepts the NaNs and lone surrogates that servers send."""
    try:
        data = json.loads(line.decode(errors="replace"))
        return types.jsonrpc_message_adapter.validate_python(data, by_name=False)
    except (ValueError, RecursionError) as error:
        if isinstance(error, RecursionError) and line.startswith(b"{"):
            raise  # It may be a response, whose request would otherwise wait for its timeout.
        log.debug("Ignored a %d-byte line of server output that is not JSON-RPC.", len(line))
        return None
