"""The prompts of an MCP server."""

from mcp import Client, types

from loopwright.extensions.mcp.client import ServerClient
from loopwright.extensions.mcp.listing import list_pages
from loopwright.extensions.mcp.results import convert_block
from loopwright.messages import Media
from loopwright.threads import in_thread


async def list_prompts(client: ServerClient) -> list[types.Prompt]:
    async def fetch_prompts(sdk_client: Client) -> list[types.Prompt]:
        if sdk_client.server_capabilities.prompts is None:
            return []
        pages = await list_pages(sdk_client.list_prompts)
        return [prompt for page in pages for prompt in page.prompts]

    return await client.send_query("list its prompts", fetch_prompts)


async def fetch_prompt(
    client: ServerClient, name: str, arguments: dict[str, str]
) -> list[str | Media]:
    """Return the messages of `client`'s prompt `name` with `arguments` as one prompt's parts."""
    result = await client.send_query(
        f"return the prompt {name!r:.80}", lambda sdk_client: sdk_client.get_prompt(name, arguments)
    )
    return await in_thread(_convert_messages, result.messages)


def _convert_messages(messages: list[types.PromptMessage]) -> list[str | Media]:
    has_replies = any(message.role == "assistant" for message in messages)
    parts: list[str | Media] = []
    for message in messages:
        if has_replies:
            parts.append(f"[{message.role}]")
        parts.append(convert_block(message.content))
    return parts
