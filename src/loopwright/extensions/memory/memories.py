"""The Python interface to one user's memories, or to the shared memories."""

import asyncio
import builtins
import contextlib
import logging
import os
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import batched
from typing import TYPE_CHECKING, Any

from loopwright.context import Context
from loopwright.errors import (
    ConfigError,
    Error,
    check_count,
    check_flags,
    check_type,
    extra,
    parse_path,
    parse_strings,
)
from loopwright.extensions.memory import tables
from loopwright.extensions.memory.documents import find_documents, read_document, split_passages
from loopwright.extensions.memory.retrieval import search_memories
from loopwright.extensions.memory.tables import SHARED_OWNER, MemoryRecord, build_record
from loopwright.journal.database import Transaction
from loopwright.journal.names import check_name, sanitize_query
from loopwright.messages import clean
from loopwright.models.errors import ModelError
from loopwright.result import Halted
from loopwright.search.embeddings import BATCH_SIZE, Embeddings, resolve_embeddings
from loopwright.search.tokenizer import tokenize_text
from loopwright.store import Store, open_store
from loopwright.threads import in_thread, preload_module

if TYPE_CHECKING:
    from loopwright.extensions.memory.vector_index import Indexer

log = logging.getLogger("loopwright")

_MAX_FACT_CHARS = 2000
_MAX_QUERY_CHARS = 2000
_FACT_BY_ID = "id = ? AND source = ''"


class UnknownMemory(Error, LookupError):
    """The fact does not exist, or belongs to another owner."""


