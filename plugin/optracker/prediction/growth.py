"""Memory that builds up over a run: how fast under the what-ifs, and when a GPU is full."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePath
from typing import NamedTuple

from optracker.prediction.graph import Graph
from optracker.prediction.memory import Holder
from optracker.prediction.options import Options
from optracker.prediction.run_length import Batching
from optracker.trace import Trace
from optracker.trace.caching import computed_once
from optracker.trace.growth import Growth

_NOTABLE_BYTES = 64 * 2**20  # of what is let go again


class Kept(NamedTuple):
    """One line's growth on the target.

    Attributes:
        size_bytes: In each step, or in each validation batch.
        kept_steps: The steps, or validation batches, whose tensors are there at once at most.
        per_step: How many times a training step adds `size_bytes`.
    """

    recorded: Growth
    size_bytes: float
    kept_steps: float
    per_step: float

    @property
    def step_bytes(self) -> float:
        return self.size_bytes * self.per_step

    @property
    def peak_step_bytes(self) -> float:
        return self.step_bytes * (2 if self.recorded.is_copied else 1)

    def held_bytes(self, run_steps: float | None) -> float:
        """The most that it holds besides the running step's own, if it is let go again."""
        steps = self.kept_steps
        if run_steps is not None and not self.recorded.in_validation:
            steps = min(steps, run_steps)
        copies = 2 if self.recorded.is_copied else 1
        return copies * self.size_bytes * max(steps - 1, 0) if self.is_bounded else 0.0

    def holder(self, run_steps: float | None) -> Holder:
        return Holder(round(self.held_bytes(run_steps)), "kept", None, self.recorded.source)

    @property
    def is_bounded(self) -> bool:
        return math.isfinite(self.kept_steps)

    @property
    def rate(self) -> str:
        unit = "validation batch" if self.recorded.in_validation else "step"
        return f"grows by {amount(self.size_bytes)} in every {unit}"

    @property
    def cause(self) -> str:
        """Such as "self.outputs at train.py:58 grows by 4.0 MiB in every step"."""
        growth = self.recorded
        line = f" at {PurePath(growth.source).name}" if growth.source else ""
        subject = growth.holder or ("what is made" if line else "the allocator's total")
        return f"{subject}{line} {self.rate}"


def kept_on_target(
    trace: Trace, options: Options, recorded: Options, graphs: Iterable[tuple[Graph, Graph]]
) -> tuple[Kept, ...]:
    """`graphs` has each step as it was recorded, and as it is under the what-ifs."""
    before, after = Counter[int](), Counter[int]()
    for as_recorded, changed in graphs:
        before.update(_made_bytes(as_recorded))
        after.update(_made_bytes(changed))
    job, wanted = Batching.of_job(trace.facts), Batching.of(options)
    batches = options.accumulation / recorded.accumulation
    samples = batches * (options.batch_size or 1) / (recorded.batch_size or 1)
    found = []
    for number, growth in enumerate(trace.facts.growth or ()):
        ratio, per_step, shorter = samples, 1.0, batches
        if growth.in_validation:  # it keeps its own batch, and the ranks share its batches
            ratio, shorter = 1.0, wanted.ranks / job.ranks if growth.release == "epoch" else 1.0
            per_step = validation_batches_per_step(trace, options) or 0.0
        elif growth.release == "epoch":
            shorter = samples * wanted.ranks / job.ranks
        if before[number] and after[number]:
            ratio = after[number] / before[number]
        kept_steps = growth.kept_steps / shorter if growth.kept_steps else math.inf
        found.append(Kept(growth, growth.size_bytes * ratio, kept_steps, per_step))
    return tuple(found)


def validation_batches_per_step(trace: Trace, options: Options) -> float | None:
    facts = trace.facts
    if facts.validation_batches_per_step is None:
        return None
    job, wanted = Batching.of_job(facts), Batching.of(options)
    batches = facts.validation_batches_per_step * wanted.accumulation / job.accumulation
    if facts.validation_follows_epochs is False:
        # It comes every so many training batches, and more ranks share its own.
        return batches * job.ranks / wanted.ranks
    return batches * wanted.batch_size / job.batch_size


@computed_once
def _made_bytes(graph: Graph) -> dict[int, float]:
    """By the position of their growth. An accumulated batch makes its values anew."""
    sizes: dict[int, float] = {}
    for node in graph.nodes:
        for value in map(graph.values.__getitem__, node.writes if node.stage != "rerun" else ()):
            if value.growth is not None:
                made_bytes = value.size_bytes * node.times * graph.copies_of(node)
                sizes[value.growth] = sizes.get(value.growth, 0.0) + made_bytes
    return sizes


def full_at(room_bytes: float, kept: Sequence[Kept]) -> int | None:
    """The first step, from 0, for which the earlier ones have left no room."""
    rates = sorted((each.kept_steps - 1, each.peak_step_bytes) for each in kept if each.per_step)
    for at, (steps, rate) in enumerate(rates):
        total = sum(each for _, each in rates[at:])
        if total and room_bytes < steps * total:
            return max(math.floor(room_bytes / total) + 1, 0)
        room_bytes -= steps * rate
    return None


def growth_notes(kept: Iterable[Kept]) -> Iterator[str]:
    for each in kept:
        growth, cause = each.recorded, f"Memory builds up: {each.cause}"
        if growth.on_host:
            if growth.release == "never":
                yield f"{cause}. A GPU's run keeps that on the host, so it is not counted."
        elif growth.release == "never":
            yield f"{cause}. No release was seen, so it is taken to stay for good."
        elif growth.release == "unknown":
            yield f"{cause}. No release was seen, but one may come."
        elif (held_bytes := each.held_bytes(None)) >= _NOTABLE_BYTES or growth.is_assumed:
            end = "each validation ends" if growth.in_validation else "each epoch ends"
            until = f"until {end}" if growth.is_assumed else f"up to {amount(held_bytes)}"
            assumed = ", as the script suggests" if growth.is_assumed else ""
            yield f"{cause} {until}{assumed}. The peak counts that."


def amount(size_bytes: float) -> str:
    power = min(max(int(math.log2(max(size_bytes, 1))) // 10, 1), 3)
    return f"{size_bytes / 1024**power:,.1f} {'KMG'[power - 1]}iB"
