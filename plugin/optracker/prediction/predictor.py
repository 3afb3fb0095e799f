"""`predict`: from a trace to its graphs, and from those to time and memory."""

import math
import os
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from optracker.declarations import takes
from optracker.devices import Device, get_device
from optracker.devices.machines import in_usual_machine
from optracker.devices.offers import instance_of
from optracker.errors import OpTrackerError
from optracker.parsing import PRECISIONS
from optracker.prediction import notes, uncertainty
from optracker.prediction.anchor.notes import anchored_notes, unanchored_notes, unanchored_spread
from optracker.prediction.anchor.origin import find_origin
from optracker.prediction.anchor.scaling import Anchored, anchor_steps
from optracker.prediction.bound import bound_by, was_always_busy
from optracker.prediction.data import Crowding, loading
from optracker.prediction.fix import Fix
from optracker.prediction.growth import Kept, growth_notes, kept_on_target
from optracker.prediction.host_side import HostSide
from optracker.prediction.host_work import HostWork, uncarried_ms, waiting_for_ranks_ms
from optracker.prediction.libraries import libraries_of
from optracker.prediction.options import Options
from optracker.prediction.peaks import Peaks
from optracker.prediction.pipeline import folded_graphs, graph_of
from optracker.prediction.resolving import (
    check_options,
    job_layout,
    recorded_options,
    resolve_options,
)
from optracker.prediction.result import Prediction
from optracker.prediction.run_length import RunLength
from optracker.prediction.simulate.modelled import TimedStep, launches, time_graph
from optracker.prediction.simulate.totals import (
    Totals,
    add_up,
    list_operations,
    tokens_per_batch,
    weighted_mean,
)
from optracker.prediction.stages import (
    PipelinedStep,
    pipeline_notes,
    pipeline_of,
)
from optracker.prediction.step_time import StepTime
from optracker.prediction.timing import coefficients
from optracker.prediction.timing.coefficients import Coefficients
from optracker.prediction.timing.evidence import host_spreads
from optracker.prediction.timing.hardware import peak_tflops
from optracker.prediction.timing.host import Launch
from optracker.prediction.timing.terms import target_of
from optracker.prediction.unmodelled import may_lower_memory, may_raise_memory, unmodelled_settings
from optracker.trace import RunFacts, Trace
from optracker.trace.collector import collector_paused
from optracker.what_ifs import WHAT_IFS, WhatIfs


@takes(WHAT_IFS)
def predict(
    trace: Trace,
    device: str | os.PathLike[str] | Device,
    *,
    anchor: bool = True,
    **what_ifs: Any,
) -> Prediction:
    """Predict one iteration of `trace` on `device`.

    Example:
        >>> predict(trace, "H100", precision="bf16-mixed", batch_size=64, gpus=8, strategy="fsdp")

    Args:
        device: A name from the catalogue, the path of a device file, or a `Device`.
        anchor: Whether to scale the times that the trace measured on a GPU, if it has any.
        what_ifs: As docs/what-ifs.md lists them. One left at None is as the job has it.

    Raises:
        OpTrackerError: For an unknown GPU, or a what-if that is wrong or that the GPU or the trace
            cannot have.
    """
    if not isinstance(trace, Trace):
        raise OpTrackerError(
            f"predict takes a Trace, not {type(trace).__name__}. load_trace(path) reads one."
        )
    if not trace.records:
        raise OpTrackerError("The trace has no steps to predict. Track at least one.")
    return predict_fixed(trace, get_device(device), Fix(), anchor, what_ifs)


def predict_fixed(
    trace: Trace, gpu: Device, fix: Fix, anchor: bool, what_ifs: Mapping[str, Any]
) -> Prediction:
    """Predict the job as it would be after a fix."""
    asked = WhatIfs(**{**what_ifs, **fix.what_ifs}).what_ifs
    asked |= job_layout(trace.facts, asked)
    if instance_of(gpu):
        asked.setdefault("nodes", math.ceil(asked["gpus"] / gpu.gpus_per_node))
    check_options(gpu, **asked)
    options, remarks = resolve_options(trace, **asked), []
    if "bf16" in options.precision and "bfloat16" not in gpu.peak_tflops:
        options = replace(options, precision=options.precision.replace("bf16", "16"))
        remarks.append(f"{gpu.name} has no bf16, so it is predicted in {options.precision}.")
    check_options(gpu, fp8=options.fp8, quantize=options.quantize)  # the job's own too
    options, facts = replace(options, passes=fix.passes), fix.measured(trace.facts)
    with collector_paused():
        return _Predictor(trace, facts, gpu, options, coefficients.current()).predict(
            anchor, remarks
        )


