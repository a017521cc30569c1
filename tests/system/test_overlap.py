"""A step on other threads: its order, its bound, and its errors."""

import threading
import time

import pytest

from tokenmill.system.overlap import overlapped


@pytest.mark.parametrize("threads", [0, 1, 3])
def test_results_keep_their_order_and_only_a_few_items_are_drawn_ahead(threads):
    def items():
        for item in range(12):
            drawn.append(item)
            yield item

    def step(item):
        time.sleep(0.002 * (item % 3 == 0))
        return -item

    drawn = []
    results = []
    for result in overlapped(step, items(), threads):
        results.append(result)
        assert len(drawn) <= len(results) + threads
    assert results == [-item for item in range(12)]


def test_the_next_step_runs_while_the_caller_has_a_result():
    begun = [threading.Event() for _ in range(2)]
    results = overlapped(threading.Event.set, begun, 1)
    next(results)
    assert begun[1].wait(10)


def test_an_error_comes_in_its_turn_and_leaves_no_thread():
    before = set(threading.enumerate())
    results = overlapped(lambda item: 6 // item, [3, 2, 0, 1], 2)
    assert [next(results), next(results)] == [2, 3]
    with pytest.raises(ZeroDivisionError):
        next(results)
    assert set(threading.enumerate()) <= before
