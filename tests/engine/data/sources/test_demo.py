"""`demo` and arrays have no files, but enlarged they can still be more than memory holds."""

import shutil
import tracemalloc

import numpy as np
import pytest

from ganforge.base.errors import UserError
from ganforge.data.sources import demo

COUNT, SIDE, BUDGET_GB = 300, 256, 0.01


@pytest.fixture(params=["demo", "array"])
def data(request, monkeypatch):
    monkeypatch.setattr(demo, "COUNT", COUNT)
    array = np.random.default_rng(0).integers(0, 256, (COUNT, 8, 8, 3), np.uint8)
    return "demo" if request.param == "demo" else array


def test_a_set_over_the_budget_is_streamed_and_gives_the_same_batches(user, data):
    resident = user.open(data, size=(SIDE, SIDE), workers=1)
    assert not user.cache.exists()
    tracemalloc.start()
    try:
        streamed = user.open(data, size=(SIDE, SIDE), memory_gb=BUDGET_GB, workers=1)
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert held < BUDGET_GB * 1e9 < COUNT * SIDE * SIDE * 3 / 5
    assert streamed.fingerprint == resident.fingerprint
    np.testing.assert_equal(*(user.batch(each.batches(4, 0), 1) for each in (streamed, resident)))


def test_a_full_disk_names_the_cache(user, data, monkeypatch):
    full = shutil.disk_usage(user.folder)._replace(free=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: full)
    with pytest.raises(UserError, match="Set cache_dir") as raised:
        user.open(data, size=(SIDE, SIDE), memory_gb=BUDGET_GB)
    assert str(user.cache) in str(raised.value)


def test_other_arrays_do_not_share_a_cache_entry(user):
    for level in (10, 20):
        dataset = user.open(np.full((4, 8, 8, 1), level, np.uint8), size=(64, 64), memory_gb=1e-5)
        assert (user.batch(dataset.batches(2, 0), 0)[0] == level).all()
