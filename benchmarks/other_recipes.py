"""The jobs of recipes/other_jobs.csv.gz: fine-tunes on a T4, and 1-D and 3-D convolutions."""

from collections.abc import Callable
from functools import partial
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.parametrizations import weight_norm

from workloads import Workload

Makers = tuple[Callable[[], pl.LightningModule], Callable[[], Any]]

_CLASSES = 113
_MELS, _HOP, _GROUP = 80, 256, 8


class Learner(pl.LightningModule):
    """A network that returns its own loss. With `clips`, the gradients' norm is limited to 1."""

    def __init__(self, net: nn.Module, make_optimizer: Callable[..., Any], clips: bool) -> None:
        super().__init__()
        self.net, self.make_optimizer, self.clips = net, make_optimizer, clips

    def training_step(self, batch: dict[str, Tensor]) -> Any:
        output = self.net(**batch)
        return output if isinstance(output, Tensor) else output.loss

    def on_before_optimizer_step(self, _: Any) -> None:
        if self.clips:
            nn.utils.clip_grad_norm_(self.parameters(), 1.0)

    def configure_optimizers(self) -> Any:
        return self.make_optimizer([weight for weight in self.parameters() if weight.requires_grad])


def _text_classifier(name: str) -> nn.Module:
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForSequenceClassification, ModernBertConfig, Qwen2Config

    if name.startswith("modernbert"):
        adapted = ["Wqkv", "Wo", "Wi"]
        config = ModernBertConfig(classifier_pooling="mean", num_labels=_CLASSES)
    else:
        adapted = ["q_proj", "k_proj", "v_proj", "o_proj"]
        config = Qwen2Config(
            hidden_size=896,
            intermediate_size=4864,
            num_hidden_layers=24,
            num_attention_heads=14,
            num_key_value_heads=2,
            num_labels=_CLASSES,
            pad_token_id=0,
            use_cache=False,
        )
    net = AutoModelForSequenceClassification.from_config(config)
    if not name.endswith("lora16"):
        return net
    return get_peft_model(net, LoraConfig(r=16, target_modules=adapted, task_type="SEQ_CLS"))


def kaggle(workload: Workload) -> Makers:
    def make_batch() -> dict[str, Tensor]:
        tokens = torch.randint(5, 1000, (workload.batch, workload.size))
        mask = torch.ones_like(tokens)
        mask[0, -1] = 0
        return {"input_ids": tokens, "attention_mask": mask, "labels": tokens[:, 0] % _CLASSES}

    # The Trainer's defaults are a fused AdamW and clipping.
    uses_trainer = workload.model.startswith("qwen")
    adamw = partial(torch.optim.AdamW, fused=uses_trainer or None)
    return lambda: Learner(_text_classifier(workload.model), adamw, uses_trainer), make_batch


class _Coupling(nn.Module):
    """One flow: it mixes the channels, and scales and shifts half of them by a WaveNet."""

    def __init__(self, channels: int, width: int = 512, layers: int = 8) -> None:
        super().__init__()

        def convolution(*sizes: int, **options: Any) -> nn.Module:
            return weight_norm(nn.Conv1d(*sizes, **options))

        self.mixing = nn.Conv1d(channels, channels, 1, bias=False)
        self.start, self.end = convolution(channels // 2, width, 1), nn.Conv1d(width, channels, 1)
        self.dilated = nn.ModuleList(
            convolution(width, 2 * width, 3, dilation=2**n, padding=2**n) for n in range(layers)
        )
        self.conditions = nn.ModuleList(
            convolution(_MELS * _GROUP, 2 * width, 1) for _ in range(layers)
        )
        self.skips = nn.ModuleList(
            convolution(width, width * (2 if n < layers - 1 else 1), 1) for n in range(layers)
        )

    def forward(self, audio: Tensor, mels: Tensor) -> tuple[Tensor, Tensor]:
        kept, changed = self.mixing(audio).chunk(2, 1)
        hidden, total = self.start(kept), None
        for dilated, condition, skip in zip(self.dilated, self.conditions, self.skips, strict=True):
            signal, gate = (dilated(hidden) + condition(mels)).chunk(2, 1)
            passed = skip(signal.tanh() * gate.sigmoid())
            if passed.shape != hidden.shape:
                residual, passed = passed.chunk(2, 1)
                hidden = hidden + residual
            total = passed if total is None else total + passed
        shift, log_scale = self.end(total).chunk(2, 1)
        return torch.cat([kept, changed * log_scale.exp() + shift], 1), log_scale.sum()


class _WaveGlow(nn.Module):
    """Two of the eight channels leave after every fourth flow."""

    def __init__(self) -> None:
        super().__init__()
        self.upsample = nn.ConvTranspose1d(_MELS, _MELS, 4 * _HOP, stride=_HOP)
        self.flows = nn.ModuleList(_Coupling(_GROUP - 2 * (n // 4)) for n in range(12))

    def forward(self, mels: Tensor, audio: Tensor) -> Tensor:
        mels = self.upsample(mels)[..., : audio.shape[1]]
        mels = mels.unfold(2, _GROUP, _GROUP).transpose(2, 3).flatten(1, 2)
        audio, loss = audio.unfold(1, _GROUP, _GROUP).transpose(1, 2), audio.new_zeros(())
        for flow in self.flows:
            left, audio = audio.tensor_split([audio.shape[1] - flow.mixing.in_channels], 1)
            audio, log_scale = flow(audio, mels)
            loss = loss + left.square().sum() - log_scale
        return loss + audio.square().sum()


def waveglow(workload: Workload) -> Makers:
    def make_batch() -> dict[str, Tensor]:
        mels = torch.randn(workload.batch, _MELS, workload.size // _HOP + 1)
        return {"mels": mels, "audio": torch.randn(workload.batch, workload.size)}

    return lambda: Learner(_WaveGlow(), torch.optim.Adam, clips=True), make_batch


class _Vgg3d(nn.Sequential):
    def __init__(self) -> None:
        super().__init__()
        channels = 3
        for stage, width in enumerate((32, 64, 128, 256, 512, 512)):
            for layer in range(2 if stage < 2 else 3):
                stride = 2 if stage and not layer else 1
                self.append(nn.Conv3d(channels, width, 3, stride, padding=1))
                self.extend([nn.BatchNorm3d(width), nn.ReLU(inplace=True)])
                channels = width

    def forward(self, volumes: Tensor) -> Tensor:
        scores = super().forward(volumes).mean((2, 3, 4))
        return functional.cross_entropy(scores, scores.new_zeros(len(scores), dtype=torch.long))


def vgg3d(workload: Workload) -> Makers:
    return (
        lambda: Learner(_Vgg3d(), partial(torch.optim.SGD, lr=0.01), clips=False),
        lambda: {"volumes": torch.randn(workload.batch, 3, *[workload.size] * 3)},
    )
