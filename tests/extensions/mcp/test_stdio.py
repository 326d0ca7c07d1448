import asyncio
import json
import os

import pytest
from mcp import StdioServerParameters
from opentelemetry.sdk.trace import TracerProvider

import loopwright as lw
from loopwright.extensions.mcp.stdio import StdioDispatcher
from loopwright.testing import build_context, call
from tests.support.processes import cancel_when_file_exists
from tests.support.scripts import run_tool_calls
from tests.support.tool_calls import wait_for_exit

pytestmark = pytest.mark.skipif(os.name != "posix", reason="the transport is POSIX-only")


def build_extension(server, env=None, **overrides):
    return lw.MCP({"h": server.build_settings(env, "raw_server.py", trusted=True, **overrides)})


def list_received_messages(server, method):
    messages = map(json.loads, server.read_log())
    return [message for message in messages if message.get("method") == method]


def build_call(*lines, **arguments):
    return call("h__write_lines", lines=list(lines), **arguments)


def build_response(body):
    return f'{{"jsonrpc": "2.0", "id": ID, {body}}}'


def build_text_response(content, extra_fields=""):
    block = f'{{"type": "text", "text": "{content}"}}'
    result = f'{{"resultType": "complete", "content": [{block}]{extra_fields}}}'
    return build_response(f'"result": {result}')


@pytest.mark.parametrize("env", [{}, {"STATELESS": "1"}], ids=["handshake", "stateless"])
async def test_response_is_received_despite_malformed_output(server, env):
    invalid_lines = [
        "Listening on stdio",
        "[" * 100_000,
        '{"jsonrpc": "2.0", "id": "call-99", "result": {}}',
        '{"jsonrpc": "2.0", "method": "notifications/progress"}',
    ]
    calls = [
        build_call(*invalid_lines, build_text_response("clean") + "\r"),
        build_call(build_text_response("cut \\ud83d, latin \xe9")),
        build_call(build_text_response("sum", ', "structuredContent": {"mean": NaN}')),
    ]
    async with build_extension(server, env) as servers:
        results = await run_tool_calls(calls, extensions=[servers])
    assert [(result.status, result.text) for result in results] == [
        ("ok", "clean"),
        ("ok", "cut \ufffd, latin \ufffd"),
        ("ok", 'sum\n{"mean":"NaN"}'),
    ]


async def test_rejected_request_is_an_error_and_internal_error_is_unknown(server):
    calls = [
        build_call(build_response(f'"error": {{"code": {code}, "message": "no"}}'))
        for code in (-32602, -32603)
    ]
    async with build_extension(server) as servers:
        rejected_result, failed_result = await run_tool_calls(calls, extensions=[servers])
    assert (rejected_result.status, rejected_result.text) == ("error", "MCP server 'h': no.")
    assert failed_result.status == "unknown"


async def test_timeout_sends_cancellation_and_ping_is_answered(server):
    ping = '{"jsonrpc": "2.0", "id": 7, "method": "ping"}'
    async with build_extension(server, timeout=2) as servers:
        [timeout_result] = await run_tool_calls(build_call(ping), extensions=[servers])
        [later_result] = await run_tool_calls(
            build_call(build_text_response("later")), extensions=[servers]
        )
    assert (timeout_result.status, later_result.text) == ("unknown", "later")
    [cancellation_message] = list_received_messages(server, "notifications/cancelled")
    assert (
        cancellation_message["params"]["requestId"]
        == list_received_messages(server, "tools/call")[0]["id"]
    )
    assert list_received_messages(server, None) == [{"jsonrpc": "2.0", "id": 7, "result": {}}]


async def test_concurrent_large_calls_receive_their_own_responses(server):
    async def send_large_call(number):
        [result] = await run_tool_calls(
            build_call(build_text_response(f"{number} {'z' * 200_000}")), extensions=[servers]
        )
        return result.text[:1000]

    async with build_extension(server) as servers:
        texts = await asyncio.gather(
            *(asyncio.to_thread(asyncio.run, send_large_call(number)) for number in range(12))
        )
    assert texts == [f"{number} {'z' * 1000}"[:1000] for number in range(12)]
    assert len(list_received_messages(server, "initialize")) == 1


