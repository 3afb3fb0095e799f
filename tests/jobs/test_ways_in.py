"""One configuration gives one description of the job, by whichever way it comes in."""

import gc
import os
import runpy
import sys
from dataclasses import fields

import pytest
import torch

from dry_scripts import dry_run_script, write
from optracker import load_trace
from optracker.cli import main
from optracker.integrations.publishing import Publisher
from optracker.jobs import JobSpec

pytestmark = pytest.mark.filterwarnings("ignore")

# torch's fake process group lets one CPU process be rank 0 of any job.
COMMON = """
    import torch.distributed as dist
    from torch.distributed import fsdp
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def join(world_size):
        dist.init_process_group("fake", rank=0, world_size=world_size, store=FakeStore())

    def blocks():
        return nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8))

    def sharded(net, shape=(4,), **options):
        join(4)
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("a", "b")[: len(shape)])
        for module in (*net, net):
            fsdp.fully_shard(module, mesh=mesh, **options)
        return net

    data = DataLoader(torch.randn(80, 8), 4)
"""
LIGHTNING = """
    import pytorch_lightning as pl
    from optracker import OpTrackerCallback

    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = blocks()
        def training_step(self, batch):
            return self.net(batch).sum()
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1e-3)

    callbacks = [OpTrackerCallback(output_dir="out")] if "--callback" in sys.argv else []
    quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False)
    pl.Trainer(accelerator="cpu", callbacks=callbacks, **quiet, {}).fit(Model(), data)
"""
PLAIN = """
    {}
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    for batch in data:
        model(batch).float().sum().backward()
        optimizer.step()
"""
FRAMEWORK = """
    {}
    model, optimizer = prepare(model := blocks(), torch.optim.SGD(model.parameters(), 1e-3))
    for batch in data:
        framework.backward(model(batch).sum())
        optimizer.step()
"""
TRANSFORMERS = """
    from transformers import Trainer, TrainingArguments

    class Model(nn.Linear):
        def forward(self, x):
            return {{"loss": super().forward(x).sum()}}

    arguments = TrainingArguments("unused", use_cpu=True, report_to=[], save_strategy="no", {})
    rows = list(data.dataset)
    Trainer(Model(8, 8), arguments, lambda rows: {{"x": torch.stack(rows)}}, rows).train()
"""
BLOCKS = ("0", "1", "2")
FSDP2 = {"sharded_modules": BLOCKS, "fsdp_version": 2}
HALF = {"gather_dtype": "bfloat16", "reduce_dtype": "bfloat16", "precision": "bf16-true"}

