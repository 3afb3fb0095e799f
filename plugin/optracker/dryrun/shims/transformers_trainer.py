"""The Hugging Face Trainer: on one CPU, one batch a step, and with no checkpoints or logs."""

import math
from typing import Any

from optracker.dryrun.patches import Patches
from optracker.dryrun.shims.registry import shim
from optracker.dryrun.state import DryState
from optracker.jobs.transformers import from_schedule, from_training_arguments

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


@shim("transformers.training_args")
def _arguments(module: Any, patches: Patches, dry: DryState) -> None:
    @patches.wrap(module.TrainingArguments, "__post_init__")
    def _(original: Any, self: Any) -> None:
        dry.spec |= from_training_arguments(self)
        vars(self).update({key: value for key, value in _HERE.items() if hasattr(self, key)})
        original(self)

    patches.compute(module.TrainingArguments, "world_size", lambda _: dry.world_size)


@shim("transformers.trainer")
def _trainer(module: Any, patches: Patches, dry: DryState) -> None:
    trainer_class = module.Trainer
    patches.answer(trainer_class, "push_to_hub log")
    patches.answer(trainer_class, "evaluate", {})

    @patches.wrap(trainer_class, "train")
    def _(original: Any, self: Any, *_: Any, **__: Any) -> Any:
        arguments = self.args
        batches = math.inf if arguments.max_steps > 0 else len(self.get_train_dataloader())
        dry.spec |= from_schedule(arguments, batches / dry.world_size)
        arguments.gradient_accumulation_steps, arguments.eval_strategy = 1, "no"
        arguments.max_steps = max(dry.spec.planned_steps or 0, 100)  # enough for the trace
        self.use_cpu_amp = False  # version 4 would autocast by a CPU's rules
        return original(self)
