"""The Hugging Face Trainer: on one CPU, one batch a step, and with no checkpoints or logs."""

import json
import math
from pathlib import Path
from typing import Any

from optracker.dryrun.intent import Intent
from optracker.dryrun.patches import Patches
from optracker.dryrun.shims.registry import shim
from optracker.dryrun.shims.sharding import OFFLOAD, read_deepspeed

_HERE = {
    "use_cpu": True,
    "fsdp": "",
    "fsdp_config": None,
    "deepspeed": None,
    "ddp_backend": None,
    "tf32": None,
    "use_liger_kernel": False,
    "auto_find_batch_size": False,
    "report_to": "none",
    "push_to_hub": False,
    "disable_tqdm": True,
    "load_best_model_at_end": False,
    "eval_on_start": False,
    "save_strategy": "no",
}
_FSDP = {"hybrid_shard": "hsdp", "shard_grad_op": "zero2", "no_shard": "ddp", "": "fsdp"}


@shim("transformers.training_args")
def _arguments(module: Any, patches: Patches, intent: Intent) -> None:
    @patches.wrap(module.TrainingArguments, "__post_init__")
    def _(original: Any, self: Any) -> None:
        if self.deepspeed:
            read_deepspeed(intent, self.deepspeed)
        if self.fsdp:
            _read_fsdp(intent, self)
        if self.tf32 is not None:
            intent.what_ifs["tf32"] = self.tf32
        intent.unmodelled += ["use_liger_kernel"] * getattr(self, "use_liger_kernel", False)
        vars(self).update({key: value for key, value in _HERE.items() if hasattr(self, key)})
        original(self)

    patches.compute(module.TrainingArguments, "world_size", lambda _: intent.world_size)


def _read_fsdp(intent: Intent, arguments: Any) -> None:
    config = arguments.fsdp_config or {}
    if isinstance(config, str):
        config = json.loads(config if config.startswith("{") else Path(config).read_bytes())
    config = {key.removeprefix("fsdp_"): value for key, value in config.items()}
    reshards = str(config.get("reshard_after_forward")).lower().replace("false", "shard_grad_op")
    words = f"{arguments.fsdp} {reshards}".lower()
    intent.facts["strategy"] = next(name for word, name in _FSDP.items() if word in words)
    if "offload" in words or config.get("cpu_offload"):
        intent.unmodelled.append(OFFLOAD)
    if str(config.get("activation_checkpointing")).lower() == "true":
        intent.what_ifs["checkpointing"] = "full"


@shim("transformers.trainer")
def _trainer(module: Any, patches: Patches, intent: Intent) -> None:
    trainer_class = module.Trainer
    patches.answer(trainer_class, "push_to_hub log")
    patches.answer(trainer_class, "evaluate", {})

    @patches.wrap(trainer_class, "train")
    def _(original: Any, self: Any, *_: Any, **__: Any) -> Any:
        arguments = self.args
        accumulation = arguments.gradient_accumulation_steps
        steps = arguments.max_steps
        intent.facts["steps_follow_epochs"] = steps <= 0
        if steps <= 0:
            batches = math.ceil(len(self.get_train_dataloader()) / intent.world_size)
            steps = math.ceil(arguments.num_train_epochs * math.ceil(batches / accumulation))
        intent.facts["planned_steps"] = steps
        if accumulation > 1:
            intent.what_ifs["accumulation"] = accumulation
        arguments.gradient_accumulation_steps, arguments.eval_strategy = 1, "no"
        arguments.max_steps = max(steps, 100)  # enough to reach the steps that are traced
        self.use_cpu_amp = False  # version 4 would autocast by a CPU's rules
        return original(self)
