"""What the function of a finding is given, and what it gives back."""

import linecache
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from optracker.analysis.labels import users_line
from optracker.prediction import Prediction
from optracker.prediction.fix import Fix
from optracker.prediction.graph import Graph
from optracker.prediction.pipeline import graph_after
from optracker.prediction.predictor import predict_fixed
from optracker.prediction.simulate.modelled import KernelTime, TimedStep
from optracker.trace import Operation, RunFacts, Trace

SIZED = "batch_size"
"""The `after` of a pass that changes kernels alone. An earlier what-if would count them anew."""

_LONGEST_LINE = 500


@dataclass(frozen=True, eq=False)
class Job:
    """A trace, and its prediction for the GPU in question.

    Attributes:
        keeps_batch: Whether the batch may not be split or joined, since its samples are mixed.
    """

    trace: Trace
    step: Prediction
    what_if: dict[str, Any]
    keeps_batch: bool

    @property
    def facts(self) -> RunFacts:
        return self.trace.facts

    @cached_property
    def _typical(self) -> tuple[int, TimedStep]:
        return max(enumerate(self.step.timed_steps), key=lambda pair: pair[1].step.weight)

    @property
    def graph(self) -> Graph:
        """The most typical tracked step on the GPU, after all what-ifs."""
        return self._typical[1].graph

    def graph_after(self, what_if: str = "torch_version") -> Graph:
        """The most typical step's graph, after the passes of this what-if have run."""
        step = self.step
        return graph_after(self.trace, self._typical[0], step.options, step.device, what_if)

    def step_with(self, **what_ifs: Any) -> Prediction:
        step = self.step
        changed = predict_fixed(self.trace, step.device, Fix(what_ifs), step.anchored, self.what_if)
        return changed.over(step.length)

    def line_with(self, pattern: re.Pattern[str]) -> str | None:
        """The first line that matches in the user's own files, for what no operator shows."""
        lines = [users_line(op) for op, _ in self.operations] + [*(self.facts.sites or {}).values()]
        for file in dict.fromkeys(line.rpartition(":")[0] for line in lines if line):
            is_own = file.endswith(".py") and "-packages" not in file and Path(file).is_file()
            for number, text in enumerate(linecache.getlines(file) if is_own else (), 1):
                if pattern.search(text[:_LONGEST_LINE].partition("#")[0]):
                    return f"{file}:{number}"
        return None

    @property
    def operations(self) -> list[tuple[Operation, KernelTime]]:
        """Every operation of that step, blacklisted ones too, with its times on the GPU."""
        timed = self._typical[1]
        return list(zip(timed.step.operations, timed.operations, strict=True))


@dataclass(frozen=True)
class Lead:
    """A pattern that has been spotted. It becomes a finding if its fix proves to gain enough.

    Attributes:
        kind: A short name in snake case, which stays the same from run to run.
        cause, cure: One sentence each. Neither gives the line or the saving.
        source: The user's line as "file:line", or None for a setting.
        lines: Those of the operations that it is about, if they are not only `source`.
        rivalry: Of the leads with one rivalry, which are ways to the same end, the best is kept.
        is_fault: Whether it is told however little the model says that its fix gains.
        measured_ms: The saving in each step, where it was measured and no prediction holds it.
    """

    kind: str
    cause: str
    cure: str
    fix: Fix
    source: str | None = None
    module: str | None = None
    lines: tuple[str, ...] = ()
    changes_arithmetic: bool = False
    rivalry: str | None = None
    is_fault: bool = False
    measured_ms: float = 0.0


Spotter = Callable[[Job], Iterable[Lead]]

SPOTTERS: list[Spotter] = []


def finding(spotter: Spotter) -> Spotter:
    """Register the function of a finding."""
    SPOTTERS.append(spotter)
    return spotter
