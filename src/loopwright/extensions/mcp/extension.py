"""The `MCP` extension, which converts MCP tools and their results to loopwright's types."""

import asyncio
import logging
import os
import time
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import msgspec
from mcp import types

from loopwright.context import Context
from loopwright.errors import ConfigError, check_type, parse_path
from loopwright.extension import Extension
from loopwright.extensions.injection import find_injection
from loopwright.extensions.mcp.client import ServerClient
from loopwright.extensions.mcp.config import parse_server_config
from loopwright.extensions.mcp.connection import MCPServerError, ToolRequest
from loopwright.extensions.mcp.dialects import read_config_file, unwrap_servers
from loopwright.extensions.mcp.elicitation import complete_call
from loopwright.extensions.mcp.listing import OUTPUT_SCHEMA_KEY, Listing, format_omission
from loopwright.extensions.mcp.prompts import fetch_prompt, list_prompts
from loopwright.extensions.mcp.resources import Resources
from loopwright.extensions.mcp.results import convert_result, select_data
from loopwright.messages import Media
from loopwright.models.json_schema import normalize_parameters
from loopwright.threads import in_thread
from loopwright.tools import Tool

log = logging.getLogger("loopwright.mcp")

_RETRY_DELAY_SECONDS = 60


class _ToolList(NamedTuple):
    listing: Listing
    tools: list[Tool]
    has_injection: bool


_EMPTY_TOOL_LIST = _ToolList(Listing([], ""), [], False)


