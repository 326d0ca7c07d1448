"""Resumable batches of prompts. After an interruption, a rerun executes only unfinished tasks.

There is no progress file. Each task's session and key are derived from the batch's name and the
task's content, so the journal shows which tasks are finished.
"""

import asyncio
import contextlib
import hashlib
import logging
import os
import time
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterable, Iterator
from functools import partial
from itertools import chain, islice
from typing import Any, Literal, Protocol, cast

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from loopwright.agent import Agent
from loopwright.budget import Budget
from loopwright.changes.batches import check_batch_agent
from loopwright.errors import (
    ConfigError,
    Error,
    MissingExtra,
    StoreError,
    check_count,
    check_flags,
    check_iterable,
    check_type,
)
from loopwright.journal.names import check_name
from loopwright.messages import Pending, Usage, clean
from loopwright.models.errors import ModelError
from loopwright.result import Halted, Result

log = logging.getLogger("loopwright")

SESSION_PREFIX = "batch_"


class BatchRunner(Protocol):
    """An `Agent` or a `Fleet`."""

    async def run(
        self, prompt: str, *, session: str, user: str | None, key: str, budget: Budget | None
    ) -> Result[Any]: ...


class Task(Struct, frozen=True):
    """The `prompt`, `id` and `user` on `line` of a batch file, and the `session` that runs it."""

    line: int
    session: str
    prompt: str
    id: str | int | None = None
    user: str | None = None


