"""Findings about work on all the weights: the optimizer's update, and a weight average."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from optracker.analysis import units
from optracker.analysis.findings.kernels.settings import can_run, mixed_precision
from optracker.analysis.findings.lead import Job, Lead, finding
from optracker.analysis.labels import users_line
from optracker.costs import count
from optracker.costs.arguments import FLOATS
from optracker.costs.autocast import aten
from optracker.costs.optimizers import over_tensors
from optracker.prediction.fix import Fix, Pass
from optracker.prediction.graph import Action, Draft, Graph
from optracker.trace import Call, TensorSpec, tensors_in

_FUSED_SINCE = {"Adam": (2, 0), "AdamW": (2, 0), "SGD": (2, 3)}
_AVERAGING = aten("mul mul_ add add_ sub sub_ rsub lerp lerp_ copy_ clone")
_FEWEST_AVERAGED = 4


@finding
def unfused_optimizer(job: Job) -> Iterator[Lead]:
    options, optimizers = job.step.options, job.facts.optimizers
    is_torchs = all(each.name.startswith("torch.optim.") for each in optimizers)
    if options.optimizer not in ("loop", "foreach") or not is_torchs or job.facts.deepspeed:
        return
    names = sorted({each.name.rpartition(".")[2] for each in optimizers})
    is_loop, subject = options.optimizer == "loop", units.listed(names) or "The optimizer"
    how = "one tensor at a time" if is_loop else "in several passes"
    cause = f"The update of {subject} goes over the weights {how}."
    if _can_fuse(job, names):
        cure = "Give it fused=True"
        if job.facts.framework == "transformers" and names == ["AdamW"]:
            cure = 'Set optim="adamw_torch_fused"'
        elif job.graph.has_dataflow and any(each.foreach is not None for each in optimizers):
            cure += " in place of foreach"
        fix = Fix({"optimizer": "fused"})
        if not job.graph.has_dataflow:
            fix = Fix(
                passes=(Pass(_with_fused_update, (1 if names == ["SGD"] else 2,), "optimizer"),)
            )
        yield Lead("unfused_optimizer", cause, f"{cure}.", fix)
    elif is_loop and all(each.foreach is False for each in optimizers):
        yield Lead(
            "unfused_optimizer", cause, "Give it foreach=True.", Fix({"optimizer": "foreach"})
        )


def _can_fuse(job: Job, names: list[str]) -> bool:
    options = job.step.options
    if len(names) != 1 or names[0] not in _FUSED_SINCE:
        return False
    updates = {node.action.call for node in job.graph_after().nodes if node.stage == "optimizer"}
    # An fp32 job is also told to use mixed precision, and the two must work together.
    is_wide = options.precision in ("32-true", "64-true")
    return (
        options.has_torch(*_FUSED_SINCE[names[0]])
        and all(each.dtype in FLOATS for each in job.trace.parameters if each.trainable)
        and not any(tensor.sparse for call in updates for tensor in tensors_in(call.inputs))
        and not any(note.startswith("Sparse gradients") for note in job.trace.notes)  # a dry run's
        and can_run(job, optimizer="fused")
        and (not is_wide or can_run(job, optimizer="fused", precision=mixed_precision(job)))
    )


def _with_fused_update(graph: Graph, states: int) -> Graph:
    """For a profile, where only the optimizer's range tells which kernels update the weights.

    The fused kernel takes the place of the largest, whose measured pace says most about it.
    """
    weights = [TensorSpec(each.shape, each.dtype) for each in graph.parameters if each.trainable]
    moved_bytes = {
        at: sum(work.moved_bytes for work in node.action.works)
        for at, node in enumerate(graph.nodes)
        if node.stage == "optimizer"
        and (graph.operations[node.op].user_range or "").startswith("Optimizer.step")
    }
    draft = Draft(graph)
    if weights and any(moved_bytes.values()):
        for at in moved_bytes:
            draft.nodes[at] = graph.nodes[at].emptied()
        largest = max(moved_bytes, key=moved_bytes.__getitem__)
        fused = Action(Call("fused update"), (over_tensors(weights, 3 + 2 * states),), "update")
        draft.nodes[largest] = graph.nodes[largest].doing(fused)
    return draft.finish()


class _Update(NamedTuple):
    """One tensor's part of a weight average.

    Attributes:
        result: The value that holds the new average. It is `average` after an update in place.
        nodes: The positions of its kernels, of which `mixing` is the first to use both tensors.
    """

    average: int
    weight: int
    result: int
    mixing: int
    nodes: list[int]


@finding
def unfused_average(job: Job) -> Iterator[Lead]:
    graph = job.graph_after()
    for line, updates in weight_averages(graph).items():
        tensors = sum(graph.copies_of(graph.nodes[each.mixing]) for each in updates)
        has_weights = any(graph.values[each.weight].role == "parameter" for each in updates)
        if tensors >= _FEWEST_AVERAGED and has_weights:
            ops = (graph.operations[graph.nodes[at].op] for each in updates for at in each.nodes)
            yield Lead(
                "unfused_average",
                f"A Python loop updates a weight average in {tensors:,} pieces.",
                "Use one torch._foreach_lerp_, as AveragedModel's multi_avg_fn does.",
                Fix(passes=(Pass(_with_foreach_lerp, (line,)),)),
                line,
                lines=tuple(filter(None, dict.fromkeys(map(users_line, ops)))),
            )


def weight_averages(graph: Graph) -> dict[str | None, list[_Update]]:
    """Arithmetic on two equally large tensors from before the step, which replaces one of them."""
    values = graph.values
    origins = {
        at: frozenset([at])
        for at, value in enumerate(values)
        if value.before and value.role not in ("gradient", "optimizer_state")
    }
    differentiated = {node.forward_id for node in graph.nodes if node.stage == "backward"}
    kernels: dict[frozenset[int], list[int]] = defaultdict(list)
    results: dict[frozenset[int], int] = {}
    for at, node in enumerate(graph.nodes):
        call = node.action.call
        if call.name not in _AVERAGING or node.forward_id in differentiated:
            continue
        reads = [
            v for v, spec in zip(node.reads, tensors_in(call.inputs), strict=False) if spec.shape
        ]
        if reads and all(value in origins for value in reads):
            sources = frozenset[int]().union(*map(origins.__getitem__, reads))
            kernels[sources].append(at)
            origins |= dict.fromkeys(node.writes, sources)
            origins |= {value: sources for value in node.updates if not values[value].before}
            lasting = [value for value in node.writes + node.updates if values[value].after]
            if lasting and len(sources) == 2:
                results[sources] = lasting[0]
    found = defaultdict(list)
    for pair, result in results.items():
        # A tensor that no module owns shows as an input, and is not seen to be freed.
        replaced = {v for v in pair if not values[v].after or values[v].role == "input"}
        average, weight = sorted(pair, key=lambda v: (v != result, v not in replaced))
        nodes = [*kernels[pair], *kernels[pair - {weight}], *kernels[pair - {average}]]
        is_replaced = average == result or average in replaced
        is_copy = all(graph.nodes[at].action.call.name == "aten::copy_" for at in nodes)
        if is_replaced and not is_copy and values[average].elements == values[weight].elements:
            line = users_line(graph.operations[graph.nodes[nodes[0]].op])
            found[line].append(_Update(average, weight, result, nodes[0], nodes))
    return found


def _with_foreach_lerp(graph: Graph, line: str | None) -> Graph:
    if not (updates := weight_averages(graph).get(line)):
        return graph
    draft, tensors = Draft(graph), list[TensorSpec]()
    for update in updates:
        average = graph.values[update.average]
        tensor = TensorSpec((round(average.elements),), average.dtype or "float32")
        tensors += [tensor] * graph.copies_of(graph.nodes[update.mixing])
        draft.values[update.average] = average._replace(after=True)
        for at in update.nodes:
            draft.nodes[at] = graph.nodes[at].emptied()
    names = {each.result: each.average for each in updates if each.result != each.average}
    draft.nodes = [node.renamed(names) for node in draft.nodes]
    call, last = Call("aten::_foreach_lerp_", (tuple(tensors),) * 2), updates[-1].mixing
    reads = [value for each in updates for value in (each.average, each.weight)]
    draft.before[last].append(
        graph.nodes[last].beside(Action(call, count(call), "operator"), reads)
    )
    return draft.finish()
