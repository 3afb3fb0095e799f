"""A script's settings reach the trace of its dry run, and the memory that is predicted."""

import json
from pathlib import Path

import pytest
import yaml

from dry_scripts import traced
from optracker import predict
from optracker.jobs.accelerate_launch import FILE_VARIABLE
from optracker.jobs.mesh import ULYSSES

pytestmark = pytest.mark.filterwarnings("ignore")

WEIGHTS = 8 * 1024**2
ON_FOUR = ["optracker.gpus=4"]
NET = """
    def net():
        return nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(8)))

    data = DataLoader(torch.randn(256, 1024), 2)
"""
LIGHTNING = """
    import pytorch_lightning as pl
    from pytorch_lightning.strategies import *

    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net()
        def training_step(self, batch):
            return self.net(batch).sum()
        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), fused=True)

    pl.Trainer(devices=4, max_steps=9, {}).fit(Model(), data)
"""
TRAINER = """
    from transformers import Trainer, TrainingArguments

    class Model(nn.Module):
        _no_split_modules = ["Linear"]
        def __init__(self):
            super().__init__()
            self.net = net().to({})
        def forward(self, x):
            return {{"loss": self.net(x).sum()}}

    arguments = TrainingArguments("unused", optim="adamw_torch_fused", max_steps=9, {})
    Trainer(Model(), arguments, lambda rows: {{"x": torch.stack(rows)}}, list(data.dataset)).train()
"""
ACCELERATE = """
    from accelerate import *
    from accelerate.utils import GradientAccumulationPlugin

    accelerator, model = Accelerator({}), net()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    model, optimizer, data = accelerator.prepare(model, optimizer, data)
    for batch in data:
        with accelerator.accumulate(model):
            accelerator.backward(model(batch).sum())
            optimizer.step()
            optimizer.zero_grad()
"""
PLAIN = """
    from contextlib import nullcontext
    from torch.distributed import fsdp

    torch.distributed.init_process_group("nccl")
    {}
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for number, batch in enumerate(data, 1):
        is_last = number % 4 == 0
        with {} or nullcontext():
            model(batch.cuda()).sum().backward()
        if is_last:
            optimizer.step()
            optimizer.zero_grad()
"""
FABRIC = """
    from lightning_fabric import Fabric

    fabric = Fabric(devices=4, strategy="fsdp")
    fabric.launch()
    model = fabric.setup(net())
    optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters()))
    for number, batch in enumerate(fabric.setup_dataloaders(data), 1):
        with fabric.no_backward_sync(model, enabled=number % 4 > 0):
            fabric.backward(model(batch).sum())
        if number % 4 == 0:
            optimizer.step()
            optimizer.zero_grad()
"""
ZERO3 = {"bf16": {"enabled": "auto"}, "zero_optimization": {"stage": 3}}


def state_bytes_per_weight(trace):
    memory = predict(trace, "H100").memory
    return (memory.weights_bytes + memory.optimizer_bytes) * trace.facts.world_size / WEIGHTS


@pytest.mark.parametrize(
    "script",
    [
        LIGHTNING.format("strategy='deepspeed_stage_3', precision='bf16-mixed'"),
        TRAINER.format("torch.float32", f"bf16=True, deepspeed={json.dumps(ZERO3)!r}"),
        TRAINER.format("torch.bfloat16", f"bf16=True, deepspeed={ZERO3}"),
        ACCELERATE.format("mixed_precision='bf16', deepspeed_plugin=DeepSpeedPlugin(zero_stage=3)"),
    ],
    ids=["Lightning", "fp32 model", "bf16 model", "accelerate"],
)
def test_deepspeed_trains_a_half_model_with_master_weights(script):
    trace = traced(NET, script, overrides=ON_FOUR)

    assert (trace.facts.precision, trace.facts.unmodelled_settings) == ("bf16-true", None)
    assert {weight.dtype for weight in trace.parameters} == {"bfloat16"}
    assert not any(op.autocast for op in trace.operations)
    assert state_bytes_per_weight(trace) == pytest.approx(2 + 4 + 8, abs=0.01)


