"""`loopwright memory` and its subcommands."""

import asyncio
import functools
import time
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

import click

from loopwright.cli.loader import load_agent
from loopwright.cli.options import json_option, select_store, store_option
from loopwright.cli.terminal import escape_text, format_json, print_status, style_text
from loopwright.extensions.memory import Memories, Memory, MemoryRecord
from loopwright.journal.decisions import get_actor_name

type _Subcommand = Callable[..., Coroutine[Any, Any, None]]

_add_limit_option = functools.partial(
    click.option, "--limit", type=click.IntRange(min=1), show_default=True, help="Maximum results."
)


@click.group("memory")
def manage_memory() -> None:
    """List, add and delete long-term memories, and load documents.

    \b
      loopwright memory add --user u42 "Prefers window seats."
      loopwright memory load --shared handbook/
      loopwright memory search --user u42 "seating"
    """


def _add_command(name: str) -> Callable[[_Subcommand], click.Command]:
    """Register a function as subcommand `name`. It receives the `Memories` for the options."""

    def register_command(function: _Subcommand) -> click.Command:
        @manage_memory.command(name)
        @click.option("--user", metavar="NAME", help="The owner. Defaults to your login name.")
        @click.option("--shared", is_flag=True, help="Use the memories that all users share.")
        @click.option("--agent", metavar="FILE.py:NAME", help="Use its store and Memory settings.")
        @click.option("--embeddings", metavar="NAME", help="local, provider:name or none.")
        @store_option
        @functools.wraps(function)
        def run_subcommand(
            user: str | None,
            shared: bool,
            agent: str | None,
            embeddings: str | None,
            store: str | None,
            **kwargs: Any,
        ) -> None:
            loaded_agent = load_agent(agent) if agent else None
            extensions = loaded_agent.extensions if loaded_agent else ()
            extension = next((item for item in extensions if isinstance(item, Memory)), None)
            if shared and user is not None:
                raise click.UsageError("Pass either --user NAME or --shared.")
            if not shared and user is None:  # The same default as `loopwright run --memory`.
                user = (extension and extension.default_user) or get_actor_name(None)
            model = embeddings or (extension.embeddings if extension else "auto")
            selected_store = select_store(store, loaded_agent)
            memories = Memories(selected_store, user=user, shared=shared, embeddings=model)
            asyncio.run(function(memories, **kwargs))

        return run_subcommand

    return register_command


@_add_command("list")
@_add_limit_option(default=100)
@json_option
async def list_facts(memories: Memories, limit: int, as_json: bool) -> None:
    """List facts, newest first."""
    _print_memories(await memories.list(limit=limit), as_json)


@_add_command("search")
@click.argument("query", nargs=-1, required=True)
@_add_limit_option(default=5)
@json_option
async def search_memories(
    memories: Memories, query: Sequence[str], limit: int, as_json: bool
) -> None:
    """Find facts and passages, shared ones included."""
    _print_memories(await memories.search(" ".join(query), limit=limit), as_json)


@_add_command("add")
@click.argument("text", nargs=-1, required=True)
@click.option("--replaces", metavar="ID", help="The id of the fact to replace.")
async def add_fact(memories: Memories, text: Sequence[str], replaces: str | None) -> None:
    """Store a fact, and print its id."""
    click.echo((await memories.add(" ".join(text), replaces=replaces)).id)


@_add_command("delete")
@click.argument("ids", nargs=-1)
@click.option("--all", "delete_all", is_flag=True, help="Delete every fact and document.")
async def delete_facts(memories: Memories, ids: Sequence[str], delete_all: bool) -> None:
    """Delete facts."""
    if bool(ids) == delete_all:
        raise click.UsageError("Pass either ids or --all.")
    if delete_all:
        print_status(f"Facts and passages deleted: {await memories.clear()}")
    for id in dict.fromkeys(ids):
        await memories.delete(id)
        print_status(f"Deleted {id}.")


@_add_command("load")
@click.argument("paths", nargs=-1, required=True, type=click.Path())
@click.option("--untrusted", is_flag=True, help="Taint any session that recalls these files.")
async def load_documents(memories: Memories, paths: Sequence[str], untrusted: bool) -> None:
    """Store or update files and directories as documents."""
    _print_documents(await memories.load(*paths, untrusted=untrusted), as_json=False)


@_add_command("documents")
@json_option
async def list_documents(memories: Memories, as_json: bool) -> None:
    """List documents."""
    _print_documents(await memories.documents(), as_json)


@_add_command("unload")
@click.argument("source")
async def unload_documents(memories: Memories, source: str) -> None:
    """Delete a document, or every document that was loaded from a directory."""
    if not (passage_count := await memories.unload(source)):
        message = f"No document matches {source}. See: loopwright memory documents"
        raise click.ClickException(message)
    print_status(f"Passages deleted: {passage_count}")


@_add_command("reindex")
async def reindex_memories(memories: Memories) -> None:
    """Embed the memories that have no vector from the current embedding model."""
    print_status(f"Facts and passages embedded: {await memories.reindex()}")


def _print_memories(records: Sequence[MemoryRecord], as_json: bool) -> None:
    if as_json:
        click.echo(format_json(records, indent=2))
        return
    for record in records:
        date = time.strftime("%Y-%m-%d", time.localtime(record.created))
        fields = [record.id, date, record.source]
        fields += ["shared"] if record.shared else []
        fields += [f"tainted by {', '.join(record.taint)}"] if record.taint else []
        click.echo(style_text("  ".join(filter(None, fields)), "dim"))
        click.echo("  " + escape_text(record.text).replace("\n", "\n  "))
    if not records:
        print_status("No memories.")


def _print_documents(passage_counts: dict[str, int], as_json: bool) -> None:
    if as_json:
        click.echo(format_json(passage_counts, indent=2))
        return
    for source, count in passage_counts.items():
        click.echo(f"{count:5} passage{'s' if count != 1 else ' '}  {escape_text(source)}")
    if not passage_counts:
        print_status("No documents.")
