"""The rounds of a tool call whose server asks questions. Each question pauses the run."""

import asyncio

import msgspec
from mcp import types

from loopwright.backoff import compute_backoff
from loopwright.errors import OutcomeUnknown, ToolError
from loopwright.extensions.mcp.client import URL_REQUIRED_STATE, ServerClient
from loopwright.extensions.mcp.config import ServerConfig
from loopwright.extensions.mcp.connection import ToolRequest
from loopwright.extensions.mcp.forms import (
    JSONObject,
    build_question,
    build_response,
    convert_params,
)
from loopwright.extensions.mcp.open_calls import STATE_PREFIX
from loopwright.threads import in_thread
from loopwright.tools.questions import Answer, QuestionRequired, RestartRequired

_MAX_QUESTIONS = 50


class _State(msgspec.Struct):
    """What the journal keeps of a call while it waits.

    `request_state` and the unanswered `requests` are the server's, and `responses` are not sent
    yet. `history` pairs each request with its response, and `reusable` has the pairs from before a
    restart that the server has not asked for again.
    """

    request_state: str | None = None
    requests: list[tuple[str, JSONObject]] = []
    responses: dict[str, JSONObject] = {}
    history: list[tuple[JSONObject, JSONObject]] = []
    reusable: list[tuple[JSONObject, JSONObject]] = []

    def add_response(self, response: JSONObject) -> None:
        key, request = self.requests.pop(0)
        self.responses[key] = response
        self.history.append((request, response))

    def reuse_responses(self) -> None:
        while self.requests:
            pair = next((pair for pair in self.reusable if pair[0] == self.requests[0][1]), None)
            if pair is None:
                return
            self.reusable.remove(pair)
            self.add_response(pair[1])

    def build_restart_state(self) -> _State:
        return _State(reusable=self.history + self.reusable)


async def complete_call(
    client: ServerClient,
    request: ToolRequest,
    start: types.InputRequiredResult | Answer,
    *,
    is_repeatable: bool,
) -> types.CallToolResult:
    """Continue the call `request` of `client` from `start`, until it has a result or must pause.

    If the server has lost the call, it is restarted without a decision only if it `is_repeatable`.
    """
    config, poll_count = client.config, 0
    if isinstance(start, Answer):
        state = await _apply_answer(config, start)
    else:
        await _add_requests(config, state := _State(), start)
    may_restart = isinstance(start, Answer) and not start.is_restart
    has_started = may_restart or not isinstance(start, Answer)
    while True:
        state.reuse_responses()
        if state.request_state == URL_REQUIRED_STATE:
            state = _build_retry_state(config, state, is_repeatable=is_repeatable)
            may_restart = has_started = False
        if state.requests:
            raise _build_signal(config, state)
        if has_started and not state.responses:  # The server is busy, and asks to be polled.
            await asyncio.sleep(compute_backoff(min(poll_count, 5), initial=0.05, maximum=1))
            poll_count += 1
        responses: types.InputResponses = {
            key: types.ElicitResult.model_validate(item) for key, item in state.responses.items()
        }
        try:
            result = await client.call_tool(
                request._replace(responses=responses or None, request_state=state.request_state)
            )
        except ToolError as error:
            if isinstance(error, OutcomeUnknown) or not has_started:
                raise
            # This round was rejected, but an earlier one may have had side effects.
            is_declined = any(item["action"] != "accept" for item in state.responses.values())
            if is_declined or not may_restart:
                raise OutcomeUnknown(str(error)) from None
            if not is_repeatable:
                raise RestartRequired(
                    f"The call cannot continue after its question. {error} An approval restarts "
                    "it with the same answers, and repeats whatever it did before it asked."
                ) from None
            state, may_restart, has_started = state.build_restart_state(), False, False
            continue
        if isinstance(result, types.CallToolResult):
            return result
        has_started = True
        await _add_requests(config, state, result)


def _build_retry_state(config: ServerConfig, state: _State, *, is_repeatable: bool) -> _State:
    """Return the state for resending a call that requires a visit to the URLs in `state`.

    Raises unless each visit is confirmed, and the call `is_repeatable` or had no earlier round.
    """
    earlier_history = state.history[: len(state.history) - len(state.responses)]
    if any(response["action"] != "accept" for response in state.responses.values()):
        error_type = OutcomeUnknown if earlier_history else ToolError
        raise error_type(
            f"MCP server {config.name!r} requires a visit to a URL, which the user declined."
        )
    if state.requests:
        raise _build_signal(config, state)
    if earlier_history and not is_repeatable:
        raise RestartRequired(
            "The call ended after its question, because it required a visit to a URL. An approval "
            "restarts it with the same answers, and repeats whatever it did before it asked."
        )
    # The confirmations are not reused: a second rejection means that a visit was incomplete.
    return _State(reusable=earlier_history + state.reusable)


async def _apply_answer(config: ServerConfig, answer: Answer) -> _State:
    state = msgspec.convert(answer.state, _State)
    try:
        state.add_response(await in_thread(build_response, state.requests[0][1], answer.text))
    except ValueError as error:
        if not answer.is_restart:
            raise _build_signal(config, state, str(error)) from None
    return state.build_restart_state() if answer.is_restart else state


async def _add_requests(
    config: ServerConfig, state: _State, result: types.InputRequiredResult
) -> None:
    """Start the round that `result` requests in `state`, or raise if it cannot be answered."""
    requests = result.input_requests or {}
    state.request_state, state.responses = result.request_state, {}
    try:
        if not requests and result.request_state is None:
            raise ValueError("it has neither inputRequests nor requestState")
        if len(state.history) + len(requests) > _MAX_QUESTIONS:
            raise ValueError(f"a call may ask at most {_MAX_QUESTIONS} questions")
        for key, request in requests.items():
            if not (isinstance(request, types.ElicitRequest) and config.elicitation):
                raise ValueError(f"{request.method} is not enabled in this client")
            state.requests.append((key, await in_thread(convert_params, config, request.params)))
    except ValueError as error:
        message = f"MCP server {config.name!r} sent an unusable input request: {error!s:.500}."
        # A call that stops at its first request has failed. After an answer, it may be half done.
        is_open = (result.request_state or "").startswith(STATE_PREFIX)
        error_type = OutcomeUnknown if state.history or is_open else ToolError
        raise error_type(config.redact_secrets(message)) from None


def _build_signal(config: ServerConfig, state: _State, error: str = "") -> QuestionRequired:
    question = build_question(config.name, state.requests[0][1])
    return QuestionRequired(question, msgspec.json.decode(msgspec.json.encode(state)), error)
