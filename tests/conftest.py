import pytest
import torch

from fake_streams import FakeStreams
from tightfit.runtime import site, stores
from tightfit.transfer import HostStore


def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture
def late_host(monkeypatch):
    """Makes models offload through the CUDA back end, on streams that copy as late as they may."""
    streams = FakeStreams()
    monkeypatch.setattr(site, "open_stores", lambda *_: [HostStore(streams, 2**28)])
    monkeypatch.setattr(stores, "streams_of", lambda _: streams)
    stores.close_shared_stores()
    yield streams
    stores.close_shared_stores()
    assert not streams.faults


@pytest.fixture(params=["recompute", "disk", "host", "split"])
def tightest(request):
    """The arguments of `apply` for the smallest plan with each kind of action."""
    if request.param == "host":
        request.getfixturevalue("late_host")
    return {"budget": "min", "offload": request.param == "disk", "split": request.param == "split"}
