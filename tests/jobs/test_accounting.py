"""Each option of each library is read, harmless or named, and an ordinary job names none."""

import dataclasses
import importlib
from pathlib import Path

import accelerate
import pytest
import torch
import yaml
from accelerate import utils
from accelerate.commands.config.config_args import ClusterConfig
from accelerate.commands.launch import launch_command_parser
from pytorch_lightning import Trainer
from pytorch_lightning.strategies import DDPStrategy, FSDPStrategy
from torch.distributed import fsdp
from transformers import TrainingArguments
from transformers.trainer_pt_utils import AcceleratorConfig

from optracker import OpTrackerError
from optracker.jobs import deepspeed, lightning
from optracker.jobs.accelerate import ACCELERATOR, FSDP_PLUGIN, PLUGINS, from_accelerator
from optracker.jobs.accelerate_launch import FILE_VARIABLE, LAUNCH, config_file, from_config_file
from optracker.jobs.accounting import defaults_of
from optracker.jobs.ddp import DDP, from_ddp
from optracker.jobs.deepspeed import from_deepspeed
from optracker.jobs.fsdp import FSDP1, FSDP2, PRECISION_POLICY, from_fsdp1, from_fsdp2
from optracker.jobs.lightning import from_strategy
from optracker.jobs.transformers import TRAINING_ARGUMENTS, from_training_arguments
from optracker.trace.facts import DeepSpeed

pytestmark = pytest.mark.filterwarnings("ignore")


def signatures():
    yield from [
        (TrainingArguments, TRAINING_ARGUMENTS),
        (accelerate.Accelerator, ACCELERATOR),
        (accelerate.FullyShardedDataParallelPlugin, FSDP_PLUGIN),
        (utils.DistributedDataParallelKwargs, DDP),
        (ClusterConfig, LAUNCH),
        (torch.nn.parallel.DistributedDataParallel, DDP),
        (fsdp.FullyShardedDataParallel, FSDP1),
        (fsdp.fully_shard, FSDP2),
        (fsdp.MixedPrecision, PRECISION_POLICY),
        (fsdp.MixedPrecisionPolicy, PRECISION_POLICY),
    ]
    for name, table in PLUGINS.items():
        if kind := getattr(utils, name, getattr(accelerate, name, None)):
            yield kind, table
    for name in ("pytorch_lightning", "lightning_fabric", "lightning.pytorch", "lightning.fabric"):
        package = importlib.import_module(name)
        yield getattr(package, "Trainer", None) or package.Fabric, lightning.TRAINER
        for kind, table in lightning.STRATEGIES.items():
            yield getattr(package.strategies, kind), table
        for kind, plugin in vars(package.plugins).items():
            if kind.endswith("Precision") and not kind.startswith(("XLA", "TPU")):
                yield plugin, lightning.PRECISION_PLUGIN


def unlisted(names, *tables):
    return [n for n in names if not any(t.covers(n) or n in t.unmodelled.split() for t in tables)]


@pytest.mark.parametrize(
    ("taker", "table"), list(signatures()), ids=lambda each: getattr(each, "__name__", "")
)
def test_every_option_of_an_installed_library_is_on_a_list(taker, table):
    assert unlisted(defaults_of(taker), table) == []
    assert not any(map(table.covers, table.unmodelled.split()))


def test_every_key_that_a_launch_config_can_hold_is_on_a_list():
    flags = vars(launch_command_parser().parse_args(["train.py"]))
    prefixes = ("fsdp_", "deepspeed_", "zero", "offload_", "gradient_", "dynamo_", "parallelism_")
    keys = [name for name in flags if name.startswith(prefixes)]

    assert len(keys) > 30
    assert unlisted(keys, LAUNCH) == []


def test_every_field_of_the_trainers_accelerator_config_reaches_a_plugin_that_is_accounted_for():
    names = {each.name for each in dataclasses.fields(AcceleratorConfig)}
    own = {"gradient_accumulation_kwargs", "use_configured_state"}

    assert unlisted(names - own, PLUGINS["DataLoaderConfiguration"]) == []


def test_every_option_of_deepspeeds_sections_is_on_a_list():
    zero = pytest.importorskip("deepspeed.runtime.zero.config").DeepSpeedZeroConfig
    halves = pytest.importorskip("deepspeed.runtime.precision_config")
    names = [*halves.DeepSpeedBF16Config.model_fields, *halves.DeepSpeedFP16Config.model_fields]

    assert unlisted([n.removeprefix("stage3_") for n in zero.model_fields], deepspeed.ZERO) == []
    assert unlisted(names, deepspeed.SECTIONS) == []


def accelerator(*handlers, **arguments):
    given = defaults_of(accelerate.Accelerator) | arguments | {"kwargs_handlers": handlers}
    return from_accelerator(given)


