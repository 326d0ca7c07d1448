"""The ASGI application and the web page's static files."""

import contextlib
import hashlib
import os
from collections.abc import AsyncIterator, Callable, Sequence
from functools import cache
from importlib.resources import files
from pathlib import Path, PurePath
from typing import Any, cast

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from loopwright.agent import Agent
from loopwright.errors import (
    ConfigError,
    Error,
    check_count,
    check_seconds,
    check_type,
    parse_strings,
)
from loopwright.server import auth
from loopwright.server.errors import RequestError, build_error_response
from loopwright.server.openapi import build_openapi_document
from loopwright.server.routes import OPERATIONS, build_response, build_route
from loopwright.server.runner import Runner
from loopwright.server.schemas import HealthStatus
from loopwright.server.service import AgentFactory, DepsFactory, FleetSource, Service
from loopwright.store import Store, open_store
from loopwright.threads import in_thread

_MEDIA_TYPES = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}


class App(Starlette):
    """Serves `service` with Starlette `options`, and drains runs for `grace` seconds at exit.

    `app` returns it. It also works without ASGI lifespan events.
    """

    def __init__(self, service: Service, grace: float, **options: Any) -> None:
        super().__init__(lifespan=self.lifespan, **options)
        self._service = service
        self._grace = grace

    async def shut_down(self, grace: float | None = None) -> None:
        """Reject new runs, wait up to `grace` seconds for active runs, and close all streams."""
        check_seconds("grace", grace := self._grace if grace is None else grace, allow_zero=True)
        await self._service.shut_down(grace)

    @contextlib.asynccontextmanager
    async def lifespan(self, _: object = None) -> AsyncIterator[None]:
        """Call `shut_down` on exit. Pass it to a parent app: `FastAPI(lifespan=api.lifespan)`."""
        self._service.is_draining = self._service.is_closed = False
        try:
            yield
        finally:
            await self.shut_down()


