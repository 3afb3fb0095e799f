"""Record steps and gather them into a trace: the engine of the tracker, callback and dry run."""

import math
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import torch

from optracker.capture import clock, inspection
from optracker.capture.backend import backend_of
from optracker.capture.build.builder import CallTable, build_step, with_metrics
from optracker.capture.build.kernels import Activity, DeviceEvent, RuntimeCall, attach_kernels
from optracker.capture.events import Recording
from optracker.capture.growth.review import GrowthFinder
from optracker.capture.growth.watchlist import Watchlist
from optracker.capture.inventory import Inventory
from optracker.capture.live.context import Context
from optracker.capture.live.kineto_device import device_activity, is_hosts, without_repeated_syncs
from optracker.capture.live.lifetimes import inferred_allocations
from optracker.capture.live.mps import split_whole_kernels
from optracker.capture.live.profiler import Profiler, profiler_is_running, spans_of
from optracker.capture.live.reader import Reader
from optracker.capture.live.recorder import Recorder, StorageLog
from optracker.capture.live.retiming import BuiltSteps, Outline, without_pauses
from optracker.capture.live.stalls import LineUses
from optracker.capture.observers import Observer, ObserverStack
from optracker.errors import OpTrackerError, warn
from optracker.trace import Listing, Phase, RunFacts, Step, Trace
from optracker.trace.collector import collector_paused

__all__ = ["Session", "profiler_is_running"]

MAX_OPERATIONS = 100_000
"""In one live step. See docs/overhead.md for the memory that each takes."""
MAX_KEPT_OPERATIONS = 500_000

_INEXACT_LINES = (
    "Source lines are those of module calls, not of operators: a debugger or a coverage tool was "
    "following the step, or it ran too many lines of Python."
)
_COMPILED = "torch.compile compiled during a tracked step, whose time includes that."
_INFERRED = "The device did not report its allocations, so memory is worked out from what was read."
_GRAPHED = (
    "The step replays CUDA graphs, which show no allocations. Its memory is all that the allocator "
    "had reserved, and is unknown under what-ifs."
)
_UNTIMED = "The step ran on a device whose kernels were not recorded, so operations have no times."


