"""transformers' models: built from their config alone, and with torch's attention."""

import copy
import inspect
from pathlib import Path
from typing import Any

import torch

from optracker.dryrun.patches import Patches
from optracker.dryrun.shims.bitsandbytes import quantize
from optracker.dryrun.shims.registry import shim
from optracker.dryrun.state import DryState
from optracker.dryrun.threads import in_dry_run

_HOW_TO_RUN = ("attn_implementation", "experts_implementation")


@shim("transformers.modeling_utils")
def _models(module: Any, patches: Patches, dry: DryState) -> None:
    base = module.PreTrainedModel
    patches.answer(base, "push_to_hub initialize_weights")

    @patches.wrap(base, "save_pretrained")
    def _(_: Any, model: Any, save_directory: Any, *__: Any, **___: Any) -> None:
        """The real one also converts and shards the weights, which have no values here."""
        from safetensors.torch import save_file

        model.config.save_pretrained(save_directory)
        with dry.mode.unrecorded():
            save_file(model.state_dict(), Path(save_directory, "model.safetensors"))

    @patches.wrap(base, "from_pretrained")
    def _(_: Any, cls: Any, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        config = _config(cls, pretrained_model_name_or_path, kwargs)
        names = {*_HOW_TO_RUN, *inspect.signature(cls.__init__).parameters} - {"config"}
        options = {key: kwargs[key] for key in names if kwargs.get(key) is not None}
        dtype = _dtype(config, kwargs.get("dtype") or kwargs.get("torch_dtype"))
        quantization = _quantization(config, kwargs)
        model = cls._from_config(config, dtype=dtype, **options)
        if quantization:
            _quantize(dry, model, quantization)
        if kwargs.get("device_map") in ("auto", "balanced") and dry.world_size > 1:
            dry.cannot_model("device_map")
        model.eval()
        return (model, {}) if kwargs.get("output_loading_info") else model

    @patches.wrap(base, "_check_and_adjust_attn_implementation")
    def _(original: Any, self: Any, attn_implementation: Any, *args: Any, **kwargs: Any) -> Any:
        if "flash" in str(attn_implementation):
            dry.ask(attention="flash")
            attn_implementation = "sdpa"
        return original(self, attn_implementation, *args, **kwargs)

    functions = module.ALL_ATTENTION_FUNCTIONS
    sdpa = functions["sdpa"]

    def attend(layer: Any, q: Any, k: Any, v: Any, attention_mask: Any, *a: Any, **kw: Any) -> Any:
        """FlashAttention takes no mask: it leaves the padding out, which we count as tokens."""
        is_flash = in_dry_run() and dry.spec.what_ifs.get("attention") == "flash"
        return sdpa(layer, q, k, v, None if is_flash else attention_mask, *a, **kw)

    functions["sdpa"] = attend
    patches.callback(functions.__setitem__, "sdpa", sdpa)


def _config(cls: Any, name: Any, kwargs: dict[str, Any]) -> Any:
    config: Any = kwargs.get("config")
    if hasattr(config, "to_dict"):
        config = copy.deepcopy(config)
    else:
        dropped = {"config", "dtype", "torch_dtype", "quantization_config"}
        options = {key: value for key, value in kwargs.items() if key not in dropped}
        config, _ = cls.config_class.from_pretrained(
            config or name, return_unused_kwargs=True, **options
        )
    config.name_or_path = name
    return config


def _dtype(config: Any, asked: Any) -> torch.dtype:
    from transformers import __version__

    if asked == "auto" or (asked is None and int(__version__.partition(".")[0]) >= 5):
        asked = getattr(config, "dtype", None)
    dtype: torch.dtype = getattr(torch, asked) if isinstance(asked, str) else asked
    return dtype or torch.get_default_dtype()


def _quantization(config: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint that was saved quantized says so in its config."""
    given = kwargs.get("quantization_config") or vars(config).pop("quantization_config", None)
    if given is None:
        return {key: True for key in ("load_in_4bit", "load_in_8bit") if kwargs.get(key)}
    return dict(given) if isinstance(given, dict) else dict(given.to_dict())


def _quantize(dry: DryState, model: Any, options: dict[str, Any]) -> None:
    bits = next((bits for bits in (4, 8) if options.get(f"load_in_{bits}bit")), None)
    if bits is None:
        method = options.get("quant_method")
        dry.cannot_model(f"{getattr(method, 'value', method)} quantization")
        return
    dtype = torch.float16
    if bits == 4:
        dtype = getattr(torch, options.get("bnb_4bit_compute_dtype") or "float32")
    heads = (model.get_output_embeddings(), list(model.modules())[-1])
    skipped = options.get("llm_int8_skip_modules") or [
        name for name, module in model.named_modules() if module in heads
    ]
    quantize(dry, model, "nf4" if bits == 4 else "int8", dtype, skipped)
    setattr(model, f"is_loaded_in_{bits}bit", True)
