"""A scripted model on loopback that uses little CPU, so that the client dominates each measurement.

The URL holds the script: /STEPS/CALLS/DELTAS/DELAY_MS/MODE/... The model calls `lookup` CALLS times
on each of STEPS steps, then answers in DELTAS deltas. It waits DELAY_MS before each call and before
the answer. MODE `typed` answers in JSON, `unbuffered` sends each delta in a separate socket write,
and `task` names the call's argument `task` instead of `key`. `WARM_UP_PROMPT` gets one step.
"""

import asyncio
import json
import socket
import time

from aiohttp import web
from workloads import WARM_UP_PROMPT

DELAY, FLUSH = object(), object()


def encode_event(event_type, **fields):
    return f"event: {event_type}\ndata: {json.dumps({'type': event_type, **fields})}\n\n".encode()


def encode_data(body):
    return f"data: {json.dumps(body)}\n\n".encode()


def encode_deltas(deltas, encode_delta):
    events = {text: encode_delta(text) for text in set(deltas)}
    return [part for text in deltas for part in (events[text], FLUSH)]


def generate_messages_reply(calls, deltas, stream):
    blocks = [
        {"type": "tool_use", "id": f"toolu_{call_number}", "name": "lookup", "input": arguments}
        for call_number, arguments in calls
    ]
    stop_reason = "tool_use" if calls else "end_turn"
    usage = {"input_tokens": 100, "output_tokens": 20}
    message = {
        "id": f"msg_{time.time_ns()}",
        "type": "message",
        "role": "assistant",
        "usage": usage,
    }
    message |= {"model": "claude-sonnet-4-6", "stop_sequence": None}
    if not stream:
        content = blocks or [{"type": "text", "text": "".join(deltas)}]
        yield {**message, "content": content, "stop_reason": stop_reason}
        return
    yield encode_event("message_start", message={**message, "content": [], "stop_reason": None})
    for index, block in enumerate(blocks):
        yield DELAY
        delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
        yield encode_event("content_block_start", index=index, content_block={**block, "input": {}})
        yield encode_event("content_block_delta", index=index, delta=delta)
        yield encode_event("content_block_stop", index=index)
    if not calls:
        yield DELAY
        yield encode_event(
            "content_block_start", index=0, content_block={"type": "text", "text": ""}
        )
        yield from encode_deltas(
            deltas,
            lambda text: encode_event(
                "content_block_delta", index=0, delta={"type": "text_delta", "text": text}
            ),
        )
        yield encode_event("content_block_stop", index=0)
    yield encode_event(
        "message_delta", delta={"stop_reason": stop_reason, "stop_sequence": None}, usage=usage
    )
    yield encode_event("message_stop")


def generate_chat_reply(calls, deltas, stream):
    metadata = {"id": f"chatcmpl-{time.time_ns()}", "created": 1, "model": "gpt-4o"}
    usage = {"prompt_tokens": 100, "completion_tokens": 20, "total_tokens": 120}
    tool_calls = [
        {
            "id": f"call_{call_number}",
            "type": "function",
            "function": {"name": "lookup", "arguments": json.dumps(arguments)},
        }
        for call_number, arguments in calls
    ]
    finish_reason = "tool_calls" if calls else "stop"

    def encode_chunk(delta, finish_reason=None, **fields):
        choices = [{"index": 0, "delta": delta, "finish_reason": finish_reason}]
        return encode_data(
            {**metadata, "object": "chat.completion.chunk", "choices": choices, **fields}
        )

    if not stream:
        message = (
            {"content": None, "tool_calls": tool_calls} if calls else {"content": "".join(deltas)}
        )
        choices = [
            {
                "index": 0,
                "message": {"role": "assistant", **message},
                "finish_reason": finish_reason,
            }
        ]
        yield {**metadata, "object": "chat.completion", "choices": choices, "usage": usage}
        return
    yield encode_chunk({"role": "assistant"})
    for index, call in enumerate(tool_calls):
        yield from (DELAY, encode_chunk({"tool_calls": [{"index": index, **call}]}))
    if not calls:
        yield from (DELAY, *encode_deltas(deltas, lambda text: encode_chunk({"content": text})))
    yield encode_chunk({}, finish_reason, usage=usage)
    yield b"data: [DONE]\n\n"


