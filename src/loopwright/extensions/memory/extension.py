"""The `Memory` extension: the remember, recall and forget tools, and automatic recall."""

import logging
import time
from collections.abc import Sequence
from typing import Any

from loopwright.context import Context
from loopwright.errors import ConfigError, ToolError, check_count, check_flags
from loopwright.extension import AskAgain, Extension, Order, ProceedModel, bind_call
from loopwright.extensions import handoff
from loopwright.extensions.guardrails import Blocked, Guardrails
from loopwright.extensions.injection import InjectionDetection
from loopwright.extensions.memory.memories import Memories, UnknownMemory, format_source
from loopwright.extensions.memory.tables import MemoryRecord
from loopwright.journal.names import check_name
from loopwright.messages import Call, Prompt, Reply, ToolResult
from loopwright.models import Request
from loopwright.search.embeddings import Embeddings, resolve_embeddings
from loopwright.tools import Tool, tool

log = logging.getLogger("loopwright")

_PROMPT_SOURCE = "memory"
_INSTRUCTIONS = (
    "You have a memory that lasts between conversations. When the user tells you a lasting fact or "
    "preference, or corrects one, call remember."
)
# Without the last sentence, a small model answers this message instead of the user's prompt.
_RECALL_TEMPLATE = (
    "Notes that you saved in earlier conversations, recalled automatically:\n{}\n"
    "Use any that help, and answer the user's message above."
)


class Memory(Extension):
    """Long-term memory in the agent's store, isolated by `user`.

    Args:
        embeddings: `"auto"`, `"local"`, `"provider:name"`, a model, or None for keyword search.
        recall: The maximum number of memories recalled for each prompt. 0 disables this.
        read_only: Omit the `remember` and `forget` tools.
        default_user: The owner for a run with no `user`. Without it, such a run recalls only
            shared memories and cannot write.

    Tools:
        `remember(fact, replaces)` saves up to 2,000 characters. It deletes the fact `replaces` in
        the same transaction, or else lists similar facts so that the model can forget an outdated
        one. `forget(id)` deletes one of the user's facts. Both are idempotent, and are rerun after
        a crash. `recall(query)` searches facts and documents, and returns the latest facts for an
        empty query. Its result in an imported history taints the session.

    Automatic recall:
        Relevant memories follow the prompt in one message whose `source` is `memory`, so the prompt
        cache is unaffected. Memories already in the model's view are omitted, and the relevance
        threshold rises with the number of memories. The message passes result guards and injection
        detection as a result of `recall`. If a guard blocks it, nothing is recalled.
    """

    order = Order.MEMORY

    def __init__(
        self,
        *,
        embeddings: str | Embeddings | None = "auto",
        recall: int = 5,
        read_only: bool = False,
        default_user: str | None = None,
    ) -> None:
        check_name("default_user", default_user)
        check_count("recall", recall, 0)
        check_flags(read_only=read_only)
        self.embeddings, self.default_user = resolve_embeddings(embeddings), default_user
        self._recall_limit, self.only_reads = recall, read_only
        self._tools = [
            tool(self._recall_memories, name="recall", read_only=True, forwards_untrusted=True)
        ]
        if not read_only:
            self._tools += [
                tool(self._remember_fact, name="remember", idempotent=True),
                tool(self._forget_fact, name="forget", idempotent=True),
            ]

    async def tools(self, ctx: Context[Any]) -> Sequence[Tool]:
        return self._tools

    async def instructions(self, ctx: Context[Any]) -> str:
        return "" if self.only_reads else _INSTRUCTIONS

    async def wrap_model(self, ctx: Context[Any], request: Request, proceed: ProceedModel) -> Reply:
        # Recall runs in this hook, because a new prompt has passed the input guardrails by now.
        query = _get_new_prompts(ctx) if self._recall_limit else ""
        if query and ctx.scratch.get(self) != query:
            ctx.scratch[self] = query
            memories = self._open_memories(ctx)
            matches = await memories.search(query, limit=self._recall_limit, strict=True)
            records = [record for record in matches if not _is_in_view(ctx, record)]
            if records and (text := await _apply_guards(ctx, query, _expose_records(ctx, records))):
                ctx.say(_RECALL_TEMPLATE.format(text), source=_PROMPT_SOURCE)
                raise AskAgain
        return await proceed(request)

    async def _recall_memories(self, ctx: Context[Any], query: str = "") -> str:
        """Search your memory of this user, and the documents that you were given.

        Args:
            query: What to look for. Leave it empty for the latest facts.
        """
        memories = self._open_memories(ctx)
        pending_search = (
            memories.search(query, limit=8) if query.strip() else memories.list(limit=20)
        )
        return _expose_records(ctx, await pending_search) or "Nothing was found."

    async def _remember_fact(
        self, ctx: Context[Any], fact: str, replaces: str | None = None
    ) -> str:
        """Save a fact about the user for later conversations.

        Args:
            fact: One fact, as a full sentence that makes sense on its own.
            replaces: The id of a memory that this fact corrects, if any.
        """
        memories, replaces = self._open_memories(ctx, writable=True), _strip_brackets(replaces)
        try:
            saved_record = await memories.add(fact, replaces=replaces, taint=ctx.state.taint)
        except UnknownMemory as error:
            raise ToolError(f"{error} Use an id from recall, or omit replaces.") from None
        except ConfigError as error:
            raise ToolError(str(error)) from None
        # Without a full sentence, a small model returns the id as its final answer.
        confirmation = f"The fact is saved, with the id [{saved_record.id}]."
        if replaces:
            return f"{confirmation} The old fact was replaced."
        # List facts that the new one may contradict, except any that would add taint.
        similar_facts = [
            record
            for record in await memories.search(fact, limit=4, strict=True)
            if record.id != saved_record.id
            and not (record.source or record.shared)
            and set(record.taint) <= set(ctx.state.taint)
        ]
        hint = "\nIf it makes one of these older facts untrue, forget that one:\n"
        return confirmation + (hint + _expose_records(ctx, similar_facts) if similar_facts else "")

    async def _forget_fact(self, ctx: Context[Any], id: str) -> str:
        """Delete a saved fact that is wrong, or that the user wants forgotten.

        Args:
            id: The id of the memory.
        """
        try:
            await self._open_memories(ctx, writable=True).delete(_strip_brackets(id))
        except UnknownMemory as error:
            raise ToolError(f"{error} Documents and shared memories cannot be deleted.") from None
        return "Forgotten."

    def _open_memories(self, ctx: Context[Any], *, writable: bool = False) -> Memories:
        user = ctx.user or self.default_user
        if writable and not user:
            log.warning(
                "Cannot write memories without a user. Pass user= or Memory(default_user=)."
            )
            raise ToolError("Not run: this run has no user, so it cannot change memories.")
        return Memories(ctx.store, user=user, shared=not user, embeddings=self.embeddings, ctx=ctx)


