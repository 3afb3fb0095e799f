"""What is alive at the peak, against counts by hand."""

from collections import Counter
from dataclasses import replace
from functools import cache

import pytest
import torch
from torch import nn
from torch.nn import functional

from dry_models import Lit
from optracker import dry_run, predict
from optracker.analysis.holders import peak_sentence
from optracker.prediction import pipeline

pytestmark = pytest.mark.filterwarnings("ignore:::pytorch_lightning", "ignore:::lightning")

ROWS, WIDTH, DEPTH = 2**16, 256, 8


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x):
        return x + self.linear(x).tanh()


def loss(net, x):
    return functional.cross_entropy(net(x), x.argmax(1))


@cache
def traced(classes):
    def make():
        blocks = (Block() for _ in range(DEPTH))
        return Lit(nn.Sequential(*blocks, nn.Linear(WIDTH, classes, bias=False)), loss)

    return dry_run(make, lambda: torch.randn(ROWS, WIDTH))


def test_equal_blocks_are_summed_and_open_down_to_their_tensors():
    memory = predict(traced(2**15), "H100").memory
    [holder] = [h for h in memory.holders if h.role == "activation" and h.module == "net.[0-7]"]
    assert holder.size_bytes == 2 * DEPTH * ROWS * WIDTH * 4
    assert holder.source.endswith(f":{Block.forward.__code__.co_firstlineno + 1}")
    assert set(holder.tensors) == {
        (ROWS * WIDTH * 4, "float32", (ROWS, WIDTH), name, DEPTH)
        for name in ("aten::add", "aten::tanh")
    }
    assert memory.module_bytes["net.3"] == 2 * ROWS * WIDTH * 4


@pytest.mark.parametrize(
    "what_ifs",
    [
        {},
        {"precision": "bf16-mixed", "checkpointing": "full"},
        {"gpus": 8, "strategy": "fsdp", "accumulation": 3},
        {"batch_size": 1, "gpus": 2, "compile": True},
    ],
)
def test_the_holders_and_the_course_account_for_the_peak(what_ifs, monkeypatch):
    def by_role(memory):
        sizes = Counter()
        for holder in memory.holders:
            sizes[holder.role] += holder.size_bytes
        return sizes

    memory = predict(traced(16), "H100", **what_ifs).memory
    sizes = by_role(memory)
    assert sizes.total() == memory.peak_bytes and min(sizes.values()) > 0
    assert sizes["activation"] + sizes["input"] == pytest.approx(memory.activations_bytes, abs=99)
    assert sizes["optimizer_state"] == pytest.approx(memory.optimizer_bytes, abs=99)
    [peak] = [moment for moment in memory.course if moment.is_peak]
    assert peak.role_bytes == pytest.approx(dict(sizes), abs=99)
    assert len(memory.course) <= 200
    assert max(moment.size_bytes for moment in memory.course) == peak.size_bytes

    monkeypatch.setattr(pipeline, "fold_blocks", lambda graph: graph)
    whole = predict(replace(traced(16)), "H100", **what_ifs).memory
    assert by_role(whole) == pytest.approx(sizes, abs=99)


def test_the_sentence_names_the_logits():
    # Backward holds the log-probabilities, their gradient and that of the logits, of 8 GiB each.
    line = loss.__code__.co_firstlineno + 1
    assert peak_sentence(predict(traced(2**15), "H100")) == (
        f"Memory peaks in the loss: 24.0 GiB of logits from test_holders.py:{line}."
    )


def test_a_total_is_shown_as_not_split():
    trace = traced(16)
    steps = tuple(
        replace(
            step,
            storages=(),
            operations=tuple(
                replace(op, reads=(), writes=(), nested_reads=()) for op in step.operations
            ),
        )
        for step in trace.records
    )
    facts = replace(trace.facts, peak_allocated_bytes=2**32)
    memory = predict(replace(trace, records=steps, facts=facts), "H100").memory
    rest_bytes = 2**32 - 4 * WIDTH * (DEPTH * WIDTH + 16)
    assert memory.holders[0][:2] == (rest_bytes, "not split")
    assert (memory.parts["optimizer_bytes"], memory.parts["not_split_bytes"]) == (None, rest_bytes)
    assert sum(holder.size_bytes for holder in memory.holders) == memory.peak_bytes