def generate_responses_reply(calls, deltas, stream):
    text = {"type": "output_text", "text": "".join(deltas), "annotations": []}
    items = [
        {
            "type": "function_call",
            "id": f"fc_{call_number}",
            "call_id": f"call_{call_number}",
            "name": "lookup",
            "arguments": json.dumps(arguments),
        }
        for call_number, arguments in calls
    ] or [{"type": "message", "id": "msg_1", "role": "assistant", "content": [text]}]
    usage = {"input_tokens": 100, "output_tokens": 20, "total_tokens": 120}
    response = {
        "id": "resp_1",
        "object": "response",
        "status": "completed",
        "output": items,
        "usage": usage,
    }
    if not stream:
        yield response
        return
    yield encode_event(
        "response.created", response={**response, "status": "in_progress", "output": []}
    )
    for index, item in enumerate(items):
        yield encode_event(
            "response.output_item.added", output_index=index, item={**item, "content": []}
        )
        if not calls:
            yield from encode_deltas(
                deltas,
                lambda text: encode_event("response.output_text.delta", output_index=0, delta=text),
            )
        yield encode_event("response.output_item.done", output_index=index, item=item)
    yield encode_event("response.completed", response=response)


def generate_gemini_reply(calls, deltas, stream):
    parts = [{"functionCall": {"name": "lookup", "args": arguments}} for _, arguments in calls]
    content = {"role": "model", "parts": parts or [{"text": "".join(deltas)}]}
    usage = {"promptTokenCount": 100, "candidatesTokenCount": 20, "totalTokenCount": 120}
    response = {
        "candidates": [{"content": content, "finishReason": "STOP"}],
        "usageMetadata": usage,
    }
    yield encode_data(response) if stream else response


# For each endpoint: the reply generator, and the bytes that mark a tool result in a request.
PROTOCOLS = {
    "messages": (generate_messages_reply, b'"tool_use_id"'),
    "completions": (generate_chat_reply, b'"tool_call_id"'),
    "responses": (generate_responses_reply, b'"function_call_output"'),
}
GEMINI_PROTOCOL = (generate_gemini_reply, b'"functionResponse"')


async def handle_request(request):
    keys = "steps", "calls", "deltas", "delay_ms"
    step_count, calls_per_step, delta_count, delay_ms = (
        int(request.match_info[key]) for key in keys
    )
    mode, body = request.match_info["mode"], await request.read()
    endpoint = request.path.rpartition("/")[2]
    generate_reply, result_marker = PROTOCOLS.get(endpoint, GEMINI_PROTOCOL)
    result_count = body.count(result_marker)
    if step_count > 1 and WARM_UP_PROMPT.encode() in body:
        step_count = 1
    call_numbers = range(step_count * calls_per_step)[result_count : result_count + calls_per_step]
    calls = [
        (call_number, {"task" if mode == "task" else "key": f"k{call_number}"})
        for call_number in call_numbers
    ]
    stream = b'"stream":true' in body or b'"stream": true' in body or "stream" in request.path
    deltas = ["done "] * delta_count
    if mode == "typed":
        deltas = ['{"words": ["done"', *[', "done"'] * (delta_count - 1)]
        deltas[-1] += "]}"
    response = web.StreamResponse()
    response.content_type = "text/event-stream" if stream else "application/json"
    await response.prepare(request)
    buffer = []
    for part in generate_reply(calls, deltas, stream):
        if isinstance(part, bytes):
            buffer.append(part)
        elif isinstance(part, dict):
            if delay_ms:
                await asyncio.sleep(max(len(calls), 1) * delay_ms / 1000)
            buffer.append(json.dumps(part).encode())
        elif delay_ms if part is DELAY else mode == "unbuffered":
            await response.write(b"".join(buffer))
            buffer.clear()
            # A short sleep makes the client read each delta separately, as from a real model.
            await asyncio.sleep(delay_ms / 1000) if part is DELAY else time.sleep(0.0002)
    await response.write_eof(b"".join(buffer))
    return response


if __name__ == "__main__":
    app = web.Application(client_max_size=1 << 28)
    app.router.add_post("/{steps}/{calls}/{deltas}/{delay_ms}/{mode}/{rest:.*}", handle_request)
    listener = socket.create_server(("127.0.0.1", 0), backlog=8192)
    print(listener.getsockname()[1], flush=True)
    web.run_app(app, sock=listener, backlog=8192, print=None, access_log=None)
