import threading

import pytest

from unbraid._scan import executors, map_threads


@pytest.fixture(autouse=True)
def use_two_threads(monkeypatch):
    monkeypatch.setattr(executors, "get_thread_count", lambda: 2)


def test_results_keep_the_order_of_the_items_when_a_later_one_ends_first():
    second_done = threading.Event()

    def compute_result(item):
        if item == 0:
            assert second_done.wait(10)
        second_done.set()
        return item

    assert map_threads(compute_result, range(4)) == [0, 1, 2, 3]


def test_an_error_in_a_thread_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        map_threads(lambda item: 1 / item, [1, 0, 2])
