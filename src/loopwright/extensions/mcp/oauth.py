"""The `oauth` setting of a remote MCP server."""

from collections.abc import Sequence

import msgspec
from mcp.client.oauth import (
    AuthContext,
    BrowserAuth,
    Discovery,
    FileOAuthStore,
    OAuthSteps,
    RegisteredClient,
    ServerSettings,
    StepContext,
)

from loopwright.folders import data_folder


class OAuthConfig(msgspec.Struct, frozen=True):
    """OAuth settings, used if `enabled`.

    Keys can also be in camel case: `clientId`, `clientSecret`, `clientMetadataUrl`, `redirectUri`
    and `callbackPort`.

    Attributes:
        client_id: The id of a registered client. Without it, the client registers itself.
        client_secret: That client's secret. It requires `issuer`, so that an MCP server cannot
            redirect it.
        client_metadata_url: The HTTPS URL of a client ID metadata document, which replaces
            registration where supported. If the authorization server does not return `iss`, it is
            used only with `redirect_uri` or `callback_port`.
        issuer: The URL of the authorization server.
        scopes: A list, or a space-separated string. By default, the MCP server suggests them.
        redirect_uri: The registered loopback URI, which overrides `callback_port`. Set either only
            for a trusted server, because a fixed URI does not identify which authorization server
            replied.
        callback_port: The port in `http://localhost:PORT/callback`.
    """

    enabled: bool = True
    client_id: str | None = None
    client_secret: str | None = None
    client_metadata_url: str | None = None
    issuer: str | None = None
    scopes: str | list[str] | None = None
    redirect_uri: str | None = None
    callback_port: int | None = None

    def __post_init__(self) -> None:
        if self.client_secret and not (self.client_id and self.issuer):
            raise ValueError(
                "client_secret requires client_id and issuer, the URL of the only "
                "authorization server that may receive the secret"
            )
        if self.client_metadata_url and not self.client_metadata_url.startswith("https://"):
            raise ValueError("client_metadata_url must start with https://")
        self.build_settings()

    def build_settings(self) -> ServerSettings:
        client, redirect_uri = None, self.redirect_uri
        if self.client_id and self.issuer:
            client = RegisteredClient(
                issuer=self.issuer, client_id=self.client_id, client_secret=self.client_secret
            )
        if self.callback_port and not redirect_uri:
            redirect_uri = f"http://localhost:{self.callback_port}/callback"
        return ServerSettings(
            client=client,
            issuer=self.issuer,
            scopes=self.scopes.split() if isinstance(self.scopes, str) else self.scopes,
            redirect_uri=redirect_uri,
            allow_fixed_redirect_uri=redirect_uri is not None,
        )

    def build_auth(self) -> BrowserAuth:
        async def get_settings(_: AuthContext) -> ServerSettings:
            return self.build_settings()

        steps = _PublicClientSteps(self.client_id) if self.client_id and not self.issuer else None
        store = FileOAuthStore(data_folder(), encryption_key=None)
        return BrowserAuth(
            "loopwright",
            store=store,
            client_metadata_url=self.client_metadata_url,
            server_settings=get_settings,
            steps=steps,
        )

    def __repr__(self) -> str:
        return f"<OAuth client {self.client_id}>"


class _PublicClientSteps(OAuthSteps):
    """Uses a `client_id` that has no secret with the issuer that the MCP server names."""

    def __init__(self, client_id: str) -> None:
        self._client_id = client_id

    async def get_client(
        self, ctx: StepContext, discovery: Discovery, scopes: Sequence[str], /
    ) -> RegisteredClient:
        issuer = discovery.authorization_server.issuer
        return RegisteredClient(
            issuer=issuer, client_id=self._client_id, token_endpoint_auth_method="none"
        )