def _get_new_prompts(ctx: Context[Any]) -> str:
    """Return the text of the latest user prompts in `ctx`, or "" if recall has run for them."""
    # After a handoff, the prompt precedes the router's messages but is new to the target agent.
    notes = ctx.state.conversation_notes.get(handoff.TRANSFER_NOTE)
    follows_handoff = notes and notes[-1].data["call"] in ctx.state.results
    reply = ctx.state.reply  # A reply that restores kept calls can directly follow a new prompt.
    follows_restore = reply and reply.restores_calls
    texts: list[str] = []
    for message in reversed(ctx.state.recent.history):
        if not isinstance(message, Prompt):
            if texts or not (follows_handoff or follows_restore):
                break
        elif message.source == _PROMPT_SOURCE:
            break
        elif message.source == "user":
            texts.append(message.text)
    return "\n".join(reversed(texts))


async def _apply_guards(ctx: Context[Any], query: str, text: str) -> str:
    """Apply the guards of `ctx` to `text`, as a `recall` of `query`. Return "" if blocked."""
    call = Call("", "recall", {"query": query})
    ctx = bind_call(ctx, call)
    try:
        for extension in reversed(ctx.extensions):
            if isinstance(extension, Guardrails):
                text = await extension.guard_result(ctx, text)
    except Blocked:
        return ""

    async def build_result(_: Call) -> ToolResult:
        return ToolResult(call.id, call.name, text)

    for extension in ctx.extensions:
        if isinstance(extension, InjectionDetection):
            text = (await extension.wrap_tool(ctx, call, build_result)).text
    return text


def _strip_brackets(id: str | None) -> str:
    return (id or "").strip("[] ")


def _is_in_view(ctx: Context[Any], record: MemoryRecord) -> bool:
    marker = f"[{record.id}]"
    return any(type(message) is not Reply and marker in message.text for message in ctx.state.view)


def _expose_records(ctx: Context[Any], records: Sequence[MemoryRecord]) -> str:
    """Format `records` for the model and taint `ctx`. All recalled text must use this."""
    lines: list[str] = []
    available_chars = ctx.room
    for record in records:
        date = time.strftime("%Y-%m-%d", time.gmtime(record.created))
        label = (format_source(record.source) or date) + (", untrusted" if record.taint else "")
        # Indent continuation lines, so that the text cannot imitate another memory.
        line = "\n  ".join(f"[{record.id}] ({label}) {record.text}".splitlines())
        available_chars -= len(line) + 1
        if available_chars < 0 and lines:
            break
        lines.append(line)
        for source in record.taint:
            ctx.taint(source)
    return "\n".join(lines)
