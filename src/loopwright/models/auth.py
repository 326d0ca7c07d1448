"""Endpoint URLs and credentials, including those of Azure, Bedrock and Vertex."""

import os
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any
from urllib.parse import quote

from msgspec import Raw, Struct
from msgspec.json import decode, encode
from yarl import URL

from loopwright import threads
from loopwright.errors import MissingExtra, extra
from loopwright.models.anthropic_login import OAUTH_BETA, AnthropicLogin, is_login_selected
from loopwright.models.errors import ModelError
from loopwright.models.options import Options
from loopwright.models.providers import Provider
from loopwright.models.transport.decoding import AWSEventStreamDecoder, SSEDecoder
from loopwright.models.transport.http import Address, parse_url

_OPENAI_HEADERS = {"openai-organization": "OPENAI_ORG_ID", "openai-project": "OPENAI_PROJECT_ID"}
_PUBLIC_HEADERS = {"anthropic-version", "anthropic-beta", "user-agent", "x-goog-user-project"}
_PUBLIC_HEADERS |= {"anthropic-workspace-id", *_OPENAI_HEADERS}
_CREDENTIAL_HEADERS = ("authorization", "api-key", "x-api-key", "x-goog-api-key")
_MAX_MESSAGE_CHARS = 4000
_MIN_SECRET_CHARS = 8  # A shorter value is a placeholder, and would match ordinary words.
_ANTHROPIC_VERSION = "2023-06-01"
_BEDROCK_VERSION = "bedrock-2023-05-31"  # Bedrock rejects the later version for some models.
_VERTEX_VERSION = "2026-10-21"  # The value that Anthropic's SDK sends.
_VERTEX_SAMPLING_VERSION = "vertex-2023-10-16"  # The later version rejects `temperature`.
_GOOGLE_SCOPE = "https://www.googleapis.com/auth/cloud-platform"
_TRANSIENT_ERROR_NAMES = ("Transport", "Connect", "Timeout", "Retrieval")


class Route(Struct, frozen=True):
    """A model's `model_name`, `model_id`, URL `path`, API `key_header` and `stream` flag."""

    model_name: str
    model_id: str
    path: str
    key_header: str
    stream: bool


def _read_environment(*variables: str) -> str:
    """Return the first non-blank value of the environment `variables`, or ""."""
    return next(filter(None, (os.environ.get(name, "").strip() for name in variables)), "")


def _read_environment_headers(provider: Provider) -> dict[str, str]:
    """Return the headers that the official SDK of `provider` reads from the environment."""
    sdk_name = "anthropic" if provider.protocol == "anthropic" else provider.pricing_id
    variables = _OPENAI_HEADERS if sdk_name == "openai" else {}
    headers = {name: _read_environment(variable) for name, variable in variables.items()}
    if sdk_name in ("anthropic", "openai"):
        for line in _read_environment(f"{sdk_name.upper()}_CUSTOM_HEADERS").splitlines():
            name, _, value = line.partition(":")
            headers[name.strip().lower()] = value.strip()
    if provider.cloud:  # It would replace the cloud's signature or token.
        headers.pop("authorization", None)
    return {name: value for name, value in headers.items() if name and value}


def _remove_credentials(headers: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in headers.items() if name not in _CREDENTIAL_HEADERS}


def _pop_betas(headers: dict[str, str]) -> list[str]:
    return re.findall(r"[^,\s]+", str(headers.pop("anthropic-beta", "")))


def _join_url(base_url: str, path: str) -> str:
    """Append `path` to `base_url`. Either may have a query string."""
    base_url, _, query = base_url.partition("?")
    return base_url.rstrip("/") + path + (query and ("&" if "?" in path else "?") + query)


def _has_blank_credential(headers: Mapping[str, str]) -> bool:
    values = [headers[name] for name in _CREDENTIAL_HEADERS if name in headers]
    return any(value.strip().lower() in ("", "bearer", "basic") for value in values)


