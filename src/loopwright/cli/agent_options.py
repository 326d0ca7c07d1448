"""The options that define an agent, and the function that builds it."""

import os
import warnings
from collections.abc import Callable
from copy import replace
from functools import partial
from typing import Any

import click
import msgspec

import loopwright as lw
from loopwright import toolkits
from loopwright.agent import Agent
from loopwright.cli.credentials import mask_json, mask_url
from loopwright.cli.loader import load_agent, load_tools, resolve_reference
from loopwright.cli.options import (
    build_database_url,
    combine_decorators,
    deps_option,
    repeatable_option,
)
from loopwright.cli.terminal import print_status
from loopwright.errors import ConfigError
from loopwright.extension import Extension
from loopwright.journal.decisions import get_actor_name
from loopwright.models import Model, model
from loopwright.tools import Tool

_LIMIT_NAMES = ("steps", "usd", "tokens", "seconds", "user_usd_per_day")
# A fallback model gets only these settings, never the first model's URL, headers or price.
_SHARED_SETTINGS = {"max_tokens", "effort", "cache", "stream", "retries", "timeout", "idle_timeout"}

_int_option = partial(click.option, type=click.IntRange(min=0), metavar="N")
_float_option = partial(click.option, type=click.FloatRange(min=0))
_DIRECTORY = click.Path(exists=True, file_okay=False, resolve_path=True)
_FILE = click.Path(exists=True, dir_okay=False, resolve_path=True)
declare_agent_options = combine_decorators(
    click.option("--agent", metavar="FILE.py:NAME", help="An Agent in a file or a module."),
    repeatable_option(
        "-m",
        "--model",
        "models",
        metavar="PROVIDER:NAME",
        help="Repeat to add fallbacks. Defaults to LOOPWRIGHT_MODEL, or else auto.",
    ),
    click.option("--base-url", metavar="URL", help="The base URL of the first model."),
    repeatable_option(
        "-o",
        "--option",
        "settings",
        metavar="NAME VALUE",
        nargs=2,
        help="A keyword of lw.model, such as: -o max_tokens 500. For api_key, set the "
        "provider's variable. Fallbacks get only max_tokens, effort, cache, stream, retries and "
        "timeouts.",
    ),
    click.option(
        "-s",
        "--instructions",
        "--system",
        metavar="TEXT",
        help="The system prompt. Replaces the agent's own.",
    ),
    repeatable_option(
        "-T",
        "--tools",
        metavar="FILE.py[:NAME]",
        help="Add a module's tools, or else its public functions. NAME selects a tool or a list.",
    ),
    click.option("--no-tools", is_flag=True, help="Omit the clock tools, or the agent's tools."),
    click.option(
        "--workspace",
        type=_DIRECTORY,
        metavar="DIR",
        help="Add tools to edit and run code in a sandboxed view of DIR. You approve one diff.",
    ),
    click.option("--network", is_flag=True, help="With --workspace, give commands the network."),
    click.option("--files", type=_DIRECTORY, metavar="DIR", help="Add tools to read and edit DIR."),
    click.option("--read-only", is_flag=True, help="With --files, omit the editing tools."),
    click.option(
        "--shell",
        is_flag=True,
        help="Add a tool that runs commands after approval, with no sandbox.",
    ),
    repeatable_option(
        "--allow",
        metavar="COMMAND",
        help="With --shell, run this exact command without approval, even in a tainted session. "
        "End it with ' *' to allow additional arguments.",
    ),
    click.option("--web", is_flag=True, help="Add a tool that fetches public web pages."),
    repeatable_option(
        "--web-host",
        "web_hosts",
        metavar="HOST",
        help="With --web, fetch any URL of this host without approval.",
    ),
    click.option("--questions", is_flag=True, help="Add a tool that asks you questions."),
    click.option(
        "--sql", metavar="URL", help="Add read-only tools to query a SQLite file or Postgres URL."
    ),
    repeatable_option(
        "--mcp", type=_FILE, metavar="FILE", help="Add the MCP servers in a JSON or TOML file."
    ),
    repeatable_option("--skills", metavar="DIR", help="Add the Agent Skills in DIR."),
    click.option(
        "--memory",
        is_flag=True,
        help="Enable long-term memory, for --user or else your login name.",
    ),
    click.option("--code", is_flag=True, help="Let the model call its tools from Python programs."),
    click.option("--plan", is_flag=True, help="Enable planning."),
    deps_option,
    _int_option("--steps", help="Maximum steps per run (default 10; 100 with --workspace)."),
    _float_option("--usd", metavar="USD", help="Maximum cost per run."),
    _int_option("--tokens", help="Maximum tokens per run."),
    _float_option("--seconds", metavar="N", help="Maximum duration per run."),
    _float_option("--user-usd-per-day", metavar="USD", help="Daily limit per user."),
)


