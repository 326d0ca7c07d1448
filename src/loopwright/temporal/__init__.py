"""Runs an agent on a fleet of Temporal workers, with its journal in Postgres.

A client stores a job and signals the session's workflow. The workflow's activity reads the store,
then starts, resumes or waits as the journal requires. No message content reaches Temporal.

Data in Temporal:
    A session with work has one workflow. Its history holds the agent's name, the session id,
    timers, and the class names of retried errors, and continues as new when it is long. Prompts,
    outputs, arguments, users, keys and error texts stay in Postgres, so Temporal's size limits do
    not apply to them. Retries after a busy session or a store outage are marked benign. An
    unexpected exception counts in Temporal's failure metrics.

Queued prompts:
    Input guardrails run on the worker. Until then, the unmodified prompt and its `history` are in
    the table `lw_jobs`. The row is deleted before the first step, or when the run is blocked or
    cancelled, or its user is deleted. It can outlive that in Postgres's log and backups.

Upgrades:
    The workflow only runs one activity and waits, so changes to loopwright's loop or to the agent
    do not affect its replay. Older workers ignore `history` and `keep_pending`, so
    upgrade every worker before a client passes either.
"""

from loopwright.errors import extra
from loopwright.runtime.outcome import RunFailed

with extra("temporal"):
    from loopwright.temporal.client import Fleet
    from loopwright.temporal.connection import FleetError, connect, get_default_task_queue
    from loopwright.temporal.worker import AgentPlugin

__all__ = ["AgentPlugin", "Fleet", "FleetError", "RunFailed", "connect", "get_default_task_queue"]