class Endpoint:
    """The URL and API key from `provider`, `route` and `options`, checked on the first request."""

    decoder_class = SSEDecoder
    body_overrides: Mapping[str, Any] = {}  # Fields that this host requires. None removes a field.
    body_betas: Sequence[str] = ()  # The `anthropic-beta` values, if this host reads the body's.
    cached_target: tuple[Address, dict[str, str]] | None = None  # Set once known to be constant.
    uses_default_credentials = False  # These expire, so their headers are never cached.

    def __init__(self, provider: Provider, route: Route, options: Options) -> None:
        self.provider, self.route = provider, route
        self.user_headers = options.get("headers") or {}
        self.region, self.project = options.get("region") or "", options.get("project") or ""
        api_key = options.get("api_key")
        # With an explicit key, even a blank one, no environment or cloud SDK credential is used.
        self.has_explicit_key = api_key is not None
        key_variables = (*provider.key_variables, provider.optional_key_variable)
        key = _read_environment(*key_variables) if api_key is None else api_key
        self.key, self.key_header = key.strip(), route.key_header
        if provider.protocol == "anthropic":
            is_api_key = self.has_explicit_key or _read_environment(*provider.key_variables[:1])
            if provider.cloud or not is_api_key:  # The second variable holds a bearer token.
                self.key_header = ""
        default_url = _read_environment(provider.url_variable) or provider.url
        self.base_url = options.get("base_url") or default_url
        url = parse_url(self.base_url) if self.base_url else URL()
        self.host = url.host or ""
        self.public_url = f"{url.scheme}://{self.host}{url.path}"  # It has no credentials.
        # The provider's features are available only on its own host and its regional subdomains.
        official_host = parse_url(provider.url).host if provider.url else self.host
        self.is_official = f".{self.host}".endswith(f".{official_host}")
        is_same_server = self.base_url == default_url or (provider.url and self.is_official)
        self.login: AnthropicLogin | None = None
        has_key = self.key or self.has_explicit_key
        # Another server may need no key, so a profile that merely exists on disk does not apply.
        accepts_login = self.is_official or (is_same_server and is_login_selected())
        if provider.pricing_id == "anthropic" and accepts_login and not (has_key or url.user):
            self.login = AnthropicLogin(route.model_name, self.base_url)
        self._has_explicit_url = bool(
            options.get("base_url") or _read_environment(provider.url_variable)
        )
        self.environment_headers = _read_environment_headers(provider)
        if self.has_explicit_key:  # They belong to the environment's account and server.
            headers = self.environment_headers if is_same_server else {}
            self.environment_headers = _remove_credentials(headers)
        self._address: Address | None = None

    async def resolve_url(self) -> str:
        """Return the request URL. Raise `ModelError` if a required setting is missing."""
        if self.is_official and self.provider.key_variables:
            self.require_key()
        return _join_url(self.base_url, self.route.path)

    def get_server(self) -> tuple[str, int] | None:
        """Return the host and port of the requests, or None until a request has resolved them."""
        address = self.cached_target[0] if self.cached_target else self._address
        return (address.url.host or "", address.url.port or 0) if address else None

    def require_key(self) -> None:
        """Raise `ModelError` unless there is a key, or `headers` may supply a credential."""
        if self.key or callable(self.user_headers):
            return
        names = [*self.user_headers, *(() if self.has_explicit_key else self.environment_headers)]
        if not any(word in name.lower() for name in names for word in ("auth", "key")):
            if self.has_explicit_key:
                raise self.build_error("api_key is empty. Pass a key, or None for the default.")
            variable = self.provider.key_variables[0]
            message = f"No API key. Set {variable}, or pass api_key to lw.model()."
            raise ModelError(message, model=self.route.model_name, parameter="api_key")

    async def build_auth_headers(self, address: Address, body: bytes) -> dict[str, str]:
        """Return the headers that authenticate a POST of `body` to `address`."""
        if not self.key:
            return {}
        if self.key_header:
            return {self.key_header: self.key}
        return {"authorization": f"Bearer {self.key}"}

    def move_headers_to_body(self, headers: dict[str, str], body: bytes) -> bytes:
        """Remove the `headers` that this host reads from the body, and return `body` with them."""
        return body

    async def resolve_target(self, body: bytes) -> tuple[Address, dict[str, str], bytes]:
        """Return the address, the headers and the final form of `body` for one request."""
        user_headers = await self._resolve_user_headers()
        if self.login and await self._should_log_in(self.login, user_headers):
            return *await self._resolve_login_target(self.login, user_headers), body
        address = self._address = self._address or Address(await self.resolve_url())
        body = self.move_headers_to_body(user_headers, body)
        headers = self._build_default_headers()
        # A blank credential in `headers` must not be replaced with one from the environment.
        if self.has_explicit_key or not _has_blank_credential(user_headers):
            has_authorization = "authorization" in user_headers or address.url.user
            if not has_authorization or (self.key and self.key_header):
                headers |= await self.build_auth_headers(address, body)
        if address.url.user or not user_headers.keys().isdisjoint(_CREDENTIAL_HEADERS):
            headers |= _remove_credentials(self.environment_headers) | user_headers
        else:
            headers |= self.environment_headers | user_headers
        if not self.provider.keep_alive:
            headers["connection"] = "close"
        if not (self.uses_default_credentials or callable(self.user_headers)):
            self.cached_target = address, headers
        return address, headers, body

    def _build_default_headers(self) -> dict[str, str]:
        headers = {"user-agent": "loopwright"}
        if self.provider.protocol == "anthropic" and "anthropic_version" not in self.body_overrides:
            headers["anthropic-version"] = _ANTHROPIC_VERSION
        return headers

    async def _should_log_in(self, login: AnthropicLogin, user_headers: dict[str, str]) -> bool:
        header_names = user_headers.keys() | self.environment_headers.keys()
        return header_names.isdisjoint(_CREDENTIAL_HEADERS) and await login.load()

    async def _resolve_login_target(
        self, login: AnthropicLogin, user_headers: dict[str, str]
    ) -> tuple[Address, dict[str, str]]:
        """Return the address, and `user_headers` with the token of `login`."""
        if not self._address:
            base_url = ("" if self._has_explicit_url else login.profile_url) or self.base_url
            self._address = Address(_join_url(base_url, self.route.path))
        headers = self._build_default_headers() | await login.build_headers()
        headers |= self.environment_headers | user_headers
        headers["anthropic-beta"] = ",".join(dict.fromkeys([*_pop_betas(headers), OAUTH_BETA]))
        return self._address, headers

    async def _resolve_user_headers(self) -> dict[str, str]:
        try:
            source = self.user_headers
            headers = await threads.call(source) if callable(source) else source
            return {name.lower(): str(value) for name, value in headers.items()}
        except Exception as error:
            message = f"The headers function raised {type(error).__name__}."
            raise self.build_error(message, retryable=True) from error

    def redact_error(self, error: ModelError, headers: Mapping[str, str]) -> None:
        """Remove the secrets of the URL and `headers` from `error`, and truncate its message."""
        secrets = [value for name, value in headers.items() if name not in _PUBLIC_HEADERS]
        if self._address:
            url = self._address.url
            secrets = [url.password or "", *url.query.values(), *secrets]
        for value in secrets:
            secret = re.sub(r"^(Bearer|Basic) ", "", str(value))
            if len(secret) >= _MIN_SECRET_CHARS:
                error.message = error.message.replace(secret, "[redacted]")
                error.request_id = error.request_id.replace(secret, "[redacted]")
        error.message = error.message[:_MAX_MESSAGE_CHARS]
        error.args = (error.message,)

    def build_error(self, message: str, *, retryable: bool = False) -> ModelError:
        """Return a `ModelError` of this endpoint's model, with `message` and `retryable`."""
        return ModelError(message, model=self.route.model_name, retryable=retryable)


