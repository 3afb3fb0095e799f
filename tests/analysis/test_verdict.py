import csv
import gzip
import inspect
import re
import time
from dataclasses import replace

import pytest
import pytorch_lightning as pl
import torch
from torch import nn

from optracker import OpTrackerCallback, dry_run, get_device, predict
from optracker.analysis import assess
from optracker.settings import Settings
from report_traces import gpt, matmuls, track

ON_A100 = Settings(device="A100", targets=["H200"])


class Regressor(pl.LightningModule):
    def __init__(self, width, layers):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(layers)))

    def training_step(self, batch):
        return self.layers(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


class SlowData(torch.utils.data.IterableDataset):
    def __iter__(self):
        while True:
            time.sleep(0.03)
            yield torch.ones(16)


def gain_of_faster_gpu(assessment):
    own, faster = assessment.predictions.values()
    return 1 - faster.run_time_ms / own.run_time_ms


def stated_gain(assessment, kind):
    return next(each.saving.time_share for each in assessment.findings if each.kind == kind)


def test_a_slow_dataloader():
    callback = OpTrackerCallback(steps=[4], targets=[])
    trainer = pl.Trainer(
        max_steps=5, callbacks=[callback], logger=False, enable_checkpointing=False
    )
    trainer.fit(Regressor(16, 2), torch.utils.data.DataLoader(SlowData()))
    assessment = assess(callback.trace, ON_A100)
    assert "bound by data loading" in assessment.verdict
    assert stated_gain(assessment, "few_workers") > 0.8
    assert gain_of_faster_gpu(assessment) < 0.05


def test_item_in_an_inner_loop():
    model, batch = nn.Linear(64, 64), torch.ones(8, 64)

    def step():
        return [model(batch).sum().item() for _ in range(40)]

    line = inspect.getsourcelines(step)[1] + 1
    assessment = assess(track(model, step), ON_A100)
    assert "bound by the host" in assessment.verdict
    assert f"40 syncs at test_verdict.py:{line}" in assessment.verdict
    assert gain_of_faster_gpu(assessment) < 0.1


def test_a_large_matmul_and_the_gain_of_half_precision():
    trace = dry_run(lambda: Regressor(8192, 2), lambda: torch.empty(8192, 8192))
    assessment = assess(trace, ON_A100)
    full, half = (predict(trace, "A100", precision=p).run_time_ms for p in (None, "bf16-mixed"))
    assert "bound by compute" in assessment.verdict
    assert stated_gain(assessment, "precision") == pytest.approx(1 - half / full, abs=0.006)
    assert gain_of_faster_gpu(assessment) > 0.3


def test_large_elementwise_work():
    class Scaler(Regressor):
        def training_step(self, batch):
            return (batch * self.layers[0].weight).relu().sum()

    trace = dry_run(lambda: Scaler(1, 1), lambda: torch.empty(2**28))
    assert "bound by memory bandwidth" in assess(trace, ON_A100).verdict


def test_a_gpu_without_bf16_is_advised_fp16():
    message = assess(matmuls(), Settings(device="T4", targets=[])).findings[0].message
    assert "16-mixed" in message and "bf16" not in message


def test_a_step_that_does_not_fit_gets_the_fewest_changes_that_do():
    def verdict(host_memory_gib):
        device = replace(get_device("L4"), memory_gib=2.9, host_memory_gib=host_memory_gib)
        return assess(gpt(), Settings(device=device, targets=[])).verdict

    trace = dry_run(lambda: Regressor(1024, 8), lambda: torch.empty(2**20, 1024))  # 4 GiB a layer
    found = assess(trace, Settings(device="L4", targets=[])).verdict
    batch, count = map(int, re.search(r"With batch (\d+) x (\d+) it would fit, in", found).groups())
    assert batch * count == 2**20
    assert predict(trace, "L4", batch_size=batch, accumulation=count).fits
    assert re.search(r"With FSDP.* it would fit on \d+ GPUs", verdict(1))
    assert "weights offloaded it would fit, in" in verdict(16)


def test_host_bound_steps_are_advised_cuda_graphs_at_their_predicted_gain():
    trace = dry_run(lambda: Regressor(64, 20), lambda: torch.empty(8, 64))
    eager, graphed = (
        predict(trace, "A100", compile=c).run_time_ms for c in (None, "reduce-overhead")
    )
    gain = stated_gain(assess(trace, ON_A100), "compile")
    assert gain == pytest.approx(1 - graphed / eager, abs=0.006)


@pytest.fixture(scope="module")
def large_model_tiny_batch():
    """2**28 parameters, so 1 GiB of gradients."""
    trace = dry_run(lambda: Regressor(4096, 16), lambda: torch.empty(1, 4096))
    return assess(trace, Settings(device="H100", targets=[], gpus=8))


def test_a_large_model_with_a_tiny_batch_under_ddp(large_model_tiny_batch):
    assert "bound by communication" in large_model_tiny_batch.verdict
    assert stated_gain(large_model_tiny_batch, "exposed_communication") > 0.3


def test_that_step_is_no_shorter_than_the_measured_all_reduce(large_model_tiny_batch, measurements):
    with gzip.open(measurements / "ops" / "collectives.csv.gz", "rt") as file:
        rows = [
            row
            for row in csv.DictReader(file)
            if "H100" in row["gpu"]
            and (row["op"], row["gpus"], row["gpus_per_node"]) == ("all_reduce", "8", "8")
        ]
    largest = max(rows, key=lambda row: int(row["bytes"]))
    measured_ms = float(largest["ms"]) * 2**30 / int(largest["bytes"])
    assert large_model_tiny_batch.headline.prediction.run_time_ms >= measured_ms
