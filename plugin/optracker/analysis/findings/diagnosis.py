"""Prices, ranks and words the findings of one job on one GPU."""

import importlib
import pkgutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, reduce
from operator import or_
from typing import NamedTuple

from optracker.analysis import units
from optracker.analysis.estimate import Estimate
from optracker.analysis.findings.lead import SPOTTERS, Job, Lead, Spotter
from optracker.analysis.labels import short_source
from optracker.analysis.mixing import mixing
from optracker.errors import OpTrackerError, forgiving
from optracker.prediction import Prediction
from optracker.prediction.fix import Fix, Pass
from optracker.prediction.graph import Graph
from optracker.prediction.predictor import predict_fixed

_LEAST_TIME_SHARE = 0.02
_LEAST_MEMORY_SHARE, _LEAST_BYTES = 0.1, 2**28


class Saving(NamedTuple):
    """What a fix gains on one GPU.

    Attributes:
        time_share: Of the whole run, with its validation and occasional costs.
        fed_share: Of the fed step. A slow loader or logger may hide it for now.
        usd: Over the whole run. None if its length or the price is unknown.
        makes_fit: Whether the job runs out of memory without the fix, and not with it.
    """

    step_ms: float
    size_bytes: int
    time_share: float
    fed_share: float
    usd: float | None
    makes_fit: bool

    def __str__(self) -> str:
        gains = ["makes it fit"] if self.makes_fit else []
        if self.time_share >= 0.005:
            gains.append(f"{units.percent(self.time_share)} less time")
            if self.usd and self.usd >= 0.005:
                gains.append(f"saves {units.dollars(self.usd)}")
        elif self.fed_share >= _LEAST_TIME_SHARE:
            gains.append(f"{units.percent(self.fed_share)} off the fed step")
        if self.size_bytes >= _LEAST_BYTES:
            gains.append(f"frees {units.gib(self.size_bytes)} GiB")
        if self.time_share <= -0.005:
            gains.append(f"{units.percent(-self.time_share)} more time")
        return ", ".join(gains)


@dataclass(frozen=True)
class Finding:
    """A finding is one thing to fix, with its savings.

    Attributes:
        message: The cause and the fix.
        source: The user's line as "file:line", or None for a setting.
        saved_ms, saved_bytes: Of one step, and 0 if there are none. A cost that comes now and then
            counts with its share.
        changes_arithmetic: Whether training would compute other numbers after the fix.
        lines: Those of the operations that it is about.
    """

    kind: str
    message: str
    source: str | None
    module: str | None
    saved_ms: float
    saved_bytes: int
    changes_arithmetic: bool
    saving: Saving = field(repr=False)
    lines: tuple[str, ...] = field(repr=False)
    lead: Lead = field(repr=False, compare=False)

    @property
    def gain(self) -> str:
        """Such as "15% less time, saves $0.89"."""
        gain = str(self.saving) or "saving unknown"
        return f"{gain}; changes the arithmetic" if self.changes_arithmetic else gain

    def __str__(self) -> str:
        line = f"{short_source(self.source)}: " if self.source else ""
        return f"{line}{self.message} ({self.gain})"


