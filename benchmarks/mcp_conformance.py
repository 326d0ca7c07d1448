"""Runs the official MCP conformance suite, which uses only loopback servers.

npm install --prefix DIRECTORY @modelcontextprotocol/conformance
python benchmarks/mcp_conformance.py client DIRECTORY [SCENARIO ...]
python benchmarks/mcp_conformance.py server DIRECTORY

The suite starts this file again as the client under test, with the URL of its server.

Version 0.1.16 covers protocols up to 2025-11-25. Four client scenarios pass an SDK object in
`auth`: two for client credentials, cross-app access, and 2025-03-26 metadata. The last publishes a
mismatched issuer, which `oauth` refuses, so it needs `skip_issuer_metadata_validation`.

An agent's server can pass initialization, ping, the three lists, concurrent streams, DNS rebinding
protection, and two tool calls that accept its error for an unknown tool. The other default
scenarios require the suite's own tools (10), resources (3) or prompts (4), or undeclared logging,
completion and subscription capabilities (4). The non-default `json-schema-2020-12` and
`server-sse-polling` also require its tools. The latter warns that streams are not resumable, which
is optional.
"""

import asyncio
import json
import os
import re
import shlex
import socket
import subprocess
import sys
import tempfile
import threading
import time
import webbrowser
from pathlib import Path
from typing import Any

import httpx2
from mcp.client.oauth import (
    BrowserAuth,
    ClientCredentialsAuth,
    RegisteredClient,
    ServerSettings,
    jwt_bearer,
)

import loopwright as lw
from loopwright.testing import ScriptedModel, call

CLIENT_METADATA_URL = "https://conformance-test.local/client-metadata.json"  # An id; not fetched.
SAMPLE_VALUES = {"number": 2, "integer": 2, "string": "x", "boolean": True}


def follow_redirects(url: str) -> bool:
    """Replace the browser. The suite's authorization server redirects without a login."""
    options = {"follow_redirects": True, "trust_env": False}
    threading.Thread(target=httpx2.get, args=[url], kwargs=options, daemon=True).start()
    return True


async def find_issuer(url: str) -> str:
    """Return the issuer for `url`, which a user would configure but the suite does not pass."""
    async with httpx2.AsyncClient(trust_env=False) as client:
        challenge = (await client.post(url, json={})).headers["www-authenticate"]
        [metadata_url] = re.findall(r'resource_metadata="([^"]+)"', challenge)
        return str((await client.get(metadata_url)).json()["authorization_servers"][0])


def build_cross_app_auth(url: str, issuer: str, context: dict[str, str]) -> httpx2.Auth:
    async def exchange_id_token(_: object) -> str:
        form = {
            "grant_type": "urn:ietf:params:oauth:grant-type:token-exchange",
            "requested_token_type": "urn:ietf:params:oauth:token-type:id-jag",
            "subject_token_type": "urn:ietf:params:oauth:token-type:id_token",
            "subject_token": context["idp_id_token"],
            "client_id": context["idp_client_id"],
            "audience": issuer,
            "resource": url,
        }
        async with httpx2.AsyncClient(trust_env=False) as http_client:
            response = await http_client.post(context["idp_token_endpoint"], data=form)
        return str(response.json()["access_token"])

    client = RegisteredClient(
        issuer=issuer, client_id=context["client_id"], client_secret=context["client_secret"]
    )
    settings = ServerSettings(client=client, grant=jwt_bearer(exchange_id_token), scopes=[])
    return BrowserAuth("loopwright", server_settings={url: settings})


