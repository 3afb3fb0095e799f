"""The models and steps behind the measured iterations, as their sources describe them."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor, nn
from torch.nn import functional

from optracker import Trace, dry_run
from other_recipes import Makers, kaggle, vgg3d, waveglow
from workloads import Workload


class Classifier(pl.LightningModule):
    """Cross-entropy over a network's first output. A batch is its keywords and the targets."""

    def __init__(self, net: nn.Module, make_optimizer: Callable[..., Any] | None = None) -> None:
        super().__init__()
        self.net, self.make_optimizer = net, make_optimizer

    def forward(self, batch: tuple[Any, Tensor]) -> Tensor:
        inputs, _ = batch
        output = self.net(**inputs) if isinstance(inputs, dict) else self.net(inputs)
        logits: Tensor = output if isinstance(output, Tensor) else output[0]
        return logits

    def training_step(self, batch: tuple[Any, Tensor]) -> Tensor:
        return functional.cross_entropy(self(batch).flatten(0, -2), batch[1].flatten())

    def configure_optimizers(self) -> Any:
        return self.make_optimizer(self.parameters()) if self.make_optimizer else None


def trace(workload: Workload) -> Trace:
    make_module, make_batch = RECIPES[workload.recipe](workload)
    tunes_convolutions = workload.recipe in ("timm", "torchvision")
    was_tuning, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, tunes_convolutions
    try:
        return dry_run(make_module, make_batch, workload.stage)
    finally:
        torch.backends.cudnn.benchmark = was_tuning


def _labels(*shape: int) -> Tensor:
    return torch.zeros(shape, dtype=torch.long)


def _tokens(workload: Workload) -> Tensor:
    return torch.randint(5, 1000, (workload.batch, workload.size))


def _images(workload: Workload) -> tuple[Tensor, Tensor]:
    images = torch.randn(workload.batch, 3, workload.size, workload.size)
    if workload.channels_last:
        images = images.contiguous(memory_format=torch.channels_last)
    return images, _labels(workload.batch)


def _timm(workload: Workload) -> Makers:
    import timm

    def make_module() -> Classifier:
        timm.layers.set_fused_attn(workload.stage != "train")
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Mapping deprecated model name")
                net = timm.create_model(workload.model)
        finally:
            timm.layers.set_fused_attn(True)
        if workload.channels_last:
            net = net.to(memory_format=torch.channels_last)
        return Classifier(net, partial(torch.optim.SGD, lr=1e-4, momentum=0.9, nesterov=True))

    return make_module, partial(_images, workload)


def _torchvision(workload: Workload) -> Makers:
    from torchvision.models import get_model

    sgd = partial(torch.optim.SGD, lr=0.1, momentum=0.875, weight_decay=3e-5)
    return lambda: Classifier(get_model(workload.model), sgd), partial(_images, workload)


def _encoder_inputs(workload: Workload) -> dict[str, Tensor]:
    # Older releases of transformers added the mask to the scores even if it hid nothing. Today's
    # do so only with a mask that comes expanded.
    mask = torch.zeros(workload.batch, 1, 1, workload.size)
    return {"input_ids": _tokens(workload), "attention_mask": mask}


def _encoder_sizes(hidden: int, layers: int) -> dict[str, Any]:
    return {
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": hidden // 64,
        "intermediate_size": 4 * hidden,
        "attn_implementation": "eager",
    }


def _bert(workload: Workload) -> Makers:
    from transformers import BertConfig, BertForPreTraining, BertForSequenceClassification

    kind = BertForPreTraining if workload.stage == "train" else BertForSequenceClassification
    return (
        lambda: Classifier(kind(BertConfig(**_encoder_sizes(1024, 24)))),
        lambda: (_encoder_inputs(workload), _labels(workload.batch, workload.size)),
    )


def _roberta(workload: Workload) -> Makers:
    from transformers import RobertaConfig, RobertaForSequenceClassification

    sizes = {"distilroberta-base": (768, 6), "roberta-base": (768, 12), "roberta-large": (1024, 24)}
    config = RobertaConfig(
        **_encoder_sizes(*sizes[workload.model]), max_position_embeddings=514, type_vocab_size=1
    )
    adamw = partial(torch.optim.AdamW, fused=True)
    return (
        lambda: Classifier(RobertaForSequenceClassification(config), adamw),
        lambda: (_encoder_inputs(workload), _labels(workload.batch)),
    )


