"""The costs that come now and then: how large each is, and whether it will come again."""

from collections.abc import Mapping
from dataclasses import dataclass

from optracker.capture.live.lines import Line
from optracker.loops.ledger.parts import SampledStep, Usual, source_of
from optracker.loops.ledger.sampler import COARSE_S
from optracker.loops.ledger.stacks import Owner
from optracker.trace.timings import OccasionalCost

BEFORE_THE_RUN = -1
"""The number of the time before step 0, in which the loader starts."""

# A busy machine can hold up any code for a few milliseconds, and now and then for tens.
_LEAST_MS, _SURE_MS, _LEAST_MS_ONCE = 12.0, 50.0, 300.0
_LEAST_MS_PER_STEP = 0.1
_MAX_OWNERS = 256
_MAX_SHOWN = 16
# The other kinds keep to a schedule. By default torch gives up on a function after 8 compilations.
_RECURS_AFTER = {"python": 3, "gc": 3, "unexplained": 3, "compile": 12}


def identity(owner: Owner) -> Owner:
    """A callback, a logger or a function is one cost, whichever of its lines it is at."""
    return owner._replace(line=None) if owner.name or owner.kind == "checkpoint" else owner


@dataclass
class _Tally:
    """`spacing_steps` is the sum of `spacings` distances that had only whole steps in between."""

    first: int
    last: int
    count: int = 0
    total_ms: float = 0.0
    spacing_steps: int = 0
    spacings: int = 0
    ends_epochs: bool = True
    is_usual_now: bool = False
    line: Line = None


class Occurrences:
    """Counts what each owner spends in a step beyond its usual time. Its size is bounded."""

    def __init__(self) -> None:
        self._tallies: dict[Owner, _Tally] = {}
        self._last = self._last_fine = self._last_partial = BEFORE_THE_RUN

    def add(
        self, step: SampledStep, times_ms: Mapping[Owner, float], usual: Mapping[Owner, Usual]
    ) -> None:
        """`usual` goes by the owners' `identity`."""
        self._last = step.number
        if step.resolution_s < COARSE_S:
            self._last_fine = step.number
        spent: dict[Owner, tuple[float, Line]] = {}
        for owner, ms in sorted(times_ms.items(), key=lambda item: item[1]):
            if owner.kind not in ("operators", "loader"):
                key = identity(owner)
                spent[key] = spent.get(key, (0.0, None))[0] + ms, owner.line
        for owner, (ms, line) in spent.items():
            normal_ms, most_ms = usual.get(owner, Usual())
            least_ms = 0 if owner.kind == "checkpoint" else max(_LEAST_MS, 2000 * step.resolution_s)
            if ms > most_ms and ms - normal_ms >= least_ms:
                self._count(owner, step, ms - normal_ms, line)
            elif (tally := self._tallies.get(owner)) and tally.spacing_steps == tally.spacings > 0:
                tally.is_usual_now = normal_ms > tally.total_ms / tally.count / 2
        if not step.is_whole:
            self._last_partial = step.number

    def costs(self, steps_per_epoch: float | None) -> tuple[OccasionalCost, ...]:
        costs = []
        for owner, tally in self._tallies.items():
            time_ms, every = (
                tally.total_ms / tally.count,
                self._every(owner, tally, steps_per_epoch),
            )
            if every is None:
                is_large = tally.total_ms > _LEAST_MS_ONCE and owner.kind not in (
                    "unexplained",
                    "gc",
                )
                is_notable = is_large or owner.kind in ("compile", "checkpoint")
            else:
                is_notable = time_ms / every >= _LEAST_MS_PER_STEP or tally.ends_epochs
            if is_notable:
                follows_epochs = every is not None and tally.ends_epochs
                names = owner.name, source_of(tally.line)
                costs.append(
                    OccasionalCost(owner.kind, time_ms, tally.count, every, follows_epochs, *names)
                )
        steps = max(self._last + 1, 1)
        costs.sort(key=lambda cost: -cost.time_ms / (cost.every_steps or steps / cost.occurrences))
        return tuple(costs[:_MAX_SHOWN])

    def _count(self, owner: Owner, step: SampledStep, excess_ms: float, line: Line) -> None:
        if owner not in self._tallies and len(self._tallies) >= _MAX_OWNERS:
            del self._tallies[min(self._tallies, key=lambda key: self._tallies[key].total_ms)]
        tally = self._tallies.setdefault(owner, _Tally(step.number, step.number))
        if step.number > tally.last >= self._last_partial:
            tally.spacing_steps += step.number - tally.last
            tally.spacings += 1
        tally.count += step.number > tally.last or not tally.count
        tally.last, tally.line = step.number, line
        tally.total_ms += excess_ms
        tally.ends_epochs &= step.ends_epoch

    def _every(self, owner: Owner, tally: _Tally, steps_per_epoch: float | None) -> float | None:
        """The steps from one occurrence to the next, or None if no more are expected."""
        if tally.is_usual_now or tally.count < _least(owner, tally):
            return None
        if tally.spacings:
            every = tally.spacing_steps / tally.spacings
        elif tally.count > 1:
            every = (tally.last - tally.first) / (tally.count - 1)
        else:  # A schedule counts from the run's start.
            every = tally.first + 1
        if tally.ends_epochs:  # The run's last epoch may have been cut short.
            every = max(every, steps_per_epoch or 0)
        # Coarse samples miss a short cost, so they cannot show that it has stopped.
        is_seen_coarsely = tally.total_ms / tally.count > 3000 * COARSE_S
        watched_until = self._last if is_seen_coarsely else self._last_fine
        return every if every >= 1 and watched_until - tally.last <= 2 * every + 3 else None


def _least(owner: Owner, tally: _Tally) -> int:
    """How often a cost must have come to be expected again."""
    if owner.kind == "callback" and tally.total_ms < _SURE_MS * tally.count:
        return _RECURS_AFTER["python"]
    if owner.kind in ("python", "unexplained") and tally.total_ms >= _SURE_MS * tally.count:
        # It is no accident if it comes at an epoch's end, or again after as many steps.
        is_regular = abs(tally.last - 2 * tally.first - 1) <= 1
        return 1 if tally.ends_epochs else 2 if is_regular else _RECURS_AFTER["python"]
    return _RECURS_AFTER.get(owner.kind, 1)
