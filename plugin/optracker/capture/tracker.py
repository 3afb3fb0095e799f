"""Track the steps of any training loop."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import torch

from optracker.capture.observers import Observer
from optracker.capture.session import Session
from optracker.devices import Device
from optracker.errors import OpTrackerError, warn
from optracker.settings import Settings
from optracker.trace import Trace

MAX_STEPS = 50


class OperationTracker:
    """Records every operator of a step: forward, backward and optimizer.

    Example:
        tracker = OperationTracker(model)
        with tracker.track():
            loss_of(model(batch)).backward()
            optimizer.step()
        trace = tracker.get_tracked_trace()

    Each `track()` adds a step, and the last 50 are kept. A step that cannot be recorded, as under
    another profiler, runs as it would have, with a warning.

    Args:
        model: Gives operations their module names, and the trace its parameters.
        device: The GPU that the run is about. What really ran the step is always detected.
        metrics: Any of "flops", "bytes", "intensity" and "rates". None means all.
        metrics_threshold_ms: Operations no longer than this are listed without metrics.
        blacklist: Glob patterns, under "ops" and "modules", of what to leave out of listings.
        observers: The first entries of the observer stack.
    """

    def __init__(
        self,
        model: torch.nn.Module | None = None,
        *,
        device: str | os.PathLike[str] | Device = "auto",
        metrics: Iterable[str] | None = None,
        metrics_threshold_ms: float = 0.0,
        blacklist: Mapping[str, Iterable[str]] | None = None,
        observers: Iterable[Observer] = (),
    ) -> None:
        if model is not None and not isinstance(model, torch.nn.Module):
            raise OpTrackerError(f"model: expected a torch.nn.Module or None, not {model!r}.")
        self._settings = Settings.from_mapping(
            {
                "device": device,
                "metrics": metrics,
                "metrics_threshold_ms": metrics_threshold_ms,
                "blacklist": blacklist,
            }
        )
        self._session = Session(model, observers=observers, max_steps=MAX_STEPS)
        self._is_started = False
        self._next_index = 0

    @contextmanager
    def track(self) -> Iterator[None]:
        """Track the block as one step. If it raises, the step is dropped."""
        self.start_tracking()
        try:
            yield
        except BaseException:
            self._is_started = False
            with _faults_as_warnings(self._next_index):
                self._session.discard()
            raise
        self.stop_tracking()

    def start_tracking(self) -> None:
        if self._is_started:
            raise OpTrackerError("Tracking has started already. Call stop_tracking() first.")
        settings = self._settings.with_overrides()
        if settings.enabled:
            self._session.listing = settings.listing
            with _faults_as_warnings(self._next_index):
                self._session.start(self._next_index)
        self._is_started = True

    def stop_tracking(self) -> None:
        if not self._is_started:
            raise OpTrackerError("Tracking has not started. Call start_tracking() first.")
        self._is_started = False
        with _faults_as_warnings(self._next_index):
            if self._session.stop() is not None:
                self._next_index += 1

    def get_tracked_trace(self) -> Trace:
        """The steps that have been tracked so far."""
        if not self._session.steps:
            raise OpTrackerError(
                "No step has been tracked. Run one inside `with tracker.track():`, with no other "
                "profiler running and without enabled=false in OPTRACKER_OVERRIDES."
            )
        self._session.growth.look()
        return self._session.growth.completed(self._session.trace())

    def push_observer(self, observer: Observer) -> None:
        self._session.observers.push(observer)

    def pop_observer(self) -> Observer:
        """Remove and return the observer that was pushed last."""
        return self._session.observers.pop()


@contextmanager
def _faults_as_warnings(index: int) -> Iterator[None]:
    try:
        yield
    except OpTrackerError as error:
        warn(f"Step {index} is not tracked. {error}")
    except Exception as error:
        warn(f"Step {index} is not tracked, through a fault in optracker: {error!r}")
