import pytest
from hypothesis import given
from hypothesis import strategies as st

from optracker.prediction.simulate.replay import Order, Replay, Task, Transfer


def test_a_busy_device_hides_all_launches_but_the_first():
    assert Replay([Task(1, 10)] * 3).time_ms() == 31


def test_a_slow_host_hides_all_kernels_but_the_last():
    assert Replay([Task(10, 1)] * 3).time_ms() == 31


def test_a_sync_exposes_the_launch_after_it():
    assert Replay([Task(1, 10), Task(1, 0, syncs=True), Task(5, 10)]).time_ms() == 26


def test_the_last_kernels_hide_part_of_the_wait_for_data():
    assert Replay([Task(1, 10)]).time_ms(data_wait_ms=4) == 11
    assert Replay([Task(1, 10)]).time_ms(data_wait_ms=40) == 41


def test_a_transfer_overlaps_kernels_until_one_needs_it():
    tasks = [Task(0, 10)] * 3
    assert Replay(tasks, [Transfer(5, after=0, before=2)]).time_ms() == 30
    assert Replay(tasks, [Transfer(25, after=0, before=2)]).time_ms() == 45
    assert (
        Replay(tasks, [Transfer(25, after=0, before=3), Transfer(5, after=1, before=3)]).time_ms()
        == 40
    )


TIMES = st.sampled_from([0.0, 0.5, 1.0, 7.0])
TASKS = st.lists(st.builds(Task, TIMES, TIMES, st.sampled_from([False] * 5 + [True])), max_size=12)
TRANSFERS = st.builds(
    Transfer, TIMES, st.integers(-1, 12), st.integers(0, 14), st.booleans(), st.just(0.2)
)


@given(TASKS, st.lists(TRANSFERS, max_size=4))
def test_pieces_that_are_added_up_at_once_end_as_single_tasks_do(tasks, transfers):
    transfers.sort(key=lambda transfer: transfer.after)
    singly = Order.of(range(len(tasks)), (), cuts=range(len(tasks)))
    expected_ms = Replay(tasks, transfers, singly).time_ms()
    assert Replay(tasks, transfers).time_ms() == pytest.approx(expected_ms)
