"""Authentication, and validation of the Host and Origin headers."""

import hmac
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from fnmatch import fnmatchcase

from msgspec import UNSET, UnsetType
from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from loopwright.errors import ConfigError, check_type
from loopwright.journal.names import check_name, check_tenant, get_tenant, qualify_name, split_name
from loopwright.messages import Pending
from loopwright.server.errors import RequestError, build_error_response
from loopwright.threads import call

LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")

_SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob:; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",
    "Referrer-Policy": "same-origin",
}


@dataclass(frozen=True)
class Identity:
    """An authenticated caller and their permissions.

    A string from `authenticate` means `Identity(user)`. A session that the caller cannot access is
    a 404, and a decision that they cannot make is a 403. The holder of a token is recorded as
    `operator`.

    **Only operators** can message a sub-agent, or resume or fork a run that someone else cancelled.
    Its owner can still send a new prompt. Only operators receive instructions, tool definitions,
    `setup` events, imported system messages, compaction summaries and the supplied result in a
    `decision`. For other callers, a fixed sentence replaces the text of an unexpected exception in
    a tool result, a failed attempt or try, a failed run's `message` and an output validation error.
    Those callers can read the sessions of sub-agents and programs only if the server has an agent,
    and none of its extensions screens content.

    **A caller who cannot decide** can still answer or deny a question or an external call. They
    cannot fork a session in which a run was passed `budget=`, because a fork starts with zero
    usage. Unless they are an operator, they do not receive a pending call's `preview`, which can
    quote files that no tool has returned.

    **Tenants** also separate each user's memories and daily limit. A tenant has up to 64
    characters, without `/`. Its names are stored as `lw:TENANT/NAME`, and the prefix counts towards
    their limit of 256 characters. Callers in a tenant never see the prefix. An operator without a
    tenant sees the stored names, and can record decisions and cancel runs. If a function selects
    the agent, that operator gets a 403 for starting or resuming a tenant's run.

    Attributes:
        user: The owner of the sessions that the caller starts. It is recorded in their decisions.
        operator: Whether the caller can access all of `tenant`'s sessions, and start one for
            another user. An operator without a tenant can access every tenant.
        decides: Whether the caller can approve, edit, deny and supply results for the pending
            calls that they can access. Defaults to the value of `operator`.
        tenant: The namespace of the caller's sessions, users, spend and pools.
    """

    user: str | None
    operator: bool = False
    decides: bool | UnsetType = UNSET  # Not None, so that an explicit None grants nothing.
    tenant: str | None = None

    def __post_init__(self) -> None:
        check_name("user", self.user)
        check_tenant(self.tenant)
        if self.tenant is None and get_tenant(self.user):  # It would alias a tenant's user.
            raise ConfigError(f"Identity: user cannot start with lw:TENANT/, got {self.user!r}.")
        # A string such as "false" would grant the permission. SQL returns a bool as an int or None.
        check_type("operator", self.operator, int | None, "a bool")
        check_type("decides", self.decides, int | UnsetType | None, "a bool")
        if self.user is None and not self.operator:
            raise ConfigError("Identity: user is required unless operator=True, got user=None.")
        if self.decides is UNSET:
            object.__setattr__(self, "decides", self.operator)

    @property
    def name(self) -> str:
        """The name that is recorded in the caller's decisions, messages and cancellations."""
        return self.user or "operator"

    def qualify_user(self, user: str | None = None) -> str | None:
        """Return the stored name of `user`, by default the caller. "" is a tenant's anonymous."""
        return qualify_name(self.tenant, user or self.user or "") or None

    def localize_name(self, stored_name: str) -> str:
        """Return the caller's name for the session, user or pool `stored_name`."""
        tenant, name = split_name(stored_name)
        return name if tenant == self.tenant else stored_name

    def can_access(self, owner: str | None) -> bool:
        """Return whether the caller can access a session whose stored user is `owner`."""
        if self.operator:
            return self.tenant in (None, get_tenant(owner))
        return owner == self.qualify_user()

    def can_decide(self, pending: Pending) -> bool:
        """Return whether the caller can deny `pending` or supply its result, if accessible."""
        return bool(self.decides) or (pending.needs_result and not pending.unknown_writes)

    def build_user_filter(self, user: str | None = None) -> str | UnsetType:
        """Return the `user` argument of a store query. Only an operator can choose `user`."""
        user = user if self.operator else self.user
        return qualify_name(self.tenant, user) if user else UNSET


type AuthResult = str | Identity | None
type Authenticator = Callable[[Request], AuthResult | Awaitable[AuthResult]]


def create_bearer_authenticator(token: str) -> Authenticator:
    """Return an authenticator that treats a request with this bearer `token` as an operator's."""

    async def check_token(request: Request) -> AuthResult:
        scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
        is_valid = hmac.compare_digest(credentials.strip().encode("latin-1"), token.encode())
        return Identity(None, operator=True) if is_valid and scheme.lower() == "bearer" else None

    return check_token


async def authenticate_request(authenticator: Authenticator, request: Request) -> Identity:
    """Return the identity that `authenticator` finds for `request`, or raise a 401."""
    if not (result := await call(authenticator, request)):
        message = "Sign in, or send 'Authorization: Bearer TOKEN'."
        raise RequestError(401, "unauthenticated", message)
    return result if isinstance(result, Identity) else Identity(result)


@dataclass(frozen=True)
class SecurityMiddleware:
    """Guard `app` with `hosts` (against DNS rebinding), `origins` (CSRF) and security headers."""

    app: ASGIApp
    hosts: Collection[str]
    origins: Collection[str]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_SECURITY_HEADERS)
            await send(message)

        # Load balancers request /health by IP address, and its response has no private data.
        is_health_check = scope["path"].removeprefix(scope.get("root_path", "")) == "/health"
        error = None if is_health_check else self._find_header_error(Headers(scope=scope))
        handler = build_error_response(error) if error else self.app
        return await handler(scope, receive, send_with_headers)

    def _find_header_error(self, headers: Headers) -> RequestError | None:
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        hostname = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        if not any(fnmatchcase(hostname, pattern.lower()) for pattern in self.hosts):
            hint = "Add it with --allow-host or app(hosts=)."
            return RequestError(400, "bad_host", f"Host {hostname!r:.100} is not allowed. {hint}")
        if origin not in (None, f"http://{host}", f"https://{host}", *self.origins):
            hint = "Add it with --allow-origin or app(origins=)."
            return RequestError(403, "bad_origin", f"Origin {origin!r:.100} is not allowed. {hint}")
        return None
