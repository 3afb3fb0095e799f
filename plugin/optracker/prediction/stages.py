"""A step under pipeline parallelism: the graph of each stage, and the step that they make up."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import NamedTuple

from optracker.devices import Device
from optracker.prediction.graph import CollectiveOp, Graph, Group, Node
from optracker.prediction.growth import amount
from optracker.prediction.libraries import Libraries
from optracker.prediction.mesh import Mesh
from optracker.prediction.options import Options
from optracker.prediction.passes.parallel.collectives import communicating
from optracker.prediction.passes.parallel.cutting import cut, select
from optracker.prediction.passes.parallel.parts import even_cut, parts_of
from optracker.prediction.passes.parallel.stages import check_step, schedule_of
from optracker.prediction.pipeline import rewrite_of, run_features
from optracker.prediction.simulate.modelled import KernelTime, TimedStep, time_graph
from optracker.prediction.simulate.pipeline import PipelineReplay, segments_of
from optracker.prediction.simulate.replay import Task
from optracker.prediction.simulate.rows import Row, modelled_rows
from optracker.prediction.simulate.schedules import Schedule
from optracker.prediction.simulate.stage_memory import Stage
from optracker.prediction.timing.coefficients import Coefficients
from optracker.prediction.timing.terms import Target
from optracker.trace import RunFacts, Trace
from optracker.trace.caching import computed_once

# The parts are found before the compiler fuses neighbours. What follows the cut works on a stage.
_FOUND_AFTER, _CUT_AFTER = "fused_kernels", "compile"
_NOTABLE_BYTES = 2**29


class Pipeline(NamedTuple):
    """One tracked step's stages.

    Attributes:
        blocks: Those of each stage.
        messages: What each stage but the last sends to the next, for each micro-batch.
    """

    schedule: Schedule
    blocks: list[tuple[str, ...]]
    stages: list[Stage]
    messages: tuple[CollectiveOp, ...]


def pipeline_of(trace: Trace, number: int, options: Options, libraries: Libraries) -> Pipeline:
    """The stages of the step at `number`. All steps are cut where the first is."""
    schedule, mesh = schedule_of(trace.facts, options), options.mesh
    step = rewrite_of(trace, number, options, libraries)
    run_features(step, last=_FOUND_AFTER)
    if number < len(trace.records):
        check_step(step.graph, schedule.stages)
    else:
        schedule = schedule._replace(batches=1)
    parts = parts_of(step.graph)
    run_features(step, after=_FOUND_AFTER, last=_CUT_AFTER)
    if number:
        blocks = pipeline_of(trace, 0, options, libraries).blocks
    elif not (blocks := _cuts(step.graph).get(key := (schedule.stages, libraries), [])):
        blocks = _cuts(step.graph)[key] = even_cut(step.graph, parts, *key)
    stage_of = {block: stage for stage, own in enumerate(blocks) for block in own}
    ends = _pair(mesh, 0, schedule.ranks - 1)
    graphs: dict[object, Graph] = {}
    stages = []
    for copies, names in select(parts, stage_of, schedule.stages - 1):
        if copies not in graphs:
            stage = replace(step, options=replace(options, accumulation=min(schedule.batches, 2)))
            stage.apply(cut, parts, copies, ends)
            run_features(stage, after=_CUT_AFTER)
            graphs[copies] = stage.graph
        stages.append(Stage(graphs[copies], names))
    messages = tuple(
        CollectiveOp("send", parts.sent_bytes(own[0] if own else None), _pair(mesh, at, at + 1))
        for at, own in enumerate(blocks[1:])
    )
    return Pipeline(schedule, blocks, stages, messages)


@computed_once
def _cuts(_: Graph) -> dict[tuple[int, Libraries], list[tuple[str, ...]]]:
    return {}


def _pair(mesh: Mesh, first: int, second: int) -> Group:
    """Two stages' GPUs. Between nodes, all GPUs of the stage in a node send at once."""
    spacing = mesh.data * mesh.shard * mesh.tensor
    places = [stage % mesh.pipeline * spacing for stage in (first, second)]
    if min(places) // mesh.gpus_per_node == (max(places) + spacing - 1) // mesh.gpus_per_node:
        return Group(2)
    return Group(2, 2, min(spacing, mesh.gpus_per_node))


