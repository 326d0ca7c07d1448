"""`loopwright run` and `chat`."""

import os
import sys
from collections.abc import Collection
from typing import Any

import click
from click.core import ParameterSource

from loopwright.cli.input import read_attachment, read_line, read_prompt, read_text
from loopwright.cli.interactive_run import InteractiveRun, add_run_options, open_run
from loopwright.cli.loader import is_agent_reference
from loopwright.cli.options import combine_decorators, repeatable_option
from loopwright.cli.rendering import print_removed_turns
from loopwright.cli.session_lookup import Resolver
from loopwright.cli.terminal import ExitCode, get_exit_code, print_error, print_status
from loopwright.errors import ConfigError, SessionBusy, UnknownSession
from loopwright.messages import Media

_BATCH_OPTIONS = ("concurrency", "output", "total_usd", "name", "fleet", "allow_changed_agent")
_SINGLE_RUN_OPTIONS = ("attachments", "session_id", "continue_latest", "keep_pending")
_CHAT_HELP = """\
exit          Exit, as does Ctrl-D. Ctrl-C interrupts a reply.
!multi        Enter several lines, ending with !end
!edit         Write the message in your editor
!attach FILE  Attach an image, PDF or text file to the next message
!resume       Continue a run that paused or was interrupted
!rewind       Remove your last message and its reply
!regenerate   Answer your last message again"""

_add_session_options = combine_decorators(
    click.option(
        "-c", "--continue", "continue_latest", is_flag=True, help="Continue your latest session."
    ),
    click.option("--session", "session_id", metavar="ID", help="Continue or create this session."),
    click.option("--user", metavar="ID", help="The owner of the session, its memories and spend."),
    click.option("--keep-pending", is_flag=True, help="A prompt leaves pending calls open."),
    add_run_options,
)


@click.command("run")
@click.argument("arguments", nargs=-1, metavar="[AGENT] [PROMPT]")
@repeatable_option(
    "-a",
    "--attach",
    "attachments",
    metavar="FILE",
    help="An image, PDF, audio, video or text file to send with the prompt.",
)
@_add_session_options
@click.option("--batch", metavar="FILE", help='Run each {"prompt": ...} line of this file.')
@click.option(
    "-j",
    "--concurrency",
    type=click.IntRange(min=1),
    metavar="N",
    default=8,
    help="Batch: the number of concurrent tasks (default 8).",
)
@click.option("--output", metavar="FILE", help="Batch: write the results to this file.")
@click.option("--total-usd", type=float, metavar="USD", help="Batch: the cost limit for all tasks.")
@click.option("--name", help="Batch: its name. Defaults to the file's absolute path.")
@click.option("--fleet", is_flag=True, help="Batch: run the tasks on Temporal workers.")
@click.option("--allow-changed-agent", is_flag=True, help="Batch: keep an earlier agent's answers.")
async def run_prompt(
    arguments: tuple[str, ...],
    attachments: tuple[str, ...],
    session_id: str | None,
    continue_latest: bool,
    user: str | None,
    resolver: Resolver,
    batch: str | None,
    **flags: Any,
) -> int:
    """Run PROMPT, appended to any piped input. AGENT is file.py:name or module:name.

    \b
      loopwright run "What time is it in Tokyo?"
      git diff | loopwright run "Review this" -m anthropic:claude-sonnet-5-6
      loopwright run support.py:agent "Refund order 17" --usd 0.50
      loopwright run support.py:agent --batch tasks.jsonl --total-usd 5

    The model receives attachments, then piped text, then PROMPT. Text must be UTF-8, and each input
    is limited to 32 MB. An attachment, or piped text beside PROMPT, is private data, and its URLs
    do not count as typed by you. The model receives such text in a `<file>` element.

    A file with one agent needs no name if a prompt follows it, or with --agent. Without an agent,
    the options define one, which has the clock tools unless you add others.

    A terminal gets the answer as it streams, and a pipe gets only the final answer and a newline.
    Standard error gets tool calls, plans, taint and totals. With --code, it also gets each
    program's source, first five calls, and first five failures of each tool.

    If standard error is a terminal, you are asked about pending calls that the agent's approver
    does not decide, even if the prompt was piped. Keys pressed before the question are ignored. The
    calls of one reply take one decision unless you choose `one by one`, but an interrupted call
    always has its own. A preview is cut after 200 lines, and an argument of over five lines is
    omitted beside a diff: `view` shows everything. At the step limit, you are asked whether to
    allow as many steps again, up to 100.

    A prompt that a guardrail rejects exits with code 4 and leaves the session and its saved options
    unchanged. With --keep-pending, the command lists the open calls without asking, and exits with
    code 0.
    """
    reference, prompt = _parse_arguments(arguments, is_batch=batch is not None)
    resolver = resolver.replace_agent(reference)
    if batch is not None:
        from loopwright.cli.commands.batch import run_batch_file

        _reject_options(_SINGLE_RUN_OPTIONS, "cannot be used with --batch")
        del flags["keep_pending"]
        return await run_batch_file(batch, resolver, user, **flags)

    _reject_options(_BATCH_OPTIONS, "requires --batch")
    flags = {name: value for name, value in flags.items() if name not in _BATCH_OPTIONS}
    if not (parts := read_prompt(prompt, attachments)):
        target = f" for the agent {reference}" if reference else ""
        raise click.UsageError(f"Pass a prompt{target}, as an argument or on standard input.")
    session = await resolver.find_or_create_session(session_id, continue_latest)
    async with open_run(session, **flags) as run:
        return await run.send_prompt(parts, user)


