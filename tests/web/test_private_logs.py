"""What the dashboard's routes and the metrics make of private logs."""

from ebt_node.web.operations import every_operation
from ebt_node.web.roles import Role

SECRET = "the combination is 4711"


async def test_only_a_private_logs_own_view_shows_its_values(api, nodes):
    bob = await nodes.start()
    await bob.share("shared", api.node.id)
    logs = [(api.node, "own"), (bob, "shared"), (bob, "closed")]
    for author, log in logs:
        await author.append(log, {"type": "post", "text": SECRET})
        if author is bob:
            await api.node.request(bob.id, log=log)
    await api.node.connect(bob.address)
    await api.node.caught_up(bob.id)
    assert (await api.get("/api/changes", log="shared"))[0]["message"]["value"]["text"] == SECRET

    async with api.client.get("/metrics") as response:
        shown = await response.text()
    assert "ebt_node_logs 3.0" in shown
    for author, log in logs:
        view = await api.get("/api/log", feed=author.id, log=log)
        assert (SECRET in str(view), view["readable"]) == (log != "closed",) * 2
    for found in every_operation().values():
        for author, log in (
            logs if found.role is Role.DASHBOARD and found.path != "/api/log" else ()
        ):
            about = {"feed": author.id, "log": log} if "log" in found.parameters else {}
            shown += str(await api.get(found.path, **about))
    assert SECRET not in shown
    briefs = await api.get("/api/recent")
    assert {f"{author.id}/{log}" for author, log in logs} <= {brief["feed"] for brief in briefs}
    # Nor do they show who may read a log.
    assert api.node.id not in str([brief for brief in briefs if brief["feed"] == bob.id])
