"""The reader of the ways in which GPUs share a model: device meshes and pipeline schedules."""

from collections.abc import Sequence

from optracker.jobs.spec import JobSpec, is_kind

ULYSSES = "Ulysses' all-to-alls (predicted as torch's context parallelism)"

_AXES = {
    "tensor_parallel": ("tp", "tensor", "model"),
    "context_parallel": ("cp", "context", "sp", "sequence"),
    "expert_parallel": ("ep", "expert", "experts", "dp_shard_in_ep"),
    "pipeline_parallel": ("pp", "pipeline", "pipe"),
}


def from_mesh(shape: Sequence[int], names: Sequence[str] | None) -> JobSpec:
    """What the axes of a `DeviceMesh` are for, as far as their names tell."""
    spec = JobSpec()
    for size, name in zip(shape, names or (), strict=False):
        if what_if := what_if_of(name):
            spec |= parallel(what_if, size)
    return spec


def what_if_of(axis: str) -> str | None:
    """The what-if that an axis of this name stands for. None is data parallelism."""
    name = axis.lower().removesuffix("_parallel")
    return next((what_if for what_if, names in _AXES.items() if name in names), None)


def parallel(what_if: str, gpus: int) -> JobSpec:
    if gpus <= 1:
        return JobSpec()
    if what_if == "tensor_parallel":
        return JobSpec(tensor_parallel=gpus)
    return JobSpec(what_ifs={what_if: gpus})


def ulysses(gpus: int) -> JobSpec:
    """DeepSpeed's sequence parallelism exchanges heads, where torch's gathers keys and values."""
    return parallel("context_parallel", gpus) | JobSpec(unmodelled=(ULYSSES,) if gpus > 1 else ())


def from_pipeline(schedule: object, gpus: int, stages_per_rank: int) -> JobSpec:
    """`schedule` is one of `torch.distributed.pipelining`."""
    if gpus <= 1:
        return JobSpec()
    spec = parallel("pipeline_parallel", gpus)
    if not is_kind(schedule, "Schedule1F1B", "ScheduleInterleaved1F1B"):
        spec |= JobSpec(unmodelled=(f"{type(schedule).__name__} (predicted as 1F1B)",))
    return spec | JobSpec(stages_per_rank=stages_per_rank if stages_per_rank > 1 else None)
