"""`loopwright serve`, `ui`, `mcp` and `worker`."""

import asyncio
import functools
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from datetime import timedelta
from typing import Any
from urllib.parse import quote

import click

from loopwright import threads
from loopwright.agent import Agent
from loopwright.cli.loader import load_agent, load_request_factory, open_deps
from loopwright.cli.options import (
    Decorator,
    combine_decorators,
    deps_option,
    repeatable_option,
    select_store,
    start_tracing,
    store_option,
)
from loopwright.cli.terminal import print_status
from loopwright.errors import ConfigError
from loopwright.store import Store

_SECONDS_RANGE = click.FloatRange(0, 10**9)

_option_with_default = functools.partial(click.option, show_default=True)
_add_agent_argument = combine_decorators(
    click.argument("reference", metavar="FILE.py:AGENT"), store_option, deps_option
)
_add_network_options = combine_decorators(
    _option_with_default("--host", default="127.0.0.1", help="The address to bind."),
    _option_with_default(
        "--port", type=click.IntRange(0, 65535), default=8765, help="0 selects a free port."
    ),
    repeatable_option(
        "--allow-host", "hosts", metavar="NAME", help="Also accept this Host header."
    ),
    repeatable_option("--allow-origin", "origins", metavar="URL", help="Allow this CORS origin."),
)


def _add_capacity_options(default_max_runs: int, work_unit: str) -> Decorator:
    return combine_decorators(
        _option_with_default(
            "--max-runs",
            type=click.IntRange(1),
            default=default_max_runs,
            help="The maximum number of concurrent runs in this process.",
        ),
        _option_with_default(
            "--grace",
            type=_SECONDS_RANGE,
            metavar="SECONDS",
            default=25.0,
            help=f"The shutdown timeout for {work_unit} in progress.",
        ),
    )


def _load_served_agent(reference: str, store: str | None) -> Agent[Any]:
    agent = load_agent(reference)
    return agent.replace(store=select_store(store, agent))


