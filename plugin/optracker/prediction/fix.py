"""A change to the job itself, which a finding proposes and the predictor prices."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from optracker.trace import RunFacts


class Pass(NamedTuple):
    """`function(graph, *arguments)` returns the graph as it would be after the fix.

    It runs on every tracked step, so it finds its pattern by lines, modules or shapes, and not by
    the positions of operations.

    Attributes:
        after: The what-if whose passes it follows. By default it gets the step as CUDA would run
            it, in the recorded sizes and dtypes, and all other what-ifs then apply to its result.
    """

    function: Callable[..., Any]
    arguments: tuple[Hashable, ...] = ()
    after: str = "torch_version"


@dataclass(frozen=True)
class Fix:
    """Fixes add up with `|`.

    Attributes:
        what_ifs: Keywords of `predict`.
        facts: Each changes what was measured: the loader, host work, occasional costs or growth.
    """

    what_ifs: Mapping[str, Any] = field(default_factory=dict)
    passes: tuple[Pass, ...] = ()
    facts: tuple[Callable[[RunFacts], RunFacts], ...] = ()

    def __or__(self, other: "Fix") -> "Fix":
        what_ifs = {**other.what_ifs, **self.what_ifs}
        return Fix(what_ifs, self.passes + other.passes, self.facts + other.facts)

    def measured(self, facts: RunFacts) -> RunFacts:
        for change in self.facts:
            facts = change(facts)
        return facts
