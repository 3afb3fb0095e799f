"""The reader of torch's FSDP, in both versions."""

from collections.abc import Mapping, Sequence
from typing import Any

from optracker.jobs.accounting import OptionTable
from optracker.jobs.spec import JobSpec, is_kind

FSDP1 = OptionTable(
    read="sharding_strategy cpu_offload mixed_precision auto_wrap_policy",
    harmless="""
        module process_group device_mesh device_id param_init_fn sync_module_states
        backward_prefetch forward_prefetch use_orig_params
    """,
    unmodelled="ignored_modules ignored_states limit_all_gathers",
    defaults={"limit_all_gathers": True},
)
FSDP2 = OptionTable(
    read="module mesh reshard_after_forward mp_policy offload_policy",
    harmless="shard_placement_fn",
    unmodelled="ignored_params dp_mesh_dims",
)
PRECISION_POLICY = OptionTable(
    read="param_dtype reduce_dtype",
    harmless="buffer_dtype output_dtype cast_*_inputs _module_classes_to_ignore",
    unmodelled="keep_low_precision_grads",
)

_STRATEGIES = {
    "FULL_SHARD": "fsdp",
    "SHARD_GRAD_OP": "zero2",
    "NO_SHARD": "ddp",
    "HYBRID_SHARD": "hsdp",
}
_OFFLOADED = JobSpec(what_ifs={"offload": "weights"})
_PARTLY_OFFLOADED = "a partial offload (of only some of FSDP's units)"


def from_fsdp1(options: Mapping[str, Any]) -> JobSpec:
    """`options` are keywords of `FullyShardedDataParallel`. A strategy may be given by its name."""
    chosen = options.get("sharding_strategy") or "FULL_SHARD"
    name = str(getattr(chosen, "name", chosen)).upper()
    unmodelled = () if name in _STRATEGIES else (f"sharding_strategy={name}",)
    spec = JobSpec(strategy=_STRATEGIES.get(name, "hsdp"), fsdp_version=1, unmodelled=unmodelled)
    if _offloads(options.get("cpu_offload")):
        spec |= _OFFLOADED
    return spec | _dtypes(options.get("mixed_precision")) | FSDP1.left_of(options)


def from_fsdp2(units: Sequence[Mapping[str, Any]]) -> JobSpec:
    """`units` are the keywords of each call of `fully_shard`, so the whole model's come last."""
    if not units:
        return JobSpec()
    blocks = units[:-1]  # the root keeps its weights after forward in any case
    strategy = "fsdp"
    if any(getattr(unit.get("mesh"), "ndim", 1) == 2 for unit in units):
        strategy = "hsdp"
    elif sum(block.get("reshard_after_forward") is False for block in blocks) > len(blocks) / 2:
        strategy = "zero2"
    spec = JobSpec(strategy=strategy, fsdp_version=2) | _dtypes(units[0].get("mp_policy"))
    offloaded = [_offloads(unit.get("offload_policy")) for unit in units if unit]
    if any(offloaded):
        spec |= _OFFLOADED | JobSpec(unmodelled=() if all(offloaded) else (_PARTLY_OFFLOADED,))
    for unit in units:
        spec |= FSDP2.left_of(unit)
        if type(ranks := unit.get("reshard_after_forward")) is int:
            spec |= JobSpec(unmodelled=(f"reshard_after_forward={ranks}",))
    return spec


def _offloads(policy: Any) -> bool:
    is_on = policy is True or is_kind(policy, "CPUOffloadPolicy")
    return is_on or bool(getattr(policy, "offload_params", False))


def _dtypes(policy: Any) -> JobSpec:
    """FSDP reduces gradients in the dtype of the gathered weights, unless it is told another."""
    gathered = getattr(policy, "param_dtype", None)
    reduced = getattr(policy, "reduce_dtype", None) or gathered
    gather_dtype, reduce_dtype = (d and str(d).removeprefix("torch.") for d in (gathered, reduced))
    spec = JobSpec(gather_dtype=gather_dtype, reduce_dtype=reduce_dtype)
    return spec | PRECISION_POLICY.left_in(policy)
