"""Elicitation before protocol 2026-07-28, in which a server asks while the call is in flight.

The request stays open on the connection's loop. Its caller gets an `InputRequiredResult` and
continues it with a `request_state`, as in the later protocol.
"""

import asyncio
import contextvars
import os
from collections.abc import Awaitable, Callable

from mcp import types
from mcp.shared.dispatcher import ProgressFnT
from mcp.shared.exceptions import MCPError

STATE_PREFIX = "loopwright-open-call:"
ANSWER_TIMEOUT_SECONDS = 3600

type RoundResult = types.CallToolResult | types.InputRequiredResult
type SendRequest = Callable[[ProgressFnT], Awaitable[types.CallToolResult]]

# The SDK runs the handler of a request from an HTTP response stream in the context of its call.
_current_call: contextvars.ContextVar[OpenCall] = contextvars.ContextVar("open_call")


class OpenCall:
    """The `task` that runs `send_request`, and the `questions` that its server waits on."""

    def __init__(self, send_request: SendRequest) -> None:
        self.id = STATE_PREFIX + os.urandom(16).hex()
        self.questions: dict[str, tuple[types.ElicitRequest, asyncio.Future[object]]] = {}
        self.changed = asyncio.Event()
        self.on_progress: ProgressFnT | None = None
        self.expiry: asyncio.TimerHandle | None = None
        self.task = asyncio.create_task(self._run_request(send_request))
        self.task.add_done_callback(self._handle_completion)

    async def _run_request(self, send_request: SendRequest) -> types.CallToolResult:
        _current_call.set(self)
        return await send_request(self.report_progress)

    async def report_progress(
        self, progress: float, total: float | None, message: str | None
    ) -> None:
        if self.on_progress:
            await self.on_progress(progress, total, message)

    def _handle_completion(self, task: asyncio.Task[types.CallToolResult]) -> None:
        if not task.cancelled():
            task.exception()  # Mark it as retrieved, since the run may never resume.
        for _, response in self.questions.values():
            if not response.done():
                response.set_result(types.ElicitResult(action="cancel"))
        self.changed.set()


class OpenCalls:
    """The open calls of one connection. Every method runs on that connection's loop."""

    def __init__(self) -> None:
        self._calls: dict[str, OpenCall] = {}
        self.has_cancelled_call = False

    def __len__(self) -> int:
        return len(self._calls)

    def __contains__(self, id: str) -> bool:
        return id in self._calls

    def add_call(self, send_request: SendRequest) -> OpenCall:
        call = OpenCall(send_request)
        self._calls[call.id] = call
        self._schedule_expiry(call)
        return call

    @property
    def is_asker_identified(self) -> bool:
        """Whether the server's current request arrived in the HTTP response to a call."""
        return _current_call.get(None) is not None

    def list_possible_askers(self) -> list[OpenCall]:
        """Return the calls that the server's current request may belong to."""
        if call := _current_call.get(None):
            return [] if call.task.done() else [call]
        return [call for call in self._calls.values() if not call.task.done()]

    async def ask_question(self, call: OpenCall, params: types.ElicitRequestParams) -> object:
        """Return the response to `params`, which the caller of `call` supplies."""
        key, response = os.urandom(8).hex(), asyncio.get_running_loop().create_future()
        call.questions[key] = types.ElicitRequest(params=params), response
        call.changed.set()
        try:
            return await response
        finally:
            call.questions.pop(key, None)

    async def continue_call(
        self, id: str, responses: types.InputResponses | None, on_progress: ProgressFnT
    ) -> RoundResult:
        """Deliver `responses` to the call `id`. Return its result or next questions."""
        if (call := self._calls.get(id)) is None:
            raise MCPError(types.INVALID_PARAMS, "the request that asked is no longer open")
        if call.expiry:
            call.expiry.cancel()
        for key, response in (responses or {}).items():
            if (question := call.questions.pop(key, None)) and not question[1].done():
                question[1].set_result(response)
            elif call.task.done() and _has_failed(call):
                self._remove_call(call)
                raise MCPError(types.INVALID_PARAMS, "it stopped waiting for the answer")
        call.on_progress = on_progress
        try:
            while not (call.task.done() or call.questions):
                call.changed.clear()
                await call.changed.wait()
        except asyncio.CancelledError:
            self._remove_call(call)
            raise
        finally:
            call.on_progress = None
        if call.task.done():
            self._remove_call(call)
            return call.task.result()
        self._schedule_expiry(call)
        requests: types.InputRequests = {key: item[0] for key, item in call.questions.items()}
        return types.InputRequiredResult(input_requests=requests, request_state=id)

    def _schedule_expiry(self, call: OpenCall) -> None:
        loop = asyncio.get_running_loop()
        call.expiry = loop.call_later(ANSWER_TIMEOUT_SECONDS, self._remove_call, call)

    def _remove_call(self, call: OpenCall) -> None:
        self._calls.pop(call.id, None)
        self.has_cancelled_call |= call.task.cancel()

    def cancel_waiting_calls(self) -> None:
        """Cancel the calls that wait for an answer. Closing the connection fails the others."""
        for call in list(self._calls.values()):
            if call.expiry and not call.expiry.cancelled():
                call.expiry.cancel()
                self._remove_call(call)


def _has_failed(call: OpenCall) -> bool:
    return call.task.cancelled() or bool(call.task.exception()) or call.task.result().is_error
