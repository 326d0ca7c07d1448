"""Handoff: a router transfers the conversation to a specialist, which also serves later prompts."""

import weakref
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from loopwright.config import AgentConfig
from loopwright.context import Context
from loopwright.errors import ConfigError, ToolError, check_flags
from loopwright.extension import (
    Extension,
    Order,
    ProceedModel,
    ProceedRun,
    list_own_extensions,
    with_includes,
)
from loopwright.journal.kept_calls import list_restorable_calls
from loopwright.messages import Prompt, Reply
from loopwright.models import Request
from loopwright.result import Halted, Result
from loopwright.tools import Tool, tool
from loopwright.tools.toolbox import legal_name

TRANSFER_NOTE, _REFUSAL_NOTE = "handoff", "handoff_refused"


class _Transfer(BaseException):
    """Exits the loop to `handoff` between steps. It is not an `Exception`, so hooks ignore it."""

    def __init__(self, handoff: Handoff) -> None:
        self.handoff = handoff


@dataclass
class _RoutingTable:
    """The `specialists` of `router`. `routes` maps an agent and tool name to the target agent."""

    router: str
    specialists: dict[str, AgentConfig[Any]] = field(default_factory=dict)
    routes: dict[tuple[str, str], str] = field(default_factory=dict)


class Handoff(Extension):
    """Gives the agent a `transfer_to_<name>` tool for each specialist.

    A specialist receives the whole conversation, and runs in the router's session under the
    router's budget and guardrails. Each transfer is stored as a note named `handoff`.

    The note has `from` and `to`. A specialist may be a router itself.

    Args:
        specialists: Agents with distinct names. The start of their instructions describes them.
        back: Whether each specialist gets a tool that returns the conversation to the router.

    Transfers:
        - The other calls in the transferring reply finish first, including their approvals. Of
          several transfers, the first applies.
        - Signed thinking from before the transfer is not sent to a model that binds it to its
          prefix.
        - The hooks of the router's extensions stay active, but their tools and instructions are not
          passed on. The store and the taint are the router's.
        - A specialist's input guardrails can block the prompt that led to the transfer, but cannot
          rewrite it, because it is already stored. After a block, that prompt stays in the
          conversation, and the next one goes to the router. Later prompts are checked as usual.
        - A specialist's `Memory` also recalls for the prompt that led to the transfer.
        - The limits that a specialist declares also apply, counted from the start of the run. A
          different cost limit is refused.
        - The specialist's `approver` applies, or else the router's. Its `output_type` must equal
          the router's.
        - When a kept call is decided, the conversation returns to the agent that made it. If
          another specialist is paused, the call waits for that pause to end, unless that specialist
          has a tool of the same name. It then takes the call, and asks for approval again.
        - A rewind undoes the transfers of the removed turns.
    """

    order = Order.HANDOFF
    screens_replies = False  # A specialist's guards are in its own middleware.

    def __init__(self, specialists: Iterable[AgentConfig[Any]], *, back: bool = False) -> None:
        agents = list(specialists) if isinstance(specialists, Iterable) else []
        if not agents or not all(isinstance(agent, AgentConfig) for agent in agents):
            raise ConfigError(
                "Handoff: specialists must be a non-empty list of agents, "
                f"as in Handoff([billing, support]), got {agents or specialists!r:.80}."
            )
        if len({agent.name for agent in agents}) < len(agents):
            raise ConfigError(
                "Handoff: specialists need distinct names, as in Agent(..., name='billing'), "
                f"got {[agent.name for agent in agents]}."
            )
        check_flags(back=back)
        self._specialists, self._allows_return = agents, back
        extensions = (item for agent in agents for item in with_includes(agent.extensions))
        self.screens_content = any(extension.screens_content for extension in extensions)
        # Specialists run under the router's step limit, so their defaults must raise it.
        step_limits = [
            extension.default_steps
            for agent in agents
            if "steps" not in agent.budget.declared_limits
            for extension in list_own_extensions(agent.extensions, agent.tools)
        ]
        self.default_steps = max(filter(None, step_limits), default=None)
        names = {_build_tool_name(agent.name) for agent in agents}
        self._tools = [_build_tool(agent.name, _describe_agent(agent), names) for agent in agents]
        self._routing_tables = weakref.WeakKeyDictionary[AgentConfig[Any], _RoutingTable]()

    async def tools(self, ctx: Context[Any]) -> Sequence[Tool]:
        return self._tools

    async def wrap_run(
        self, ctx: Context[Any], prompt: Prompt | None, proceed: ProceedRun
    ) -> Result[Any]:
        if self not in ctx.scratch:
            ctx.scratch[self] = self._routing_tables.get(ctx.agent) or self._build_table(ctx.agent)
        table: _RoutingTable = ctx.scratch[self]
        if prompt:
            await _complete_open_transfer(ctx, table)
        if ctx.state.run.started.keep_pending if prompt else not ctx.state.calls:
            _transfer_to_kept_call(ctx, table, is_resume=not prompt)
        while True:
            specialist = table.specialists.get(_get_active_agent(ctx, table))
            try:
                result = await (ctx.delegate(specialist, prompt) if specialist else proceed(prompt))
            except _Transfer as transfer:
                if transfer.handoff is not self:
                    raise
            else:
                if not (result.done and _transfer_to_kept_call(ctx, table, is_resume=False)):
                    return result
            prompt = None

    async def wrap_model(self, ctx: Context[Any], request: Request, proceed: ProceedModel) -> Reply:
        # Only here does every call of the last reply have its result, including approved ones.
        table: _RoutingTable = ctx.scratch[self]
        if transfer := _find_open_transfer(ctx, table):
            await _check_input_guards(ctx, table.specialists.get(transfer["to"]))
            ctx.note(TRANSFER_NOTE, transfer)
            raise _Transfer(self)
        return await proceed(request)

    def list_specialists(self, router: AgentConfig[Any]) -> list[AgentConfig[Any]]:
        """Return the specialists as they run under `router`, with its approver and return tool."""
        table = self._routing_tables.get(router) or self._build_table(router)
        return list(table.specialists.values())

    def _build_table(self, router: AgentConfig[Any]) -> _RoutingTable:
        table = _RoutingTable(router.name)
        description = "Use this when the user wants what you do not handle."
        return_tool = _build_tool(router.name, description)
        for agent, transfer_tool in zip(self._specialists, self._tools, strict=True):
            _check_specialist(router, agent)
            table.routes[router.name, transfer_tool.name] = agent.name
            if self._allows_return:
                table.routes[agent.name, return_tool.name] = router.name
            table.specialists[agent.name] = agent.replace(
                tools=[*agent.tools, return_tool] if self._allows_return else agent.tools,
                approver=agent.approver or router.approver,
            )
        self._routing_tables[router] = table
        return table


