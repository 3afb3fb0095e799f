"""The fitted values of the time model's factors, and the spreads of its errors."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, lru_cache
from pathlib import Path

from optracker.prediction.timing.factors import DECLARED, Factor
from optracker.prediction.timing.terms import Target, owners_in

PATH = Path(__file__).with_name("coefficients.json")


@dataclass(frozen=True, eq=False)
class Coefficients:
    """The values of the fitted factors. Without arguments, it is the plain physical model.

    Attributes:
        factors: By "name" for all GPUs, and by "name @ owner" in a narrower scope. So a GPU without
            timings gets the values of its architecture, and a new architecture those of all GPUs.
        spreads: The half-widths of the 80% range, as logarithms of a ratio.
        timed: For each class of kernel, the boards, architectures and vendors that have timings.
    """

    factors: Mapping[str, float] = field(default_factory=dict)
    spreads: Mapping[str, float] = field(default_factory=dict)
    timed: Mapping[str, Sequence[str]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for key in self.factors:
            name, _, owner = key.partition(" @ ")
            scopes = DECLARED[name].prior_sigma if name in DECLARED else ()
            if not any(owner in owners_in(scope) for scope in scopes):
                raise ValueError(f'"{key}" is not a coefficient of any factor in factors.py.')


class Values(dict[tuple[Factor, ...], float]):
    """What factors come to, multiplied together, on one target."""

    def __init__(self, coefficients: Coefficients, target: Target) -> None:
        self._fitted = coefficients.factors
        self._target = target

    def __missing__(self, factors: tuple[Factor, ...]) -> float:
        keys = (key for factor in factors for key in self._target.keys_of(factor))
        self[factors] = math.prod(self._fitted.get(key, 1.0) for key in keys)
        return self[factors]


values_on = lru_cache(maxsize=1024)(Values)


def load(path: Path) -> Coefficients:
    """The file must hold every factor that applies to all GPUs, even one that came out as 1."""
    stored = json.loads(path.read_text(encoding="utf-8"))
    shared = {name for name, factor in DECLARED.items() if "all" in factor.prior_sigma}
    if missing := shared - stored["factors"].keys():
        raise ValueError(f"{path} lacks {', '.join(sorted(missing))}. Run benchmarks/refit.py.")
    return Coefficients(stored["factors"], stored["spreads"], stored["timed"])


_substitutes: list[Coefficients] = []


@cache
def _shipped() -> Coefficients:
    return load(PATH)


def current() -> Coefficients:
    return _substitutes[-1] if _substitutes else _shipped()


@contextmanager
def using(coefficients: Coefficients) -> Iterator[None]:
    """Predict with other coefficients, such as those of a fit that left some rows out."""
    _substitutes.append(coefficients)
    try:
        yield
    finally:
        _substitutes.pop()
