"""Search over a large set of tools, with a constant tool list in every request."""

import contextlib
import difflib
import heapq
import inspect
import logging
from annotationlib import Format
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import replace
from functools import cached_property
from typing import Any

import msgspec

from loopwright.context import Context
from loopwright.errors import ConfigError, ToolError, check_count, check_type
from loopwright.extension import Extension, Order, ProceedTool, list_tool_extensions
from loopwright.extensions.code_mode.extension import TOOL_NAME, CodeMode
from loopwright.extensions.code_mode.signatures import format_stubs
from loopwright.messages import Call, ToolResult
from loopwright.models.errors import ModelError
from loopwright.result import Halted
from loopwright.search.bm25 import KeywordIndex, combine_scores
from loopwright.search.embeddings import Embeddings, Vectors, resolve_embeddings
from loopwright.threads import in_thread
from loopwright.tools import Tool, tool
from loopwright.tools.toolbox import Toolbox, legal_name

log = logging.getLogger("loopwright")

_SEARCH_TOOL, _CALL_TOOL = "search_tools", "call_tool"

_MAX_QUERY_CHARS = 2000
_FIELD_WEIGHTS = (2.0, 1.0, 0.5)  # Name, description, parameters.
_CALL_SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "description": f"The tool's name, as {_SEARCH_TOOL} gave it."},
        "arguments": {
            "type": "object",
            "description": "The tool's own parameters.",
            "additionalProperties": True,
        },
    },
    "required": ["name"],
}


