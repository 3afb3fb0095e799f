"""The what-if `pipeline_parallel`. Its stages are cut and timed in `prediction.stages`."""

from collections.abc import Callable, Hashable
from dataclasses import replace

from optracker.errors import OpTrackerError
from optracker.prediction.feature import Feature, Move, Rewrite
from optracker.prediction.graph import Graph
from optracker.prediction.graph.blocks import blocks_of
from optracker.prediction.options import Options
from optracker.prediction.passes.optimizer import replace_update
from optracker.prediction.passes.parallel.collectives import accumulates
from optracker.prediction.passes.parallel.layout import recorded_shards
from optracker.prediction.passes.parallel.parts import body_of, parts_of
from optracker.prediction.passes.parallel.sharding import Sharding, shard
from optracker.prediction.simulate.schedules import Schedule
from optracker.trace import RunFacts, Trace


class PipelineParallel(Feature):
    name = "pipeline_parallel"
    needs = "dataflow"
    reorders = True
    moves = (
        Move(1, search="common"),
        *(Move(n, f"{n} pipeline stages", "thorough", 6, frees_memory=True) for n in (2, 4, 8)),
    )

    def can_change(self, trace: Trace) -> bool:
        has_blocks = len(blocks_of(trace.parameters)) > 1
        return super().can_change(trace) and has_blocks and recorded_shards(trace) == 1

    def check_trace(self, trace: Trace, options: Options, recorded: Options) -> None:
        schedule = schedule_of(trace.facts, options)
        if recorded_shards(trace) > 1:
            raise OpTrackerError(
                "pipeline_parallel cannot cut a step that was traced with sharded weights. "
                "Track it on one process, or in a dry run."
            )
        if trace.facts.deepspeed and options.is_sharded and options.strategy != "zero1":
            raise OpTrackerError(
                f"DeepSpeed's pipelines cannot have strategy={options.strategy}. Set zero1 or ddp."
            )
        if schedule.stages_per_rank > 1 and schedule.batches % schedule.rounds:
            raise OpTrackerError(
                f"An interleaved schedule cannot divide accumulation={schedule.batches} into "
                f"{schedule.rounds} rounds. Set a multiple of pipeline_parallel={schedule.ranks}."
            )

    def instruction(self, value: int) -> str:
        if value == 1:
            return "Run the whole model on each rank, without a pipeline."
        return (
            f"Cut the model into {value} stages of whole blocks, and run each step's batches as "
            "micro-batches under Schedule1F1B of torch.distributed.pipelining. Pass "
            "return_outputs=False to its step, or the last stage keeps every output."
        )


class PipelinedRewrite(Rewrite):
    """The passes that work otherwise in a pipeline."""

    def apply(self, function: Callable[..., Graph], *arguments: Hashable) -> None:
        how = arguments[0] if arguments else None
        if function is shard and isinstance(how, Sharding) and self.options.strategy != "zero1":
            # FSDP keeps the weights and the gradients whole from the first micro-batch to the last.
            super().apply(shard, how._replace(stage=1, reduced=how.reduced or how.gathered))
            super().apply(reduce_after_backward)
        elif function is not replace_update or any(map(accumulates, self.graph.nodes)):
            super().apply(function, *arguments)  # A stage of frozen weights has no update.


def reduce_after_backward(graph: Graph) -> Graph:
    """torch's pipelining has FSDP reduce once a stage's last backward pass is through."""
    body = body_of(graph)
    late = sorted(body, key=lambda node: node.batches == "last")
    return replace(graph, nodes=late + graph.nodes[len(body) :])


def schedule_of(facts: RunFacts, options: Options) -> Schedule:
    return Schedule(options.pipeline_parallel, facts.stages_per_rank or 1, options.accumulation)


def check_step(graph: Graph, stages: int) -> None:
    """Raise `OpTrackerError` unless one micro-batch runs through a row of enough blocks."""
    parts, body = parts_of(graph), body_of(graph)
    start = next((at for at, node in enumerate(body) if node.stage == "backward"), len(body))
    if any(node.stage == "optimizer" and node.action.works for node in body[start:]):
        raise OpTrackerError(
            "pipeline_parallel needs a step that updates the weights once, after its last backward "
            "pass. This one updates them earlier too, as with several optimizers."
        )
    if parts.repeated:
        raise OpTrackerError(
            f"pipeline_parallel needs blocks that run once, in a row, and {parts.repeated} runs "
            'again after others. strategy="fsdp" divides any model.'
        )
    if len(parts.blocks) < stages:
        raise OpTrackerError(
            f"pipeline_parallel cannot cut {len(parts.blocks)} blocks into {stages} stages. Blocks "
            "are the members of a ModuleList or Sequential, and each stage needs one."
        )
