"""Creates a model from a string such as `anthropic:claude-sonnet-5-6`."""

import os
import re
from difflib import get_close_matches
from importlib import import_module
from typing import Any, Unpack, cast

from loopwright.errors import ConfigError
from loopwright.models.model import Model
from loopwright.models.options import Options, validate_options
from loopwright.models.providers import DEFAULT_MODELS, PROVIDERS

_FAMILY_PROVIDERS = {"claude": "anthropic", "gpt": "openai", "gemini": "gemini", "grok": "xai"}


def model(spec: str, **options: Unpack[Options]) -> Model:
    """Create the model `spec` with `options`. No request is sent until the model is called.

    Keys and addresses are read from the environment now. A missing key is reported by the first
    call.

    Args:
        spec: `provider:name`, `local` or `auto`. `auto` selects the first of `anthropic`, `openai`,
            `gemini`, `openrouter`, `xai`, `deepseek`, `mistral`, `groq` and `cerebras` whose key is
            set, or else `local`.

    Keyword Args:
        base_url: The base URL, in the form that the provider's official SDK takes. It includes
            `/v1` for OpenAI's protocols, but not for Anthropic or Gemini. Redirects are not
            followed.
        api_key: The API key. None reads the provider's environment variable, and "" sends no key.
            Any string, even a blank one, disables the environment's keys and cloud credentials.
            With "", a request to the provider's own address or to Azure raises `ModelError`. The
            key is removed from errors and logs, unless it has fewer than 8 characters.
        base_model: The model behind a deployment, ARN or alias, for its parameters and price. It
            also selects the context window.
        headers: Additional headers, or a function that returns them before each attempt. The
            function may be async. An empty `Authorization` or API key header suppresses the
            environment's credentials.
        max_tokens: The output limit of each reply, reasoning included. Only the Messages protocol
            has a default: 64,000 from Claude 4.5 on, 4,096 before Claude 3.7, and otherwise 16,384,
            or 32,000 at `xhigh` and `max` effort. Under a token or cost limit, the default is at
            most 16,384, or 32,000 at those efforts. A value above Claude's maximum is lowered.
        context_window: The window in tokens, if the published value is missing or does not apply.
        price: A `Price`, or `(input, output)` in USD per million tokens.
        effort: The reasoning effort, from `none` to `max`. The nearest level or token budget that
            the model accepts is sent, so `none` is the lowest level of a model that always thinks.
            Claude and Gemini models that think by default return their thinking without it.
        temperature: The sampling temperature. It is omitted for a model that rejects it. Claude
            accepts at most 1.
        top_p: The nucleus sampling threshold. It is omitted for a model that rejects it. Claude
            accepts it only without `temperature`.
        provider_tools: Tools that the provider runs, such as web search, in its own format. Under a
            cost limit, each use reserves a full context window, and the uses must be bounded by
            `max_uses` (Anthropic's web search and fetch) or `extra={"max_tool_calls": n}` (OpenAI's
            web search). Other provider tools are then rejected before the first request.
        extra: Fields merged into each request body. A value of None removes the field. For Gemini,
            `temperature`, `top_p`, `top_k`, `seed`, `stop` and the two penalties are moved to
            `generationConfig`. A cost limit rejects fields that make the bill unbounded, such as
            `n` or a `service_tier` with no published price.
        cache: Prompt caching, enabled by default. `1h` sets Claude's cache TTL to one hour.
        native_output: Whether the server can enforce an output schema in a request with tools. The
            default depends on the provider. It is False for an unknown server, where a
            `final_answer` tool is used.
        stream: Whether replies are streamed. The default is True.
        retries: The number of additional attempts after a retryable error. The default is 2.
        concurrency: The maximum number of requests in flight. It applies to this model object,
            across threads. The default is no limit.
        timeout: The timeout of one attempt, in seconds. The default is 3600.
        idle_timeout: The timeout between two chunks of a stream, in seconds. The default is 600.
        region: The cloud region. For Azure, `global` or the zone that selects the price.
        project: The Google Cloud project, for Vertex.

    Network:
        `HTTPS_PROXY`, `HTTP_PROXY`, `ALL_PROXY`, `NO_PROXY`, `SSL_CERT_FILE` and the system's
        certificates apply. A CIDR range in `NO_PROXY` matches a URL that has an IP address. A
        `socks5://`, `socks5h://`, `socks4://` or `socks4a://` proxy needs the `socks` extra. Other
        connections send a TCP keepalive probe after 60 s of silence. A reply is limited to 128 MB,
        5,000 parts and a nesting depth of 100.

    Tool calls in replies:
        - An unescaped line break or tab in a string argument is read as that character. Arguments
          inside a JSON string or a code fence are unwrapped.
        - A call in Chat Completions' legacy `function_call` field runs, unless the reply also has
          `tool_calls`.
        - On Chat Completions, and on Responses for models other than OpenAI's, a reply that is a
          call written as JSON, XML, Python or template markup is neither executed nor returned. The
          model is asked to correct it up to three times, and then the run halts as
          `invalid_output`.
        - Such calls are detected by pattern. An answer that explains or quotes a call is returned,
          as is the JSON of a typed output. A call with no other text counts as an attempt, even if
          the prompt asked for an example.

    Thinking in replies:
        - On Chat Completions and Responses, a leading block in `<think>` or similar tags becomes
          thinking. If the chat template supplied the opening tag, a stream shows the block as text,
          and it is moved when the reply ends. Enable the server's reasoning parser to avoid that.
        - If the model finishes without closing the tag or calling a tool, the block is its answer,
          and a stream shows it as thinking and then as text. In a truncated reply it stays
          thinking.
        - A `<thinking>`, `<thought>`, `<reasoning>` or `<THINK>` block stays text, with its tags,
          if the instructions or a prompt name the tag, or if it is the whole reply.
        - The template tokens `<|begin_of_solution|>` and `<|START_RESPONSE|>` are removed. XML
          elements such as `<answer>` and `<response>` are kept.
        - Signatures, encrypted reasoning and unrecognized blocks are stored, and sent back
          unchanged only to the model that wrote them. Another model receives the text and the
          calls, with ids that are valid for it.
    """
    if not isinstance(spec, str):
        raise ConfigError(f"A model spec must be a str, got {type(spec).__name__}.")
    explicit_options: Any = {name: value for name, value in options.items() if value is not None}
    resolved_spec = _select_default_spec() if spec.strip() == "auto" else spec
    prefix, _, model_id = resolved_spec.partition(":")
    prefix, model_id = prefix.strip().lower(), model_id.strip()
    if prefix == "local":
        from loopwright.models.local.model import create_local_model

        return create_local_model(model_id, explicit_options)
    if prefix == "vertex" and str(options.get("base_model") or model_id).startswith("claude"):
        prefix = "vertex-claude"
    if prefix not in PROVIDERS or not model_id:
        raise ConfigError(_describe_invalid_spec(spec, prefix, model_id))
    validate_options(explicit_options)
    if PROVIDERS[prefix].pricing_id == "aws":
        _validate_bedrock_id(prefix, options.get("base_model") or model_id)
    protocol = import_module(f"loopwright.models.protocols.{PROVIDERS[prefix].protocol}")
    return cast(Model, protocol.MODEL_CLASS(prefix, model_id, explicit_options))