class PipelinedStep(TimedStep):
    """A step of all stages. Its times and operations are those of a mean GPU.

    Args:
        whole: The step as one GPU would run all stages.
        modelled: That step by the model alone. The stages are scaled as `whole` is against it.
        on: What `time_graph` needs besides a step and its graph.
    """

    replay: PipelineReplay

    def __init__(
        self,
        pipeline: Pipeline,
        whole: TimedStep,
        modelled: TimedStep,
        on: tuple[Libraries, Target, Coefficients, Device],
    ) -> None:
        self.pipeline, self._whole, self._share = pipeline, whole, 1 / pipeline.schedule.ranks
        numbers: dict[Graph, int] = {}
        stages = [
            [numbers.setdefault(segment, len(numbers)) for segment in segments_of(stage.graph)]
            for stage in pipeline.stages
        ]
        sends = [Node(communicating(message), 0, "other") for message in pipeline.messages]
        messages = time_graph(
            whole.step, replace(whole.graph, nodes=sends, folds=()), *on
        ).replay.transfers
        segments = [time_graph(whole.step, segment, *on).replay for segment in numbers]
        replay = PipelineReplay(pipeline.schedule, segments, stages, messages)
        if whole is not modelled:
            host = whole.replay.host_ms / (modelled.replay.host_ms or 1)
            device = _device_ms(whole) / (_device_ms(modelled) or 1)
            replay = replay.changed(partial(_scaled, host=host, device=device))
        entries = [each._replace(runs=each.runs * self._share) for each in whole.entries]
        super().__init__(whole.step, whole.graph, replay, entries, rows=self._mean_rows)

    @property
    def operations(self) -> list[KernelTime]:
        return list(map(self._mean, self._whole.operations))

    def _mean_rows(self) -> list[Row]:
        rows = self._whole.rows() if self._whole.rows else modelled_rows(self._whole)
        return [row._replace(timed=self._mean(row.timed)) for row in rows]

    def _mean(self, timed: KernelTime) -> KernelTime:
        return KernelTime().plus(timed, self._share)._replace(launches=timed.launches)


def _device_ms(step: TimedStep) -> float:
    return sum(each.runs * each.timed.task.device_ms for each in step.entries)


def _scaled(task: Task, host: float, device: float) -> Task:
    return task._replace(host_ms=task.host_ms * host, device_ms=task.device_ms * device)


def receive_buffer_bytes(pipeline: Pipeline, facts: RunFacts) -> float:
    """The most that torch's pipelining keeps on a rank, in a buffer for each of a step's messages.

    Megatron and DeepSpeed keep none beyond the micro-batches in flight.
    """
    if facts.deepspeed or facts.gradient_dtype:
        return 0.0
    sizes = [0.0, *(message.size_bytes for message in pipeline.messages), 0.0]
    ranks, _, batches = pipeline.schedule
    return batches * max(
        sum(sizes[rank::ranks] + sizes[rank + 1 :: ranks]) for rank in range(ranks)
    )


def pipeline_notes(pipeline: Pipeline, facts: RunFacts, bubble_share: float) -> Iterator[str]:
    schedule = pipeline.schedule
    runs = [(size, len(list(same))) for size, same in groupby(map(len, pipeline.blocks))]
    sizes = ", ".join(
        f"{times} x {size}" if times > 3 else ", ".join([str(size)] * times) for size, times in runs
    )
    yield (
        f"The model is cut into {schedule.stages} stages of {sizes} blocks, as even in work as "
        "they can be. The first also has what precedes the blocks, and the last what follows them."
    )
    order = "interleaved 1F1B" if schedule.stages_per_rank > 1 else "1F1B"
    yield (
        f"The pipeline's bubble takes {bubble_share:.0%} of the step under {order} with "
        f"accumulation={schedule.batches}, and counts as exposed communication. More "
        "micro-batches shrink it."
    )
    if (buffer_bytes := receive_buffer_bytes(pipeline, facts)) >= _NOTABLE_BYTES:
        yield (
            "torch.distributed.pipelining also keeps a receive buffer for every micro-batch. Those "
            f"take up to {amount(buffer_bytes)}, which the memory leaves out."
        )
    if schedule.batches < schedule.ranks and schedule.stages_per_rank == 1:
        yield f"torch's Schedule1F1B needs accumulation={schedule.ranks} or more."
