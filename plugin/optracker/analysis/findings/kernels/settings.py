"""Whether the job's framework would run it with other settings."""

from dataclasses import replace
from typing import Any

from optracker.analysis.edits.change import Change
from optracker.analysis.edits.support import job_options, obstacles_of
from optracker.analysis.findings.lead import Job


def can_run(job: Job, **options: Any) -> bool:
    """Whether these options add no obstacle to those that a plan knows of."""
    now = job.step.options
    before, after = (
        set(obstacles_of(Change(job.trace, job_options(job.trace), each)))
        for each in (now, replace(now, **options))
    )
    return after <= before


def mixed_precision(job: Job) -> str:
    """The mixed precision that suits the GPU."""
    return "bf16-mixed" if "bfloat16" in job.step.device.peak_tflops else "16-mixed"