class AgentOptions(msgspec.Struct, frozen=True, omit_defaults=True):
    """One field for each option. A default value means that the option was not passed."""

    agent: str | None = None
    models: tuple[str, ...] = ()
    base_url: str | None = None
    settings: tuple[tuple[str, str], ...] = ()
    instructions: str | None = None
    tools: tuple[str, ...] = ()
    no_tools: bool = False
    workspace: str | None = None
    network: bool = False
    files: str | None = None
    read_only: bool = False
    shell: bool = False
    allow: tuple[str, ...] = ()
    web: bool = False
    web_hosts: tuple[str, ...] = ()
    questions: bool = False
    sql: str | None = None
    mcp: tuple[str, ...] = ()
    skills: tuple[str, ...] = ()
    memory: bool = False
    plan: bool = False
    code: bool = False
    deps: str | None = None
    steps: int | None = None
    usd: float | None = None
    tokens: int | None = None
    seconds: float | None = None
    user_usd_per_day: float | None = None
    working_directory: str | None = msgspec.field(default=None, name="folder")
    masked_flags: tuple[str, ...] = ()  # The options that were saved without their credentials.

    @property
    def explicit_values(self) -> dict[str, Any]:
        values, defaults = msgspec.structs.asdict(self), AgentOptions()
        return {name: value for name, value in values.items() if value != getattr(defaults, name)}

    @property
    def specifies_tools(self) -> bool:
        has_toolkit = self.workspace or self.files or self.shell or self.web or self.sql or self.mcp
        return bool(self.agent or self.tools or self.no_tools or has_toolkit or self.questions)

    @property
    def modifies_agent(self) -> bool:
        return bool(self.explicit_values.keys() - {"agent", *_LIMIT_NAMES})

    @property
    def limits(self) -> dict[str, Any]:
        return {name: value for name, value in self.explicit_values.items() if name in _LIMIT_NAMES}

    def merge_saved(self, saved_options: AgentOptions | None) -> AgentOptions:
        """Return these options, with each one that was not passed taken from `saved_options`."""
        if saved_options is None or (self.agent and self.agent != saved_options.agent):
            return self
        # Never send a key to another provider.
        if self.models and self.models != saved_options.models:
            sql_flags = tuple(flag for flag in saved_options.masked_flags if flag == "--sql")
            saved_options = replace(
                saved_options, base_url=None, settings=(), masked_flags=sql_flags
            )
        pairs = saved_options.settings + self.settings
        settings = tuple({name.replace("-", "_"): text for name, text in pairs}.items())
        flags = tuple(flag for flag in saved_options.masked_flags if flag not in self._flag_values)
        merged_options = replace(saved_options, **self.explicit_values)
        return replace(merged_options, settings=settings, masked_flags=flags)

    @property
    def _flag_values(self) -> dict[str, str]:
        """The value of each passed option that can contain a credential, by its flag."""
        values = {"--base-url": self.base_url, "--sql": self.sql}
        values |= {f"-o {name.replace('-', '_')}": text for name, text in self.settings}
        return {flag: value for flag, value in values.items() if value is not None}

    def mask_credentials(self) -> AgentOptions:
        """Return these options without credentials, and with their flags in `masked_flags`."""
        # Of the spellings of one setting, only the last applies.
        settings = {name.replace("-", "_"): text for name, text in self.settings}
        options = replace(
            self,
            base_url=self.base_url and mask_url(self.base_url),
            sql=self.sql and mask_url(self.sql),
            settings=tuple((name, _mask_setting(name, text)) for name, text in settings.items()),
        )
        masked_values = options._flag_values
        flags = [flag for flag, value in self._flag_values.items() if value != masked_values[flag]]
        return replace(options, masked_flags=tuple(dict.fromkeys([*self.masked_flags, *flags])))

    def check_credentials(self) -> None:
        """Raise ConfigError if an option that was saved without its credential was not passed."""
        if self.masked_flags:
            values = self._flag_values
            saved_values = " ".join(f"{flag} '{values[flag]}'" for flag in self.masked_flags)
            raise ConfigError(
                f"Credentials are not saved. Pass {' and '.join(self.masked_flags)} again. "
                f"The session was saved with: {saved_values}"
            )

    def restore_directory(self) -> None:
        """Change to the saved directory, so that an approved call resolves the same paths."""
        if (directory := self.working_directory) and self.specifies_tools:
            try:
                os.chdir(directory)
            except OSError as error:
                message = f"Cannot enter the session's working directory {directory}"
                raise ConfigError(f"{message}: {error.strerror}.") from None


def pop_agent_options(parameters: dict[str, Any]) -> AgentOptions:
    """Remove the agent options from `parameters`, and return them with absolute paths."""
    names = AgentOptions.__struct_fields__ & parameters.keys()
    values = {name: parameters.pop(name) for name in names}
    values["tools"] = tuple(map(resolve_reference, values["tools"]))
    values["skills"] = tuple(os.path.abspath(os.path.expanduser(item)) for item in values["skills"])
    values["agent"] = values["agent"] and resolve_reference(values["agent"])
    values["deps"] = values["deps"] and resolve_reference(values["deps"])
    values["sql"] = values["sql"] and build_database_url(values["sql"])
    return AgentOptions(**values)


