"""Run by test_distributed.py: one model under ddp_spawn, under ddp untracked, and under ddp."""

import json
import os
import time
from pathlib import Path

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader

from optracker import OperationTracker, OpTrackerCallback


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(6, 12), nn.Dropout(0.3), nn.Linear(12, 1))

    def on_train_start(self):
        torch.manual_seed(self.global_rank)

    def training_step(self, batch, batch_idx):
        return self.layers(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def fit(strategy, callbacks):
    pl.seed_everything(0)
    model, data = Model(), DataLoader(torch.randn(144, 6), batch_size=4)
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=strategy,
        max_epochs=1,
        accumulate_grad_batches=2,
        callbacks=list(callbacks),
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(model, data)
    result = {"weights": [parameter.tolist() for parameter in model.parameters()]}
    for callback in callbacks:
        facts = callback.trace.facts
        result["steps"] = callback.trace.steps
        result["facts"] = [facts.world_size, facts.strategy, facts.planned_steps]
        result["step_ms"] = callback.predictions["L4"].run_time_ms
    name = f"{strategy if callbacks else 'untracked'}-{trainer.global_rank}.json"
    Path(name).write_text(json.dumps(result))


def outlast_a_step():
    """A collective that ended after the profiler had stopped would write into freed memory."""
    with OperationTracker(nn.Linear(1, 1)).track():
        torch.ones(1)
        time.sleep(0.1 * torch.distributed.get_rank())
        work = torch.distributed.all_reduce(torch.ones(1), async_op=True)
    assert work.is_completed()


if __name__ == "__main__":
    if "LOCAL_RANK" not in os.environ:  # ddp runs this file again for its second process
        import mlflow

        with mlflow.start_run(run_name="spawned"):
            fit("ddp_spawn", [OpTrackerCallback(targets=["L4"])])
    fit("ddp", [])
    fit("ddp", [OpTrackerCallback(targets=["L4"])])
    torch.distributed.barrier()
    if hasattr(torch._C._distributed_c10d, "_dump_fr_trace_json"):
        outlast_a_step()