async def test_oversized_message_closes_only_that_connection(server):
    async with build_extension(server) as servers:
        calls = [build_call(padding_bytes=65 * 2**20), build_call(build_text_response("next"))]
        [oversized_result] = await run_tool_calls(calls[0], extensions=[servers])
        [next_result] = await run_tool_calls(calls[1], extensions=[servers])
    assert (oversized_result.status, next_result.text) == ("unknown", "next")
    assert "over the 64 MB limit" in oversized_result.text


async def test_in_progress_call_is_polled_and_input_request_is_rejected(server):
    in_progress_response = build_response(
        '"result": {"resultType": "input_required", "requestState": "s1"}'
    )
    input_requests = '"inputRequests": {"q": {"method": "roots/list"}}'
    input_required = build_response(
        f'"result": {{"resultType": "input_required", {input_requests}}}'
    )
    async with build_extension(server, {"STATELESS": "1"}) as servers:
        calls = [
            build_call(in_progress_response, retry_lines=[build_text_response("finished")]),
            build_call(input_required),
        ]
        finished_result, rejected_result = await run_tool_calls(calls, extensions=[servers])
    assert (finished_result.text, rejected_result.status) == ("finished", "error")
    assert "roots/list is not enabled" in rejected_result.text
    states = [
        message["params"].get("requestState")
        for message in list_received_messages(server, "tools/call")
    ]
    assert states == [None, "s1", None]


async def test_request_propagates_the_trace_context(server):
    tracer = TracerProvider().get_tracer("test")
    async with build_extension(server) as servers:
        with tracer.start_as_current_span("request") as span:
            await run_tool_calls(build_call(build_text_response("ok")), extensions=[servers])
    [sent_message] = list_received_messages(server, "tools/call")
    assert (
        f"{span.get_span_context().trace_id:032x}" in sent_message["params"]["_meta"]["traceparent"]
    )


async def test_server_that_ignores_eof_and_sigterm_is_killed(server):
    async with build_extension(server, {"IGNORE_SIGTERM": "1"}) as servers:
        [result] = await run_tool_calls(
            build_call(build_text_response("PID")), extensions=[servers]
        )
    assert wait_for_exit(int(result.text))


async def test_cancellation_during_startup_leaves_no_process(tmp_path):
    script = "sleep 60 & echo $! > new; mv new pid; wait"
    parameters = StdioServerParameters(command="sh", args=["-c", script], cwd=tmp_path)

    async def open_transport():  # The public API cannot cancel between the fork and pipe setup.
        async with StdioDispatcher(lambda: None).open_transport(parameters, None):
            await asyncio.Event().wait()

    await cancel_when_file_exists(tmp_path / "pid", open_transport(), 0.03)
    assert wait_for_exit(int((tmp_path / "pid").read_text()))


async def test_excess_blocks_and_values_are_omitted(server):
    blocks, data = [{"type": "text", "text": "a"}] * 10_001, {"values": [0] * 1_000_000}
    result = {"resultType": "complete", "content": blocks, "structuredContent": data}
    async with build_extension(server) as servers:
        tool_call = build_call(build_response(f'"result": {json.dumps(result)}'))
        [tool] = [tool for tool in await servers.tools(None) if tool.name == tool_call.name]
        text = await tool(build_context(), **tool_call.arguments)
    assert text.splitlines() == ["a"] * 10_000 + [
        "[Omitted: the content blocks after the first 10,000.]",
        "[Omitted: structured data of over 1,000,000 values.]",
    ]


@pytest.mark.parametrize(
    ("depth", "expected"),
    [(150, "over 100 levels"), (2000, "depth"), (500_000, "too deeply")],
)
async def test_deeply_nested_result_is_refused_before_the_timeout(server, depth, expected):
    data = f', "structuredContent": {{"a": {"[" * depth}{"]" * depth}}}'
    async with build_extension(server) as servers:
        [result] = await run_tool_calls(
            build_call(build_text_response("", data)), extensions=[servers]
        )
    assert expected in result.text
