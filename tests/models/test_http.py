"""Connections, timeouts, proxies, certificates and keys."""

import asyncio
import os
import socket
import ssl
import subprocess
import sys
import traceback

import pytest
import trustme

from loopwright.models import model
from loopwright.models.embedding import embedding_model
from loopwright.models.errors import ModelError
from tests.support.processes import filter_dev_mode_output
from tests.support.provider import ErrorResponse, Provider, RawResponse, Turn

KEY = "sk-very-secret-0123456789"


@pytest.fixture
def closed_port_url():
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{bound_socket.getsockname()[1]}"


@pytest.fixture
def no_proxies(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)


async def capture_error(client):
    with pytest.raises(ModelError) as exception_info:
        await client.ask("Go")
    return exception_info.value


async def test_models_share_one_connection(protocol, stream):
    with Provider(lambda request: "Hi") as provider:
        for _ in range(3):
            await provider.create_model(protocol, stream=stream).ask("Go")
    assert len(provider.peers) == 1


@pytest.mark.parametrize(
    ("turn", "options", "expected"),
    [
        (Turn("Hi", fault="silent"), {"idle_timeout": 0.3}, "sent no data"),
        (Turn("Hi", delay=1000), {"idle_timeout": 0.3}, "sent no data"),
        (Turn("Hi", fault="pings"), {"timeout": 0.3}, "did not finish"),
    ],
)
async def test_timeout_ends_a_stalled_reply(turn, options, expected):
    with Provider([turn]) as provider:
        error = await capture_error(provider.create_model(retries=0, **options))
    assert expected in error.message and error.retryable and error.billed


async def test_idle_timeout_ignores_active_streams_and_unstreamed_replies():
    with Provider(
        [Turn(calls=[("f", {})] * 12, chunk_delay=0.1), Turn("Hi", delay=0.2)]
    ) as provider:
        assert len((await provider.create_model(idle_timeout=1, retries=0).ask("Go")).calls) == 12
        assert (await provider.create_model(idle_timeout=0.01, stream=False).ask("Go")).text == "Hi"


async def test_refused_connection_is_not_billed(closed_port_url):
    error = await capture_error(model("ollama:x", base_url=closed_port_url, retries=0))
    assert closed_port_url in error.message and error.retryable and not error.billed


async def test_oversized_reply_is_rejected():
    with Provider([RawResponse([b"data: ", *[b"x" * 2**16] * 10_000])]) as provider:
        client = provider.create_model()
        client.max_reply_bytes = 2**20
        assert "1 MB limit" in (await capture_error(client)).message


async def test_key_echoed_by_the_server_is_redacted(protocol, caplog):
    responses = [
        ErrorResponse(500, f"Bad key {KEY}"),
        RawResponse(f'{{"error": "{KEY} is bad"}}'.encode()),
    ]
    with Provider(responses) as provider:
        client = provider.create_model(protocol, api_key=KEY, retries=1)
        error = await capture_error(client)
    assert KEY in str(provider.requests[0].headers) and "[redacted]" in caplog.text
    outputs = [caplog.text, repr(client), repr(error), *traceback.format_exception(error)]
    assert KEY not in "".join(outputs)


async def test_key_with_a_line_break_is_rejected_and_redacted():
    with Provider() as provider:
        error = await capture_error(provider.create_model(api_key=f"{KEY}\nx-other: 1"))
    assert KEY not in str(error) and not error.retryable and not provider.requests


async def test_redirect_is_not_followed():
    with Provider() as redirect_target:
        redirect = ErrorResponse(307, headers={"location": f"{redirect_target.url}/v1/messages"})
        with Provider([redirect]) as provider:
            assert redirect_target.url in (await capture_error(provider.create_model())).message
    assert not redirect_target.peers


async def test_headers_function_is_called_before_each_attempt():
    tokens = iter(["Bearer one", "Bearer two"])
    with Provider([ErrorResponse(500), "Hi"]) as provider:
        await provider.create_model("openai", headers=lambda: {"Authorization": next(tokens)}).ask(
            "Go"
        )
    sent_tokens = [request.headers["authorization"] for request in provider.requests]
    assert sent_tokens == ["Bearer one", "Bearer two"]


async def test_socks_proxy_resolves_the_host_and_relays_the_request(no_proxies, monkeypatch):
    hosts = []

    async def relay_connection(reader, writer):
        await reader.readexactly((await reader.readexactly(2))[1])
        writer.write(b"\x05\x00")  # No authentication.
        hosts.append((await reader.readexactly((await reader.readexactly(5))[4] + 2))[:-2])
        writer.write(b"\x05\x00\x00\x01" + bytes(6))
        await reader.readuntil(b"]}")
        body = b'{"choices": [{"message": {"content": "Proxied"}, "finish_reason": "stop"}]}'
        writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body))
        writer.close()

    async with await asyncio.start_server(relay_connection, "127.0.0.1", 0) as server:
        monkeypatch.setenv("ALL_PROXY", f"socks5://127.0.0.1:{server.sockets[0].getsockname()[1]}")
        reply = await model("vllm:x", base_url="http://model.test/v1").ask("Go")
    assert (reply.text, hosts) == ("Proxied", [b"model.test"])


