"""The jobs on which printed changes are tried, and the recipes that each is given."""

import json
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest
import yaml

from dry_scripts import dry_run_script
from optracker import plan
from optracker.analysis.search.space import STEPWISE
from optracker.prediction.resolving import resolve_options

SCRIPTS = Path(__file__).with_name("scripts")
SCRIPT = "train.py"
GPU = "H100"


class Job(NamedTuple):
    """A script, the variables that it reads, and what is launched with it."""

    script: str
    model: str
    gpus: int = 1
    variables: str = ""
    arguments: str = ""
    launch_config: str = ""
    deepspeed_config: str = ""

    def write(self, patch):
        """Put its files into the working folder."""
        shutil.copy(SCRIPTS / f"{self.script}.py", SCRIPT)
        shutil.copy(SCRIPTS / "common.py", "common.py")
        for name, _, value in (each.partition("=") for each in self.variables.split()):
            patch.setenv(name, value)
        patch.setenv("JOB_MODEL", self.model)
        patch.setenv("JOB_SIZE", "large")
        if self.launch_config:
            Path("launch.yaml").write_text(yaml.safe_dump(yaml.safe_load(self.launch_config)))
        if self.deepspeed_config:
            Path("deepspeed.json").write_text(json.dumps(yaml.safe_load(self.deepspeed_config)))

    @property
    def command(self):
        if self.launch_config:
            return f"accelerate launch --config_file launch.yaml {SCRIPT}".split()
        is_launched = self.gpus > 1 or self.deepspeed_config or "ZERO" in self.variables
        return [
            *(f"torchrun --nproc-per-node {self.gpus}" if is_launched else "python").split(),
            SCRIPT,
        ]


