"""transformers omits a mask that hides nothing, but it cannot look at one under torch.compile."""

from dataclasses import replace
from functools import cache

from optracker.costs import Work
from optracker.costs.attention import attend
from optracker.costs.work import Attention
from optracker.prediction.graph import Action, Draft, Graph
from optracker.trace import Operation

_MASK_FILES = ("masking_utils.py", "modeling_attn_mask_utils.py")
_ATTENTION_FILE = "sdpa_attention.py"
_NOTE = (
    "Compiled whole, transformers passes attention a mask, which makes it slower. "
    "compile=blocks avoids that."
)


def file_and_line(op: Operation) -> str:
    return (op.source or "").replace("\\", "/").rpartition("/")[2]


def checks_mask(op: Operation) -> bool:
    return file_and_line(op).startswith(_MASK_FILES)


def pass_masks(graph: Graph, scope: set[int | None], always: bool) -> Graph:
    """Give attention a mask, if the code that makes one is compiled.

    Args:
        always: Whether a language model makes one although it has nothing to check, as it does
            before torch 2.13.
    """
    forward = [n for n in graph.nodes if n.stage == "forward" and n.forward_id in scope]
    attending = {
        node.forward_id
        for node in forward
        if any(map(_lacks_mask, node.action.works))
        and file_and_line(graph.operations[node.op]).startswith(_ATTENTION_FILE)
    }
    checks = {n.op for n in forward if n.action.syncs and checks_mask(graph.operations[n.op])}
    has_tokens = any(node.action.call.name == "aten::embedding" for node in forward)
    if not (attending and (checks or (always and has_tokens))):
        return graph

    @cache
    def masked(action: Action) -> Action:
        return replace(action, works=tuple(_masked(work, bool(checks)) for work in action.works))

    draft = Draft(graph)
    for at, node in enumerate(graph.nodes):
        if node.op in checks:
            draft.nodes[at] = node.emptied()
        elif node.forward_id in attending and any(map(_lacks_mask, node.action.works)):
            draft.nodes[at] = node.doing(masked(node.action))
    # Without a check in the trace, it depends on the version of transformers whether it makes one.
    return draft.finish(_NOTE, doubt=0 if checks else 0.25)


def _lacks_mask(work: Work) -> bool:
    return isinstance(work.shape, Attention) and not work.shape.masked


def _masked(work: Work, has_values: bool) -> Work:
    """The keys and values are repeated for each head, and no tile of the scores is skipped.

    A mask that is true everywhere is one column, expanded. Only the math backend takes that.
    """
    if not isinstance(shape := work.shape, Attention) or shape.masked:
        return work
    contiguous = shape.contiguous and (shape.causal or has_values)
    shape = shape._replace(masked=True, causal=False, kv_heads=shape.heads, contiguous=contiguous)
    return attend(shape, work.dtype)
