"""One decoder that can be written as each source wrote its own.

Only shapes and operators matter in a dry run. So where a source has a fused kernel from outside
torch, an operator that moves the same bytes stands in for it.
"""

from functools import partial
from typing import Any, NamedTuple

import pytorch_lightning as pl
import torch
from torch import Tensor, nn
from torch.nn import functional

_QUERY_RANK, _KEY_RANK, _PLAIN_DIM, _ROTARY_DIM = 1536, 512, 128, 64  # of DeepSeek's attention
_WINDOW = 128  # of every second block of gpt-oss


class Shape(NamedTuple):
    arch: str
    hidden: int
    layers: int
    heads: int
    kv_heads: int
    intermediate: int
    vocab: int
    tied: bool
    seq: int
    head_dim: int = 0
    experts: int = 0
    top_k: int = 0
    expert_intermediate: int = 0
    shared_intermediate: int = 0
    dense_layers: int = 0


class Style(NamedTuple):
    """
    Attributes:
        norm, rotary: "fused" is one kernel. "fp32" converts to fp32 and back, and "plain" does not.
        loss: "fp32" or "bf16" logits, "fused", or the head and fp32 loss in "8 chunks", or the head
            and bf16 loss in "chunks of 128" tokens. "in place" is Megatron's, on fp32 logits.
            A "shifted fp32" or "shifted bf16" loss copies the logits.
        keeps_logits: Whether the loop holds a shifted loss's logits until the update.
        metrics: How many metrics each compute the cross-entropy again after backward.
        widens: Whether the norms return fp32. A 4-bit layer then does so too.
        holds_inputs: Whether frozen layers keep their inputs, as in bitsandbytes before 0.43.2.
        masks: Whether samples are padded, so that attention gets a mask and no causal flag.
        merges: Whether q, k and v are one layer, and gate and up another.
        fuses_gate: Whether the merged gate's activation and product are one kernel.
        repeats_kv: Whether keys and values are copied for each query head before attention.
        document: The tokens that attention looks back over, if samples are packed under a mask.
    """

    norm: str = "fp32"
    rotary: str = "fp32"
    loss: str = "fp32"
    clips: bool = True
    repeats_kv: bool = False
    document: int = 0
    dropout: float = 0.0
    merges: bool = False
    fuses_gate: bool = False
    lora_rank: int = 0
    lora_targets: str = ""
    lora_dropout: float = 0.0
    masks: bool = False
    keeps_logits: bool = False
    metrics: int = 0
    widens: bool = False
    holds_inputs: bool = False


