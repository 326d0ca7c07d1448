"""Access tokens from Anthropic's login profiles and workload identity federation.

Anthropic's SDK obtains them, because it shares the credential files and their rotating refresh
tokens with Anthropic's other tools. It sends no model request.
"""

import os
import threading
from collections.abc import Callable
from contextlib import nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any

from loopwright import threads
from loopwright.errors import MissingExtra, extra
from loopwright.models.errors import ModelError
from loopwright.secret_patterns import mask_secrets

OAUTH_BETA = "oauth-2025-04-20"  # The API accepts an access token only with this beta.

_LOGIN_VARIABLES = ("ANTHROPIC_PROFILE", "ANTHROPIC_FEDERATION_RULE_ID")
_RETRYABLE_STATUSES = (408, 409, 429, *range(500, 600))

_sent_token = ContextVar("sent_token", default="")
# A refresh token is valid once. A model that waits for the lock reads the new token from the file.
_profile_locks: dict[os.PathLike[str], threading.Lock] = {}


class AnthropicLogin:
    """The login that the environment selects for the model `model_name` at `base_url`.

    Attributes:
        profile_url: The base URL that the profile specifies, or "". `load` sets it.
    """

    def __init__(self, model_name: str, base_url: str) -> None:
        self.profile_url = ""
        self._model_name, self._base_url = model_name, base_url
        self._profile_headers: dict[str, str] = {}
        self._token_cache: Any = None
        self._latest_token = ""
        self._is_loaded = False
        self._lock = threading.Lock()

    async def load(self) -> bool:
        """Read the settings once, and return whether they select a login."""
        if not self._is_loaded:
            await threads.in_thread(self._call_sdk, self._read_settings)
        if self._token_cache is None and os.environ.get("ANTHROPIC_FEDERATION_RULE_ID"):
            raise ModelError(
                "ANTHROPIC_FEDERATION_RULE_ID is set. Also set ANTHROPIC_ORGANIZATION_ID, and "
                "ANTHROPIC_IDENTITY_TOKEN_FILE or ANTHROPIC_IDENTITY_TOKEN.",
                model=self._model_name,
            )
        return self._token_cache is not None

    async def build_headers(self) -> dict[str, str]:
        """Return the headers that authenticate a request, refreshing the token if it expires."""
        token = await threads.in_thread(self._call_sdk, self._token_cache.get_token)
        self._latest_token = token
        _sent_token.set(token)
        return self._profile_headers | {"authorization": f"Bearer {token}"}

    def discard_token(self) -> bool:
        """Discard the token that the current task sent. Return whether a token was in use."""
        if not self._latest_token:
            return False
        # After a late 401 for an older token, a refresh would revoke the current one.
        if _sent_token.get() in ("", self._latest_token):
            self._token_cache.invalidate()
        return True

    def _read_settings(self) -> None:
        with self._lock:
            sdk = None if self._is_loaded else _import_sdk()
            if sdk and (result := sdk.default_credentials(base_url=self._base_url)):
                self.profile_url = result.base_url or ""
                self._profile_headers = result.extra_headers
                self._token_cache = sdk.TokenCache(partial(_fetch_token, result.provider))
            self._is_loaded = True

    def _call_sdk[T](self, function: Callable[[], T]) -> T:
        """Call `function`, and convert its exceptions to `ModelError`."""
        try:
            return function()
        except Exception as error:
            class_names = {base.__name__ for base in type(error).__mro__}
            status = getattr(error, "status_code", None)
            # Other messages are omitted, because they may quote the token endpoint's response.
            cause = f"HTTP {status} from the token endpoint." if status else type(error).__name__
            if class_names & {"CredentialsError", "MissingExtra"}:
                cause = mask_secrets(str(error))
            retryable = status in _RETRYABLE_STATUSES or "APIConnectionError" in class_names
            message = f"The Anthropic login failed: {cause}"
        raise ModelError(message, model=self._model_name, retryable=retryable)


def is_login_selected() -> bool:
    """Return whether the environment names a profile or a federation rule."""
    return any(map(os.environ.get, _LOGIN_VARIABLES))


def _fetch_token(provider: Any, *, force_refresh: bool = False) -> Any:
    """Call the SDK's `provider` with `force_refresh`, under its profile's lock if it has one."""
    path = getattr(provider, "config_path", None)
    try:
        with _profile_locks.setdefault(path, threading.Lock()) if path else nullcontext():
            return provider(force_refresh=force_refresh)
    except Exception as error:
        if status := getattr(error, "status_code", None):
            # The SDK logs this message, which quotes a response that may echo the credential.
            error.args = (f"HTTP {status} from the token endpoint.",)
        raise


def _import_sdk() -> Any:
    """Return the SDK's credentials package, or None if it is missing and no login is selected."""
    try:
        with extra("anthropic"):
            from anthropic.lib import credentials
    except MissingExtra:
        if is_login_selected():
            raise
        return None
    return credentials
