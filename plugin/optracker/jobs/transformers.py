"""The reader of the Hugging Face Trainer. Its precision and compiling go through accelerate."""

import math
import re
from typing import Any

from optracker.jobs.accelerate import from_fsdp_plugin
from optracker.jobs.deepspeed import from_deepspeed, loaded
from optracker.jobs.spec import JobSpec, run_length

_SHARDING = re.compile(r"hybrid_shard_zero2|hybrid_shard|shard_grad_op|no_shard|full_shard")


def from_training_arguments(arguments: Any) -> JobSpec:
    """`arguments` is a `TrainingArguments`, before or after its `__post_init__`."""
    spec = JobSpec()
    if arguments.deepspeed:
        spec |= from_deepspeed(arguments.deepspeed)
    if arguments.fsdp:
        spec |= _from_fsdp(str(arguments.fsdp).lower(), arguments.fsdp_config)
    if arguments.tf32 is not None:
        spec |= JobSpec(what_ifs={"tf32": arguments.tf32})
    if getattr(arguments, "use_liger_kernel", False):
        spec |= JobSpec(unmodelled=("use_liger_kernel",))
    return spec


def from_schedule(arguments: Any, batches_per_epoch: float) -> JobSpec:
    """The run's length and its accumulation. `max_steps` beats the epochs, if it is set."""
    accumulation, by_steps = arguments.gradient_accumulation_steps, arguments.max_steps > 0
    spec = run_length(
        max_steps=arguments.max_steps if by_steps else math.inf,
        max_epochs=math.inf if by_steps else arguments.num_train_epochs,
        batches_per_epoch=batches_per_epoch,
        accumulation=accumulation,
    )
    return spec | JobSpec(what_ifs={"accumulation": accumulation} if accumulation > 1 else {})


def _from_fsdp(words: str, config: Any) -> JobSpec:
    options = {k.removeprefix("fsdp_"): v for k, v in loaded(config, "fsdp_config").items()}
    if (named := _SHARDING.search(words)) and named[0] != "full_shard":
        options["sharding_strategy"] = named[0]
    offloads = "offload" in words or str(options.get("cpu_offload")).lower() == "true"
    return from_fsdp_plugin(options | {"cpu_offload": offloads})
