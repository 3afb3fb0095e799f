"""The length of a run, and how it follows the batching."""

import math
from typing import NamedTuple

from optracker.prediction.options import Options
from optracker.trace import RunFacts
from optracker.what_ifs import gpus_per_rank


class RunLength(NamedTuple):
    """`steps`, each on `samples` samples over all GPUs.

    If `shared`, the run's samples are fixed, so that more GPUs or a larger batch need fewer steps.
    If `divisible`, a last step on a part of a batch takes that part of the time.
    """

    steps: int | None
    samples: int
    shared: bool
    divisible: bool = False

    @classmethod
    def of(cls, facts: RunFacts, total_steps: int | None) -> "RunLength":
        known = total_steps or facts.planned_steps
        job = Batching.of_job(facts)
        samples = math.prod(job if known else job._replace(ranks=1))
        if total_steps is None and facts.planned_steps:
            return cls(facts.planned_steps, samples, facts.steps_follow_epochs is not False)
        return cls(total_steps, samples, True)

    def steps_of(self, samples: int) -> float | None:
        if self.steps is None or not self.shared:
            return self.steps
        steps = self.steps * self.samples / samples
        return steps if self.divisible else math.ceil(steps)


class Batching(NamedTuple):
    batch_size: int
    accumulation: int
    ranks: int

    @classmethod
    def of_job(cls, facts: RunFacts) -> "Batching":
        """The batching of the real job, of which a dry run traces only a part."""
        asked = {**(facts.what_ifs or {}), **(facts.traced_what_ifs or {})}
        return cls(
            int(asked.get("batch_size") or facts.batch_size or 1),
            int(asked.get("accumulation") or facts.accumulation or 1),
            max((facts.world_size or 1) // gpus_per_rank(asked), 1),
        )

    @classmethod
    def of(cls, options: Options) -> "Batching":
        return cls(options.batch_size or 1, options.accumulation, options.ranks)
