"""The table of providers.

Anthropic:
    - Without a key, `anthropic` logs in as the official SDK does, which needs the `anthropic`
      extra. The first call selects the profile in `ANTHROPIC_PROFILE`, or else workload identity
      federation (`ANTHROPIC_FEDERATION_RULE_ID` and related variables), or else the active profile
      on disk. A credential in `headers` takes precedence, and `auto` considers only keys.
    - A profile's workspace applies, as does its `base_url` unless one is passed. The token is sent
      only to Anthropic or the profile's address, or to `ANTHROPIC_BASE_URL` if one of the two
      variables above is set.
    - The token is refreshed before it expires, and once after a 401. Refreshes are serialized
      within a process but not between processes, so use a key or federation for a fleet.
    - A parameter name that is not 1 to 64 ASCII letters, digits, `_`, `.` or `-` is sent to Claude
      under an alias. The tool receives the original name.
    - After Claude rejects an output schema as too complex, the model object uses a `final_answer`
      tool. That answer is not streamed as text.
    - The API version is `2023-06-01`, and `bedrock-2023-05-31` on `bedrock`. On `vertex` it is
      `2026-10-21`, or `vertex-2023-10-16` if `temperature` or `top_p` is set.

OpenAI:
    Commentary that precedes an answer is stored and sent back, but is not part of `Reply.text` or
    the output. Each commentary message is streamed as one `thinking` event. Commentary that only
    precedes tool calls, or is the whole reply, is ordinary text.

Gemini:
    After a `CONTINUATION` stop at the per-request output limit, a run continues the reply. Each
    continuation is a step, and its input is billed again. No text is stored until the reply is
    complete, so a run that is resumed earlier requests the whole reply again. `Model.ask` does not
    continue, and returns the text so far with `stop="length"`.

Azure:
    `/openai/v1` is appended to the endpoint of a resource or a project. A path that ends in
    `/openai` gets `/v1`, unless the URL has a dated `api-version`. Any other path is used
    unchanged. For signatures and encrypted reasoning, each resource counts as a separate model.

Bedrock and Vertex:
    `api_key` replaces the cloud credentials and their extra. It is a bearer token for Bedrock and
    for Claude on Vertex, and an API key for Gemini on Vertex. `vertex` uses Messages for a name
    that starts with `claude`, and otherwise generateContent. For a Bedrock ARN, pass the model's
    Bedrock id as `base_model`. On `bedrock`, an `anthropic-beta` header is moved to the body.

Headers from the environment:
    `OPENAI_ORG_ID`, `OPENAI_PROJECT_ID`, `OPENAI_CUSTOM_HEADERS` and `ANTHROPIC_CUSTOM_HEADERS` are
    sent as the official SDKs send them. The last also applies to Claude on Bedrock and Vertex. If
    `api_key` is passed, they are sent only to the provider's own address or the one in the
    environment, and never replace the key.
"""

from typing import Final, Literal

from msgspec import Struct


class Provider(Struct, frozen=True):
    """A provider's `url` and `key_variables`, and its deviations from its `protocol`."""

    protocol: Literal["anthropic", "openai_chat", "openai_responses", "gemini"]  # A module name.
    url: str = ""
    key_variables: tuple[str, ...] = ()  # Environment variables. Empty if it needs no key.
    url_variable: str = ""  # The environment variable that overrides `url`.
    pricing_id: str = ""  # Its id in genai-prices. A self-hosted server has none, and no price.
    cloud: str = ""  # Selects the `Endpoint` subclass that builds its URL and signs its requests.
    native_output: Literal["never", "without_tools", "always"] = "never"
    max_tokens_field: str = "max_tokens"  # The name of the output limit in Chat Completions.
    stream_usage: bool = True  # Whether to request usage counts in a Chat Completions stream.
    keep_alive: bool = True  # False for a server that may close the connection after a stream.
    optional_key_variable: str = ""  # For a server that may run with or without a key.


_CHAT: Final = "openai_chat"
_RESPONSES: Final = "openai_responses"
_NEW_FIELD = "max_completion_tokens"
_OPENAI = ("https://api.openai.com/v1", ("OPENAI_API_KEY",), "OPENAI_BASE_URL", "openai")
_AZURE = ("", ("AZURE_OPENAI_API_KEY",), "AZURE_OPENAI_ENDPOINT", "azure")
_BEDROCK = ("AWS_BEARER_TOKEN_BEDROCK",)