class _Quantized(nn.Linear):
    """Like bitsandbytes' layers, it computes in its weight's dtype and returns its input's."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.to(self.weight.dtype)).to(input.dtype)


class _WideLayerNorm(nn.LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.weight.float(), self.bias.float()
        return functional.layer_norm(input.float(), self.normalized_shape, weight, bias)


class _Adapted(nn.Module):
    def __init__(self, base: nn.Linear, style: Style) -> None:
        super().__init__()
        self.base, self.dropout = base, style.lora_dropout
        self.lora_a = nn.Linear(base.in_features, style.lora_rank, bias=False)
        self.lora_b = nn.Linear(style.lora_rank, base.out_features, bias=False)

    def forward(self, x: Tensor) -> Any:
        dropped = functional.dropout(x, self.dropout) if self.dropout else x
        return self.base(x) + self.lora_b(self.lora_a(dropped.bfloat16())) * 2


def _linear(name: str, inputs: int, outputs: int, shape: Shape, style: Style) -> nn.Module:
    kind = _Quantized if style.widens and name != "head" else nn.Linear
    layer = kind(inputs, outputs, bias=shape.arch == "gpt" and name != "head")
    is_adapted = set(name.split()) & set(style.lora_targets.split())
    return _Adapted(layer, style) if is_adapted else layer


class _RMSNorm(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(hidden))

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        return (wide * (wide.pow(2).mean(-1, keepdim=True) + 1e-5).rsqrt()).to(
            x.dtype
        ) * self.weight


def _norm(shape: Shape, style: Style, width: int = 0) -> nn.Module:
    if style.norm == "fused":
        kind = _WideLayerNorm if style.widens else nn.LayerNorm
        return kind(width or shape.hidden, bias=shape.arch == "gpt")
    return _RMSNorm(width or shape.hidden)


def _rotate(x: Tensor, angles: Tensor, how: str) -> Tensor:
    if how == "fused":
        return x * angles
    if how == "fp32":  # one product of complex numbers
        return (x.float() * angles.float()).to(x.dtype)
    first, second = x.chunk(2, -1)
    return x * angles + torch.cat([-second, first], -1) * angles


def _head_dim(shape: Shape) -> int:
    return shape.head_dim or shape.hidden // shape.heads


class _Attention(nn.Module):
    def __init__(self, shape: Shape, style: Style) -> None:
        super().__init__()
        self.style, self.head_dim = style, _head_dim(shape)
        self.widths = [heads * self.head_dim for heads in (shape.heads, *[shape.kv_heads] * 2)]
        together = {"q k v": sum(self.widths)}
        apart = dict(zip("qkv", self.widths, strict=True))
        is_merged = shape.arch == "gpt" or style.merges
        self.inputs = nn.ModuleDict(
            {
                name.replace(" ", ""): _linear(name, shape.hidden, width, shape, style)
                for name, width in (together if is_merged else apart).items()
            }
        )
        self.o = _linear("o", self.widths[0], shape.hidden, shape, style)
        has_norms = shape.arch == "qwen3_moe"
        self.q_norm, self.k_norm = (
            _norm(shape, style, self.head_dim) if has_norms else None for _ in "qk"
        )

    def forward(self, x: Tensor, angles: Tensor | None, mask: Tensor | None) -> Any:
        parts = [layer(x) for layer in self.inputs.values()]
        if len(parts) == 1:
            parts = parts[0].split(self.widths, -1)
        q, k, v = (part.unflatten(-1, (-1, self.head_dim)) for part in parts)
        if self.q_norm and self.k_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        if angles is not None:
            q, k = (_rotate(part, angles, self.style.rotary) for part in (q, k))
        if self.style.repeats_kv and (groups := q.shape[2] // k.shape[2]) > 1:
            k, v = (
                part.unsqueeze(3).expand(-1, -1, -1, groups, -1).flatten(2, 3) for part in (k, v)
            )
        length = self.style.document or x.shape[1]
        q, k, v = (part.bfloat16() for part in (q, k, v))
        q, k, v = (part.view(-1, length, *part.shape[2:]).transpose(1, 2) for part in (q, k, v))
        mixed = functional.scaled_dot_product_attention(
            q, k, v, mask, is_causal=mask is None, enable_gqa=q.shape != k.shape
        )
        return self.o(mixed.transpose(1, 2).reshape(*x.shape[:2], -1))


class _LatentAttention(nn.Module):
    """DeepSeek's: queries, keys and values are expanded from two narrow layers."""

    def __init__(self, shape: Shape, style: Style) -> None:
        super().__init__()
        self.heads, self.rotary = shape.heads, style.rotary
        self.q_down = nn.Linear(shape.hidden, _QUERY_RANK, bias=False)
        self.kv_down = nn.Linear(shape.hidden, _KEY_RANK + _ROTARY_DIM, bias=False)
        self.q_norm, self.kv_norm = (_norm(shape, style, n) for n in (_QUERY_RANK, _KEY_RANK))
        self.q_up = nn.Linear(_QUERY_RANK, shape.heads * (_PLAIN_DIM + _ROTARY_DIM), bias=False)
        self.kv_up = nn.Linear(_KEY_RANK, shape.heads * 2 * _PLAIN_DIM, bias=False)
        self.o = nn.Linear(shape.heads * _PLAIN_DIM, shape.hidden, bias=False)

    def forward(self, x: Tensor, angles: Tensor, mask: None) -> Any:
        q = self.q_up(self.q_norm(self.q_down(x))).unflatten(-1, (self.heads, -1))
        latent, shared = self.kv_down(x).split([_KEY_RANK, _ROTARY_DIM], -1)
        k, v = self.kv_up(self.kv_norm(latent)).unflatten(-1, (self.heads, -1)).chunk(2, -1)
        plain, turned = q.split([_PLAIN_DIM, _ROTARY_DIM], -1)
        q = torch.cat([plain, _rotate(turned, angles, self.rotary)], -1)
        shared = _rotate(shared.unsqueeze(2), angles, self.rotary)
        k = torch.cat([k, shared.expand(-1, -1, self.heads, -1)], -1)
        q, k, v = (part.transpose(1, 2) for part in (q, k, v))
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.o(mixed.transpose(1, 2).flatten(2))


def _gated(both: Tensor, style: Style) -> Tensor:
    if style.fuses_gate:
        return functional.glu(both)
    gate, up = both.chunk(2, -1)
    return functional.silu(gate) * up


class _MLP(nn.Module):
    def __init__(self, shape: Shape, style: Style, width: int) -> None:
        super().__init__()
        self.style, sizes = style, (shape.hidden, width)
        is_apart = shape.arch != "gpt" and not style.merges
        self.gate = _linear("gate", *sizes, shape, style) if is_apart else None
        self.up = _linear("up", shape.hidden, width * (1 + style.merges), shape, style)
        self.down = _linear("down", *reversed(sizes), shape, style)

    def forward(self, x: Tensor) -> Any:
        if self.style.merges:
            return self.down(_gated(self.up(x), self.style))
        if self.gate is None:
            return self.down(functional.gelu(self.up(x)))
        return self.down(functional.silu(self.gate(x)) * self.up(x))