class MCP(Extension):
    """The tools of MCP servers. A server runs from its first use until `close` or process exit.

    `servers` has the settings of each server by name, as in an `mcpServers` file.
    `workspace_directory` is the value of `${workspaceFolder}`, by default the working directory.

    Lifetime:
        A server serves runs from any thread or event loop, and its whole process group stops with
        it. A changed tool list takes effect at the next run. The list is fetched again when the
        server announces a change or its `ttlMs` expires, and at the start of every run if a server
        on protocol 2026-07-28 offers neither a subscription nor a TTL. If a refresh fails or
        exceeds 5 s, the run uses the previous list.

        A tool whose definition is invalid or over 100 levels deep is omitted. Each omitted tool or
        server is logged as a warning on `loopwright.mcp`. A tool that MCP Apps reserves for a user
        interface, because its `_meta.ui.visibility` lacks `model`, is omitted too.

    Results:
        Results keep their text, media and structured data, and progress arrives as events. A
        resource link stays a link in the text. Structured data is not checked against the tool's
        output schema. The limits are:

        - A message over 64 MB, before any decompression of a JSON response, fails the call. A
          write's outcome is then unknown, and a local server loses its connection. On Windows,
          local servers have no such limit.
        - Text over 20 million characters loses its middle.
        - A note replaces a file over 32 MB or of an unsupported type, content blocks after the
          first 10,000, and structured data with over a million values or 100 levels. Data that is
          too deep for the SDK to parse fails the call.

    Questions:
        `pending.arguments` has `question` and `server`, and `schema`, `choices` or `url` where they
        apply. An answer is a value or its text for one field, a dict or a JSON object for several
        (omitted fields get their defaults), and `yes` or `no` for a confirmation or a URL visit.
        The URL is never opened automatically. After a denial, the server decides what the call
        returns. If its schema or an input guard rejects an answer, the question is pending again
        under a new id, with `pending.error`.

        Answers are journaled. The model sees neither question nor answer unless the result quotes
        them. A question cannot be approved, and the `approver` is not asked. A call may ask 50
        questions, and its `timeout` excludes the pauses. A write that has received an answer and
        then requires sampling, roots or tasks has an unknown outcome.

    Lost calls:
        On protocol 2026-07-28, the server's state is stored with the question, so any process can
        resume while the server accepts that state. The Python SDK's default is ten minutes, and not
        after a restart. On earlier protocols, the request stays open for up to an hour in the
        process that sent it, and the server may time out sooner.

        A lost call restarts, after an approval unless it is read-only or idempotent, and identical
        questions get the earlier answers. It does not restart if its question was declined. A write
        then has an unknown outcome, as does one that ends with its question unanswered, such as
        after a new prompt.

    Required URL visits:
        If a server rejects a call with error -32042, each URL in the error becomes a question.
        After `yes` to all, the call is sent again from any process, and another rejection asks
        again. `no` or a denial fails the call. The server's completion notification does not resume
        the run. A write that had already received an answer needs approval to be sent again, and
        has an unknown outcome if that is declined. With `"elicitation": false`, or for a resource
        or a prompt, the URLs are in the error's text.

    Questions during concurrent calls:
        Before protocol 2026-07-28, a question identifies its call only if it arrives in that call's
        streamable HTTP response. Over stdio or SSE, a question is refused while its connection has
        a second running request, a second call that waits for an answer (for up to an hour), or a
        timed-out or cancelled request that may still be running. The server then decides what the
        call returns. The last condition ends when a local server responds to that request, or on
        reconnection. After such a refusal, the client reconnects before the next call that finds no
        other call open, which restarts a local server. A question sent outside any call is
        attributed to the one open call. Raise the setting `max_connections` to give each call its
        own connection.
    """

    def __init__(
        self, servers: Mapping[str, Mapping[str, Any]], *, workspace_directory: Path | None = None
    ) -> None:
        if not isinstance(servers, Mapping):
            raise ConfigError(
                f"servers must be a dict of settings by server name, got {type(servers).__name__}. "
                "For a file, use MCP.from_file(path)."
            )
        check_type("workspace_directory", workspace_directory, str | os.PathLike | None, "a path")
        servers, directory = unwrap_servers(servers), Path(workspace_directory or Path.cwd())
        configs = [parse_server_config(name, servers[name], directory) for name in servers]
        self._clients = [ServerClient(config) for config in configs if config]
        self._tool_lists = dict.fromkeys(self._clients, _EMPTY_TOOL_LIST)
        self._resources = {client: Resources(client) for client in self._clients}
        self._retry_times: dict[ServerClient, float] = {}  # Of optional servers that failed.
        for client in self._clients:
            weakref.finalize(self, client.request_close).atexit = False

    @classmethod
    def from_file(
        cls, path: str | os.PathLike[str], settings: Mapping[str, Mapping[str, Any]] | None = None
    ) -> Self:
        """Load the `mcpServers` file at `path`, overriding it with `settings` by server name.

        The file is JSON, with comments and trailing commas allowed, or TOML if its name ends in
        `.toml`. Its limit is 1 MB. The servers may be wrapped in `mcpServers`, `mcp_servers`,
        `context_servers`, `servers`, `mcp` or `amp.mcpServers`, as an object or as a list in which
        each has a `name`. `$schema` and entries such as `"_comment"` are ignored.
        """
        check_type("settings", settings, Mapping | None, "a dict of settings by server name")
        servers = read_config_file(path := parse_path("path", path))
        for name, overrides in (settings or {}).items():
            check_type("Each value of settings", overrides, Mapping, "a dict")
            if not isinstance(servers.get(name), dict):
                raise ConfigError(f"{path} has no server {name!r}, only: {', '.join(servers)}.")
            servers[name] = {**servers[name], **overrides}
        depth = 1 if path.parent.name in (".vscode", ".cursor") else 0
        return cls(servers, workspace_directory=path.parents[depth])

    async def tools(self, ctx: Context[Any]) -> Sequence[Tool]:
        if stale_clients := [client for client in self._clients if not self._is_cached(client)]:
            await asyncio.gather(*map(self._refresh_tools, stale_clients))
        for client in self._clients:
            if self._tool_lists[client].has_injection:
                ctx.taint(f"the tool descriptions of MCP server {client.config.name}")
        return [tool for client in self._clients for tool in self._tool_lists[client].tools]

    async def instructions(self, ctx: Context[Any]) -> str:
        # An untrusted server's text must not gain the authority of a system prompt.
        return "\n\n".join(
            f"Instructions of the MCP server {client.config.name}:\n{text}"
            for client, tool_list in self._tool_lists.items()
            if client.config.trusted and (text := tool_list.listing.instructions.strip())
        )

    async def list_resources(self, server: str) -> list[types.Resource | types.ResourceTemplate]:
        """Return the resources and the resource templates of `server`."""
        return await self._resources[self._get_client(server)].list_resources()

    async def read_resource(self, server: str, uri: str) -> list[str | Media]:
        """Return the contents of the resource `uri` of `server`.

        Raise `MCPServerError` if the request fails or the server asks a question.
        """
        check_type("uri", uri, str, "a string")
        return await self._resources[self._get_client(server)].read_resource(uri)

    async def list_prompts(self, server: str) -> list[types.Prompt]:
        """Return the prompts of `server`, with the arguments that they take."""
        return await list_prompts(self._get_client(server))

    async def get_prompt(
        self,
        server: str,
        name: str,
        arguments: Mapping[str, str] | None = None,
        *,
        allow_untrusted: bool = False,
    ) -> list[str | Media]:
        """Return the prompt `name` of `server` with `arguments`, in the form that `run` takes.

        A prompt has its user's authority, so an untrusted server's requires `allow_untrusted`.

        If it has assistant messages, each message is labelled with its role. Raise `MCPServerError`
        if the request fails or the server asks a question.
        """
        client = self._get_client(server)
        check_type("name", name, str, "a string")
        check_type("arguments", arguments, Mapping | None, "a dict of strings")
        check_type("allow_untrusted", allow_untrusted, bool, "a bool")
        for key, value in (arguments or {}).items():
            check_type(f"The prompt argument {key!r}", value, str, "a string")
        if not (client.config.trusted or allow_untrusted):
            raise ConfigError(
                f"MCP server {server!r} is not trusted, and a prompt does not taint the session. "
                "Set its trusted setting, or pass allow_untrusted=True and review the text."
            )
        return await fetch_prompt(client, name, dict(arguments or {}))

    def _get_client(self, server: str) -> ServerClient:
        clients = {client.config.name: client for client in self._clients}
        if not (isinstance(server, str) and server in clients):
            raise ConfigError(f"server must be one of {list(clients)}, got {server!r:.80}.")
        return clients[server]

    def _is_cached(self, client: ServerClient) -> bool:
        is_fresh = self._tool_lists[client].listing is client.fresh_listing
        return is_fresh or time.monotonic() < self._retry_times.get(client, 0)

    async def _refresh_tools(self, client: ServerClient) -> None:
        try:
            listing = await client.fetch_listing()
        except MCPServerError as error:
            if not client.config.optional:
                raise
            self._retry_times[client] = time.monotonic() + _RETRY_DELAY_SECONDS
            log.warning("%s It is optional, so the run continues.", error)
            return
        cached_list = self._tool_lists[client]
        # Reused tools keep their cached encoding.
        is_built = cached_list is not _EMPTY_TOOL_LIST
        if is_built and cached_list.listing.definitions == listing.definitions:
            self._tool_lists[client] = cached_list._replace(listing=listing)
        else:
            self._tool_lists[client] = await in_thread(
                _build_tool_list, client, self._resources[client], listing
            )

    async def close(self) -> None:
        """Stop the servers. A later run restarts them."""
        self._retry_times.clear()
        await asyncio.gather(*(client.close() for client in self._clients))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def _build_tool_list(client: ServerClient, resources: Resources, listing: Listing) -> _ToolList:
    by_name = {
        definition.name: definition
        for definition in listing.definitions
        if client.config.includes_tool(definition.name) and _is_visible_to_model(definition)
    }
    tools = []
    for name in sorted(by_name):  # A stable order preserves the provider's prompt cache.
        try:
            tool = _build_tool(client, resources, by_name[name])
            # A definition that cannot be encoded would fail every request of the agent.
            msgspec.json.encode([tool.description, normalize_parameters(tool.signature.schema)])
        except (ConfigError, ValueError, TypeError, AttributeError) as error:
            log.warning("%s", format_omission(client.config.name, name, error))
        else:
            tools.append(tool)
    descriptions = msgspec.json.encode(
        [(tool.description, tool.parameters, tool.output_schema) for tool in tools]
    )
    has_injection = not client.config.trusted and find_injection(descriptions.decode()) is not None
    if client.config.resources:  # A tool of the server keeps its name.
        names = {tool.name for tool in tools}
        tools += [tool for tool in resources.build_tools() if tool.name not in names]
    return _ToolList(listing, tools, has_injection)


