"""Findings about the host: what keeps it from launching kernels."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from optracker.analysis import units
from optracker.analysis.findings.lead import Job, Lead, finding
from optracker.analysis.labels import users_line
from optracker.analysis.owners import host_work_parts, owner_of
from optracker.prediction.fix import Fix, Pass
from optracker.prediction.graph import Draft, Graph
from optracker.trace import RunFacts
from optracker.trace.timings import StepPart


@finding
def sync(job: Job) -> Iterator[Lead]:
    lines = {users_line(op): op for op, timed in job.operations if timed.task.syncs}
    for line, op in lines.items():
        cause = f"{op.name} makes the host wait for the GPU."
        cure = "Keep the value on the GPU, or read it only every so many steps."
        yield Lead(
            "sync", cause, cure, Fix(passes=(Pass(_without_syncs, (line,)),)), line, op.module
        )


def _without_syncs(graph: Graph, line: str | None) -> Graph:
    draft = Draft(graph)
    for at, node in enumerate(graph.nodes):
        if node.action.syncs and users_line(graph.operations[node.op]) == line:
            draft.nodes[at] = node.doing(replace(node.action, syncs=False))
    return draft.finish()


@finding
def host_work(job: Job) -> Iterator[Lead]:
    for part in host_work_parts(job.trace):
        cause = f"{owner_of(part._replace(source=None))} takes {units.figure(part.time_ms)} ms."
        fix = Fix(facts=(partial(_without_part, part),))
        yield Lead(f"slow_{part.kind}", cause, "Do that less often.", fix, part.source)


def _without_part(part: StepPart, facts: RunFacts) -> RunFacts:
    return replace(facts, step_parts=tuple(each for each in facts.step_parts or () if each != part))
