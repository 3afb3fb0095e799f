"""Findings about a job on several GPUs."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from optracker.analysis import units
from optracker.analysis.findings.lead import Job, Lead, finding
from optracker.analysis.owners import owner_of
from optracker.analysis.ranks import slow_rank
from optracker.analysis.verdict import waits_of
from optracker.prediction import Prediction
from optracker.prediction.fix import Fix, Pass
from optracker.prediction.graph import Draft, Graph
from optracker.prediction.host_work import waiting_for_ranks_ms

_NOTABLE_SHARE = 0.03
_LIGHTER = {
    "ddp": "Use DDP, since the whole model fits on each GPU.",
    "zero2": "Keep the weights gathered until backward (reshard_after_forward=False).",
    "hsdp": "Shard only inside each node (HSDP).",
}
_CURES = {
    "data_wait_ms": "Its loader is slower. Give the ranks equal data and storage.",
    "host_work_ms": "Spread that work over the ranks, or move it to another thread.",
    "computing_ms": "It computes for longer. Check its GPU, and the size of its batches.",
    None: "Profile that rank to see why.",
}


def exposed_cause(step: Prediction) -> str:
    added = units.figure(step.exposed_communication_ms, 2)
    return f"{waits_of(step).capitalize()} add {added} ms to the step."


@finding
def exposed_communication(job: Job) -> Iterator[Lead]:
    step, options = job.step, job.step.options
    if options.replicas < 2 or step.exposed_communication_ms < _NOTABLE_SHARE * step.fed_step_ms:
        return
    cause = exposed_cause(step)

    def lead(cure: str, fix: Fix, changes_arithmetic: bool = False) -> Lead:
        kind = "exposed_communication"
        return Lead(kind, cause, cure, fix, changes_arithmetic=changes_arithmetic, rivalry=kind)

    if options.is_sharded and not job.facts.deepspeed:
        for strategy, cure in _LIGHTER.items():
            if strategy != options.strategy and (strategy != "hsdp" or options.nodes > 1):
                yield lead(cure, Fix({"strategy": strategy}))
    has_hook = any("comm_hook" in name for name in job.facts.unmodelled_settings or ())
    if options.strategy == "ddp" and not has_hook and not options.precision.endswith("16-true"):
        half = "bf16" if "bfloat16" in step.device.peak_tflops else "fp16"
        cure = f"Send the gradients in half precision, with DDP's {half}_compress_hook."
        yield lead(cure, Fix(passes=(Pass(_compressed, after="strategy"),)), True)


@finding
def slowest_rank(job: Job) -> Iterator[Lead]:
    if slow := slow_rank(job.facts):
        work = slow.rank.host_work if slow.cause == "host_work_ms" else None
        spent = f", for {owner_of(work._replace(source=None))}" if work else ""
        cause = (
            f"The others wait {units.figure(slow.cost_ms, 2)} ms for rank {slow.rank.rank}{spent}."
        )
        source = work.source if work else None
        fix, cure = Fix(facts=(partial(replace, ranks=None),)), _CURES[slow.cause]
        is_predicted = waiting_for_ranks_ms(job.trace, job.facts, job.step.options) > 0
        yield Lead(
            "slow_rank", cause, cure, fix, source, measured_ms=0.0 if is_predicted else slow.cost_ms
        )


def _compressed(graph: Graph) -> Graph:
    draft = Draft(graph)
    for at, node in enumerate(graph.nodes):
        if (
            (whole := node.action.collective)
            and whole.kind == "all_reduce"
            and node.batches == "last"
        ):
            half = whole._replace(size_bytes=whole.size_bytes / 2)
            draft.nodes[at] = node.doing(replace(node.action, collective=half))
    return draft.finish()