class _AzureEndpoint(Endpoint):
    """Azure OpenAI's v1 API, in which `route.model_id` is the name of a deployment."""

    def __init__(self, provider: Provider, route: Route, options: Options) -> None:
        super().__init__(provider, route, options)
        token = "" if self.has_explicit_key else _read_environment("AZURE_OPENAI_AD_TOKEN")
        self.key, self.key_header = (token, "") if token else (self.key, "api-key")

    async def resolve_url(self) -> str:
        if not self.base_url:
            raise self.build_error("No endpoint. Set AZURE_OPENAI_ENDPOINT, or pass base_url.")
        self.require_key()
        url = parse_url(self.base_url)
        path, prefix = url.path.rstrip("/"), ""  # Any other path is complete, as a gateway's is.
        if re.fullmatch(r"(/api/projects/[^/]+)?", path):
            prefix = "/openai/v1"
        elif path.endswith("/openai") and not url.query.get("api-version", "")[:1].isdigit():
            prefix = "/v1"  # A dated `api-version` selects the API without this segment.
        return _join_url(self.base_url, prefix + self.route.path)


class _CloudEndpoint(Endpoint):
    """An endpoint that uses the cloud SDK's default credentials if `options` has no API key."""

    cloud_name = ""

    def __init__(self, provider: Provider, route: Route, options: Options) -> None:
        super().__init__(provider, route, options)
        self.uses_default_credentials = not (self.key or self.has_explicit_key)
        self._lock = threading.Lock()

    def build_url(self) -> str:
        """Return the request URL. This may block."""
        raise NotImplementedError

    def sign_request(self, url: str, body: bytes) -> dict[str, str]:
        """Return the headers that authenticate a POST of `body` to `url`. This may block."""
        raise NotImplementedError

    async def resolve_url(self) -> str:
        if self.has_explicit_key and not self.base_url:
            self.require_key()
        return await threads.in_thread(self._call_sdk, self.build_url)

    async def build_auth_headers(self, address: Address, body: bytes) -> dict[str, str]:
        if not self.uses_default_credentials:
            return await super().build_auth_headers(address, body)
        url = str(address.url)
        return await threads.in_thread(self._call_sdk, lambda: self.sign_request(url, body))

    def _call_sdk[T](self, function: Callable[[], T]) -> T:
        """Call `function` under the lock, and convert its exceptions to `ModelError`."""
        try:
            with self._lock:
                return function()
        except ModelError:
            raise
        except MissingExtra as error:
            raise self.build_error(str(error)) from error
        except Exception as error:  # The message is omitted, because it may contain a credential.
            error_name = type(error).__name__
            message = f"No {self.cloud_name} credentials ({error_name}). Sign in, or pass api_key."
            retryable = any(word in error_name for word in _TRANSIENT_ERROR_NAMES)
            raise self.build_error(message, retryable=retryable) from None