def test_the_trainers_fsdp_upcasts_wraps_and_defers():
    options = "bf16=True, fsdp='full_shard auto_wrap', gradient_accumulation_steps=4"
    trace = traced(NET, TRAINER.format("torch.bfloat16", options), overrides=ON_FOUR)

    assert trace.facts.sharded_modules == tuple(f"net.{number}" for number in range(8))
    assert (trace.facts.defers_reduction, trace.facts.unmodelled_settings) == (True, None)
    assert state_bytes_per_weight(trace) == pytest.approx(4 + 8, abs=0.01)


def test_validation_holds_the_master_weights_too():
    script = LIGHTNING.format("strategy='deepspeed_stage_3', precision='bf16-true'")
    script = script.replace(
        "def training_step",
        "def validation_step(self, batch):\n"
        "            self.net(batch.repeat(2**20, 1))\n        def training_step",
    )
    trace = traced(NET, script.replace("Model(), data", "Model(), data, data"))

    assert predict(trace, "H100").memory.activations_bytes > 2**32
    assert state_bytes_per_weight(trace) == pytest.approx(2 + 4 + 8, abs=0.01)


FSDP2 = "model = fsdp.fully_shard(net())"
SYNCING = "gradient_accumulation_plugin=GradientAccumulationPlugin(4, sync_each_batch=True)"


@pytest.mark.parametrize(
    ("script", "defers"),
    [
        (ACCELERATE.format("gradient_accumulation_steps=4"), True),
        (ACCELERATE.format(SYNCING), None),
        (PLAIN.format(FSDP2, "model.set_requires_gradient_sync(is_last)"), True),
        (PLAIN.format(FSDP2, "model.set_requires_gradient_sync(True)"), None),
        (
            PLAIN.format(
                "model = fsdp.FullyShardedDataParallel(net())", "not is_last and model.no_sync()"
            ),
            True,
        ),
        (FABRIC, True),
    ],
    ids=["accumulate", "sync_each_batch", "FSDP2", "FSDP2 that syncs", "FSDP1", "Fabric"],
)
def test_no_sync_is_seen(script, defers):
    facts = traced(NET, script, overrides=ON_FOUR).facts

    assert (facts.defers_reduction, facts.what_ifs) == (defers, {"accumulation": 4})
    assert facts.unmodelled_settings is None


@pytest.mark.parametrize(
    ("script", "name"),
    [
        (
            LIGHTNING.format("strategy=DDPStrategy(model_averaging_period=2)"),
            "model_averaging_period",
        ),
        (LIGHTNING.format("strategy=type('Own', (DDPStrategy,), {})()"), "Own"),
        (
            PLAIN.format("model = fsdp.fully_shard(net(), reshard_after_forward=2)", 0),
            "reshard_after_forward=2",
        ),
        (
            PLAIN.format(FSDP2, "model.set_reshard_after_backward(is_last)"),
            "reshard_after_backward=False",
        ),
        (
            ACCELERATE.format("parallelism_config=ParallelismConfig(sp_size=4)"),
            ULYSSES,
        ),
    ],
    ids=lambda each: "" if "\n" in each else each,
)
def test_what_is_not_modelled_is_named(script, name):
    assert traced(NET, script, overrides=ON_FOUR).facts.unmodelled_settings == (name,)


@pytest.mark.parametrize(
    "script",
    [ACCELERATE.format(""), TRAINER.format("torch.float32", "")],
    ids=["own loop", "Trainer"],
)
@pytest.mark.parametrize(
    ("config", "strategy", "precision"),
    [
        ({"distributed_type": "MULTI_GPU"}, "ddp", "bf16-mixed"),
        ({"distributed_type": "FSDP", "fsdp_config": {"fsdp_version": 2}}, "fsdp", "bf16-mixed"),
        (
            {"distributed_type": "DEEPSPEED", "deepspeed_config": {"zero_stage": 1}},
            "zero1",
            "bf16-true",
        ),
    ],
    ids=["DDP", "FSDP", "DeepSpeed"],
)
def test_the_launchers_config_file_is_followed(script, config, strategy, precision, monkeypatch):
    common = {"num_processes": 4, "num_machines": 2, "mixed_precision": "bf16"}
    Path("launch.yaml").write_text(yaml.dump(config | common))
    monkeypatch.setenv(FILE_VARIABLE, "launch.yaml")

    trace = traced(NET, script)
    facts = trace.facts

    assert (facts.world_size, facts.nodes, facts.unmodelled_settings) == (4, 2, None)
    assert (facts.strategy, facts.precision) == (strategy, precision)
    assert any("launch.yaml was read" in note for note in trace.notes)
