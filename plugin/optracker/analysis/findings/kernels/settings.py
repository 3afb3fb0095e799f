"""What the findings about a job's settings ask of it."""

from dataclasses import replace
from typing import Any

from optracker.analysis.edits.change import Change
from optracker.analysis.edits.support import job_options, obstacles_of
from optracker.analysis.findings.lead import Job
from optracker.devices.builtin import traits_of
from optracker.prediction.features import FEATURES


def can_run(job: Job, **options: Any) -> bool:
    """Whether these options add no obstacle to those that a plan knows of."""
    now = job.step.options
    before, after = (
        set(obstacles_of(Change(job.trace, job_options(job.trace), each)))
        for each in (now, replace(now, **options))
    )
    return after <= before


def liger_cure(job: Job) -> str | None:
    """How the job gets Liger's kernels, if it lacks them and they would work on it."""
    if job.step.options.fused_kernels or "backward" not in job.graph.stages:
        return None
    if not (
        traits_of(job.step.device).compiles and FEATURES["fused_kernels"].can_change(job.trace)
    ):
        return None
    if not can_run(job, fused_kernels=True):
        return None
    if job.facts.framework == "transformers":
        return "Install liger-kernel and set use_liger_kernel=True."
    return "Install liger-kernel and patch the model with its _apply_liger_kernel_to_instance."


def waits_for_launches(job: Job) -> bool:
    """Whether the host bounds the step by its launches, and not only by a hook or a logger."""
    step = job.step
    return step.bound_by == "host" and step.host_time_ms > step.device_time_ms / 2


def mixed_precision(job: Job) -> str:
    """The mixed precision that suits the GPU."""
    return "bf16-mixed" if "bfloat16" in job.step.device.peak_tflops else "16-mixed"
