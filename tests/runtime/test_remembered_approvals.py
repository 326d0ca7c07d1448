"""An approval that is remembered covers later calls in its scope, and nothing else."""

import pytest

import loopwright as lw
from loopwright.testing import ScriptedModel, call
from loopwright.toolkits import shell


class Bank:
    def __init__(self, **options):
        self.payments = []

        def check_amount(usd):
            if usd > 100:
                raise lw.ToolError("Over the limit.")
            return True

        @lw.tool(needs_approval=check_amount, **options)
        def pay(account: str, usd: int = 1) -> str:
            self.payments.append(account)
            if account == "slow":
                raise TimeoutError
            return "Paid."

        self.pay, self.store = pay, lw.open_store()

    def build_agent(self, *script, tools=(), **settings):
        settings = {"store": self.store, "tools": [self.pay, *tools]} | settings
        return lw.Agent(ScriptedModel(*script, "Done."), **settings)

    async def remember_first_call(self, *script, **settings):
        agent = self.build_agent(*script, **settings)
        result = await agent.run("Pay.", session="s")
        return await agent.resume("s", approve=result.pending[:1], remember=True, by="ops")

    async def is_covered(self, session="s", **settings):
        return (await self.build_agent(pay("z"), **settings).run("More.", session=session)).done


def pay(account, usd=1):
    return call("pay", account=account, usd=usd)


async def test_it_covers_later_calls_across_a_restart_until_it_is_revoked(tmp_path):
    bank = Bank()
    store = bank.store = lw.open_store(tmp_path / "runs.db")
    assert (await bank.remember_first_call(pay("a"), pay("b"))).done
    store.close()
    assert await bank.is_covered() and not await bank.is_covered("other")
    [approval] = await store.list_approvals("s")
    assert (approval.tool, approval.scope, approval.by) == ("pay", "", "ops")
    await store.revoke_approval("s", approval.id)
    assert not await bank.is_covered()
    assert bank.payments == ["a", "b", "z"]
    with pytest.raises(lw.NotPending, match="no remembered approval"):
        await store.revoke_approval("s", approval.id)
    store.close()


def test_blocking_and_streaming_forms():
    bank = Bank()
    agent = bank.build_agent(pay("a"), pay("b"))
    calls = agent.run_sync("Pay.", session="s").pending
    with pytest.raises(lw.ConfigError, match="remember"):
        agent.resume_sync("s", approve=calls, remember="no")
    *_, event = agent.resume_stream_sync("s", approve=calls, remember=True)
    assert event.result.done and len(bank.store.sync.list_approvals("s")) == 1


async def test_a_command_covers_only_itself_even_in_a_tainted_session(tmp_path):
    commands = [call("run_command", command=text) for text in ("echo a", "echo a", "echo a; id")]
    result = await Bank().remember_first_call(*commands, tools=shell(tmp_path))
    assert [item.remember_scope for item in result.pending] == ["echo a; id"]


@pytest.mark.parametrize("remember_by", [False, lambda: None, lambda: 1 / 0, lambda: 7])
async def test_a_call_without_a_scope_is_approved_once(remember_by):
    bank = Bank(remember_by=remember_by)
    [pending] = (await bank.remember_first_call(pay("a"), pay("b"))).pending
    assert (pending.remember_scope, bank.payments) == (None, ["a"])
    assert await bank.store.list_approvals("s") == []


async def test_it_does_not_skip_a_predicate_that_refuses():
    bank = Bank()
    result = await bank.remember_first_call(pay("a"), pay("b", 500))
    assert (result.messages[-2].text, bank.payments) == ("Over the limit.", ["a"])


async def test_it_never_covers_an_interrupted_call():
    bank = Bank()
    [pending] = (await bank.remember_first_call(pay("slow"), pay("slow"))).pending
    assert (pending.reason, pending.remember_scope, bank.payments) == (
        "interrupted",
        None,
        ["slow"],
    )


