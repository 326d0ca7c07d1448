import json

from tests.server.conftest import authenticate_by_header
from tests.server.serving import RUNS

RESUME, REVOKE = "/api/sessions/s/resume", "/api/sessions/s/revoke"


async def test_only_an_approver_remembers_and_revokes(multi_user_client, shop):
    owner, admin, stranger = map(multi_user_client.copy_for_user, ("ann", "admin", "bob"))
    first, _ = (await owner.post(RUNS, prompt="refund both", session="s")).body["pending"]
    decision = {"approve": [first["id"]], "remember": True}
    assert first["remember_scope"] == ""
    assert (await owner.post(RESUME, **decision)).status == 403
    for _ in range(2):  # A repeated request gets the same result.
        assert (await admin.post(RESUME, **decision)).body["status"] == "done"
    assert (await owner.post(RUNS, prompt="refund", session="s")).body["status"] == "done"
    assert shop.refunds == [(1, 1), (2, 2), (17, 20)]

    [approval] = (await owner.get("/api/approvals", session="s")).body
    assert (approval["tool"], approval["by"]) == ("refund", "admin")
    assert (await stranger.get("/api/approvals", session="s")).status == 404
    statuses = [
        (await client.post(REVOKE, id=approval["id"])).status
        for client in (stranger, owner, admin, admin)
    ]
    assert statuses == [404, 403, 204, 409]
    assert (await owner.post(RUNS, prompt="refund", session="s")).body["status"] == "paused"


async def test_only_an_approver_receives_a_preview(start_server, shop):
    lookup, refund = shop.agent.tools
    agent = shop.agent.replace(tools=[lookup, refund.replace(preview=lambda: "The balance.")])
    client = await start_server(agent, authenticate=authenticate_by_header)
    for user in ("ann", "approver"):
        caller = client.copy_for_user(user)
        events = await caller.fetch_events(RUNS, prompt="refund", session=user, mode="stream")
        responses = [await caller.get(path) for path in ("/api/pending", f"/api/sessions/{user}")]
        for body in ([event.data for event in events], *(item.body for item in responses)):
            assert ("The balance." in json.dumps(body)) == (user == "approver")