class Diagnosis:
    """`split_batch` allows fixes that change the batch of a job that mixes its samples."""

    def __init__(self, estimate: Estimate, split_batch: bool = False) -> None:
        trace, self._before = estimate.trace, estimate
        keeps_batch = not split_batch and mixing(trace) is not None
        what_if = {name: value for name, value in estimate.what_if.items() if name != "anchor"}
        self._job = Job(trace, estimate.prediction, what_if, keeps_batch)

    @cached_property
    def findings(self) -> list[Finding]:
        """First come those that make the job fit or get nearer to that, and then the fastest."""
        priced = [(self._priced(lead), lead) for lead in self._leads()]
        found = [(finding, lead) for finding, lead in priced if finding is not None]
        found.sort(key=lambda pair: self._value(pair[0]), reverse=True)
        best: dict[object, Finding] = {}
        for finding, lead in found:
            best.setdefault(lead.rivalry or id(lead), finding)
        return list(best.values())

    def together(self, findings: Sequence[Finding]) -> Saving | None:
        """The saving of several fixes at once, which is not the sum of theirs.

        None if one is only another, slower way to make the job fit.
        """
        if any(each.saving.makes_fit for each in findings[:-1]) and any(
            each.saving.time_share <= -_LEAST_TIME_SHARE for each in findings[1:]
        ):
            return None
        fix = reduce(or_, (finding.lead.fix for finding in findings), Fix())
        return self._saving(fix, sum(finding.lead.measured_ms for finding in findings))

    def _leads(self) -> Iterator[Lead]:
        for spotter in _spotters():
            with forgiving(f"The finding {spotter.__name__} was not looked for"):
                yield from list(spotter(self._job))

    def _priced(self, lead: Lead) -> Finding | None:
        saving = None
        with forgiving(f"The finding {lead.kind} was not priced"):
            saving = self._saving(lead.fix, lead.measured_ms)
        if saving is None or not (lead.is_fault or self._is_worthwhile(saving)):
            return None
        return Finding(
            lead.kind,
            f"{lead.cause} {lead.cure}",
            lead.source,
            lead.module,
            max(saving.step_ms, 0.0),
            max(saving.size_bytes, 0),
            lead.changes_arithmetic,
            saving,
            lead.lines or tuple(filter(None, [lead.source])),
            lead,
        )

    def _saving(self, fix: Fix, measured_ms: float = 0.0) -> Saving | None:
        """None if this job or GPU cannot have the fix, or would run out of memory through it."""
        try:
            after = self._fixed(fix)
            # A measured step is replayed in another way under passes, so both sides must be.
            is_replayed = fix.passes and self._job.step.anchored
            before = self._fixed(Fix(passes=(Pass(_unchanged),))) if is_replayed else self._before
        except OpTrackerError:
            return None
        old, new = before.prediction, after.prediction
        if new.overflows and not old.overflows:
            return None
        old_ms, new_ms = _ms_per_step(before) + measured_ms, _ms_per_step(after, like=before)
        share = 1 - new_ms / old_ms if old_ms else 0.0
        is_counted = None not in (old.memory, new.memory)  # A profile's total holds for no fix.
        cost_usd = self._before.cost_usd
        return Saving(
            old_ms - new_ms,
            _held_bytes(old) - _held_bytes(new) if is_counted else 0,
            share,
            1 - new.fed_step_ms / old.fed_step_ms if old.fed_step_ms else 0.0,
            cost_usd and cost_usd * share,
            is_counted and _runs_out(old) and not _runs_out(new),
        )

    def _fixed(self, fix: Fix) -> Estimate:
        before, job = self._before, self._job
        step = predict_fixed(job.trace, job.step.device, fix, job.step.anchored, job.what_if)
        trace = replace(job.trace, facts=fix.measured(job.facts)) if fix.facts else job.trace
        return replace(before, trace=trace, prediction=step.over(before.length))

    def _is_worthwhile(self, saving: Saving) -> bool:
        if saving.makes_fit or max(saving.time_share, saving.fed_share) >= _LEAST_TIME_SHARE:
            return True
        step = self._job.step
        least_bytes = max(_LEAST_MEMORY_SHARE * (step.peak_memory_bytes or 0), _LEAST_BYTES)
        is_free = saving.time_share > -_LEAST_TIME_SHARE or _runs_out(step) or step.tight
        return saving.size_bytes >= least_bytes and is_free

    def _value(self, finding: Finding) -> tuple[bool, int, float, float, int]:
        saving = finding.saving
        needed_bytes = (
            saving.size_bytes if _runs_out(self._job.step) and not saving.makes_fit else 0
        )
        time_share = saving.time_share if abs(saving.time_share) >= 0.005 else 0.0
        fed_share = saving.fed_share if saving.fed_share >= _LEAST_TIME_SHARE else 0.0
        needed_bytes = needed_bytes if needed_bytes >= _LEAST_BYTES else 0
        return saving.makes_fit, needed_bytes, time_share, fed_share, saving.size_bytes


@cache
def _spotters() -> list[Spotter]:
    """Importing a file of findings registers them."""
    package = importlib.import_module(__name__.rpartition(".")[0])
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)
    return SPOTTERS


def _unchanged(graph: Graph) -> Graph:
    return graph


def _runs_out(step: Prediction) -> bool:
    return step.overflows or step.fills_up


def _held_bytes(step: Prediction) -> int:
    """The peak, and what the next step adds to it."""
    return 0 if step.memory is None else step.memory.peak_bytes + step.memory.growth_bytes


def _ms_per_step(estimate: Estimate, like: Estimate | None = None) -> float:
    """The whole run's time, over the steps that `like` needs for it."""
    steps = (like or estimate).with_length().steps or 1
    return (estimate.with_length().hours or 0.0) * 3_600_000 / steps
