import json

import pytest

import loopwright as lw
from loopwright.server import Identity, app
from loopwright.server.runner import ActiveRuns, LocalRunner
from loopwright.store import qualify_name, split_name
from loopwright.testing import ScriptedModel, call
from tests.server.conftest import parametrize_stores
from tests.server.serving import RUNS


def authenticate_tenant(request):
    user, _, tenant = request.headers["x-user"].partition("@")
    is_operator = user in ("admin", "")
    return Identity(user or None, operator=is_operator, tenant=tenant or None)


@pytest.fixture
async def as_user(start_server, shop):
    """Returns the client of `user@tenant`, on a server whose agents have a pool of $5 each."""

    async def get_agent(request):
        instructions = f"Serve {request.state.user} of {request.state.tenant}."
        budget = lw.Budget(pool=lw.Pool("monthly", 5))
        return shop.agent.replace(instructions=instructions, budget=budget)

    return (await start_server(get_agent, authenticate=authenticate_tenant)).copy_for_user


@parametrize_stores
async def test_an_operator_sees_only_their_tenant_under_its_own_names(as_user, shop):
    results = {}
    for tenant in ("acme", "acme2"):
        response = await as_user(f"u1@{tenant}").post(RUNS, prompt="refund", session="s")
        results[tenant] = response.body
    await as_user("u1").post(RUNS, prompt="refund", session="s")
    await as_user("@acme2").post(RUNS, prompt="refund", session="private")
    admin, [pending] = as_user("admin@acme"), results["acme"]["pending"]
    fork = (await admin.post("/api/sessions/s/fork")).body
    paths = ["sessions", "pending", "usage?by=user,pool,tenant", "sessions/s", "about"]
    bodies = [(await admin.get(f"/api/{path}")).body for path in [*paths, f"sessions/{fork['id']}"]]
    sessions, calls, [usage], *_ = bodies
    assert [(info["id"], info["user"]) for info in sessions] == [(fork["id"], "u1"), ("s", "u1")]
    assert [(item["id"], item["session"]) for item in calls] == [(pending["id"], "s")]
    expected = {"user": "u1", "pool": "monthly", "tenant": "acme", "requests": 1}
    assert expected.items() <= usage.items()
    assert (await admin.get("/api/sessions", search="acme")).body == []
    events = await admin.fetch_events("/api/sessions/s/events")
    error = await admin.post(
        "/api/sessions/s/resume", approve=[results["acme2"]["pending"][0]["id"]]
    )
    assert error.status == 409
    assert "lw:" not in json.dumps([results, bodies, events, error.body])

    for name in ("private", "lw:acme2/private"):
        for client in (admin, as_user("u1@acme"), as_user("u1")):
            for action in ("resume", "decisions", "cancel", "fork", "rewind"):
                assert (await client.post(f"/api/sessions/{name}/{action}")).status == 404
            assert (await client.post(f"/api/sessions/{name}/messages", text="a")).status == 404
            assert (await client.get(f"/api/sessions/{name}/events")).status == 404
            assert (await client.get(f"/api/sessions/{name}")).status == 404

    result = (await admin.post("/api/sessions/s/resume", approve=[pending["id"]])).body
    assert (result["status"], shop.refunds) == ("done", [(17, 20)])
    assert shop.model.requests[-1].instructions == "Serve u1 of acme."


async def test_an_operator_without_a_tenant_reads_all_but_runs_no_tenant_agent(as_user):
    await as_user("u1@acme").post(RUNS, prompt="refund", session="s")
    admin = as_user("admin")
    assert [info["id"] for info in (await admin.get("/api/sessions")).body] == ["lw:acme/s"]
    assert [row["tenant"] for row in (await admin.get("/api/usage", by="tenant")).body] == ["acme"]
    assert (await admin.get("/api/sessions/lw:acme/s")).status == 200
    assert (await admin.post("/api/sessions/lw:acme/s/resume")).status == 403
    assert (await admin.post(RUNS, prompt="a", session="lw:acme/new")).status == 422
    assert (await as_user("u1").post(RUNS, prompt="a", session="lw:acme/new")).status == 404
    assert (await as_user("lw:acme/u1").get("/api/sessions")).status == 422


async def test_idempotency_keys_and_name_limits_are_per_tenant(as_user, shop):
    for tenant in ("acme", "globex", "acme"):
        client = as_user(f"u1@{tenant}")
        result = (await client.post(RUNS, {"Idempotency-Key": "k"}, prompt=tenant)).body
        assert result["output"] == f"You said: {tenant}" and result["session"].startswith("ses_")
    assert len(shop.model.requests) == 2
    error = (await client.post(RUNS, prompt="a", session="s" * 256)).body
    assert "at most 248 characters" in error["message"]