class _GroupedExperts(nn.Module):
    """Each layer of all experts is one grouped matmul.

    A copy and a sum stand for the fused kernels that sort the tokens by expert, and back.
    """

    def __init__(self, shape: Shape, style: Style) -> None:
        super().__init__()
        self.style, self.top_k, width = style, shape.top_k, shape.expert_intermediate
        self.router = nn.Linear(shape.hidden, shape.experts, bias=False)
        self.up = nn.Parameter(torch.empty(shape.experts, 2 * width, shape.hidden))
        self.down = nn.Parameter(torch.empty(shape.experts, shape.hidden, width))
        shared = shape.shared_intermediate
        self.shared = _MLP(shape, style, shared) if shared else None

    def forward(self, x: Tensor) -> Any:
        tokens, experts = x.flatten(0, 1), len(self.up)
        weights, chosen = self.router(tokens).softmax(-1).topk(self.top_k)
        in_order, order = chosen.flatten().sort()
        ends = torch.histc(in_order.float(), experts, 0, experts - 1).cumsum(0, dtype=torch.int32)
        copies = tokens.unsqueeze(1).expand(-1, self.top_k, -1).flatten(0, 1)
        both = torch._grouped_mm(copies, self.up.mT, ends)
        inner = _gated(both, self.style) * weights.flatten().index_select(0, order)[:, None]
        results = torch._grouped_mm(inner, self.down.mT, ends)
        total = results.unflatten(0, (-1, self.top_k)).sum(1).view_as(x)
        return total if self.shared is None else total + self.shared(x)


