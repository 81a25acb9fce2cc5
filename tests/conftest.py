import gc
import zlib

import pytest
import torch

from fake_streams import FakeStreams
from tightfit.runtime import site, stores
from tightfit.transfer import HostStore


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    seen = set()
    for item in items:
        # A test's first case always runs, and a fixed half of the others.
        test, odd = item.nodeid.partition("[")[0], zlib.crc32(item.name.encode()) % 2
        if item.get_closest_marker("sampled") and test in seen and odd:
            item.add_marker(pytest.mark.thorough)
        seen.add(test)
        if "gpu" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


def pytest_collection_finish():
    gc.collect()
    gc.freeze()  # Walking all that the tests import takes a second for each full collection.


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