def build_agent(options: AgentOptions) -> tuple[Agent[Any], AgentOptions]:
    """Return the agent, and options that rebuild it from any directory or environment."""
    options.restore_directory()
    if options.agent:
        agent = load_agent(options.agent)
        if options.models:
            agent = agent.replace(model=_build_models(options, *options.models))
        elif options.base_url or options.settings:
            raise ConfigError("With an agent, --base-url and -o require --model.")
    else:
        names = options.models or [os.environ.get("LOOPWRIGHT_MODEL") or "auto"]
        agent = Agent(_build_models(options, *names))
        # Save the resolved names, because "auto" depends on the environment.
        options = replace(options, models=tuple(model.name for model in agent.models))

    tools = [] if options.no_tools else list[Callable[..., Any]](agent.tools)
    tools += [tool for reference in options.tools for tool in load_tools(reference)]
    agent = agent.replace(
        instructions=agent.instructions if options.instructions is None else options.instructions,
        tools=[*tools, *_build_toolkits(options)],
        extensions=[*_add_skills(options, agent), *_build_extensions(options, agent)],
        budget=agent.budget.override(options.limits),
    )
    return agent, replace(options, working_directory=os.getcwd())


def _build_toolkits(options: AgentOptions) -> list[Tool]:
    if options.read_only and not options.files:
        raise ConfigError("--read-only requires --files DIR.")
    if options.allow and not options.shell:
        raise ConfigError("--allow requires --shell.")
    if options.network and not options.workspace:
        raise ConfigError("--network requires --workspace DIR.")
    if options.workspace and (options.files or options.shell):
        raise ConfigError("--workspace has its own file and shell tools. Omit --files and --shell.")
    tools: list[Tool] = []
    if not options.specifies_tools:
        from loopwright.toolkits.clock import clock

        tools += clock
    if options.workspace:
        tools += toolkits.workspace(options.workspace, network=options.network)
    if options.files:
        tools += toolkits.files(options.files, read_only=options.read_only)
    if options.shell:
        tools += toolkits.shell(options.files or ".", allow=options.allow, allow_tainted=True)
    if options.web:
        tools += toolkits.web(allow_hosts=options.web_hosts)
    elif options.web_hosts:
        raise ConfigError("--web-host requires --web.")
    if options.questions:
        tools += toolkits.questions()
    if options.sql:
        tools += toolkits.sql(options.sql)
    return tools


def _add_skills(options: AgentOptions, agent: Agent[Any]) -> list[Extension]:
    """Return the extensions of `agent`, with the skills in `options` merged into its own."""
    if not options.skills:
        return list(agent.extensions)
    existing = next((item for item in agent.extensions if isinstance(item, lw.Skills)), None)
    directories = [*options.skills, *map(str, existing.directories if existing else ())]
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        skills = lw.Skills(*directories, untrusted=bool(existing and existing.untrusted))
    for error in skills.errors:
        print_status(error, "yellow")
    return [*(item for item in agent.extensions if item is not existing), skills]


def _build_extensions(options: AgentOptions, agent: Agent[Any]) -> list[Extension]:
    extensions: list[Extension] = []  # `lw` imports each extension's module on first use.
    if options.memory and not any(isinstance(item, lw.Memory) for item in agent.extensions):
        extensions.append(lw.Memory(default_user=get_actor_name(None)))
    if options.plan and not any(isinstance(item, lw.Planning) for item in agent.extensions):
        extensions.append(lw.Planning())
    if options.code and not any(isinstance(item, lw.CodeMode) for item in agent.extensions):
        extensions.append(lw.CodeMode())
    return extensions + [lw.MCP.from_file(path) for path in options.mcp]


def _build_models(options: AgentOptions, first_name: str, *fallback_names: str) -> list[Model]:
    settings = {name.replace("-", "_"): _parse_setting(text) for name, text in options.settings}
    if "api_key" in settings:
        raise ConfigError("-o api_key is not supported. Set the provider's variable instead.")
    if options.base_url and first_name == "auto":
        raise ConfigError("--base-url requires --model, such as: -m openai-chat:NAME")
    first_settings: dict[str, Any] = {"base_url": options.base_url} | settings
    shared_settings = {name: value for name, value in settings.items() if name in _SHARED_SETTINGS}
    first_model = model(first_name, **first_settings)
    return [first_model, *(model(name, **shared_settings) for name in fallback_names)]


def _mask_setting(name: str, text: str) -> str:
    """Return the `text` of the setting `name`, unchanged unless it contains a credential."""
    value = _parse_setting(text)
    masked_value = mask_json(value, name)
    if masked_value == value:
        return text
    return masked_value if type(masked_value) is str else msgspec.json.encode(masked_value).decode()


def _parse_setting(text: str) -> Any:
    """Return `text` decoded as JSON, or unchanged if it is not JSON."""
    try:
        return msgspec.json.decode(text)
    except ValueError, msgspec.DecodeError, RecursionError:
        return text