async def build_settings(url: str, scenario: str, context: dict[str, str]) -> dict[str, Any]:
    if scenario == "auth/basic-cimd":
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        return {"oauth": {"clientMetadataUrl": CLIENT_METADATA_URL, "callbackPort": port}}
    if scenario == "auth/2025-03-26-oauth-metadata-backcompat":  # Its metadata has another issuer.
        settings = ServerSettings(skip_issuer_metadata_validation=True)
        return {"auth": BrowserAuth("loopwright", server_settings={url: settings})}
    if scenario == "auth/cross-app-access-complete-flow":
        return {"auth": build_cross_app_auth(url, await find_issuer(url), context)}
    if scenario == "auth/pre-registration":
        return {"oauth": context | {"issuer": await find_issuer(url)}}
    if scenario.startswith("auth/client-credentials"):
        issuer = await find_issuer(url)

        async def sign_assertion(audience: str) -> str:
            import jwt

            client_id, expiry_time = context["client_id"], int(time.time()) + 60
            claims = {"iss": client_id, "sub": client_id, "aud": audience, "exp": expiry_time}
            return jwt.encode(claims, context["private_key_pem"], context["signing_algorithm"])

        auth = ClientCredentialsAuth(
            url,
            issuer=issuer,
            client_id=context["client_id"],
            client_secret=context.get("client_secret"),
            assertion_provider=sign_assertion if "private_key_pem" in context else None,
            scopes=[],
        )
        return {"auth": auth}
    return {"oauth": scenario.startswith("auth/")}


def call_each_tool(request: Any) -> Any:
    if len(request.messages) > 1:
        return "Done."
    calls = []
    for tool in request.tools:
        if tool.name.startswith("suite__"):
            fields = tool.parameters.get("properties", {})
            arguments = {name: SAMPLE_VALUES[field["type"]] for name, field in fields.items()}
            calls.append(call(tool.name, **arguments))
    return calls or "Done."


async def run_client(url: str) -> None:
    """Call each tool at `url` through an agent, and answer each question with its defaults."""
    webbrowser.open = follow_redirects  # type: ignore[assignment]
    context = json.loads(os.environ.get("MCP_CONFORMANCE_CONTEXT", "{}"))
    settings = await build_settings(url, os.environ["MCP_CONFORMANCE_SCENARIO"], context)
    async with lw.MCP({"suite": {"url": url, "trusted": True, **settings}}) as servers:
        agent = lw.Agent(ScriptedModel(call_each_tool, call_each_tool), extensions=[servers])
        result = await agent.run("Call each tool.", session="conformance")
        if result.pending:
            await agent.resume("conformance", results={item.id: {} for item in result.pending})


def check_client(program: str, scenarios: list[str]) -> None:
    listing = subprocess.run([program, "list", "--client"], capture_output=True, text=True).stdout
    command = shlex.join([sys.executable, str(Path(__file__).resolve())])
    for scenario in scenarios or re.findall(r"- (\S+)", listing):
        with tempfile.TemporaryDirectory() as directory:
            process = subprocess.run(
                [program, "client", "--command", command, "--scenario", scenario],
                env=os.environ | {"LOOPWRIGHT_HOME": directory},
                cwd=directory,
                capture_output=True,
                text=True,
            )
        output = process.stdout + process.stderr
        summary = " ".join(re.findall(r"Passed: .*", output))
        print("FAIL" if process.returncode else "pass", scenario, summary, flush=True)
        if process.returncode:
            print(output[-3000:], file=sys.stderr)


async def check_server(program: str) -> None:
    import uvicorn

    from loopwright.extensions.mcp.server import mcp_server

    agent = lw.Agent(ScriptedModel("Hello."), name="desk")
    app = mcp_server(agent, approvals=True).streamable_http_app()
    server = uvicorn.Server(uvicorn.Config(app, log_level="error", timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        task = asyncio.create_task(server.serve([listener]))
        with tempfile.TemporaryDirectory() as directory:
            command = program, "server", "--url", url
            await (await asyncio.create_subprocess_exec(*command, cwd=directory)).wait()
        server.should_exit = True
        await task


def find_program(directory: str) -> str:
    return str(Path(directory, "node_modules/.bin/conformance").resolve())


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["client", directory, *scenarios]:
            check_client(find_program(directory), scenarios)
        case ["server", directory]:
            asyncio.run(check_server(find_program(directory)))
        case [url] if "MCP_CONFORMANCE_SCENARIO" in os.environ:
            asyncio.run(run_client(url))
        case _:
            sys.exit(__doc__)