# The script, and what its spec has that a plain job on one device has not.
CONFIGURATIONS = {
    "epochs with accumulation": (
        LIGHTNING.format("max_epochs=2, accumulate_grad_batches=3"),
        {"planned_steps": 14, "steps_follow_epochs": True, "accumulation": 3},
    ),
    "steps in mixed precision": (
        LIGHTNING.format("max_steps=9, max_epochs=5, precision='bf16-mixed'"),
        {"planned_steps": 9, "steps_follow_epochs": False, "precision": "bf16-mixed"},
    ),
    "switches": (
        LIGHTNING.format("max_steps=9, deterministic=True, detect_anomaly=True"),
        {
            "planned_steps": 9,
            "steps_follow_epochs": False,
            "unmodelled": ("deterministic", "detect_anomaly"),
        },
    ),
    "a plain loop's switch": (
        PLAIN.format("model = blocks(); torch.use_deterministic_algorithms(True)"),
        {"unmodelled": ("deterministic",)},
    ),
    "DDP with a hook": (
        PLAIN.format(
            "join(4); model = nn.parallel.DistributedDataParallel(blocks()); "
            "from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook; "
            "model.register_comm_hook(None, noop_hook)"
        ),
        {"world_size": 4, "strategy": "ddp", "unmodelled": ("ddp_comm_hook",)},
    ),
    "FSDP1 without sharding": (
        PLAIN.format(
            "join(4); model = fsdp.FullyShardedDataParallel(blocks(), use_orig_params=True, "
            "auto_wrap_policy=ModuleWrapPolicy({nn.Linear}), device_id=torch.device('cpu'), "
            "sharding_strategy=fsdp.ShardingStrategy.NO_SHARD)"
        ),
        {"world_size": 4, "strategy": "ddp", "sharded_modules": BLOCKS, "fsdp_version": 1},
    ),
    "FSDP2": (
        PLAIN.format("model = sharded(blocks())"),
        {"world_size": 4, "strategy": "fsdp", **FSDP2},
    ),
    "FSDP2 that keeps its weights": (
        PLAIN.format("model = sharded(blocks(), reshard_after_forward=False)"),
        {"world_size": 4, "strategy": "zero2", **FSDP2},
    ),
    "HSDP in half precision": (
        PLAIN.format(
            "policy = fsdp.MixedPrecisionPolicy(torch.bfloat16); "
            "model = sharded(blocks().bfloat16(), (2, 2), mp_policy=policy); "
            "data = [batch.bfloat16() for batch in data]"
        ),
        {"world_size": 4, "strategy": "hsdp", **FSDP2, **HALF},
    ),
    "Fabric": (
        FRAMEWORK.format(
            "from lightning_fabric import Fabric; "
            "framework = Fabric(accelerator='cpu', precision='bf16-mixed'); "
            "prepare = framework.setup"
        ),
        {"precision": "bf16-mixed"},
    ),
    "accelerate": (
        FRAMEWORK.format(
            "from accelerate import Accelerator; "
            "framework = Accelerator(cpu=True, mixed_precision='bf16'); prepare = framework.prepare"
        ),
        {"precision": "bf16-mixed", "upcasts_weights": True},
    ),
    "transformers": (
        TRANSFORMERS.format(
            "per_device_train_batch_size=4, gradient_accumulation_steps=2, num_train_epochs=3"
        ),
        {"planned_steps": 30, "steps_follow_epochs": True, "accumulation": 2}
        | {"upcasts_weights": True, "defers_reduction": True},
    ),
}


def described(facts):
    """A live run's operations show its accumulation. FSDP1 puts a level into modules' names."""
    found = {each.name: getattr(facts, each.name, None) for each in fields(JobSpec)}
    for of_script in ("arguments", "sites", "names"):  # a live run sees less of it
        del found[of_script]
    found["unmodelled"] = facts.unmodelled_settings
    found["accumulation"] = (found.pop("what_ifs") or {}).get("accumulation", facts.accumulation)
    if facts.sharded_modules:
        found["sharded_modules"] = tuple(name.rpartition(".")[2] for name in facts.sharded_modules)
    plain = {"world_size": 1, "nodes": 1, "precision": "32-true", "accumulation": 1}
    return {name: value for name, value in found.items() if value != plain.get(name)}


@pytest.fixture
def live(monkeypatch):
    """Runs a script for real in this process, and gives the facts of its trace."""
    monkeypatch.setattr(Publisher, "finish", lambda self, *_: self.published)
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])

    def run(start):
        with monkeypatch.context() as patch:
            patch.setattr(sys, "argv", ["train.py", "--callback"])
            patch.setattr(sys, "path", list(sys.path))
            patch.setattr(os, "environ", os.environ.copy())
            patch.setattr("optracker.integrations.scripts.factory.has_fit", False)
            gc.freeze()  # so that no model of an earlier test is found
            try:
                start()
            finally:
                gc.unfreeze()
                reset()
        return load_trace("out/trace.json.gz").facts

    yield run
    reset()


def reset():
    torch.use_deterministic_algorithms(False)
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    if states := sys.modules.get("accelerate.state"):
        states.AcceleratorState._reset_state(True)


@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_every_way_in_gives_the_same_spec(name, live):
    job, expected = CONFIGURATIONS[name]
    script = write(COMMON, job)

    ways = {"run": live(lambda: main(["run", "optracker.output_dir=out", script]))}
    if "OpTrackerCallback" in job:
        os.remove("out/trace.json.gz")  # noqa: PTH107
        ways["callback"] = live(lambda: runpy.run_path(script))
    ways["dry-run"] = dry_run_script(script)[0].facts

    frameworks = {"OpTrackerCallback": "lightning", "Fabric": "fabric", "Accelerator": "accelerate"}
    frameworks |= {"TrainingArguments": "transformers", "": "torch"}
    expected = expected | {"framework": next(f for word, f in frameworks.items() if word in job)}
    assert {way: described(facts) for way, facts in ways.items()} == dict.fromkeys(ways, expected)
