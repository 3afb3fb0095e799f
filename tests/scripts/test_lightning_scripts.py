"""A Lightning script that was written for GPUs is dry-run as it is."""

import pytest

from dry_scripts import calls, dry_run_script, traced, write, written
from optracker import OpTrackerError, predict

MODEL = """
    import {package} as L
    from {package}.strategies import *
    from {package}.plugins import *

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(64, 64)
        def forward(self, x):
            return self.linear(x).relu()

    class Model(L.LightningModule):
        def __init__(self, batch_size: int = 16):
            super().__init__()
            self.batch_size, self.net = batch_size, nn.Sequential(Block(), Block())
        def training_step(self, batch):
            loss = self.net(batch).sum()
            self.log("loss", loss, sync_dist=True)
            return loss
        def train_dataloader(self):
            data = [torch.zeros(64)] * 8000
            return DataLoader(data, self.batch_size, pin_memory=True, num_workers=4)
        def configure_optimizers(self):
            print(self.trainer.world_size, self.trainer.estimated_stepping_batches)
            return torch.optim.AdamW(self.parameters(), fused=True)
"""
LIGHTNING = MODEL.format(package="lightning.pytorch")
BLOCKS = ("net.0", "net.1")


def fitted(arguments, *parts, **options):
    fit = f"L.Trainer(accelerator='gpu', {arguments}).fit(Model())"
    return traced(LIGHTNING, *parts, fit, **options)


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_the_trainers_arguments_become_the_facts_of_the_job(package, capsys):
    trace = traced(
        MODEL.format(package=package),
        """
        L.Trainer(
            accelerator="gpu", devices=4, num_nodes=2, strategy="fsdp", precision="16-mixed",
            max_epochs=3, accumulate_grad_batches=2, gradient_clip_val=1.0,
        ).fit(torch.compile(Model(), mode="reduce-overhead"), ckpt_path="absent.ckpt")
        raise AssertionError("the script goes no further than its traced step")
        """,
    )

    assert trace.notes == ()
    facts, steps = trace.facts, 3 * 32  # a rank has 1,000 samples: 63 batches
    assert (facts.world_size, facts.nodes, facts.strategy) == (8, 2, "fsdp")
    assert (facts.precision, facts.batch_size, facts.accumulation) == ("16-mixed", 16, 1)
    assert facts.what_ifs == {"accumulation": 2, "compile": "reduce-overhead"}
    assert (facts.planned_steps, facts.steps_follow_epochs) == (steps, True)
    assert (facts.sharded_modules, facts.compiled_modules) == ((), ("",))
    assert (facts.loader_workers, facts.optimizers[0].fused) == (4, True)
    assert capsys.readouterr().out == f"8 {steps}\n"
    assert [op.module for op in calls(trace, "aten::linear")] == ["net.0.linear", "net.1.linear"]
    assert any("norm" in op.name for op in trace.operations)
    assert written() == []


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("devices=[0, 2]", {"world_size": 2, "strategy": "ddp"}),
        ("devices='auto', strategy='ddp_spawn'", {"world_size": 1, "strategy": None}),
        ("devices=2, strategy='deepspeed_stage_1'", {"strategy": "zero1"}),
        (
            "devices=2, strategy=DeepSpeedStrategy(stage=3, offload_optimizer=True)",
            {"strategy": "fsdp", "what_ifs": {"offload": "optimizer"}},
        ),
        (
            "devices=2, strategy=DeepSpeedStrategy(config={'zero_optimization': {'stage': 2}})",
            {"strategy": "zero2", "unmodelled_settings": None},
        ),
        (
            "devices=2, strategy=FSDPStrategy(auto_wrap_policy={Block}, "
            "activation_checkpointing_policy={Block}, sharding_strategy='HYBRID_SHARD')",
            {
                "strategy": "hsdp",
                "sharded_modules": BLOCKS,
                "checkpointed_modules": BLOCKS,
                "what_ifs": {"checkpointing": "full"},
            },
        ),
        (
            "devices=2, strategy=FSDPStrategy(sharding_strategy='SHARD_GRAD_OP', auto_wrap_policy="
            "lambda module, recurse, nonwrapped_numel: recurse or nonwrapped_numel > 4000)",
            {"strategy": "zero2", "sharded_modules": ("net.0.linear", "net.1.linear")},
        ),
        (
            "plugins=BitsandbytesPrecision('nf4-dq', ignore_modules={'net.1'})",
            {"precision": "bf16-true", "what_ifs": {"quantize": "nf4"}},
        ),
        (
            "precision='transformer-engine'",
            {
                "precision": "bf16-true",
                "what_ifs": {"fp8": "tensorwise"},
                "fp8_library": "transformer_engine",
            },
        ),
        ("plugins=[MixedPrecision('16-mixed', 'cuda')]", {"precision": "16-mixed"}),
        ("devices=2, sync_batchnorm=True", {"unmodelled_settings": ("sync_batchnorm",)}),
        ("max_steps=1", {"planned_steps": 1}),
    ],
)
def test_strategies_and_plugins(arguments, expected):
    facts = fitted(arguments).facts

    assert {name: getattr(facts, name) for name in expected} == expected


