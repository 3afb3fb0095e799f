"""What a plan offers and prints for jobs on which the obvious change would do harm."""

import ast
import re
from dataclasses import replace

import pytest
import pytorch_lightning as pl
import torch
from torch import nn

from dry_scripts import traced
from optracker import OpTrackerCallback, dry_run, plan, predict

MODEL = """
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(2048, 8192), nn.Linear(8192, 2048)

    def forward(self, x):
        return x + self.down(self.up(x).relu())

net = nn.Sequential(*(Block() for _ in range(4))).cuda()
data = torch.ones(64, 256, 2048)
"""
LIGHTNING = """
import lightning.pytorch as L
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy

class Job(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = net

    def training_step(self, batch):
        return self.net(batch).mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

job = Job()
L.Trainer({}).fit(job, DataLoader(data, batch_size=16))
"""
LOOP = """
optimizer = torch.optim.AdamW(net.parameters())
for step in range(100):
    net(torch.randn(16, 256, 2048, device="cuda")).mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""
PLAIN = {"compile": False, "checkpointing": "none", "tensor_parallel": 1}


def lightning_job(arguments):
    return traced(MODEL, LIGHTNING.format(arguments))


def words(row):
    return " ".join(row.code.replace("#", "").split())


def test_only_what_differs_is_printed_with_its_line_and_its_old_value():
    trace = lightning_job("max_epochs=3, gradient_clip_val=1.0")
    (row,) = plan(trace, "H100", gpus=2, strategy="ddp", optimizer="foreach", **PLAIN)

    assert row.code.splitlines() == [
        "# train.py:31, arguments of DataLoader:",
        "batch_size=8,  # was 16",
        "",
        "# train.py:31, arguments of Trainer:",
        "devices=2,  # was 1",
        "",
        "# Launch it, with its own arguments:",
        "#   python train.py",
    ]
    assert row.trainer_args["max_epochs"] == 3
    (same,) = plan(trace, "H100", gpus=1, batch_size=16, optimizer="foreach", **PLAIN)
    assert same.code.startswith("# The script needs no change.")


def test_a_larger_global_batch_ends_a_run_of_steps_sooner():
    trace = lightning_job("max_steps=100, val_check_interval=4")
    (row,) = plan(trace, "H100", gpus=2, batch_size=16, accumulation=2)

    assert "max_steps=25,  # was 100" in row.code
    assert "val_check_interval=8,  # was 4" in row.code
    assert row.trainer_args["max_steps"] == 25


@pytest.mark.parametrize("gpu", ["T4", "H100"])
def test_a_job_that_lightning_clips_gets_no_fused_optimizer_under_mixed_precision(gpu):
    trace = lightning_job('max_steps=9, gradient_clip_val=1.0, precision="bf16-mixed"')

    assert {row.recipe.optimizer for row in plan(trace, gpu)} == {"foreach"}
    (asked,) = plan(trace, gpu, gpus=1, optimizer="fused")
    assert asked.code.startswith("# This may fail")


def test_fp16_is_sharded_by_the_only_strategy_of_lightning_that_takes_it():
    trace = lightning_job('max_steps=9, precision="16-mixed"')
    (row,) = plan(trace, "V100", gpus=4, strategy="fsdp")

    assert "ModelParallelStrategy" not in row.code
    made = re.search(r"FSDPStrategy\(.*?\n\)", row.code, re.DOTALL)[0]
    assert f'{made},  # was "auto"; untested' in row.code
    changed = lightning_job(f'max_steps=9, precision="16-mixed", devices=4, strategy={made}')
    assert changed.facts.sharded_modules == tuple(f"net.{n}" for n in range(4))


@pytest.mark.parametrize(
    ("strategy", "line"),
    [
        ('"deepspeed_stage_2"', 'strategy=DeepSpeedStrategy( stage=3, ), was "deepspeed_stage_2"'),
        ("DeepSpeedStrategy(stage=1)", "arguments of DeepSpeedStrategy: stage=3, was 1"),
        ('DeepSpeedStrategy(config={"zero_optimization": {"stage": 2}})', "stage: 3 was 2"),
        ('FSDPStrategy(sharding_strategy="NO_SHARD")', '="FULL_SHARD", was "NO_SHARD"'),
    ],
)
def test_a_job_keeps_its_own_library_for_sharding(strategy, line):
    trace = lightning_job(f"max_steps=9, devices=2, strategy={strategy}")
    (row,) = plan(trace, "H100", gpus=2, strategy="fsdp")

    assert f"{line}; untested" in words(row)
    assert "fully_shard" not in row.code


def test_zero2_gathers_in_every_batch_unless_deepspeed_runs_it():
    def growth(strategy):
        trace = lightning_job(f"max_steps=9, devices=8, strategy={strategy!r}")
        one, ten = (predict(trace, "H100", strategy="zero2", accumulation=n) for n in (1, 10))
        return ten.communication_ms / one.communication_ms

    assert growth("ddp") == pytest.approx(10)
    assert growth("deepspeed_stage_2") == pytest.approx(5.5, rel=0.05)


def test_what_a_loop_hides_is_said_in_words_and_marked():
    asked = {"gpus": 2, "strategy": "ddp", "accumulation": 2, "tensor_parallel": 1}
    (row,) = plan(traced(MODEL, LOOP), "H100", **asked)

    assert "Untested: Give each process batches of 4 samples, not 16." in words(row)
    assert "Untested: Change the loop's accumulation, and the loss's divisor, from 1 to 2" in words(
        row
    )
    assert "continue" not in row.code
    assert row.code.endswith("torchrun --nproc-per-node 2 train.py")


def test_the_line_that_would_save_only_shards_is_named():
    trace = traced(MODEL, LOOP, "torch.save(net.state_dict(), 'net.pt')")
    (row,) = plan(trace, "H100", gpus=2, strategy="fsdp", **PLAIN)

    assert "saving it loses the rest, as at train.py:21." in words(row)


def test_a_line_that_counts_on_the_loaders_length_is_named():
    loop = """
    optimizer = torch.optim.AdamW(net.parameters())
    loader = DataLoader(data, batch_size=16)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(loader))
    for batch in loader:
        net(batch.cuda()).mean().backward()
        optimizer.step()
    """
    rows = plan(traced(MODEL, loop), "H100", gpus=1, accumulation=[1, 2])

    warned = {row.recipe.accumulation: "changes. See train.py:18:" in words(row) for row in rows}
    assert warned == {1: False, 2: True}


def test_a_line_that_also_makes_the_validation_loader_gets_no_sampler():
    loop = """
    optimizer = torch.optim.AdamW(net.parameters())
    parts = torch.utils.data.random_split(data, [48, 16])
    training, validation = (DataLoader(part, batch_size=16, shuffle=True) for part in parts)
    for batch in training:
        net(batch.cuda()).mean().backward()
        optimizer.step()
    """
    (row,) = plan(traced(MODEL, loop), "H100", gpus=2, strategy="ddp", **PLAIN)

    assert "sampler=" not in row.code
    assert "Give the training loader of train.py:18, and no other," in words(row)
    assert "Seed the split at train.py:17" in words(row)


def test_lightning_is_not_sharded_under_an_average_and_names_a_hook_of_each_batch():
    hook = "callbacks=[type('Hook', (L.Callback,), {'on_train_batch_end': lambda *_: None})()"
    trace = lightning_job(f"max_epochs=9, {hook}, L.callbacks.StochasticWeightAveraging(0.1)]")
    (row,) = plan(trace, "H100", gpus=2, strategy="fsdp", accumulation=2, **PLAIN)

    assert "may fail, and is untested: the job copies its model" in words(row)
    assert "on_train_batch_end now runs 2 times for each update, not 1" in words(row)


def test_a_script_with_its_own_start_of_processes_gets_no_second():
    start = "import os\nif 'RANK' in os.environ:\n    torch.distributed.init_process_group()\n"
    (row,) = plan(traced(start, MODEL, LOOP), "H100", gpus=2, strategy="fsdp")

    assert "init_process_group" not in row.code
    assert "fully_shard" not in row.code
    assert "Plan again with optracker.gpus=2" in words(row)


def test_a_loop_that_calls_parts_of_its_model_is_not_sharded():
    loop = LOOP.replace("net(torch", "net[1](net[0](torch").replace('"cuda"))', '"cuda")))')
    rows = plan(traced(MODEL, loop), "H100", gpus=[2, 8], accumulation=1)

    assert {(row.recipe.strategy, row.recipe.tensor_parallel) for row in rows} == {("ddp", 1)}
    assert all("apply_plan" not in row.code for row in rows)


def test_blocks_that_are_never_called_are_not_wrapped():
    listed = """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.ModuleList([Block(), Block()]) for _ in range(4))

        def forward(self, x):
            for first, second in self.layers:
                x = second(first(x))
            return x

    net = Net().cuda()
    """
    trace = traced(MODEL, listed, LOOP)

    assert all("block" not in row.code for row in plan(trace, ["T4", "H100"], gpus=[1, 8]))
    (asked,) = plan(trace, "H100", gpus=1, checkpointing="full")
    assert "blocks are lists of modules" in words(asked)


def test_a_recipe_without_code_in_the_framework_gets_words_and_no_other_recipe():
    (row,) = plan(traced(MODEL, LOOP), "H100", gpus=2, strategy="zero1", **PLAIN)

    assert "Change strategy from ddp to zero1." in words(row)
    assert "fully_shard" not in row.code


def test_layers_are_not_split_around_code_that_reshapes_their_features():
    fused = MODEL.replace("self.up(x).relu()", "self.up(x).view(-1, 256, 8192).relu()")
    plain, reshaping = (
        plan(traced(model, LOOP), "H100", gpus=2, tensor_parallel=2)[0] for model in (MODEL, fused)
    )

    assert "This may fail" not in plain.code
    assert "This may fail, and is untested: 0 gets a part of the features" in words(reshaping)


def test_no_value_of_the_script_gets_into_the_trace():
    loop = """
    optimizer = torch.optim.AdamW(net.parameters())
    for batch in DataLoader({"hf_secret": data}["hf_secret"], batch_size=16):
        net(batch.cuda()).mean().backward()
        optimizer.step()
    """
    facts = traced(MODEL, loop, arguments=["--token", "hf_secret"]).facts

    assert "loader" in facts.sites
    assert "hf_secret" not in repr(facts)


class Small(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(8, 8) for _ in range(3)))

    def training_step(self, batch):
        return self.layers(batch).mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


@pytest.mark.slow
def test_a_live_run_gets_the_same_changes_without_lines():
    callback = OpTrackerCallback(targets=["H100"])
    trainer = pl.Trainer(max_epochs=2, callbacks=[callback], logger=False, accelerator="cpu")
    trainer.fit(Small(), torch.utils.data.DataLoader(torch.ones(64, 8), 8))
    (row,) = plan(callback.trace, "H100", gpus=2, strategy="fsdp", accumulation=1, **PLAIN)

    assert "# Arguments of the training DataLoader:\nbatch_size=4,  # was 8" in row.code
    assert "from pytorch_lightning.strategies import ModelParallelStrategy" in row.code
    assert "# Add before the call of fit:\napply_plan(model)" in row.code
    assert row.trainer_args["max_epochs"] == 2
    ast.parse(row.code)


def test_a_trace_that_does_not_tell_its_framework_gets_words():
    trace = dry_run(Small, lambda: torch.ones(8, 8))
    trace = replace(trace, facts=replace(trace.facts, framework=None))
    (row,) = plan(trace, "H100", gpus=2, accumulation=1, strategy="ddp")

    assert "Untested: Change batch_size from 8 to 4." in words(row)
    assert all(line.startswith("#") for line in filter(None, row.code.splitlines()))
