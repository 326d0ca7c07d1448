"""Model specs and options, and the resolution of keys and base URLs."""

import pytest

from loopwright.errors import ConfigError
from loopwright.models import model
from loopwright.models.errors import ModelError
from loopwright.models.providers import PROVIDERS
from tests.support.provider import ErrorResponse, Provider


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("antropic:claude-haiku-5-5", "'anthropic:claude-haiku-5-5'"),
        ("claude-haiku-5-5", "'anthropic:claude-haiku-5-5'"),
        ("openai/gpt-4o", "'openai:gpt-4o'"),
        ("openai", "'openai:gpt-"),
        ("", "provider:name"),
    ],
)
def test_invalid_spec_error_suggests_a_correction_in_one_line(spec, expected):
    with pytest.raises(ConfigError, match=expected) as exception_info:
        model(spec)
    assert "\n" not in str(exception_info.value)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"seed": 0}, "extra="),
        ({"max_token": 5}, "max_tokens"),
        ({"effort": "huge"}, "low, medium"),
        ({"concurrency": 0}, "positive integer, got 0"),
        ({"api_key": b"secret"}, r"^api_key must be a str, got bytes\.$"),
        ({"base_url": "localhost:8000"}, "http://"),
    ],
)
def test_invalid_option_error_describes_a_valid_value(options, expected):
    with pytest.raises(ConfigError, match=expected):
        model("openai:x", **options)


@pytest.mark.parametrize(
    "prefix", [name for name, preset in PROVIDERS.items() if preset.key_variables and preset.url]
)
async def test_missing_key_error_names_its_variable_on_the_first_call(
    prefix, monkeypatch, tmp_path
):
    for name in "HOME", "APPDATA":  # They locate Anthropic's login profiles.
        monkeypatch.setenv(name, str(tmp_path))
    client = model(f"{prefix}:x")
    with pytest.raises(ModelError, match=PROVIDERS[prefix].key_variables[0]) as exception_info:
        await client.ask("Go")
    assert not exception_info.value.retryable


async def test_unknown_model_error_names_the_model_in_one_line():
    with (
        Provider([ErrorResponse(404, "model: sonet")]) as provider,
        pytest.raises(ModelError) as exception_info,
    ):
        await provider.create_model("anthropic:sonet").ask("Go")
    assert str(exception_info.value) == (
        "anthropic:sonet: HTTP 404: model: sonet (Check the model's name and base_url.)"
    )


@pytest.mark.parametrize(
    ("protocol", "header", "path"),
    [
        ("anthropic", "x-api-key", "/v1/messages"),
        ("openai", "authorization", "/v1/responses"),
        ("openai-chat", "authorization", "/v1/chat/completions"),
        ("gemini", "x-goog-api-key", "/v1beta/models/x:streamGenerateContent?alt=sse"),
    ],
)
async def test_key_and_base_url_are_read_from_the_environment(monkeypatch, protocol, header, path):
    with Provider(["Hi"]) as provider:
        for name, value in provider.get_environment().items():
            monkeypatch.setenv(name, f"{value}/" if "URL" in name else "the-key\r\n")
        await model(f"{protocol}:x").ask("Go")
    (request,) = provider.requests
    assert (request.path, request.headers[header].removeprefix("Bearer ")) == (path, "the-key")


async def test_anthropic_auth_token_is_sent_as_a_bearer_token(monkeypatch):
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", "token")
    with Provider(["Hi"]) as provider:
        await provider.create_model(api_key=None).ask("Go")
    assert provider.requests[0].headers["authorization"] == "Bearer token"


@pytest.mark.parametrize(
    "prefix", [name for name, preset in PROVIDERS.items() if not preset.cloud][4:]
)
async def test_preset_sends_only_its_own_key(monkeypatch, prefix):
    monkeypatch.setenv("OPENAI_API_KEY", "not-this")
    for variable in PROVIDERS[prefix].key_variables:
        monkeypatch.setenv(variable, "this")
    with Provider(["Hi"]) as provider:
        assert (await provider.create_model(f"{prefix}:a/b:c", api_key=None).ask("Go")).text == "Hi"
    (request,) = provider.requests
    assert request.headers.get("authorization") == (
        "Bearer this" if PROVIDERS[prefix].key_variables else None
    )
    assert request.body["model"] == "a/b:c"


def test_auto_selects_a_provider_whose_key_is_set(monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", " ")
    monkeypatch.setenv("GEMINI_API_KEY", "key")
    assert model("auto").name.startswith("gemini:")
    monkeypatch.setenv("ANTHROPIC_API_KEY", "key")
    assert model("auto").name.startswith("anthropic:")