async def test_sub_agent_sessions_stay_in_their_tenant(start_server, shop):
    model = ScriptedModel(call("shop", task="hello"), "Done.")
    agent = lw.Agent(model, tools=[shop.agent.as_tool()], store=shop.agent.store)
    server = await start_server(agent, authenticate=authenticate_tenant)
    owner = server.copy_for_user("u1@acme")
    await owner.post(RUNS, prompt="a", session="s")
    [child] = (await owner.get("/api/sessions/s")).body["children"]
    path = f"/api/sessions/{child['info']['id']}"
    assert (await owner.get(path)).body["info"]["parent"] == "s"
    assert (await server.copy_for_user("admin@globex").get(path)).status == 404


@pytest.mark.parametrize(("has_store", "status"), [(True, 200), (False, 503)])
async def test_agents_need_one_store(start_server, shop, caplog, has_store, status):
    store = shop.agent.store if has_store else None
    client = await start_server(lambda request: lw.Agent(ScriptedModel("Hi.")), store=store)
    assert (await client.get("/health")).status == 200
    assert (await client.post(RUNS, prompt="a", session="s")).status == status
    assert has_store or "app(get_agent, store=...)" in caplog.text


async def test_memories_of_users_with_one_name_are_separate(start_server, shop):
    def get_agent(request):
        is_writer = request.state.session == "write"
        replies = [call("remember", fact="The door code is 4711.")] * is_writer
        return shop.agent.replace(
            model=ScriptedModel(*replies, "Ok."), extensions=[lw.Memory(embeddings=None)]
        )

    server = await start_server(get_agent, authenticate=authenticate_tenant)
    await server.copy_for_user("u1@acme").post(RUNS, prompt="a", session="write")
    for tenant in ("acme", "globex"):
        await server.copy_for_user(f"u1@{tenant}").post(RUNS, prompt="Door code?", session="s")
        state = await shop.agent.store.state(qualify_name(tenant, "s"))
        assert ("4711" in repr(state.view)) == (tenant == "acme")


async def test_a_fleet_receives_stored_names_and_keeps_pending_calls(start_server, shop):
    runs = ActiveRuns(10, 10)
    fleet = LocalRunner(runs, runs.extend_agent(shop.agent))
    server = await start_server(shop.agent, authenticate=authenticate_tenant, fleet=fleet)
    for prompt in ("refund", "Any update?"):
        result = (await server.copy_for_user("u1@acme").post(RUNS, prompt=prompt, session="s")).body
        assert [pending["session"] for pending in result["pending"]] == ["s"]
        await runs.drain_runs(5)
    assert (await shop.agent.store.info("lw:acme/s")).user == "lw:acme/u1"


def test_invalid_arguments_are_named(shop):
    with pytest.raises(lw.ConfigError, match="fleet="):
        app(lambda request: shop.agent, token="t", fleet=lambda: None)
    with pytest.raises(lw.ConfigError, match="store="):
        app(shop.agent, token="t", store=shop.agent.store)
    for tenant in ("", "a/b", "a" * 65, 7):
        with pytest.raises(lw.ConfigError, match="tenant"):
            Identity("u1", tenant=tenant)


@parametrize_stores
async def test_spend_is_limited_and_reported_by_tenant_and_pool(shop):
    child = shop.agent.replace(budget=lw.Budget(pool=lw.Pool("child", 5)))
    store = child.store
    for tenant in ("acme", "globex"):
        model = ScriptedModel(call("shop", task="hello"), "Done.", price=lw.Price(3, 15))
        budget = lw.Budget(pool=lw.Pool("parent", 5))
        agent = lw.Agent(model, tools=[child.as_tool()], store=store, budget=budget)
        await agent.run("a", user=qualify_name(tenant, "u1"))
    await store.delete_user(qualify_name("acme", "u1"))
    rows = await store.usage(by=["tenant"])
    assert [(row.tenant, row.requests) for row in rows] == [("acme", 3), ("globex", 3)]
    rows = await store.usage(by=["pool"], tenant="acme")
    expected = [(("acme", "child"), 1), (("acme", "parent"), 3)]
    assert [(split_name(row.pool), row.requests) for row in rows] == expected
    assert await store.usage(by=["pool"], user=qualify_name("acme", "u1")) == []


async def test_search_finds_later_messages_of_only_the_callers_sessions(as_user):
    for caller in ("u1@acme", "u2@acme", "u1@acme2"):
        for prompt in ("hello", "parcel 48213"):
            await as_user(caller).post(RUNS, prompt=prompt, session=caller[:2])

    async def search_ids(caller, query):
        response = await as_user(caller).get("/api/sessions", search=query)
        return [info["id"] for info in response.body]

    assert await search_ids("u1@acme", "48213 hello") == ["u1"]
    assert await search_ids("admin@acme", "48213 hello") == ["u2", "u1"]
    assert await search_ids("u1@acme", "Serve") == []  # A word of the instructions.