class ToolSearch(Extension):
    """Expose any number of tools through two tools, `search_tools` and `call_tool`.

    Args:
        tools: Functions, and extensions that provide tools, such as MCP servers.
        about: A description of the tools, so that the model knows when to search.
        limit: The maximum number of tools that one search returns.
        embeddings: An embedding model, such as `"local"`, to add semantic search.

    Searching:
        Keywords are matched as in `Memories.search`, and a query that is a tool's name ranks that
        tool first. Matches whose schemas do not fit in the result are only named. Schemas arrive as
        results, so the tool list and the prompt cache are unaffected. With `embeddings`, each
        process embeds every tool at its first search. If an extension's tools change, the next run
        searches the new ones.

        A function's schema is built when it is first found or called, so an unsupported type is
        reported then, in the search result and the log.

    Calls:
        `call_tool` is resolved to the real call before guards and the runtime see it, so `ctx.call`
        is the real call for a guard or a detector. The stored reply, the `tool_call` event and a
        tool's `ctx.call` hold the call as the model wrote it.
    """

    order = Order.TOOL_SEARCH

    def __init__(
        self,
        tools: Iterable[Callable[..., Any] | Extension],
        *,
        about: str = "",
        limit: int = 5,
        embeddings: str | Embeddings | None = None,
    ) -> None:
        if isinstance(tools, str) or not isinstance(tools, Iterable):
            raise ConfigError(f"ToolSearch: tools must be a list of tools, got {tools!r:.80}.")
        check_type("about", about, str, "a string")
        check_count("limit", limit)
        sources = list(tools)
        for source in sources:
            check_type("Each item of tools", source, Callable | Extension, "a tool or an extension")
        self._sources = tuple(source for source in sources if isinstance(source, Extension))
        self._tools = [tool(source) for source in sources if not isinstance(source, Extension)]
        self.includes = (*self._sources, *list_tool_extensions(self._tools))
        self.only_reads = all(tool.read_only for tool in self._tools) and all(
            source.only_reads or type(source).tools is Extension.tools for source in self._sources
        )
        self._about, self._limit, self._embeddings = about, limit, resolve_embeddings(embeddings)
        self._visible_tools = (
            tool(
                self._search_tools,
                name=_SEARCH_TOOL,
                read_only=True,
                public=True,
                timeout=None,
                in_programs=False,
            ),
            tool(
                self._reject_call,
                name=_CALL_TOOL,
                read_only=True,
                public=True,
                parameters=_CALL_SCHEMA,
                forwards_untrusted=True,
                in_programs=False,
            ),
        )
        self._index = _ToolIndex(self._tools)
        Toolbox([*self._visible_tools, *self._index.hidden_tools])  # Raises on duplicate names.

    async def tools(self, ctx: Context[Any]) -> Sequence[Tool]:
        index = self._index
        if self._sources:
            included_tools = [
                tool(item) for source in self._sources for item in await source.tools(ctx)
            ]
            if (tools := self._tools + included_tools) != index.tools:
                index = self._index = await in_thread(_ToolIndex, tools)
        ctx.scratch[self] = index  # A concurrent run may have different included tools.
        return [*self._visible_tools, *index.hidden_tools]

    async def instructions(self, ctx: Context[Any]) -> str:
        about = f" ({self._about})" if self._about else ""
        return (
            f"Call {_SEARCH_TOOL} to find more tools{about}. Do so before you say that you cannot "
            "do or look up something."
        )

    async def wrap_tool(self, ctx: Context[Any], call: Call, proceed: ProceedTool) -> ToolResult:
        index: _ToolIndex | None = ctx.scratch.get(self)  # None after a handoff.
        fields = call.arguments or {}
        if index and call.name == _CALL_TOOL and fields.keys() <= {"name", "arguments"}:
            name, arguments = fields.get("name"), _decode_arguments(fields.get("arguments"))
            name = legal_name(name) if isinstance(name, str) else None
            if name and name in index.by_name and isinstance(arguments, dict):
                with contextlib.suppress(ConfigError):  # Validation reports an invalid tool.
                    arguments = index.by_name[name].signature.decode_arguments(arguments)
                call = replace(call, name=name, arguments=arguments)
        return await proceed(call)

    async def _reject_call(self, ctx: Context[Any], name: str, arguments: Any = None) -> str:
        """Run a tool that search_tools found."""
        # The docstring is the tool description. This runs only if `wrap_tool` found no such tool.
        suggestions = difflib.get_close_matches(name[:100], ctx.scratch[self].by_name, 3)
        raise ToolError(
            f"Not run: {_SEARCH_TOOL} has no tool {name!r:.100}. "
            + (f"Did you mean {' or '.join(suggestions)}? " if suggestions else "")
            + "Call a listed tool directly, or search for another."
        )

    async def _search_tools(self, ctx: Context[Any], query: str) -> str:
        """Find tools for a task. Returns their names and parameters.

        Args:
            query: What the tool should do, in a few words, or its name.
        """
        index: _ToolIndex = ctx.scratch[self]
        query = query[:_MAX_QUERY_CHARS].strip()
        keyword_scores = await in_thread(lambda: index.keyword_index.score_documents(query))
        scores = combine_scores(keyword_scores, await self._compute_similarities(ctx, index, query))
        top_indexes = heapq.nlargest(self._limit, scores, scores.__getitem__)
        matches = [index.searchable_tools[tool_index] for tool_index in top_indexes]
        if exact_match := index.by_name.get(legal_name(query)):
            matches = list(dict.fromkeys([exact_match, *matches]))[: self._limit]
        if not matches:
            return "No tool matches the query. Try different keywords."
        code_mode = next((item for item in ctx.extensions if isinstance(item, CodeMode)), None)
        return await in_thread(_format_matches, matches, ctx.room, code_mode)

    async def _compute_similarities(
        self, ctx: Context[Any], index: _ToolIndex, query: str
    ) -> dict[int, float]:
        if not (self._embeddings and query and index.searchable_tools):
            return {}
        try:
            if index.vectors is None:
                tools = index.searchable_tools
                texts = await in_thread(lambda: list(map(_build_embedding_text, tools)))
                index.vectors = await self._embeddings.compute_vectors(texts, ctx)
            space = await self._embeddings.get_vector_space(ctx)
            (query_vector,) = await self._embeddings.compute_vectors([query], ctx, query=True)
        except (ModelError, Halted) as error:
            log.warning("Embedding failed, so tool search uses only keywords: %s", error)
            return {}
        return dict(enumerate(map(space.normalize_cosine, (index.vectors @ query_vector).tolist())))


