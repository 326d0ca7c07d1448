"""Builds a reply in each protocol.

Each builder returns the non-streamed document, the stream's content events, and its final events.
`DELAY_MARKER` marks each position at which the server waits for `Turn.chunk_delay`.
"""

import json
import re

from tests.support.provider.requests import compute_signature

DELAY_MARKER = object()


def _split_words(text):
    return re.findall(r"\s*\S+|\s+", text or "")


def _split_in_half(text):
    return [fragment for fragment in (text[: len(text) // 2], text[len(text) // 2 :]) if fragment]


def _parse_arguments(tool_use):
    try:
        return json.loads(tool_use.json)
    except ValueError:
        return {}


def build_anthropic_reply(turn, usage, request):
    blocks = []  # Tuples of (block, initial fields, deltas).
    if turn.thinking is not None:
        signature = compute_signature("anthropic", turn.thinking, request.get_prefix())
        deltas = [
            {"type": "thinking_delta", "thinking": word} for word in _split_words(turn.thinking)
        ]
        deltas.append({"type": "signature_delta", "signature": signature})
        block = {"type": "thinking", "thinking": turn.thinking, "signature": signature}
        blocks.append((block, {"thinking": "", "signature": ""}, deltas))
    if turn.search:
        use_id = f"srvtoolu_{request.index}"
        tool_use = {
            "type": "server_tool_use",
            "id": use_id,
            "name": "web_search",
            "input": {"query": "q"},
        }
        deltas = [{"type": "input_json_delta", "partial_json": '{"query": "q"}'}]
        search_result = {"type": "web_search_tool_result", "tool_use_id": use_id, "content": []}
        blocks += [(tool_use, {"input": {}}, deltas), (search_result, {}, [])]
    if turn.text:
        deltas = [{"type": "text_delta", "text": word} for word in _split_words(turn.text)]
        blocks.append(({"type": "text", "text": turn.text}, {"text": ""}, deltas))
    for tool_use in turn.calls:
        deltas = [
            {"type": "input_json_delta", "partial_json": fragment}
            for fragment in _split_in_half(tool_use.json)
        ]
        block = {
            "type": "tool_use",
            "id": tool_use.id,
            "name": tool_use.name,
            "input": _parse_arguments(tool_use),
        }
        blocks.append((block, {"input": {}}, deltas))
    end_reason = "tool_use" if turn.calls else "end_turn"
    stop = {"end": end_reason, "length": "max_tokens", "pause": "pause_turn"}.get(
        turn.stop, turn.stop
    )
    counts = {
        "input_tokens": usage.input,
        "cache_read_input_tokens": usage.cache_read,
        "cache_creation_input_tokens": usage.cache_write,
        "output_tokens": usage.output,
        "server_tool_use": {"web_search_requests": usage.searches, "web_fetch_requests": 0},
    }
    message = {"id": "msg", "type": "message", "role": "assistant", "model": "scripted"}
    initial_message = {**message, "content": [], "usage": {**counts, "output_tokens": 0}}
    events = [{"type": "message_start", "message": initial_message}]
    for index, (block, initial_fields, deltas) in enumerate(blocks):
        events += [DELAY_MARKER] if block["type"] == "tool_use" else []
        events += [
            {
                "type": "content_block_start",
                "index": index,
                "content_block": block | initial_fields,
            },
            *({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas),
            {"type": "content_block_stop", "index": index},
        ]
    final_events = [
        {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": counts},
        {"type": "message_stop"},
    ]
    content = [block for block, _, _ in blocks]
    return (
        {**message, "content": content, "stop_reason": stop, "usage": counts},
        events,
        final_events,
    )


def _build_openai_usage(usage, input_prefix, output_prefix):
    details = {"cached_tokens": usage.cache_read, "cache_write_tokens": usage.cache_write}
    return {
        f"{input_prefix}_tokens": usage.input_tokens,
        f"{input_prefix}_tokens_details": details,
        f"{output_prefix}_tokens": usage.output,
        "total_tokens": usage.total_tokens,
    }


def build_chat_reply(turn, usage, request):
    response_fields = {"id": "chatcmpl", "created": 1, "model": "scripted"}

    def build_chunk(delta, finish_reason=None):
        choices = [{"index": 0, "delta": delta, "finish_reason": finish_reason}]
        return {**response_fields, "object": "chat.completion.chunk", "choices": choices}

    message = {"role": "assistant", "content": turn.text or None}
    events = [build_chunk({"role": "assistant"})]
    if turn.thinking is not None:
        detail = {"type": "reasoning.text", "index": 0}
        signed_detail = {**detail, "signature": compute_signature("openai-chat", turn.thinking)}
        message["reasoning"] = turn.thinking
        message["reasoning_details"] = [{**signed_detail, "text": turn.thinking}]
        for word in _split_words(turn.thinking):
            events += [
                build_chunk({"reasoning": word, "reasoning_details": [{**detail, "text": word}]})
            ]
        events.append(build_chunk({"reasoning_details": [signed_detail]}))
    if turn.search:
        message["annotations"] = [
            {"type": "url_citation", "url_citation": {"url": "https://a.test"}}
        ]
        events.append(build_chunk({"annotations": message["annotations"]}))
    events += [build_chunk({"content": word}) for word in _split_words(turn.text)]
    for index, tool_use in enumerate(turn.calls):
        call = {"id": tool_use.id, "type": "function"}
        complete_call = {**call, "function": {"name": tool_use.name, "arguments": tool_use.json}}
        message.setdefault("tool_calls", []).append(complete_call)
        call_deltas = [{**call, "function": {"name": tool_use.name, "arguments": ""}}]
        call_deltas += [
            {"function": {"arguments": fragment}} for fragment in _split_in_half(tool_use.json)
        ]
        events += [
            DELAY_MARKER,
            *(
                build_chunk({"tool_calls": [{"index": index, **call_delta}]})
                for call_delta in call_deltas
            ),
        ]
    end_reason = "tool_calls" if turn.calls else "stop"
    stop = {"end": end_reason, "refusal": "content_filter"}.get(turn.stop, turn.stop)
    counts = _build_openai_usage(usage, "prompt", "completion")
    final_events = [
        build_chunk({}, stop),
        {**build_chunk({}), "choices": [], "usage": counts},
        "[DONE]",
    ]
    choices = [{"index": 0, "message": message, "finish_reason": stop}]
    return (
        {**response_fields, "object": "chat.completion", "choices": choices, "usage": counts},
        events,
        final_events,
    )


def build_responses_reply(turn, usage, request):
    items = []  # Tuples of (item, initial fields, delta type, deltas).
    if turn.thinking is not None:
        summary = [{"type": "summary_text", "text": turn.thinking}] if turn.thinking else []
        signature = compute_signature("openai", turn.thinking)
        item = {"type": "reasoning", "summary": summary, "encrypted_content": signature}
        initial_fields = {"summary": [], "encrypted_content": "unfinished"}
        items.append((item, initial_fields, "reasoning_summary_text", _split_words(turn.thinking)))
    if turn.search:
        action = {"type": "search", "query": "q"}
        item = {"type": "web_search_call", "status": "completed", "action": action}
        items.append((item, {}, "", []))
    if turn.text:
        content = [{"type": "output_text", "text": turn.text, "annotations": []}]
        item = {"type": "message", "role": "assistant", "status": "completed", "content": content}
        items.append((item, {"content": []}, "output_text", _split_words(turn.text)))
    for tool_use in turn.calls:
        item = {
            "type": "function_call",
            "call_id": tool_use.id,
            "name": tool_use.name,
            "arguments": tool_use.json,
        }
        items.append(
            (item, {"arguments": ""}, "function_call_arguments", _split_in_half(tool_use.json))
        )
    response_fields = {"id": "resp", "object": "response", "model": "scripted"}
    events = [{"type": "response.created", "response": {**response_fields, "output": []}}]
    for index, (item, initial_fields, kind, deltas) in enumerate(items):
        item["id"], index_field = f"item_{request.index}_{index}", {"output_index": index}
        events += [DELAY_MARKER] if item["type"] == "function_call" else []
        events += [
            {"type": "response.output_item.added", **index_field, "item": item | initial_fields},
            *(
                {"type": f"response.{kind}.delta", **index_field, "delta": delta}
                for delta in deltas
            ),
            {"type": "response.output_item.done", **index_field, "item": item},
        ]
    status = "completed" if turn.stop == "end" else "incomplete"
    reason = {"length": "max_output_tokens", "refusal": "content_filter"}.get(turn.stop, turn.stop)
    response = {
        **response_fields,
        "status": status,
        "incomplete_details": None if turn.stop == "end" else {"reason": reason},
        "output": [item for item, *_ in items],
        "usage": _build_openai_usage(usage, "input", "output"),
    }
    return response, events, [{"type": f"response.{status}", "response": response}]


def build_gemini_reply(turn, usage, request):
    def build_chunk(parts, **fields):
        return {"candidates": [{"content": {"role": "model", "parts": parts}, **fields}]}

    signature_field = {"thoughtSignature": compute_signature("gemini")}
    parts = [{"text": word, "thought": True} for word in _split_words(turn.thinking)]
    parts += [{"text": word} for word in _split_words(turn.text)]
    events = [build_chunk([part]) for part in parts]
    stop = {"end": "STOP", "length": "MAX_TOKENS", "refusal": "SAFETY"}.get(turn.stop, turn.stop)
    for index, tool_use in enumerate(turn.calls):
        call = {"functionCall": {"name": tool_use.name, "args": _parse_arguments(tool_use)}}
        parts.append(call if index else call | signature_field)
        events += [DELAY_MARKER, build_chunk(parts[-1:])]
    final_parts = [
        {"text": "", **(signature_field if turn.thinking is not None and not turn.calls else {})}
    ]
    fields = {"finishReason": stop}
    if turn.search:
        fields["groundingMetadata"] = {"webSearchQueries": ["q"]}
    counts = {
        "promptTokenCount": usage.input_tokens,
        "cachedContentTokenCount": usage.cache_read,
        "candidatesTokenCount": usage.output,
        "totalTokenCount": usage.total_tokens,
    }
    usage_field = {"usageMetadata": counts}
    return (
        build_chunk(parts + final_parts, **fields) | usage_field,
        events,
        [build_chunk(final_parts, **fields) | usage_field],
    )


REPLY_BUILDERS = {
    "anthropic": build_anthropic_reply,
    "openai-chat": build_chat_reply,
    "openai": build_responses_reply,
    "gemini": build_gemini_reply,
}


def build_error(protocol, status, message, code=""):
    kind = code or ("invalid_request_error" if status == 400 else "api_error")
    if protocol == "anthropic":
        return {"type": "error", "error": {"type": kind, "message": message}}
    if protocol == "gemini":
        return {"error": {"code": status, "message": message, "status": kind.upper()}}
    return {"error": {"message": message, "type": kind, "code": code or None}}


def build_overflow_message(protocol, token_count, window):
    return {
        "anthropic": f"prompt is too long: {token_count} tokens > {window} maximum",
        "openai-chat": f"This model's maximum context length is {window} tokens. However, your "
        f"messages resulted in {token_count} tokens.",
        "openai": "Your input exceeds the context window of this model.",
        "gemini": f"The input token count ({token_count}) exceeds the maximum number of tokens "
        f"allowed ({window}).",
    }[protocol]


def encode_sse(event):
    if isinstance(event, str):
        return f"data: {event}\n\n".encode()
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n".encode()
