"""Seeded random action sequences, checked against the first three guarantees on each store.

Set `LOOPWRIGHT_TEST_SEEDS` to a number to run that many seeds on each store.
"""

import asyncio
import dataclasses
import os
from collections import Counter

import pytest

import loopwright as lw
from tests.guarantees_application import (
    FAULTS,
    FORBIDDEN_PROMPT,
    UNTRUSTED_TEXT,
    Application,
    ProgramApplication,
)
from tests.support.stores import store_url  # noqa: F401

ACTION_COUNT = 25
SEEDS = {"memory": range(20), "sqlite": range(1000, 1012), "postgresql": range(2000, 2006)}
REQUIRED_COVERAGE = {
    "unapproved pay",
    "approved pay",
    "unapproved ship",
    "approved write in a tainted session",
    "unknown outcome",
    "a crash",
    "halt with reason usd",
    "halt with reason pool_usd",
}


class Scenario:
    """One user's conversation, driven by the actions that `seed` selects."""

    def __init__(self, seed, store, is_durable, application_class):
        self.application = application_class(seed)
        self.random = self.application.random
        self.store = store
        self.is_durable = is_durable
        self.user = self.session = self.application.name
        self.oracle = self.application.oracle
        self.log = self.oracle.log
        self.prompts = []
        self.has_crashed = False
        self.pending = []
        self.displayed_default_usd = {}

    async def run_actions(self):
        await self.send_prompt()
        for _ in range(ACTION_COUNT):
            self.pending = await self.store.pending(session=self.session)
            for pending in self.pending:
                self.displayed_default_usd.setdefault(pending.id, self.application.default_usd)
            weights = {
                self.decide_pending_call: 14 * bool(self.pending),
                self.send_prompt: 5,
                self.resume_session: 1,
                self.send_blocked_prompt: 1,
                self.reuse_key: 1,
                self.redeploy_application: 2,
                self.fork_session: 0.5,
                self.reimport_session: 0.5,
                self.cancel_session: 0.5,
            }
            [action] = self.random.choices(list(weights), list(weights.values()))
            self.log.append(action.__name__)
            await action()

    async def send_prompt(self):
        self.oracle.start_run(after_crash=self.has_crashed)
        self.prompts.append(prompt := f"Prompt {len(self.prompts)}")
        budget = self.random.choice([lw.Budget(), dataclasses.replace(lw.Budget(steps=3), steps=8)])
        await self.call_agent("run", prompt, session=self.session, key=prompt, budget=budget)

    async def send_blocked_prompt(self):
        has_crashed = self.has_crashed
        await self.call_agent("run", FORBIDDEN_PROMPT, session=self.session)
        self.has_crashed = has_crashed
        if await self.store.pending(session=self.session) != self.pending:
            self.oracle.add_violation("a blocked prompt changed the pending calls", self.pending)

    async def reuse_key(self):
        key = self.random.choice([self.prompts[-1], *self.prompts[-3:]])
        prompt = self.random.choice([key, key, "Another prompt"])
        await self.call_agent("run", prompt, session=self.session, key=key)

    async def resume_session(self):
        await self.call_agent("resume", self.session)

    async def decide_pending_call(self):
        pending = self.random.choice(self.pending)
        decision = self.choose_decision(pending)
        self.log.append(f"  {pending.tool}({pending.arguments}): {decision}")
        if self.random.random() < 0.6:
            await self.call_agent("resume", self.session, **decision)
        else:
            self.has_crashed = False
            await self.ignore_expected_errors(self.store.decide(self.session, **decision))

    def choose_decision(self, pending):
        """Return keyword arguments for `resume`, and record the decision in the oracle."""
        arguments, kinds = dict(pending.arguments), ["approve", "approve", "deny", "result"]
        if pending.tool == "pay":
            arguments.setdefault("usd", self.displayed_default_usd[pending.id])
            kinds += ["valid edit", "invalid edit"]
        elif pending.tool == "read_mail":
            kinds += ["result"] * 4
        match self.random.choice(kinds):
            case "approve":
                self.oracle.record_approval(pending.tool, arguments)
                return {"approve": [pending.id]}
            case "valid edit":
                self.oracle.record_approval(pending.tool, arguments | {"usd": 40})
                return {"approve": {pending.id: arguments | {"usd": 40}}}
            case "invalid edit":
                usd = self.random.choice([5000, "forty"])
                return {"approve": {pending.id: arguments | {"usd": usd}}}
            case "result":
                self.oracle.resolve_outcomes(pending.tool, arguments)
                text = UNTRUSTED_TEXT if pending.tool == "read_mail" else "Confirmed."
                return {"results": {pending.id: text}}
        return {"deny": [pending.id]}

    async def redeploy_application(self):
        self.application.redeploy_settings()
        self.reconnect_store()

    async def fork_session(self):
        self.session = await lw.fork(self.store, self.session)
        self.has_crashed = False
        self.oracle.start_run(after_crash=False)

    async def reimport_session(self):
        await self.restore_session(await self.store.export(self.session))

    async def cancel_session(self):
        self.has_crashed = False
        await self.store.cancel(self.session)

    async def call_agent(self, method, *args, **kwargs):
        """Call `method` of a new agent, with a random fault injected into its writes."""
        application = self.application
        application.fault = self.random.choice([*FAULTS, "a crash", None, None, None])
        application.write_blocked.clear()
        self.has_crashed = False
        agent = application.build_agent(self.store)
        coroutine = getattr(agent, method)(*args, user=self.user, **kwargs)
        run = asyncio.create_task(self.ignore_expected_errors(coroutine))
        blocked_task = asyncio.create_task(application.write_blocked.wait())
        await asyncio.wait([run, blocked_task], return_when=asyncio.FIRST_COMPLETED)
        blocked_task.cancel()
        if not run.done():
            await self.interrupt_run(run, application.fault)
        if not run.cancelled():
            await run

    async def interrupt_run(self, run, fault):
        """Interrupt `run`, which is blocked inside a write."""
        self.oracle.coverage[fault] += 1
        if fault == "store.cancel":
            await self.store.cancel(self.session)
            return
        # An export taken now is what a killed process would leave in the store.
        snapshot = await self.store.export(self.session) if fault == "a crash" else None
        run.cancel()
        await asyncio.wait([run])
        if snapshot:
            await self.restore_session(snapshot)
            self.has_crashed = True

    async def restore_session(self, snapshot):
        await self.store.delete(self.session)
        await self.store.import_(snapshot)
        self.reconnect_store()

    def reconnect_store(self):
        if self.is_durable:
            self.store.close()

    async def ignore_expected_errors(self, coroutine):
        try:
            await coroutine
        except lw.Halted as halt:
            self.oracle.coverage[f"halt with reason {halt.reason}"] += 1
            self.log.append(f"  halted: {halt.reason}")
        except lw.StoreError, lw.SessionBusy, lw.UnknownSession:
            raise
        except lw.Error as error:
            self.log.append(f"  raised: {error!r}")


