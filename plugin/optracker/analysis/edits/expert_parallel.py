"""Expert parallelism: transformers splits the experts, and shards all else, as it loads a model."""

from collections.abc import Iterator

from optracker.analysis.edits import launch
from optracker.analysis.edits.change import BY_VERSION, Change
from optracker.analysis.edits.sheet import Code
from optracker.prediction.options import Options
from optracker.trace import Trace
from optracker.trace.caching import computed_once

_WITHOUT_PLAN = ("Dbrx", "JetMoe", "Llama4", "NllbMoe", "SwitchTransformers")


def is_used(change: Change) -> bool:
    """Whether transformers shards the model itself, before the change or after it."""
    starts = change.new.expert_parallel > 1 and change.facts.framework == "transformers"
    return starts or change.is_loaded_in_shards


def missing(change: Change) -> str | None:
    """Why no switch gives this job the row's expert parallelism."""
    if change.facts.framework != "transformers":
        return "only the Hugging Face Trainer has a switch for expert parallelism"
    if change.job.expert_parallel > 1:
        return None
    if change.sharder in ("deepspeed", "fsdp1"):
        return "expert parallelism needs FSDP2, and the job is sharded otherwise"
    if not _has_plan(change.trace):
        return "transformers has no plan to split this model's experts"
    return None


def obstacles(change: Change) -> Iterator[str]:
    new, is_new = change.new, change.differs("expert_parallel")
    if not is_used(change):
        return
    if new.is_sharded and new.strategy not in ("fsdp", "hsdp"):
        yield "transformers shards a model only fully"
    if new.mesh.shard % new.expert_parallel or (new.replicas > 1 and not new.is_sharded):
        yield "transformers splits the experts among the GPUs over which it shards the model"
    if new.context_parallel > 1:
        yield "transformers splits the experts or the sequence, and not both"
    if new.offload != "none" and (is_new or change.differs("offload")):
        yield "transformers starts no process group that could clip offloaded gradients"
    if is_new and (new.quantize or new.precision == "16-mixed"):
        yield "transformers' FSDP has neither fp16 nor quantized weights"


def write(change: Change) -> None:
    new, sheet, sizes = change.new, change.sheet, _sizes(change.new)
    launch.torchrun(change)
    if change.is_loaded_in_shards:
        for name, old in _sizes(change.job).items():
            sheet.argument("shards", "DistributedConfig", name, sizes[name], old, BY_VERSION)
        return
    given = [f"{name}={size}" for name, size in sizes.items() if size != _sizes(Options())[name]]
    is_mixed = new.precision == "bf16-mixed"
    given += ["fsdp_mixed_precision=True"] if is_mixed else []
    sheet.define("loading", "from transformers.distributed import DistributedConfig")
    made = Code.call("DistributedConfig", *given)
    sheet.argument("loading", "from_pretrained", "distributed_config", made)
    trained = {each.dtype for each in change.trace.parameters if each.trainable}
    if is_mixed:
        sheet.advise("transformers reduces gradients in fp32, so a step takes a little longer.")
    if is_mixed and trained != {"float32"}:
        sheet.advise("Load the trained weights in fp32, as accelerate's FSDP would keep them.")
    sheet.advise(
        "Expert parallelism is written for transformers 5.27. It saves no optimizer, so the run "
        "cannot be resumed. Launch it without a config of accelerate for FSDP."
    )


def _sizes(options: Options) -> dict[str, int]:
    return {
        "dp_replicate_size": options.mesh.data,
        "fsdp_size": options.mesh.shard,
        "ep_size": options.expert_parallel,
        "fsdp_cpu_offload": options.offload != "none",
    }


@computed_once
def _has_plan(trace: Trace) -> bool:
    kinds = {trace.modules.get(p.module, "") for p in trace.parameters if len(p.shape) == 3}
    are_fused = (k.endswith("Experts") and not k.startswith(_WITHOUT_PLAN) for k in kinds)
    return bool(trace.facts.transformers_models) and any(are_fused)