def dry_run(command, arguments, gpus, nodes=1):
    """A dry run of the script in the working folder, as `command` would start it."""
    config = command[command.index("--config_file") + 1] if "--config_file" in command else ""
    launched = (
        [] if command[0] == "python" else [f"optracker.gpus={gpus}", f"optracker.nodes={nodes}"]
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPTRACKER_ACCELERATE_CONFIG", config)
        return dry_run_script(SCRIPT, arguments, launched)[0]


def trace_of(job, folder):
    """The job as it is. Its files stay in `folder`, where the trace's lines point."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        job.write(patch)
        return dry_run(job.command, job.arguments.split(), job.gpus)


def row_of(trace, **given):
    """What is not given stays as the job has it."""
    job = resolve_options(trace)
    kept = {name: getattr(job, name) for name in ("checkpointing", "compile", "optimizer")}
    kept |= {name: getattr(job, name) for name in STEPWISE}
    kept |= {"tensor_parallel": 1, "accumulation": 1, "strategy": job.strategy}
    (row,) = plan(trace, GPU, **kept | given)
    return row


BF16 = {"precision": "bf16-mixed"}
DDP = {"gpus": 2, "strategy": "ddp"}
FSDP = {"gpus": 2, "strategy": "fsdp"}
ZERO2 = {"gpus": 2, "strategy": "zero2"}
HSDP = {"gpus": 4, "nodes": 2, "strategy": "hsdp"}
SPLIT = {"gpus": 4, "strategy": "fsdp", "tensor_parallel": 2}
TWICE = {"accumulation": 2}
FULL = {"checkpointing": "full"}
SELECTIVE = {"checkpointing": "selective"}
COMPILED = {"compile": True}
FUSED = {"optimizer": "fused"}
LIGER = {"fused_kernels": True}
LIGERS_LOSS = {"fused_kernels": "loss"}
OFFLOAD = {"offload": "weights"}
RING = {"context_parallel": 2}

_FLAGS = """--output_dir out --per_device_train_batch_size 16 --max_steps 4 --learning_rate 1
    --adam_epsilon 1 --optim adamw_torch --remove_unused_columns false --use_cpu"""
_OWN_FSDP = """{distributed_type: FSDP, num_processes: 2, fsdp_config: {fsdp_version: 2,
    fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP, fsdp_reshard_after_forward: true,
    fsdp_cpu_ram_efficient_loading: false}}"""
_ZERO2 = """{zero_optimization: {stage: 2, reduce_bucket_size: 1000000},
    train_micro_batch_size_per_gpu: 16, train_batch_size: 16, gradient_accumulation_steps: 1}"""

_OWN_LAUNCH = "{distributed_type: 'NO', num_processes: 1}"
_OWN_ZERO = "{distributed_type: DEEPSPEED, num_processes: 1, deepspeed_config: {zero_stage: 2}}"
LONGER = {"total_steps": 6}

CASES = {
    Job("lightning_job", "lora"): [
        DDP | TWICE | FULL | FUSED | LIGER,
        FSDP | BF16 | FULL | COMPILED,
    ],
    Job("lightning_job", "lora, in eval mode"): [ZERO2 | TWICE | FULL, SPLIT],
    Job("lightning_job", "lora, on bf16"): [FSDP | TWICE],
    Job("lightning_job", "plain"): [HSDP | SELECTIVE],
    Job("lightning_steps", "unused"): [DDP | TWICE | COMPILED | LONGER],
    Job("lightning_steps", "plain", 2, "JOB_SHARDS=2"): [ZERO2 | {"gpus": 4}],
    Job("fabric_job", "lora"): [
        DDP | TWICE | FULL | FUSED | LIGERS_LOSS,
        FSDP | BF16 | TWICE | OFFLOAD,
    ],
    Job("fabric_job", "unused"): [DDP | COMPILED],
    Job("fabric_job", "plain"): [ZERO2 | SELECTIVE | COMPILED, HSDP, SPLIT | {"gpus": 2}],
    Job("trainer_job", "lora"): [
        DDP | TWICE | FULL | FUSED | LONGER | LIGER,
        FSDP | BF16 | TWICE | FULL | COMPILED,
        HSDP | OFFLOAD,
    ],
    Job("pretrained_job", "experts"): [FSDP | TWICE | {"expert_parallel": 2}],
    Job("trainer_job", "lora, checkpointed", arguments=_FLAGS, launch_config=_OWN_LAUNCH): [
        ZERO2 | TWICE | FUSED | LIGERS_LOSS | {"checkpointing": "none"}
    ],
    Job("trainer_job", "plain"): [DDP | SELECTIVE | COMPILED],
    Job("trainer_job", "lora, unpadded", 2, "", _FLAGS.replace("16", "8"), _OWN_FSDP): [
        ZERO2 | RING | OFFLOAD | FULL,
        {"gpus": 1},
    ],
    Job("accelerate_job", "lora, unpadded"): [
        DDP | TWICE | FULL | FUSED,
        FSDP | BF16 | TWICE | RING,
    ],
    Job("accelerate_job", "plain"): [ZERO2 | SELECTIVE | COMPILED, HSDP | FULL],
    Job("accelerate_loop", "plain", launch_config=_OWN_LAUNCH): [DDP | TWICE | COMPILED],
    Job("plain_job", "lora, unpadded"): [
        DDP | TWICE | FULL | FUSED | RING | {"gpus": 4},
        FSDP | BF16 | TWICE | RING,
    ],
    Job("plain_job", "unused"): [
        DDP | COMPILED | BF16,
        ZERO2 | SELECTIVE,
        HSDP | FULL,
        SPLIT,
        OFFLOAD | FUSED | {"gpus": 1},
    ],
    Job("class_job", "plain"): [DDP | TWICE | FULL],
    Job("class_job", "plain", 1, "JOB_HIDDEN=1"): [DDP],
    Job("distributed_job", "plain", 2, "JOB_WRAPPER=ddp"): [DDP | TWICE | FULL, FSDP],
    Job("distributed_job", "plain", 2, "JOB_WRAPPER=fsdp1"): [ZERO2 | TWICE | FULL],
    Job("distributed_job", "plain", 2, "JOB_WRAPPER=fsdp2"): [ZERO2 | FULL | OFFLOAD],
}
# Training these needs the packages that `make test-trainers` installs.
DEEPSPEED_CASES = {
    Job("trainer_job", "lora", 1, "JOB_DEEPSPEED=deepspeed.json", deepspeed_config=_ZERO2): [
        FSDP | TWICE | FULL | OFFLOAD
    ],
    Job("deepspeed_job", "plain", deepspeed_config=_ZERO2): [
        {"gpus": 2, "strategy": "zero1", "offload": "optimizer"} | TWICE | FULL
    ],
    Job("accelerate_job", "plain", 1, "JOB_ZERO=plugin"): [FSDP | OFFLOAD],
    Job("accelerate_job", "plain", 1, "JOB_ZERO=", launch_config=_OWN_ZERO): [FSDP],
}
TRL_CASES = {Job("trl_job", "lora"): [FSDP | TWICE | {"checkpointing": "none"}]}
