"""What a search knows of one choice of hardware."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from optracker.analysis.mixing import batch_power
from optracker.analysis.recipe import Recipe
from optracker.analysis.search.bounds import Least, MemoryBound, TimeBound
from optracker.analysis.search.space import Choice
from optracker.errors import OpTrackerError
from optracker.prediction import Prediction
from optracker.prediction.timing.hardware import attention_backends
from optracker.trace import Trace


class Trial(NamedTuple):
    recipe: Recipe
    what_if: dict[str, Any]
    prediction: Prediction


class Fitting(NamedTuple):
    """A recipe that fits. Its times are per sample, and include the penalty of a tight fit."""

    effort: int
    fed_ms: float
    run_ms: float
    trial: Trial


@dataclass(eq=False)
class Cell:
    """The search for one choice. It shares its bounds, and what was refused, with its kin.

    Attributes:
        put_off: The recipes that had no chance so far, each with the least that its step takes.
    """

    choice: Choice
    time: TimeBound
    memory: MemoryBound
    refused: dict[tuple[str, Any], bool]
    outcome: Trial | OpTrackerError | None = None
    recipes: list[Recipe] = field(default_factory=list)
    put_off: dict[Recipe, Least] = field(default_factory=dict)
    fitting: list[Fitting] = field(default_factory=list)
    leader: Fitting | None = None
    most_fed_ms: float = math.inf  # per sample: the final recipe will be no slower
    most_run_ms: float = math.inf

    def add(self, found: Fitting, margin: float) -> None:
        """A slow loader hides what a recipe gains, so the margin holds with it and without it."""
        self.fitting.append(found)
        self.most_run_ms = min(self.most_run_ms, found.run_ms * (1 + margin))
        close = [each for each in self.fitting if each.run_ms <= self.most_run_ms]
        self.most_fed_ms = min(each.fed_ms for each in close) * (1 + margin)
        close = [each for each in close if each.fed_ms <= self.most_fed_ms]
        self.leader = min(close, key=lambda each: (each.effort, each.fed_ms))
        self.outcome = self.leader.trial


def cells_of(trace: Trace, choices: Iterable[Choice]) -> list[Cell]:
    elements = [(math.prod(each.shape), each.trainable) for each in trace.parameters]
    trained = sum(n for n, trainable in elements if trainable) / (sum(n for n, _ in elements) or 1)
    trained *= any(op.phase == "backward" for op in trace.records[0].operations)
    times: dict[Hashable, TimeBound] = defaultdict(TimeBound)
    memories: dict[Hashable, MemoryBound] = defaultdict(
        partial(MemoryBound, trained, batch_power(trace))
    )
    refusals: dict[Hashable, dict[tuple[str, Any], bool]] = defaultdict(dict)
    cells = []
    for choice in choices:
        device, given = choice.device, given_of(choice)
        memory = memories[attention_backends(device, None), given]
        cells.append(
            Cell(choice, times[device.name, given], memory, refusals[device.architecture, given])
        )
    return cells


def given_of(choice: Choice) -> str:
    return repr(sorted(pair for pair in choice.what_if.items() if pair[0] not in ("gpus", "nodes")))