def _is_visible_to_model(definition: types.Tool) -> bool:
    """Return False if MCP Apps reserves the tool `definition` for a user interface."""
    match definition.meta:
        case {"ui": {"visibility": str(audience)}}:
            return audience == "model"
        case {"ui": {"visibility": [*audiences]}}:
            return "model" in audiences
    return True


def _build_tool(client: ServerClient, resources: Resources, definition: types.Tool) -> Tool:
    config, hints = client.config, definition.annotations or types.ToolAnnotations()
    output_schema = (definition.meta or {}).get(OUTPUT_SCHEMA_KEY)
    output_schema = output_schema if isinstance(output_schema, dict) else {}
    # Structured content must be an object, so servers wrap any other value in one.
    properties = output_schema.get("properties")
    if is_wrapped := isinstance(properties, dict) and list(properties) == ["result"]:
        output_schema = {"anyOf": [properties["result"]], "$defs": output_schema.get("$defs", {})}
    # A read-only tool with external access can exfiltrate data through its arguments.
    is_closed_world = config.trusted or hints.open_world_hint is False
    is_read_only = hints.read_only_hint is True and is_closed_world
    is_idempotent = hints.idempotent_hint is True and config.trusted
    is_repeatable = is_read_only or is_idempotent

    async def call_tool(_ctx: Context[Any], /, **arguments: Any) -> Any:
        async def report_progress(
            progress: float, total: float | None, message: str | None
        ) -> None:
            _ctx.progress(message or "", progress, total)

        request = ToolRequest(definition.name, arguments, report_progress)
        result = _ctx._answer or await client.call_tool(request)
        if not isinstance(result, types.CallToolResult):
            result = await complete_call(client, request, result, is_repeatable=is_repeatable)
        if config.resources:
            resources.add_links(result)
        content = convert_result(result)
        return select_data(result, content, is_wrapped) if _ctx.is_in_program else content

    return Tool(
        call_tool,
        name=config.add_prefix(definition.name),
        description=definition.description or definition.title or definition.name,
        parameters=definition.input_schema,
        read_only=is_read_only,
        idempotent=is_idempotent,
        untrusted=not config.trusted,
        needs_approval=config.requires_approval(definition.name),
        timeout=config.timeout,
        output_schema=output_schema,
    )
