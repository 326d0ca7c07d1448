"""`loopwright replay` and `fork`."""

from typing import Any, get_args

import click

from loopwright import fork, replay
from loopwright.cli.interactive_run import add_run_options, open_run
from loopwright.cli.loader import open_deps
from loopwright.cli.options import json_option, repeatable_option
from loopwright.cli.rendering import quote_name
from loopwright.cli.saved_options import SavedOptions, save_options
from loopwright.cli.session_lookup import Resolver, add_agent_options
from loopwright.cli.terminal import ExitCode, escape_text, format_json, print_status, reserve_stdout
from loopwright.errors import ConfigError
from loopwright.history.diff import Aspect

_ASPECT_CHOICE = click.Choice(get_args(Aspect), case_sensitive=False)


@click.command("replay")
@click.argument("session_id", required=False, metavar="[SESSION]")
@click.option(
    "--ignore", type=_ASPECT_CHOICE, multiple=True, help="A kind of difference to ignore."
)
@repeatable_option("--rerun", metavar="TOOL", help="Execute this read-only tool.")
@add_agent_options
@json_option
async def replay_session(
    session_id: str | None, resolver: Resolver, as_json: bool, **flags: Any
) -> int:
    """Replay SESSION, or your latest, with the current agent, and report the first difference.

    Replies and results are read from the journal, so no model is called and no write is executed.
    """
    with reserve_stdout() as stdout:
        session = await resolver.find_session(session_id)
        agent, options = session.build_agent(needs_credentials=bool(flags["rerun"]))
        async with open_deps(options.deps) as deps:
            divergence = await replay(agent, session.id, deps=deps, **flags)
        if as_json:
            report = {"session": session.id, "divergence": divergence and divergence._asdict()}
            print(format_json(report), file=stdout)
        else:
            text = str(divergence or f"No difference from {quote_name(session.id)}.")
            print(escape_text(text), file=stdout)
    return ExitCode.DIVERGED if divergence else ExitCode.DONE


@click.command("fork")
@click.argument("session_id", metavar="SESSION")
@click.argument("prompt", required=False)
@click.option(
    "--step",
    type=click.IntRange(min=0),
    metavar="N",
    help="The last step to copy, as numbered by `show`. 0 copies only the first prompt.",
)
@click.option("--into", metavar="ID", help="The new session's id.")
@click.option("--resume", is_flag=True, help="Run the copy without a new prompt.")
@add_run_options
async def fork_session(
    session_id: str,
    prompt: str | None,
    step: int | None,
    into: str | None,
    resume: bool,
    resolver: Resolver,
    **flags: Any,
) -> int:
    """Copy SESSION up to a step, and print the new id. With PROMPT or --resume, run the copy.

    \b
      loopwright fork run_1f --step 2 "Try the other supplier"
      loopwright fork run_1f --step 0 --resume -m openai:gpt-6.2-sol
    """
    source = await resolver.find_session(session_id)
    location, should_run = source.location, bool(prompt or resume)
    if should_run:
        source.build_agent()  # Validate the options before creating the copy.
    elif source.options.modifies_agent and not source.saved_options:
        raise ConfigError("Options that modify the agent require PROMPT or --resume.")
    fork_id = await fork(location.store, session_id, step=step, into=into)
    if source.saved_options and source.state:
        merged_options = source.options.merge_saved(source.saved_options)
        save_options(SavedOptions(fork_id, source.state.created, location.kind, merged_options))
    if not should_run:
        click.echo(format_json({"session": fork_id}) if flags["as_json"] else escape_text(fork_id))
        print_status(f"To continue: {location.format_command('resume', fork_id)}", "dim")
        return ExitCode.DONE
    async with open_run(await resolver.load_session(location, fork_id), **flags) as run:
        return await (run.send_prompt(prompt) if prompt else run.resume_session())