def _parse_arguments(
    arguments: tuple[str, ...], *, is_batch: bool
) -> tuple[str | None, str | None]:
    """Return the agent reference and the prompt in `arguments`. If `is_batch`, reject a prompt."""
    match arguments:
        case []:
            return None, None
        case [first] if is_agent_reference(first) or (is_batch and first.endswith(".py")):
            return first, None
        case _ if is_batch:
            raise click.UsageError("--batch reads prompts from its file, so omit PROMPT.")
        case [prompt]:
            return None, prompt
        case [first, prompt] if is_agent_reference(first) or first.endswith(".py"):
            return first, prompt
    raise click.UsageError('Put the prompt in quotes: loopwright run [FILE.py:NAME] "PROMPT"')


def _reject_options(names: Collection[str], reason: str) -> None:
    ctx = click.get_current_context()
    for option in ctx.command.params:
        is_default = ctx.get_parameter_source(option.name) == ParameterSource.DEFAULT
        if option.name in names and not is_default:
            raise click.UsageError(f"{option.opts[-1]} {reason}.")


@click.command("chat")
@click.argument("reference", required=False, metavar="[AGENT]")
@_add_session_options
async def start_chat(
    reference: str | None,
    session_id: str | None,
    continue_latest: bool,
    user: str | None,
    resolver: Resolver,
    **flags: Any,
) -> int:
    """Chat with an agent in one session. Piped lines are all messages, never commands.

    \b
      exit          Exit, as does Ctrl-D. Ctrl-C interrupts a reply.
      !multi        Enter several lines, ending with !end
      !edit         Write the message in $VISUAL or $EDITOR
      !attach FILE  Attach a file to the next message
      !resume       Continue a run that paused or was interrupted
      !rewind       Remove your last message and its reply
      !regenerate   Answer your last message again
    """
    resolver = resolver.replace_agent(reference)
    piped_text = None if sys.stdin.isatty() else read_text("-")
    initial_directory = os.getcwd()
    session = await resolver.find_or_create_session(session_id, continue_latest)
    async with open_run(session, **flags) as run:
        if piped_text is None:
            return await _run_chat_loop(run, user, initial_directory)
        for line in filter(str.strip, piped_text.split("\n")):
            if exit_code := await run.send_prompt(line, user):
                return exit_code
    return ExitCode.DONE


async def _run_chat_loop(run: InteractiveRun, user: str | None, base_directory: str) -> int:
    run.is_chat = True
    title = f"Chatting with {run.agent.name} on {run.agent.models[0].name}."
    print_status(f"{title} Type exit, or !help.", "dim")
    attachments: list[str | Media] = []
    exit_code, has_prompted = 0, False
    while exit_code != ExitCode.TERMINATED:
        try:
            text = _read_message()
            command, _, argument = text.partition(" ")
            if text in ("exit", "quit"):
                break
            if command == "!help":
                print_status(_CHAT_HELP)
            elif command == "!attach":
                path = os.path.join(base_directory, os.path.expanduser(argument.strip(" '\"")))
                attachments.append(read_attachment(path))
            elif command == "!resume":
                exit_code = await run.resume_session()
            elif command == "!rewind":
                print_removed_turns(await run.agent.store.rewind(run.session.id))
            elif command == "!regenerate":
                exit_code = await run.regenerate_answer()
            elif text:
                exit_code, has_prompted = await run.send_prompt([*attachments, text], user), True
                attachments.clear()
        except EOFError:
            print_status("")
            break
        except KeyboardInterrupt as interrupt:
            exit_code = get_exit_code(interrupt)
            print_status("")
        except (ConfigError, SessionBusy, UnknownSession, OSError, click.ClickException) as error:
            print_error(error)
    if has_prompted:
        command = run.session.location.format_command("chat", "--session", run.session.id)
        print_status(f"To continue: {command}", "dim")
    return exit_code if exit_code == ExitCode.TERMINATED else ExitCode.DONE


def _read_message() -> str:
    text = read_line("> ").strip()
    if text == "!edit":
        return (click.edit("", extension=".md") or "").strip()
    if text == "!multi":
        return "\n".join(iter(lambda: read_line("… "), "!end")).strip()
    return text
