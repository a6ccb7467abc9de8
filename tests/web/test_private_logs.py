"""What the dashboard's routes and the metrics make of private logs."""

from ebt_node.web.operations import every_operation
from ebt_node.web.roles import Role

SECRET = "the combination is 4711"


async def test_summaries_count_a_private_log_and_show_nothing_of_it(api, nodes):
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
    for found in every_operation().values():
        for author, log in logs if found.role is Role.DASHBOARD else ():
            about = {"feed": author.id, "log": log} if "log" in found.parameters else {}
            shown += str(await api.get(found.path, **about))
    assert SECRET not in shown
    briefs = await api.get("/api/recent")
    assert {f"{author.id}/{log}" for author, log in logs} <= {brief["feed"] for brief in briefs}
    # Nor does the page show who may read a log.
    assert api.node.id not in str([brief for brief in briefs if brief["feed"] == bob.id])
