"""The parts of a step's time, from the samples of many steps."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean, quantiles
from typing import NamedTuple

from optracker.capture.live.lines import Line
from optracker.capture.live.stalls import LineUse
from optracker.loops.ledger.stacks import Owner, Place, owner_of
from optracker.trace.timings import StepPart

_LEAST_MS = 1.0  # Less is ordinary Python, and below what the samples resolve.
_HICCUP_MS = 20.0  # One or two steps cannot tell less from a busy machine.
_OWN_ROW_SHARE = 0.15


class SampledStep(NamedTuple):
    """The time from a step's first batch to the next step's.

    Attributes:
        is_whole: False if a part of it was not sampled, as when the step was tracked.
        resolution_s: The time between its samples.
    """

    number: int
    duration_s: float
    times_s: Mapping[Place, float]
    is_whole: bool
    ends_epoch: bool
    resolution_s: float


def owners_ms(
    times_s: Mapping[Place, float], uses: Mapping[Line, LineUse], is_occasional: bool = False
) -> dict[Owner, float]:
    found: dict[Owner, float] = defaultdict(float)
    for place, seconds in times_s.items():
        found[owner_of(place, seconds, uses, is_occasional)] += seconds * 1000
    return found


def quartiles(values: Sequence[float]) -> tuple[float, float, float]:
    low, middle, high = quantiles(values, method="inclusive") if len(values) > 1 else [*values] * 3
    return low, middle, high


class Usual(NamedTuple):
    """An owner's mean time in a step. A time above `most_ms` is an occasional cost instead."""

    mean_ms: float = 0.0
    most_ms: float = 0.0

    @classmethod
    def of(cls, times_ms: Sequence[float]) -> "Usual":
        """Sparse samples give a step all of a stretch or none of it, so only the mean is right."""
        most_ms = 3 * sorted(times_ms)[(len(times_ms) - 1) * 3 // 4]
        return cls(fmean(ms for ms in times_ms if ms <= most_ms), most_ms)


def source_of(line: Line) -> str | None:
    return line and f"{line[0]}:{line[1]}"


def usual_parts(
    steps: Sequence[Mapping[Owner, float]], loading_ms: Sequence[float], step_ms: float
) -> tuple[StepPart, ...]:
    """The parts of a step of `step_ms`. The operators have what no other owner has.

    Args:
        loading_ms: The loader's time in each step, the slow ones too, since it comes in bursts.
    """
    groups: dict[Owner, list[float]] = defaultdict(lambda: [0.0] * len(steps))
    members: dict[Owner, Counter[Owner]] = defaultdict(Counter)
    for position, step in enumerate(steps):
        for owner, ms in step.items():
            is_named = owner.kind in ("callback", "logger")
            group = Owner(owner.kind, owner.name if is_named else None)
            groups[group][position] += ms
            members[group][owner] += 1 + round(ms)
    low_ms, _, high_ms = quartiles(loading_ms)
    parts = [StepPart("loader", fmean(loading_ms), low_ms, high_ms)] if any(loading_ms) else []
    least_ms = _LEAST_MS if len(steps) > 2 else _HICCUP_MS
    for group, times_ms in groups.items():
        low_ms, _, high_ms = quartiles(times_ms)
        if group.kind not in ("operators", "loader", "epoch", "validation"):
            time_ms = Usual.of(times_ms).mean_ms
            if time_ms >= least_ms or (time_ms and group.kind == "unexplained"):
                parts += _by_line(
                    members[group], time_ms, min(low_ms, time_ms), max(high_ms, time_ms)
                )
    parts.sort(key=lambda part: -part.time_ms)
    return _adding_up(parts, step_ms, groups[Owner("operators")] or [0.0])


def mean_parts(times_ms: Mapping[Owner, float], steps: int, step_ms: float) -> tuple[StepPart, ...]:
    """The parts of the mean of some steps, from their total."""
    means_ms = ((owner, ms / steps) for owner, ms in times_ms.items() if owner.kind != "operators")
    parts = [StepPart(o.kind, ms, ms, ms, o.name, source_of(o.line)) for o, ms in means_ms]
    return _adding_up(parts, step_ms, [1.0])


def _by_line(weights: Counter[Owner], *figures_ms: float) -> Iterable[StepPart]:
    """Lines with a small share are taken for parts of the same stretch as the largest."""
    (first, _), *others = weights.most_common()
    total = weights.total()
    shares = {o: n / total for o, n in others if o.kind == "python" and n > _OWN_ROW_SHARE * total}
    for owner, share in ({first: 1 - sum(shares.values())} | shares).items():
        time_ms, low_ms, high_ms = (share * ms for ms in figures_ms)
        yield StepPart(owner.kind, time_ms, low_ms, high_ms, owner.name, source_of(owner.line))


def _adding_up(
    parts: list[StepPart], step_ms: float, operators_ms: Sequence[float]
) -> tuple[StepPart, ...]:
    others_ms = sum(part.time_ms for part in parts)
    # The samples may be of other steps than were timed. The loader's part varies the most.
    for kinds in ({"loader"}, {part.kind for part in parts}):
        own_ms = sum(part.time_ms for part in parts if part.kind in kinds)
        if own_ms and (excess_ms := min(others_ms - step_ms, own_ms)) > 0:
            scale, others_ms = 1 - excess_ms / own_ms, others_ms - excess_ms
            parts = [p._replace(time_ms=p.time_ms * scale) if p.kind in kinds else p for p in parts]
    low_ms, middle_ms, high_ms = quartiles(operators_ms)
    rest_ms = max(step_ms - others_ms, 0.0)
    scale = rest_ms / middle_ms if middle_ms else 0.0
    return (StepPart("operators", rest_ms, low_ms * scale, max(high_ms * scale, rest_ms)), *parts)