# fmt: off
PROVIDERS = {
    "anthropic": Provider(
        "anthropic", "https://api.anthropic.com", ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
        "ANTHROPIC_BASE_URL", "anthropic", native_output="always"),
    "openai": Provider(_RESPONSES, *_OPENAI, native_output="always"),
    "openai-chat": Provider(_CHAT, *_OPENAI, native_output="always", max_tokens_field=_NEW_FIELD),
    "gemini": Provider(
        "gemini", "https://generativelanguage.googleapis.com", ("GOOGLE_API_KEY", "GEMINI_API_KEY"),
        "GOOGLE_GEMINI_BASE_URL", "google", native_output="always"),

    "azure": Provider(_RESPONSES, *_AZURE, cloud="azure", native_output="always"),
    "azure-chat": Provider(_CHAT, *_AZURE, cloud="azure", max_tokens_field=_NEW_FIELD),
    "bedrock": Provider("anthropic", "", _BEDROCK, "ANTHROPIC_BEDROCK_BASE_URL", "aws", "bedrock"),
    "bedrock-mantle": Provider(
        "anthropic", "", _BEDROCK, "ANTHROPIC_BEDROCK_MANTLE_BASE_URL", "aws", "mantle"),
    "vertex-claude": Provider("anthropic", "", (), "ANTHROPIC_VERTEX_BASE_URL", "google", "vertex"),
    "vertex": Provider(
        "gemini", "", (), "GOOGLE_VERTEX_BASE_URL", "google", "vertex", native_output="always"),

    "cerebras": Provider(
        _CHAT, "https://api.cerebras.ai/v1", ("CEREBRAS_API_KEY",), pricing_id="cerebras",
        max_tokens_field=_NEW_FIELD),
    "deepseek": Provider(
        _CHAT, "https://api.deepseek.com", ("DEEPSEEK_API_KEY",), pricing_id="deepseek"),
    "groq": Provider(
        _CHAT, "https://api.groq.com/openai/v1", ("GROQ_API_KEY",), pricing_id="groq",
        max_tokens_field=_NEW_FIELD),
    "mistral": Provider(
        _CHAT, "https://api.mistral.ai/v1", ("MISTRAL_API_KEY",), pricing_id="mistral",
        native_output="without_tools", stream_usage=False),
    "openrouter": Provider(
        _CHAT, "https://openrouter.ai/api/v1", ("OPENROUTER_API_KEY",), pricing_id="openrouter"),
    "together": Provider(
        _CHAT, "https://api.together.xyz/v1", ("TOGETHER_API_KEY",), pricing_id="together"),
    "xai": Provider(
        _RESPONSES, "https://api.x.ai/v1", ("XAI_API_KEY",), pricing_id="x-ai",
        native_output="without_tools"),

    "llamacpp": Provider(
        _CHAT, "http://127.0.0.1:8080/v1", native_output="without_tools", keep_alive=False),
    "lmstudio": Provider(_CHAT, "http://127.0.0.1:1234/v1", native_output="without_tools"),
    "ollama": Provider(
        _CHAT, "http://127.0.0.1:11434/v1", (), "OLLAMA_BASE_URL",
        optional_key_variable="OLLAMA_API_KEY"),
    "vllm": Provider(
        _CHAT, "http://127.0.0.1:8000/v1", (), "VLLM_BASE_URL", native_output="without_tools",
        optional_key_variable="VLLM_API_KEY"),
}
# fmt: on

# `auto` selects the first of these providers whose key is in the environment.
DEFAULT_MODELS = {
    "anthropic": "claude-sonnet-5-6",
    "openai": "gpt-6.2-sol",
    "gemini": "gemini-3.8-flash",
    "openrouter": "anthropic/claude-sonnet-5.6",
    "xai": "grok-4.7",
    "deepseek": "deepseek-v4-pro",
    "mistral": "mistral-medium-latest",
    "groq": "openai/gpt-oss-120b",
    "cerebras": "gpt-oss-120b",
}
