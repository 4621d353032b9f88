import os
import sys
import time

import pytest

from ganforge.base.pool import ordered_map


@pytest.mark.parametrize("fork", [False, True])
def test_results_keep_their_order_and_few_items_are_drawn_ahead(fork):
    drawn = []

    def slow_when_even(item):
        time.sleep(0.002 * (item % 2 == 0))
        return item, os.getpid()

    items = (drawn.append(item) or item for item in range(30))
    with ordered_map(slow_when_even, items, 2, fork=fork) as results:
        for expected in range(30):
            item, pid = next(results)
            assert item == expected and len(drawn) <= expected + (5 if fork else 3)
            assert (pid != os.getpid()) == (fork and sys.platform == "linux")
        assert not list(results)


def test_an_error_comes_in_its_turn_and_stops_the_rest():
    items, found = iter(range(-2, 100)), []
    with pytest.raises(ZeroDivisionError), ordered_map(lambda item: 2 // item, items, 2) as results:
        found.extend(results)
    assert found == [-1, -2] and next(items) < 5
