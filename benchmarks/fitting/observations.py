"""Measured times, each beside the kernels with which the model explains it."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from optracker.costs import Work
from optracker.prediction.timing.factors import Factor, Scope
from optracker.prediction.timing.host import Launch
from optracker.prediction.timing.terms import Target, Term
from optracker.trace import Step

Launches = Iterable[tuple[int, Launch]]
"""A step's launches, each with the position of its operation."""


class Stretch(NamedTuple):
    """What runs between two syncs. It takes the longer of the device's time and the host's."""

    kernels: Mapping[Work, float]
    launches: Mapping[Launch, float] = {}


class Observation(NamedTuple):
    """One measured time.

    Attributes:
        weight: Its say in the fit, where one whole training step has 1.
        source: Who measured it.
        family: Of the model that was timed; None for a lone operator.
        overhead: What the stopwatch added.
        factors: Circumstances that bear on every term.
        power_factors: On the power terms: a short burst is throttled less than training.
        host_factors: On the host's time: each source had CPUs of its own.
    """

    ms: float
    target: Target
    stretches: Sequence[Stretch]
    weight: float
    source: str
    family: str | None = None
    overhead: Term | None = None
    factors: tuple[Factor, ...] = ()
    power_factors: tuple[Factor, ...] = ()
    host_factors: tuple[Factor, ...] = ()


@cache
def circumstance(
    name: str, prior_sigma: float, scope: Scope = "all", highest: float = math.inf
) -> Factor:
    """A factor for how something was measured. It is fitted and then dropped."""
    return Factor(f"({name})", {scope: prior_sigma}, highest=highest)


def burst(source: str) -> tuple[Factor, ...]:
    return circumstance(f"burst of {source}", 0.12, highest=0), circumstance(
        "burst", 0.04, "gpu", 0
    )


def alone(works: Iterable[Work]) -> list[Stretch]:
    return [Stretch(Counter(works))]


def stretches_of(launches: Iterable[Launch]) -> list[Stretch]:
    counters: list[Counter[Launch]] = [Counter()]
    for operation in launches:
        counters[-1][operation] += 1
        if operation.syncs:
            counters.append(Counter())
    return [Stretch(_kernels(operations), operations) for operations in counters if operations]


def _kernels(operations: Mapping[Launch, int]) -> Counter[Work]:
    kernels: Counter[Work] = Counter()
    for operation, times in operations.items():
        for work in operation.works:
            kernels[work] += times
    return kernels


def kernels_of_operations(step: Step, launches: Launches) -> list[tuple[Work, ...]]:
    kernels: list[tuple[Work, ...]] = [()] * len(step.operations)
    for position, launch in launches:
        kernels[position] += launch.works
    return kernels


def timed_operations(step: Step, launches: Launches) -> dict[tuple[Work, ...], list[float]]:
    """The measured times of a GPU trace's operations, by the kernels that the model gives them.

    An RNN is left out, since cuDNN runs its kernels side by side.
    """
    times_ms: dict[tuple[Work, ...], list[float]] = {}
    for op, works in zip(step.operations, kernels_of_operations(step, launches), strict=True):
        kinds = {work.kind for work in works}
        foreign = any("nccl" in k.name.lower() or "HtoD" in k.name for k in op.kernels)
        if op.run_time_ms and kinds and not foreign and not kinds & {"unknown", "recurrence"}:
            times_ms.setdefault(works, []).append(op.run_time_ms)
    return times_ms


def of_kernels(step: Step, launches: Launches, like: Observation) -> Iterator[Observation]:
    """They share the weight by the root of their time, so that small kernels are heard too."""
    times_ms = timed_operations(step, launches)
    total = sum(sum(times) ** 0.5 for times in times_ms.values())
    for works, times in times_ms.items():
        weight = like.weight * sum(times) ** 0.5 / total
        yield like._replace(ms=sum(times) / len(times), stretches=alone(works), weight=weight)
