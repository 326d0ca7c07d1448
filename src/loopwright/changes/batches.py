"""The check that a finished batch is not presented as the work of a changed agent."""

import contextlib
import weakref
from collections.abc import Sequence
from typing import Any

from loopwright.agent import Agent
from loopwright.budget import Budget
from loopwright.changes.fingerprint import compute_fingerprint
from loopwright.changes.records import load_records, save_records
from loopwright.changes.setups import describe_setup_change
from loopwright.errors import ConfigError, UnknownSession
from loopwright.threads import in_thread

# An agent keeps its first fingerprint, because running it mutates its caches and its tools' state.
_fingerprints = weakref.WeakKeyDictionary[Agent[Any], str]()


async def check_batch_agent(
    agent: Agent[Any], sessions: Sequence[str], deps: Any, *, is_remote: bool, option: str
) -> str | None:
    """Record that `agent` runs `sessions` with `deps`. Return a warning if it keeps old answers.

    Raise `ConfigError` if another agent has finished all of them, and name the `option` that skips
    this check. If `is_remote`, only the workers can load the agent's instructions and tools.
    """
    if agent not in _fingerprints:  # Limits do not change a finished answer.
        _fingerprints[agent] = await in_thread(compute_fingerprint, agent.replace(budget=Budget()))
    fingerprint, records = _fingerprints[agent], await load_records(agent.store, sessions)
    done_sessions, warning, detail = [], None, ""
    for session in records:
        with contextlib.suppress(UnknownSession):
            if (await agent.store.info(session)).status == "done":
                done_sessions.append(session)
    has_changed = any(records[session] != fingerprint for session in done_sessions)
    if done_sessions and not (has_changed or is_remote):
        change = await describe_setup_change(agent, done_sessions, deps)
        has_changed, detail = bool(change), f" {change}" if change else ""
    if has_changed and len(done_sessions) == len(set(sessions)):
        raise ConfigError(
            "The agent has changed since this batch finished, so its stored answers are not this "
            "agent's. Give the batch a new name (--name) to run every task again, side effects "
            f"included. Restore the agent or pass {option} to get the stored answers, or use an "
            f"evaluation to compare agents without side effects.{detail}"
        )
    if has_changed:
        noun = "result" if len(done_sessions) == 1 else "results"
        count = f"{len(done_sessions):,} {noun}"
        warning = f"The agent has changed. The batch keeps {count} from before.{detail}"
    await save_records(agent.store, dict.fromkeys(sessions, fingerprint))
    return warning
