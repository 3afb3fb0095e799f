"""Fitting the factors of the time model: robust least squares on the logarithm of time.

Each factor is pulled towards 1, the plain physical model, and one that belongs to a single GPU
more strongly than a shared one. So a factor moves only as far as the timings demand.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from scipy import sparse

from fitting.observations import Observation, Stretch
from optracker.costs import Work
from optracker.prediction.timing.evidence import class_of
from optracker.prediction.timing.factors import DECLARED, HEAT, Factor
from optracker.prediction.timing.host import host_terms
from optracker.prediction.timing.kernels import kernel_terms
from optracker.prediction.timing.terms import OVERLAP, Resource, Target, Term, scaled

Array: TypeAlias = np.ndarray[Any, Any]

_NOISE = 0.08  # errors beyond this count linearly, not squared
_HOST_OVERLAP = 8.0  # a smooth stand-in for the replay: the longer of host and device
_ITERATIONS = 15
_MAX_STEP = 0.4
_WALL = 1e9


class MakeUp(NamedTuple):
    """What the observations' times are made of.

    Attributes:
        host_ratio: The host's time over the device's.
        shares: The part of the device's time in each of `Problem.classes`.
    """

    host_ratio: Array
    shares: Any


class Problem:
    """Observations laid out as arrays once, so that any subset of them can be fitted quickly."""

    def __init__(self, observations: Sequence[Observation]) -> None:
        self.observations = observations
        self._kernels: dict[Hashable, int] = {}
        self._products: dict[tuple[Target, tuple[Factor, ...]], int] = {}
        self._terms: list[tuple[int, int, int, float]] = []
        device: list[tuple[float, int, int]] = []
        host: list[tuple[float, int, int]] = []
        stretches = [(row, s) for row, each in enumerate(observations) for s in each.stretches]
        for at, (row, stretch) in enumerate(stretches):
            each = observations[row]
            device += [(times, at, self._work(w, each)) for w, times in stretch.kernels.items()]
            if each.overhead is not None:
                device.append((1, at, self._add(object(), each, [each.overhead])))
            if stretch.launches:
                host.append((1, at, self._launching(stretch, each)))
        self._on_device = _matrix(device, (len(stretches), len(self._kernels)))
        self._on_host = _matrix(host, (len(stretches), len(self._kernels)))
        owners = [(1, row, at) for at, (row, _) in enumerate(stretches)]
        self._of_rows = _matrix(owners, (len(observations), len(stretches)))
        columns = np.array(self._terms).T
        kernels, resources, self._product = columns[:3].astype(int)
        self._slots = kernels * len(Resource) + resources
        self._starts = np.searchsorted(kernels, np.arange(len(self._kernels) + 1))
        self._base_ms = columns[3]
        self._terms.clear()
        self._log_ms = np.log([each.ms for each in observations])
        self._name_coefficients()
        self._classify()

    def _work(self, work: Work, each: Observation) -> int:
        key = (work, each.target, each.factors, each.power_factors, each.family is None)
        if key in self._kernels:
            return self._kernels[key]
        return self._add(key, each, kernel_terms(work, each.target))

    def _launching(self, stretch: Stretch, each: Observation) -> int:
        totals_ms: dict[tuple[Factor, ...], float] = {}
        for operation, times in stretch.launches.items():
            for _, ms, own in host_terms(operation):
                totals_ms[own] = totals_ms.get(own, 0) + times * ms
        terms = [Term(Resource.FIXED, ms, own) for own, ms in totals_ms.items()]
        return self._add(object(), each, scaled(terms, 1, *each.host_factors))

    def _add(self, key: Hashable, each: Observation, terms: list[Term]) -> int:
        kernel = self._kernels[key] = len(self._kernels)
        for resource, ms, own in terms:
            if ms > 0:
                if each.family is None:  # A lone operator does not heat its board.
                    own = tuple(factor for factor in own if factor is not HEAT)
                own += each.factors + (each.power_factors if resource == Resource.POWER else ())
                product = self._products.setdefault((each.target, own), len(self._products))
                self._terms.append((kernel, resource, product, ms))
        return kernel

    def _name_coefficients(self) -> None:
        priors, owners, members = {}, {}, []
        for (target, factors), product in self._products.items():
            for factor in factors:
                for name, scope in target.keys_of(factor).items():
                    priors[name] = (factor.prior_sigma[scope], factor.lowest, factor.highest)
                    owners[name] = factor
                    members.append((product, name))
        self.names = sorted(priors)
        self.owners = [owners[name] for name in self.names]
        self._prior_sigma, self._lowest, self._highest = np.array([priors[n] for n in self.names]).T
        index = {name: position for position, name in enumerate(self.names)}
        entries = [(1, product, index[name]) for product, name in members]
        self._members = _matrix(entries, (len(self._products), len(self.names)))

    def _classify(self) -> None:
        found = {
            kernel: (class_of(key[0]), key[1])
            for key, kernel in self._kernels.items()
            if isinstance(key, tuple)
        }
        self.classes: list[tuple[str, Target]] = list(dict.fromkeys(found.values()))
        index = {each: position for position, each in enumerate(self.classes)}
        entries = [(1, kernel, index[each]) for kernel, each in found.items()]
        self._of_classes = _matrix(entries, (len(self._kernels), len(self.classes)))

    def _time_terms(self, logs: Array) -> tuple[Array, Array]:
        """The time of each term, and for each resource that of each kernel."""
        term_ms = self._base_ms * np.exp(self._members @ logs)[self._product]
        totals = np.bincount(self._slots, term_ms, len(self._kernels) * len(Resource))
        return term_ms, totals.reshape(-1, len(Resource)).T

    def time_kernels(self, logs: Array) -> tuple[Array, Any]:
        """`combine` for all kernels at once, with its slope in each product of factors."""
        term_ms, (fixed, math, power, memory, issue) = self._time_terms(logs)
        overlapped, shares = _norm([np.maximum(math, power), memory, issue], OVERLAP)
        by_math = math >= power
        slopes = [np.ones_like(fixed), shares[0] * by_math, shares[0] * ~by_math, *shares[1:]]
        term_slopes = np.stack(slopes, axis=1).ravel()[self._slots] * term_ms
        shape = (len(self._kernels), len(self._products))
        by_product = sparse.csr_array((term_slopes, self._product, self._starts), shape)
        return fixed + overlapped, by_product

    def errors(self, logs: Array) -> Array:
        """Each observation's log of predicted over measured."""
        fixed, math, power, memory, issue = self._time_terms(logs)[1]
        kernel_ms = fixed + _norm([np.maximum(math, power), memory, issue], OVERLAP)[0]
        sides_ms = [side @ kernel_ms for side in (self._on_device, self._on_host)]
        return np.asarray(np.log(self._of_rows @ _norm(sides_ms, _HOST_OVERLAP)[0]) - self._log_ms)

    def evaluate(self, logs: Array) -> tuple[Array, Any]:
        """The `errors`, and their slope in each log factor."""
        kernel_ms, kernel_slopes = self.time_kernels(logs)
        sides = (self._on_device, self._on_host)
        stretch_ms, shares = _norm([side @ kernel_ms for side in sides], _HOST_OVERLAP)
        ms = self._of_rows @ stretch_ms
        device, host = (sparse.diags_array(s) @ side for s, side in zip(shares, sides, strict=True))
        by_kernel = sparse.diags_array(1 / ms) @ self._of_rows @ (device + host)
        return np.log(ms) - self._log_ms, (by_kernel @ kernel_slopes) @ self._members

    def weights(self, uses: Callable[[Observation], bool] = lambda _: True) -> Array:
        return np.array([each.weight * uses(each) for each in self.observations])

    def descent(self, logs: Array, weights: Array) -> tuple[Array, Array]:
        """The loss's downhill slope in each log factor, and its curvature."""
        errors, slopes = self.evaluate(logs)
        robust = weights / _NOISE**2 / np.hypot(1, errors / _NOISE)
        weighted, pull = slopes.T @ sparse.diags_array(robust), self._prior_sigma**-2
        return -(weighted @ errors) - pull * logs, (weighted @ slopes).toarray() + np.diag(pull)

    def solve(
        self,
        uses: Callable[[Observation], bool] = lambda _: True,
        without_family: str | None = None,
    ) -> Array:
        """Gauss-Newton with reweighting. It starts from 1 always, so nothing left out leaks in."""
        is_fitted = [factor.family != without_family for factor in self.owners]
        lowest, highest = (np.where(is_fitted, end, 0) for end in (self._lowest, self._highest))
        weights = self.weights(uses)
        logs = np.zeros(len(self.names))
        for iteration in range(_ITERATIONS):
            downhill, curvature = self.descent(logs, weights)
            held = ((logs <= lowest) & (downhill < 0)) | ((logs >= highest) & (downhill > 0))
            held |= lowest == highest
            step = np.linalg.solve(curvature + np.diag(_WALL * held), downhill)
            # The maximum in `combine` has corners, around which full steps would go to and fro.
            logs += np.clip(step, -_MAX_STEP, _MAX_STEP) * (1 if iteration < 7 else 0.5)
            logs = np.clip(logs, lowest, highest)
            if np.abs(step).max() < 0.02:
                break
        return logs

    def as_shipped(self, logs: Array) -> Array:
        """Without the circumstances of any measurement, as a prediction is made."""
        return logs * [not name.startswith("(") for name in self.names]

    def factors(self, logs: Array) -> dict[str, float]:
        values = map(float, np.exp(self.as_shipped(logs)).round(3))
        moved = {n: v for n, v in zip(self.names, values, strict=True) if abs(v - 1) > 0.004}
        shared = {name: 1.0 for name, factor in DECLARED.items() if "all" in factor.prior_sigma}
        return dict(sorted((shared | moved).items()))

    def make_up(self, logs: Array) -> MakeUp:
        kernel_ms, _ = self.time_kernels(logs)
        runs = self._of_rows @ self._on_device
        device_ms = np.maximum(runs @ kernel_ms, 1e-9)
        shares = sparse.diags_array(1 / device_ms) @ runs @ sparse.diags_array(kernel_ms)
        return MakeUp(
            self._of_rows @ (self._on_host @ kernel_ms) / device_ms,
            shares @ self._of_classes,
        )


def _matrix(entries: Sequence[tuple[float, int, int]], shape: tuple[int, int]) -> Any:
    values, rows, columns = np.array(entries).reshape(-1, 3).T
    return sparse.csr_array((values, (rows.astype(int), columns.astype(int))), shape)


def _norm(parts: list[Array], order: float) -> tuple[Array, list[Array]]:
    """The norm of the parts, and its slope in each."""
    total = np.maximum(sum(part**order for part in parts), 1e-300) ** (1 / order)
    return total, [(part / total) ** (order - 1) for part in parts]
