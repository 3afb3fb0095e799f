"""The readers, on what only a machine with GPUs could run."""

from dataclasses import replace

import pytest
import torch
from accelerate import FullyShardedDataParallelPlugin
from pytorch_lightning import strategies
from pytorch_lightning.plugins import FSDPPrecision
from torch.distributed.fsdp import CPUOffload, MixedPrecision, ShardingStrategy
from transformers import TrainingArguments

from lightning_jobs import fit, silent
from optracker import OpTrackerError, predict
from optracker.analysis import assess
from optracker.jobs import JobSpec
from optracker.jobs.accelerate import from_accelerator
from optracker.jobs.deepspeed import from_deepspeed
from optracker.jobs.fp8 import from_transformer_engine
from optracker.jobs.fsdp import from_fsdp1
from optracker.jobs.liger import from_liger
from optracker.jobs.lightning import from_strategy
from optracker.jobs.live import of_layouts
from optracker.jobs.mesh import from_mesh
from optracker.jobs.spec import OFFLOAD
from optracker.jobs.transformers import from_training_arguments
from optracker.loops.discovery import discover
from optracker.prediction.unmodelled import may_raise_memory
from optracker.report import logged
from optracker.settings import Settings

pytestmark = pytest.mark.filterwarnings("ignore")


def training_arguments(**given):
    arguments = TrainingArguments("unused")
    vars(arguments).update(given)  # as they are before `__post_init__`, which asks for a GPU
    return from_training_arguments(arguments)


def plugin(**options):
    return from_accelerator({"fsdp_plugin": FullyShardedDataParallelPlugin(**options)})


def deepspeed_strategy(config):
    strategy = object.__new__(strategies.DeepSpeedStrategy)  # DeepSpeed itself is not installed
    strategy.config = config
    return from_strategy(strategy, "32-true")