class _ToolIndex:
    """A set of tools, indexed lazily so that constructing an agent is fast."""

    def __init__(self, tools: list[Tool]) -> None:
        hidden_tools = {tool: tool.replace(hidden=True) for tool in tools}
        self.tools, self.hidden_tools = tools, list(hidden_tools.values())
        # A tool that was already hidden can be called by name, but is not searchable.
        self.searchable_tools = [hidden_tools[tool] for tool in hidden_tools if not tool.hidden]
        self.by_name = {legal_name(tool.name): tool for tool in self.searchable_tools}
        self.vectors: Vectors | None = None

    @cached_property
    def keyword_index(self) -> KeywordIndex:
        return KeywordIndex(list(map(_get_search_fields, self.searchable_tools)), _FIELD_WEIGHTS)


def _get_search_fields(tool: Tool) -> tuple[str, str, str]:
    """Return the name, description and parameters of `tool` as text."""
    parameters: Iterable[str]
    if tool.parameters is None:  # Building a thousand schemas would take seconds.
        signature = inspect.signature(tool.function, annotation_format=Format.STRING)
        parameters = map(str, signature.parameters.values())
    else:
        parameters = _iter_schema_text(tool.parameters)
    return tool.name, tool.description or tool.__doc__ or "", " ".join(parameters)


def _iter_schema_text(schema: Any) -> Iterator[str]:
    if isinstance(schema, list):
        for part in schema:
            yield from _iter_schema_text(part)
    elif isinstance(schema, dict):
        yield str(schema.get("description", ""))
        yield from map(str, schema.get("enum") or ())
        for key in ("items", "anyOf", "oneOf", "allOf"):
            yield from _iter_schema_text(schema.get(key))
        yield from _iter_schema_text([*(schema.get("$defs") or {}).values()])
        for name, part in (schema.get("properties") or {}).items():
            yield name
            yield from _iter_schema_text(part)


def _build_embedding_text(tool: Tool) -> str:
    return "{}: {} {}".format(*_get_search_fields(tool)).replace("_", " ")[:500]


def _format_matches(matches: Sequence[Tool], max_chars: int, code_mode: CodeMode | None) -> str:
    """Return the `matches` that fit in `max_chars` as schemas, or as `code_mode` functions."""
    lines, skipped_names = ["These tools match:"], []
    available_chars = max_chars - 100 * (len(matches) + 1)
    for match in matches:
        try:
            name, signature = legal_name(match.name), match.signature
        except ConfigError as error:
            log.error("%s", error)
            lines.append(f"A matching tool is invalid: {error}")
            continue
        spec = {"name": name, "description": signature.description, "parameters": signature.schema}
        is_function = code_mode and code_mode.is_function(match)
        line = format_stubs([match]).text if is_function else msgspec.json.encode(spec).decode()
        if len(lines) > 1 and sum(map(len, lines)) + len(line) > available_chars:
            skipped_names.append(name)
        else:
            lines.append(line)
    if skipped_names:
        lines.append(f"Search by name for the parameters of: {', '.join(skipped_names)}.")
    lines.append(f"To run one, call {_CALL_TOOL} with its name and arguments.")
    if code_mode:
        lines.append(f"You can also await a Python function in {TOOL_NAME}.")
    return "\n".join(lines)


def _decode_arguments(arguments: Any) -> Any:
    """Decode `arguments` if it is a JSON string, which some models send for a nested object."""
    if isinstance(arguments, str) and arguments:
        with contextlib.suppress(ValueError, RecursionError):
            arguments = msgspec.json.decode(arguments)
    return {} if arguments in (None, "") else arguments