def _add_default_store(factory: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Return `factory`, with the default store for each agent whose own is in memory."""
    default_store = select_store(None)

    async def get_agent(request: Any) -> Any:
        agent = await threads.call(factory, request)
        is_in_memory = isinstance(agent, Agent) and not agent.store.database.durable
        return agent.replace(store=default_store) if is_in_memory else agent

    return get_agent


@click.command("serve")
@_add_agent_argument
@_add_network_options
@_add_capacity_options(1000, "runs")
@click.option("--fleet", is_flag=True, help="Submit runs to Temporal workers.")
@click.option("--open", "open_browser", is_flag=True, help="Open the page in a browser.")
def serve_agent(
    reference: str, store: str | None, deps: str | None, fleet: bool, **settings: Any
) -> None:
    """Serve an agent over HTTP, with the web page.

    AGENT may be a function that takes each request and returns its agent.

    Clients need the token in LOOPWRIGHT_TOKEN. If it is not set, a token is generated and printed.

    --deps is evaluated once, for all requests. A second Ctrl-C ends the --grace period.
    """
    if fleet and deps:
        raise ConfigError("With --fleet, pass --deps to the workers instead.")
    agent: Any
    start_tracing()
    if not (factory := load_request_factory(reference)):
        agent = _load_served_agent(reference, store)
    elif fleet:
        raise ConfigError(f"--fleet needs one agent, but {reference} returns one per request.")
    elif store:
        agent, settings["store"] = factory, select_store(store)
    else:
        agent = _add_default_store(factory)

    async def run_server() -> None:
        async with open_deps(deps) as shared_deps:
            if fleet:
                from loopwright.temporal import Fleet

                settings["fleet"] = await Fleet.connect(agent)
            elif deps:
                settings["deps"] = lambda request: shared_deps
            await _serve_http(agent, **settings)

    asyncio.run(run_server())


@click.command("ui")
@store_option
@_add_network_options
@click.option("--open/--no-open", "open_browser", default=None, help="Default: open if on a TTY.")
def serve_ui(store: str | None, open_browser: bool | None, **settings: Any) -> None:
    """Open the web page for a store: runs, pending calls and spend.

    Decisions are recorded and applied by the next resume. To also run an agent, use `serve`.

    The inbox loads 25 sessions at a time. A card shows the call's default values, and stays after a
    decision to show who decided and the result. While one call runs, the session's other calls can
    be decided only once it pauses again. Remembered approvals are also at `#/approvals/SESSION`.

    The Edit form uses the schemas of a served agent's own tools. For any other call it follows the
    types of the current arguments, and "Edit as JSON" can add more. With `ui`, an edit is validated
    only when the run resumes.

    The timeline omits pauses, and each row links to the transcript. A result opens at its first
    4,000 characters. Imported history is one collapsed entry, rewound turns stay visible, and a
    call that was kept pending appears again as a later step once it is decided. Messages from other
    clients appear within two seconds.

    Spend charts tokens if nothing has a price. Only an operator without a tenant sees Evaluations.
    The theme follows the system until you change it.
    On a narrow screen, the transcript and the timeline are tabs.
    """
    open_browser = sys.stderr.isatty() if open_browser is None else open_browser
    asyncio.run(_serve_http(select_store(store), open_browser=open_browser, **settings))


async def _serve_http(
    target: Agent[Any] | Callable[[Any], Any] | Store,
    *,
    host: str,
    port: int,
    hosts: tuple[str, ...],
    open_browser: bool,
    **settings: Any,
) -> None:
    import secrets
    import webbrowser

    from loopwright.server import app
    from loopwright.server.uvicorn_server import DrainingServer, bind_socket

    configured_token = os.environ.get("LOOPWRIGHT_TOKEN", "").strip()
    token = configured_token or secrets.token_urlsafe(24)
    hostname = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    application = app(target, token=token, hosts=[hostname, *hosts], **settings)
    store: Store | None
    match target:
        case Agent():
            name, store = target.name, target.store
        case Store():
            name, store = "the store", target
        case _:
            name, store = "an agent per request", settings.get("store")
    if store:
        await store.sessions(limit=1)  # Fail at start-up if the store cannot be opened.
    with bind_socket(host, port) as listener:
        url_host = f"[{hostname}]" if ":" in hostname else hostname
        url = f"http://{url_host}:{listener.getsockname()[1]}/"
        login_url = f"{url}#token={quote(token, safe='')}"
        print_status(f"Serving {name} at {url if configured_token else login_url}", "bold")
        token_notice = "The token is LOOPWRIGHT_TOKEN." if configured_token else f"Token: {token}"
        print_status(token_notice, "dim")
        if open_browser:
            threading.Thread(target=webbrowser.open, args=[login_url], daemon=True).start()
        await DrainingServer(application).serve([listener])


@click.command("mcp")
@_add_agent_argument
@_option_with_default("--user", default="mcp", help="The owner of the sessions.")
@click.option("--approvals", is_flag=True, help="Let the client's user approve, by elicitation.")
def serve_mcp(
    reference: str, store: str | None, deps: str | None, user: str, approvals: bool
) -> None:
    """Serve an agent as an MCP server, on standard input and output."""
    from loopwright.extensions.mcp.server import mcp_server

    start_tracing()
    agent = _load_served_agent(reference, store)

    async def run_server() -> None:
        async with open_deps(deps) as shared_deps:
            server = mcp_server(agent, user=user, deps=shared_deps, approvals=approvals)
            await server.run_stdio_async()

    asyncio.run(run_server())


@click.command("worker")
@_add_agent_argument
@click.option(
    "--task-queue", metavar="NAME", help="Defaults to LOOPWRIGHT_TASK_QUEUE, or loopwright-AGENT."
)
@_add_capacity_options(200, "steps")
@click.option(
    "--approval-timeout",
    type=_SECONDS_RANGE,
    metavar="SECONDS",
    help="Deny a call that has been pending for this long.",
)
@repeatable_option(
    "--previous-name",
    "previous_names",
    metavar="NAME",
    help="Take over the unfinished jobs of this earlier agent name. Repeatable.",
)
def start_worker(**settings: Any) -> None:
    """Run an agent as a Temporal worker, on a Postgres store.

    The connection is configured by TEMPORAL_ADDRESS, TEMPORAL_NAMESPACE, TEMPORAL_API_KEY,
    TEMPORAL_TLS_* or a profile in temporal.toml.

    On SIGTERM or Ctrl-C, each run finishes its current step and moves to another worker.
    """
    asyncio.run(_run_worker(**settings))


async def _run_worker(
    reference: str,
    store: str | None,
    deps: str | None,
    task_queue: str | None,
    max_runs: int,
    approval_timeout: float | None,
    grace: float,
    previous_names: tuple[str, ...],
) -> None:
    from loopwright.temporal import AgentPlugin, FleetError, connect, get_default_task_queue

    from temporalio.worker import Worker  # isort: skip  # The import above raises MissingExtra.

    start_tracing()
    agent = load_agent(reference)
    if store:
        agent = agent.replace(store=select_store(store))
    task_queue = task_queue or get_default_task_queue(agent)
    async with open_deps(deps) as shared_deps:
        plugin = AgentPlugin(
            agent,
            deps=(lambda session, user: shared_deps) if deps else None,
            approval_timeout=None if approval_timeout is None else timedelta(0, approval_timeout),
            grace=timedelta(seconds=grace),
            previous_names=previous_names,
        )
        await agent.store.sessions(limit=1)  # Fail at start-up if the store cannot be opened.
        worker = Worker(
            await connect(),
            task_queue=task_queue,
            plugins=[plugin],
            max_concurrent_activities=max_runs,
            max_heartbeat_throttle_interval=timedelta(seconds=4),
            # How long a workflow waits for its previous worker, which may have crashed.
            sticky_queue_schedule_to_start_timeout=timedelta(seconds=3),
        )
        logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
        try:
            await _run_until_signal(worker, f"Running {agent.name} on the task queue {task_queue}.")
        except RuntimeError as error:
            reason = str(error).partition(": Status {")[0]  # Omit the dump of the gRPC response.
            raise FleetError(f"The worker stopped. {reason}.") from error


async def _run_until_signal(worker: AbstractAsyncContextManager[Any], start_message: str) -> None:
    loop, shutdown_requested = asyncio.get_running_loop(), asyncio.Event()

    def request_shutdown(*_: object) -> None:
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signal_number, signal.SIG_DFL)
        loop.call_soon_threadsafe(shutdown_requested.set)

    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, request_shutdown)
    async with worker:
        print_status(start_message, "bold")
        await shutdown_requested.wait()
        print_status("Finishing the steps in progress. Send the signal again to stop immediately.")
