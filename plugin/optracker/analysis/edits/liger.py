"""Fused kernels: Liger patches the models of transformers that it knows."""

from collections.abc import Iterator

from optracker.analysis.edits.change import NEEDS_GPU, Change
from optracker.analysis.edits.language_model import language_model
from optracker.jobs.liger import supports
from optracker.prediction.features import FEATURES
from optracker.trace import Trace
from optracker.trace.caching import computed_once

ONLY_THE_LOSS = "rope=False, rms_norm=False, layer_norm=False, swiglu=False, geglu=False"

# In a finished model of these types, liger-kernel 0.8 leaves the loss or most layers as they are.
_PARTLY_PATCHED = ("granite", "internvl", "llama4", "llava", "nemotron", "pixtral", "smolvlm")
_GATHERING = """
def gather_head(*_):  # Liger reads the output layer's weight, and never calls it
    if isinstance(decoder.lm_head, FSDPModule):
        decoder.lm_head.unshard()

decoder.base_model.register_forward_hook(gather_head)"""


def missing(change: Change) -> str | None:
    """Why no switch gives this job the row's kernels."""
    model, (new, old) = language_model(change.trace), change.values("fused_kernels")
    if old and not new and (change.facts.framework != "transformers" or _is_trl(change)):
        return "the script chooses its own kernels"
    if not new:
        return None
    model_type = change.names.get("model_type", "")
    if model is None or not supports(model_type) or model_type.startswith(_PARTLY_PATCHED):
        return "Liger has no patch for this model"
    if _is_trl(change):
        return None if new is True else "TRL computes the loss in its own way"
    if not (model.has_own_loss or old):
        return "Liger needs a model that computes its own loss, and whose logits nothing reads"
    if "checkpointing" not in change.names:
        return "Liger fuses no loss in eval mode, in which from_pretrained leaves a model"
    return "Liger would skip the output layer's adapter" if _adapts_head(change.trace) else None


def obstacles(change: Change) -> Iterator[str]:
    new = change.new
    if new.tensor_parallel > 1 and (change.splits_layers or change.differs("fused_kernels")):
        yield "Liger's kernels take no weights that tensor parallelism has split"
    meet = change.differs("fused_kernels") or change.differs("expert_parallel")
    if meet and new.fused_kernels is True and new.expert_parallel > 1:
        yield "Liger's own experts would replace those that expert parallelism splits"


def is_patched(change: Change) -> bool:
    """Whether there is code for the change. If there is none, words are printed."""
    if not change.differs("fused_kernels"):
        return False
    if missing(change):
        change.sheet.advise(FEATURES["fused_kernels"].instruction(change.new.fused_kernels))
        return False
    if change.job.fused_kernels is True and change.facts.framework != "transformers":
        change.sheet.advise("Take the script's own patch of the model out.")
    if not change.job.fused_kernels:
        change.sheet.advise("Install liger-kernel. In training, the model then returns no logits.")
    return True


def lines(change: Change) -> Iterator[str]:
    """The statements that patch the model of transformers inside `model`."""
    patches = change.facts.framework != "transformers" and is_patched(change)
    if patches or _leaves_head_sharded(change):
        change.sheet.define("model", "from transformers import PreTrainedModel")
        yield "decoder = next(m for m in model.modules() if isinstance(m, PreTrainedModel))"
    if patches:
        imported = "from liger_kernel.transformers import _apply_liger_kernel_to_instance"
        change.sheet.define("model", imported)
        is_loss = change.new.fused_kernels == "loss"
        given = f"\n    decoder, {ONLY_THE_LOSS}\n" if is_loss else "decoder"
        yield f"_apply_liger_kernel_to_instance({given})  # untested: {NEEDS_GPU}"
    if _leaves_head_sharded(change):
        change.sheet.define("model", "from torch.distributed.fsdp import FSDPModule")
        yield _GATHERING


def _leaves_head_sharded(change: Change) -> bool:
    """Whether the output layer becomes a unit of FSDP2 that nothing calls.

    accelerate gathers it with the last norm, unless a wrapper such as peft's hides that.
    """
    model = language_model(change.trace)
    is_new = change.starts_sharding or not change.job.fused_kernels
    if not (model and is_new and change.new.fused_kernels) or _is_trl(change) or missing(change):
        return False
    if change.is_hugging_face:
        return bool(model.path) and change.shards and change.sharder in (None, "fsdp2")
    return change.sharder == "fsdp2" and model.head in (change.facts.sharded_modules or ())


def _is_trl(change: Change) -> bool:
    return change.names.get("settings") == "SFTConfig"


@computed_once
def _adapts_head(trace: Trace) -> bool:
    return any("lm_head.lora_" in each.name for each in trace.parameters)
