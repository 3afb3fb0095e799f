"""Fits that leave out a source, a model family or a GPU, and the range that their errors give."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import cache, cached_property

import numpy as np
from scipy import sparse
from scipy.optimize import minimize

from fitting.fit import Array, MakeUp, Problem
from fitting.observations import Observation
from optracker.prediction.timing.coefficients import Coefficients
from optracker.prediction.timing.evidence import (
    FAST_HOST,
    KERNEL_SPREADS,
    KNOWN_HOST,
    SLOW_HOST,
    Evidence,
    doubts,
    evidence_for,
    owners_of,
)
from optracker.prediction.timing.factors import TINY_LAYER

_COVERAGE = 0.8
# The model's form was chosen with these steps in view, so other steps will be further off.
_OPTIMISM = 0.012
_CLEAR_OF_HOST = 0.6  # above this, a slow host may have set the measured time
_FEW_ROWS = 10  # A source with so many has half the say of a large one.
_MACHINES = {Evidence.BOARD: 2, Evidence.FAMILY: 1, Evidence.VENDOR: 4}
_ENOUGH = 0.5  # A class counts as timed when it fills this much of one step's weight.

Part = Callable[[Observation], str | None]


def source_of(observation: Observation) -> str:
    return observation.source


def family_of(observation: Observation) -> str | None:
    return observation.family


def gpu_of(observation: Observation) -> str:
    return observation.target.device.name


class HeldOut:
    """Whatever is left out goes whole: its steps, its traces and its operator timings."""

    def __init__(self, steps: Sequence[Observation], others: Sequence[Observation]) -> None:
        self._steps = steps
        self.problem = Problem([*steps, *others])
        self.logs = cache(self._solve)
        self._errors = cache(lambda *left_out: self.problem.errors(self.logs(*left_out)))
        self._timed = cache(self._find_timed)

    def on_everything(self) -> Coefficients:
        return self.without(source_of, "")

    def without(self, part: Part, name: str) -> Coefficients:
        """The range, too, is set without the errors of what is left out."""
        kept = np.array([part(step) != name for step in self._steps])
        factors = self.problem.factors(self.logs(part, name))
        tie = factors[TINY_LAYER.name] if factors[TINY_LAYER.name] != 1 else None
        return Coefficients(factors, self._spreads(kept, tie), self._timed(part, name))

    def _solve(self, part: Part, name: str | None) -> Array:
        return self.problem.solve(lambda each: part(each) != name)

    def _find_timed(self, part: Part, name: str | None) -> dict[str, list[str]]:
        """For each class of kernel, the boards, architectures and vendors with enough timings."""
        amounts = Counter[tuple[str, tuple[str, ...], str, bool]]()
        for row, column, share in zip(*sparse.find(self._make_up.shares), strict=True):
            each, (kernel_class, _) = self.problem.observations[row], self.problem.classes[column]
            if part(each) != name and (owners := owners_of(each.target)):
                is_step = each.family is not None
                amounts[kernel_class, owners, each.source, is_step] += share * each.weight
        machines = defaultdict(set)
        for key in (key for key in amounts if amounts[key] >= _ENOUGH):
            kernel_class, (board, family, vendor), source, is_step = key
            for level, owner in zip(Evidence, (board, family, vendor), strict=False):
                if is_step or level > Evidence.BOARD:
                    machines[kernel_class, vendor, level, owner].add((board, source))
        timed = defaultdict(list)
        for (kernel_class, vendor, level, owner), found in sorted(machines.items()):
            of_vendor = machines[kernel_class, vendor, Evidence.VENDOR, vendor]
            if len(found) >= _MACHINES[level] and len(of_vendor) >= _MACHINES[Evidence.VENDOR]:
                timed[kernel_class].append(owner)
        return dict(timed)

    def _spreads(self, kept: Array, tie: float | None) -> dict[str, float]:
        """The errors that 80% of the steps stayed within when their source was left out."""
        errors, doubted = self._unseen
        host_ratio = self._make_up.host_ratio[: len(self._steps)]
        on_device = kept & (host_ratio < _CLEAR_OF_HOST)
        found = self._bound(np.abs(errors), doubted, on_device)
        found[0] += _OPTIMISM
        spreads = dict(zip(KERNEL_SPREADS, found, strict=True))
        spreads |= self._host_spreads(kept, tie)
        return {name: round(float(spread), 3) for name, spread in spreads.items()}

    def _host_spreads(self, kept: Array, tie: float | None) -> dict[str, float]:
        """From the machines on which steps waited for the host. Each one's speed was fitted."""
        count = len(self._steps)
        as_measured = self.problem.make_up(self.logs(source_of, "")).host_ratio[:count]
        as_shipped = self._make_up.host_ratio[:count]
        slowdowns = {
            (step.source, gpu_of(step)): math.log(as_measured[at] / as_shipped[at])
            for at, step in enumerate(self._steps)
            if kept[at] and max(as_measured[at], as_shipped[at]) > 1
        }
        errors = [
            abs(self._errors(family_of, step.family)[at])
            for at, step in enumerate(self._steps)
            if kept[at] and as_measured[at] > 1 and owners_of(step.target)
        ]
        if not errors:
            return {}
        known = float(np.quantile(errors, _COVERAGE))
        fastest, slow = np.quantile([*slowdowns.values()], [0, (1 + _COVERAGE) / 2])
        slower = math.hypot(known, max(slow, 0))
        # Few steps on desktops wait for their host. So the range reaches past the fastest of them.
        spreads = {FAST_HOST: max(known - fastest, slower), SLOW_HOST: slower}
        # One machine ties a calibration to real steps, so all of that correction is in doubt.
        return spreads | {KNOWN_HOST: math.hypot(known, math.log(tie)) if tie else slower}

    def _bound(self, errors: Array, doubted: Array, chosen: Array) -> Array:
        """A spread for each column of `doubted`, such that 80% of the errors are inside.

        Their proportions are those of the likeliest scales of a Laplace distribution. A quantile
        regression would give them directly, but they would jump with each source that is left out.
        """
        sources = [self._steps[row].source for row in np.flatnonzero(chosen)]
        counts, errors, doubted = Counter(sources), errors[chosen], doubted[chosen]
        weights = np.array([1 / (counts[each] + _FEW_ROWS) for each in sources])

        def loss(spreads: Array) -> float:
            scales = doubted @ spreads
            return float(weights @ (np.log(scales) + errors / scales))

        columns = doubted.shape[1]
        bounds = [(1e-3, None), *[(0, None)] * (columns - 1)]
        spreads = minimize(loss, np.full(columns, 0.05), bounds=bounds).x * doubted.any(axis=0)
        ratios = errors / (doubted @ spreads)
        return np.asarray(
            spreads * np.quantile(ratios, _COVERAGE, weights=weights, method="inverted_cdf")
        )

    @cached_property
    def _unseen(self) -> tuple[Array, Array]:
        """Each step's log of predicted over measured, and its `doubts`, without its source."""
        problem, count = self.problem, len(self._steps)
        errors, doubted = np.zeros(count), np.zeros((count, len(KERNEL_SPREADS)))
        for source in {step.source for step in self._steps}:
            rows = np.flatnonzero([step.source == source for step in self._steps])
            logs = problem.as_shipped(self.logs(source_of, source))
            errors[rows] = problem.errors(logs)[rows]
            timed = self._timed(source_of, source)
            applying = [doubts(c, evidence_for(c, on, timed), on) for c, on in problem.classes]
            doubted[rows] = (problem.make_up(logs).shares @ np.array(applying, float))[rows]
        return errors, doubted

    @cached_property
    def _make_up(self) -> MakeUp:
        return self.problem.make_up(self.problem.as_shipped(self.logs(source_of, "")))
