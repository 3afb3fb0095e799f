"""What DeepSpeed keeps in memory. Its kernels and collectives are taken to be those of FSDP."""

from optracker.costs.arguments import FLOATS
from optracker.prediction.graph import NOTHING, UNKNOWN, Draft, Graph, Value
from optracker.prediction.passes.parallel.collectives import is_trained, model_passes
from optracker.trace import dtype_bytes

_MASTER_BYTES = 4


def hold_as_deepspeed(graph: Graph, stage: int, shards: int, dtype: str) -> Graph:
    """Replace the buffers of DDP or FSDP with DeepSpeed's.

    Args:
        graph: Divided among the `shards`, and with its trained weights in fp32.
        stage: ZeRO's, or 0.
        dtype: That of the model's weights and gradients.
    """
    draft, sizes, element_bytes = Draft(graph), graph.facts.deepspeed, dtype_bytes(dtype)
    if sizes is None or (stage == 0 and element_bytes >= _MASTER_BYTES):
        return graph
    weights = [value for value in graph.values if value.role == "parameter"]
    weights = [w.in_dtype(dtype) if is_trained(graph, w) else w for w in weights]
    trained_elements = sum(w.elements * w.copies for w in weights if is_trained(graph, w))
    for at, value in enumerate(graph.values):
        if is_trained(graph, value):
            draft.values[at] = value._replace(role="optimizer_state")
        elif value.role in ("parameter", "communication"):
            draft.values[at] = value.scaled(0)
        elif value.role == "gradient" and value.dtype in FLOATS:
            draft.values[at] = value.in_dtype(dtype).scaled(stage < 3)._replace(stream="compute")

    # The model's own weights stay whole before the third stage.
    wholes = [w.scaled(max(shards / w.expert_gpus, 1)) for w in weights]
    largest_bytes = max((weight.size_bytes for weight in wholes), default=0)
    whole_bytes = sum(weight.size_bytes * weight.copies for weight in wholes)
    for weight in weights if stage == 3 else wholes:
        draft.add(weight._replace(role="buffer", before=True, after=True))

    def keep(size_bytes: float, role: str) -> None:
        draft.add(Value(size_bytes, role=role, before=True, after=True))

    bucket_bytes = sizes.bucket_elements * dtype_bytes(graph.facts.reduce_dtype or dtype)
    passes = model_passes(graph)
    if stage == 3:
        keep(trained_elements * element_bytes, "gradient")
        keep(bucket_bytes, "communication")
        live_bytes = max(sizes.live_elements * element_bytes, largest_bytes)
        for each in passes:
            _hold(draft, each.positions, min(live_bytes, whole_bytes))
    for each in (each for each in passes if each.backward and stage):
        buckets = 0 if stage == 3 else 2 if sizes.overlaps else 1
        # A weight's whole gradient is made before it goes into a bucket.
        _hold(draft, each.positions, buckets * bucket_bytes + largest_bytes * (stage > 1))
    at_once = min(sizes.sub_group_elements, trained_elements) if stage == 3 else trained_elements
    # The first two stages gather their part of the gradients, and then flatten it.
    copies = (2 if stage in (1, 2) else 1) if element_bytes < _MASTER_BYTES else 0
    share = at_once / (trained_elements or 1)
    _update_in_fp32(draft, share, copies * at_once * element_bytes, at_once * _MASTER_BYTES)
    return draft.finish()


def _hold(draft: Draft, span: range, size_bytes: float) -> None:
    held = draft.add(Value(size_bytes, role="communication"))
    draft.before[span[0]].append(draft.nodes[span[0]].beside(NOTHING, (), [held]))
    draft.after[span[-1]].append(draft.nodes[span[-1]].beside(NOTHING, [held]))


def _update_in_fp32(draft: Draft, share: float, flat_bytes: float, cast_bytes: float) -> None:
    """The update works on `share` of the weights at once. It casts their gradients first."""
    nodes, values = draft.nodes, draft.values
    end = max((at for at, node in enumerate(nodes) if node.stage == "backward"), default=len(nodes))
    update = [at for at in range(end, len(nodes)) if nodes[at].stage == "optimizer"]
    if not update:
        return
    first, last = update[0], update[-1]
    gradients = {
        at for node in nodes[:first] for at in node.writes if values[at].role == "gradient"
    }
    for at in gradients:
        values[at] = values[at]._replace(after=False)
    for at in {at for position in update for at in nodes[position].writes if not values[at].after}:
        values[at] = values[at].scaled(share)
    freed = dict.fromkeys(gradients, UNKNOWN)
    nodes[first:] = [node.renamed(freed) for node in nodes[first:]]
    flat, cast = (draft.add(Value(size, role="gradient")) for size in (flat_bytes, cast_bytes))
    draft.before[first].append(nodes[first].beside(NOTHING, gradients))
    draft.before[first].append(nodes[first].beside(NOTHING, (), [flat, cast]))
    draft.after[last].append(nodes[last].beside(NOTHING, [cast]))
