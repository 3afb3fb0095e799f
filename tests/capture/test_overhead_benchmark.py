import pytest

import overhead

pytestmark = pytest.mark.slow


def test_a_ratio_is_the_median_over_turns():
    ours, theirs = iter([99, 2, 6, 100]), iter([1, 1, 2, 10])  # the first turn only warms up
    assert overhead.in_turns(ours.__next__, theirs.__next__, 3) == (3, "6.0 against 2.0 ms")


def test_a_missed_target_is_marked():
    assert "missed" in overhead.format_row(overhead.Row("Step", 2.1, "x", 2.0))
    assert "missed" not in overhead.format_row(overhead.Row("Step", 1.9, "x", 2.0))


@pytest.mark.benchmark
@pytest.mark.parametrize(("part", "rows"), [("untracked", 1), ("step", 2), ("pipeline", 1)])
def test_it_runs_at_toy_size(part, rows, monkeypatch, tmp_path):
    toy = {"small operators": lambda: overhead.small_operators(layers=1)}
    monkeypatch.setattr(overhead, "WORKLOADS", toy)
    figures = [row.figure for row in overhead.PARTS[part](1, tmp_path)]
    assert len(figures) == rows
    assert all(figure > 0 for figure in figures)
