"""Findings about how a job divides its sequences, its experts and its blocks among its GPUs."""

from collections.abc import Iterator
from contextlib import suppress

from optracker.analysis.findings.gpus import exposed_cause
from optracker.analysis.findings.kernels.settings import can_run
from optracker.analysis.findings.lead import Job, Lead, finding
from optracker.errors import OpTrackerError
from optracker.prediction.fix import Fix
from optracker.prediction.growth import amount
from optracker.prediction.passes.parallel.experts import expert_count

_NOTABLE_SHARE = 0.03


@finding
def long_sequence(job: Job) -> Iterator[Lead]:
    """Advise context parallelism where a batch of one sample does not fit."""
    step, options = job.step, job.step.options
    if not step.gpu_overflows or options.batch_size != 1 or job.keeps_batch or not step.memory:
        return
    for parts in (n for n in (2, 4, 8) if options.ranks % n == 0):
        split = {
            "context_parallel": options.context_parallel * parts,
            "accumulation": options.accumulation * parts,
        }
        with suppress(OpTrackerError):
            if can_run(job, **split) and not job.step_with(**split).peak_overflows:
                cause = f"One sample's activations take {amount(step.memory.activations_bytes)}."
                cure = (
                    "Share each sequence among {context_parallel} GPUs (context parallelism), and "
                    "accumulate {accumulation} batches."
                )
                yield Lead("long_sequence", cause, cure.format(**split), Fix(split))
                return


@finding
def moving_experts(job: Job) -> Iterator[Lead]:
    """Advise expert parallelism where sending tokens costs less than gathering experts."""
    step, options = job.step, job.step.options
    is_exposed = step.exposed_communication_ms >= _NOTABLE_SHARE * step.fed_step_ms
    if options.replicas == 1 or not is_exposed or not (experts := expert_count(job.trace)):
        return
    for gpus in {1, min(options.gpus_per_node, experts), min(options.replicas, experts)}:
        divides = not (experts % gpus or options.replicas % gpus)
        if gpus != options.expert_parallel and divides and can_run(job, expert_parallel=gpus):
            cure = f"Divide the experts among {gpus} GPUs (expert parallelism)."
            cure = cure if gpus > 1 else "Do without expert parallelism."
            fix = Fix({"expert_parallel": gpus})
            yield Lead(
                "expert_parallel", exposed_cause(step), cure, fix, rivalry="exposed_communication"
            )


@finding
def pipeline_bubble(job: Job) -> Iterator[Lead]:
    options, size = job.step.options, job.step.options.batch_size or 1
    if options.pipeline_parallel == 1 or job.keeps_batch:
        return
    cause = f"The {options.pipeline_parallel} stages wait while the pipeline fills and drains."
    for parts in (n for n in (2, 4, 8) if size % n == 0):
        split = {"batch_size": size // parts, "accumulation": options.accumulation * parts}
        cure = "Use {accumulation} micro-batches of {batch_size}.".format(**split)
        yield Lead("pipeline_bubble", cause, cure, Fix(split), rivalry="pipeline_bubble")
