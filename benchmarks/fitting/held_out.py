"""Fits that leave out a source, a model family or a GPU, and the range that their errors give."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, cached_property

import numpy as np
from scipy import sparse
from scipy.optimize import linprog

from fitting.fit import Array, Problem
from fitting.observations import Observation
from optracker.prediction.timing.coefficients import Coefficients
from optracker.prediction.timing.spreads import (
    GROUPED,
    HOST,
    KERNELS,
    RARE_SOFTWARE,
    WITHOUT_STEPS,
    has_rare_software,
    is_grouped,
)

_COVERAGE = 0.8
_CLEAR_OF_HOST = 0.6  # above this, a slow host may have set the measured time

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
        self._problem = Problem([*steps, *others])
        self._logs = cache(self._solve)
        self._errors_without = cache(self._evaluate)

    def on_everything(self) -> Coefficients:
        return self.without(source_of, "")

    def without(self, part: Part, name: str) -> Coefficients:
        """The range, too, is set without the errors of what is left out."""
        kept = np.array([part(step) != name for step in self._steps])
        gpus = {gpu_of(step) for step in self._steps if part(step) != name}
        factors = self._problem.factors(self._logs(part, name))
        return Coefficients(factors, self._spreads(kept), tuple(sorted(gpus)))

    def _spreads(self, kept: Array) -> dict[str, float]:
        """The errors that 80% of the steps stayed within when their source was left out."""
        is_rare = np.array([has_rare_software(step.target) for step in self._steps])
        host_ratio, grouped = self._make_up
        shares = np.column_stack([1 - grouped, grouped])
        on_device = kept & (host_ratio < _CLEAR_OF_HOST)
        usual, rare, on_host = on_device & ~is_rare, on_device & is_rare, kept & (host_ratio > 1)
        kernels = self._bound(self._errors(source_of, usual), shares[usual], source_of, usual)
        spreads = {KERNELS: kernels[0], GROUPED: max(kernels), HOST: kernels[0], RARE_SOFTWARE: 1}
        if (on_host := on_host & ~is_rare).any():
            spreads[HOST] = self._quantile(self._errors(source_of, on_host), source_of, on_host)
        if rare.any():
            times_usual = self._errors(source_of, rare) / (shares[rare] @ kernels)
            spreads[RARE_SOFTWARE] = self._quantile(times_usual, source_of, rare)
        moved = self._errors(gpu_of, usual) - self._errors_without(source_of, "")[usual]
        spreads[WITHOUT_STEPS] = self._quantile(moved, gpu_of, usual)
        return {name: round(float(spread), 3) for name, spread in spreads.items()}

    def _quantile(self, errors: Array, part: Part, chosen: Array) -> float:
        return float(self._bound(errors, np.ones((len(errors), 1)), part, chosen)[0])

    def _bound(self, errors: Array, shares: Array, part: Part, chosen: Array) -> Array:
        """A spread for each column of `shares`, by quantile regression.

        Each part has the same say, however many rows it has.
        """
        parts = [part(self._steps[row]) for row in np.flatnonzero(chosen)]
        counts = Counter(parts)
        weights = np.array([1 / counts[each] for each in parts])
        columns, rest = shares.shape[1], sparse.eye_array(len(errors))
        costs = np.concatenate([np.zeros(columns), _COVERAGE * weights, (1 - _COVERAGE) * weights])
        sums = sparse.hstack([shares, rest, -rest])
        return np.asarray(linprog(costs, A_eq=sums, b_eq=np.abs(errors)).x[:columns])

    def _errors(self, part: Part, chosen: Array) -> Array:
        """Each chosen step's log of predicted over measured, with its own part left out."""
        rows = np.flatnonzero(chosen)
        return np.array([self._errors_without(part, part(self._steps[at]))[at] for at in rows])

    def _solve(self, part: Part, name: str | None) -> Array:
        return self._problem.as_shipped(self._problem.solve(lambda each: part(each) != name))

    def _evaluate(self, part: Part, name: str | None) -> Array:
        return self._problem.evaluate(self._logs(part, name))[0][: len(self._steps)]

    @cached_property
    def _make_up(self) -> tuple[Array, Array]:
        """Each step's host time, and its time in grouped convolutions, over its device time."""
        times_ms = self._problem.sides(self._logs(source_of, ""), is_grouped)
        host_ms, device_ms, grouped_ms = (each[: len(self._steps)] for each in times_ms)
        return host_ms / device_ms, grouped_ms / device_ms
