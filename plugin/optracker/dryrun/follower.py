"""The steps that a dry run traces: a typical batch and, if the loader's sizes vary, the largest."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from optracker.capture.fake.tensor import tensors_of
from optracker.capture.session import Session
from optracker.dryrun.shims.loaders import Feed
from optracker.dryrun.state import DryState
from optracker.errors import OpTrackerError
from optracker.jobs.live import of_switches
from optracker.loops.batches import BatchShapes
from optracker.trace import Listing, Trace

_SPARSE = "Sparse gradients were traced as dense ones, so time and memory are overstated."
_UNTIMED_DATA = "The data set was too large to be drawn at random, so its loader was not timed."
_MOST_PREFETCHED = 2
_MOST_BATCHES = 2**16


class Traced(BaseException):
    """Ends the job at once. No `except Exception` of its own holds it up."""


class DryFollower:
    """Told where steps begin and end, after a first one has made the optimizer's state.

    Args:
        report: Told what is going on, for a person who waits.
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
        self._model = torch.nn.Module()
        self._feeds: list[Feed] = []
        self._batch: BatchShapes | None = None
        self._typical_elements = self._waited = 0

    @property
    def is_recording(self) -> bool:
        return self.session is not None and self.session.active

    @property
    def has_trace(self) -> bool:
        return self.session is not None and bool(self.session.steps)

    def begin(
        self, model: Callable[[], torch.nn.Module], optimizers: Iterable[Any], batch: Any
    ) -> None:
        self._leave_if_done()  # again, if the script has swallowed it
        if (batches := self._dry.spec.what_ifs.get("accumulation", 1)) > _MOST_BATCHES:
            raise OpTrackerError(
                f"The job accumulates {batches:,} batches in a step, and a dry run takes at most "
                f"{_MOST_BATCHES:,}. Check accumulate_grad_batches."
            )
        elements = sum(tensor.numel() for tensor in tensors_of([batch]))
        storages, feeds = self._dry.mode.storages, self._dry.feeds
        if self.session is None:
            self._model = model()
            self.session = Session(self._model, listing=self._listing, storages=storages)
            self._feeds = [feed for feed in feeds if feed.is_open] or feeds[:1]
            self._typical_elements = elements
            self._dry.spec |= of_switches()
        is_typical = elements == self._typical_elements
        is_as_wanted = is_typical != self.has_trace or not any(f.varies for f in self._feeds)
        if not is_as_wanted and self._waited < _MOST_PREFETCHED:
            self._waited += 1
            return
        self.report("tracing the largest batch" if self.has_trace else "tracing a step")
        self._waited = 0
        sizes = (size for feed in self._feeds if feed.is_open for size in feed.batch_sizes)
        self._batch = self._batch or BatchShapes.of(batch, sizes)
        self._ask_for_largest(True)  # this step's batch has been drawn
        storages.restart()
        self.session.start(1 + self.has_trace)
        self.session.note_optimizers(optimizers)
        self.session.note_batch([batch, *(feed.latest for feed in self._feeds)])
        self.session.hint("forward")

    def begin_validation(self, batch: Any) -> None:
        assert self.session is not None
        self.report("tracing a validation batch")
        self._dry.mode.storages.restart()
        self.session.start(0, validating=True)
        self.session.note_batch(batch)
        self.session.hint("forward")

    def end(self, next_batch: Any = None) -> None:
        """End a step, and raise `Traced` after the last one that is wanted."""
        if self.session is None or not self.session.active:
            return
        if next_batch is not None:  # its copy to the device stands for that of this step's batch
            self.session.note_batch([next_batch, *(feed.latest for feed in self._feeds)])
        self.session.stop()
        self._leave_if_done()

    @contextmanager
    def ending(self) -> Iterator[None]:
        """Around the job. Once it is traced, it does not matter how its cleanup ends."""
        try:
            yield
        except (Traced, SystemExit, Exception):
            if not self._is_done:
                raise

    @property
    def _is_done(self) -> bool:
        wanted = 2 if any(feed.varies for feed in self._feeds) else 1
        return self.session is not None and len(self.session.steps) >= wanted

    def _leave_if_done(self) -> None:
        if self._is_done:
            raise Traced

    def discard(self) -> None:
        if self.session is not None:
            self.session.discard()
            self._ask_for_largest(self.has_trace)

    def trace(self) -> Trace:
        dry, session = self._dry, self.session
        assert session is not None
        if len(session.steps) == 2:
            weight = max(feed.largest_weight for feed in self._feeds)
            session.steps[0].weight, session.steps[1].weight = 1 - weight, weight
        notes = [*dry.notes, *dry.mode.assumptions.notes()]
        if dry.mode.has_sparse_gradients:
            notes.append(_SPARSE)
        notes += [_UNTIMED_DATA for feed in self._feeds if feed.batch_ms is None]
        session.notes += dict.fromkeys(notes)
        samples = self._batch and self._batch.samples(session.steps[0])
        facts = {"batch_size": samples, "accumulation": 1, **self._data_facts()}
        return session.trace(**facts | dry.run_facts(self._model))

    def _ask_for_largest(self, wanted: bool) -> None:
        for feed in self._feeds:
            feed.gives_largest = wanted

    def _data_facts(self) -> dict[str, Any]:
        timed = [(feed.batch_ms, feed.workers) for feed in self._feeds if feed.batch_ms is not None]
        if not timed:
            return {}
        workers_ms = max((ms / workers for ms, workers in timed if workers), default=None)
        return {
            "data_wait_ms": sum(ms for ms, workers in timed if not workers),
            "loader_workers": sum(workers for _, workers in timed),
            "loader_ms": workers_ms,
            "loader_slowest_ms": workers_ms,
            "batches_seen": max(feed.batches_seen for feed in self._feeds),
        }
