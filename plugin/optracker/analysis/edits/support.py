"""Which recipes the job's framework can run on its model."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from optracker.analysis.edits import (
    context_parallel,
    expert_parallel,
    liger,
    offload,
    tensor_parallel,
)
from optracker.analysis.edits.change import LIGHTNING, Change
from optracker.analysis.recipe import Recipe
from optracker.devices import Device
from optracker.devices.builtin import traits_of
from optracker.prediction.graph.blocks import ROOT, blocks_of
from optracker.prediction.options import Options, called_names
from optracker.prediction.passes.compiler.compile import compiles_by_block
from optracker.prediction.passes.compiler.compiled import ran_compiled
from optracker.prediction.resolving import resolve_options
from optracker.trace import Trace
from optracker.trace.caching import computed_once

_NEED_WHOLE_WEIGHTS = ("LBFGS", "SparseAdam", "Muon", "Adafactor")
_TITLES = {
    "lightning": "Lightning",
    "fabric": "Fabric",
    "transformers": "the Trainer",
    "accelerate": "accelerate",
}


def _no_pipelines(change: Change) -> str:
    title = _TITLES.get(str(change.facts.framework))
    return f"{title} has no pipelines" if title else "a pipeline needs another training loop"


# Why the job has no switch for a what-if's new value, whatever the rest of the recipe is.
_MISSING: dict[str, Callable[[Change], str | None]] = {
    "fused_kernels": liger.missing,
    "offload": offload.missing,
    "context_parallel": context_parallel.missing,
    "expert_parallel": expert_parallel.missing,
    "pipeline_parallel": _no_pipelines,
}


def has_switch(trace: Trace, name: str, value: Any) -> bool:
    """Whether any recipe could give the job this value. Its own value always can."""
    job = job_options(trace)
    return name not in missing_switches(Change(trace, job, replace(job, **{name: value})))


def missing_switches(change: Change) -> dict[str, str]:
    """The what-ifs whose change the job's framework cannot make, each with the reason."""
    reasons = ((name, why(change)) for name, why in _MISSING.items() if change.differs(name))
    return {name: reason for name, reason in reasons if reason}


def as_run(trace: Trace, recipe: Recipe, base: Options) -> Recipe:
    """The recipe in the form in which it would be written. `base` has the GPUs and precision."""
    change = _change(trace, recipe, base)
    if change.new.replicas == 1 and (change.sharder == "deepspeed" or recipe.offload != "none"):
        recipe = recipe._replace(strategy=_strategy_alone(change))
    is_off = change.splits_layers and "sequence_parallel" not in base.asked
    recipe = recipe._replace(sequence_parallel=base.sequence_parallel and not is_off)
    if recipe.compile is True and blocks_of(trace.parameters) and not ran_compiled(trace):
        is_whole = ROOT in (trace.facts.compiled_modules or ())
        if change.differs("compile"):
            by_block = compiles_by_block(trace, change.new)
        else:  # accelerate shards a model that it compiles itself
            by_block = is_whole and change.starts_sharding and "compile" in change.sites
        if by_block:
            return recipe._replace(compile="blocks")
    return recipe


def obstacles(trace: Trace, recipe: Recipe, base: Options, device: Device) -> list[str]:
    """Why the recipe would fail. A search offers those with the fewest reasons, mostly none."""
    if "bfloat16" not in device.peak_tflops:
        base = replace(base, precision=base.precision.replace("bf16", "16"))
    found = obstacles_of(change := _change(trace, recipe, base))
    if recipe.fused_kernels and change.differs("fused_kernels") and not traits_of(device).compiles:
        found.append(f"Liger needs Triton, which does not run on {device.name}")
    return found


def obstacles_of(change: Change) -> list[str]:
    found = [*_of_model(change), *_of_optimizer(change), *_of_library(change)]
    if change.starts_sharding and change.new.strategy != "zero1":
        found += _of_new_sharding(change)
    found += missing_switches(change).values()
    if change.new.fused_kernels:
        found += liger.obstacles(change)
    if change.new.offload != "none":
        found += offload.obstacles(change)
    if change.new.context_parallel > 1:
        found += context_parallel.obstacles(change)
    found += expert_parallel.obstacles(change)
    if change.has_own_layout:
        names = ("strategy", "tensor_parallel", "offload")
        found += [f"the script's own layout sets its {n}" for n in names if change.differs(n)]
    return [*found, *tensor_parallel.obstacles(change)]


@computed_once
def job_options(trace: Trace) -> Options:
    return resolve_options(trace)


def _change(trace: Trace, recipe: Recipe, base: Options) -> Change:
    options: dict[str, Any] = recipe._asdict()
    options["batch_size"] = base.batch_size and recipe.batch_size
    return Change(trace, job_options(trace), replace(base, **options))