def _get_active_agent(ctx: Context[Any], table: _RoutingTable) -> str:
    """Return the name of the agent in `table` that serves the conversation of `ctx`."""
    notes = reversed(ctx.state.conversation_notes.get(TRANSFER_NOTE, ()))
    return next(
        (note.data["to"] for note in notes if note.data["router"] == table.router), table.router
    )


def _transfer_to_kept_call(ctx: Context[Any], table: _RoutingTable, *, is_resume: bool) -> bool:
    """Transfer `ctx` to the agent in `table` that owns a call restorable under `is_resume`.

    Only that agent has the call's tool and guardrails. Return whether there was a transfer.
    """
    if not (records := list_restorable_calls(ctx.state, is_resume=is_resume)):
        return False
    source, target = _get_active_agent(ctx, table), records[0].agent
    names, notes = {table.router, *table.specialists}, ctx.notes(TRANSFER_NOTE)
    routers = {note["to"]: note["router"] for note in notes if note["to"] != note["router"]}
    while target not in names and target in routers:  # A specialist can have specialists.
        target = routers.pop(target)
    if target == source or target not in names:
        return False
    call_id = records[0].call.id
    ctx.note(TRANSFER_NOTE, {"from": source, "to": target, "router": table.router, "call": call_id})
    return True