ZERO2 = {"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}}
GRAD_OP = ShardingStrategy.SHARD_GRAD_OP


@pytest.mark.parametrize(
    "read",
    [
        lambda: from_fsdp1({"sharding_strategy": GRAD_OP, "cpu_offload": CPUOffload(True)}),
        lambda: from_strategy(
            strategies.FSDPStrategy(sharding_strategy="SHARD_GRAD_OP", cpu_offload=True), "32-true"
        ),
        lambda: plugin(sharding_strategy="SHARD_GRAD_OP", cpu_offload=True),
        lambda: plugin(fsdp_version=2, reshard_after_forward=False, cpu_offload=True),
        lambda: training_arguments(fsdp="shard_grad_op offload"),
        lambda: training_arguments(
            fsdp=True, fsdp_config='{"fsdp_reshard_after_forward": false, "cpu_offload": true}'
        ),
        lambda: training_arguments(deepspeed=ZERO2),
        lambda: deepspeed_strategy(ZERO2),
        lambda: from_deepspeed(' {"zero_optimization": {"stage": 2, "cpu_offload": true}}'),
    ],
)
def test_every_spelling_of_zero2_with_offload(read):
    spec = read()

    assert (spec.strategy, spec.unmodelled) == ("zero2", ())
    assert spec.what_ifs == {"offload": "optimizer" if spec.deepspeed else "weights"}


CPU = {"device": "cpu", "pin_memory": True}


@pytest.mark.parametrize(
    ("stage", "optimizer", "weights", "offload", "named"),
    [
        (3, CPU, CPU, "weights", ""),
        (3, CPU, {"device": "none"}, "optimizer", ""),
        (2, CPU, CPU, "optimizer", ""),
        (0, CPU, None, None, ""),
        (3, None, CPU, "weights", "without offload_optimizer"),
        (3, CPU | {"ratio": 0.3}, None, "optimizer", "ratio=0.3"),
        (3, CPU, {"device": "nvme", "nvme_path": "/nvme"}, "weights", "NVMe"),
    ],
)
def test_deepspeeds_offload(stage, optimizer, weights, offload, named):
    zero = {"stage": stage, "offload_optimizer": optimizer, "offload_param": weights}
    spec = from_deepspeed({"zero_optimization": zero})

    assert spec.what_ifs.get("offload") == offload
    assert [named in each for each in spec.unmodelled] == ([True] if named else [])


def test_a_live_run_is_offloaded_only_where_its_operations_do_not_show_it():
    spec = from_fsdp1({"cpu_offload": CPUOffload(True)})

    on_cpu, on_gpu = (spec.facts(is_dry=False, on_gpu=each) for each in (False, True))

    assert (on_cpu["what_ifs"], on_cpu["unmodelled_settings"]) == ({"offload": "weights"}, None)
    assert (on_gpu["what_ifs"], on_gpu["unmodelled_settings"]) == (None, (OFFLOAD,))
    assert on_gpu["traced_what_ifs"] == {"offload": "weights"}


@pytest.mark.parametrize(
    ("switches", "loss", "fused", "is_named"),
    [
        ({}, "model", True, False),
        ({"rope": False, "rms_norm": False, "swiglu": False}, "model", "loss", False),
        ({"rms_norm": False}, "model", "loss", True),
        ({"fused_linear_cross_entropy": False}, "model", None, True),
        ({}, "script", None, True),
        ({"fused_linear_cross_entropy": False}, None, True, False),
    ],
)
def test_liger_is_credited_with_no_more_than_it_does(switches, loss, fused, is_named):
    spec = from_liger(switches, loss)

    assert spec.what_ifs.get("fused_kernels") == fused
    assert len(spec.unmodelled) == is_named
    assert not any(map(may_raise_memory, spec.unmodelled))


@pytest.mark.parametrize(
    ("kind", "fp8", "is_named"),
    [("MXFP8BlockScaling", "mxfp8", False), ("NVFP4BlockScaling", "tensorwise", True)],
)
def test_transformer_engines_recipes(kind, fp8, is_named):
    spec = from_transformer_engine(type(kind, (), {})())

    assert (spec.what_ifs, spec.fp8_library) == ({"fp8": fp8}, "transformer_engine")
    assert len(spec.unmodelled) == is_named


def test_a_config_that_cannot_be_read_is_named():
    with pytest.raises(OpTrackerError, match=r"absent\.json cannot be read"):
        from_deepspeed("absent.json")


def test_fsdps_dtypes_are_kept_unless_they_follow_the_precision():
    def dtypes(strategy, default_policy):
        spec = from_strategy(strategy, "bf16-mixed", default_policy)
        return spec.gather_dtype, spec.reduce_dtype

    own = MixedPrecision(torch.bfloat16, torch.float32)
    half = FSDPPrecision("bf16-true").mixed_precision_config

    assert dtypes(strategies.FSDPStrategy(mixed_precision=own), half) == ("bfloat16", "float32")
    assert dtypes(strategies.FSDPStrategy(), half) == (None, None)
    assert dtypes(strategies.FSDPStrategy(), MixedPrecision(torch.float32)) == ("float32",) * 2


def test_a_dry_run_predicts_parallelism_and_a_live_one_names_it():
    spec = JobSpec(world_size=8) | from_mesh((2, 2, 2), ("dp", "cp", "tp"))

    dry, live = (spec.facts(is_dry) for is_dry in (True, False))

    degrees = {"tensor_parallel": 2, "context_parallel": 2}
    assert (dry["what_ifs"], dry["traced_what_ifs"]) == (degrees, None)
    assert (live["what_ifs"], live["traced_what_ifs"]) == (None, degrees)
    assert dry["unmodelled_settings"] is None
    assert live["unmodelled_settings"] == (
        "tensor parallelism over 2 GPUs",
        "context parallelism over 2 GPUs",
    )


def test_predictions_follow_the_job_unless_the_settings_say_otherwise():
    fit([callback := silent()], max_steps=2)
    layout = {"world_size": 16, "nodes": 2, "strategy": "fsdp", "planned_steps": 1000}
    facts = replace(callback.trace.facts, steps_follow_epochs=True, **layout)
    trace = replace(callback.trace, facts=facts)

    def predicted(**chosen):
        settings = Settings(targets=[], **chosen)
        assessment = assess(trace, settings)
        assert predict(trace, "H100", **chosen).options == assessment.headline.prediction.options
        params = logged.params(settings, trace, assessment)
        names = ("gpus", "nodes", "strategy", "batch_size")
        return [*(params[f"optracker/{name}"] for name in names), assessment.headline.steps]

    assert predicted() == ["16", "2", "fsdp", "4", 1000]
    assert predicted(gpus=4, strategy="ddp") == ["4", "1", "ddp", "4", 4000]
    assert predicted(batch_size=8, accumulation=5) == ["16", "2", "fsdp", "8", 100]


def test_a_live_runs_mesh_and_schedule_are_found():
    from torch.distributed import device_mesh, pipelining
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=8, store=FakeStore())
    try:
        mesh = device_mesh.init_device_mesh("cpu", (2, 4), mesh_dim_names=("stages", "cp"))
        model = torch.nn.Linear(2, 2)
        stages = [
            pipelining.PipelineStage(model, at, 4, "cpu", group=mesh.get_group("stages"))
            for at in (0, 2)
        ]
        schedule = pipelining.ScheduleInterleaved1F1B(stages, 4)
        found = discover([torch.optim.SGD(model.parameters())]).layouts
        spec = of_layouts(each for each in found if each is mesh or each is schedule)
    finally:
        torch.distributed.destroy_process_group()

    facts = spec.facts(is_dry=False)
    assert facts["traced_what_ifs"] == {"context_parallel": 4, "pipeline_parallel": 2}
    assert (facts["what_ifs"], facts["stages_per_rank"], spec.gpus_per_rank) == (None, 2, 8)
