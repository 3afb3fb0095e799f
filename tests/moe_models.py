"""A small mixture of experts, in each of the ways in which people write one."""

from dataclasses import replace
from functools import cache

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from dry_models import Lit
from optracker import dry_run

WIDTH, INNER, TOP_K, TOKENS = 1024, 512, 2, 4096


class Experts(nn.Module):
    """Its router is a plain weight beside the experts', with as many rows as they have."""

    def __init__(self, style, experts):
        super().__init__()
        self.style, self.count = style, experts
        self.choice = nn.Parameter(torch.empty(experts, WIDTH))
        if style == "modules":
            self.parts = nn.ModuleList(mlp() for _ in range(experts))
        else:
            self.a = nn.Parameter(torch.empty(experts, WIDTH, INNER))
            self.b = nn.Parameter(torch.empty(experts, INNER, WIDTH))

    def forward(self, x):
        logits = x @ self.choice.T
        shares, chosen = logits.softmax(-1).topk(TOP_K)
        ids, order = chosen.flatten().sort()
        rows = order // TOP_K
        results = self.run(x[rows], ids) * shares.flatten()[order, None]
        return torch.zeros_like(x).index_add_(0, rows, results), logits

    def run(self, x, ids):
        if self.style == "grouped":
            ends = ids.float().histc(self.count).cumsum(0, dtype=torch.int32)
            return torch._grouped_mm(torch._grouped_mm(x, self.a, ends).relu(), self.b, ends)
        if self.style == "gathered":
            return ((x[:, None] @ self.a[ids]).relu() @ self.b[ids])[:, 0]
        x = x.view(self.count, -1, WIDTH)
        if self.style == "batched":
            return torch.bmm(torch.bmm(x, self.a).relu(), self.b).flatten(0, 1)
        if self.style == "sliced":
            return torch.cat([(r @ self.a[n]).relu() @ self.b[n] for n, r in enumerate(x.unbind())])
        return torch.cat([part(r) for part, r in zip(self.parts, x.unbind(), strict=True)])


def mlp():
    return nn.Sequential(
        nn.Linear(WIDTH, INNER, bias=False), nn.ReLU(), nn.Linear(INNER, WIDTH, bias=False)
    )


class Block(nn.Module):
    def __init__(self, style, experts):
        super().__init__()
        self.dense, self.sparse = mlp(), Experts(style, experts)

    def forward(self, x):
        x = x + self.dense(x)
        results, logits = self.sparse(x)
        return x + results, logits


class Mixture(nn.Module):
    def __init__(self, style, experts, depth, checkpointed):
        super().__init__()
        self.blocks = nn.ModuleList(Block(style, experts) for _ in range(depth))
        self.checkpointed = checkpointed
        self.head = nn.Linear(WIDTH, 1) if depth > 2 else nn.Identity()

    def forward(self, x):
        routers = []
        for block in self.blocks:
            x, logits = checkpoint(block, x, use_reentrant=False) if self.checkpointed else block(x)
            routers.append(logits)
        loss = self.head(x).mean()
        return loss + sum(logits.softmax(-1).mean(0).square().sum() for logits in routers)


@cache
def mixture(style="grouped", experts=8, depth=2, checkpointed=False, even=True):
    """Its trace, in bf16."""
    trace = dry_run(
        lambda: Lit(Mixture(style, experts, depth, checkpointed).bfloat16(), lambda n, x: n(x)),
        lambda: torch.empty(TOKENS, WIDTH, dtype=torch.bfloat16),
    )
    return replace(trace, facts=replace(trace.facts, balanced_routing=even))
