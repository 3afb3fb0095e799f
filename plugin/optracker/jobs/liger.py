"""The reader of the switches with which Liger patches a model of transformers."""

from collections.abc import Mapping
from typing import Any

from optracker.jobs.accounting import OptionTable
from optracker.jobs.spec import JobSpec

# The families that Liger 0.8 has a function `apply_liger_kernel_to_*` for.
FAMILIES = """
    deepseek_v2 deepseek_v3 deepseek_v4 exaone4 falcon_h1 gemma gemma2 gemma3 gemma3_text gemma4
    gemma4_text glm4 glm4v glm4v_moe gpt_oss granite hunyuan_v1_dense hunyuan_v1_moe internvl llama
    llama4 llava ministral mistral mixtral mllama muse_glimmer nemotron olmo2 olmo3 paligemma phi3
    pixtral qwen2 qwen2_vl qwen2_5_vl qwen3 qwen3_moe qwen3_next qwen3_5 qwen3_5_moe qwen3_vl
    qwen3_vl_moe smollm3 smolvlm
"""
SWITCHES = OptionTable(
    read="fused_linear_cross_entropy cross_entropy rope rms_norm swiglu geglu",
    harmless="model layer_norm",
)
_LAYERS = ("rope", "rms_norm", "swiglu", "geglu")
_SOME_LAYERS = "the kernels of Liger for only some kinds of layer"
_NO_FUSED_LOSS = "the kernels of Liger without its fused loss"


def supports(model_type: str | None) -> bool:
    """Whether Liger has kernels for a model of this `config.model_type`. It skips any other."""
    return str(model_type).removesuffix("_model").removesuffix("_text") in FAMILIES.split()


def from_liger(switches: Mapping[str, Any], loss: str | None = "model") -> JobSpec:
    """`switches` are `liger_kernel_config`, or the keywords of `apply_liger_kernel_to_*`.

    Args:
        loss: Who takes a cross-entropy of whole logits: the "model" from its labels, the "script",
            or nobody, as under TRL's own chunked loss. Liger fuses only the model's.
    """
    spec = SWITCHES.left_of(switches)
    is_on = {name: bool(switches.get(name, True)) for name in _LAYERS}
    has_any = is_on["rope"] or is_on["rms_norm"] or (is_on["swiglu"] and is_on["geglu"])
    is_fused = switches.get("fused_linear_cross_entropy", True) and loss == "model"
    if loss is not None and not is_fused:  # the what-if would fuse it
        is_named = has_any or switches.get("cross_entropy")
        return spec | JobSpec(unmodelled=(_NO_FUSED_LOSS,) if is_named else ())
    if all(is_on.values()):
        return spec | JobSpec(what_ifs={"fused_kernels": True})
    what_ifs = {"fused_kernels": "loss"} if is_fused else {}
    return spec | JobSpec(what_ifs=what_ifs, unmodelled=(_SOME_LAYERS,) if has_any else ())