def test_model_parallel_strategy_leaves_the_model_whole():
    trace = fitted(
        "devices=8, max_epochs=1, "
        "strategy=ModelParallelStrategy(data_parallel_size=4, tensor_parallel_size=2)",
        """
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
        from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

        class Model(Model):
            def configure_model(self):
                with torch.device("meta"):
                    self.net = nn.Sequential(Block(), Block())
                policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
                for block in self.net:
                    plan = {"linear": ColwiseParallel()}
                    parallelize_module(block, self.device_mesh["tensor_parallel"], plan)
                    fully_shard(block, mesh=self.device_mesh["data_parallel"], mp_policy=policy)
        """,
    )

    facts = trace.facts
    assert (facts.world_size, facts.strategy, facts.sharded_modules) == (8, "fsdp", BLOCKS)
    assert (facts.gather_dtype, facts.reduce_dtype) == ("bfloat16", "float32")
    assert facts.what_ifs == {"tensor_parallel": 2, "sequence_parallel": False}
    assert facts.planned_steps == 8000 // 4 // 16
    assert trace.parameters[0].shape == (64, 64)


def test_selective_checkpointing_inside_fsdps_units():
    facts = fitted(
        "devices=2, strategy=FSDPStrategy(auto_wrap_policy={wrappers.CheckpointWrapper})",
        """
        from functools import partial
        from torch.distributed.algorithms._checkpoint import checkpoint_wrapper as wrappers
        from torch.utils.checkpoint import create_selective_checkpoint_contexts as contexts

        class Model(Model):
            def configure_model(self):
                keep = partial(contexts, [torch.ops.aten.addmm.default])
                wrap = partial(wrappers.checkpoint_wrapper, context_fn=keep)
                wrappers.apply_activation_checkpointing(self, wrap, lambda m: type(m) is Block)
        """,
    ).facts

    assert facts.what_ifs == {"checkpointing": "selective"}
    assert facts.sharded_modules == facts.checkpointed_modules == BLOCKS


def test_overrides_beat_the_trainer_and_the_scripts_own_callback():
    script = write(
        LIGHTNING,
        """
        from optracker import OpTrackerCallback
        callback = OpTrackerCallback(device="L4", targets=["T4"])
        L.Trainer(devices=8, max_epochs=1, callbacks=[callback]).fit(Model())
        """,
    )

    trace, settings = dry_run_script(script, (), ["trainer.devices=2", "optracker.targets=[A100]"])

    assert (trace.facts.world_size, trace.facts.planned_steps) == (2, 250)
    assert [settings.device.name[:2], settings.targets[0].name[:4]] == ["L4", "A100"]
    assert written() == []


@pytest.mark.parametrize("asks_for_values", [False, True])
def test_one_validation_batch_is_traced_or_said_to_be_left_out(asks_for_values):
    trace = fitted(
        "max_epochs=2",
        f"""
        class Model(Model):
            def val_dataloader(self):
                return DataLoader(torch.zeros(320, 64), 32)
            def validation_step(self, batch):
                output = self.net(batch)
                return output.to_sparse() if {asks_for_values} else output
        """,
    )

    assert trace.facts.validation_batches_per_step == pytest.approx(10 / 500)
    shapes = [step.operations[0].inputs[0].shape for step in trace.validation]
    assert shapes == ([] if asks_for_values else [(32, 64)])
    assert any("Validation is left out" in note for note in trace.notes) == asks_for_values


