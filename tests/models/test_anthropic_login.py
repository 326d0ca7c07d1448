"""Login profiles and workload identity federation, compared with Anthropic's SDK."""

import asyncio
import json
import os
import sys
import time
import traceback
from pathlib import Path

import anthropic
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

import loopwright as lw

MODEL = "anthropic:claude-haiku-4-5"
REFRESH_TOKEN = "refresh-0123456789"
USER_LOGIN = {"type": "user_oauth", "client_id": "client"}
MESSAGE = {
    "type": "message",
    "role": "assistant",
    "content": [{"type": "text", "text": "Hi"}],
    "stop_reason": "end_turn",
    "usage": {"input_tokens": 1, "output_tokens": 1},
}


class LoginServer:
    """Issues tokens, records requests, and rejects the tokens in `revoked_tokens`."""

    def __init__(self):
        self.grants, self.requests, self.revoked_tokens, self.token_statuses = [], [], set(), []

    async def handle_request(self, request):
        if request.path == "/v1/oauth/token":
            self.grants.append(body := await request.json())
            if self.token_statuses:
                error = {"error_description": str(body)}
                return web.json_response(error, status=self.token_statuses.pop(0))
            token = f"issued-token-{len(self.grants)}"
            return web.json_response({"access_token": token, "expires_in": 3600})
        names = ("authorization", "x-api-key", "anthropic-beta", "anthropic-workspace-id")
        self.requests.append({name: request.headers.get(name) for name in names})
        token = request.headers.get("authorization", "").removeprefix("Bearer ")
        if token in self.revoked_tokens:
            error = {"type": "authentication_error", "message": f"{token} is revoked."}
            return web.json_response({"type": "error", "error": error}, status=401)
        return web.json_response(MESSAGE)


@pytest.fixture
async def server():
    application, login_server = web.Application(), LoginServer()
    application.router.add_post("/{path:.*}", login_server.handle_request)
    async with TestServer(application) as test_server:
        login_server.url = f"http://127.0.0.1:{test_server.port}"
        yield login_server


@pytest.fixture
def write_profile(server, tmp_path, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_CONFIG_DIR", str(tmp_path / "anthropic"))
    monkeypatch.setenv("ANTHROPIC_PROFILE", "work")

    def write_files(name="work", lifetime_seconds=3600):
        config = {"authentication": USER_LOGIN, "base_url": server.url, "workspace_id": "wrkspc_1"}
        tokens = {"access_token": "stored-token", "refresh_token": REFRESH_TOKEN}
        tokens["expires_at"] = int(time.time()) + lifetime_seconds
        for directory, data in ("configs", config), ("credentials", tokens):
            path = tmp_path / "anthropic" / directory / f"{name}.json"
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            path.write_text(json.dumps(data))
            path.chmod(0o600)

    write_files()
    return write_files


def create_model(**options):
    model = lw.model(MODEL, stream=False, **options)
    model.initial_retry_delay = 0.001
    return model


@pytest.mark.parametrize("login", ["profile", "expired", "default", "federation"])
async def test_login_sends_what_the_sdk_sends(server, write_profile, monkeypatch, login):
    if login in ("default", "federation"):
        monkeypatch.delenv("ANTHROPIC_PROFILE")
    if login == "federation":
        monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url)
        for name in "FEDERATION_RULE_ID", "ORGANIZATION_ID", "IDENTITY_TOKEN":
            monkeypatch.setenv(f"ANTHROPIC_{name}", name.lower())
    profile = "default" if login == "default" else "work", -1 if login == "expired" else 3600
    headers = {"anthropic-beta": "other-beta"}

    write_profile(*profile)
    async with anthropic.AsyncAnthropic(default_headers=headers) as client:
        messages = [{"role": "user", "content": "Go"}]
        await client.messages.create(model="claude", max_tokens=1, messages=messages)
    expected = server.grants, server.requests * 2
    server.grants, server.requests = [], []

    write_profile(*profile)
    model = create_model(headers=headers)
    assert [(await model.ask("Go")).text for _ in range(2)] == ["Hi", "Hi"]
    assert (server.grants, server.requests) == expected
    assert len(server.grants) == (login in ("expired", "federation"))


