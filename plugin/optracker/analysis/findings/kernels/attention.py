"""Attention that writes its whole score matrix, by hand or in torch's math backend."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

from optracker.analysis.findings.lead import Job, Lead, finding
from optracker.analysis.labels import users_line
from optracker.costs import Work
from optracker.costs.attention import attend
from optracker.costs.work import Attention
from optracker.prediction.fix import Fix, Pass
from optracker.prediction.graph import Draft, Graph
from optracker.prediction.libraries import Libraries, libraries_of
from optracker.prediction.passes.handwritten import (
    Handwritten,
    fuse_attention,
    handwritten_attentions,
)
from optracker.prediction.timing.hardware import attention_backends, attention_refusal
from optracker.trace import Operation

_BEFORE_BACKENDS = "fp8"  # the last what-if before that of attention


@finding
def handwritten_attention(job: Job) -> Iterator[Lead]:
    graph = job.graph_after()
    by_line: dict[str | None, Handwritten] = {}
    for found in handwritten_attentions(graph):
        by_line.setdefault(users_line(_operations(graph, found)[0]), found)
    for line, found in by_line.items():
        first, *_ = operations = _operations(graph, found)
        cause = "Attention is written by hand, so it stores every score."
        cure = "Call F.scaled_dot_product_attention with your own scale"
        cure += " and mask, or is_causal=True if it is causal." if found.is_causal else "."
        if found.is_averaged and _is_torchs(job, first):
            cause = "nn.MultiheadAttention computes attention weights that nothing reads."
            cure = "Pass need_weights=False."
        elif _is_in_transformers(first):
            if found.learns_mask:  # such models mostly have no other implementation
                continue
            cause = "The model uses eager attention, which stores every score."
            cure = 'Load it with attn_implementation="sdpa".'
        lines = tuple(dict.fromkeys(filter(None, map(users_line, operations))))
        fix = Fix(passes=(Pass(_fused, (line, _is_in_transformers(first))),))
        yield Lead("handwritten_attention", cause, cure, fix, line, first.module, lines)


def _operations(graph: Graph, found: Handwritten) -> list[Operation]:
    return [graph.operations[graph.nodes[at].op] for at in found.nodes]


def _is_torchs(job: Job, op: Operation) -> bool:
    """A call of the functional form has no module of its own."""
    return "MultiheadAttention" in job.trace.modules.get(op.module or "", "MultiheadAttention")


def _is_in_transformers(op: Operation) -> bool:
    return bool(re.search(r"[/\\]transformers[/\\](models|integrations)[/\\]", op.source or ""))


def _fused(graph: Graph, line: str | None, shares_heads: bool) -> Graph:
    found = handwritten_attentions(graph)
    at_line = [each for each in found if users_line(_operations(graph, each)[0]) == line]
    return fuse_attention(graph, at_line, shares_heads)


class _Obstacle(NamedTuple):
    """What keeps a call from the fused backends, and the call's shape and dtype without it."""

    cause: str
    cure: str
    removed: Callable[[Attention, str], tuple[Attention, str]]