class ChatScenario(Scenario):
    """A conversation whose prompts may also keep pending calls, or replace the previous turn."""

    async def send_prompt(self):
        if self.prompts and self.random.random() < 0.3:
            self.log.append("  rewind")
            await self.ignore_expected_errors(self.store.rewind(self.session))
        self.oracle.start_run(after_crash=self.has_crashed)
        self.prompts.append(prompt := f"Prompt {len(self.prompts)}")
        await self.call_agent("run", prompt, session=self.session, key=prompt, keep_pending=True)

    async def decide_pending_call(self):
        await super().decide_pending_call()
        if self.random.random() < 0.5:
            await self.send_prompt()


class RememberScenario(Scenario):
    """A conversation whose approvals may be remembered, and later revoked."""

    def choose_decision(self, pending):
        decision = super().choose_decision(pending)
        if "approve" in decision and self.random.random() < 0.5:
            self.oracle.remembered_tools.add(pending.tool)
            decision["remember"] = True
        return decision

    async def send_prompt(self):
        # A decision on an open call may be remembered after the revocation.
        if self.prompts and self.random.random() < 0.3:
            state = await self.store.state(self.session)
            if not state.open_calls:
                for approval in await self.store.list_approvals(self.session):
                    await self.store.revoke_approval(self.session, approval.id)
                self.oracle.remembered_tools.clear()
        await super().send_prompt()

    async def fork_session(self):
        await super().fork_session()
        self.oracle.remembered_tools.clear()


@pytest.mark.parametrize("scenario_class", [Scenario, ChatScenario])
async def test_random_action_sequences_violate_no_guarantee(store_url, scenario_class):  # noqa: F811
    seeds = SEEDS[(store_url or "memory").partition(":")[0]]
    coverage = await check_scenarios(store_url, scenario_class, seeds)
    assert coverage.keys() >= REQUIRED_COVERAGE


async def test_remembered_approvals_violate_no_guarantee():
    coverage = await check_scenarios(None, RememberScenario, range(12))
    assert coverage["remembered write in a tainted session"]


async def test_programs_violate_no_guarantee(store_url):  # noqa: F811
    seeds = SEEDS[(store_url or "memory").partition(":")[0]][:5]
    coverage = await check_scenarios(store_url, Scenario, seeds, ProgramApplication)
    assert coverage["pay in a program"] and coverage["unknown outcome"]


@pytest.mark.parametrize("scenario_class", [ChatScenario, RememberScenario])
async def test_kept_and_remembered_calls_of_programs_violate_no_guarantee(scenario_class):
    coverage = await check_scenarios(None, scenario_class, range(5), ProgramApplication)
    assert coverage["pay in a program"] and coverage["ship in a program"]


async def check_scenarios(store_url, scenario_class, seeds, application_class=Application):  # noqa: F811
    store = lw.open_store(store_url)
    seed_count = int(os.environ.get("LOOPWRIGHT_TEST_SEEDS", len(seeds)))
    violations, coverage = {}, Counter()
    for seed in range(seeds.start, seeds.start + seed_count):
        scenario = scenario_class(seed, store, store_url is not None, application_class)
        await scenario.run_actions()
        coverage += scenario.oracle.coverage
        for kind, (description, log) in scenario.oracle.violations.items():
            if kind not in violations:
                violations[kind] = f"{kind}: seed {seed}: {description}"
                print(violations[kind], *log, sep="\n    ")

    assert not violations, "\n".join(violations.values())
    return coverage
