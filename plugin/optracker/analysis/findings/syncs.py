"""Findings about what makes the host wait for the GPU."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from optracker.analysis import units
from optracker.analysis.findings.lead import SIZED, Job, Lead, finding
from optracker.analysis.labels import short_source, users_line
from optracker.prediction.fix import Fix, Pass
from optracker.prediction.graph import Draft, Graph, Node
from optracker.prediction.syncs import reads_back, uploads
from optracker.trace import Operation

_MOST_LINES = 3
_ANOMALY_CHECK = (
    "aten::isnan",
    "aten::_is_any_true",
    "aten::any",
    "aten::item",
    "aten::is_nonzero",
)
_SWITCHES_ON_ANOMALY = re.compile(r"detect_anomaly\s*(=\s*True|\((?!\s*(mode\s*=\s*)?False))")
_BY_SIZE = ("aten::nonzero", "aten::masked_select", "aten::_unique2", "aten::unique_dim")


@finding
def sync(job: Job) -> Iterator[Lead]:
    """One sync hides what another costs, so those inside the passes are also tried together."""
    ops = [op for op, timed in job.operations if timed.task.syncs and _is_users_sync(job, op)]
    counts = Counter(map(users_line, ops))
    firsts = {users_line(op): op for op in reversed(ops)}
    lines = [line for line, _ in counts.most_common() if line]
    inner = [line for line in lines if firsts[line].phase == "forward"]
    groups = [inner] if inner else []
    for group in groups + [[line] for line in lines if line not in inner][:_MOST_LINES]:
        op, count = firsts[group[0]], sum(counts[line] for line in group)
        what, cure = _described(op)
        others = (
            f" So do {units.listed(list(map(short_source, group[1:])), 2)}." if group[1:] else ""
        )
        often = f", {count} times a step" if count > 1 else ""
        cause = f"{what} makes the host wait for the GPU{often}.{others}"
        fix = Fix(passes=(Pass(_without_syncs, (frozenset(group),), SIZED),))
        yield Lead("sync", cause, cure, fix, group[0], op.module, tuple(group))


@finding
def anomaly_detection(job: Job) -> Iterator[Lead]:
    is_set = any(s.startswith("detect_anomaly") for s in job.facts.unmodelled_settings or ())
    checks = sum(map(_is_anomaly_check, job.graph.nodes))
    if is_set or checks > sum(node.stage == "backward" for node in job.graph.nodes) / 2 > 0:
        yield Lead(
            "anomaly_detection",
            "Anomaly detection is on, and checks every gradient with a sync.",
            "Switch it off once you are done debugging.",
            Fix(passes=(Pass(_without_anomaly_checks, after=SIZED),)),
            job.line_with(_SWITCHES_ON_ANOMALY),
            is_fault=True,
        )


def _is_users_sync(job: Job, op: Operation) -> bool:
    """A library's is not the user's to remove, and a GradScaler's goes with a fused optimizer."""
    if op.phase == "backward" or "-packages" in (op.source or ""):
        return False
    is_scaler = op.phase == "optimizer" and job.step.options.precision == "16-mixed"
    return reads_back(op.call) and not is_scaler


def _described(op: Operation) -> tuple[str, str]:
    names = {call.name for call in op.call.walk()}
    if names.intersection(_BY_SIZE):
        return "A result of unknown size", "Use a mask or torch.where, which keep the shape."
    if "aten::is_nonzero" in names:
        return "A branch on a tensor", "Use torch.where, or check only every so many steps."
    if uploads(op.call):
        return "A copy to the GPU", "Make the tensor there, or keep it in a buffer."
    return "Reading a value", "Keep it as a detached tensor, and read it every so many steps."


def _without_syncs(graph: Graph, lines: frozenset[str]) -> Graph:
    """The backward of a selection by a mask syncs too, and goes with it."""
    draft = Draft(graph)
    for at, node in enumerate(graph.nodes):
        if node.action.syncs and users_line(graph.operations[node.op]) in lines:
            works = tuple(work for work in node.action.works if work.kind != "transfer")
            draft.nodes[at] = node.doing(replace(node.action, syncs=False, works=works))
    return draft.finish()


def _is_anomaly_check(node: Node) -> bool:
    return node.stage == "backward" and node.action.call.name in _ANOMALY_CHECK


def _without_anomaly_checks(graph: Graph) -> Graph:
    draft = Draft(graph)
    for at, node in enumerate(graph.nodes):
        if _is_anomaly_check(node):
            draft.nodes[at] = node.doing(replace(node.action, works=(), syncs=False))
    return draft.finish()
