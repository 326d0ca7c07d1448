"""Translation of other MCP clients' files and settings to the names in `ServerConfig`."""

import json
import os
import re
import shlex
import shutil
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import json5

from loopwright.errors import ConfigError

_MAX_FILE_BYTES = 2**20
_WRAPPER_KEYS = "mcp", "mcpservers", "amp.mcpservers", "contextservers", "servers"
_ALIASES_BY_KEY = {
    "url": ("serverurl", "httpurl", "baseurl", "uri"),
    "type": ("transporttype",),
    "command": ("cmd",),
    "env": ("environment", "envs"),
    "cwd": ("workingdirectory",),
    "headers": ("httpheaders",),
    "enabled": ("isactive",),
    "include": ("includetools", "enabledtools"),
    "exclude": ("excludetools", "disabledtools"),
    "needs_approval": ("needsapproval",),
    "startup_timeout": ("startuptimeout",),
    "max_connections": ("maxconnections",),
    "client_id": ("clientid",),
    "client_metadata_url": ("clientmetadataurl",),
    "client_secret": ("clientsecret",),
    "scopes": ("scope",),
    "redirect_uri": ("redirecturi",),
    "callback_port": ("callbackport",),
}
_KEYS_BY_ALIAS = {alias: key for key, aliases in _ALIASES_BY_KEY.items() for alias in aliases}


def read_config_file(path: Path) -> dict[str, Any]:
    """Return the raw settings of each server in the JSON5 or TOML file at `path`, by name."""
    is_toml = path.suffix.lower() == ".toml"
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
        if len(data) > _MAX_FILE_BYTES:
            raise ValueError(f"the file exceeds {_MAX_FILE_BYTES >> 20} MB")
        text = data.decode(json.detect_encoding(data))
        servers = tomllib.loads(text) if is_toml else json5.loads(text, allow_duplicate_keys=False)
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigError(
            f"Cannot read {path} as {'TOML' if is_toml else 'JSON'}: {error}"
        ) from None
    servers = unwrap_servers(servers)
    if not isinstance(servers, dict):
        raise ConfigError(f'{path} must contain {{"mcpServers": {{"name": {{"command": ...}}}}}}.')
    return servers


def unwrap_servers(document: Any) -> Any:
    """Return the servers in `document`, which may be nested under a key such as `mcpServers`."""
    for wrapper_key in _WRAPPER_KEYS:
        if isinstance(document, Mapping):
            match normalize_keys(document).get(wrapper_key):
                case {**nested} if not _is_server(wrapper_key, nested):
                    document = nested
                case [*items]:
                    document = _index_by_name(wrapper_key, items)
    if not isinstance(document, Mapping):
        return document
    return {key: value for key, value in document.items() if not _is_annotation(key, value)}


def _index_by_name(key: str, items: list[Any]) -> dict[str, Any]:
    servers = {
        str(item["name"]): item for item in items if isinstance(item, Mapping) and "name" in item
    }
    if len(servers) < len(items):
        raise ConfigError(
            f"Each item in the list {key} must be an object with a unique name, "
            f"got {len(servers)} names for {len(items)} items."
        )
    return servers


def _is_annotation(key: Any, value: Any) -> bool:
    """Return whether `key` and `value` are a comment or a `$schema`, and not a server."""
    return isinstance(value, str) and str(key).startswith(("$", "_", "//"))


def _is_server(key: str, settings: Mapping[Any, Any]) -> bool:
    """Return whether `settings` belong to a server that has the name of the wrapper `key`."""
    server_keys = {"command", "url", "transport", "disabled"}
    return key in ("mcp", "servers") and bool(normalize_keys(settings).keys() & server_keys)


def normalize_keys(settings: Mapping[Any, Any]) -> dict[str, Any]:
    """Return `settings` with canonical keys, and without the values that mean "unset"."""
    fields: dict[str, Any] = {}
    for key, value in settings.items():
        key = re.sub(r"[-_\s]", "", str(key)).lower()
        if value is not None and (value != "" or key == "prefix"):
            key = _KEYS_BY_ALIAS.get(key, key)
            match key, fields.get(key), value:
                case "exclude", [*earlier_patterns], [*patterns]:  # Under two of its names.
                    value = earlier_patterns + patterns
            fields[key] = value
    return fields


def translate_settings(fields: dict[str, Any]) -> dict[str, Any]:
    """Return the normalized `fields`, with other clients' structures replaced by ours."""
    if "envfile" in fields:
        raise ValueError('envFile is not supported; use "env": {"NAME": "${NAME}"}')
    match fields.get("transport"):
        case str(transport_type):
            fields = fields | {"type": transport_type}
        case {**transport}:
            fields = normalize_keys(transport) | fields
    match fields.get("command"):  # Zed
        case {"path": path, **options}:
            fields = normalize_keys(options) | fields | {"command": path}
    match fields.get("tools"):  # GitHub Copilot
        case [str(), *_] as patterns:
            fields = {"include": patterns} | fields
    match fields.get("auth"):  # Cursor and FastMCP
        case "oauth":
            fields = {"oauth": True} | fields | {"auth": None}
        case {**oauth}:
            fields = {"oauth": oauth} | fields | {"auth": None}
        case str(token):
            header = {"Authorization": f"Bearer {token.removeprefix('Bearer ')}"}
            fields = _add_entries(fields, "headers", header) | {"auth": None}
    match fields.get("bearertokenenvvar"):  # This and the next two are Codex's.
        case str(name):
            fields = _add_entries(fields, "headers", {"Authorization": f"Bearer ${{{name}}}"})
    match fields.get("envhttpheaders"):
        case {**names}:
            headers = {key: f"${{{name}}}" for key, name in names.items() if os.getenv(str(name))}
            fields = _add_entries(fields, "headers", headers)
    match fields.get("envvars"):
        case [*items]:
            env = {name: f"${{{name}}}" for name in items if os.getenv(str(name))}
            fields = _add_entries(fields, "env", env)
    return fields


def _add_entries(fields: dict[str, Any], key: str, entries: dict[Any, str]) -> dict[str, Any]:
    if not isinstance(existing_entries := fields.get(key, {}), Mapping):
        raise ValueError(f"{key} must be an object, got {type(existing_entries).__name__}")
    return fields | {key: {**entries, **existing_entries}}


def split_command(command: Any, args: Any) -> tuple[Any, Any]:
    """Return the program and arguments of `command` (a command line or a list) plus `args`."""
    if isinstance(command, str) and not shutil.which(command := command.strip()):
        if args and not command.startswith('"'):
            return command, args
        lexer = shlex.shlex(command, posix=True)
        lexer.whitespace_split, lexer.commenters = True, ""
        if re.match(r'"?[A-Za-z]:\\', command) or os.name == "nt":
            lexer.escape, lexer.quotes = "", '"'  # Backslashes and apostrophes are part of a path.
        command = list(lexer) or ""
    if isinstance(command, list) and command and isinstance(args, list):
        return command[0], [*command[1:], *args]
    return command, args