def test_mixed_precision_is_predicted_as_the_what_if_is():
    asked = predict(fitted("precision='bf16-mixed'"), "H100", data_wait_ms=0)
    what_if = predict(fitted(""), "H100", precision="bf16-mixed", data_wait_ms=0)

    assert asked.run_time_ms == pytest.approx(what_if.run_time_ms, rel=0.03)


def test_lightning_cli_with_loggers_and_callbacks_writes_nothing():
    trace = traced(
        LIGHTNING,
        """
        from lightning.pytorch.cli import LightningCLI

        class Average(L.Callback):
            def on_train_batch_end(self, trainer, model, *_):
                model.net[0].linear.weight.detach().cumsum(0)
                trainer.logger.experiment.add_text("any", "thing")
                trainer.save_checkpoint("fake.ckpt")

        callbacks = [Average(), L.callbacks.ModelCheckpoint(every_n_train_steps=1)]
        loggers = [L.loggers.CSVLogger("logs"), L.loggers.WandbLogger(), L.loggers.MLFlowLogger()]
        loggers[1].watch(None)
        LightningCLI(Model, trainer_defaults={"callbacks": callbacks})
        """,
        arguments=[
            "fit",
            "--model.batch_size=4",
            "--trainer.devices=2",
            "--trainer.max_steps=7",
            "--trainer.logger=WandbLogger",
        ],
    )

    assert (trace.facts.batch_size, trace.facts.world_size, trace.facts.planned_steps) == (4, 2, 7)
    assert len(calls(trace, "aten::cumsum")) == 1
    assert written() == []


def test_the_users_own_hydra_app(tmp_path):
    (tmp_path / "job.yaml").write_text("trainer: {_target_: lightning.Trainer, devices: 2}")

    trace = traced(
        LIGHTNING,
        """
        import hydra

        @hydra.main(config_path=".", config_name="job", version_base="1.3")
        def main(config):
            hydra.utils.instantiate(config.trainer).fit(Model())

        main()
        """,
        arguments=["trainer.devices=4", "hydra.job.chdir=true", "hydra/job_logging=none"],
    )

    assert trace.facts.world_size == 4
    assert tmp_path.samefile(".")


def test_fabric():
    trace = traced(
        LIGHTNING,
        """
        from lightning.fabric import Fabric, strategies

        strategy = strategies.FSDPStrategy(auto_wrap_policy={Block})
        fabric = Fabric(accelerator="cuda", devices=4, strategy=strategy, precision="bf16-true")
        fabric.launch()
        with fabric.init_module(empty_init=True):
            model = torch.compile(nn.Sequential(Block(), Block()))
        model = fabric.setup_module(model)
        optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters()))
        fabric.load_raw("absent.pt", model)
        loader = fabric.setup_dataloaders(DataLoader(torch.zeros(800, 64), 8))
        assert (fabric.world_size, len(loader)) == (4, 25)
        for number, batch in enumerate(loader, 1):
            with fabric.no_backward_sync(model, enabled=number % 3 != 0):
                fabric.backward(model(batch).sum())
            if number % 3 == 0:
                fabric.clip_gradients(model, optimizer, max_norm=1.0)
                optimizer.step()
                optimizer.zero_grad()
                fabric.save("fake.pt", {"model": model})
        """,
    )

    facts = trace.facts
    assert (facts.world_size, facts.strategy, facts.precision) == (4, "fsdp", "bf16-true")
    assert facts.what_ifs == {"compile": True, "accumulation": 3}
    assert (facts.sharded_modules, facts.compiled_modules) == (("0", "1"), ("",))
    assert [op.module for op in calls(trace, "aten::linear")] == ["0.linear", "1.linear"]
    assert written() == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("strategy='fdsp'", "Did you mean fsdp"), ("devices=0", "devices: expected")],
)
def test_a_wrong_argument_is_named(arguments, message):
    with pytest.raises(OpTrackerError, match=message):
        fitted(arguments)
