"""The finding of accumulated batches that are too small to keep the GPU busy."""

from collections.abc import Iterator

from optracker.analysis.findings.kernels.settings import can_run, waits_for_launches
from optracker.analysis.findings.lead import Job, Lead, finding
from optracker.prediction.fix import Fix
from optracker.prediction.options import called_names


@finding
def accumulation(job: Job) -> Iterator[Lead]:
    step = job.step
    size, batches = step.options.batch_size, step.options.accumulation
    is_starved = batches > 1 and waits_for_launches(job)
    if size and is_starved and step.fits and not job.keeps_batch and can_run(job, accumulation=1):
        yield Lead(
            "accumulation",
            f"The host launches every kernel {batches} times a step, for batches of {size}.",
            f"Use one batch of {size * batches:,} in place of accumulation.",
            Fix({"accumulation": 1, "batch_size": size * batches}),
            changes_arithmetic="aten::batch_norm" in called_names(job.trace),
        )