def app(
    agent_or_store: Agent[Any] | AgentFactory | Store,
    *,
    store: str | Path | Store | None = None,
    token: str | None = None,
    authenticate: auth.Authenticator | None = None,
    deps: DepsFactory | None = None,
    fleet: FleetSource | None = None,
    hosts: Sequence[str] = (),
    origins: Sequence[str] = (),
    max_runs: int = 1000,
    max_body: int = 10 * 2**20,
    grace: float = 25.0,
    max_subscribers: int | None = None,
    max_unnamed_sessions: int = 5000,
    heartbeat_interval: float = 15.0,
    send_timeout: float = 120.0,
) -> App:
    """Create an ASGI application with the JSON API, the AG-UI endpoint and the web page.

    **Hooks.** `authenticate`, `deps` and a function that returns the agent may be async. For the
    last two, `request.state` has `identity` (the caller), `tenant`, `session` and `user` (the
    session's owner). A session's agent must keep its `name`. The function is also called to read a
    session, and with `session=None` for `/api/about`. Without `store`, the first request calls it
    to find the store, and an agent with another store causes a 503.

    **In-memory stores.** Named, continued and paused sessions are kept until the process ends.
    Other sessions and their idempotency keys are evicted beyond `max_unnamed_sessions`, and are
    then a 404.

    **Fleets.** Pass `fleet=partial(Fleet.connect, agent)`. The server then only reads the store,
    `deps` is not allowed, and `max_runs` sets only the default of `max_subscribers`. Until a worker
    starts a new session's first run, its owner or an operator can stream it, cancel it and send it
    messages, and other requests get a 404. If Temporal is unreachable, a request gets a 503, and
    its prompt stays queued only if it has an `Idempotency-Key`.

    **Shutdown.** Under an ASGI server other than `loopwright serve`, open requests finish before
    `grace` starts.

    Args:
        agent_or_store: The agent to run, a function that returns the agent for a request, or a
            store to serve without an agent.
        store: Replaces the store of each agent that the function returns. Without it, those
            agents must share one store.
        token: A bearer token with operator access. Defaults to the variable LOOPWRIGHT_TOKEN.
        authenticate: Replaces `token`. Returns a request's user id, an `Identity`, or None.
        deps: Returns the `deps` of the run that a request starts or resumes.
        fleet: A `Fleet` that executes the runs, or an async function that returns one.
        hosts: The allowed `Host` names in addition to loopback. `*` is a wildcard.
        origins: The allowed CORS origins, such as `https://app.example.com`.
        max_runs: The maximum number of concurrent runs in this process. One more gets a 429.
        max_body: The maximum size of a request body, in bytes. A larger one gets a 413.
        grace: The time in seconds that active runs have to finish at shutdown.
        max_subscribers: The maximum number of requests that stream or wait for a run. Defaults
            to five times `max_runs`, and at least 1,000. One more gets a 429.
        max_unnamed_sessions: The number of sessions with generated ids kept in an in-memory store.
        heartbeat_interval: The time in seconds between heartbeats on an idle stream.
        send_timeout: The time in seconds after which a stream that is not read is closed.
    """
    expected = "an Agent or a Store, or a function of the request that returns an Agent"
    check_type("agent_or_store", agent_or_store, Agent | Store | Callable, expected)
    get_agent = agent_or_store if callable(agent_or_store) else None
    if store is not None and not get_agent:
        raise ConfigError("store= needs a function that returns agents. Use Agent(store=).")
    if fleet and get_agent:
        raise ConfigError("fleet= needs one Agent, not a function, because its workers run one.")
    check_type("token", token, str | None, "a string")
    check_type("authenticate", authenticate, Callable | None, "a function of the request")
    check_type("deps", deps, Callable | None, "a function of the request")
    check_type("fleet", fleet, Runner | Callable | None, "a Fleet, or a function that returns one")
    check_count("max_runs", max_runs, 0)
    if max_subscribers is None:
        max_subscribers = max(5 * max_runs, 1000)
    check_count("max_subscribers", max_subscribers, 0)
    check_count("max_body", max_body, 0)
    check_count("max_unnamed_sessions", max_unnamed_sessions, 0)
    check_seconds("grace", grace, allow_zero=True)
    check_seconds("heartbeat_interval", heartbeat_interval)
    check_seconds("send_timeout", send_timeout)
    if token and authenticate:
        raise ConfigError("Pass token= or authenticate=, not both.")
    if authenticate is None:
        if not (token := (token or os.environ.get("LOOPWRIGHT_TOKEN", "")).strip()):
            raise ConfigError("Pass token= or authenticate=, or set LOOPWRIGHT_TOKEN.")
        authenticate = auth.create_bearer_authenticator(token)
    hosts, origins = parse_strings("hosts", hosts), parse_strings("origins", origins)
    if "*" in origins:
        raise ConfigError("origins cannot contain '*', which would allow CSRF. List each origin.")
    if fleet and deps:
        raise ConfigError("deps= cannot be combined with fleet=. Pass deps to the workers.")
    origins = [origin.rstrip("/").lower() for origin in origins]
    agent = agent_or_store if isinstance(agent_or_store, Agent) else None
    source = agent.store if agent else store if get_agent else agent_or_store
    shared_store = None if source is None else open_store(cast(Store, source))
    limits = max_runs, max_subscribers, max_unnamed_sessions, heartbeat_interval, send_timeout
    service = Service(shared_store, agent, get_agent, deps, fleet, *limits)

    async def check_health(request: Request) -> Response:
        try:
            service.check_not_draining()
            if service.store:
                await service.store.sessions(limit=1)
        except Error as error:
            return build_error_response(error)
        return build_response(HealthStatus("ok"))

    routes = [
        *(build_route(operation, service, authenticate) for operation in OPERATIONS),
        Route("/health", check_health),
        Route("/openapi.json", _serve_openapi),
        Route("/", _serve_index),
        Route("/static/{version}/{name}", _serve_static_file),
    ]
    middleware = [
        Middleware(auth.SecurityMiddleware, hosts=(*auth.LOOPBACK_HOSTS, *hosts), origins=origins),
        Middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            allow_credentials=True,
            expose_headers=["Loopwright-Session"],
        ),
        Middleware(RequestBodyLimitMiddleware, max_body_size=max_body),
    ]
    handlers = {HTTPException: _handle_http_exception}
    return App(service, grace, routes=routes, middleware=middleware, exception_handlers=handlers)


async def _handle_http_exception(request: Request, error: HTTPException) -> Response:
    response = build_error_response(RequestError(error.status_code, "http", str(error.detail)))
    response.headers.update(error.headers or {})
    return response


async def _serve_openapi(request: Request) -> Response:
    servers = [{"url": request.scope.get("root_path") or "/"}]
    return build_response(await in_thread(build_openapi_document) | {"servers": servers})


@cache
def _load_static_files() -> tuple[str, dict[str, bytes]]:
    """Return a digest of all static files, for cache-busting URLs, and their contents by name."""
    directory = files(__package__) / "static"
    contents = {file.name: file.read_bytes() for file in sorted(directory.iterdir(), key=str)}
    return hashlib.sha256(b"".join(contents.values())).hexdigest()[:12], contents


async def _serve_index(request: Request) -> Response:
    version, contents = await in_thread(_load_static_files)
    html = contents["index.html"].decode().replace('"static/', f'"static/{version}/')
    return HTMLResponse(html, headers={"Cache-Control": "no-cache"})


async def _serve_static_file(request: Request) -> Response:
    version, contents = await in_thread(_load_static_files)
    name = request.path_params["name"]
    media_type = _MEDIA_TYPES.get(PurePath(name).suffix)
    if not (media_type and name in contents):
        raise HTTPException(404)
    # During a rolling upgrade, index.html may have come from a server with another version.
    is_current = request.path_params["version"] == version
    cache_control = "max-age=31536000, immutable" if is_current else "no-store"
    return Response(contents[name], headers={"Cache-Control": cache_control}, media_type=media_type)
