"""The extensions that apply an AG-UI client's tools, state, context and edit to one run."""

import copy
from collections.abc import Sequence
from typing import Any

import msgspec
from ag_ui import core as ag

from loopwright.context import Context
from loopwright.extension import Extension, Order, ProceedRun
from loopwright.extensions.compaction import Compaction
from loopwright.journal.note_retention import MESSAGE_NOTE
from loopwright.messages import Prompt
from loopwright.result import Result
from loopwright.runtime.middleware import admit_prompt
from loopwright.server.agui_history import hash_message, load_thread
from loopwright.server.agui_input import encode_json, format_context, parse_tools
from loopwright.server.agui_tools import FrontEndTools
from loopwright.server.request_context import RequestContext
from loopwright.store.rewind import rewind_turns
from loopwright.threads import in_thread

STATE_NOTE = "agui_state"

_CONTEXT_SOURCE = "context"


def get_shared_state(ctx: Context[Any]) -> Any:
    """Return a copy of the AG-UI `state` of the session of `ctx`, or `{}` if it has none."""
    # `ctx.notes` would load every earlier state, and `ctx.state` may be a program's.
    notes = ctx._run.conversation.writer.state.notes.get(STATE_NOTE, [])
    items = ctx.scratch.get(STATE_NOTE) or [note.data for note in notes[-1:]]
    return copy.deepcopy(items[-1]["state"]) if items else {}


def set_shared_state(ctx: Context[Any], state: Any) -> None:
    """Replace the AG-UI state of the session of `ctx` with the JSON data `state`, and send it."""
    data = {"state": msgspec.json.decode(encode_json("state", state)), "source": "tool"}
    ctx.scratch[STATE_NOTE] = [data]  # A note from a thread is not readable immediately.
    ctx.note(STATE_NOTE, data)


class ClientExtension(FrontEndTools):
    """Applies the request `params` to the run that it starts or resumes.

    Attributes:
        context_sections: The client's context and state, as sections of a prompt.
        message: The user message in the run's prompt, if it has one.
    """

    def __init__(self, params: ag.RunAgentInput) -> None:
        self._params = params
        self.message: ag.Message | None = None
        self.context_sections = format_context(params)
        self.front_end_tools = parse_tools(params.tools or ())

    async def wrap_run(
        self, ctx: Context[Any], prompt: Prompt | None, proceed: ProceedRun
    ) -> Result[Any]:
        if not prompt:
            await self._send_changed_context(ctx)
        elif self.message:
            ctx.note(MESSAGE_NOTE, hash_message(self.message))
        if self._params.state not in (None, get_shared_state(ctx)):
            ctx.note(STATE_NOTE, {"state": self._params.state, "source": "client"})
        return await proceed(prompt)

    async def _send_changed_context(self, ctx: Context[Any]) -> None:
        """Queue the context that differs from what the model has read, after input guardrails."""
        prompts = [message for message in ctx.state.view if type(message) is Prompt]
        texts = [item.text for item in prompts] + [item.text for item in ctx.state.queued]
        if sections := [item for item in self.context_sections if not _is_current(item, texts)]:
            hooks = [extension.admit for extension in ctx.extensions]
            prompt = await admit_prompt(hooks, ctx, Prompt("\n\n".join(sections)))
            ctx.say(prompt.text, source=_CONTEXT_SOURCE)


class RewindExtension(Extension):
    """Removes the turns that `params` replaces, for `context`, once the prompt is admitted."""

    order = Order.ADMISSION

    def __init__(self, context: RequestContext, params: ag.RunAgentInput) -> None:
        self._context, self._params = context, params
        self._is_applied = False

    async def wrap_run(
        self, ctx: Context[Any], prompt: Prompt | None, proceed: ProceedRun
    ) -> Result[Any]:
        if prompt and not self._is_applied:
            for extension in ctx.extensions:
                if isinstance(extension, Compaction):  # Its own hook runs after the rewind.
                    await extension.check_prompt(ctx, prompt)
            await self._rewind_session(ctx.session)
            self._is_applied = True  # An outer hook may proceed again.
        return await proceed(prompt)

    async def _rewind_session(self, session: str) -> None:
        # Another request can change the session until the run holds its lease, so count again.
        context = self._context
        thread = await load_thread(context.store, session, self._params)
        if turn_count := await in_thread(thread.count_replaced_turns):
            writer = context.service.active_runs.states[session].writer
            assert writer is not None
            started = writer.state.run.started
            await rewind_turns(writer, turn_count, context.identity.name, context.authorize_rewind)
            writer.add(started)  # A rewind ends the current run.


def _is_current(section: str, texts: Sequence[str]) -> bool:
    """Return whether the last of `texts` that has the heading of `section` contains all of it."""
    heading = section.partition("\n")[0]
    last_text = next((text for text in reversed(texts) if heading in text), "")
    return f"{section}\n\n" in f"{last_text}\n\n"
