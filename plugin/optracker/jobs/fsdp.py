"""The reader of torch's FSDP, in both versions, and of its device mesh."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from optracker.jobs.spec import OFFLOAD, JobSpec, is_kind

_STRATEGIES = {
    "FULL_SHARD": "fsdp",
    "SHARD_GRAD_OP": "zero2",
    "NO_SHARD": "ddp",
    "HYBRID_SHARD": "hsdp",
}
_TENSOR_AXES = ("tp", "tensor_parallel", "tensor", "model")
_UNMODELLED_AXES = {"pp": "pipeline", "cp": "context", "ep": "expert"}


class Unit(NamedTuple):
    """The arguments of one call of `fully_shard`."""

    reshards: bool = True
    is_hybrid: bool = False
    mp_policy: Any = None
    offload_policy: Any = None


def from_fsdp1(options: Mapping[str, Any]) -> JobSpec:
    """`options` are keywords of `FullyShardedDataParallel`. A strategy may be given by its name."""
    chosen = options.get("sharding_strategy") or "FULL_SHARD"
    name = str(getattr(chosen, "name", chosen)).upper()
    unmodelled = [] if name in _STRATEGIES else [f"sharding_strategy={name}"]
    if _offloads(options.get("cpu_offload")):
        unmodelled.append(OFFLOAD)
    spec = JobSpec(strategy=_STRATEGIES.get(name, "hsdp"), unmodelled=tuple(unmodelled))
    return spec | _dtypes(options.get("mixed_precision"))


def from_fsdp2(units: Sequence[Unit]) -> JobSpec:
    """`units` are in the order in which they were sharded, so the whole model comes last."""
    if not units:
        return JobSpec()
    blocks = units[:-1]  # the root keeps its weights after forward in any case
    strategy = "fsdp"
    if any(unit.is_hybrid for unit in units):
        strategy = "hsdp"
    elif sum(not block.reshards for block in blocks) > len(blocks) / 2:
        strategy = "zero2"
    unmodelled = (OFFLOAD,) if any(_offloads(unit.offload_policy) for unit in units) else ()
    return JobSpec(strategy=strategy, unmodelled=unmodelled) | _dtypes(units[0].mp_policy)


def from_mesh(shape: Sequence[int], names: Sequence[str] | None) -> JobSpec:
    """What the axes of a `DeviceMesh` are for, as far as their names tell."""
    spec = JobSpec()
    for size, name in zip(shape, names or (), strict=False):
        if size > 1 and is_tensor_axis(name):
            spec |= JobSpec(tensor_parallel=size)
        elif size > 1 and name in _UNMODELLED_AXES:
            spec |= JobSpec(unmodelled=(f"{_UNMODELLED_AXES[name]} parallelism",))
    return spec


def is_tensor_axis(name: str) -> bool:
    return name in _TENSOR_AXES


def _offloads(policy: Any) -> bool:
    is_on = policy is True or is_kind(policy, "CPUOffloadPolicy")
    return is_on or bool(getattr(policy, "offload_params", False))


def _dtypes(policy: Any) -> JobSpec:
    """FSDP reduces gradients in the dtype of the gathered weights, unless it is told another."""
    gathered = getattr(policy, "param_dtype", None)
    reduced = getattr(policy, "reduce_dtype", None) or gathered
    gather_dtype, reduce_dtype = (d and str(d).removeprefix("torch.") for d in (gathered, reduced))
    return JobSpec(gather_dtype=gather_dtype, reduce_dtype=reduce_dtype)
