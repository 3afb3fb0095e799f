"""Language models of several kinds, traced at any length."""

from functools import cache

import torch
from torch import nn
from torch.nn import functional

from dry_models import Lit
from optracker import dry_run

WIDTH, HEADS, VOCABULARY, POSITIONS = 256, 4, 512, 4096


class Block(nn.Module):
    """nanoGPT's, with its attention by hand if it is not `fused`."""

    def __init__(self, fused):
        super().__init__()
        self.first, self.second = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.register_buffer("seen", None if fused else torch.ones(1, 1, POSITIONS, POSITIONS))

    def forward(self, x):
        batch, length, _ = x.shape
        parts = self.qkv(self.first(x)).split(WIDTH, 2)
        q, k, v = (each.view(batch, length, HEADS, -1).transpose(1, 2) for each in parts)
        if self.seen is None:
            mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        else:
            scores = q @ k.transpose(-2, -1) * 0.125
            scores = scores.masked_fill(self.seen[:, :, :length, :length] == 0, -torch.inf)
            mixed = functional.dropout(scores.softmax(-1), 0.1) @ v
        x = x + self.out(mixed.transpose(1, 2).contiguous().view(batch, length, WIDTH))
        return x + self.down(functional.gelu(self.up(self.second(x))))


class Gpt(nn.Module):
    def __init__(self, fused=True, depth=1):
        super().__init__()
        self.words, self.places = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(POSITIONS, WIDTH)
        self.blocks = nn.ModuleList(Block(fused) for _ in range(depth))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, input_ids, labels):
        x = self.words(input_ids) + self.places(torch.arange(input_ids.shape[1]))
        for block in self.blocks:
            x = block(x)
        logits = self.head(x)[:, :-1].contiguous()
        return {"loss": functional.cross_entropy(logits.flatten(0, 1), labels[:, 1:].flatten())}


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.lstm = nn.LSTM(WIDTH, WIDTH, batch_first=True)

    def forward(self, input_ids, labels):
        logits = self.head(self.lstm(self.words(input_ids))[0])
        return {"loss": functional.cross_entropy(logits.flatten(0, 1), labels.flatten())}


def from_config(kind, task="AutoModelForCausalLM", **changes):
    import transformers

    sizes = {"hidden_size": WIDTH, "intermediate_size": 4 * WIDTH, "vocab_size": VOCABULARY}
    sizes |= {"num_attention_heads": HEADS, "num_key_value_heads": 2, "num_hidden_layers": 1}
    sizes |= {"max_position_embeddings": POSITIONS}
    config = transformers.AutoConfig.for_model(kind, **sizes | changes)
    return getattr(transformers, task).from_config(config)


MODELS = {
    "gpt": Gpt,
    "deep": lambda: Gpt(depth=6),
    "by hand": lambda: Gpt(fused=False),
    "lstm": Recurrent,
    "llama": lambda: from_config("llama"),
    "bert": lambda: from_config("bert", "AutoModelForMaskedLM"),
    "mistral": lambda: from_config("mistral", sliding_window=48),
    "flash": lambda: from_config(
        "mistral", sliding_window=48, attn_implementation="flash_attention_2", dtype="bfloat16"
    ),
    "mixtral": lambda: from_config("mixtral", num_local_experts=4, output_router_logits=True),
}


def loss(net, batch):
    return net(**batch)["loss"]


def trace_of(make_model, batch, length, **more):
    """`more` are functions that make the batch's other tensors from its ids."""

    def make_batch():
        ids = torch.ones(batch, length, dtype=torch.long)
        return {"input_ids": ids, "labels": ids.clone()} | {k: f(ids) for k, f in more.items()}

    return dry_run(lambda: Lit(make_model(), loss, torch.optim.SGD), make_batch)


@cache
def traced(model, batch, length):
    return trace_of(MODELS[model], batch, length)
