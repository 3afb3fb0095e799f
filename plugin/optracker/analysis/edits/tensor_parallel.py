"""Tensor parallelism for a model that was not written for it: only pairs of layers are split."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from optracker.analysis.edits.change import LIGHTNING, Change
from optracker.prediction.graph import AUTOCAST
from optracker.prediction.graph.build import build_graph
from optracker.prediction.passes.linears import find_linears
from optracker.prediction.passes.parallel.pairs import Style, between_pairs, pair_styles
from optracker.trace import Trace
from optracker.trace.caching import computed_once

_BY_FEATURE = ("elementwise", "cast", "dropout")
_KEEPING_WHOLE = """\
for module in model.modules():  # clipping needs all trained weights on one mesh
    if any(w.requires_grad and not isinstance(w, DTensor) for w in module.parameters(False)):
        distribute_module(
            module,
            mesh["tensor_parallel"],
            input_fn=lambda _, inputs, mesh: DTensor.from_local(inputs[0], mesh),
            output_fn=lambda _, output, __: output.to_local(),
        )"""


class _Pairs(NamedTuple):
    """The layers that would be split.

    Attributes:
        styles: "colwise" or "rowwise", by module.
        misfit: A module whose code would go wrong on a part of the features.
        are_others_plain: Whether each other trained weight is used only by its own leaf module.
    """

    styles: dict[str, Style]
    misfit: str | None
    are_others_plain: bool


def obstacles(change: Change) -> Iterator[str]:
    new, framework = change.new, change.facts.framework
    is_lightning = framework in LIGHTNING
    if change.job.tensor_parallel > 1:
        if change.differs("tensor_parallel") and not is_lightning:
            yield "the script sets its own tensor parallelism"
        if new.replicas > 1 and change.sharder is None:
            yield "the script's tensor parallelism has no data parallelism beside it"
    if not change.splits_layers:
        return
    if new.replicas > 1 and new.strategy != "fsdp":
        yield "tensor parallelism goes only with FSDP"
    if framework is None:
        return
    pairs = _pairs(change.trace)
    if new.sequence_parallel:
        yield "these changes split the pairs of layers, and not the sequence too"
    if not change.can_split_layers:
        yield "the job's framework cannot add tensor parallelism to it"
    if pairs.misfit is not None:
        yield f"{pairs.misfit} gets a part of the features, and must take its shapes from its input"
    if change.clips and not pairs.are_others_plain:
        yield "a shared weight cannot be clipped together with split ones"


def lines(change: Change) -> Iterator[str]:
    """The statements that split the layers. They use the variables `model` and `mesh`."""
    imported = "ColwiseParallel, RowwiseParallel, parallelize_module"
    change.sheet.define("model", f"from torch.distributed.tensor.parallel import {imported}")
    styles = _pairs(change.trace).styles
    patterns = {re.sub(r"\.\d+(?=\.)", ".*", path, count=1): s for path, s in styles.items()}
    yield "splits = {"
    yield from (f'    "{path}": {style.title()}Parallel(),' for path, style in patterns.items())
    yield "}"
    yield 'parallelize_module(model, mesh["tensor_parallel"], splits)'
    if change.clips:
        imported = "DTensor, distribute_module"
        change.sheet.define("model", f"from torch.distributed.tensor import {imported}")
        yield _KEEPING_WHOLE
    change.sheet.advise("Seed all processes alike: those that share a layer must compute the same.")


@computed_once
def _pairs(trace: Trace) -> _Pairs:
    graph = build_graph(trace, trace.records[0])
    linears = find_linears(graph)
    styles = pair_styles(graph, linears)
    split = [each for each in linears if each.parameter in styles]
    inside, products = between_pairs(graph, split, styles), {at for e in split for at in e.products}
    paths = {trace.parameters[at].module: style for at, style in styles.items()}
    parents = {path.rpartition(".")[0] for path in trace.modules if path}
    misfits = [path for path in paths if trace.modules.get(path) != "Linear"]
    are_others_plain = True
    for at, node in enumerate(graph.nodes):
        if node.stage != "forward" or at in products:
            continue
        module = graph.module_of(node)
        read = (graph.values[value].parameter for value in node.reads)
        weights = [trace.parameters[p] for p in read if p is not None]
        others = [weight for weight in weights if weight.trainable and weight.module not in paths]
        are_others_plain &= all(w.module == module and module not in parents for w in others)
        if inside.isdisjoint(node.reads) or node.action.call.name in (AUTOCAST, "aten::to"):
            continue
        kinds = {work.kind for work in node.action.works}
        # An attention of transformers with a q_proj takes its number of heads from its input.
        is_known = trace.facts.transformers_models and f"{module}.q_proj" in trace.modules
        if weights or not (is_known or (kinds and kinds <= set(_BY_FEATURE))):
            misfits.append(module or "the model")
    return _Pairs(paths, next(iter(misfits), None), are_others_plain)
