"""The Hugging Face Trainer: on the pretended GPU, one batch a step, with no checkpoints or logs."""

import math
from itertools import count
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from optracker.capture.live.lines import frames
from optracker.dryrun.patches import Patches
from optracker.dryrun.shims.frameworks.accelerate import launch
from optracker.dryrun.shims.registry import shim
from optracker.dryrun.sites import Call, model_is_ready
from optracker.dryrun.state import DryState, Evaluation
from optracker.jobs import JobSpec
from optracker.jobs.transformers import from_schedule, from_training_arguments

_HERE = {
    "use_cpu": False,
    "deepspeed": None,
    "ddp_backend": None,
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
        launch(dry)
        dry.note_call("settings", Call.making(self))
        if any(frame.f_code.co_name == "parse_args_into_dataclasses" for frame in frames()):
            dry.spec |= JobSpec(arguments={"from_flags": True})
        dry.spec |= from_training_arguments(self)
        vars(self).update({key: value for key, value in _HERE.items() if hasattr(self, key)})
        original(self)
        self.fsdp = []  # it still reaches the Accelerator, as a plugin or through variables

    patches.answer(module, "is_torch_tf32_available", True)  # `predict` knows which GPUs lack it


@shim("transformers.trainer")
def _trainer(module: Any, patches: Patches, dry: DryState) -> None:
    trainer_class = module.Trainer
    patches.answer(trainer_class, "push_to_hub log")
    patches.answer(trainer_class, "evaluate", {})

    steps = count()

    @patches.wrap(trainer_class, "training_step")
    def _(original: Any, self: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        items = (*args, *kwargs.values(), None)[0]
        if next(steps) or items is None or not getattr(self, "model_accepts_loss_kwargs", False):
            return original(self, model, inputs, *args, **kwargs)
        with _Watching(items) as watch:
            loss = original(self, model, inputs, *args, **kwargs)
        if not watch.is_read:
            dry.spec |= JobSpec(arguments={"ignores_num_items": True})
        return loss

    @patches.wrap(trainer_class, "train")
    def _(original: Any, self: Any, *_: Any, **__: Any) -> Any:
        arguments, call = self.args, Call.of("train")
        model = call and call.receiver and f"{call.receiver}.model"
        dry.spec |= JobSpec(framework="transformers") | model_is_ready(call, model=model)
        batches = math.inf if arguments.max_steps > 0 else len(self.get_train_dataloader())
        dry.spec |= from_schedule(arguments, batches)
        dry.evaluation = _evaluation(self, dry.spec.planned_steps or 1)
        arguments.gradient_accumulation_steps, arguments.eval_strategy = 1, "no"
        arguments.max_steps = max(dry.spec.planned_steps or 0, 100)  # enough for the trace
        return original(self)


class _Watching(TorchFunctionMode):
    """Tells whether any tensor is computed from a value."""

    def __init__(self, value: Any) -> None:
        super().__init__()
        self._value, self.is_read = value, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        self.is_read |= isinstance(result, Tensor) and any(each is self._value for each in args)
        return result


def _evaluation(trainer: Any, planned_steps: int) -> Evaluation | None:
    """Without a strategy, the script is taken to evaluate once, after training."""
    arguments = trainer.args
    if trainer.eval_dataset is None:
        return None
    if arguments.eval_strategy == "steps":
        every = arguments.eval_steps * (planned_steps if arguments.eval_steps < 1 else 1)
        return Evaluation(trainer, 1 / max(every, 1), follows_epochs=False)
    if arguments.eval_strategy == "epoch" and hasattr(trainer.train_dataset, "__len__"):
        steps = math.ceil(
            len(trainer.get_train_dataloader()) / arguments.gradient_accumulation_steps
        )
        return Evaluation(trainer, 1 / steps, follows_epochs=True)
    return Evaluation(trainer, 1 / planned_steps, follows_epochs=True)
