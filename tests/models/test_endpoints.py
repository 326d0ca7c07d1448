"""The URLs and headers that options and environment variables select."""

import pytest

import loopwright as lw
from tests.support.provider import Provider

ARN = "arn:aws:bedrock:us-east-1:1:application-inference-profile/abc"


async def capture_request(spec, path="", **options):
    with Provider(["Hi"]) as provider:
        await lw.model(spec, base_url=provider.url + path, stream=False, **options).ask("Go")
    return provider.requests[0]


async def test_openai_organization_and_project_are_sent(monkeypatch):
    monkeypatch.setenv("OPENAI_ORG_ID", "org-1")
    monkeypatch.setenv("OPENAI_PROJECT_ID", "project-1")
    request = await capture_request("openai:x", headers={"OpenAI-Project": "project-2"})
    assert request.headers["openai-organization"] == "org-1"
    assert request.headers["openai-project"] == "project-2"
    assert "openai-organization" not in (await capture_request("groq:x")).headers


@pytest.mark.parametrize("prefix", ["anthropic", "openai"])
async def test_custom_headers_do_not_leak_or_replace_an_explicit_key(monkeypatch, prefix):
    variable = f"{prefix.upper()}_CUSTOM_HEADERS"
    monkeypatch.setenv(variable, "X-Team: a:b\ninvalid\nAuthorization: Bearer ambient")
    headers = (await capture_request(f"{prefix}:x")).headers
    assert (headers["x-team"], headers["authorization"]) == ("a:b", "Bearer ambient")
    assert "x-team" not in (await capture_request(f"{prefix}:x", api_key="own")).headers
    with Provider(["Hi", "Hi"]) as provider:
        monkeypatch.setenv(f"{prefix.upper()}_BASE_URL", provider.url)
        await lw.model(f"{prefix}:x", api_key="own").ask("Go")
        await lw.model(f"{prefix}:x", headers={"x-api-key": ""}).ask("Go")
    for request in provider.requests:
        assert request.headers["x-team"] == "a:b"
        assert "ambient" not in str(request.headers)


@pytest.mark.parametrize("prefix", ["ollama", "vllm"])
async def test_self_hosted_server_has_an_optional_key(monkeypatch, prefix):
    with Provider(["Hi"] * 3) as provider:
        monkeypatch.setenv(f"{prefix.upper()}_BASE_URL", provider.url)
        await lw.model(f"{prefix}:x").ask("Go")
        monkeypatch.setenv(f"{prefix.upper()}_API_KEY", "key")
        await lw.model(f"{prefix}:x").ask("Go")
        await lw.model(f"{prefix}:x", api_key="").ask("Go")
    credentials = [request.headers.get("authorization") for request in provider.requests]
    assert credentials == [None, "Bearer key", None]


@pytest.mark.parametrize(
    ("host", "expected"),
    [("eu.api.openai.com", True), ("myapi.openai.com", False), ("api.openai.com.example", False)],
)
def test_regional_host_enforces_output_schemas(host, expected):
    client = lw.model("openai:gpt-6.2-sol", base_url=f"https://{host}/v1")
    assert client.supports_native_output({"type": "object", "properties": {}}, True) == expected


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("/openai/", "/openai/v1/responses"),
        ("/openai/v1/", "/openai/v1/responses"),
        ("/api/projects/p", "/api/projects/p/openai/v1/responses"),
        ("/openai?api-version=preview", "/openai/v1/responses?api-version=preview"),
        ("/openai?api-version=2025-04-01", "/openai/responses?api-version=2025-04-01"),
        ("/gateway", "/gateway/responses"),
    ],
)
async def test_azure_path_is_completed(path, expected):
    assert (await capture_request("azure:x", path, api_key="key")).path == expected


@pytest.mark.parametrize(
    "headers", [{"Anthropic-Beta": "a, b"}, lambda: {"Anthropic-Beta": "a, b"}]
)
async def test_bedrock_receives_betas_in_the_body(headers):
    options = {"headers": headers, "extra": {"anthropic_beta": ["b", "c"]}}
    request = await capture_request(f"bedrock:{ARN}", api_key="key", **options)
    assert request.body["anthropic_beta"] == ["b", "c", "a"]
    assert "anthropic-beta" not in request.headers


@pytest.mark.parametrize(
    "spec",
    [
        "bedrock:us.amazon.nova-pro-v1:0",
        "bedrock:arn:aws:bedrock:us-east-1::foundation-model/meta.llama3-8b-instruct-v1:0",
        "bedrock:ai21.jamba-1-5-large-v1:0",
        "bedrock-mantle:openai.gpt-oss-120b",
    ],
)
def test_bedrock_model_of_another_vendor_is_rejected(spec):
    with pytest.raises(lw.ConfigError, match="only Claude"):
        lw.model(spec)


def test_base_model_supplies_the_price_and_window_of_an_arn():
    model_id = "us.anthropic.claude-sonnet-4-5-20250929-v1:0"
    info = lw.model(f"bedrock:{ARN}", base_model=model_id).get_info_sync()
    assert info.price
    assert info == lw.model(f"bedrock:{model_id}").get_info_sync()


@pytest.mark.parametrize(
    ("prefix", "base_model"),
    [
        ("azure", "gpt-4.1"),
        ("azure", "gpt-6.2-sol"),
        ("azure-chat", "gpt-6.2-sol"),
        ("openai-chat", "o3"),
        ("anthropic", "claude-haiku-4-5"),
        ("gemini", "gemini-2.5-flash"),
    ],
)
async def test_base_model_selects_the_parameters_and_price_of_an_alias(prefix, base_model):
    options = {"api_key": "key", "effort": "none", "temperature": 0}
    expected = await capture_request(f"{prefix}:{base_model}", **options)
    request = await capture_request(f"{prefix}:prod", base_model=base_model, **options)
    assert request.raw == expected.raw.replace(base_model.encode(), b"prod")
    assert request.path == expected.path.replace(base_model, "prod")
    info = lw.model(f"{prefix}:prod", base_model=base_model).get_info_sync()
    assert info.price
    assert info == lw.model(f"{prefix}:{base_model}").get_info_sync()


def test_base_model_of_another_vendor_selects_the_price_at_a_gateway():
    options = {"base_url": "https://gateway.test/v1", "base_model": "claude-haiku-4-5"}
    price = lw.model("openai-chat:fast", **options).get_info_sync().price
    assert price and price == lw.model("anthropic:claude-haiku-4-5").get_info_sync().price


@pytest.mark.parametrize("prefix", ["bedrock", "bedrock-mantle"])
async def test_anthropic_custom_headers_are_sent_to_a_cloud(monkeypatch, prefix):
    monkeypatch.setenv("ANTHROPIC_CUSTOM_HEADERS", "X-Team: a\nAuthorization: Bearer ambient")
    monkeypatch.setenv("AWS_BEARER_TOKEN_BEDROCK", "token")
    headers = (await capture_request(f"{prefix}:claude")).headers
    assert (headers["x-team"], headers["authorization"]) == ("a", "Bearer token")
    assert "x-team" not in (await capture_request(f"{prefix}:claude", api_key="key")).headers


async def test_vertex_receives_an_api_version_that_accepts_temperature():
    options = {"api_key": "key", "project": "p", "temperature": 0}
    body = (await capture_request("vertex:claude-haiku-4-5", **options)).body
    assert (body["anthropic_version"], body["temperature"]) == ("vertex-2023-10-16", 0)