def launches_of(trace: Trace, device: Device, **what_ifs: Any) -> list[tuple[int, Launch]]:
    """What the host launches in the trace's first step, each with its operation's position."""
    options = resolve_options(trace, **what_ifs)
    libraries = libraries_of(trace, device, options)
    return list(launches(graph_of(trace, 0, options, libraries), libraries))


class _Predictor:
    """`measured` gives the loader, the host work and the growth, which a fix may have changed."""

    def __init__(
        self, trace: Trace, measured: RunFacts, gpu: Device, options: Options, fitted: Coefficients
    ) -> None:
        self._trace, self._options, self._fitted = trace, options, fitted
        self._measured = measured
        # Kernels are timed on the bare GPU, so that all its machines share their times.
        self._machine, self._gpu = gpu, in_usual_machine(gpu)
        recorded = recorded_options(trace)
        self._batches = (
            (options.batch_size or 1) / (recorded.batch_size or 1) * options.accumulation
        )
        self._tokens_ratio = self._batches
        if options.sequence_length and recorded.sequence_length:
            self._tokens_ratio *= options.sequence_length / recorded.sequence_length
        samples_ratio = self._batches / recorded.accumulation
        batches_ratio = options.accumulation / recorded.accumulation
        work = HostWork.of(measured, batches_ratio, samples_ratio)
        late_ms = waiting_for_ranks_ms(trace, measured, options)
        self._work = work._replace(time_ms=work.time_ms + late_ms, most_ms=work.most_ms + late_ms)
        alone = loading(measured, options.data_wait_ms, samples_ratio)
        workers = (measured.loader_workers or 0) if alone.slowest_ms else 0
        self._crowding = Crowding(workers * options.gpus_per_node, gpu)
        self._loading = alone.crowded(self._crowding.slowdown)
        self._knows_host = bool(gpu.calibration and gpu.calibration.layer_launch_us)

    def predict(self, anchor: bool, remarks: list[str]) -> Prediction:
        trace, gpu, options = self._trace, self._gpu, self._options
        steps = self._timed(gpu, options)
        origin = find_origin(trace, gpu, asked=anchor)
        anchored = None
        if origin:
            as_recorded = self._timed(origin.device, recorded_options(trace))
            anchored = anchor_steps(trace, steps, as_recorded, origin, gpu, options)
        modelled = steps
        steps = anchored.steps if anchored else steps
        if options.pipeline_parallel > 1:
            steps = self._pipelined(steps, modelled)
            modelled = self._pipelined(modelled, modelled) if anchored else steps
        time, mean = StepTime(steps, self._work, self._loading), partial(weighted_mean, steps)
        bubble_ms = mean(
            [s.replay.bubble_ms if isinstance(s, PipelinedStep) else 0.0 for s in steps]
        )

        totals, run_time_ms = add_up(steps), time.ms()
        loaded_ms = time.ms("host_work") if self._work.time_ms else run_time_ms
        fed_step_ms = time.ms("data", work=HostWork()) if any(self._loading) else loaded_ms
        communicates = any(step.replay.transfers for step in steps)
        exposed_ms = run_time_ms - time.ms("communication") if communicates else 0.0
        computing_ms = totals.device_ms - (anchored.collectives_ms if anchored else 0.0)
        idle_ms = max(run_time_ms - exposed_ms - bubble_ms - computing_ms, 0.0)
        data_wait_ms = max(self._loading.wait_ms, loaded_ms - fed_step_ms)
        # The bubble is the other stages' work, so it is as unsure as theirs.
        busy_ms = run_time_ms - bubble_ms
        log_ratio = self._spread(steps, anchored, totals, busy_ms, exposed_ms)
        exposed_ms += bubble_ms
        by_hosts_ms = self._by_hosts_ms(time, anchored, idle_ms)
        by_links_ms = time.by_links_ms(self._machine) if communicates else ()
        low_ms, high_ms = uncertainty.range_ms(run_time_ms, log_ratio, by_links_ms, by_hosts_ms)
        high_ms = max(high_ms, self._loading.slowest_ms)
        if self._work.most_ms:
            is_same_host = anchored is not None and anchored.is_repeat
            of_hosts = 0.0 if is_same_host else max(host_spreads(self._fitted, is_known=False))
            least_ms, most_ms = time.by_host_work_ms(of_hosts)
            below_ms, above_ms = run_time_ms - least_ms, most_ms - run_time_ms
            low_ms = max(run_time_ms - math.hypot(run_time_ms - low_ms, below_ms), low_ms / 100)
            high_ms = run_time_ms + math.hypot(high_ms - run_time_ms, above_ms)
        if options.ranks > 1 and trace.ran_on_gpu:  # Modelled collectives wait for no slow rank.
            high_ms += uncarried_ms(self._measured)
        if anchored and not anchored.host_is_plain:
            # The profiler can slow a host fivefold. The model's host is not slowed.
            host_ms = mean([step.replay.host_ms for step in modelled])
            low_ms = min(low_ms, max(time.ms("host"), host_ms / math.exp(log_ratio)))

        kept = self._kept(modelled)
        remarks = [*growth_notes(kept), *remarks]
        kept = tuple(each for each in kept if not each.recorded.on_host)
        remarks += dict.fromkeys(note for step in steps for note in step.graph.notes)
        remarks += (
            anchored_notes(trace, anchored, options)
            if anchored
            else unanchored_notes(trace, asked=anchor)
        )
        if isinstance(steps[0], PipelinedStep):
            remarks += pipeline_notes(
                steps[0].pipeline, trace.facts, bubble_ms / (run_time_ms or 1)
            )
        remarks += notes.of_job(trace, self._machine, options)
        remarks += [*self._crowding.notes(), *self._loading.notes(run_time_ms)]
        if not (anchored and anchored.is_repeat):
            remarks += uncertainty.evidence_notes(totals, run_time_ms)
            saved_ms = run_time_ms - min(by_hosts_ms)
            if uncertainty.is_notable(saved_ms, run_time_ms) and not self._knows_host:
                remarks.append(uncertainty.HOST_NOTE)
        was_busy = anchored is not None and anchored.is_repeat and was_always_busy(trace.facts)
        tokens = list(map(tokens_per_batch, folded_graphs(trace)[: len(steps)]))
        samples = options.batch_size and options.batch_size * options.accumulation * options.ranks
        unmodelled = unmodelled_settings(trace, options)
        validation = partial(self._timed, gpu, options, validation=True)
        peaks = Peaks(trace, gpu, options, steps, validation, kept)
        bound = bound_by(
            totals, self._work.time_ms, run_time_ms, data_wait_ms, exposed_ms, idle_ms, was_busy
        )
        communication_ms = bubble_ms + mean(
            [sum(each.duration_ms for each in step.replay.transfers) for step in steps]
        )
        side = HostSide.of(steps, self._machine, options)
        if side.exposed_ms:  # The replay counts the waits for all transfers as communication.
            low_ms, high_ms = side.widened(low_ms, run_time_ms, high_ms)
            remarks = [*side.notes(self._machine, options), *remarks]
            exposed_ms = min(max(exposed_ms - side.exposed_ms, 0.0), communication_ms)
            if bound == "communication" and side.exposed_ms > exposed_ms:
                bound = "offload"
        return Prediction(
            device=self._machine,
            options=options,
            run_time_ms=run_time_ms,
            low_ms=low_ms,
            high_ms=high_ms,
            fed_step_ms=fed_step_ms,
            samples_per_step=samples,
            tokens_per_step=mean(tokens) * self._tokens_ratio * options.ranks or None,
            device_time_ms=totals.device_ms,
            host_time_ms=totals.host_ms,
            data_wait_ms=data_wait_ms,
            host_work_ms=self._work.time_ms,
            communication_ms=communication_ms,
            exposed_communication_ms=exposed_ms,
            exposed_offload_ms=side.exposed_ms,
            host_memory_bytes=side.memory_bytes,
            bound_by=bound,
            phase_ms=dict(totals.phase_ms),
            model_flops=sum(totals.product_flops.values()),
            peak_tflops=self._peak_tflops(totals),
            unmodelled_ms=dict(totals.unmodelled_ms),
            fp32_ms=dict(totals.fp32_ms),
            syncs=dict(totals.syncs),
            anchored=anchored is not None,
            notes=tuple(remarks),
            may_need_less=tuple(filter(may_lower_memory, unmodelled)),
            may_need_more=(*filter(may_raise_memory, unmodelled), *peaks.doubts()),
            run_time_without_ms=time.ms,
            kept=kept,
            timed_steps=steps,
            length=RunLength.of(trace.facts, None),
            _list_operations=partial(list_operations, steps, trace.listing),
            _count_memory=peaks.memory,
            _time_validation=self._validation_batch_ms,
        )

    def _timed(self, gpu: Device, options: Options, validation: bool = False) -> list[TimedStep]:
        trace = self._trace
        libraries, target = libraries_of(trace, gpu, options), target_of(gpu, options.torch_version)
        numbered = (
            enumerate(trace.validation, len(trace.records))
            if validation
            else enumerate(trace.records)
        )
        graphs = ((step, graph_of(trace, number, options, libraries)) for number, step in numbered)
        return [
            time_graph(step, graph, libraries, target, self._fitted, self._machine)
            for step, graph in graphs
        ]

    def _pipelined(self, whole: list[TimedStep], modelled: list[TimedStep]) -> list[TimedStep]:
        trace, options = self._trace, self._options
        libraries = libraries_of(trace, self._gpu, options)
        on = libraries, target_of(self._gpu, options.torch_version), self._fitted, self._machine
        return [
            PipelinedStep(pipeline_of(trace, number, options, libraries), each, by_model, on)
            for number, (each, by_model) in enumerate(zip(whole, modelled, strict=True))
        ]

    def _by_hosts_ms(
        self, time: StepTime, anchored: Anchored | None, idle_ms: float
    ) -> list[float]:
        """The step behind a fast host, and behind a slow one, which may starve a busy GPU."""
        faster, slower = host_spreads(self._fitted, self._knows_host)
        logs = [-faster, slower] if idle_ms else [slower]
        if anchored and anchored.is_repeat:  # This very host was measured, if under the profiler.
            logs = [] if anchored.host_is_plain else [-faster]
        return [time.ms(host_slowdown=math.exp(log)) for log in logs]

    def _validation_batch_ms(self) -> float | None:
        steps = self._timed(self._gpu, self._options, validation=True)
        return weighted_mean(steps, (step.replay.time_ms() for step in steps)) if steps else None

    def _kept(self, steps: list[TimedStep]) -> tuple[Kept, ...]:
        trace, options = self._trace, self._options
        if not trace.facts.growth:
            return ()
        changed = [step.graph for step in (*steps, *self._timed(self._gpu, options, True))]
        graphs = zip(folded_graphs(trace), changed, strict=True)
        kept = kept_on_target(trace, options, recorded_options(trace), graphs)
        return tuple(each for each in kept if each.recorded in (self._measured.growth or ()))

    def _peak_tflops(self, totals: Totals) -> float:
        """The peak of the precision asked for, unless most products run in a faster one."""
        weights, autocast = PRECISIONS[self._options.precision]
        flops = {dtype: n for dtype, n in totals.product_flops.items() if "8" not in dtype}
        formats = (autocast or weights, max(flops, key=flops.__getitem__, default=weights))
        return max(peak_tflops(self._gpu, dtype) for dtype in formats)

    def _spread(
        self,
        steps: list[TimedStep],
        anchored: Anchored | None,
        totals: Totals,
        run_time_ms: float,
        exposed_ms: float,
    ) -> float:
        if not run_time_ms:
            return 0.0
        options = self._options
        splits_model = options.gpus > options.ranks or options.expert_parallel > 1
        of_model = partial(
            uncertainty.spread,
            splits_model=splits_model,
            run_time_ms=run_time_ms,
            exposed_ms=exposed_ms,
        )
        return math.hypot(
            anchored.spread(of_model, totals, run_time_ms)
            if anchored
            else of_model(totals) + unanchored_spread(self._trace),
            max(step.graph.doubt for step in steps),
            uncertainty.UNMODELLED_SETTING_SPREAD * bool(unmodelled_settings(self._trace, options)),
        )
