"""The validated settings of an MCP server."""

import logging
import math
import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any

import msgspec

from loopwright.errors import ConfigError
from loopwright.extensions.mcp.dialects import normalize_keys, split_command, translate_settings
from loopwright.extensions.mcp.oauth import OAuthConfig
from loopwright.extensions.mcp.variables import VariableExpander, add_inherited_variables
from loopwright.tools.toolbox import legal_name

log = logging.getLogger("loopwright.mcp")

_MIN_SECRET_CHARS = 8
_TIMEOUT_UNITS = {
    "timeout": {"tooltimeoutsec": 1},
    "startup_timeout": {"startuptimeoutsec": 1, "startuptimeoutms": 1000},
}
"""For each timeout, the normalized keys that name their unit, and the units per second."""


class ServerConfig(msgspec.Struct, frozen=True):
    """The settings of one MCP server, which needs exactly one of `command` and `url`.

    Case, hyphens and underscores in a key make no difference. Unknown keys are ignored, but
    `envFile` and `${input:...}` are refused. `"disabled": true` omits the server.

    Attributes:
        name: The server's key in the configuration.
        command: The program of a local server, which runs with `args` in `cwd`.
        env: Its environment variables. It also inherits basic ones such as `PATH`, and those for
            proxies, certificates and the locale, but no API keys.
        url: The address of a remote server, which receives `headers`.
        type: `"sse"` selects the older transport instead of streamable HTTP.
        oauth: True, or the keys of `OAuthConfig`, to sign in through the local browser.
        auth: Any `httpx2.Auth`, such as the SDK's `ClientCredentialsAuth`.
        trusted: Whether to trust the server's output, tool hints and instructions.
        optional: Whether runs continue without the server if it fails or its settings are invalid.
            The first run that starts 60 s after a failure tries it again, waiting up to
            `startup_timeout`.
        elicitation: Whether the server can ask questions.
        max_connections: The connection limit for a server whose questions identify no call. Raise
            it only for a stateless server, since each connection to a local one is another process.
            A call keeps its connection while it waits for an answer, and an additional connection
            closes after 60 idle seconds. At the limit, or if a connection fails to start, a call
            shares the first one.
        resources: Whether the model gets tools to list and read resources and to follow resource
            links. `include`, `exclude`, `needs_approval` and `trusted` apply to them.
        needs_approval: True, or patterns of tool names.
        include: Patterns of the tool names to keep, with or without the prefix.
        exclude: Patterns of the tool names to omit.
        prefix: The prefix of each tool name. Defaults to `name` and `__`.
        timeout: Seconds for a call. A value over 3,600 is read as milliseconds, unless its key ends
            in `_sec`.
        startup_timeout: The same for starting and signing in.
        secrets: The values to redact, which are derived from the other settings.

    Aliases from other clients:
        - `url`: `serverUrl`, `httpUrl`, `baseUrl` and `uri`.
        - `command` and `args`: a whole command line, a list or `{"path", "args"}` in `command`.
        - `env`: `environment`, `envs` and `env_vars`.
        - `headers`: `http_headers`, `env_http_headers`, `bearer_token_env_var`, or a token in
          `auth`.
        - `oauth`: `"oauth"` or an object in `auth`.
        - `include`: `includeTools`, `enabled_tools`, or a list of names in `tools`.
        - `exclude`: `excludeTools` and `disabled_tools`.
        - `timeout` and `startup_timeout`: `tool_timeout_sec` and `startup_timeout_sec`.
        - `disabled`: `"enabled": false` and `"isActive": false`.
        - `optional`: `"required": false`.
        - An object in `transport` is read as the settings that it contains.

    Variables:
        `${VAR}`, `${env:VAR}`, `{env:VAR}`, `${VAR:-default}`, `${workspaceFolder}`, `${userHome}`
        and `~/` are expanded. An empty or unset variable without a default raises `ConfigError`.

        `$VAR` and `%VAR%` are expanded only if the variable is set, and never in a command or
        argument that contains a space. Outside `command` and `args`, an unset uppercase variable
        that is the whole value is an error. Write `${:-$TEXT}` for a literal `$TEXT`.
    """

    name: str
    command: str = ""
    args: list[str] = []
    env: dict[str, str] = {}
    cwd: str | None = None
    url: str = ""
    type: str = ""
    headers: dict[str, str] = {}
    oauth: OAuthConfig | None = None
    auth: Any = None
    trusted: bool = False
    optional: bool = False
    elicitation: bool = True
    max_connections: Annotated[int, msgspec.Meta(ge=1)] = 1  # A server may keep state in memory.
    resources: bool = False
    needs_approval: bool | list[str] = False
    include: list[str] | None = None
    exclude: list[str] = []
    prefix: str | None = None
    timeout: float = 120
    startup_timeout: float = 120  # Allows for an `npx` download or an interactive OAuth login.
    secrets: list[str] = []

    def includes_tool(self, tool_name: str) -> bool:
        is_included = self.include is None or self._matches_patterns(tool_name, self.include)
        return is_included and not self._matches_patterns(tool_name, self.exclude)

    def requires_approval(self, tool_name: str) -> bool:
        setting = self.needs_approval
        return setting if isinstance(setting, bool) else self._matches_patterns(tool_name, setting)

    def add_prefix(self, tool_name: str) -> str:
        return (f"{self.name}__" if self.prefix is None else self.prefix) + tool_name

    def _matches_patterns(self, tool_name: str, patterns: list[str]) -> bool:
        names = tool_name, self.add_prefix(tool_name), legal_name(self.add_prefix(tool_name))
        return any(fnmatchcase(name, pattern) for name in names for pattern in patterns)

    def redact_secrets(self, text: str) -> str:
        for secret in self.secrets:
            text = text.replace(secret, "[redacted]")
        return text

    def __repr__(self) -> str:
        return f"<MCP server {self.name}>"


