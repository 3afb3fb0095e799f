import ast
from types import SimpleNamespace

import pytest

from twins import score
from twins.pair import marked_lines
from twins.pairs import PAIRS


def test_every_pair_gives_two_scripts_and_says_where_its_mistake_is(tmp_path):
    for pair in PAIRS.values():
        job, twin = pair.write(tmp_path, toy=True)
        assert len({ast.dump(ast.parse(script.read_text())) for script in (job, twin)}) == 2
        assert marked_lines(job) or pair.is_setting


def test_the_rates():
    def found(kind="sync", source="a.py:3", saved_ms=10.0):
        return SimpleNamespace(kind=kind, source=source, saved_ms=saved_ms)

    def scored(*findings, twins=()):
        return score.Score(PAIRS["gradient_norms"], findings, twins, {"a.py:3"}, 10.0)

    others = [found("compile")] * 3
    scores = [
        scored(*others[:2], found(saved_ms=12.4)),
        scored(*others, found()),  # too far down
        scored(found(source="a.py:4", saved_ms=7.4)),
        scored(found(source=None), twins=[found()]),  # a sync is no setting
        scored(),
    ]
    assert [rate.partition(": ")[2] for rate in score.rates(scores)] == [
        *("1 of 5 (20%)", "3 of 5 (60%)", "4 of 5 (80%)")
    ]


@pytest.mark.slow
@pytest.mark.benchmark
def test_two_pairs_are_scored(capsys):
    score.main(["loss_by_sentence", "activation_statistics"])
    assert capsys.readouterr().out.count(": 2 of 2 (100%)") == 3
