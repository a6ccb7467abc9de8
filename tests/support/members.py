"""A small fleet whose past can be moved back in time."""

from ebt_node.node.node import services_of


async def start_fleet(nodes, devices):
    """Headquarters, a relay and devices, all admitted. No device has synced yet."""
    hq = await nodes.start("hq", members_of="me", logs="*")
    relay = await nodes.start("relay", members_of=hq.id, logs="*")
    members = await nodes.several(devices, listen=None)
    for member in (relay, *members):
        await hq.follow(member.id)
    await hq.sync(relay.address)
    return hq, relay, members


async def set_back(node, member, *, hours):
    """As if all that the node has heard of the member had happened so much earlier."""

    def change(db):
        values = {"id": member.id, "seconds": hours * 3600}
        db.execute("UPDATE peers SET last_seen = last_seen - :seconds WHERE key = :id", values)
        db.execute("UPDATE peer_errors SET at = at - :seconds WHERE peer = :id", values)
        db.execute(
            "UPDATE records SET received = received - 1000 * :seconds"
            " WHERE feed IN (SELECT id FROM feeds WHERE instr(key, :id) = 1)",
            values,
        )

    await services_of(node).committer.submit(change)
