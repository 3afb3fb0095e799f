"""Scaling the times that a trace measured on one GPU to another.

Each operation's kernels are scaled by the model's ratio between the target, under the options
asked for, and the origin as recorded. What the model gets wrong on both cancels.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

from optracker.devices import Device
from optracker.parsing import PRECISIONS
from optracker.prediction.anchor.operations import Change, Scaler
from optracker.prediction.anchor.origin import Origin, has_shapes
from optracker.prediction.anchor.pace import find_pace
from optracker.prediction.anchor.roles import Role, trace_roles
from optracker.prediction.anchor.rows import measured_rows
from optracker.prediction.anchor.timeline import Pace, Timeline
from optracker.prediction.features import FEATURES
from optracker.prediction.graph.unfold import unfolded_operations
from optracker.prediction.options import Options
from optracker.prediction.resolving import recorded_options
from optracker.prediction.simulate.modelled import EqualNodes, KernelTime, TimedStep
from optracker.prediction.simulate.replay import Replay, Task, Transfer
from optracker.prediction.simulate.totals import Totals, step_weights
from optracker.prediction.timing.hardware import is_amd
from optracker.trace import Trace
from optracker.trace.caching import computed_once

# Half-widths of the 80% range, as logarithms. Judged from the few traces there are.
_REPEAT_SPREAD = math.log(1.03)
_WAVES_SPREAD = math.log(1.5)
_VENDOR_SPREAD = math.log(1.4)
_DESCRIBED_SPREAD = math.log(1.4)
_REORDERING = [name for name, feature in FEATURES.items() if feature.reorders]


@dataclass
class Anchored:
    """The steps on the target. Times are per step.

    Attributes:
        same_work: Whether no what-if changes what each GPU does.
        host_is_plain: Whether the host's times are scaled to a step without the profiler.
        by_waves_ms: The device time that was scaled without a cost rule.
        filled_ms: The device time that stands in for kernels that the profiler lost.
    """

    origin: Origin
    target: Device
    same_work: bool
    host_is_plain: bool
    steps: list[TimedStep] = field(default_factory=list)
    collectives_ms: float = 0.0
    by_waves_ms: float = 0.0
    filled_ms: float = 0.0

    @property
    def is_repeat(self) -> bool:
        return self.same_work and self.origin.device == self.target

    def spread(
        self, of_model: Callable[[Totals], float], totals: Totals, run_time_ms: float
    ) -> float:
        """The range's half-width, given the model's own for some shares of the step."""
        guessed = min((self.by_waves_ms + self.filled_ms) / run_time_ms, 1) if run_time_ms else 0
        if self.is_repeat:
            return math.hypot(of_model(Totals()), _REPEAT_SPREAD * (1 + guessed))
        busy = min(totals.device_ms / run_time_ms, 1) if run_time_ms else 0
        return math.hypot(
            of_model(replace(totals, unmodelled_ms={})),
            _WAVES_SPREAD * guessed * (1 if self.same_work else 1.5),
            _DESCRIBED_SPREAD * busy * self.origin.is_described,
            _VENDOR_SPREAD * busy * (is_amd(self.origin.device) != is_amd(self.target)),
        )


def anchor_steps(
    trace: Trace,
    modelled: list[TimedStep],
    as_recorded: list[TimedStep],
    origin: Origin,
    target: Device,
    options: Options,
) -> Anchored:
    """`modelled` are the steps on the target, and `as_recorded` those on the origin."""
    timelines, pace = _timelines(trace)
    recorded, host_is_plain = recorded_options(trace), bool(trace.facts.plain_step_ms)
    result = Anchored(origin, target, changes_nothing(trace, options), host_is_plain)
    change = _change(trace, origin.device, target, options)
    keeps_order = all(getattr(options, name) == getattr(recorded, name) for name in _REORDERING)
    keeps_order &= not options.passes
    shares = [weight / options.pipeline_parallel for weight in step_weights(modelled)]
    measured = zip(trace_roles(trace), timelines, shares, strict=True)
    for on_target, on_origin, (roles, timeline, share) in zip(
        modelled, as_recorded, measured, strict=True
    ):
        step = on_target.step
        scaler = Scaler(step, roles, change)
        operations = [
            scaler.scale(at, old, new, at in timeline.syncing)
            for at, (old, new) in enumerate(
                zip(on_origin.operations, on_target.operations, strict=True)
            )
        ]
        result.collectives_ms += share * scaler.collectives_ms
        result.by_waves_ms += share * scaler.by_waves_ms
        result.filled_ms += share * scaler.filled_ms
        entries = [
            EqualNodes(timed, 1, "rerun" if op.recomputed else op.phase, op)
            for op, timed in zip(step.operations, operations, strict=True)
        ]
        if keeps_order:
            tasks = timeline.tasks(scaler.kernels_ms, scaler.added, pace)
            transfers = timeline.transfers(scaler.kernels_ms) + _among(on_target, timeline.task_of)
            transfers.sort(key=lambda transfer: transfer.after)
            replay: Replay = timeline.replay(tasks, transfers)
        else:
            host_ms = sum(task.host_ms for task in timeline.tasks(scaler.kernels_ms, {}, pace))
            host = host_ms / (on_origin.replay.host_ms or 1)
            tasks = _in_modelled_order(on_target, operations, host)
            replay = Replay(tasks, on_target.replay.transfers)
        rows = partial(measured_rows, on_target, on_origin, operations, roles, scaler.kernels_ms)
        result.steps.append(TimedStep(step, on_target.graph, replay, entries, operations, rows))
    return result


def _change(trace: Trace, origin: Device, target: Device, options: Options) -> Change:
    recorded = recorded_options(trace)
    weights, autocast = PRECISIONS[recorded.precision]
    batch_ratio = (options.batch_size or 1) / (recorded.batch_size or 1)
    replaced: tuple[Role, ...] = ()
    # Without shapes there is nothing to model them from, and without gradients they are not
    # data parallelism's. Nor are shards, in a job that is known to hold replicas.
    trains = any(op.phase == "backward" for op in trace.records[0].operations)
    if options.gpus > 1 and trains and has_shapes(trace):
        replaced = (Role.REPLICAS, *([] if trace.facts.strategy == "ddp" else [Role.SHARDS]))
    samples_ratio = batch_ratio * (options.accumulation / recorded.accumulation if trains else 1)
    same_work = changes_nothing(trace, options)
    return Change(origin, target, autocast or weights, same_work, samples_ratio, replaced)


def changes_nothing(trace: Trace, options: Options) -> bool:
    """Whether each GPU does the work that was recorded."""
    recorded = recorded_options(trace)
    return (
        replace(options, gpus=1, nodes=1, strategy="ddp", tf32=None, data_wait_ms=None) == recorded
    )


def _among(step: TimedStep, task_of: list[int]) -> list[Transfer]:
    """The modelled collectives, placed among the tasks of a measured step by their operations."""
    ops = unfolded_operations(step.graph)
    return [
        transfer._replace(
            after=task_of[ops[transfer.after]], before=task_of[ops[transfer.before - 1]] + 1
        )
        for transfer in step.replay.transfers
    ]


def _in_modelled_order(step: TimedStep, anchored: list[KernelTime], host: float) -> list[Task]:
    """The modelled tasks at each operation's measured pace, for a what-if that reorders kernels."""
    left_ms = [timed.task.device_ms for timed in anchored]
    tasks = []
    ops = unfolded_operations(step.graph)
    for op, (host_ms, device_ms, syncs) in zip(ops, step.replay.tasks, strict=True):
        if modelled_ms := step.operations[op].task.device_ms:
            device_ms *= anchored[op].task.device_ms / modelled_ms
        else:
            device_ms, left_ms[op] = left_ms[op], 0.0
        tasks.append(Task(host * host_ms, device_ms, syncs))
    return tasks


@computed_once
def _timelines(trace: Trace) -> tuple[list[Timeline], Pace]:
    steps = zip(trace.records, trace_roles(trace), strict=True)
    timelines = [Timeline(step, roles, trace.facts) for step, roles in steps]
    return timelines, find_pace(trace, timelines)