class _MantleEndpoint(_CloudEndpoint):
    """Bedrock's Messages endpoint."""

    cloud_name = "AWS"
    service_name = "bedrock-mantle"

    def build_url(self) -> str:
        url = self.base_url or f"https://bedrock-mantle.{self.resolve_region()}.api.aws/anthropic"
        return _join_url(url, self.route.path)

    def resolve_region(self) -> str:
        self.region = self.region or _read_environment("AWS_REGION", "AWS_DEFAULT_REGION")
        if not self.region and self.uses_default_credentials:
            self.region = self._session.get_config_variable("region") or ""
        if not self.region:
            raise self.build_error("No AWS region. Set AWS_REGION, or pass region.")
        return self.region

    @cached_property
    def _session(self) -> Any:
        with extra("bedrock"):
            from botocore.session import Session  # type: ignore[import-untyped]
        return Session()

    def sign_request(self, url: str, body: bytes) -> dict[str, str]:
        credentials = self._session.get_credentials()
        if credentials is None:
            raise self.build_error("No AWS credentials. Sign in, or set AWS_BEARER_TOKEN_BEDROCK.")
        from botocore.auth import SigV4Auth  # type: ignore[import-untyped]
        from botocore.awsrequest import AWSRequest  # type: ignore[import-untyped]

        request = AWSRequest("POST", url, data=body)
        frozen_credentials = credentials.get_frozen_credentials()
        SigV4Auth(frozen_credentials, self.service_name, self.resolve_region()).add_auth(request)
        return {name.lower(): value for name, value in request.headers.items()}


