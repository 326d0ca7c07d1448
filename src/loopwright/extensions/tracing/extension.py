"""Record a span and metrics for each run, provider request and tool call."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec
from opentelemetry import context, metrics, trace
from opentelemetry.trace import Span, SpanKind, StatusCode

from loopwright.context import Context
from loopwright.errors import check_type
from loopwright.extension import Extension, Order, ProceedModel, ProceedRun, ProceedTool
from loopwright.messages import Call, Message, Prompt, Reply, Text, Thinking, ToolResult, Usage
from loopwright.models import Model, Request, TransportState
from loopwright.models.auth import Endpoint
from loopwright.models.errors import ModelError
from loopwright.result import Halted, Result
from loopwright.secret_patterns import mask_secrets

_CAPTURE_VARIABLE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
_MAX_RESULT_CHARS = 40_000
_DURATION_BUCKETS = [0.01 * 2**exponent for exponent in range(16)]
_FINISH_REASONS = {"end": "stop", "refusal": "content_filter"}
_PROVIDER_NAMES = {
    "openai-chat": "openai",
    "gemini": "gcp.gemini",
    "vertex": "gcp.vertex_ai",
    "vertex-claude": "gcp.vertex_ai",
    "bedrock": "aws.bedrock",
    "bedrock-mantle": "aws.bedrock",
    "azure": "azure.ai.openai",
    "azure-chat": "azure.ai.openai",
    "mistral": "mistral_ai",
    "xai": "x_ai",
}


@dataclass
class _RunState:
    span_context: context.Context | None = None
    failed_attempts: int = 0


class Tracing(Extension):
    """Emit OpenTelemetry spans and metrics. Enabled by default once a tracer provider is set.

    OpenTelemetry is not imported until then. Names follow version 0.1.0 of the GenAI semantic
    conventions, which is still in development.

    Args:
        content: Whether to record prompts, replies, arguments and results. Defaults to the value of
            OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT. A `chat` span then has the reply
            from before any output guardrail. Secrets in the text of a failed tool call are masked.
        tracer_provider: Defaults to the global tracer provider.
        meter_provider: Defaults to the global meter provider.

    Spans:
        - `invoke_agent NAME` covers a run or a resume, and has its tokens, `loopwright.cost_usd`
          and `loopwright.status`. A sub-agent's span nests under its tool call.
        - `chat MODEL` covers one attempt. It has tokens (with cache reads, cache writes and
          reasoning), the finish reason, `loopwright.cost_usd`, `loopwright.retry`, and the time to
          the first text, thinking or complete call of a streamed reply.
        - Its `gen_ai.response.model` is the requested model unless the response names another. It
          has `gen_ai.response.id` and `loopwright.request_id` if the provider sent them, and a
          failed attempt keeps its request id. `server.address` and `server.port` come from the
          request's URL, even through a proxy, and a custom model has neither.
        - `execute_tool NAME` covers a call. Its `loopwright.status` is `unfinished` if the call
          paused or was cancelled. A program's calls nest under `run_code`, which has a new span in
          each resume.
        - An external call or a question has one span when it pauses and one when its result
          arrives. Both have `loopwright.pending_reason`, and neither counts in the duration metric.
        - A failed span has `error.type`: an HTTP status, a result's status, `halted.REASON` or an
          exception's class. It has no message, because messages can quote the conversation.

    Metrics:
        - Histograms in seconds: `gen_ai.invoke_agent.duration`, `gen_ai.execute_tool.duration`,
          `gen_ai.client.inference.duration` and `gen_ai.client.inference.time_to_first_chunk`.
        - Counters under `gen_ai.client.inference.usage`: `.input_tokens`, `.output_tokens`,
          `.reasoning.output_tokens`, `.cache_read.input_tokens` and `.cache_write.input_tokens`.
        - The counters `loopwright.cost` and `loopwright.retries`.
    """

    order = Order.TRACING

    def __init__(
        self,
        *,
        content: bool | None = None,
        tracer_provider: trace.TracerProvider | None = None,
        meter_provider: metrics.MeterProvider | None = None,
    ) -> None:
        check_type("content", content, bool | None, "a bool or None")
        check_type("tracer_provider", tracer_provider, trace.TracerProvider | None, "a provider")
        check_type("meter_provider", meter_provider, metrics.MeterProvider | None, "a provider")
        if content is None:
            setting = os.environ.get(_CAPTURE_VARIABLE, "").lower()
            content = setting in ("true", "span_only", "span_and_event")
        self._record_content = content
        self._tracer = trace.get_tracer("loopwright", tracer_provider=tracer_provider)
        meter = metrics.get_meter("loopwright", meter_provider=meter_provider)
        create_histogram = partial(
            meter.create_histogram, unit="s", explicit_bucket_boundaries_advisory=_DURATION_BUCKETS
        )
        self._durations = {
            "invoke_agent": create_histogram("gen_ai.invoke_agent.duration"),
            "chat": create_histogram("gen_ai.client.inference.duration"),
            "execute_tool": create_histogram("gen_ai.execute_tool.duration"),
        }
        self._first_chunk_time = create_histogram("gen_ai.client.inference.time_to_first_chunk")
        self._retry_counter = meter.create_counter("loopwright.retries", "{attempt}")
        self._cost_counter = meter.create_counter("loopwright.cost", "{USD}")
        self._token_counters = {
            key: meter.create_counter(key.replace("gen_ai.", "gen_ai.client.inference."), "{token}")
            for key in _get_token_counts(Usage())
        }

    async def wrap_run(
        self, ctx: Context[Any], prompt: Prompt | None, proceed: ProceedRun
    ) -> Result[Any]:
        name, totals = ctx.agent.name, ctx.state.tally
        labels = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": name}
        initial_counts, initial_usd = _get_token_counts(totals.usage), totals.usd
        unpriced_count = len(ctx.state.run.unpriced_charges)
        with self._start_span(ctx, name, labels) as span:
            ctx.scratch[self] = _RunState(trace.set_span_in_context(span))
            try:
                result = await proceed(prompt)
            finally:
                totals = ctx.state.tally
                for key, count in _get_token_counts(totals.usage).items():
                    span.set_attribute(key, count - initial_counts[key])
                if len(ctx.state.run.unpriced_charges) == unpriced_count:
                    span.set_attribute("loopwright.cost_usd", totals.usd - initial_usd)
            span.set_attribute("loopwright.status", "done" if result.done else "paused")
            return result

    async def wrap_attempt(
        self, ctx: Context[Any], model: Model, request: Request, proceed: ProceedModel
    ) -> Reply:
        provider, _, name = model.name.partition(":")
        labels = {
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": _PROVIDER_NAMES.get(provider, provider),
            "gen_ai.request.model": name or provider,
        }
        run_state = ctx.scratch.get(self) or _RunState()
        start_time, first_chunk_seconds = time.perf_counter(), None

        def forward_chunk(receiver: Callable[[Any], None] | None, chunk: Any) -> None:
            nonlocal first_chunk_seconds
            first_chunk_seconds = first_chunk_seconds or time.perf_counter() - start_time
            if receiver:
                receiver(chunk)

        with self._start_span(ctx, name or provider, labels) as span:
            if run_state.failed_attempts:
                span.set_attribute("loopwright.retry", run_state.failed_attempts)
                self._retry_counter.add(1, labels)
            run_state.failed_attempts += 1
            emit = partial(forward_chunk, request.emit)
            on_call = partial(forward_chunk, request.transport.on_call)
            transport = TransportState(on_call, request.transport.cache)
            try:
                reply = await proceed(request.replace(emit=emit, transport=transport))
            finally:  # A cloud's address is resolved by the first request.
                span.set_attributes(_get_server_attributes(model))
            run_state.failed_attempts = 0
            self._record_reply(span, reply, first_chunk_seconds, labels)
            if self._record_content and span.is_recording():
                span.set_attributes(_build_content_attributes(request, reply))
            return reply

    async def wrap_tool(self, ctx: Context[Any], call: Call, proceed: ProceedTool) -> ToolResult:
        setup = ctx.state.setup
        # The model can send any name, and metric labels must have bounded cardinality.
        is_known = ctx.is_in_program or (setup and call.name in setup.tools)
        name = call.name if is_known else "unlisted"
        labels = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": name}
        with self._start_span(ctx, name, labels) as span:
            span.set_attributes({"gen_ai.tool.call.id": call.id, "gen_ai.tool.type": "function"})
            result = await proceed(call)
            if result.failed:
                labels["error.type"] = result.status
            if self._record_content and span.is_recording():
                span.set_attribute("gen_ai.tool.call.arguments", _encode_json(call.arguments))
                text = _get_result_text(result)[:_MAX_RESULT_CHARS]
                span.set_attribute("gen_ai.tool.call.result", text)
            return result

    @contextmanager
    def _start_span(self, ctx: Context[Any], target: str, labels: dict[str, str]) -> Iterator[Span]:
        operation, start_time = labels["gen_ai.operation.name"], time.perf_counter()
        kind = SpanKind.CLIENT if operation == "chat" else SpanKind.INTERNAL
        # A read-only call can start during a streaming request, but its parent is the run's span.
        is_direct_call = operation == "execute_tool" and not ctx.is_in_program
        run_state = ctx.scratch.get(self) if is_direct_call else None
        parent = run_state.span_context if run_state else None
        attributes = labels | {"gen_ai.conversation.id": ctx.session}
        span = self._tracer.start_span(f"{operation} {target}", parent, kind, attributes)
        token = context.attach(trace.set_span_in_context(span))
        try:
            yield span
        except Exception as error:  # The message is omitted, because it may contain private data.
            labels["error.type"] = _get_error_type(error)
            if isinstance(error, ModelError) and error.request_id:
                span.set_attribute("loopwright.request_id", error.request_id)
            raise
        except BaseException:  # Cancelled, or paused for approval.
            span.set_attribute("loopwright.status", "unfinished")
            raise
        finally:
            if error_type := labels.get("error.type"):
                span.set_attribute("error.type", error_type)
                span.set_status(StatusCode.ERROR)
            if reason := operation == "execute_tool" and _get_external_reason(ctx):
                span.set_attribute("loopwright.pending_reason", reason)
            else:  # An external call runs elsewhere, so its spans do not measure its duration.
                self._durations[operation].record(time.perf_counter() - start_time, labels)
            context.detach(token)
            span.end()

    def _record_reply(
        self, span: Span, reply: Reply, first_chunk_seconds: float | None, labels: dict[str, str]
    ) -> None:
        span.set_attribute("gen_ai.response.finish_reasons", (_get_finish_reason(reply),))
        identifiers = {
            "gen_ai.response.id": reply.response_id,
            "gen_ai.response.model": reply.served_model or labels["gen_ai.request.model"],
            "loopwright.request_id": reply.request_id,
        }
        span.set_attributes({key: value for key, value in identifiers.items() if value})
        for key, count in _get_token_counts(reply.usage).items():
            span.set_attribute(key, count)
            if count:
                self._token_counters[key].add(count, labels)
        if reply.cost is not None:
            span.set_attribute("loopwright.cost_usd", reply.cost)
        if reply.cost:
            self._cost_counter.add(reply.cost, labels)
        if first_chunk_seconds is not None:
            span.set_attribute("gen_ai.response.time_to_first_chunk", first_chunk_seconds)
            self._first_chunk_time.record(first_chunk_seconds, labels)


def _get_external_reason(ctx: Context[Any]) -> str:
    """Return `external` or `question` if the caller supplies the result of `ctx.call`."""
    record = ctx.state.calls.get(ctx.call.id) if ctx.call else None
    pending = record.pending if record else None
    return pending.reason if pending and pending.needs_result else ""


def _get_server_attributes(model: Model) -> dict[str, str | int]:
    endpoint = getattr(model, "endpoint", None)
    server = endpoint.get_server() if isinstance(endpoint, Endpoint) else None
    return {"server.address": server[0], "server.port": server[1]} if server else {}


def _get_token_counts(usage: Usage) -> dict[str, int]:
    return {
        "gen_ai.usage.input_tokens": usage.input_tokens,
        "gen_ai.usage.output_tokens": usage.output,
        "gen_ai.usage.reasoning.output_tokens": usage.reasoning,
        "gen_ai.usage.cache_read.input_tokens": usage.cache_read,
        "gen_ai.usage.cache_write.input_tokens": usage.cache_write,
    }


def _get_finish_reason(reply: Reply) -> str:
    if reply.calls and reply.stop == "end":
        return "tool_call"
    return _FINISH_REASONS.get(reply.stop, reply.stop)


def _get_error_type(error: Exception) -> str:
    if isinstance(error, Halted):
        return f"halted.{error.reason}"
    if isinstance(error, ModelError) and error.status not in (None, 200):
        return str(error.status)
    return type(error).__name__


def _get_result_text(result: ToolResult) -> str:
    """Return the text of `result`, masked if it may contain an exception's message."""
    return mask_secrets(result.text) if result.failed else result.text


