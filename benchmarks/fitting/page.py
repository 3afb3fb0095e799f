"""Writes docs/factors.md: each fitted factor, with the evidence behind it."""

import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fitting.held_out import HeldOut, source_of
from optracker.prediction.timing.coefficients import Coefficients
from optracker.prediction.timing.factors import DECLARED, Factor

PATH = Path(__file__).parents[2] / "docs" / "factors.md"

_LEAST_SLOPE = 0.02
_INTRODUCTION = f"""# The fitted factors

`benchmarks/refit.py` writes this page. [Accuracy](accuracy.md#the-fit) has the method.

A factor multiplies the time of a physical estimate, so 2 means twice as slow. Its **rows** are the
timed steps and operators of whose time it decides at least {_LEAST_SLOPE:.0%}. The **standard
error** is that of the value for all GPUs, from the fit's curvature; it does not cover a wrong
formula. **Narrower values** belong to one vendor, architecture, board or range of torch versions,
and multiply that value.
"""


def _table(*rows: tuple[object, ...]) -> Iterator[str]:
    for cells in (rows[0], ["---"] * len(rows[0]), *rows[1:]):
        yield "| " + " | ".join(map(str, cells)) + " |"


def _factor_rows(fits: HeldOut) -> dict[Factor, tuple[object, ...]]:
    problem, logs = fits.problem, fits.logs(source_of, "")
    errors = np.sqrt(np.diag(np.linalg.inv(problem.descent(logs, problem.weights())[1])))
    decides = (abs(problem.evaluate(logs)[1]) >= _LEAST_SLOPE).tocsc()
    rows = {}
    for factor in DECLARED.values():
        own = [at for at, owner in enumerate(problem.owners) if owner is factor]
        shared = next((at for at in own if problem.names[at] == factor.name), None)
        narrower = sorted(math.exp(logs[at]) for at in own if at != shared)
        ends = dict.fromkeys(f"{value:.2f}" for value in narrower[:1] + narrower[-1:])
        timed = [problem.observations[row] for row in np.unique(decides[:, own].nonzero()[0])]
        rows[factor] = (
            factor.name,
            *(
                ("", "")
                if shared is None
                else (f"{math.exp(logs[shared]):.2f}", f"{errors[shared]:.0%}")
            ),
            f"{len(narrower)}: {' to '.join(ends)}" if narrower else "",
            len(timed),
            ", ".join(sorted({each.source for each in timed})),
        )
    return rows


def _evidence(fitted: Coefficients) -> Iterator[str]:
    yield "\n## The range\n\nThe ratios of [the range](accuracy.md#the-range).\n"
    ratios = ((name, f"{math.exp(spread):.2f}") for name, spread in fitted.spreads.items())
    yield from _table(("Cause", "Ratio"), *ratios)
    yield "\nThe classes of kernel with enough timings. Any other counts as hardly timed.\n"
    owners = ((name, ", ".join(owners)) for name, owners in fitted.timed.items())
    yield from _table(("Class", "Boards, architectures and vendors"), *owners)


def text(fits: HeldOut) -> str:
    families = defaultdict(list)
    for factor, row in _factor_rows(fits).items():
        families[factor.family].append(row)
    lines = [_INTRODUCTION.rstrip()]
    for family, rows in families.items():
        header = ("Factor", "Value", "Standard error", "Narrower values", "Rows", "Sources")
        lines += [f"\n## {family}\n", *_table(header, *rows)]
    return "\n".join([*lines, *_evidence(fits.on_everything())]) + "\n"
