"""The settings of a job that no prediction follows, and what each can do to the memory.

A trace holds only their names, so those that earlier releases stored stay on these lists. A name
that is on none of them may do anything.
"""

from optracker.parsing import PRECISIONS
from optracker.prediction.options import Options, called_names
from optracker.trace import Trace

_TENSOR_PARALLEL_TRACE = "the collectives of a run that was traced under tensor parallelism"
_OLD_TORCH = "the kernels and the host code of a torch before 1.10"

# Each list holds the beginnings of names.
_ONLY_TIME = (
    *("sync_batchnorm", "deterministic", "detect_anomaly", "ddp_comm_hook", "dynamo_backend"),
    *("model_averaging_period", "torch_empty_cache_steps", "delay_all_reduce_named_params"),
    *("param_to_hook_all_reduce", "use_all_reduce_for_fetch_params", "zero_quantized_gradients"),
    *("offload to NVMe", "super_offload"),
    _TENSOR_PARALLEL_TRACE,
    _OLD_TORCH,
)
_ONLY_LOWER = (
    *("offload to the CPU", "activation_checkpointing_offload", "cpu_checkpointing"),
    *("use_liger_kernel", "the kernels of", "auto_find_batch_size", "keep_low_precision_grads"),
    *("fp16_master_weights_and_grads", "bf16_master_weights_and_grads", "bf16_optimizer_states"),
    "device_map",
)
_ONLY_RAISE = (
    *("ignored_modules", "ignored_states", "ignored_params", "limit_all_gathers"),
    *("reshard_after_", "param_persistence_threshold", "zero_hpz_partition_size"),
    *("mics_shard_size", "grad_accum_dtype", "sharding_strategy", "an optimizer that"),
    *("validation's much larger batches", "a partial offload", "ScheduleGPipe"),
)


def unmodelled_settings(trace: Trace, options: Options) -> list[str]:
    settings, precision = list(trace.facts.unmodelled_settings or ()), trace.facts.precision
    if precision not in (None, *PRECISIONS) and "precision" not in options.asked:
        settings.append(f'precision "{precision}" (predicted as {options.precision})')
    is_live_on_cpu = trace.facts.origin == "live" and not trace.ran_on_gpu
    if is_live_on_cpu and any("c10d_functional" in name for name in called_names(trace)):
        settings.append(_TENSOR_PARALLEL_TRACE)
    if not options.has_torch(1, 10):  # the only such steps that we know took 1.6 times as long
        settings.append(_OLD_TORCH)
    return settings


def may_lower_memory(setting: str) -> bool:
    return not setting.startswith(_ONLY_TIME + _ONLY_RAISE)


def may_raise_memory(setting: str) -> bool:
    return not setting.startswith(_ONLY_TIME + _ONLY_LOWER)
