"""A row of a plan: an estimate, and what to set to get it."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from optracker.analysis import snippet, units
from optracker.analysis.estimate import Estimate
from optracker.analysis.search import Recipe
from optracker.analysis.search.space import described


@dataclass(frozen=True, repr=False, eq=False)
class Row(Estimate):
    """One way to run the job."""

    @property
    def what_ifs(self) -> dict[str, Any]:
        """The keywords with which `predict` gives `prediction`."""
        return dict(self.what_if)

    @property
    def trainer_args(self) -> dict[str, Any]:
        """Keywords for Lightning's Trainer. What a plain value cannot say is in `code`."""
        facts, options = self.trace.facts, self.prediction.options
        arguments: dict[str, Any] = {
            "accelerator": "gpu",
            "devices": math.ceil(options.gpus / options.nodes),
            "num_nodes": options.nodes,
        }
        if options.gpus > 1 and options.tensor_parallel == 1:
            arguments["strategy"] = snippet.STRATEGY_NAMES[options.strategy]
        # Where the job's own code chose the dtypes, the Trainer must not choose again.
        own_choice = facts.precision in (None, "32-true") and options.precision != "32-true"
        if "precision" in self.what_if or not own_choice:
            arguments["precision"] = options.precision
        arguments["accumulate_grad_batches"] = options.accumulation
        by_epochs = facts.steps_follow_epochs and self.length.steps == facts.planned_steps
        if self.steps is not None and not by_epochs:
            arguments["max_steps"] = self.steps
        return arguments

    @property
    def code(self) -> str:
        """Lines to paste between the making of `model` and `trainer.fit`."""
        return snippet.code(self.trace, self.recipe, self._job, self.what_if, self.trainer_args)

    @cached_property
    def recipe(self) -> Recipe:
        return Recipe.of(self.prediction.options)

    @cached_property
    def _job(self) -> Recipe:
        return Recipe.of_job(self.trace)

    @property
    def effort(self) -> int:
        return self.recipe.effort(self._job, self.gpus)

    @property
    def changes(self) -> list[str]:
        """What differs from the job as it was traced, in a few words each."""
        return described(self.recipe, self._job, self.gpus, bool(self.trace.facts.batch_size))

    @property
    def cautions(self) -> list[str]:
        """Warnings that the training would not be quite the same, or might not run."""
        recipe, job, options = self.recipe, self._job, self.prediction.options
        own = job.global_batch(self.trace.facts.world_size or 1)
        found = []
        if (samples := recipe.global_batch(self.gpus)) != own:
            sizes = f"from {own:,} to {samples:,}"
            how = (
                sizes if self.trace.facts.batch_size else f"{units.figure(samples / own, 2)} times"
            )
            found.append(f"the global batch {'grows' if samples > own else 'shrinks'} {how}")
        if recipe.batch_size < job.batch_size and snippet.has_batch_norm(self.trace):
            found.append(f"batch norm sees {recipe.batch_size} samples, not {job.batch_size}")
        if self.prediction.tight and self.prediction.fits:
            found.append("memory is tight")
        if options.gpus % options.nodes:
            found.append(f"Lightning needs a count that divides over its {options.nodes} nodes")
        return found
