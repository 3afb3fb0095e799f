"""Offload that a job does not need."""

from collections.abc import Iterator

from optracker.analysis import units
from optracker.analysis.findings.lead import Job, Lead, finding
from optracker.errors import OpTrackerError
from optracker.prediction import predict
from optracker.prediction.features import FEATURES
from optracker.prediction.fix import Fix

_KEEP_WEIGHTS = "Remove offload_param, and offload only the optimizer."


@finding
def needless_offload(job: Job) -> Iterator[Lead]:
    step, options = job.step, job.step.options
    if options.offload == "none":
        return
    cures = {"none": FEATURES["offload"].instruction("none")}
    if options.offload == "weights" and job.facts.deepspeed:
        cures["optimizer"] = _KEEP_WEIGHTS
    for value, cure in cures.items():
        try:
            without = predict(job.trace, step.device, **job.what_if | {"offload": value})
        except OpTrackerError:  # A step that offloaded on a GPU does not tell.
            return
        if without.over(step.length).fits and not without.tight:
            what = "it" if value == "none" else "that of the weights"
            cause = (
                f"Offload adds {units.figure(step.exposed_offload_ms, 2)} ms to the step, and "
                f"without {what} the job fits in {units.gib(without.peak_memory_bytes or 0)} GiB."
            )
            yield Lead("needless_offload", cause, cure, Fix({"offload": value}))
            return
