"""The account of a run's time, step by step."""

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping
from statistics import median_low
from time import perf_counter

from optracker.capture.live.lines import Line
from optracker.capture.live.stalls import LineUse
from optracker.loops.ledger import parts
from optracker.loops.ledger.occasional import BEFORE_THE_RUN, Occurrences, identity
from optracker.loops.ledger.parts import SampledStep, Usual, owners_ms
from optracker.loops.ledger.sampler import COARSE_S, Sampler
from optracker.loops.ledger.stacks import Owner, Place
from optracker.trace.timings import OccasionalCost, StepPart

FINE_STEPS = 200
"""So many steps are sampled finely, and kept, at the start and after each change of the work."""

_FINE_S = (0.001, 0.005)
_SAMPLES_PER_STEP = 100
_SLOW = 1.25
_LOADER = Place(Owner("loader"))


class Ledger:
    """A step's account runs from its first batch to the next step's, so the accounts cover all.

    Args:
        uses: What the tracked steps have shown of each line. It is read as late as can be.
        on_step: Told of each whole step's number, seconds and samples.
    """

    def __init__(
        self,
        uses: Mapping[Line, LineUse],
        on_step: Callable[[int, float, Mapping[Place, float]], None],
    ) -> None:
        self.sampler = Sampler()
        self.ends_epoch = False
        self.counts_first_start = False
        self._uses, self._on_step = uses, on_step
        self._number: int | None = None
        self._began_s, self._epoch_steps = 0.0, 0
        self._is_whole = False
        self._exact_s: dict[Place, float] = {}
        self._fine: list[SampledStep] = []
        self._earlier_fine: list[SampledStep] = []  # They stand in until there are new ones.
        self._occurrences = Occurrences()
        self._usual: dict[Owner, Usual] | None = None  # None while the samples are fine

    def begin(self, number: int, is_whole: bool = False) -> None:
        """Close the open account, and open a step's. One that `is_whole` may stand for others."""
        self.end()
        self._number, self._is_whole, self.ends_epoch = number, is_whole, number < 0
        if self._usual is None and self.sampler.interval_s >= COARSE_S:
            self.sampler.set_interval(_FINE_S[0])
        self._began_s = perf_counter()
        self.sampler.resume(self._began_s)

    def end(self) -> None:
        now_s, number, self._number = perf_counter(), self._number, None
        self.sampler.pause(now_s)
        times_s, duration_s = self.sampler.take(), now_s - self._began_s
        if number is None:
            return
        if times_s or self._exact_s or self._usual is None:
            self._enter(number, times_s, duration_s)
        if self._is_whole:
            self._on_step(number, duration_s, times_s)

    def pause(self) -> None:
        """Leave out what follows, such as our own work. The step then stands for no other."""
        self.sampler.pause(perf_counter())
        self._is_whole = False

    def resume(self) -> None:
        if self._number is not None:
            self.sampler.resume(perf_counter())

    def end_first_epoch(self) -> None:
        """A plain loop shows only its first epoch's end. Later epochs are taken to be as long."""
        self._epoch_steps = self._epoch_steps or (self._number or 0) + 1

    def drop(self) -> None:
        self._number = None
        self.end()

    def note_compiling(self, owner: Owner, seconds: float) -> None:
        """torch times its compiler itself, also in the steps that are not sampled."""
        self._exact_s[Place(owner)] = self._exact_s.get(Place(owner), 0.0) + seconds

    def restart(self) -> None:
        """The work has changed, so learn anew what a usual step spends."""
        self._close_fine()
        self._earlier_fine = self._fine if self._usual_steps(self._fine) else self._earlier_fine
        self._fine, self._usual = [], None

    def step_parts(self, step_ms: float) -> tuple[StepPart, ...] | None:
        steps = self._fine if self._usual_steps(self._fine) else self._earlier_fine
        if not (timed := [owners_ms(s.times_s, self._uses) for s in self._usual_steps(steps)]):
            return None
        loading_ms = [1000 * step.times_s.get(_LOADER, 0.0) for step in steps if step.is_whole]
        return parts.usual_parts(timed, loading_ms, step_ms)

    def occasional_costs(self, steps_per_epoch: float | None) -> tuple[OccasionalCost, ...]:
        occurrences = self._occurrences
        if self._usual is None:
            self._add_fine(occurrences := copy.deepcopy(occurrences))
        return occurrences.costs(steps_per_epoch)

    def _enter(self, number: int, times_s: dict[Place, float], duration_s: float) -> None:
        for place in [place for place in times_s if self._is_left_out(place, number)]:
            del times_s[place]
        times_s |= self._exact_s
        self._exact_s = {}
        ends_epoch = self.ends_epoch or any(place.owner.kind == "epoch" for place in times_s)
        ends_epoch |= bool(self._epoch_steps) and (number + 1) % self._epoch_steps == 0
        step = SampledStep(
            number, duration_s, times_s, self._is_whole, ends_epoch, self.sampler.interval_s
        )
        if self._usual is not None:
            self._occurrences.add(step, owners_ms(times_s, self._uses, True), self._usual)
            return
        self._fine.append(step)
        if len(self._fine) >= FINE_STEPS:
            self._close_fine()
        elif self._is_whole and not ends_epoch:
            shortest_s, longest_s = _FINE_S
            self.sampler.interval_s = min(
                max(duration_s / _SAMPLES_PER_STEP, shortest_s), longest_s
            )

    def _is_left_out(self, place: Place, number: int) -> bool:
        """The run's first step and all before it are start-up, but for workers that restart."""
        if number > 0:
            return place.owner.kind == "compile"
        return not (
            place.owner.kind == "epoch" and (self.counts_first_start or number > BEFORE_THE_RUN)
        )

    def _close_fine(self) -> None:
        if self._usual is None:
            self._usual = self._add_fine(self._occurrences)
            self.sampler.set_interval(COARSE_S)

    def _add_fine(self, occurrences: Occurrences) -> dict[Owner, Usual]:
        """Count the occurrences in the finely sampled steps, and return the usual times."""
        steps = self._usual_steps(self._fine) or self._usual_steps(self._earlier_fine)
        by_owner: dict[Owner, list[float]] = defaultdict(lambda: [0.0] * len(steps))
        for position, step in enumerate(steps):
            for owner, ms in owners_ms(step.times_s, self._uses, True).items():
                if owner.kind not in ("epoch", "validation", "compile"):
                    by_owner[identity(owner)][position] += ms
        usual = {owner: Usual.of(times_ms) for owner, times_ms in by_owner.items()}
        usual[Owner("epoch")] = usual.get(Owner("loader"), Usual())  # Its start makes a batch too.
        for step in self._fine:
            occurrences.add(step, owners_ms(step.times_s, self._uses, True), usual)
        return usual

    @staticmethod
    def _usual_steps(steps: list[SampledStep]) -> list[SampledStep]:
        """The whole steps that were sampled and not slow. One that compiled is a last resort."""
        whole = [step for step in steps if step.is_whole and step.times_s]
        steady = [s for s in whole if all(place.owner.kind != "compile" for place in s.times_s)]
        steps = steady or whole
        longest_s = _SLOW * median_low([step.duration_s for step in steps] or [0.0])
        return [step for step in steps if step.duration_s <= longest_s]
