"""What the user wants of a run, and which estimate meets it best."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from optracker.analysis import units
from optracker.analysis.estimate import Estimate
from optracker.analysis.verdict import filling, memory_need
from optracker.settings import Settings

E = TypeVar("E", bound=Estimate)

_CLOSE = 1.01

NOTABLE = 0.05
"""The share of a run's time or cost under which a plan takes two rows for equal in it."""

_Span = tuple[float | None, float | None]


@dataclass(frozen=True)
class Goal:
    rank_by: str
    deadline_hours: float | None
    budget_usd: float | None

    @classmethod
    def of(cls, settings: Settings) -> "Goal":
        return cls(settings.rank_by, settings.deadline_hours, settings.budget_usd)

    @property
    def limits(self) -> str:
        """Such as "the deadline of 2.0 h and the budget of $5.00"; empty without either."""
        limits = []
        if self.deadline_hours is not None:
            limits.append(f"the deadline of {units.duration(self.deadline_hours)}")
        if self.budget_usd is not None:
            limits.append(f"the budget of {units.dollars(self.budget_usd)}")
        return " and ".join(limits)

    def objection(self, estimate: Estimate) -> str | None:
        """Why this estimate cannot be recommended, in a few words."""
        if estimate.prediction.overflows:
            return "does not fit" if estimate.prediction.fits is False else "may not fit"
        return self._missed_limit(estimate)

    def _missed_limit(self, estimate: Estimate) -> str | None:
        if estimate.hours is None:
            return None
        if self.deadline_hours is not None and estimate.hours > self.deadline_hours:
            return "too slow"
        if self.budget_usd is None:
            return None
        if estimate.cost_usd is None:
            return "no price"
        return "over budget" if estimate.cost_usd > self.budget_usd else None

    def ranked(self, estimates: Iterable[E]) -> list[E]:
        """Best first. Those that miss a limit follow, then those that may not or do not fit."""
        (_, measure), _ = _RANKINGS[self.rank_by]
        return sorted(
            estimates,
            key=lambda e: (
                e.prediction.overflows,
                e.prediction.fits is False,
                self.objection(e) is not None,
                measure(e),
            ),
        )

    def shortlist(self, estimates: Iterable[E]) -> list[E]:
        """The estimates worth choosing among, the recommended one first.

        The fastest of those within 5% of the cheapest is listed. The same rule then goes over
        those that take at least 5% less time than it.
        """
        left = [(e, *_cost_then_time(e)) for e in estimates if self.objection(e) is None]
        found = []
        while left:
            most_usd = min(usd for _, usd, _ in left) * (1 + NOTABLE)
            cheap = (each for each in left if each[1] <= most_usd)
            pick, _, pick_hours = min(cheap, key=lambda each: (each[2], each[1]))
            found.append(pick)
            left = [each for each in left if each[2] < pick_hours * (1 - NOTABLE)]
        return found if self.rank_by == "cost" else found[::-1]

    def is_tie(self, first: Estimate, second: Estimate) -> bool:
        """Whether their ranges mostly overlap, in both time and cost."""
        return all(mostly_overlap(span(first), span(second)) for span in (time_span, cost_span))

    def picks(self, estimates: Iterable[Estimate]) -> list[tuple[str, Estimate]]:
        """The cheapest and the fastest of those that will do, the recommended one first."""
        allowed = [estimate for estimate in estimates if self.objection(estimate) is None]
        if not allowed:
            return []
        if all(estimate.price_per_hour is None for estimate in allowed):
            return [("Fastest", min(allowed, key=_time_then_cost))]
        (title, measure), (other_title, other_measure) = _RANKINGS[self.rank_by]
        best = min(allowed, key=measure)
        # An advantage far inside the range is no reason for a second choice.
        bar = min(other_measure(estimate)[0] for estimate in allowed) * _CLOSE
        other = min((e for e in allowed if other_measure(e)[0] <= bar), key=measure)
        if other is best:
            return [("Cheapest and fastest", best)]
        return [(title, best), (other_title, other)]

    def recommendation(self, estimates: Sequence[Estimate]) -> str:
        """Say which estimate to pick or, if none will do, which comes nearest."""
        picks = self.picks(estimates)
        if not picks:
            return self._nearest(estimates, names_cause=False)  # the verdict has
        sentences = [
            f"{title}{self._scope(pick) if position == 0 else ''}: {_described(pick, estimates)}. "
            f"{self.ties(title, pick, estimates)}".rstrip()
            for position, (title, pick) in enumerate(picks)
        ]
        return " ".join([*sentences, *self._worth_trying(picks[0][1], estimates)])

    def _worth_trying(self, best: Estimate, estimates: Sequence[Estimate]) -> Iterator[str]:
        """Name the best of those that would beat the pick, if only they were sure to fit."""
        (_, measure), _ = _RANKINGS[self.rank_by]
        close = [e for e in estimates if e.prediction.near_limit and not self._missed_limit(e)]
        if close and measure(rival := min(close, key=measure))[0] < measure(best)[0] * (
            1 - NOTABLE
        ):
            gain = "Cheaper" if self.rank_by == "cost" else "Faster"
            yield f"{gain}, but may not fit: {_named(rival, estimates)}, {rival.time_and_cost()}."

    def plan_recommendation(self, rows: Sequence[Estimate]) -> str:
        """Name the shortlist's first and last row, and any that ranks above the first."""
        if not (listed := self.shortlist(rows)):
            return self._nearest(rows)
        best, first = listed[0], self.ranked(rows)[0]
        sentences = [f"Recommended{self._scope(best)}: {_described(best, rows)}."]
        by_cost = self.rank_by == "cost"
        if first is not best:
            gain = "costs under 5% less" if by_cost else "takes under 5% less time"
            sentences.append(f"One that {gain}: {_described(first, rows)}.")
        named = (best, first, listed[-1])
        others = (row for row in rows if row not in named and self.objection(row) is None)
        if ties := [_named(row, rows) for row in others if self.is_tie(row, best)]:
            sentences.append(f"About the same: {units.listed(list(dict.fromkeys(ties)))}.")
        if listed[1:]:
            sentences.append(
                f"{'Faster' if by_cost else 'Cheaper'}: {_described(listed[-1], rows)}."
            )
        return " ".join([*sentences, *self._worth_trying(best, rows)])

    def _scope(self, estimate: Estimate) -> str:
        if estimate.steps is None:
            return " (for the example run)"
        return f" (within {self.limits})" if self.limits else ""

    def ties(self, title: str, pick: Estimate, estimates: Sequence[Estimate]) -> str:
        """Name the estimates whose ranges overlap with the pick's in what its title claims."""
        sentences = []
        for claim, quality, span in (
            ("cheapest", "cheap", cost_span),
            ("fastest", "fast", time_span),
        ):
            rivals = (e for e in estimates if e is not pick and self.objection(e) is None)
            names = [_named(e, estimates) for e in rivals if mostly_overlap(span(e), span(pick))]
            if names and claim in title.lower():
                sentences.append(f"About as {quality}: {units.listed(names)}.")
        return " ".join(sentences)

    def notes(self, estimate: Estimate) -> list[str]:
        unchecked = self.limits and estimate.steps is None
        return [f"Set total_steps to check the run against {self.limits}."] if unchecked else []

    def _nearest(self, estimates: Sequence[Estimate], names_cause: bool = True) -> str:
        fitting = [estimate for estimate in estimates if not estimate.prediction.overflows]
        if not fitting and (filled := [each for each in estimates if each.prediction.fills_up]):
            last = max(filled, key=_share_of_run_that_fits)
            fits = "fits" if last.prediction.fits is False else "may fit"
            cause = f", and is {filling(last.prediction)}" if names_cause else ""
            name = _named(last, estimates)
            return f"The run {fits} on none of these. {name} lasts the longest{cause}."
        if not fitting:
            nearest = min(estimates, key=_memory_overshoot)
            step = nearest.prediction
            where = f"{_named(nearest, estimates)}, where it needs {memory_need(step)}"
            if step.near_limit:
                return f"The step is not sure to fit on any of these. Nearest: {where}."
            if step.fits is None:
                doubts = units.listed(step.fit_doubts)
                return f"Without {doubts}, the step fits on none of these. Nearest: {where}."
            return f"The step fits on none of these. Nearest: {where}."
        nearest = min(fitting, key=lambda e: (self._overshoot(e), _time_then_cost(e)))
        unpriced = self.budget_usd is not None and nearest.price_per_hour is None
        hint = ", which has no price: set one with prices" if unpriced else ""
        return f"Nothing meets {self.limits}. Nearest: {_described(nearest, estimates)}{hint}."

    def _overshoot(self, estimate: Estimate) -> float:
        """The factor by which an estimate misses the deadline or the budget, whichever is worse."""
        cost_usd, hours = _cost_then_time(estimate)
        pairs = ((hours, self.deadline_hours), (cost_usd, self.budget_usd))
        return max(value / limit for value, limit in pairs if limit is not None)


