"""Print what the model received at one step."""

from collections.abc import Iterator
from typing import Any

import click

from loopwright.cli.rendering import format_call, quote_name
from loopwright.cli.terminal import format_json, style_text
from loopwright.history.model_input import InputMessage, ModelInput
from loopwright.messages import Prompt, Reply


def print_model_input(model_input: ModelInput, *, as_json: bool) -> None:
    """Print `model_input` without truncation, as text or, if `as_json`, as one object."""
    setup = model_input.setup
    data: dict[str, Any] = {
        "model": model_input.model,
        "instructions": setup.instructions,
        "tools": setup.tools,
        "messages": list(map(_convert_message, model_input.messages)),
        "warnings": model_input.warnings,
    }
    if as_json:
        click.echo(format_json(data, indent=2))
        return
    lines = [style_text(warning, "yellow") for warning in model_input.warnings]
    lines += _render_section("model", model_input.model)
    lines += _render_section("instructions", setup.instructions or "none")
    lines += _render_section("tools", ", ".join(setup.tools) or "none")
    for (message, changes), item in zip(model_input.messages, data["messages"], strict=True):
        calls = message.calls if isinstance(message, Reply) else ()
        files = [f"[{quote_name(name)}]" for name in item["files"]]
        parts = [message.text, *files, *(format_call(call, None) for call in calls)]
        title = f"{item['role']} ({quote_name(item['name'])})" if item["name"] else item["role"]
        lines += _render_section(title, "\n".join(filter(None, parts)))
        lines += [style_text(f"! {change}", "yellow") for change in changes]
    click.echo("\n".join(lines))


def _convert_message(item: InputMessage) -> dict[str, Any]:
    message = item.message
    data: dict[str, Any] = {"text": message.text, "changes": item.changes}
    if isinstance(message, Reply):
        calls = [{"name": call.name, "arguments": call.arguments} for call in message.calls]
        return {"role": "assistant", "name": "", **data, "files": [], "calls": calls}
    role, name = ("user", message.source) if isinstance(message, Prompt) else ("tool", message.tool)
    files = [file.name or file.type for file in message.media]
    return {"role": role, "name": name, **data, "files": files, "calls": []}


def _render_section(title: str, text: str) -> Iterator[str]:
    """Yield `title`, then `text` behind a margin, so that stored text cannot imitate a title."""
    yield style_text(title, "bold")
    for line in text.replace("\r\n", "\n").split("\n"):
        yield style_text("┆ ", "dim") + style_text(line, "")