class _BedrockEndpoint(_MantleEndpoint):
    """Bedrock's runtime endpoint, which accepts inference profiles and ARNs."""

    service_name = "bedrock"
    decoder_class = AWSEventStreamDecoder
    body_overrides = {"anthropic_version": _BEDROCK_VERSION, "model": None, "stream": None}  # noqa: RUF012

    def __init__(self, provider: Provider, route: Route, options: Options) -> None:
        super().__init__(provider, route, options)
        self.body_betas = _pop_betas(self.environment_headers)
        if not callable(self.user_headers):  # Constant betas need no work for each request.
            self.user_headers = {name.lower(): value for name, value in self.user_headers.items()}
            self.body_betas = _pop_betas(self.user_headers) or self.body_betas

    def move_headers_to_body(self, headers: dict[str, str], body: bytes) -> bytes:
        if not (betas := _pop_betas(headers)):
            return body
        fields = decode(body, type=dict[str, Raw])
        betas = [*decode(fields.get("anthropic_beta", b"[]")), *betas]
        return encode({**fields, "anthropic_beta": list(dict.fromkeys(betas))})

    def build_url(self) -> str:
        url = self.base_url or f"https://bedrock-runtime.{self.resolve_region()}.amazonaws.com"
        action = "invoke-with-response-stream" if self.route.stream else "invoke"
        return _join_url(url, f"/model/{quote(self.route.model_id, safe=':')}/{action}")


class _VertexEndpoint(_CloudEndpoint):
    """Claude or Gemini on Vertex. `api_key` is a bearer token for Claude, an API key for Gemini."""

    cloud_name = "Google"

    def __init__(self, provider: Provider, route: Route, options: Options) -> None:
        super().__init__(provider, route, options)
        self.is_claude = provider.protocol == "anthropic"
        if self.is_claude:
            has_sampling = "temperature" in options or "top_p" in options
            version = _VERTEX_SAMPLING_VERSION if has_sampling else _VERTEX_VERSION
            self.body_overrides = {"anthropic_version": version, "model": None}
            self.region = self.region or _read_environment("CLOUD_ML_REGION")
            self.project = self.project or _read_environment("ANTHROPIC_VERTEX_PROJECT_ID")
        self.region = self.region or _read_environment("GOOGLE_CLOUD_LOCATION") or "global"
        self.project = self.project or _read_environment("GOOGLE_CLOUD_PROJECT")

    def build_url(self) -> str:
        if not self.project and self.uses_default_credentials:
            self.project = self._default_credentials[1] or ""
        if not self.project and (self.is_claude or self.uses_default_credentials):
            message = "No Google Cloud project. Set GOOGLE_CLOUD_PROJECT, or pass project."
            raise self.build_error(message)
        origin = f"https://{self.region}-aiplatform.googleapis.com"
        if self.region == "global":
            origin = "https://aiplatform.googleapis.com"
        elif self.region in ("us", "eu"):
            origin = f"https://aiplatform.{self.region}.rep.googleapis.com"
        parent = f"/projects/{self.project}/locations/{self.region}" if self.project else ""
        if self.is_claude:
            action = "streamRawPredict" if self.route.stream else "rawPredict"
            resource = f"anthropic/models/{quote(self.route.model_id, safe='@')}:{action}"
            return _join_url(self.base_url or f"{origin}/v1", f"{parent}/publishers/{resource}")
        resource = self.route.path.removeprefix("/v1beta/")
        return _join_url(self.base_url or origin, f"/v1beta1{parent}/publishers/google/{resource}")

    @cached_property
    def _default_credentials(self) -> Any:
        """Google's application default credentials and their project id."""
        with extra("vertex"):
            import google.auth
        return google.auth.default(scopes=[_GOOGLE_SCOPE])

    def sign_request(self, url: str, body: bytes) -> dict[str, str]:
        credentials = self._default_credentials[0]
        if not credentials.valid:
            with extra("vertex"):
                from google.auth.transport.requests import Request
            credentials.refresh(Request())
        headers = {"authorization": f"Bearer {credentials.token}"}
        if credentials.quota_project_id:
            headers["x-goog-user-project"] = credentials.quota_project_id
        return headers


ENDPOINT_CLASSES: dict[str, type[Endpoint]] = {  # By `Provider.cloud`.
    "": Endpoint,
    "azure": _AzureEndpoint,
    "bedrock": _BedrockEndpoint,
    "mantle": _MantleEndpoint,
    "vertex": _VertexEndpoint,
}