_OBSTACLES = (
    _Obstacle(
        "it runs in fp64",
        "cast its inputs to float32",
        lambda shape, dtype: (shape, "float32" if dtype == "float64" else dtype),
    ),
    _Obstacle(
        "its inputs have {shape.rank} dimensions",
        "reshape them to [batch, heads, length, head size]",
        lambda shape, dtype: (shape._replace(rank=4), dtype),
    ),
    _Obstacle(
        "the last dimension of an input or of the mask is strided",
        "call .contiguous() on it",
        lambda shape, dtype: (shape._replace(contiguous=True), dtype),
    ),
    _Obstacle(
        "its head size is {shape.head_dim}",
        "pad the heads with zeros to a multiple of 8, and keep the scale",
        lambda shape, dtype: (shape._replace(head_dim=-(-shape.head_dim // 8) * 8), dtype),
    ),
    _Obstacle(
        "it has shared key and value heads {beside}",
        "repeat those heads in place of enable_gqa",
        lambda shape, dtype: (shape._replace(kv_heads=shape.heads), dtype),
    ),
)


@finding
def math_attention(job: Job) -> Iterator[Lead]:
    graph, options = job.graph_after(_BEFORE_BACKENDS), job.step.options
    libraries = libraries_of(job.trace, job.step.device, options)
    calls = [
        (graph.operations[node.op], work)
        for node in graph.nodes
        for work in node.action.works
        if isinstance(work.shape, Attention) and not work.shape.backward
    ]
    refused: dict[str | None, tuple[Operation, Work]] = {}
    for op, work in calls:
        if libraries.is_math_attention(work):
            refused.setdefault(users_line(op), (op, work))
    backends = attention_backends(job.step.device, options.torch_version)
    free = libraries._replace(backends=backends, forced=False)
    for line, (op, work) in refused.items():
        if not free.is_math_attention(work):
            yield from _forced(libraries, free, op, work, {work for _, work in calls})
        # In transformers' own code only another precision helps, which is a finding of its own.
        elif not _is_in_transformers(op) and (obstacles := _obstacles(work, libraries)):
            assert isinstance(work.shape, Attention)
            beside = "and a mask" if work.shape.masked else f"in {work.dtype}"
            causes = " and ".join(each.cause for each in obstacles)
            cures = ", and ".join(each.cure for each in obstacles)
            yield Lead(
                "math_attention",
                f"Attention falls back to math: {causes.format(shape=work.shape, beside=beside)}.",
                f"{cures[0].upper()}{cures[1:]}.",
                Fix(passes=(Pass(_cured, (line, obstacles), _BEFORE_BACKENDS),)),
                line,
                op.module,
                changes_arithmetic=work.dtype == "float64",
            )


def _forced(
    allowed: Libraries, free: Libraries, op: Operation, work: Work, works: set[Work]
) -> Iterator[Lead]:
    """The job, or a what-if, rules out a backend that would take all of `works`."""
    assert isinstance(work.shape, Attention)
    reasons = [
        f"{backend} {refusal.partition(',')[0]}"
        for backend in allowed.backends
        if (refusal := attention_refusal(backend, work.shape, work.dtype, free.torch_version))
    ]
    for backend in free.backends:
        if not any(map(free._replace(backends=(backend,)).is_math_attention, works)):
            causes = " and ".join([*reasons[:1], f"the {backend} backend is switched off"])
            cure = "Allow it in sdpa_kernel or torch.backends.cuda."
            yield Lead(
                "math_attention",
                f"Attention falls back to math: {causes}.",
                "Leave the choice to torch." if allowed.forced else cure,
                Fix({"attention": backend}),
                users_line(op),
                op.module,
                rivalry="attention",
            )
            return


def _obstacles(work: Work, libraries: Libraries) -> tuple[_Obstacle, ...]:
    """The fewest without which a fused backend takes the call."""
    choices = (some for n in range(len(_OBSTACLES)) for some in combinations(_OBSTACLES, n + 1))
    cured = (some for some in choices if not libraries.is_math_attention(_without(work, some)))
    return next(cured, ())


def _without(work: Work, obstacles: tuple[_Obstacle, ...]) -> Work:
    shape, dtype = work.shape, work.dtype
    if not isinstance(shape, Attention):
        return work
    for obstacle in obstacles:
        shape, dtype = obstacle.removed(shape, dtype)
    return attend(shape, dtype)


def _cured(graph: Graph, line: str | None, obstacles: tuple[_Obstacle, ...]) -> Graph:
    draft, forward = Draft(graph), set()
    for at, node in enumerate(graph.nodes):
        if any(isinstance(work.shape, Attention) for work in node.action.works) and (
            node.forward_id in forward or users_line(graph.operations[node.op]) == line
        ):
            forward.add(node.forward_id)
            works = tuple(_without(work, obstacles) for work in node.action.works)
            draft.nodes[at] = node.doing(replace(node.action, works=works))
    return draft.finish()
