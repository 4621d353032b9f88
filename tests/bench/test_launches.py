import pytest

pytest.importorskip("triton")
from bench import workload
from bench.speed import ceiling, launches


def test_the_launches_hold_all_of_the_step_and_nothing_needless():
    config = workload.config(size=(16, 16), width=8, batch=4)
    found = launches.launches(config)
    assert sum(each.flops for each in found) == ceiling.step_flops(config)
    assert [each.kernel for each in found].count("adam._adam") == 2
    assert not [each for each in found if "slice_backward" in each.what or "zeros_like" in each.what]
