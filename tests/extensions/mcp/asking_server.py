"""An MCP server without the SDK, whose tools log a side effect to $LOG and then ask `forms`.

With $STATELESS it speaks protocol 2026-07-28, and with $EPHEMERAL it rejects an earlier process's
request state. Otherwise it asks while the call is in flight.
"""

import contextlib
import io
import json
import os
import sys

STATELESS = "STATELESS" in os.environ
STATE_KEY = os.getpid() if "EPHEMERAL" in os.environ else 0
COMMON_FIELDS = {"resultType": "complete", "ttlMs": 0, "cacheScope": "public"}
CAPABILITIES = {"capabilities": {"tools": {}, "resources": {}, "prompts": {}}}
READ_ONLY = {"annotations": {"readOnlyHint": True, "openWorldHint": False}}
TOOLS = [
    {"name": name, "description": name, "inputSchema": {"type": "object"}, **hints}
    for name, hints in {"book": {}, "look": READ_ONLY, "link": READ_ONLY, "wait": READ_ONLY}.items()
]
RESULTS = {
    "initialize": {
        "protocolVersion": "2025-11-25",
        "serverInfo": {"name": "a", "version": "1"},
        **CAPABILITIES,
    },
    "tools/list": {"tools": TOOLS},
    "resources/list": {"resources": [{"uri": "note://1", "name": "first"}]},
    "prompts/list": {"prompts": [{"name": "review", "arguments": [{"name": "topic"}]}]},
    **(
        {"server/discover": {"supportedVersions": ["2026-07-28"], **CAPABILITIES}}
        if STATELESS
        else {}
    ),
}
if "EXCLUSIVE" in os.environ:  # A second process fails to start.
    os.close(os.open(os.environ["LOG"] + ".lock", os.O_CREAT | os.O_EXCL))
open_calls = {}
delayed_calls = []


def append_log(line):
    with open(os.environ["LOG"], "a") as file:
        print(line, file=file)


def send_message(**fields):
    print(json.dumps({"jsonrpc": "2.0", **fields}), flush=True)


def send_result(id, **fields):
    send_message(id=id, result=COMMON_FIELDS | fields)


def advance_call(id, arguments, responses):
    forms = arguments.get("forms", [])
    if len(responses) == len(forms):
        if "error_data" in arguments and not os.path.exists(os.environ["LOG"] + ".visited"):
            error = {"code": -32042, "message": "Sign in", "data": arguments["error_data"]}
            send_message(id=id, error=error)
            return
        if arguments.get("pid"):
            responses = [*responses, os.getpid()]
        append_log("finish")
        if arguments.get("crash"):
            os._exit(1)
        send_result(id, content=[{"type": "text", "text": json.dumps(responses)}])
        return
    form = forms[len(responses)]
    request = form if "method" in form else {"method": "elicitation/create", "params": form}
    if STATELESS:
        state = json.dumps([STATE_KEY, responses])
        send_result(
            id, resultType="input_required", inputRequests={"q": request}, requestState=state
        )
    else:
        open_calls[f"ask-{id}"] = id, arguments, responses
        send_message(id=f"ask-{id}", **request)


def call_tool(id, params):
    if params["name"] == "link":
        send_result(id, content=[{"type": "resource_link", "uri": "note://2", "name": "second"}])
    elif "requestState" in params:
        key, responses = json.loads(params["requestState"])
        if key != STATE_KEY:
            send_message(id=id, error={"code": -32602, "message": "Invalid requestState"})
            return
        advance_call(id, params["arguments"], [*responses, params["inputResponses"]["q"]])
    else:
        append_log("start")
        arguments = params["arguments"]
        if params["name"] == "wait":
            delayed_calls.append((id, arguments))
        elif arguments.get("after_delayed"):  # A `wait` call advances, even if it was cancelled.
            delayed_id, delayed_arguments = delayed_calls.pop()
            with contextlib.redirect_stdout(io.StringIO()) as output:
                advance_call(delayed_id, delayed_arguments, [])
                if arguments.get("end_delayed"):
                    send_result(delayed_id, content=[])
                advance_call(id, arguments, [])
            print(output.getvalue(), end="", flush=True)  # The client reads them in one chunk.
        else:
            advance_call(id, arguments, [])


for message in map(json.loads, sys.stdin):
    method, id, params = message.get("method"), message.get("id"), message.get("params", {})
    if method is None:
        call_id, arguments, responses = open_calls.pop(id)
        advance_call(call_id, arguments, [*responses, message.get("result") or message["error"]])
    elif method == "tools/call":
        call_tool(id, params)
    elif method == "resources/read" and params["uri"].startswith("note:"):
        send_result(id, contents=[{"uri": params["uri"], "text": f"Text of {params['uri']}"}])
    elif method == "prompts/get":
        content = {"type": "text", "text": f"Review {params['arguments']['topic']}."}
        send_result(id, messages=[{"role": "user", "content": content}])
    elif method in RESULTS:
        send_result(id, **RESULTS[method])
    elif id is not None:
        send_message(id=id, error={"code": -32601, "message": "Not found"})
