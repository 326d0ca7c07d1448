"""The resources of an MCP server, and the two tools with which a model lists and reads them."""

from collections.abc import Callable, Iterable
from typing import Any

from mcp import Client, types
from mcp.shared.exceptions import MCPError

from loopwright.errors import ToolError
from loopwright.extensions.mcp.client import ServerClient
from loopwright.extensions.mcp.connection import MCPServerError
from loopwright.extensions.mcp.listing import list_pages
from loopwright.extensions.mcp.results import convert_block
from loopwright.extensions.mcp.stdio import MAX_BLOCKS
from loopwright.messages import Media
from loopwright.threads import in_thread
from loopwright.tools import Tool

_MAX_OFFERED_URIS = 100_000
_LISTED_FIELDS = {"uri", "uri_template", "name", "description", "mime_type"}

type Resource = types.Resource | types.ResourceTemplate


class Resources:
    """The resources of the server of `client`."""

    def __init__(self, client: ServerClient) -> None:
        self._client = client
        self._offered_uri_hashes: set[int] = set()

    async def list_resources(self) -> list[Resource]:
        resources = await self._client.send_query("list its resources", _fetch_resources)
        self._add_offered_uris(item.uri for item in resources if isinstance(item, types.Resource))
        return resources

    async def read_resource(self, uri: str) -> list[str | Media]:
        result = await self._client.send_query(
            f"return the resource {uri!r:.200}", lambda client: client.read_resource(uri)
        )
        return await in_thread(_convert_contents, result)

    def add_links(self, result: types.CallToolResult) -> None:
        """Record the resource links in a tool's `result`."""
        links = (block for block in result.content if isinstance(block, types.ResourceLink))
        self._add_offered_uris(link.uri for link in links)

    def _add_offered_uris(self, uris: Iterable[str]) -> None:
        if len(self._offered_uri_hashes) > _MAX_OFFERED_URIS:
            self._offered_uri_hashes = set()
        self._offered_uri_hashes.update(map(hash, uris))

    def build_tools(self) -> list[Tool]:
        config = self._client.config

        async def list_resources() -> list[dict[str, Any]]:
            try:
                resources = await self.list_resources()
            except MCPServerError as error:
                raise ToolError(str(error)) from None
            return await in_thread(_describe_resources, resources)

        async def read_resource(uri: str) -> str | list[str | Media]:
            try:
                parts = await self.read_resource(uri)
            except MCPServerError as error:
                raise ToolError(str(error)) from None
            texts = [part for part in parts if isinstance(part, str)]
            return "\n".join(texts) if len(texts) == len(parts) else parts

        def is_safe_uri(uri: str) -> bool:
            # The server may fetch the URI, so one that the model composed can exfiltrate data.
            return config.trusted or hash(uri) in self._offered_uri_hashes

        tools: dict[Callable[..., Any], str] = {
            list_resources: "List the resources and URI templates of the MCP server {}.",
            read_resource: "Read a resource or a resource link of the MCP server {} by its URI.",
        }
        return [
            Tool(
                function,
                name=config.add_prefix(function.__name__),
                description=description.format(config.name),
                read_only=True,
                untrusted=not config.trusted,
                allow_tainted=is_safe_uri if function is read_resource else True,
                needs_approval=config.requires_approval(function.__name__),
                timeout=config.timeout,
            )
            for function, description in tools.items()
            if config.includes_tool(function.__name__)
        ]


async def _fetch_resources(client: Client) -> list[Resource]:
    if client.server_capabilities.resources is None:
        return []
    pages = await list_pages(client.list_resources)
    resources: list[Resource] = [item for page in pages for item in page.resources]
    try:
        template_pages = await list_pages(client.list_resource_templates)
    except MCPError as error:
        if error.code != types.METHOD_NOT_FOUND:  # A server without templates may omit the method.
            raise
        return resources
    return resources + [item for page in template_pages for item in page.resource_templates]


def _describe_resources(resources: list[Resource]) -> list[dict[str, Any]]:
    return [item.model_dump(include=_LISTED_FIELDS, exclude_none=True) for item in resources]


def _convert_contents(result: types.ReadResourceResult) -> list[str | Media]:
    parts = [
        item.text
        if isinstance(item, types.TextResourceContents) and len(result.contents) == 1
        else convert_block(types.EmbeddedResource(resource=item))
        for item in result.contents[:MAX_BLOCKS]
    ]
    if len(result.contents) > MAX_BLOCKS:
        parts.append(f"[Omitted: the contents after the first {MAX_BLOCKS:,}.]")
    return parts
