"""Findings about the host's own work, which was measured: hooks, loggers, Python and compiling."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from optracker.analysis import units
from optracker.analysis.findings.lead import Job, Lead, finding
from optracker.analysis.owners import host_work_parts, owner_of
from optracker.prediction.fix import Fix
from optracker.trace import RunFacts
from optracker.trace.timings import HOST_WORK, OccasionalCost, StepPart, TimeKind

_CURES: dict[TimeKind, str] = {
    "callback": "Run it less often, or on another thread.",
    "logger": "Log less often, or asynchronously.",
    "python": "Move it into the loader's workers, or do it with tensors or less often.",
    "gc": "Collect less often, or call gc.freeze() once before training.",
    "checkpoint": "Save less often, or asynchronously.",
}
_NOTABLE_RECOMPILES = 3


@finding
def host_work(job: Job) -> Iterator[Lead]:
    for part in host_work_parts(job.trace):
        yield _slow(part, "in every step")
    for cost in job.facts.occasional_costs or ():
        if cost.kind in HOST_WORK and cost.every_steps:
            yield _slow(cost, f"every {units.counted(cost.every_steps, 'step')}")


@finding
def recompilation(job: Job) -> Iterator[Lead]:
    for cost in job.facts.occasional_costs or ():
        if cost.kind == "compile" and cost.name and cost.occurrences >= _NOTABLE_RECOMPILES:
            yield Lead(
                "recompilation",
                f"torch.compile recompiles {cost.name}, in {cost.occurrences} steps so far.",
                "Keep numbers that change in tensors, and pad or mark shapes that vary.",
                Fix(facts=(partial(without, cost),)),
                cost.source,
                is_fault=True,
            )


def without(spent: StepPart | OccasionalCost, facts: RunFacts) -> RunFacts:
    return replace(
        facts,
        step_parts=tuple(each for each in facts.step_parts or () if each != spent),
        occasional_costs=tuple(each for each in facts.occasional_costs or () if each != spent),
    )


def _slow(spent: StepPart | OccasionalCost, when: str) -> Lead:
    owner = owner_of(spent._replace(source=None))
    cause = f"{owner[0].upper()}{owner[1:]} takes {units.figure(spent.time_ms, 2)} ms {when}."
    fix = Fix(facts=(partial(without, spent),))
    return Lead(f"slow_{spent.kind}", cause, _CURES[spent.kind], fix, spent.source)