class Outcome(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The `status` of the task with `id` on input `line`, with its `output` or `pending` calls.

    `steps`, `usage` and `cost` are the totals of its run in `session`. `reason` is the reason of a
    halt, or the class name of an exception. `error` is the message, unless the exception is not
    loopwright's, because it could then quote a secret. `earlier` is true if the answer was stored
    before this batch started, and so cost nothing.

    `line` counts from 1, and is the position of a plain prompt. The totals cover all reruns. `cost`
    is in USD, or None if a price is unknown.
    """

    line: int | None = None
    id: str | int | None = None
    status: Literal["done", "paused", "halted", "failed", "invalid"]
    output: Any = msgspec.UNSET
    pending: tuple[Pending, ...] = ()
    reason: str = ""
    error: str = ""
    session: str | None = None
    steps: int | None = None
    usage: dict[str, int] | None = None
    cost: float | msgspec.UnsetType | None = msgspec.UNSET
    earlier: bool = False


def summarize_usage(usage: Usage) -> dict[str, int]:
    """Return the token counts of `usage` as they appear in JSON output."""
    return {
        "input_tokens": usage.input_tokens,
        "cached_tokens": usage.cache_read,
        "output_tokens": usage.output_tokens,
    }


def build_outcome(result_or_error: Result[Any] | Exception, session: str) -> Outcome:
    """Return the outcome of the run on `session` that returned or raised `result_or_error`."""
    match result_or_error:
        case Result() as result:
            return Outcome(
                status="done" if result.done else "paused",
                output=result.output if result.done else msgspec.UNSET,
                pending=tuple(result.pending),
                session=session,
                steps=result.steps,
                usage=summarize_usage(result.usage),
                cost=result.cost and round(result.cost, 9),
            )
        case Halted(result=partial_result, reason=reason, message=message):
            outcome = build_outcome(partial_result, session)
            return replace(outcome, status="halted", reason=reason, error=message)
        case error:
            name = type(error).__name__
            # Only loopwright's messages are known to contain no secret.
            text = str(error) if isinstance(error, Error) else f"The agent's code raised {name}."
            return Outcome(status="failed", reason=name, error=text, session=session)


class _TaskFields(Struct):
    prompt: str
    id: str | int | None = None
    user: str | int | None = None


def read_tasks(lines: Iterable[str], name: str) -> list[Task | Outcome]:
    """Return a task or an `invalid` outcome for each of the JSON `lines` of the batch `name`.

    Blank lines are skipped. A task is identified by its prompt, id and user, and by the number of
    equal tasks before it. So lines can be added, removed and reordered between runs.

    Fields other than `prompt`, `id` and `user` are ignored.
    """
    check_type("name", name, str, "a string")
    check_iterable("lines", lines, "an open file or a list of JSON strings")
    tasks: list[Task | Outcome] = []
    occurrence_counts = Counter[bytes]()
    for line_number, text in enumerate(lines, 1):
        check_type(f"Line {line_number} of lines", text, str, "a JSON string")
        if not (text := text.lstrip("\ufeff").strip()):
            continue
        try:
            line = _parse_line(text)
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            message = f'{str(error).rstrip(".")}. Each line must be like {{"prompt": "..."}}.'
            tasks.append(Outcome(line=line_number, status="invalid", error=message))
            continue
        tasks.append(_build_task(name, line_number, line, occurrence_counts))
    return tasks


def _build_task(
    name: str, line_number: int, fields: _TaskFields, occurrence_counts: Counter[bytes]
) -> Task:
    """Return the task with `fields` on `line_number` of `name`. Update `occurrence_counts`."""
    user = None if fields.user in (None, "") else str(fields.user)
    identity = msgspec.json.encode([name, fields.prompt, fields.id, user])
    occurrence_counts[identity] += 1
    digest = hashlib.sha256(b"%s %d" % (identity, occurrence_counts[identity])).hexdigest()
    return Task(line_number, SESSION_PREFIX + digest[:20], fields.prompt, fields.id, user)


def _convert_prompts(
    tasks: Iterable[str | Task | Outcome], name: str, user: str | None
) -> Iterator[Task | Outcome]:
    """Yield `tasks`, with each string converted to a task of `user` in the batch `name`."""
    occurrence_counts = Counter[bytes]()
    for line_number, task in enumerate(tasks, 1):
        check_type("Each of tasks", task, str | Task | Outcome, "a prompt or from read_tasks")
        if not isinstance(task, str):
            yield task
        elif task.strip():
            fields = _TaskFields(clean(task), user=user)
            yield _build_task(name, line_number, fields, occurrence_counts)
        else:
            yield Outcome(line=line_number, status="invalid", error="The prompt is empty.")


def _parse_line(text: str) -> _TaskFields:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"The text is not UTF-8 at column {error.start + 1}") from None
    items = msgspec.json.decode(text, type=dict[str, Any]).items()
    # "User" must not be ignored: the task would run as another user.
    line = msgspec.convert({key.strip().lower(): value for key, value in items}, _TaskFields)
    if not line.prompt.strip():
        raise ValueError("The prompt is empty")
    check_name("user", str(line.user) if line.user else None)
    return line


async def run_batch(
    runner: BatchRunner,
    tasks: Iterable[str | Task | Outcome],
    *,
    name: str | None = None,
    concurrency: int = 8,
    budget: Budget | None = None,
    user: str | None = None,
    deps: Any = None,
    allow_changed_agent: bool = False,
) -> AsyncGenerator[Outcome]:
    """Yield the outcome of each task when it ends. Closing the iterator cancels running tasks.

    After an error that every task would get, such as a missing key, no more tasks start, and the
    error is raised once the running ones have ended.

    Args:
        runner: An `Agent` or a `Fleet`. Any other object with their `run` method is accepted too.
        tasks: Prompts, or the result of `read_tasks`.
        name: Identifies a batch of prompts, so that a rerun resumes it. None starts a new batch.
        concurrency: The maximum number of running tasks.
        budget: The limits of each run.
        user: The user of the tasks that name none. If it changes in a rerun, plain prompts run
            again, and tasks from `read_tasks` that have already started fail.
        deps: The `deps` of each run. A `Fleet` takes none, because its workers create them. They
            are not part of a task's identity, so use another `name` to get new answers for other
            `deps`.
        allow_changed_agent: Whether to yield the answers of a batch that another agent finished,
            instead of raising `ConfigError`.

    Changed agents:
        The agent is compared as in an evaluation, without limits and `deps`. Except on a fleet,
        that loads its instructions and tools again, so instructions that include the current date
        count as changed on the next day. If tasks are left, a changed agent runs them with a
        warning. If every task is done, `ConfigError` is raised unless `allow_changed_agent` is
        true.
    """
    check_flags(allow_changed_agent=allow_changed_agent)
    check_count("concurrency", concurrency)
    check_iterable("tasks", tasks, "a list of prompts or the result of read_tasks")
    check_type("name", name, str | None, "a string")
    check_type("budget", budget, Budget | None, "a Budget")
    check_name("user", user or None)
    if not callable(getattr(runner, "run", None)):
        raise ConfigError(f"runner must be an Agent or a Fleet, got {type(runner).__name__}.")
    # A runner need not have the parameter, unless the caller uses it.
    run_prompt = runner.run if deps is None else partial(cast(Any, runner).run, deps=deps)
    start_time = time.time()

    async def run_task(task: Task | Outcome) -> Outcome:
        if isinstance(task, Outcome):
            return task
        session, task_user = task.session, task.user or user
        try:
            result = await run_prompt(
                task.prompt, session=session, user=task_user, key=SESSION_PREFIX, budget=budget
            )
        except Exception as error:
            if is_fatal_error(error, runner):
                raise
            return replace(build_outcome(error, session), line=task.line, id=task.id)
        final_messages = result.new_messages[-1:] if result.done else []
        earlier = any(0 < answer.at < start_time - 0.001 for answer in final_messages)
        return replace(build_outcome(result, session), line=task.line, id=task.id, earlier=earlier)

    agent = runner if isinstance(runner, Agent) else getattr(runner, "agent", None)
    first_tasks = list(islice(task_iterator := iter(tasks), 1))
    tasks = chain(first_tasks, task_iterator)
    is_new_batch = name is None and all(isinstance(task, str) for task in first_tasks)
    queued_tasks = _convert_prompts(tasks, os.urandom(16).hex() if name is None else name, user)
    if isinstance(agent, Agent) and not (allow_changed_agent or is_new_batch):
        task_list = list(queued_tasks)
        queued_tasks = iter(task_list)
        sessions = [task.session for task in task_list if isinstance(task, Task)]
        if warning := await check_batch_agent(
            agent, sessions, deps, is_remote=agent is not runner, option="allow_changed_agent=True"
        ):
            log.warning(warning)
    outcomes = map_concurrently(run_task, queued_tasks, concurrency)
    async with contextlib.aclosing(outcomes):
        async for outcome in outcomes:
            yield outcome


async def map_concurrently[T, R](
    function: Callable[[T], Coroutine[Any, Any, R]], items: Iterable[T], concurrency: int
) -> AsyncGenerator[R]:
    """Yield `function(item)` for each of `items` as it ends, running `concurrency` at a time.

    After an exception no more calls start, and it is raised once the running ones have ended.
    """
    queued_items, errors = iter(items), list[Exception]()
    running_tasks: set[asyncio.Task[R]] = set()
    finished_tasks: asyncio.Queue[asyncio.Task[R]] = asyncio.Queue()

    async def call_function(item: T) -> R:
        try:
            return await function(item)
        except Exception as error:
            errors.append(error)
            raise

    try:
        while True:
            for item in islice(queued_items, 0 if errors else concurrency - len(running_tasks)):
                running_tasks.add(started_task := asyncio.create_task(call_function(item)))
                started_task.add_done_callback(finished_tasks.put_nowait)
            if not running_tasks:
                break
            running_tasks.remove(finished_task := await finished_tasks.get())
            if not isinstance(finished_task.exception(), Exception):
                yield finished_task.result()
    finally:
        for unfinished_task in running_tasks:
            unfinished_task.cancel()
        await asyncio.gather(*running_tasks, return_exceptions=True)
    if errors:
        raise errors[0]


def is_fatal_error(error: Exception, runner: BatchRunner) -> bool:
    """Return whether every task of `runner` would get `error`."""
    if isinstance(error, AssertionError):  # Under a `ScriptedModel`, it must propagate to the test.
        models = getattr(runner, "models", ())
        return any(getattr(model, "raises_assertions", False) for model in models)
    if isinstance(error, ModelError):
        # With no status, no request was sent: there is no key, or no such model file.
        is_unsent = error.status is None and not (error.retryable or error.billed)
        return error.kind == "other" and (is_unsent or error.status in (401, 402, 404))
    return isinstance(error, StoreError | MissingExtra)