def _clamped_attention(
    _module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, **_: Any
) -> tuple[Tensor, None]:
    """OPT's attention in transformers 4.38: it clamped the scores, and scaled only the query."""
    scores = query @ key.transpose(-1, -2) + mask
    scores = torch.maximum(scores, torch.tensor(torch.finfo(scores.dtype).min))
    return (scores.softmax(-1) @ value).transpose(1, 2).contiguous(), None


def _opt(workload: Workload) -> Makers:
    from transformers import AttentionInterface, AttentionMaskInterface, OPTConfig, OPTForCausalLM

    AttentionInterface.register("clamped", _clamped_attention)
    AttentionMaskInterface.register("clamped", AttentionMaskInterface()["eager"])
    config = OPTConfig(
        hidden_size=2048,
        num_hidden_layers=24,
        num_attention_heads=32,
        ffn_dim=8192,
        attn_implementation="clamped",
        use_cache=False,  # the cache of that release copied nothing
    )

    def make_batch() -> tuple[dict[str, Tensor], Tensor]:
        tokens = _tokens(workload)
        return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}, tokens

    return lambda: Classifier(OPTForCausalLM(config)), make_batch


def _repeated_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, _mask: None, **_: Any
) -> tuple[Tensor, None]:
    """Attention with the KV heads repeated, as the efficient backend of torch 2.7 needs them."""
    from transformers.integrations.sdpa_attention import repeat_kv

    key, value = (repeat_kv(x, module.num_key_value_groups) for x in (key, value))
    output = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
    return output.transpose(1, 2).contiguous(), None


def _llama(workload: Workload) -> Makers:
    from transformers import AttentionInterface, LlamaConfig, LlamaForCausalLM

    AttentionInterface.register("repeated", _repeated_attention)
    config = LlamaConfig(
        hidden_size=2048,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        intermediate_size=8192,
        vocab_size=128256,
        tie_word_embeddings=True,
        attn_implementation="repeated",
        use_cache=False,
    )
    shape = (workload.batch, workload.size)
    sgd = partial(torch.optim.SGD, lr=1e-3)
    return (
        lambda: Classifier(LlamaForCausalLM(config).to(torch.bfloat16), sgd),
        lambda: ({"inputs_embeds": torch.randn(*shape, 2048).bfloat16()}, _labels(*shape)),
    )


class MaskedLanguageModel(pl.LightningModule):
    """Milabench's step: the model's own loss, Adam, and gradients that are never cleared."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net
        # Reformer's backward repeats its forward without autocast, which only such a trace shows.
        self.autocasts = "Reformer" in type(net).__name__

    def training_step(self, tokens: Tensor) -> Any:
        with torch.autocast("cpu", enabled=self.autocasts):
            return self.net(input_ids=tokens, labels=tokens).loss

    def configure_optimizers(self) -> Any:
        return torch.optim.Adam(self.parameters())

    def optimizer_zero_grad(self, *_: Any, **__: Any) -> None:
        pass


class Uploading(Classifier):
    """Its time includes the batch's copy to the GPU."""

    def training_step(self, batch: tuple[Any, Tensor]) -> Tensor:
        return super().training_step((batch[0].to(self.device), batch[1].to(self.device)))


def _milabench(workload: Workload) -> Makers:
    if workload.model.endswith("_mlm"):
        from transformers import AutoModelForMaskedLM, BertConfig, ReformerConfig

        config = BertConfig() if "bert" in workload.model else ReformerConfig(num_buckets=128)
        return (
            lambda: MaskedLanguageModel(AutoModelForMaskedLM.from_config(config)),
            lambda: torch.randint(config.vocab_size, (workload.batch, workload.size)),
        )
    from torchvision.models import get_model

    def make_module() -> Classifier:
        net = get_model(workload.model)
        if workload.channels_last:
            net = net.to(memory_format=torch.channels_last)
        kind = Classifier if workload.model == "resnet50" else Uploading  # that has one fixed batch
        return kind(net, partial(torch.optim.SGD, lr=0.01))

    return make_module, partial(_images, workload)


RECIPES: dict[str, Callable[[Workload], Makers]] = {
    "neusight": lambda workload: (_opt if workload.model == "opt_13" else _bert)(workload),
    "llama": _llama,
    "milabench": _milabench,
    "roberta": _roberta,
    "timm": _timm,
    "torchvision": _torchvision,
    "kaggle_t4": kaggle,
    "lambda_waveglow": waveglow,
    "xhmy_3d": vgg3d,
}
