"""A row of a plan: an estimate, and what to set to get it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from optracker.analysis import units
from optracker.analysis.edits import printing
from optracker.analysis.estimate import Estimate
from optracker.analysis.mixing import mixing
from optracker.analysis.recipe import Recipe, described
from optracker.analysis.verdict import host_need, verdict


@dataclass(frozen=True, repr=False, eq=False)
class Row(Estimate):
    """A row is one way to run the job. Its verdict obeys the setting `split_batch`."""

    recommended: bool = False
    split_batch: bool = False

    @cached_property
    def verdict(self) -> str:
        return verdict(self.trace, self.prediction, self.what_if, split_batch=self.split_batch)

    @property
    def what_ifs(self) -> dict[str, Any]:
        """The keywords with which `predict` gives `prediction`."""
        return dict(self.what_if)

    @property
    def trainer_args(self) -> dict[str, Any]:
        """Keywords for Lightning's Trainer. What a plain value cannot say is in `code`."""
        return printing.trainer_args(self)

    @property
    def code(self) -> str:
        """What to change in the job's script, and how to launch it."""
        return printing.code(self)

    @cached_property
    def recipe(self) -> Recipe:
        return Recipe.of(self.prediction.options)

    @cached_property
    def _job(self) -> Recipe:
        return Recipe.of_job(self.trace)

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
        if mixed := mixing(self.trace):
            ranks = job.ranks(self.trace.facts.world_size or 1)
            if recipe.batch_size != job.batch_size:
                samples_seen = units.counted(recipe.batch_size, "sample")
                found.append(f"{mixed} sees {samples_seen}, not {job.batch_size}")
            elif options.ranks != ranks:
                found.append(f"{mixed} runs on {units.counted(options.ranks, 'rank')}, not {ranks}")
        if self.prediction.tight and self.prediction.fits:
            found.append("memory is tight")
        if self.prediction.near_limit:
            found.append("it may not fit")
        if self.prediction.host_memory_bytes and not self.prediction.device.host_memory_gib:
            found.append(f"it needs {host_need(self.prediction)}")
        if options.gpus % options.nodes:
            found.append(f"Lightning needs a count that divides over its {options.nodes} nodes")
        return found