class Memories:
    """The memories of one owner.

    Args:
        store: An agent's `.store`, or its URL.
        user: The owner. A user's searches also include the shared memories.
        shared: Pass True instead of `user` for the memories that every user can recall.
        embeddings: The same value as the agent's `Memory(embeddings=)`.
        ctx: The context of the run that is charged for hosted embeddings.
    """

    def __init__(
        self,
        store: str | Store,
        *,
        user: str | None = None,
        shared: bool = False,
        embeddings: str | Embeddings | None = "auto",
        ctx: Context[Any] | None = None,
    ) -> None:
        check_name("user", user)
        check_flags(shared=shared)
        check_type("ctx", ctx, Context | None, "a Context or None")
        if (user is None) != shared:
            raise ConfigError(f"Pass exactly one of user and shared=True, got {user=}, {shared=}.")
        if store is None:
            raise ConfigError("store must be agent.store or a store URL, got None.")
        self._store, self._owner = open_store(store), user or SHARED_OWNER
        self._embeddings, self._ctx = resolve_embeddings(embeddings), ctx

    async def add(
        self, text: str, *, replaces: str | None = None, taint: Iterable[str] = ()
    ) -> MemoryRecord:
        """Store `text` as a fact and return its record. The operation is idempotent.

        The fact with the id `replaces` is deleted in the same transaction. The sources of untrusted
        text in `taint` are added to each session that recalls the fact.
        """
        check_type("replaces", replaces, str | None, "the id of a fact")
        text, owner = sanitize_query("text", text).strip(), self._owner
        if not 0 < len(text) <= _MAX_FACT_CHARS:
            raise ConfigError(
                f"A fact must have 1 to {_MAX_FACT_CHARS} characters, got {len(text)}."
            )
        fact = build_record(owner, text, taint=map(clean, parse_strings("taint", taint)))
        tokenized_records = await in_thread(_tokenize_records, [fact])
        await self._check_model()

        def write_fact(tx: Transaction) -> MemoryRecord:
            if replaces and replaces != fact.id:
                deleted_count = tables.delete_rows(tx, owner, _FACT_BY_ID, [clean(replaces)])
                # If the new fact exists, this call is a retry of one that succeeded.
                if not deleted_count and not tables.select_records(tx, owner, [fact.id]):
                    raise _build_unknown_error(replaces)
            return tables.insert_records(tx, owner, tokenized_records)[0]

        record = await self._store.database.write(write_fact, sync=True)
        await self._update_index([owner], BATCH_SIZE)
        return record

    async def add_document(self, text: str, *, source: str, untrusted: bool = False) -> int:
        """Store `text` as passages that replace any from `source`, and return their count.

        If `untrusted` is true, recalling a passage taints the session.
        """
        check_type("text", text, str, "a string")
        check_flags(untrusted=untrusted)
        if not (source := sanitize_query("source", source)).strip():
            raise ConfigError(f"source must be a name, such as a title or URL, got {source!r}.")
        return (await self._store_documents({source: text}, untrusted))[source]

    async def load(self, *paths: str | os.PathLike[str], untrusted: bool = False) -> dict[str, int]:
        """Store or update the files and directories in `paths`. Return each file's passage count.

        Nothing is stored if any file is unreadable. `untrusted` is as for `add_document`.

        A named file can be any UTF-8 text, PDF or HTML of up to 50 MB. A directory contributes its
        `.md`, `.markdown`, `.mdx`, `.txt`, `.rst`, `.adoc`, `.org`, `.html`, `.htm` and `.pdf`
        files at any depth, except hidden and linked ones and `node_modules`.

        Text is split between paragraphs into passages of up to 800 characters, each under its
        Markdown headings. A file is identified by its absolute path, but the model sees only its
        name, and an untrusted one taints as `document NAME`. Reloading stores and embeds only the
        changed passages.

        A PDF may have 10,000 pages and 50 MB of text. PDFium extracts it in a subprocess with 1.5 s
        of CPU time for the first MB, 3 s for each further MB, and on Linux 2 GB of memory. Each
        page whose text is new restores up to 15 ms, to a total of 30 s.
        """
        check_flags(untrusted=untrusted)

        def read_files() -> dict[str, str]:
            files = [file for path in paths for file in find_documents(parse_path("path", path))]
            return {clean(str(file)): read_document(file) for file in files}

        return await self._store_documents(await in_thread(read_files), untrusted)

    async def unload(self, source: str | os.PathLike[str]) -> int:
        """Delete the document `source`, or all from that directory. Return the passage count."""
        if not str(source):
            raise ConfigError("source must name a document or directory, got ''.")
        path = clean(str(await in_thread(parse_path, "source", source)))
        prefix = os.path.join(path, "")
        where_clause = "source <> '' AND (source IN (?, ?) OR substr(source, 1, ?) = ?)"
        values = [clean(str(source)), path, len(prefix), prefix]
        return await self._delete_rows(where_clause, values)

    async def search(
        self, query: str, *, limit: int = 5, strict: bool = False
    ) -> builtins.list[MemoryRecord]:
        """Return up to `limit` matches for `query`, best first. `strict` omits weak matches.

        Keyword search uses FTS5 on SQLite and full-text search on Postgres, and ranks with BM25.
        Punctuation has no special meaning. English, Russian, Greek, Arabic and Hindi are stemmed.
        Chinese, Japanese, Korean and Thai are matched by character pairs, and other languages by
        whole words. A search uses up to 48 distinct words from the two ends of `query`, and samples
        the entries of very common words. Indexed words are hashed with a key for each user, so a
        search never reads another user's entries.

        With embeddings, the two scores are blended. Above 1,000 memories for one user, binary
        quantization selects 400 candidates for exact scoring, so the search is approximate. Each
        process caches the quantized vectors, at 56 bytes each with the local model. `strict` uses
        the threshold of automatic recall.
        """
        check_count("limit", limit)
        check_flags(strict=strict)
        query = sanitize_query("query", query).strip()
        owners = [*dict.fromkeys([self._owner, SHARED_OWNER])]
        if len(query) > _MAX_QUERY_CHARS:
            query = f"{query[: _MAX_QUERY_CHARS // 2]} {query[-_MAX_QUERY_CHARS // 2 :]}"
        model, embedding = self._embeddings, None
        if query and model and await self._update_index(owners, BATCH_SIZE):
            try:
                (vector,) = await model.compute_vectors([query], self._ctx, query=True)
                embedding = await model.get_vector_space(self._ctx), vector
            except (ModelError, Halted) as error:
                log.warning("Memory search is using keywords only: %s", error)
        return await self._run_query(search_memories, owners, query, embedding, limit, strict)

    async def list(
        self, *, limit: int = 100, offset: int = 0, documents: bool = False
    ) -> builtins.list[MemoryRecord]:
        """Return up to `limit` facts from `offset`, newest first. `documents` includes passages."""
        check_count("limit", limit)
        check_count("offset", offset, 0)
        check_flags(documents=documents)
        source_filter = "" if documents else "AND source = ''"
        where_clause = f"owner = ? {source_filter} ORDER BY num DESC LIMIT ? OFFSET ?"
        values = [self._owner, limit, offset]
        rows = await self._run_query(tables.select_rows, where_clause, values)
        return [row.record for row in rows]

    async def documents(self) -> dict[str, int]:
        """Return the passage count of each document, by source."""
        sql = (
            "SELECT source, count(*) FROM lw_memories WHERE owner = ? AND source <> ''"
            " GROUP BY source ORDER BY source"
        )
        return dict(await self._run_query(tables.fetch_all, sql, [self._owner]))

    async def delete(self, id: str) -> None:
        """Delete the fact with `id`. Raise `UnknownMemory` if this owner has none."""
        if not await self._delete_rows(_FACT_BY_ID, [sanitize_query("id", id)]):
            raise _build_unknown_error(id)

    async def clear(self) -> int:
        """Delete every fact and document, and return the number of facts and passages."""
        return await self._delete_rows("1 = 1", [])

    async def reindex(self) -> int:
        """Embed memories that have no vector, delete other models' vectors and return the count.

        A vector is compared only with those of the same model name and size, so new weights under
        the same name are not detected. Without `reindex`, each search embeds up to 64 of the user's
        memories and 64 shared ones that lack a vector, and keywords find the rest.
        """
        if self._embeddings is None:
            raise ConfigError(
                "reindex requires an embedding model. Set embeddings to 'provider:name' or 'local'."
            )
        indexer = await self._build_indexer(self._embeddings)
        return await indexer.rebuild_index(self._owner)

    async def _check_model(self) -> None:
        """Raise for a misconfigured model before anything is stored, but ignore an outage."""
        if self._embeddings:
            with contextlib.suppress(ModelError, Halted):
                await self._embeddings.get_vector_space(self._ctx)

    async def _build_indexer(self, model: Embeddings) -> Indexer:
        with extra("memory"):
            await preload_module("numpy")
            from loopwright.extensions.memory.vector_index import Indexer
        return Indexer(self._store.database, model, self._ctx)

    async def _update_index(self, owners: Sequence[str], limit: int | None) -> bool:
        if self._embeddings is None:
            return False
        indexer = await self._build_indexer(self._embeddings)
        return await indexer.update_index(owners, limit)

    async def _store_documents(self, texts: dict[str, str], untrusted: bool) -> dict[str, int]:
        await self._check_model()
        counts = {
            name: await self._replace_passages(name, texts[name], untrusted) for name in texts
        }
        await self._update_index([self._owner], None)
        return counts

    async def _replace_passages(self, source: str, text: str, untrusted: bool) -> int:
        """Store `text` as the passages of `source`, tainted if `untrusted`.

        Inserts precede deletes, so that an interruption loses no data.
        """
        owner, database = self._owner, self._store.database
        taint = [f"document {format_source(source)}"] if untrusted else []
        records = (build_record(owner, passage, source, taint) for passage in split_passages(text))
        passages = await in_thread(lambda: {record.id: record for record in records})
        sql = "SELECT id FROM lw_memories WHERE owner = ? AND source <> '' AND source = ?"
        stored_ids = {id for (id,) in await self._run_query(tables.fetch_all, sql, [owner, source])}
        new_records = [record for id, record in passages.items() if id not in stored_ids]
        # Batches keep the database and the event loop available to other runs.
        for batch in batched(new_records, BATCH_SIZE, strict=False):
            tokenized_records = await in_thread(_tokenize_records, batch)
            insert = partial(tables.insert_records, owner=owner, records=tokenized_records)
            await database.write(insert, sync=batch[-1] is new_records[-1])
        for ids in batched(stored_ids - passages.keys(), BATCH_SIZE, strict=False):
            await self._delete_rows(f"id IN ({tables.format_placeholders(ids)})", ids)
            await asyncio.sleep(0)
        return len(passages)

    async def _run_query[T](self, select: Callable[..., T], *args: Any) -> T:
        return await self._store.database.read(lambda tx: select(tx, *args))

    async def _delete_rows(self, where_clause: str, values: Sequence[Any]) -> int:
        return await self._store.database.write(
            lambda tx: tables.delete_rows(tx, self._owner, where_clause, values), sync=True
        )


def format_source(source: str) -> str:
    """Return `source` as shown to the model and approvers: an absolute path becomes a file name."""
    return os.path.basename(source) if os.path.isabs(source) else source


def _tokenize_records(records: Sequence[MemoryRecord]) -> tables.TokenizedRecords:
    return [(record, tokenize_text(record.text)) for record in records]


def _build_unknown_error(id: str) -> UnknownMemory:
    return UnknownMemory(f"No fact in this scope has the id {id!r:.40}. Nothing was changed.")