def _build_content_attributes(request: Request, reply: Reply) -> dict[str, str]:
    output = _convert_message(reply) | {"finish_reason": _get_finish_reason(reply)}
    attributes = {
        "gen_ai.system_instructions": [{"type": "text", "content": request.instructions}],
        "gen_ai.input.messages": list(map(_convert_message, request.messages)),
        "gen_ai.output.messages": [output],
    }
    return {key: _encode_json(value) for key, value in attributes.items()}


def _convert_message(message: Message) -> dict[str, Any]:
    """Return `message` in the JSON format of the semantic conventions."""
    if isinstance(message, Prompt):
        role = "system" if message.source == "system" else "user"
        return {"role": role, "parts": [{"type": "text", "content": message.text}]}
    if isinstance(message, ToolResult):
        text = _get_result_text(message)
        response = {"type": "tool_call_response", "id": message.call, "response": text}
        return {"role": "tool", "parts": [response]}
    parts: list[dict[str, Any]] = []
    for part in message.parts:
        match part:
            case Call(id, name, arguments):
                parts.append({"type": "tool_call", "id": id, "name": name, "arguments": arguments})
            case Text(text):
                parts.append({"type": "text", "content": text})
            case Thinking(text):
                parts.append({"type": "reasoning", "content": text})
    return {"role": "assistant", "parts": parts}


def _encode_json(value: Any) -> str:
    return msgspec.json.encode(value).decode()
