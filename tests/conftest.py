import os

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def no_real_home(tmp_path, monkeypatch):
    """No test may touch the home of whoever runs it."""
    monkeypatch.setitem(os.environ, "EBT_NODE_HOME", str(tmp_path / "default-home"))
