"""The tool list of one MCP connection: fetching it, and detecting that it is stale."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from mcp import Client, types
from mcp_types.methods import validate_server_result
from pydantic import ValidationError

from loopwright.models.transport.decoding import MAX_JSON_DEPTH, exceeds_max_depth

log = logging.getLogger("loopwright.mcp")

OUTPUT_SCHEMA_KEY = "loopwright/outputSchema"
_MAX_TOOLS = 10_000
_MAX_PAGES = 1000
_SUBSCRIBE_TIMEOUT_SECONDS = 1
_PAGE_FIELDS = {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"}


class Listing(NamedTuple):
    """The tool `definitions` and the `instructions` that a server offers to the model."""

    definitions: list[types.Tool]
    instructions: str


class ListingCache:
    """The latest `listing` of the server `name`. Its coroutines run on the connection's loop."""

    def __init__(self, name: str) -> None:
        self.listing: Listing | None = None
        self._name = name
        self._change_count = self._listed_change_count = 0
        self._expiry_time = -math.inf
        self._is_subscribed = False
        self._subscription_task: asyncio.Task[None] | None = None
        self._warnings: set[str] = set()

    @property
    def is_fresh(self) -> bool:
        is_unchanged = self._listed_change_count == self._change_count
        return is_unchanged and time.monotonic() < self._expiry_time

    async def handle_message(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self._change_count += 1

    async def fetch_listing(self, client: Client) -> Listing:
        capability = client.server_capabilities.tools
        # Before protocol 2026-07-28, notifications need no subscription, and a list has no TTL.
        needs_subscription = client.session.discover_result is not None
        if needs_subscription and capability and capability.list_changed:
            await self._subscribe_to_changes(client)
        change_count = self._change_count
        is_notified = self._is_subscribed or not needs_subscription
        definitions: list[types.Tool] = []
        cursors: list[str | None] = [None]
        ttl_seconds = math.inf
        while capability:
            page = await client.list_tools(cursor=cursors[-1])
            definitions += page.tools
            if page.ttl_ms or not is_notified:  # Zero is the default of servers that set no TTL.
                ttl_seconds = min(ttl_seconds, page.ttl_ms / 1000)
            if not page.next_cursor:
                break
            if page.next_cursor in cursors or len(definitions) > _MAX_TOOLS:
                raise ValueError(
                    f"tools/list returned a duplicate cursor or over {_MAX_TOOLS} tools"
                )
            cursors.append(page.next_cursor)
        self.listing = Listing(definitions, client.instructions or "")
        self._listed_change_count, self._expiry_time = change_count, time.monotonic() + ttl_seconds
        return self.listing

    async def _subscribe_to_changes(self, client: Client) -> None:
        if self._subscription_task is None or self._subscription_task.done():
            started = asyncio.Event()
            self._subscription_task = asyncio.create_task(self._watch_changes(client, started))
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(started.wait(), _SUBSCRIBE_TIMEOUT_SECONDS)

    async def _watch_changes(self, client: Client, started: asyncio.Event) -> None:
        try:
            async with client.listen(tools_list_changed=True) as subscription:
                self._is_subscribed = bool(subscription.honored.tools_list_changed)
                started.set()
                async for _ in subscription:
                    self._change_count += 1
        except Exception as error:  # The next `fetch_listing` subscribes again.
            log.debug("MCP server %r: subscription ended: %s", self._name, type(error).__name__)
        finally:
            started.set()
            self._change_count += self._is_subscribed  # Later changes would be missed.
            self._is_subscribed = False

    async def cancel_subscription(self) -> None:
        if self._subscription_task:
            self._subscription_task.cancel()
            await asyncio.wait([self._subscription_task])

    async def drop_invalid_tools(
        self, message: Any, call_next: Callable[[Any], Awaitable[dict[str, Any]]]
    ) -> dict[str, Any]:
        """Filter `message` for `call_next`, since one malformed tool invalidates its page."""
        result = await call_next(message)
        if message.method != "tools/list" or not isinstance(result.get("tools"), list):
            return result
        valid_tools = []
        for tool in result["tools"]:
            try:
                valid_tools.append(_validate_tool(tool, message.context.protocol_version))
            except ValueError as error:
                name = tool.get("name") if isinstance(tool, dict) else None
                warning = format_omission(self._name, name, error)
                if warning not in self._warnings:
                    self._warnings.add(warning)
                    log.warning("%s", warning)
        return result | {"tools": valid_tools}


async def list_pages[Page: types.PaginatedResult](
    fetch_page: Callable[..., Awaitable[Page]],
) -> list[Page]:
    """Return every page from `fetch_page`, which takes a `cursor`."""
    pages = [await fetch_page()]
    while cursor := pages[-1].next_cursor:
        if len(pages) >= _MAX_PAGES or any(page.next_cursor == cursor for page in pages[:-1]):
            raise ValueError(f"it returned a duplicate cursor or over {_MAX_PAGES} pages")
        pages.append(await fetch_page(cursor=cursor))
    return pages


def format_omission(server_name: str, tool_name: object, error: Exception) -> str:
    name = tool_name if isinstance(tool_name, str) else None
    return f"MCP server {server_name!r}: tool {name!r:.80} is omitted: {str(error)!r:.300}"


def _validate_tool(tool: Any, protocol_version: str) -> dict[str, Any]:
    """Return the used fields of `tool`, or raise ValueError if invalid in `protocol_version`."""
    if not isinstance(tool, dict):
        raise ValueError(f"the definition must be an object, got {type(tool).__name__}")
    keys = "name", "title", "description", "inputSchema", "annotations", "_meta"
    fields = {key: tool[key] for key in keys if tool.get(key) is not None}
    if isinstance(schema := fields.get("inputSchema", {}), dict):
        schema = fields["inputSchema"] = {"type": "object"} | schema
        if schema["type"] in (["object"], ["object", "null"], ["null", "object"]):
            schema["type"] = "object"
        if schema.get("properties") == []:  # PHP and Lua encode an empty object as an array.
            schema["properties"] = {}
    # The SDK would validate each result against it, and servers' results often differ.
    if isinstance(output_schema := tool.get("outputSchema"), dict):
        metadata = fields["_meta"] if isinstance(fields.get("_meta"), dict) else {}
        if not exceeds_max_depth(output_schema):
            fields["_meta"] = metadata | {OUTPUT_SCHEMA_KEY: output_schema}
    if exceeds_max_depth(fields):
        raise ValueError(f"the definition is nested over {MAX_JSON_DEPTH} levels deep")
    try:
        validate_server_result("tools/list", protocol_version, _PAGE_FIELDS | {"tools": [fields]})
    except ValidationError as error:
        detail = error.errors()[0]
        raise ValueError(f"{'.'.join(map(str, detail['loc'][2:]))}: {detail['msg']}") from None
    return fields
