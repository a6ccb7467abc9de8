"""The real commands, on a device and a headquarters that each sit behind a NAT of their own."""

import pytest

from tests.support.commands import eventually
from tests.support.namespaces import Lan

pytestmark = pytest.mark.slow
EVERYWHERE = "--listen", "0.0.0.0:8008"


@pytest.fixture
def lan():
    with Lan() as made:
        yield made


def test_they_join_by_an_invite_exchange_private_logs_and_outlast_a_restart_of_the_room(lan, homes):
    room, hq, device = homes("room"), homes("hq"), homes("device")

    def serve(home, prefix, *flags):
        """The other commands reach `serve` by the home's socket, from any namespace."""
        home.prefix = prefix
        try:
            return home.serve(*EVERYWHERE, *flags)
        finally:
            home.prefix = []

    def values(home, author, log):
        return [entry["value"] for entry in home.json("read", author.id, "--log", log)]

    hq.run("follow", room.id)
    hq.run("append", "commands", '"start"')
    as_room = room, lan.host("10.9.0.1"), "--room", "--members-of", hq.id, "--hops", 1
    served = serve(*as_room)
    flags = "--members-of", "me", "--logs", "*", "--connect", served.address
    at_hq = serve(hq, lan.host_behind_nat("10.9.0.2"), *flags)
    at_device = serve(device, lan.host_behind_nat("10.9.0.3"))
    assert at_hq.address.startswith("net:192.168.1.2:8008~")
    for host in ("192.168.1.2", "10.9.0.2"):
        assert "cannot connect" in device.fails("sync", at_hq.address.replace("192.168.1.2", host))
    (attended,) = eventually(lambda: hq.json("rooms"))
    assert (attended["id"], attended["address"]) == (room.id, served.address)

    joined = device.one(
        "invite", "use", hq.one("invite", "create", "--share", "commands")["invite"]
    )
    assert joined["address"] == attended["tunnel"] and values(device, hq, "commands") == ["start"]
    device.run("share", "sensor", hq.id)
    device.run("append", "sensor", "21.5")
    eventually(lambda: values(hq, device, "sensor") == [21.5])
    assert {peer["id"]: peer["room"] for peer in hq.json("peers")}[device.id] == room.id

    served.process.kill()
    served.process.wait()
    eventually(lambda: not any(peer["connected"] for peer in device.json("peers")))
    device.run("append", "sensor", "22.5")
    hq.run("append", "commands", '"stop"')
    serve(*as_room)
    eventually(lambda: values(hq, device, "sensor") == [21.5, 22.5])
    eventually(lambda: values(device, hq, "commands") == ["start", "stop"])
    assert not [feed for feed in room.one("clock") if feed != hq.id], at_device.log