class Session:
    """The steps that were tracked of one model.

    Args:
        max_steps: How many steps to keep. The oldest make room.
        storages: Makes the session a dry one, which has no times.
        reuse: Whether a step with the calls and shapes of an earlier one takes its structure, and
            so its scalar arguments, from that. It is several times as fast as building it.

    Attributes:
        line_uses: What each of the user's lines did with its time in the live steps.
        has_compiled: Whether torch.compile was at work in the latest training step.
        growth: What the tracked steps have left behind. The loop's follower tells them the time.
        validation_length: The most validation batches that have come in a row.
    """

    def __init__(
        self,
        model: torch.nn.Module | None,
        *,
        listing: Listing = Listing(),  # noqa: B008 (it is frozen)
        observers: Iterable[Observer] = (),
        max_steps: int | None = None,
        storages: StorageLog | None = None,
        reuse: bool = False,
    ) -> None:
        self.listing = listing
        self.observers = ObserverStack(observers)
        self.steps: list[Step] = []
        self.validation: list[Step] = []
        self.notes: list[str] = []
        self.line_uses = LineUses()
        self.has_compiled = False
        self.model = model
        self._max_steps = max_steps
        self._storages = storages
        self._inventory = (
            Inventory(storages.address, storages.device_type) if storages else Inventory()
        )
        self.growth = GrowthFinder(self._inventory.address_of, is_dry=storages is not None)
        self.validation_length = 0
        self._graphed: dict[str, int] = {}
        self._calls: CallTable = {}
        self._modules: dict[str, str] = {}
        self._facts: dict[str, Any] = {}
        self._recorder: Recorder | None = None
        self._index = 0
        self._compiled_in: set[int] = set()
        self._repeats = BuiltSteps() if reuse else None
        self._device: torch.device | None = None
        self._peak_gpu_bytes = 0
        self._on_gpu = self._validating = self._dropped = False
        self._hints: list[tuple[int, Phase]] = []

    @property
    def active(self) -> bool:
        return self._recorder is not None

    @property
    def _watchlist(self) -> Watchlist:
        return self.growth.validation if self._validating else self.growth.training

    def start(self, index: int, *, validating: bool = False) -> None:
        """Begin a training step or, if `validating`, a batch that goes to `validation`."""
        if self.active:
            raise OpTrackerError("A step is being tracked already. Stop it before the next.")
        if profiler_is_running():
            raise OpTrackerError("Another profiler is running, and PyTorch allows only one.")
        modules = {} if self.model is None else dict(self.model.named_modules())
        self._modules |= {name: type(module).__name__ for name, module in modules.items()}
        self._index, self._hints, self._on_gpu = index, [], self._may_use_gpu()
        is_live = self._storages is None
        self._device = inspection.accelerator_of(self.model) if is_live else None
        self._validating, self.has_compiled = validating, False
        self._watchlist.now = index
        clock.align(spans_of)
        context = Context(
            {id(module): name for name, module in modules.items()},
            self._autocast_device(),
            lambda optimizer: self._inventory.see_gradients(optimizer, self.model),
            self._step_aside,
            MAX_OPERATIONS if is_live else math.inf,
        )
        self._recorder = Recorder(
            context, lambda: Profiler(gpu=self._on_gpu, memory=is_live, device=self._device)
        )
        try:
            self._inventory.look(self.model, watch=True)
            self._recorder.resume()
        except BaseException:
            self.discard()
            raise

    def stop(self) -> Step | None:
        """The step, or None if it had been discarded."""
        recorder = self._recorder
        if recorder is None:
            return None
        try:
            recorder.pause()
            with collector_paused():
                step = self._build(recorder)
        finally:
            self.discard()
        self._watchlist.now += 1
        if self._validating:
            self.validation.append(step)
        else:
            self._keep(step)
            self.observers.replay(step)
        return step

    def discard(self) -> None:
        """Remove all that is installed, and forget the current step. Safe at any time."""
        recorder, self._recorder = self._recorder, None
        self._inventory.take_sightings()
        if recorder is not None:
            recorder.close()

    def pause(self) -> None:
        if self._recorder is not None:
            self._recorder.pause()

    def mute(self) -> None:
        """Ignore the loader's work until `resume`. Unlike `pause`, this waits for no GPU."""
        if self._recorder is not None:
            self._recorder.mute()

    def resume(self) -> None:
        if self._recorder is not None:
            self._recorder.resume()

    def hint(self, phase: Phase | None) -> None:
        """Say that a phase begins. Calls that surely belong to another one keep theirs."""
        if self.active and phase is not None:
            self._hints.append((clock.now_ns(), phase))

    def note_batch(self, batch: Any) -> None:
        if self.active:
            self._inventory.see_batch(batch)

    def note_gradients(self, optimizer: torch.optim.Optimizer) -> None:
        """Sight the gradients of an optimizer whose `step` is never called."""
        if self.active:
            self._inventory.see_gradients(optimizer, self.model)

    @property
    def context(self) -> Context:
        assert self._recorder is not None
        return self._recorder.context

    def note_optimizers(self, optimizers: Iterable[torch.optim.Optimizer]) -> None:
        for optimizer in optimizers:
            self._inventory.add_optimizer(optimizer)

    def trace(self, **facts: Any) -> Trace:
        """The steps so far. `facts` add to and beat those that were detected."""
        if not self.steps:
            raise OpTrackerError("No step has been tracked yet.")
        parameters = tuple(self._inventory.parameters)
        detected = {
            "origin": "live" if self._storages is None else "dry",
            "optimizers": tuple(self._inventory.optimizers),
            "precision": inspection.precision_of(self.steps, parameters),
            **inspection.model_facts(self.model),
            **self._facts,
            "peak_allocated_bytes": self._peak_gpu_bytes or None,
            **self._graphed,
        }
        notes = list(self.notes)
        if self._compiled_in.intersection(step.index for step in self.steps):
            notes.append(_COMPILED)
        if self._dropped:
            notes.append(f"Only the last {len(self.steps)} tracked steps are kept.")
        return Trace(
            tuple(self.steps),
            RunFacts(**detected | facts),
            parameters,
            dict(self._modules),
            self.listing,
            tuple(notes),
            tuple(self.validation),
        )

    def _may_use_gpu(self) -> bool:
        if self._storages is not None or not torch.cuda.is_available():
            return False
        return self.model is None or torch.cuda.is_initialized()

    def _autocast_device(self) -> str:
        weight = None if self.model is None else next(self.model.parameters(), None)
        if self._storages is not None:
            return "cuda"
        if weight is not None and torch.amp.is_autocast_available(weight.device.type):
            return weight.device.type
        return "cuda" if self._on_gpu and torch.cuda.is_initialized() else "cpu"

    def _step_aside(self, reason: str) -> None:
        self.discard()
        what = "A validation batch" if self._validating else f"Step {self._index}"
        warn(f"{what} is not tracked: {reason}")

    def _build(self, recorder: Recorder) -> Step:
        zero_ns = recorder.stretches_ns[0][0]
        if self._repeats is None or self.observers:
            step = self._build_anew(recorder)
        else:
            outline = self._outline(recorder)
            if (found := self._repeats.find(outline, self._index)) is None:
                self._repeats.remember(outline, found := self._build_anew(recorder))
            step = found
        step = self._with_device_times(step, recorder)
        if len(recorder.stretches_ns) > 1:
            gaps = ((before[1], after[0]) for before, after in pairwise(recorder.stretches_ns))
            step = without_pauses(
                step, [((a - zero_ns) / 1e3, (b - zero_ns) / 1e3) for a, b in gaps]
            )
        return with_metrics(step, self.listing)

    def _outline(self, recorder: Recorder) -> Outline:
        events = [event for results in recorder.results for event in results.events()]
        moments_ns = [ns for span in recorder.stretches_ns + recorder.muted_ns for ns in span]
        hosts = list(filter(is_hosts, events)) if self._on_gpu else events
        return Outline.of(hosts, moments_ns, recorder.context.course)

    def _build_anew(self, recorder: Recorder) -> Step:
        self._inventory.look(self.model, watch=False)
        context, stretches_ns, log = recorder.context, recorder.stretches_ns, self._storages
        reader = Reader(log.resolve if log else None, self._device.type if self._device else "cpu")
        for results in recorder.results:
            reader.read(results)
        for event in reader.events:
            context.annotate(event)
        reader.leave_to_loader(recorder.muted_ns)
        if log is None and not reader.compiled:
            self.line_uses.learn(context.lines, reader.events, stretches_ns)
        seen = self._inventory.storages
        sightings, allocations = self._inventory.take_sightings(), reader.allocations
        if reader.tensors and not self._on_gpu:
            allocations = inferred_allocations(reader.events, reader.tensors, sightings)
            self._note(_INFERRED, bool(allocations))
        split_whole_kernels(reader.events)
        recording = Recording(
            reader.events,
            stretches_ns[0][0],
            stretches_ns[-1][1],
            timed=log is None,
            allocations=log.allocations() if log else allocations,
            sightings=sightings,
            optimizer_spans=context.optimizer_spans,
            hints=self._hints,
            # A loop that gives hints runs the model's own `training_step`.
            default_module="" if self._hints else None,
            parameter_modules=[
                p.module for p in self._inventory.parameters if self.model is not None
            ],
        )
        if log is not None:
            recording = log.amend(recording)
        self._detect(reader, context)
        step = build_step(recording, self._index, self._calls)
        self._watchlist.add(step, recording, context.lines, seen, log is None or log.has_grown())
        return step

    def _detect(self, reader: Reader, context: Context) -> None:
        self._peak_gpu_bytes = max(self._peak_gpu_bytes, reader.peak_gpu_bytes)
        if reader.replays_graphs and (totals := backend_of(self._device).memory()):
            # The peak may be that of something earlier, and only the script may reset it.
            self._graphed = {
                "peak_allocated_bytes": min(totals.peak_allocated_bytes, totals.reserved_bytes),
                "graphed_reserved_bytes": totals.reserved_bytes,
            }
            self._note(_GRAPHED)
        self._note(_INEXACT_LINES, not context.lines_are_exact)
        self.has_compiled = reader.compiled and not self._validating
        if self._facts and self._validating:
            return
        with inspection.current_gpu(self._device):
            self._facts = {
                **inspection.software_facts(),
                **inspection.hardware_facts(() if self._storages else reader.device_types),
                "attention_backends": context.attention_backends,
            }

    def _with_device_times(self, step: Step, recorder: Recorder) -> Step:
        hardware = self._facts["hardware"]
        if self._on_gpu and hardware in ("cuda", "rocm"):
            calls: list[RuntimeCall] = []
            events: list[DeviceEvent] = []
            for part in map(device_activity, recorder.results):
                calls += without_repeated_syncs(part.calls)
                events += part.events
            return attach_kernels(step, Activity(calls, events), recorder.stretches_ns[0][0])
        if hardware != "cpu":  # the host's time says nothing about a device that runs behind it
            self._note(_UNTIMED)
            for op in step.operations:
                op.run_time_ms = None
        return step

    def _keep(self, step: Step) -> None:
        self.steps.append(step)
        self._compiled_in &= {kept.index for kept in self.steps}
        if self.has_compiled:
            self._compiled_in.add(step.index)
        while self._max_steps is not None and (
            len(self.steps) > self._max_steps
            or sum(len(kept.operations) for kept in self.steps[1:]) > MAX_KEPT_OPERATIONS
        ):
            del self.steps[0]
            self._calls.clear()  # or batches of ever new shapes would make it grow for good
            self._dropped = True

    def _note(self, note: str, applies: bool = True) -> None:
        if applies and note not in self.notes:
            self.notes.append(note)
