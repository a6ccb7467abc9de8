import pytest


@pytest.fixture(params=["alone", "served"])
def ann(request, homes):
    home = homes("ann")
    if request.param == "served":
        home.serve()
    return home
