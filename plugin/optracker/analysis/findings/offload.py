"""Offload that a job does not need."""

from collections.abc import Iterator

from optracker.analysis import units
from optracker.analysis.findings.lead import Job, Lead, finding
from optracker.errors import OpTrackerError
from optracker.prediction.fix import Fix
from optracker.prediction.passes.offload.feature import library_of


@finding
def needless_offload(job: Job) -> Iterator[Lead]:
    step, options = job.step, job.step.options
    if options.offload == "none":
        return
    cures = {"none": "Switch FSDP's CPU offload off."}
    if library_of(job.facts, options) == "deepspeed":
        cures["none"] = "Remove offload_optimizer from DeepSpeed's config."
        if options.offload == "weights":
            cures["none"] = "Remove offload_optimizer and offload_param from DeepSpeed's config."
            cures["optimizer"] = "Remove offload_param from DeepSpeed's config."
    for value, cure in cures.items():
        try:
            without = job.step_with(offload=value)
        except OpTrackerError:  # A step that offloaded on a GPU does not tell.
            return
        if without.fits and not without.tight:
            what = "it" if value == "none" else "offloading the weights"
            cause = (
                f"Offload adds {units.figure(step.exposed_offload_ms, 2)} ms to the step, and "
                f"without {what} the job fits in {units.gib(without.peak_memory_bytes or 0)} GiB."
            )
            yield Lead("needless_offload", cause, cure, Fix({"offload": value}))
            return
