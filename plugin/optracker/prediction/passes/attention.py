"""Attention that no fused kernel can run goes to torch's math backend, which keeps the scores."""

from dataclasses import replace
from functools import cache

from optracker.costs import Work
from optracker.costs.attention import unfused
from optracker.costs.work import Attention
from optracker.devices import Device
from optracker.errors import OpTrackerError
from optracker.prediction.feature import Feature, Move, Rewrite
from optracker.prediction.graph import Action, Draft, Graph, Value
from optracker.prediction.options import Options, parse_version
from optracker.prediction.passes.compiler.compile import mask_as_compiled
from optracker.prediction.timing.hardware import attention_backends
from optracker.trace import dtype_bytes
from optracker.trace.caching import computed_once
from optracker.what_ifs import WhatIfs


class AttentionBackend(Feature):
    name = "attention"
    moves = (Move("efficient"),)

    def check_device(self, asked: WhatIfs, device: Device) -> None:
        offered = attention_backends(device, parse_version(asked.torch_version))
        if asked.attention not in offered:
            under = f" under torch {asked.torch_version}" if asked.torch_version else ""
            raise OpTrackerError(
                f"{device.name} has no {asked.attention} attention{under}. "
                f"It has {', '.join(offered)}."
            )

    def apply(self, step: Rewrite) -> None:
        mask_as_compiled(step)
        if refused := frozenset(filter(step.libraries.is_math_attention, _attentions(step.graph))):
            step.apply(unfuse_attention, refused, step.options.has_torch(2, 5))

    def phrase(self, options: Options) -> str | None:
        return options.attention and f"{options.attention} attention"

    def instruction(self, value: str) -> str:
        return f"Choose the {value} backend with torch.nn.attention.sdpa_kernel."


@computed_once
def _attentions(graph: Graph) -> set[Work]:
    works = (work for action in graph.actions for work in action.works)
    return {work for work in works if isinstance(work.shape, Attention)}


def unfuse_attention(graph: Graph, refused: frozenset[Work], in_fp32: bool) -> Graph:
    draft = Draft(graph)
    saved: dict[int | None, tuple[int, ...]] = {}
    differentiated = {node.forward_id for node in graph.nodes if node.stage == "backward"}

    def dtype_of(work: Work) -> str:
        return "float32" if in_fp32 and work.dtype != "float64" else work.dtype

    @cache
    def in_pieces(action: Action) -> Action:
        works = (
            unfused(w.shape, w.dtype, dtype_of(w))
            if w in refused and isinstance(w.shape, Attention)
            else [w]
            for w in action.works
        )
        return replace(action, works=tuple(piece for pieces in works for piece in pieces))

    for at, node in enumerate(graph.nodes):
        work = next((work for work in node.action.works if work in refused), None)
        if work is None or not isinstance(shape := work.shape, Attention):
            continue
        dtype, count = dtype_of(work), shape.heads * shape.queries * shape.keys
        scores = Value(count * dtype_bytes(dtype), dtype)
        writes: tuple[int, ...]
        if shape.backward:  # it needs its own copies of the inputs, and not the output
            large = [v for v in node.reads if graph.values[v].role == "activation"][:1]
            reads, writes = (
                (*large, *saved.get(node.forward_id, ())),
                (draft.add(scores.scaled(3)),),
            )
        else:
            if node.forward_id in differentiated and node.forward_id not in saved:
                operands = shape.heads * (shape.queries + 2 * shape.keys) * shape.head_dim
                kept_bytes = scores.size_bytes + operands * dtype_bytes(dtype)
                kept_bytes += (scores.size_bytes + count) * shape.dropout
                saved[node.forward_id] = (draft.add(Value(kept_bytes, dtype)),)
            reads, writes = (
                node.reads,
                (*saved.get(node.forward_id, ()), draft.add(scores.scaled(2))),
            )
        action = in_pieces(node.action)
        draft.nodes[at] = node._replace(action=action, reads=reads, writes=node.writes + writes)
    return draft.finish()