def _find_open_transfer(ctx: Context[Any], table: _RoutingTable) -> dict[str, str] | None:
    """Return the note for a new transfer in `table` that the last reply in `ctx` requested."""
    agent = ctx.agent.name
    for result in ctx.state.results.values():
        if (target := table.routes.get((agent, result.tool))) and not result.failed:
            notes = (*ctx.notes(TRANSFER_NOTE), *ctx.notes(_REFUSAL_NOTE))
            if all(note["call"] != result.call for note in notes):
                return {"from": agent, "to": target, "router": table.router, "call": result.call}
    return None


async def _complete_open_transfer(ctx: Context[Any], table: _RoutingTable) -> None:
    """Complete a halted transfer of `ctx` in `table`, so the specialist's guards apply next."""
    if not (transfer := _find_open_transfer(ctx, table)):
        return
    try:
        await _check_input_guards(ctx, table.specialists.get(transfer["to"]))
    except Halted as halt:
        if halt.reason != "guardrail":
            raise
        ctx.note(_REFUSAL_NOTE, transfer)
        text = f"{transfer['to']} refused that transfer, so you are still {table.router}."
        ctx.say(text, source=TRANSFER_NOTE)
    else:
        ctx.note(TRANSFER_NOTE, transfer)


async def _check_input_guards(ctx: Context[Any], specialist: AgentConfig[Any] | None) -> None:
    """Pass the latest user prompt in `ctx` to the `admit` hooks of `specialist`."""
    for message in reversed(ctx.state.recent.history):
        if isinstance(message, Prompt) and message.source == "user":
            for extension in with_includes(specialist.extensions if specialist else ()):
                await extension.admit(ctx, message)
            return


def _check_specialist(router: AgentConfig[Any], specialist: AgentConfig[Any]) -> None:
    if specialist.name == router.name:
        raise ConfigError(f"The router and a specialist are both named {router.name!r}.")
    if specialist.output_type != router.output_type:
        raise ConfigError(
            f"Specialist {specialist.name} must have the same output_type as router "
            f"{router.name} ({router.output_type!r}), got {specialist.output_type!r}. "
            "Use a union type for both, or as_tool()."
        )
    if specialist.budget.has_cost_limit and specialist.budget != router.budget:
        raise ConfigError(
            f"{specialist.name} shares the run of {router.name}, so it cannot have a different "
            f"cost limit, got budget={specialist.budget!r}. Set the limit in the router's budget, "
            "or use as_tool() instead."
        )


def _describe_agent(agent: AgentConfig[Any]) -> str:
    text = agent.instructions if isinstance(agent.instructions, str) else ""
    return text and f"Its instructions begin: {' '.join(text.split()):.300}"


def _build_tool_name(agent_name: str) -> str:
    return legal_name(f"transfer_to_{agent_name}")


def _build_tool(agent_name: str, description: str, transfer_names: Container[str] = ()) -> Tool:
    async def transfer_conversation(ctx: Context[Any], reason: str = "") -> str:
        """Transfer the conversation.

        Args:
            reason: Why, in a few words.
        """
        assert ctx.call and ctx.state.reply
        transfers = (call for call in ctx.state.reply.calls if call.name in transfer_names)
        if next(transfers, ctx.call).id != ctx.call.id:
            raise ToolError("Not transferred: only the first transfer in a reply is applied.")
        return f"Transferred. You are now {agent_name}. Carry on with the user's request."

    summary = f"Pass this conversation to {agent_name}, who then answers the user."
    return tool(
        transfer_conversation,
        name=_build_tool_name(agent_name),
        description=f"{summary} {description}".strip(),
        read_only=True,
        public=True,
        eager=False,
        in_programs=False,
    )
