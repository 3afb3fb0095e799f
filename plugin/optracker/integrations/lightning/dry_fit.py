"""Run a real Trainer on tensors without memory, for just long enough to trace a step."""

import copy
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from importlib import import_module
from typing import Any

import torch

from optracker.capture.fake import forget_data, with_unknown_weights
from optracker.dryrun.intent import Intent
from optracker.dryrun.runner import pretending, run_dry
from optracker.dryrun.shims.compiler import uncompiled
from optracker.errors import OpTrackerError
from optracker.integrations.lightning.dry_hooks import follow
from optracker.integrations.lightning.packages import installed_packages
from optracker.integrations.scripts.dry_steps import DrySteps
from optracker.trace import Listing, Trace

# What the module sees as the length of the run, for schedulers that ask the Trainer.
_APPARENT_STEPS = 10_000


def trace_step(
    make_module: Callable[[], Any],
    make_batch: Callable[[], Any],
    stage: str,
    *,
    trainer_arguments: Callable[[], Mapping[str, Any]] = dict,
    listing: Listing | None = None,
) -> Trace:
    """`trainer_arguments` makes those that shape a step, such as accumulation and the strategy."""
    package = installed_packages()[
        0
    ]  # imported out here, so that no tensor of theirs is a fake one
    job = partial(_trace, make_module, make_batch, stage, trainer_arguments, listing)
    with import_module(f"{package.__name__}.utilities.seed").isolate_rng(include_cuda=False):
        return run_dry(job)


def _trace(
    make_module: Callable[[], Any],
    make_batch: Callable[[], Any],
    stage: str,
    trainer_arguments: Callable[[], Mapping[str, Any]],
    listing: Listing | None,
    intent: Intent,
) -> Trace:
    mode, steps = intent.mode, DrySteps(intent, listing)
    with pretending(intent):
        module = uncompiled(make_module(), intent)
        lightning = _package_of(module)
        module = with_unknown_weights(module, mode.storages)
        batch = make_batch()
        forget_data(batch, mode.storages)
        trainer = _trainer(lightning, trainer_arguments())
        follow(trainer, intent, steps)
        batches = _Repeated(batch, _APPARENT_STEPS * trainer.accumulate_grad_batches)
        try:
            with steps.ending():
                _run(trainer, module, batches, stage)
        except RuntimeError as error:
            if mode.has_sparse_gradients and "sparse" in str(error).lower():
                raise OpTrackerError(
                    "This optimizer needs sparse gradients, whose size depends on the batch's "
                    "values. Track a real step with OpTrackerCallback instead."
                ) from error
            raise
        finally:
            steps.discard()
        if not steps.has_trace:
            raise OpTrackerError(
                f"{type(module).__name__} stopped or skipped its batches before its second step, "
                "which is the one that a dry run traces. Track it with OpTrackerCallback instead."
            )
        intent.facts |= {"planned_steps": None, "steps_follow_epochs": None}
        return steps.trace()


def _package_of(module: object) -> Any:
    for package in installed_packages():
        if isinstance(module, package.LightningModule):
            return package
    raise OpTrackerError(
        f"make_module returned a {type(module).__name__}. It must return a LightningModule, "
        "whose training_step or predict_step says what a step is."
    )


def _trainer(lightning: Any, arguments: Mapping[str, Any]) -> Any:
    try:
        return lightning.Trainer(
            inference_mode=False,  # it would hide the calls below each operation
            limit_val_batches=0,
            max_epochs=1,
            max_steps=_APPARENT_STEPS,
            **{"devices": 1, **arguments},
        )
    except (
        lightning.utilities.exceptions.MisconfigurationException,
        ValueError,
        TypeError,
    ) as error:
        raise OpTrackerError(f"trainer: {error}") from None


def _run(trainer: Any, module: Any, batches: "_Repeated", stage: str) -> None:
    base = _package_of(module).LightningModule
    if stage == "train" and type(module).training_step is base.training_step:
        raise OpTrackerError(
            f'{type(module).__name__} has no training_step. Add one, or pass stage="predict".'
        )
    if type(module).configure_optimizers is base.configure_optimizers:
        vars(module).setdefault("configure_optimizers", lambda: None)
    module.configure_callbacks = list  # they would save or log tensors that have no values
    try:
        if stage == "train":
            trainer.fit(module, batches)
        else:
            trainer.predict(module, batches, return_predictions=False)
    except SystemExit as leaving:
        if isinstance(leaving.__context__, KeyboardInterrupt):  # a Trainer exits Python on Ctrl-C
            raise leaving.__context__ from None
        raise


class _Repeated:
    def __init__(self, batch: Any, length: int) -> None:
        self._batch, self._length = batch, length

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        for _ in range(len(self)):
            # A step may take entries out of its batch.
            yield self._batch if torch.is_tensor(self._batch) else copy.copy(self._batch)