def _validate_bedrock_id(prefix: str, model_id: str) -> None:
    # A Bedrock id is `[region.]vendor.name`. The ARN of a custom resource names no vendor.
    name = model_id.rpartition("/")[2]
    if re.match(r"[a-z-]+\.|ai21\.", name) and not re.search("anthropic|claude", name):
        raise ConfigError(
            f"The provider {prefix!r} supports only Claude models, got {name!r}. For a model that "
            "Bedrock serves through Chat Completions, use 'openai-chat:NAME' with base_url."
        )


def _select_default_spec() -> str:
    for prefix, model_id in DEFAULT_MODELS.items():
        if any(os.environ.get(name, "").strip() for name in PROVIDERS[prefix].key_variables):
            return f"{prefix}:{model_id}"
    return "local"


def _describe_invalid_spec(spec: str, prefix: str, model_id: str) -> str:
    if prefix in PROVIDERS:
        example = f"{prefix}:{DEFAULT_MODELS.get(prefix, 'NAME')}"
        return f"The model spec {spec!r} has no model name. Add one, as in {example!r}."
    if "/" in prefix and prefix.partition("/")[0] in PROVIDERS:
        suggestion = spec.replace("/", ":", 1)
    elif not model_id and (provider := _FAMILY_PROVIDERS.get(prefix.partition("-")[0])):
        suggestion = f"{provider}:{prefix}"
    elif matches := get_close_matches(prefix, [*PROVIDERS, "local", "auto"], 1):
        suggestion = f"{matches[0]}:{model_id}".rstrip(":")
    else:
        prefixes = ", ".join(sorted([*PROVIDERS, "local"]))
        return f"Unknown model {spec!r}. Use 'provider:name', where provider is one of: {prefixes}."
    return f"Unknown model {spec!r}. Did you mean {suggestion!r}?"
