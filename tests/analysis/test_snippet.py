"""The code that a plan prints, pasted into a script."""

import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from dry_scripts import traced
from optracker import plan, predict

SETUP = """
import lightning.pytorch as L

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(2048, 8192), nn.Linear(8192, 2048)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(x)))

class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*(Block() for _ in range(3)))

    def training_step(self, batch):
        return self.blocks(batch.expand(-1, 512, 2048) + 1).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), fused=FUSED)

model = Model()
"""
AS_WRITTEN = 'batch_size, trainer = 16, L.Trainer(accelerator="gpu", devices=1, max_steps=100)\n'
FIT = "\ntrainer.fit(model, DataLoader(torch.ones(64, 1, 1), batch_size=batch_size))\n"


def dry_run(code):
    fused = "give the optimizer fused=True" in code or None
    return traced(SETUP.replace("FUSED", str(fused)), code, FIT)


@pytest.mark.parametrize(
    "given",
    [
        {"gpus": 4, "precision": "bf16-mixed"},
        {"gpus": 1, "checkpointing": "full", "batch_size": 4, "compile": False},
        {"gpus": 2, "strategy": "fsdp", "checkpointing": "full", "precision": "bf16-mixed"},
        {"gpus": 2, "strategy": "zero2", "checkpointing": "selective", "compile": False},
        {"gpus": 4, "nodes": 2, "strategy": "hsdp", "compile": True, "optimizer": "fused"},
        {"gpus": 4, "tensor_parallel": 2, "compile": False},
    ],
    ids=str,
)
def test_a_dry_run_of_the_pasted_code_predicts_the_rows_time(given, job):
    (row,) = plan(job, "H100", **given)
    pasted = dry_run(row.code)
    step = predict(pasted, "H100")
    # The fed step, since each dry run times the loader anew.
    assert step.fed_step_ms == pytest.approx(row.prediction.fed_step_ms, rel=0.03), row.code
    assert (step.samples_per_step, pasted.facts.planned_steps) == (16, 100)
    assert not pasted.facts.unmodelled_settings
    # Only the accelerator differs, which this machine lacks, and without which FSDP is refused.
    on_cpu = {**row.trainer_args, "accelerator": "cpu"}
    if on_cpu.get("strategy") != "fsdp":
        assert pl.Trainer(**on_cpu, logger=False).world_size == row.gpus


def test_the_selective_code_runs_again_only_every_second_matmul(job):
    (row,) = plan(job, "H100", gpus=1, checkpointing="selective", compile=False)
    blocks = nn.Sequential(*(nn.Sequential(*(nn.Linear(4, 4) for _ in range(5))) for _ in "ab"))
    blocks.__class__ = type("Stack", (nn.Sequential,), {})
    model = nn.ModuleDict({"blocks": blocks})
    exec(row.code.partition("trainer =")[0], {"model": model})
    loss = model.blocks(torch.ones(2, 4)).sum()
    with FlopCounterMode(display=False) as counter:
        loss.backward()
    # Of each block's five, the second and the fourth.
    assert counter.get_flop_counts()["Global"][torch.ops.aten.addmm] == 2 * 2 * (2 * 2 * 4 * 4)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("job"))
        return dry_run(AS_WRITTEN)
