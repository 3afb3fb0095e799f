"""What each what-if supplies, and the rewrite of a step that its passes take part in.

A what-if is its field in `optracker.what_ifs`, and one subclass of `Feature` beside its pass.
CONTRIBUTING.md has a worked example.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Literal, NamedTuple

from optracker.devices import Device
from optracker.prediction.graph import Graph
from optracker.prediction.libraries import Libraries
from optracker.prediction.options import Options
from optracker.prediction.result import Prediction
from optracker.trace import Trace
from optracker.trace.caching import computed_once
from optracker.what_ifs import WhatIfs

TRACK_AGAIN = "Track the step with OpTrackerCallback or a dry run"

_NODES_KEPT = 2_000_000  # for each trace. Graphs share most of theirs, so this is about 200 MB


class Move(NamedTuple):
    """A value of a what-if that the savings or a plan's search may try.

    Attributes:
        label: Its words in a plan's recipe.
        search: Whether every search tries it, only a thorough one, or none.
        effort: A change counts as 1, unless it takes more than a line to make or often breaks.
        changes_arithmetic: Whether training would compute other numbers. A plan never makes such
            a move unasked, and only tells what it would save.
        frees_memory: Whether fewer GPUs may do after it.
    """

    value: Any
    label: str = ""
    search: Literal["common", "thorough", None] = None
    effort: int = 1
    changes_arithmetic: bool = False
    frees_memory: bool = False


class _Graphs:
    """The latest graphs of one trace, each under its step and the passes that made it."""

    def __init__(self) -> None:
        self._known: OrderedDict[Hashable, Graph] = OrderedDict()
        self._nodes = 0

    def get(self, key: Hashable, make: Callable[[], Graph]) -> Graph:
        if (graph := self._known.get(key)) is None:
            graph = self._known[key] = make()
            self._nodes += len(graph.nodes)
            while self._nodes > _NODES_KEPT and len(self._known) > 1:
                self._nodes -= len(self._known.popitem(last=False)[1].nodes)
        self._known.move_to_end(key)
        return graph


@computed_once
def _graphs(_: Trace) -> _Graphs:
    return _Graphs()


@dataclass
class Rewrite:
    """A step's graph while passes change it from the `recorded` options to the wanted ones."""

    trace: Trace
    options: Options
    recorded: Options
    libraries: Libraries
    graph: Graph

    def apply(self, function: Callable[..., Graph], *arguments: Hashable) -> None:
        """Run a pass, unless an earlier prediction ran it on this graph with these arguments."""
        key = (self.graph, function, arguments)
        self.graph = _graphs(self.trace).get(key, partial(function, self.graph, *arguments))

    def changes(self, name: str) -> bool:
        return bool(getattr(self.options, name) != getattr(self.recorded, name))

    @property
    def trains(self) -> bool:
        return "backward" in self.graph.stages


class Feature:
    """What the predictor, the plans and the reports know about one what-if.

    Attributes:
        needs: What a trace must hold for the what-if to change: "storages" are the step's
            allocations, and "dataflow" is also which nested call read each of them.
        reorders: Whether it moves kernels about, so that a measured order no longer holds.
    """

    name: ClassVar[str]
    needs: ClassVar[Literal["storages", "dataflow", None]] = None
    reorders: ClassVar[bool] = False
    moves: ClassVar[tuple[Move, ...]] = ()

    def check_device(self, asked: WhatIfs, device: Device) -> None:
        """Raise `OpTrackerError` if the GPU cannot do what is asked."""

    def check_trace(self, trace: Trace, options: Options, recorded: Options) -> None:
        """Raise `OpTrackerError` if this trace cannot be changed so. It is called on a change."""

    def can_change(self, trace: Trace) -> bool:
        """Whether a search should try other values at all."""
        return not self.needs or all(step.storages for step in trace.records)

    def recorded(self, trace: Trace) -> dict[str, Any]:
        """The fields of `Options` that the trace shows of this what-if."""
        return {}

    def undo(self, step: Rewrite) -> None:
        """Take the recorded value's work out of the graph, before any what-if is applied."""

    def apply(self, step: Rewrite) -> None:
        """Run the what-if's passes."""

    def phrase(self, options: Options) -> str | None:
        """The what-if's words in a summary's headline, or None if there is nothing to say."""
        return None

    def instruction(self, value: Any) -> str:
        """How a script gets `value`, in words, where no framework's writer has code for it."""
        return ""

    def label(self, value: Any) -> str:
        """The words for `value` in a plan's recipe."""
        labels = (move.label for move in self.moves if move.value == value and move.label)
        return next(labels, f"{self.name.replace('_', ' ')} {value}")

    def applies(self, move: Move, trace: Trace, step: Prediction) -> bool:
        """Whether a move that changes the arithmetic is worth predicting for this step."""
        return bool(getattr(step.options, self.name) != move.value)

    def what_ifs(self, move: Move, options: Options) -> dict[str, Any]:
        """The keywords of `predict` that make the move."""
        return {self.name: move.value}