def _strategy_alone(change: Change) -> str:
    """On one GPU a strategy only chooses DeepSpeed's stage, and offload needs one."""
    kind, own = change.new.offload, change.job.strategy
    if kind == "weights" and (change.differs("offload") or own == "hsdp"):
        return "fsdp"
    return "zero2" if kind == "optimizer" and own == "ddp" else own


def _of_model(change: Change) -> Iterator[str]:
    new = change.new
    if new.compile == "reduce-overhead":
        if new.accumulation > 1 or new.is_sharded or new.tensor_parallel > 1:
            yield "CUDA graphs capture neither accumulation nor sharding"
        elif change.differs("compile") and compiles_by_block(change.trace, new):
            yield "CUDA graphs need the whole model compiled, which changes its attention"
    if change.differs("compile") and new.compile and change.sharder == "deepspeed":
        yield "DeepSpeed is not known to work with torch.compile"
    is_wrapped = change.sharder == "fsdp1" and change.facts.framework == "torch"
    if change.differs("compile") and new.compile and is_wrapped:
        yield "FSDP1 is compiled only with use_orig_params"
    has_own = change.job.checkpointing == "full" or change.facts.transformers_models
    if has_own and change.differs("checkpointing") and new.checkpointing == "selective":
        yield "the model's own checkpointing is not selective"
    wraps_blocks = new.checkpointing != "none" and "checkpointing" not in change.names
    if (wraps_blocks and change.differs("checkpointing")) or new.compile == "blocks":
        yield from _of_blocks(change)
    if change.differs("accumulation") and change.arguments.get("automatic_optimization") is False:
        yield "Lightning does not accumulate under manual optimization"


def _of_optimizer(change: Change) -> Iterator[str]:
    new, framework = change.new, change.facts.framework
    if new.optimizer != "fused" or framework not in LIGHTNING or change.sharder == "deepspeed":
        return
    if new.precision == "16-mixed" and change.clips:
        yield "the job clips its gradients, and Lightning does not unscale a fused optimizer's"
    elif new.precision == "bf16-mixed" and "gradient_clip_val" in change.arguments:
        yield "Lightning refuses gradient_clip_val for a fused optimizer under mixed precision"


def _of_library(change: Change) -> Iterator[str]:
    """A job keeps the library that shards it."""
    strategy, sharder = change.new.strategy, change.sharder
    if change.new.replicas == 1 or not change.differs("strategy"):
        return
    if offload.is_unmodelled(change):
        yield "the job's offload belongs to its own strategy"
    if strategy == "zero1" and sharder != "deepspeed":
        yield "ZeRO-1 needs DeepSpeed, which the job does not use"
    if sharder in ("deepspeed", "fsdp2") and "hsdp" in change.values("strategy"):
        yield "the job's own sharding has another mesh"
    if sharder == "fsdp2" and strategy == "ddp" and not change.is_hugging_face:
        yield "the script shards the model itself"


def _of_new_sharding(change: Change) -> Iterator[str]:
    trace, facts = change.trace, change.facts
    if len(facts.optimizers) > 1 or "calls_parts" in change.arguments:
        yield "FSDP needs one optimizer, and one model that the loop calls"
    if "copies_model" in change.arguments or "copy" in change.sites or "part" in change.names:
        yield "the job copies its model, which FSDP does not allow"
    if any(each.name.endswith(_NEED_WHOLE_WEIGHTS) for each in facts.optimizers):
        yield "the optimizer needs whole weights"
    if change.new.quantize:
        yield "FSDP cannot shard quantized weights"
    if change.autocast_dtype and any("batch_norm" in name for name in called_names(trace)):
        yield "FSDP would give batch norm its weights and its statistics in different dtypes"
    if facts.framework == "accelerate" and change.arguments.get("has_optimizer") is False:
        yield "accelerate's FSDP needs the model and its optimizer in one call of prepare"
    if change.takes_fsdp1 and (change.clips or not all(p.trainable for p in trace.parameters)):
        case = "in fp16" if change.new.precision == "16-mixed" else "for offload"
        yield f"{case} Lightning has only FSDP1, which neither clips nor spares frozen weights"
    yield from (*_of_weights(trace), *_of_blocks(change))


def _of_blocks(change: Change) -> Iterator[str]:
    if any(kind in ("ModuleList", "ModuleDict") for kind in change.block_classes):
        yield "the model's blocks are lists of modules, which are never called"


@computed_once
def _of_weights(trace: Trace) -> list[str]:
    found = []
    if any(not each.shape for each in trace.parameters):
        found.append("FSDP cannot shard a weight that is a single number")
    if len({each.dtype for each in trace.parameters if each.trainable}) > 1:
        found.append("FSDP needs the trained weights in one dtype")
    return found