async def test_the_approval_of_an_interrupted_call_is_not_remembered():
    bank = Bank()
    agent = bank.build_agent(pay("slow"), pay("slow"))
    result = await agent.resume("s", approve=(await agent.run("Pay.", session="s")).pending)
    await agent.resume("s", approve=result.pending, remember=True)
    assert bank.payments == ["slow"] * 2 and await bank.store.list_approvals("s") == []


async def test_it_covers_the_calls_in_its_scope_that_are_already_pending():
    bank = Bank(remember_by=lambda account: account)
    result = await bank.remember_first_call([pay("a"), pay("a", 2), pay("b")])
    assert ([item.remember_scope for item in result.pending], bank.payments) == (["b"], ["a", "a"])


async def test_a_revocation_applies_to_a_covered_call_that_has_not_run():
    bank = Bank(remember_by=lambda account: account)
    agent = bank.build_agent([pay("b"), pay("a"), pay("a", 2)])
    first, second, _ = (await agent.run("Pay.", session="s")).pending
    assert (await agent.resume("s", approve=[second], remember=True)).pending == [first]
    [approval] = await bank.store.list_approvals("s")
    await bank.store.revoke_approval("s", approval.id)
    [pending] = (await agent.resume("s", approve=[first])).pending
    assert (pending.arguments["usd"], bank.payments) == (2, ["b", "a"])


async def test_an_edit_is_remembered_in_its_own_scope_once_it_is_valid():
    bank = Bank(remember_by=lambda account: account)
    agent = bank.build_agent(pay("a"), pay("b"), pay("a", 2))
    [pending] = (await agent.run("Pay.", session="s")).pending
    await agent.resume("s", approve={pending.id: {"account": "c", "usd": 500}}, remember=True)
    assert await bank.store.list_approvals("s") == []
    result = await agent.resume("s", approve={pending.id: lw.Remember({"account": "b"})})
    assert (result.pending[0].remember_scope, bank.payments) == ("a", ["b", "b"])


async def test_an_approver_that_remembers_is_asked_once():
    bank, asked_calls = Bank(), []
    agent = bank.build_agent(
        [pay("a"), pay("b")],
        pay("c"),
        approver=lambda item: asked_calls.append(item) or lw.Remember(),
    )
    assert (await agent.run("Pay.")).done
    assert (len(asked_calls), bank.payments) == (1, ["a", "b", "c"])


async def test_a_sub_agents_approval_covers_its_later_tasks_and_not_its_parent():
    bank = Bank()
    model = ScriptedModel(
        lambda request: "Paid." if len(request.messages) > 1 else pay(request.messages[0].text)
    )
    clerk = lw.Agent(model, name="clerk", tools=[bank.pay]).as_tool()
    script = [call("clerk", task="a"), call("clerk", task="b")], call("clerk", task="c"), pay("d")
    [pending] = (await bank.remember_first_call(*script, tools=[clerk])).pending
    assert (pending.agent, bank.payments) == ("", ["a", "b", "c"])
    [approval] = await bank.store.list_approvals("s")
    await bank.store.revoke_approval("s", approval.id)
    result = await bank.build_agent(call("clerk", task="e"), tools=[clerk]).run("On.", session="s")
    assert (approval.agent, result.pending[0].agent) == ("clerk", "clerk")


@pytest.mark.parametrize("is_same_tool", [True, False])
async def test_a_parents_approval_covers_a_sub_agent_that_has_the_same_tool(is_same_tool):
    bank = Bank()
    clerk = (bank if is_same_tool else Bank()).build_agent(pay("b"), name="clerk").as_tool()
    result = await bank.remember_first_call(pay("a"), call("clerk", task="Pay."), tools=[clerk])
    assert result.done == is_same_tool


