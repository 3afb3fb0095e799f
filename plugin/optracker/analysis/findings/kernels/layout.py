"""Convolutions whose tensors cuDNN must copy to another layout and back."""

from collections.abc import Iterator

from optracker.analysis.findings.lead import Job, Lead, finding
from optracker.analysis.labels import users_line
from optracker.prediction.fix import Fix
from optracker.prediction.passes.channels_last import convolves, failing_views


@finding
def channels_last(job: Job) -> Iterator[Lead]:
    options = job.step.options
    if options.channels_last or options.is_sharded:  # FSDP needs contiguous weights
        return
    graph = job.graph_after()
    operations = [graph.operations[node.op] for node in graph.nodes if convolves(node)]
    # `Module.to` raises an error if a model has weights of both four and five dimensions.
    ranks = {len(parameter.shape) for parameter in graph.parameters} & {4, 5}
    if not operations or len(ranks) != 1 or failing_views(graph):
        return
    name = "channels_last" if ranks == {4} else "channels_last_3d"
    yield Lead(
        "channels_last",
        "The convolutions are not channels-last, which this GPU runs faster.",
        f"Call model.to(memory_format=torch.{name}).",
        Fix({"channels_last": True}),
        lines=tuple(dict.fromkeys(filter(None, map(users_line, operations)))),
    )