def parse_server_config(name: str, settings: Any, workspace: Path) -> ServerConfig | None:
    """Validate the `settings` of the server `name`, expanding references to `workspace`.

    Return None if the server is disabled, or is optional and invalid.
    """
    if not isinstance(settings, Mapping):
        raise ConfigError(
            f"MCP server {name!r} must be an object with a command or a url, "
            f"got {type(settings).__name__}."
        )
    fields, is_optional = normalize_keys(settings), False
    try:
        if _parse_flag(fields, "disabled", False) or not _parse_flag(fields, "enabled", True):
            return None
        is_optional = _parse_flag(fields, "optional", not _parse_flag(fields, "required", True))
        fields = translate_settings(fields) | {"name": name, "optional": is_optional}
        return _build_config(fields, VariableExpander(workspace))
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        if not is_optional:
            raise ConfigError(f"MCP server {name!r}: {error}.") from None
        log.warning("Optional MCP server %r is omitted: %s.", name, error)
        return None


def _parse_flag(fields: dict[str, Any], key: str, default: bool) -> bool:
    try:
        return msgspec.convert(fields.get(key, default), bool, strict=False)
    except msgspec.ValidationError:
        raise ValueError(f"{key} must be true or false, got {type(fields[key]).__name__}") from None


def _build_config(fields: dict[str, Any], expander: VariableExpander) -> ServerConfig:
    if isinstance(oauth := fields.get("oauth"), Mapping):
        fields["oauth"] = normalize_keys(oauth)
    else:
        fields["oauth"] = {} if _parse_flag(fields, "oauth", False) else None
    for key in ("elicitation", "resources"):  # Other clients have unrelated objects of these names.
        if isinstance(fields.get(key), Mapping | list):
            del fields[key]
    for key in fields.keys() & {"command", "args", "env", "cwd", "url", "headers", "oauth"}:
        fields[key] = expander.expand_value(fields[key], is_argv=key in ("command", "args"))
    command, args = split_command(fields.get("command", ""), fields.get("args", []))
    config = msgspec.convert(
        fields | {"command": command, "args": args}, ServerConfig, strict=False
    )
    url = config.url.strip()
    if bool(config.command) == bool(url):
        raise ValueError("set exactly one of command and url")
    if url and not url.lower().startswith(("http://", "https://")):
        raise ValueError("url must start with http:// or https://")
    config = msgspec.structs.replace(
        config,
        url=url,
        env=add_inherited_variables(config.env),
        timeout=_parse_timeout(fields, "timeout", config.timeout),
        startup_timeout=_parse_timeout(fields, "startup_timeout", config.startup_timeout),
    )
    secrets = {*expander.secrets, *_find_secrets(config)}
    long_secrets = [secret for secret in secrets if len(secret) >= _MIN_SECRET_CHARS]
    # A secret that contains another is replaced first.
    return msgspec.structs.replace(config, secrets=sorted(long_secrets, key=len, reverse=True))


def _parse_timeout(fields: dict[str, Any], key: str, value: float) -> float:
    """Return the timeout `key` of `fields` in seconds. A unitless `value` over 3,600 is in ms."""
    units_per_second = 1000 if value > 3600 else 1
    aliases = _TIMEOUT_UNITS[key]
    if key not in fields and (alias := next((name for name in aliases if name in fields), None)):
        value = msgspec.convert(fields[alias], float, strict=False)
        units_per_second = aliases[alias]
    if not 0 < value < math.inf:
        raise ValueError(f"{key} must be a positive number of seconds, got {value}")
    return value / units_per_second


def _find_secrets(config: ServerConfig) -> list[str]:
    secrets = [config.env[key] for key in config.env if re.search("KEY|TOKEN|SECRET|PASS", key)]
    secrets += [value.split()[-1] for value in config.headers.values() if value.strip()]
    secrets += re.findall(r"[?&]\w+=([^&#]+)", config.url)
    for value in config.url, *config.env.values():
        if credentials := re.search(r"://([^/:@]*:([^/]*))@", value):
            secrets += credentials.groups()
    if config.oauth and config.oauth.client_secret:
        secrets.append(config.oauth.client_secret)
    return secrets
