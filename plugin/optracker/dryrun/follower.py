"""The steps that a dry run traces: a typical batch and, if the loader's sizes vary, the largest."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from optracker.capture.live.lines import Line
from optracker.capture.session import Session
from optracker.dryrun.failures import breaks_step, explanation
from optracker.dryrun.remarks import liger_in, missing_kernels, parallel_by_hand, remarks_on
from optracker.dryrun.shims.loaders import Feed, batch_tensors
from optracker.dryrun.state import DryState
from optracker.errors import OpTrackerError, describe
from optracker.jobs.live import of_switches
from optracker.jobs.transformers import from_models
from optracker.loops.batches import BatchShapes
from optracker.trace import Listing, Step, Trace

_SPARSE = "Sparse gradients were traced as dense ones, so time and memory are overstated."
_MOST_PREFETCHED = 2
_MOST_BATCHES = 2**16
_PROBES = 2


class Traced(BaseException):
    """Ends the job at once. No `except Exception` of its own holds it up."""


@dataclass
class _Phase:
    """A part of the run that trains the same weights.

    Attributes:
        start: The fraction of the run before it.
        typical: A step of each kind, on a typical batch. Their weights sum to 1.
    """

    start: float
    typical: list[Step] = field(default_factory=list)
    largest: Step | None = None


class DryFollower:
    """Told where steps begin and end, after a first one has made the optimizer's state.

    If a traced step leaves more behind than it found, two more steps are run. These probes only
    tell growth from state that is made once.

    Args:
        report: Told what is going on, for a person who waits.

    Attributes:
        model: The modules that are traced, once the first step has begun.
        wants_more_kinds: Whether the loop's steps differ, and further ones count as typical too.
        periods: The traced steps of an epoch and the batches of a validation, if a source knows.
    """

    def __init__(
        self,
        dry: DryState,
        listing: Listing | None = None,
        report: Callable[[str], None] = lambda _: None,
    ) -> None:
        self.session: Session | None = None
        self.report = report
        self._dry, self._listing = dry, listing or Listing()
        self.model = torch.nn.Module()
        self._feeds: list[Feed] = []
        self._batch: BatchShapes | None = None
        self._typical_elements = self._waited = 0
        self._phases = [_Phase(0.0)]
        self.wants_more_kinds = self._is_largest = False
        self.periods: tuple[int | None, int | None] | None = None
        self._step = self._probes_left = 0
        self._may_grow = False
        self._swallowed: str | None = None  # an error that was raised in the step

    @property
    def is_recording(self) -> bool:
        return self.session is not None and self.session.active

    @property
    def has_trace(self) -> bool:
        return self.session is not None and bool(self.session.steps)

    @property
    def _wants_largest(self) -> bool:
        return bool(self._phases[-1].typical) and not self.wants_more_kinds

    def next_phase(self, start: float) -> None:
        """Trace more steps, which stand for the run from the fraction `start` of it on."""
        self._phases.append(_Phase(start))
        self._ask_for_largest(False)

    def begin(
        self, model: Callable[[], torch.nn.Module], optimizers: Iterable[Any], batch: Any
    ) -> None:
        self.leave_if_done()  # again, if the script has swallowed it
        if (batches := self._dry.spec.what_ifs.get("accumulation", 1)) > _MOST_BATCHES:
            raise OpTrackerError(
                f"The job accumulates {batches:,} batches in a step, and a dry run takes at most "
                f"{_MOST_BATCHES:,}. Check accumulate_grad_batches."
            )
        elements = sum(tensor.numel() for tensor in batch_tensors(batch))
        storages, feeds = self._dry.mode.storages, self._dry.feeds
        self._step += 1
        if self.session is None:
            self.model = model()
            self.session = Session(self.model, listing=self._listing, storages=storages)
            self._feeds = [feed for feed in feeds if feed.is_open] or feeds[:1]
            self._typical_elements = elements
            self._dry.spec |= of_switches() | from_models(self.model)
        is_typical = elements == self._typical_elements
        is_as_wanted = is_typical != self._wants_largest or not any(f.varies for f in self._feeds)
        if not is_as_wanted and self._waited < _MOST_PREFETCHED:
            self._waited += 1
            return
        self._is_largest = self._wants_largest
        self.report("tracing the largest batch" if self._is_largest else "tracing a step")
        self._waited = 0
        parts = self._dry.micro_batches
        sizes = (size for feed in self._feeds if feed.is_open for size in feed.batch_sizes)
        self._batch = self._batch or BatchShapes.of(batch, (n // parts for n in sizes))
        self._ask_for_largest(not self.wants_more_kinds)  # this step's batch has been drawn
        storages.restart()
        self.session.start(1 + len(self.session.steps))
        self.session.growth.training.now = self._step
        self.session.context.watch_exceptions(self._note_exception)
        self.session.note_optimizers(optimizers)
        self._note_batch(batch)
        self.session.hint("forward")

    def begin_validation(self, batch: Any) -> None:
        assert self.session is not None
        self.report("tracing a validation batch")
        self._dry.mode.storages.restart()
        self.session.start(self.session.growth.validation.now, validating=True)
        self.session.note_batch(batch_tensors(batch))
        self.session.hint("forward")

    def end_validation(self) -> None:
        """End a batch whose source counts for itself what the others keep."""
        assert self.session is not None
        self.session.stop()
        self.session.growth.validation.cohorts.clear()

    @contextmanager
    def trying_validation(self) -> Iterator[None]:
        """`Traced` ends the block. A validation that fails is no reason to give no answer."""
        try:
            yield
        except Traced:
            pass
        except Exception as error:
            reason = str(explanation(error) or error).partition("\n")[0]
            self._dry.notes.append(f"Validation is left out: {reason.split(', and a dry run')[0]}.")
        finally:
            self._probes_left = 0
            self.discard()

    def _note_exception(self, error: BaseException, line: Line) -> None:
        if line and not (self._swallowed or self._probes_left) and breaks_step(error, line[0]):
            self._swallowed = f"{line[0]}:{line[1]} raised {describe(error)}"

    def end(self, next_batch: Any = None) -> None:
        """End a step, and raise `Traced` after the last one that is wanted."""
        if self.is_recording:
            self.finish(next_batch)
            self.leave_if_done()

    def finish(self, next_batch: Any = None) -> Step | None:
        """End a step, and return it. None if none was being recorded, or only a probe."""
        if self.session is None or not self.session.active:
            return None
        if self._swallowed is not None:
            self.session.discard()
            raise Traced
        if next_batch is not None:  # its copy to the device stands for that of this step's batch
            self._note_batch(next_batch)
        step, phase = self.session.stop(), self._phases[-1]
        is_training, growth = step is self.session.steps[-1], self.session.growth
        if self._probes_left:
            self._probes_left -= 1
            (self.session.steps if is_training else self.session.validation).pop()
            growth.look()
            return None
        if step is not None and is_training:
            if self._is_largest:
                phase.largest = step
            else:
                phase.typical.append(step)
            self._ask_for_largest(self._wants_largest)
        watchlist = growth.training if is_training else growth.validation
        self._may_grow |= bool(watchlist.cohorts[-1].survivors)
        if self._may_grow and self._has_all_steps:
            self._may_grow, self._probes_left = False, _PROBES
        return step

    def keep_batch_size(self) -> None:
        """Let the step's further batches be like its first."""
        self._ask_for_largest(self._is_largest)

    def want_more_kinds(self, wanted: bool) -> None:
        self.wants_more_kinds = wanted
        self._ask_for_largest(self._wants_largest)

    def _note_batch(self, batch: Any) -> None:
        assert self.session is not None
        self.session.note_batch(batch_tensors([batch, *(feed.latest for feed in self._feeds)]))

    @contextmanager
    def ending(self) -> Iterator[None]:
        """Around the job. Once it is traced, it does not matter how its cleanup ends."""
        try:
            yield
        except (Traced, SystemExit, Exception):
            is_enough = self._has_all_steps or self.wants_more_kinds
            if not is_enough and (self.is_recording or self._swallowed is None):
                raise
        if self._swallowed is not None and not self.wants_more_kinds:
            raise OpTrackerError(
                f"In the traced step, {self._swallowed}. The job went on, so that step lacks a "
                'part of its work. Mend the error, or track a real step with "optracker run".'
            )

    @property
    def is_done(self) -> bool:
        return self._has_all_steps and not self._probes_left

    @property
    def _has_all_steps(self) -> bool:
        has_all_sizes = self._phases[-1].largest or not any(feed.varies for feed in self._feeds)
        return self._wants_largest and bool(has_all_sizes)

    def leave_if_done(self) -> None:
        if self.is_done or self._swallowed is not None:
            raise Traced

    def discard(self) -> None:
        if self.session is not None:
            self.session.discard()
            self._ask_for_largest(self._wants_largest)

    def trace(self) -> Trace:
        dry, session = self._dry, self.session
        assert session is not None
        session.steps = self._weighed_steps()
        if not all(step.operations for step in session.steps):
            raise OpTrackerError("torch's profiler recorded no operator of the traced step.")
        for setting in (*missing_kernels(session.steps), *parallel_by_hand(session.steps, dry)):
            dry.cannot_model(setting)
        dry.spec |= liger_in(session.steps, dry)
        notes = [*dry.notes, *remarks_on(session.steps)]
        if dry.mode.has_sparse_gradients:
            notes.append(_SPARSE)
        session.notes += dict.fromkeys(notes)
        samples = self._batch and self._batch.samples(session.steps[0])
        batches = 1 + max((op.batch or 0 for op in session.steps[0].operations), default=0)
        if len(self._feeds) == 1:
            dry.spec |= self._feeds[0].made_by
        facts = {"batch_size": samples, "accumulation": batches, **self._data_facts(batches)}
        trace = session.trace(**facts | dry.run_facts(self.model))
        lengths = [
            feed.length * dry.micro_batches // batches for feed in self._feeds if feed.length
        ]
        return session.growth.completed(trace, *self.periods or (min(lengths, default=None), None))

    def _weighed_steps(self) -> list[Step]:
        phases = [phase for phase in self._phases if phase.typical]
        steps = []
        for phase, end in zip(phases, [*(each.start for each in phases[1:]), 1.0], strict=True):
            largest = max(feed.largest_weight for feed in self._feeds) if phase.largest else 0.0
            for step in (step for step in phase.typical if step.weight):
                step.weight *= (end - phase.start) * (1 - largest)
                steps.append(step)
            if phase.largest is not None:
                phase.largest.weight = (end - phase.start) * largest
                steps.append(phase.largest)
        return steps

    def _ask_for_largest(self, wanted: bool) -> None:
        for feed in self._feeds:
            feed.gives_largest = wanted

    def _data_facts(self, batches: int) -> dict[str, Any]:
        timed = [(f.batch_ms * batches, f.workers) for f in self._feeds if f.batch_ms is not None]
        if not timed:
            return {}
        workers_ms = max((ms / workers for ms, workers in timed if workers), default=None)
        return {
            "data_wait_ms": sum(ms for ms, workers in timed if not workers),
            "loader_workers": sum(workers for _, workers in timed),
            "loader_ms": workers_ms,
            "loader_slowest_ms": workers_ms,
            "batches_seen": max(feed.batches_seen for feed in self._feeds),
            "loader_pins_memory": all(feed.pins_memory for feed in self._feeds),
            **self._feeds[0].padding.facts(),
        }