async def test_revoked_token_is_refreshed_once_for_concurrent_runs(server, write_profile):
    server.revoked_tokens.add("stored-token")
    agent = lw.Agent(create_model())
    results = await asyncio.gather(*(agent.run("Go") for _ in range(20)))
    assert ({result.output for result in results}, len(server.grants)) == ({"Hi"}, 1)


async def test_second_rejection_is_raised_without_the_token(server, write_profile):
    server.revoked_tokens |= {"stored-token", "issued-token-1"}
    with pytest.raises(lw.ModelError, match=r"401: \[redacted\] is revoked"):
        await create_model().ask("Go")
    assert len(server.requests) == 2


async def test_token_endpoint_outage_is_retried_and_a_refusal_is_not(server, write_profile, caplog):
    write_profile(lifetime_seconds=-1)
    server.token_statuses = [503, 400]
    with pytest.raises(lw.ModelError, match="HTTP 400 from the token endpoint") as raised:
        await create_model().ask("Go")
    assert (len(server.grants), raised.value.__context__) == (2, None)
    assert REFRESH_TOKEN not in f"{raised.value} {caplog.text}"


async def test_token_is_not_sent_to_another_server_or_with_another_credential(
    server, write_profile, monkeypatch
):
    await create_model(base_url=server.url).ask("Go")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url)
    monkeypatch.setenv("ANTHROPIC_PROFILE", "missing")
    await create_model(api_key="").ask("Go")
    await create_model(headers=lambda: {"Authorization": "Bearer own"}).ask("Go")
    monkeypatch.setenv("ANTHROPIC_API_KEY", "key")
    await create_model().ask("Go")
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    monkeypatch.delenv("ANTHROPIC_PROFILE")
    write_profile("default")
    await create_model().ask("Go")
    credentials = [request["authorization"] or request["x-api-key"] for request in server.requests]
    assert credentials == [None, None, "Bearer own", "key", None]


async def test_missing_profile_or_extra_is_reported(server, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url)
    monkeypatch.setenv("ANTHROPIC_PROFILE", "missing")
    with pytest.raises(lw.ModelError, match=r"not found at .*missing\.json"):
        await create_model().ask("Go")
    monkeypatch.setitem(sys.modules, "anthropic.lib", None)
    with pytest.raises(lw.ModelError, match=r"pip install '\.\[anthropic\]'"):
        await create_model().ask("Go")


@pytest.mark.parametrize("cause", ["expired", "revoked"])
async def test_models_that_share_a_profile_use_its_refresh_token_once(server, write_profile, cause):
    write_profile(lifetime_seconds=-1 if cause == "expired" else 3600)
    server.revoked_tokens.add("stored-token")
    replies = await asyncio.gather(*(create_model().ask("Go") for _ in range(4)))
    assert ({reply.text for reply in replies}, len(server.grants)) == ({"Hi"}, 1)


async def test_failed_early_refresh_does_not_log_the_refresh_token(server, write_profile, caplog):
    write_profile(lifetime_seconds=100)
    model = create_model()
    await model.ask("Go")
    write_profile(lifetime_seconds=-1)
    server.token_statuses = [400]
    assert (await model.ask("Go")).text == "Hi"
    assert "HTTP 400" in caplog.text
    assert REFRESH_TOKEN not in caplog.text


async def test_incomplete_federation_settings_are_reported(server, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url)
    monkeypatch.setenv("ANTHROPIC_FEDERATION_RULE_ID", "rule")
    with pytest.raises(lw.ModelError, match="ANTHROPIC_ORGANIZATION_ID"):
        await create_model().ask("Go")
    assert server.requests == []


async def test_stored_token_with_a_line_break_is_not_in_the_error(server, write_profile):
    path = Path(os.environ["ANTHROPIC_CONFIG_DIR"], "credentials", "work.json")
    path.write_text(path.read_text().replace("stored-token", r"stored-token\nrest"))
    with pytest.raises(lw.ModelError) as raised:
        await create_model().ask("Go")
    assert "stored-token" not in "".join(traceback.format_exception(raised.value))
