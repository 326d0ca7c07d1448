"""The route that returns what the model received at one step."""

from typing import Annotated, Any, Literal, cast

from msgspec import Meta, Struct

from loopwright.history.model_input import InputMessage, build_model_input
from loopwright.journal.entries import Setup
from loopwright.messages import Prompt, Reply, ToolResult
from loopwright.runtime.middleware import get_middleware
from loopwright.server import schemas
from loopwright.server.account import PageQuery
from loopwright.server.presenter import (
    convert_call,
    index_media,
    list_attachments,
    redact_exception_text,
)
from loopwright.server.request_context import RequestContext
from loopwright.threads import in_thread

_OPERATOR_SOURCES = ("system", "summary")
_HIDDEN_TEXT = "Only operators can read this text."


class ModelInputQuery(PageQuery, frozen=True, kw_only=True):
    step: Annotated[schemas.Index, Meta(description="Counted from 1 through the session.")]
    attempt: Annotated[
        schemas.Index | None, Meta(description="Counted from 1. By default, the step's last.")
    ] = None


class ToolDefinition(Struct, frozen=True):
    """A tool's `name`. `description` and `parameters` are null unless the served agent has them."""

    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None


class SentMessage(Struct, frozen=True):
    """The `text`, `files` and `calls` that were sent for `role`, and their `changes`.

    `name` is a prompt's source or a result's tool. `thinking` is a reply's stored reasoning.
    """

    role: Literal["user", "assistant", "tool"]
    name: str
    text: str
    changes: list[str]
    files: list[schemas.Attachment] = []
    calls: list[schemas.ToolCallBody] = []
    thinking: str = ""


class ModelInputPage(Struct, frozen=True):
    """What `model` received, with `messages` from index `start` of `message_count`.

    Only operators get `instructions` and `tools`. `warnings` say what the journal does not record.
    """

    model: str
    instructions: str | None
    tools: list[ToolDefinition] | None
    messages: list[SentMessage]
    start: int
    message_count: int
    warnings: list[str]


async def get_model_input(context: RequestContext, params: ModelInputQuery) -> ModelInputPage:
    """Return the instructions, tools and messages that the model received at a step."""
    info, is_operator = await context.get_session(params.session), context.identity.operator
    journal = await context.store.entries(info.id)
    model_input = await in_thread(build_model_input, info.id, journal, params.step, params.attempt)
    setup, messages, page = model_input.setup, model_input.messages, params.build_slice()

    def convert_messages() -> list[SentMessage]:
        media_ids = index_media(enumerate(journal))
        return [_convert_message(item, media_ids, is_operator) for item in messages[page]]

    return ModelInputPage(
        model_input.model,
        setup.instructions if is_operator else None,
        await _list_tools(context, info.id, info.user, setup) if is_operator else None,
        await in_thread(convert_messages),
        page.indices(len(messages))[0],
        len(messages),
        model_input.warnings,
    )


async def _list_tools(
    context: RequestContext, session: str, user: str | None, setup: Setup
) -> list[ToolDefinition]:
    """Return the tools of `setup`, in full if the agent of `user`'s `session` has its digest."""
    if agent := await context.get_agent(session, user):
        middleware = await in_thread(get_middleware, agent)
        if toolbox := middleware.find_toolbox(setup.digest):
            specs = toolbox.specs
            return [ToolDefinition(spec.name, spec.description, spec.parameters) for spec in specs]
    return [ToolDefinition(name) for name in setup.tools]


def _convert_message(
    item: InputMessage, media_ids: dict[int, str], is_operator: bool
) -> SentMessage:
    message, changes = item
    if isinstance(message, Reply):
        calls = list(map(convert_call, message.calls))
        return SentMessage("assistant", "", message.text, changes, [], calls, message.thinking)
    if not is_operator:
        if isinstance(message, Prompt) and message.source in _OPERATOR_SOURCES:
            return SentMessage("user", message.source, _HIDDEN_TEXT, changes)
        message = cast(Prompt | ToolResult, redact_exception_text(message))
        if message is not item.message:
            changes = [*changes, "Redacted here: the model received the error's text."]
    files = list_attachments(message, (media_ids.get(id(file)) for file in message.media))
    if isinstance(message, Prompt):
        return SentMessage("user", message.source, message.text, changes, files)
    return SentMessage("tool", message.tool, message.text, changes, files)