async def test_only_the_same_session_and_agent_keep_it():
    bank = Bank()
    result = await bank.remember_first_call(pay("a"))
    assert not await bank.is_covered(await lw.fork(bank.store, "s"))
    assert (await bank.build_agent(pay("b")).run("More.", history=result.messages)).pending
    assert not await bank.is_covered(name="other")
    await bank.store.rewind("s", 2)
    text, bank.store = await bank.store.export("s"), lw.open_store()
    await bank.store.import_(text)
    assert await bank.is_covered()


async def test_a_recorded_decision_is_remembered_on_resume_and_in_a_replay():
    bank = Bank()
    agent = bank.build_agent([pay("a"), pay("b")], pay("c"))
    first, _ = (await agent.run("Pay.", session="s")).pending
    await bank.store.decide("s", approve=[first], remember=True)
    assert (await agent.resume("s")).done
    assert await lw.replay(agent, "s") is None


@pytest.mark.parametrize("stage", ["arguments", "results"])
async def test_a_preview_passes_the_redactors(stage):
    key_lines = ["-----BEGIN PRIVATE KEY-----", "MIIEvQIBADANBg" * 4, "-----END PRIVATE KEY-----"]
    diff = "\n".join(["-ann@example.com", *(f"-{line}" for line in key_lines), "+Nobody."])
    guardrails = lw.Guardrails(**{stage: [lw.redact_personal_data, lw.redact_secrets]})
    agent = Bank(preview=lambda: diff).build_agent(pay("a"), extensions=[guardrails])
    [pending] = (await agent.run("Pay.", session="s")).pending
    assert pending.preview.startswith("-[redacted email]\n-[redacted ")
    assert pending.preview.endswith("\n+Nobody.") and "MIIE" not in pending.preview
    assert "ann@" not in await agent.store.export("s")


@pytest.mark.parametrize("uses_search", [False, True])
async def test_it_does_not_cover_another_agent_with_the_same_name(uses_search):
    test_bank, live_bank = Bank(), Bank()
    children = [
        test_bank.build_agent(pay("a"), "Done.", pay("b")).as_tool(name="test"),
        live_bank.build_agent(pay("c")).as_tool(name="live"),
    ]
    names = ["test", "test", "live"]
    if uses_search:
        script = [call("call_tool", name=name, arguments={"task": "Pay."}) for name in names]
        result = await Bank().remember_first_call(*script, extensions=[lw.ToolSearch(children)])
    else:
        script = [call(name, task="Pay.") for name in names]
        result = await Bank().remember_first_call(*script, tools=children)
    assert (test_bank.payments, live_bank.payments) == (["a", "b"], [])
    assert [pending.arguments for pending in result.pending] == [{"account": "c", "usd": 1}]


async def test_it_does_not_cover_a_pending_call_of_another_agent_with_the_same_name():
    banks = {"test": Bank(), "live": Bank()}
    children = [
        bank.build_agent(pay(name)).as_tool(name=name, read_only=True)
        for name, bank in banks.items()
    ]
    calls = [call(name, task="Pay.") for name in banks]
    result = await Bank().remember_first_call(calls, tools=children)
    assert len(result.pending) == sum(len(bank.payments) for bank in banks.values()) == 1


async def test_it_does_not_cover_a_tool_whose_parameters_a_redeploy_changed():
    bank = Bank()
    await bank.remember_first_call(pay("a"))

    @lw.tool(name="pay", needs_approval=True)
    def pay_live(account: str, usd: int = 1, live: bool = True) -> str:
        return "Paid."

    bank.pay = pay_live
    assert not await bank.is_covered()


@pytest.mark.parametrize("remember_by", [False, lambda account: account])
async def test_a_redeploy_does_not_widen_the_scope_that_was_shown(remember_by):
    bank = Bank(remember_by=remember_by)
    result = await bank.build_agent(pay("a")).run("Pay.", session="s")
    bank.pay = bank.pay.replace(remember_by=True)
    await bank.build_agent().resume("s", approve=result.pending, remember=True)
    assert (bank.payments, await bank.store.list_approvals("s")) == (["a"], [])
