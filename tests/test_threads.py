import threading

import pytest

from ctr._core.threads import ordered_map


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("count", [0, 1, 2, 20])
def test_results_keep_their_order(count, threads):
    assert list(ordered_map(str, iter(range(count)), threads)) == [str(item) for item in range(count)]


def test_a_lone_item_needs_no_other_thread():
    assert list(ordered_map(lambda _: threading.get_ident(), [0], 2)) == [threading.get_ident()]


def test_two_items_run_side_by_side():
    meeting = threading.Barrier(2)
    assert sorted(ordered_map(lambda _: meeting.wait(timeout=30), range(2), 2)) == [0, 1]