class _Experts(nn.Module):
    """A loop over the experts, as in transformers 4, with an equal share of tokens for each."""

    def __init__(self, shape: Shape, style: Style) -> None:
        super().__init__()
        self.top_k = shape.top_k
        self.router = nn.Linear(shape.hidden, shape.experts, bias=False)
        self.experts = nn.ModuleDict(
            {f"e{n}": _MLP(shape, style, shape.intermediate) for n in range(shape.experts)}
        )

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, 1)
        weights, chosen = self.router(tokens.bfloat16()).softmax(-1).topk(self.top_k)
        shares = (chosen.flatten().argsort() // self.top_k).chunk(len(self.experts))
        total = torch.zeros_like(tokens)
        for expert, rows in zip(self.experts.values(), shares, strict=True):
            total.index_add_(0, rows, expert(tokens[rows]) * weights[rows, :1])
        return total.view_as(x)


class _Block(nn.Module):
    def __init__(self, shape: Shape, style: Style, number: int) -> None:
        super().__init__()
        if shape.arch == "gpt_oss" and number % 2 == 0:  # as many scores as under the window
            style = style._replace(document=2 * _WINDOW)
        attention = _LatentAttention if shape.arch == "deepseek" else _Attention
        self.attention_norm, self.attention = _norm(shape, style), attention(shape, style)
        self.mlp_norm = _norm(shape, style)
        if shape.experts and number >= shape.dense_layers:
            self.mlp = (_GroupedExperts if shape.expert_intermediate else _Experts)(shape, style)
        else:
            self.mlp = _MLP(shape, style, shape.intermediate)
        self.dropout = nn.Dropout(style.dropout) if style.dropout else nn.Identity()

    def forward(self, x: Tensor, angles: Tensor | None, mask: Tensor | None) -> Any:
        x = x + self.dropout(self.attention(self.attention_norm(x), angles, mask))
        return x + self.dropout(self.mlp(self.mlp_norm(x)))


class _FusedCrossEntropy(torch.autograd.Function):
    """Like flash-attn's, it reads the logits once, and overwrites them with their gradient."""

    @staticmethod
    def forward(context: Any, logits: Tensor) -> Tensor:
        context.save_for_backward(logits)
        return logits.amax(-1)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        return context.saved_tensors[0].detach().mul_(gradient[..., None])


class _InPlaceCrossEntropy(torch.autograd.Function):
    """Like Megatron's and nanotron's, it turns one copy of the logits into their gradient."""

    @staticmethod
    def forward(context: Any, logits: Tensor) -> Tensor:
        scores = (logits - logits.amax(-1, keepdim=True)).exp_()
        total = scores.sum(-1, keepdim=True)
        context.save_for_backward(scores.div_(total))
        return total.squeeze(-1).log()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        return _FusedCrossEntropy.backward(context, gradient)


def _under_autocast(logits: Tensor, targets: Tensor) -> Tensor:
    """The cross-entropy of half-precision logits. Only its second operator is cast to fp32."""
    return functional.nll_loss(logits.flatten(0, 1).log_softmax(-1).float(), targets.flatten())


class _Loss(nn.Module):
    def __init__(self, style: Style) -> None:
        super().__init__()
        self.style, self.kind = style, style.loss

    def forward(self, logits: Tensor, targets: Tensor) -> Any:
        if self.style.widens and self.kind == "shifted bf16":
            return _under_autocast(logits, targets)
        if self.kind == "fused":
            return _FusedCrossEntropy.apply(logits).mean()
        if self.kind == "in place":
            return _InPlaceCrossEntropy.apply(logits.float()).mean()
        if self.kind in ("fp32", "8 chunks"):
            logits = logits.float()
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


class Decoder(pl.LightningModule):
    def __init__(self, shape: Shape, style: Style) -> None:
        super().__init__()
        self.style = style
        self.embedding = nn.Embedding(shape.vocab, shape.hidden)
        is_gpt = shape.arch == "gpt"
        self.positions = nn.Embedding(shape.seq, shape.hidden) if is_gpt else None
        turned = _ROTARY_DIM if shape.arch == "deepseek" else _head_dim(shape)
        angles = None if is_gpt else torch.ones(shape.seq, 1, turned)
        self.register_buffer("angles", angles)
        self.blocks = nn.ModuleList(_Block(shape, style, n) for n in range(shape.layers))
        self.norm, self.loss = _norm(shape, style), _Loss(style)
        self.head = _linear("head", shape.hidden, shape.vocab, shape, style)
        if shape.tied:
            self.head.weight = self.embedding.weight
        if style.lora_rank:
            for name, weight in self.named_parameters():
                weight.requires_grad_("lora_" in name)
        self.to(torch.bfloat16)
        self.logits: Tensor | None = None
        self.inputs: list[Tensor] = []
        self.earlier_inputs: list[Tensor] = []
        for name, layer in self.named_modules() if style.holds_inputs else ():
            if isinstance(layer, nn.Linear) and "lora_" not in name:
                layer.register_forward_pre_hook(self._hold)

    def _hold(self, layer: nn.Module, inputs: tuple[Tensor]) -> None:
        """The last batch's loss keeps that batch's inputs too. A copy stands for each."""
        if not self.inputs or self.inputs[-1] is not inputs[0]:
            self.inputs.append(inputs[0])
            self.earlier_inputs.append(inputs[0].detach().clone())

    def _update_metrics(self, targets: Tensor, gradient: Tensor) -> None:
        assert self.logits is not None
        for _ in range(self.style.metrics):
            _under_autocast(self.logits.detach(), targets)
        self.logits = None

    def on_before_backward(self, loss: Tensor) -> None:
        self.earlier_inputs.clear()

    def on_after_backward(self) -> None:
        self.inputs.clear()

    def training_step(self, tokens: Tensor) -> Any:
        self.zero_grad()  # before forward, unlike Lightning
        x = self.embedding(tokens)
        if self.style.metrics:  # as a part of backward, so that every batch of a step has them
            x.register_hook(partial(self._update_metrics, tokens))
        if self.positions is not None:
            x = x + self.positions(torch.arange(tokens.shape[1]))
        elif self.style.widens:  # as `prepare_model_for_kbit_training` leaves the embedding
            x = x.float()
        mask = None
        if self.style.masks:
            mask = tokens[:, None, None].expand(-1, 1, tokens.shape[1], -1).to(x.dtype)
        for block in self.blocks:
            x = block(x, self.angles, mask)
        x = self.norm(x).bfloat16()
        if self.style.loss.startswith("shifted"):
            logits = self.head(x)
            wide = logits.float() if "fp32" in self.style.loss else logits
            if self.style.keeps_logits:
                self.logits = logits = wide
            return self.loss(wide[:, :-1].contiguous(), tokens[:, 1:])
        length = {"8 chunks": tokens.shape[1] // 8, "chunks of 128": 128}.get(self.style.loss)
        if length is None and self.style.metrics:
            self.logits = self.head(x)
            return self.loss(self.logits, tokens)
        if length is None:
            return self.loss(self.head(x), tokens)
        chunks = [self.head(chunk) for chunk in x.split(length, 1)]
        return sum(map(self.loss, chunks, tokens.split(length, 1)))

    def on_before_optimizer_step(self, optimizer: Any) -> None:
        self.logits = None
        if self.style.clips:
            nn.utils.clip_grad_norm_(self.parameters(), 1.0, foreach=True)

    def configure_optimizers(self) -> Any:
        return torch.optim.AdamW([w for w in self.parameters() if w.requires_grad], foreach=True)
