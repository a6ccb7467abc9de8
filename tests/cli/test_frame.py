"""A command does the same with and without a running node."""

import stat

import pytest

pytestmark = pytest.mark.slow


def test_a_running_node_is_reached_through_a_private_socket_however_long_its_path(homes):
    ann = homes("deep/" * 30 + "ann")
    served = ann.serve()
    assert stat.S_IMODE((ann.path / "socket").stat().st_mode) == 0o600
    assert ann.one("init") == {"id": served.id}
    assert "neither connected" in ann.fails("disconnect", "me")
    served.stop()
    assert not (ann.path / "socket").exists()
    assert "needs a running node" in ann.fails("disconnect", "me")
