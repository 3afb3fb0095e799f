from optracker.prediction.data import loading
from optracker.trace import RunFacts

WORKERS = RunFacts(data_wait_ms=0.5, loader_ms=10.0, loader_slowest_ms=40.0)


def test_the_loaders_time_follows_the_samples_in_a_step():
    assert loading(WORKERS, None, samples_ratio=2) == (1, 20, 80)
    assert loading(RunFacts(data_wait_ms=3.0), None) == (3, 0, 0)
    assert loading(RunFacts(), None) == (0, 0, 0)


def test_the_what_if_replaces_the_workers_too():
    assert loading(WORKERS, 0.0, samples_ratio=2) == (0, 0, 0)
    assert loading(WORKERS, 7.0, samples_ratio=2) == (7, 0, 0)


def test_a_rate_that_was_not_seen_is_named():
    (note,) = loading(WORKERS, None).notes(step_ms=10)
    assert "must feed 100.0 steps a second" in note
    assert "25.0" in note
    assert loading(WORKERS, None).notes(step_ms=40) == []