async def test_unreachable_socks_proxy_is_a_retryable_error(
    no_proxies, monkeypatch, closed_port_url
):
    monkeypatch.setenv("ALL_PROXY", closed_port_url.replace("http://", "socks5h://user:secret@"))
    error = await capture_error(model("vllm:x", base_url="http://model.test/v1", retries=0))
    assert error.retryable and not error.billed
    assert "SOCKS proxy" in str(error) and "secret" not in str(error)


@pytest.mark.parametrize(
    ("no_proxy", "expected"),
    [("a.test, 127.0.0.0/8", "Direct"), ("10.0.0.0/8,::1/128,a/b", "Proxied")],
)
async def test_no_proxy_accepts_cidr_ranges(no_proxies, monkeypatch, no_proxy, expected):
    with Provider(["Proxied"]) as proxy, Provider(["Direct"]) as direct_provider:
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        monkeypatch.setenv("NO_PROXY", no_proxy)
        assert (await direct_provider.create_model().ask("Go")).text == expected


async def test_connections_use_tcp_keepalive(monkeypatch):
    enabled_options = []

    class RecordingSocket(socket.socket):
        def setsockopt(self, *option):
            super().setsockopt(*option)
            enabled_options.append(option)

    with Provider(["Hi"]) as provider:
        monkeypatch.setattr("loopwright.models.transport.http.socket.socket", RecordingSocket)
        await provider.create_model().ask("Go")
    assert (socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 60) in enabled_options


async def test_proxy_variables_are_applied(no_proxies, monkeypatch, closed_port_url):
    with Provider(["Proxied"]) as proxy, Provider(["Direct"]) as direct_provider:
        monkeypatch.setenv("HTTP_PROXY", proxy.url.replace("//", "//user:password@"))
        assert (await model("vllm:x", base_url=closed_port_url).ask("Go")).text == "Proxied"
        assert proxy.requests[0].headers["proxy-authorization"].startswith("Basic ")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        assert (await direct_provider.create_model().ask("Go")).text == "Direct"


async def test_certificate_requires_system_trust(tmp_path, monkeypatch):
    certificate_authority, context = (
        trustme.CA(),
        ssl.create_default_context(ssl.Purpose.CLIENT_AUTH),
    )
    certificate_authority.issue_cert("127.0.0.1").configure_cert(context)
    certificate_authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with Provider(["Hi"], tls=context) as provider:
        error = await capture_error(provider.create_model())
        assert "certificate" in error.message.lower() and not (error.retryable or error.billed)
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        assert run_python(provider, "print(asyncio.run(ask()).text)") == "Hi"


async def test_embedding_request_returns_vectors_and_redacts_errors():
    # The scripted server has no embeddings route, and validates the body as a Messages request.
    extra = {"max_tokens": 1, "messages": [{"role": "user", "content": "Go"}]}
    script = [RawResponse(b'{"data": [{"embedding": [1]}]}'), ErrorResponse(401, f"Bad {KEY}")]
    with Provider(script) as provider:
        client = embedding_model("openai:x", base_url=provider.url, api_key=KEY, extra=extra)
        assert [part.native for part in (await client.ask("Go")).parts] == [{"embedding": [1]}]
        with pytest.raises(ModelError, match=r"Bad \[redacted\]"):
            await client.ask("Go")


def run_python(provider, code):
    preamble = "import asyncio, sys; from loopwright.models import model\n"
    preamble += "ask = lambda: model('anthropic:x').ask('Go')\n"
    command = [sys.executable, "-X", "dev", "-c", preamble + code]
    process = subprocess.run(
        command, env=os.environ | provider.get_environment(), capture_output=True
    )
    assert (process.returncode, filter_dev_mode_output(process.stderr.decode())) == (0, "")
    return process.stdout.decode().strip()


@pytest.mark.parametrize(
    "code",
    [
        "asyncio.run(ask()); asyncio.run(ask())",
        "loop = asyncio.new_event_loop(); loop.run_until_complete(ask())\n"
        "import warnings; warnings.filterwarnings('ignore', 'unclosed event loop')",
        "import warnings; warnings.filterwarnings('ignore', 'unclosed (transport|<socket)')\n"
        "for _ in 'ab':\n"
        " loop = asyncio.new_event_loop(); loop.run_until_complete(ask()); loop.close()",
    ],
    ids=["run", "loop left open", "loop closed abruptly"],
)
def test_exit_logs_nothing_and_unused_modules_are_not_imported(code):
    with Provider(lambda request: "Hi") as provider:
        modules = run_python(provider, code + "\nprint(*sys.modules)")
    assert "protocols.anthropic" in modules
    assert "protocols.openai_chat" not in modules and "genai_prices" not in modules