def time_span(estimate: Estimate) -> _Span:
    run, step = estimate.with_length(), estimate.prediction
    return run.hours_at(step.low_ms), run.hours_at(step.high_ms)


def cost_span(estimate: Estimate) -> _Span:
    run, step = estimate.with_length(), estimate.prediction
    return run.cost_usd_at(step.low_ms), run.cost_usd_at(step.high_ms)


def mostly_overlap(first: _Span, second: _Span) -> bool:
    """Whether two ranges share over half of the longer one."""
    (low, high), (other_low, other_high) = first, second
    if low is None or high is None or other_low is None or other_high is None:
        return False
    shared = min(high, other_high) - max(low, other_low)
    return shared >= max(high - low, other_high - other_low) / 2


def _cost_then_time(estimate: Estimate) -> tuple[float, float]:
    run = estimate.with_length()
    return (math.inf if run.cost_usd is None else run.cost_usd, run.hours or 0.0)


def _time_then_cost(estimate: Estimate) -> tuple[float, float]:
    cost_usd, hours = _cost_then_time(estimate)
    return hours, cost_usd


_BY_COST, _BY_TIME = ("Cheapest", _cost_then_time), ("Fastest", _time_then_cost)
_RANKINGS = {"cost": (_BY_COST, _BY_TIME), "time": (_BY_TIME, _BY_COST)}


def _share_of_run_that_fits(estimate: Estimate) -> float:
    return (estimate.prediction.out_of_memory_step or 0) / (estimate.steps or 1)


def _memory_overshoot(estimate: Estimate) -> tuple[bool, float]:
    step = estimate.prediction
    of_host = step.host_memory_bytes / (step.device.host_memory_gib or math.inf)
    return not step.near_limit, max((step.peak_memory_bytes or 0) / step.device.memory_gib, of_host)


def _named(pick: Estimate, among: Sequence[Estimate]) -> str:
    """Name a pick by its hardware, and by whatever else tells it from the others."""
    name = pick.name
    if len({estimate.what_if.get("precision") for estimate in among}) > 1:
        name += f" in {pick.prediction.options.precision}"
    if len({estimate.trace.facts.batch_size for estimate in among}) > 1:
        name += f" at batch {pick.trace.facts.batch_size}"
    return name


def _described(pick: Estimate, among: Sequence[Estimate]) -> str:
    return f"{_named(pick, among)}, {pick.time_and_cost()}{pick.fit_remark}"
