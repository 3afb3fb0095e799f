"""Trace a step of a LightningModule without computing it."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from optracker.errors import OpTrackerError, did_you_mean
from optracker.integrations.lightning.dry_fit import trace_step
from optracker.integrations.lightning.packages import installed_packages
from optracker.trace import Trace

if TYPE_CHECKING:
    from optracker.integrations.hydra.workload import Workload

STAGES = ("train", "predict")

_SHAPING_A_STEP = (
    *("devices", "num_nodes", "strategy", "precision", "plugins", "sync_batchnorm"),
    *("accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm"),
    *("callbacks", "benchmark", "deterministic"),
)


def dry_run(
    make_module: Callable[[], Any], make_batch: Callable[[], Any], stage: str = "train"
) -> Trace:
    """Trace one steady step on tensors that take no memory, so the model may be of any size.

    The two functions and the step run on a thread of their own, and can change no file: what they
    write goes to a scratch folder, which is discarded.

    Example:
        >>> trace = dry_run(lambda: LitLlama(config), lambda: torch.randint(32_000, (8, 4096)))
        >>> predict(trace, "H100", precision="bf16-mixed").fits

    Args:
        make_module: Returns a LightningModule.
        make_batch: Returns one batch, as a DataLoader would.
        stage: "train" runs `training_step`, backward and the optimizers. "predict" runs
            `predict_step` in eval mode, without gradients.

    Raises:
        OpTrackerError: If the step cannot do without the values of its batch or weights.
    """
    _check_arguments(make_module, make_batch, stage)
    return trace_step(make_module, make_batch, stage)


def trace_workload(
    workload: "Workload", batch_size: int | None = None, stage: str = "train"
) -> Trace:
    """A dry run of a job of the configs, with its data's own batch size unless one is given."""
    from hydra.utils import instantiate  # the Python function does without Hydra

    from optracker.integrations.hydra.workload import check_arguments

    trainer = workload.trainer
    check_arguments("trainer", installed_packages()[0].Trainer, trainer)
    if trainer.get("accumulate_grad_batches", 1) < 1:
        raise OpTrackerError("trainer.accumulate_grad_batches: expected a whole number from 1 up.")
    arguments = {key: trainer[key] for key in _SHAPING_A_STEP if key in trainer}
    workload.check_batch_size()
    trace = trace_step(
        workload.make_module,
        partial(workload.make_batch, batch_size),
        stage,
        trainer_arguments=partial(instantiate, arguments, _convert_="all"),
        listing=workload.settings.listing,
    )
    length = _planned_length(workload, trace) if stage == "train" else {}
    return replace(trace, facts=replace(trace.facts, **length))


def _planned_length(workload: "Workload", trace: Trace) -> dict[str, Any]:
    """At another batch size, the run sees as many samples as the configured one."""
    max_steps, max_epochs = (_limit(workload, key) for key in ("max_steps", "max_epochs"))
    by_steps = max_steps / max(len(trace.facts.optimizers), 1)  # it counts each one's updates
    facts, what_ifs = trace.facts, trace.facts.what_ifs or {}
    ranks = (facts.world_size or 1) / int(what_ifs.get("tensor_parallel", 1))
    batches = (
        math.ceil(workload.batches_per_epoch / ranks) if workload.batches_per_epoch else math.inf
    )
    limit = workload.trainer.get("limit_train_batches")
    if isinstance(limit, int | float) and limit > 0:
        batches = min(batches, limit if isinstance(limit, int) else batches * limit)
    by_epochs = math.inf
    if math.isfinite(batches):
        by_epochs = max_epochs * math.ceil(int(batches) / int(what_ifs.get("accumulation", 1)))
    if not math.isfinite(steps := min(by_steps, by_epochs)):
        return {}
    steps *= (workload.batch_size or 1) / (trace.facts.batch_size or 1)
    return {"planned_steps": math.ceil(steps), "steps_follow_epochs": by_epochs <= by_steps}


def _limit(workload: "Workload", key: str) -> float:
    value = workload.trainer.get(key)
    if value is not None and type(value) is not int:
        raise OpTrackerError(f"trainer.{key}: expected a whole number, not {value!r}.")
    return value if value is not None and value > 0 else math.inf


def _check_arguments(make_module: object, make_batch: object, stage: object) -> None:
    if stage not in STAGES:
        hint = did_you_mean(str(stage), STAGES)
        raise OpTrackerError(f'stage must be "train" or "predict", not {stage!r}.{hint}')
    for name, make in (("module", make_module), ("batch", make_batch)):
        if not callable(make) or isinstance(make, torch.nn.Module):
            raise OpTrackerError(
                f"make_{name} must be a function that builds the {name}, not a "
                f"{type(make).__name__}: what it builds takes no memory. Pass lambda: ... instead."
            )