def training_arguments(kind=TrainingArguments, **given):
    arguments = kind("unused")
    vars(arguments).update(given)
    return from_training_arguments(arguments)


AUTO = dict.fromkeys(
    ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto"
)
ZERO3 = AUTO | {
    "bf16": {"enabled": "auto"},
    "fp16": {"enabled": "auto", "loss_scale": 0, "loss_scale_window": 500, "hysteresis": 2},
    "optimizer": {"type": "AdamW", "params": {"lr": "auto"}},
    "scheduler": {"type": "WarmupLR"},
    "gradient_clipping": 1.0,
    "steps_per_print": 100,
    "hybrid_engine": {"enabled": False, "max_out_tokens": 512},
    "zero_optimization": {
        "stage": 3,
        "offload_optimizer": {"device": "none", "pin_memory": True},
        "overlap_comm": True,
        "sub_group_size": 1e9,
        "zero_hpz_partition_size": 1,
        "reduce_bucket_size": "auto",
        "stage3_prefetch_bucket_size": "auto",
        "stage3_param_persistence_threshold": "auto",
        "stage3_max_live_parameters": 1e9,
        "stage3_gather_16bit_weights_on_model_save": True,
    },
}
ORDINARY = {
    "Trainer": lambda: lightning.TRAINER.left_in(Trainer(logger=False, gradient_clip_val=1)),
    "DDPStrategy": lambda: from_strategy(DDPStrategy(find_unused_parameters=True), "16-mixed"),
    "FSDPStrategy": lambda: from_strategy(FSDPStrategy(limit_all_gathers=True), "bf16-true"),
    "FSDP1": lambda: from_fsdp1(defaults_of(fsdp.FullyShardedDataParallel)),
    "FSDP2": lambda: from_fsdp2([defaults_of(fsdp.fully_shard)]),
    "DDP": lambda: from_ddp(defaults_of(torch.nn.parallel.DistributedDataParallel)),
    "DeepSpeed": lambda: from_deepspeed(ZERO3),
    "TrainingArguments": lambda: training_arguments(
        warmup_steps=9, deepspeed=ZERO3, dataloader_num_workers=4, report_to=["wandb"]
    ),
    "fsdp_config": lambda: training_arguments(
        fsdp="full_shard auto_wrap",
        fsdp_config={
            "fsdp_transformer_layer_cls_to_wrap": ["Block"],
            "backward_prefetch": "backward_pre",
            "limit_all_gathers": "true",
            "cpu_ram_efficient_loading": True,
            "xla": False,
        },
    ),
    "Accelerator": lambda: accelerator(
        utils.DistributedDataParallelKwargs(find_unused_parameters=True),
        utils.InitProcessGroupKwargs(),
        utils.GradScalerKwargs(init_scale=8),
        utils.AutocastKwargs(),
        fsdp_plugin=accelerate.FullyShardedDataParallelPlugin(),
        deepspeed_plugin=accelerate.DeepSpeedPlugin(zero_stage=2, gradient_clipping=1.0),
        dynamo_plugin=utils.TorchDynamoPlugin(),
        project_config=utils.ProjectConfiguration("out"),
        dataloader_config=utils.DataLoaderConfiguration(non_blocking=True),
        gradient_accumulation_plugin=utils.GradientAccumulationPlugin(4),
    ),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_job_names_nothing(name):
    assert ORDINARY[name]().unmodelled == ()


def with_zero(**options):
    return from_deepspeed({"zero_optimization": {"stage": 3} | options})


NAMED = {
    "model_averaging_period": lambda: from_strategy(DDPStrategy(model_averaging_period=4), "32"),
    "limit_all_gathers": lambda: from_strategy(FSDPStrategy(limit_all_gathers=False), "32-true"),
    "ignored_params": lambda: from_fsdp2([{"ignored_params": {torch.ones(2)}}, {}]),
    "reshard_after_forward=2": lambda: from_fsdp2([{"reshard_after_forward": 2}]),
    "keep_low_precision_grads": lambda: from_fsdp1(
        {"mixed_precision": fsdp.MixedPrecision(keep_low_precision_grads=True)}
    ),
    "ddp_comm_hook": lambda: accelerator(
        utils.DistributedDataParallelKwargs(comm_hook=utils.DDPCommunicationHookType.BF16)
    ),
    "dynamo_backend=eager": lambda: accelerator(dynamo_backend="eager"),
    "ignored_modules": lambda: training_arguments(fsdp=True, fsdp_config={"ignored_modules": "a"}),
    "auto_find_batch_size": lambda: training_arguments(auto_find_batch_size=True),
    "zero_hpz_partition_size": lambda: with_zero(zero_hpz_partition_size=8),
    "param_persistence_threshold": lambda: with_zero(stage3_param_persistence_threshold=1e9),
    "super_offload": lambda: with_zero(offload_optimizer={"device": "cpu", "super_offload": True}),
    "grad_accum_dtype": lambda: from_deepspeed({"data_types": {"grad_accum_dtype": "fp32"}}),
    "torch_autocast": lambda: from_deepspeed({"torch_autocast": {"enabled": True}}),
    "DeepSpeed's Lamb optimizer": lambda: from_deepspeed({"optimizer": {"type": "Lamb"}}),
}


@pytest.mark.parametrize("name", NAMED)
def test_a_setting_that_is_not_modelled_is_named(name):
    assert NAMED[name]().unmodelled == (name,)


def test_a_newer_librarys_option_is_named_when_it_is_set_and_a_subclasss_is_not():
    fields = [("pipelined", bool, False), ("resharded", bool, True)]
    newer = dataclasses.make_dataclass("TrainingArguments", fields, bases=(TrainingArguments,))
    own = dataclasses.make_dataclass("TuningArguments", fields, bases=(TrainingArguments,))
    changed = {"pipelined": True, "resharded": False}

    assert training_arguments(newer).unmodelled == ()
    assert training_arguments(newer, **changed).unmodelled == ("pipelined", "resharded")
    assert training_arguments(own, **changed).unmodelled == ()
    assert with_zero(stage3_novelty=7).unmodelled == ("novelty",)


@pytest.mark.parametrize(
    ("config", "asked", "expected"),
    [
        (ZERO3, "bf16-mixed", "bf16-true"),
        (ZERO3, "16-mixed", "16-true"),
        (ZERO3, None, "32-true"),
        ({}, "bf16-mixed", "bf16-true"),
        ({"fp16": {"enabled": True}}, None, "16-true"),
        ({"bf16": {"enabled": False}}, "bf16-mixed", "32-true"),
    ],
)
def test_deepspeed_casts_the_model(config, asked, expected):
    assert from_deepspeed(config, asked).precision == expected


def test_deepspeeds_sizes():
    sizes = {"stage3_max_reuse_distance": 600, "stage3_prefetch_bucket_size": 50}

    assert with_zero().deepspeed == DeepSpeed(500_000_000, False, 550_000_000, 1_000_000_000)
    assert with_zero(**sizes).deepspeed.live_elements == 350
    assert with_zero(**sizes, stage3_max_live_parameters=320).deepspeed.live_elements == 320


@pytest.mark.parametrize(
    "config",
    [
        {"zero_optimization": {"stage": 4}},
        {"zero_optimization": {"reduce_bucket_size": "large"}},
        {"zero_optimization": {"sub_group_size": -1}},
        {"zero_optimization": [2]},
        {"bf16": True},
    ],
)
def test_a_wrong_deepspeed_config_is_refused(config):
    with pytest.raises(OpTrackerError, match="DeepSpeed's config has a wrong value"):
        from_deepspeed(config)


def test_a_launch_config_gives_the_plugin_that_accelerate_would_make(monkeypatch):
    section = {
        "fsdp_version": 2,
        "fsdp_reshard_after_forward": False,
        "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
        "fsdp_transformer_layer_cls_to_wrap": "Block",
        "fsdp_activation_checkpointing": True,
        "fsdp_state_dict_type": "SHARDED_STATE_DICT",
        "fsdp_novelty": True,
    }
    config = {"distributed_type": "FSDP", "mixed_precision": "bf16", "fsdp_config": section}
    Path("a.yaml").write_text(yaml.dump(config | {"num_processes": 16, "num_machines": 2}))

    spec, variables = from_config_file(Path("a.yaml"))
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    spec |= accelerator(fsdp_plugin=(plugin := accelerate.FullyShardedDataParallelPlugin()))

    assert (spec.world_size, spec.nodes, spec.strategy) == (16, 2, "zero2")
    assert (spec.precision, spec.what_ifs) == ("bf16-mixed", {"checkpointing": "full"})
    assert spec.unmodelled == ("fsdp_novelty",)
    assert plugin.transformer_cls_names_to_wrap == ["Block"]


def test_which_launch_config_is_read(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    monkeypatch.delenv(FILE_VARIABLE, raising=False)
    assert config_file() is None

    (default := tmp_path / "accelerate" / "default_config.yaml").parent.mkdir()
    default.write_text("- a list")
    assert config_file() == default
    with pytest.raises(OpTrackerError, match=r"default_config\.yaml cannot be read"):
        from_config_file(default)

    monkeypatch.setenv(FILE_VARIABLE, "other.yaml")
    assert config_file() == Path("other.yaml")
    monkeypatch.setenv(FILE_VARIABLE, "")
    assert config_file() is None
