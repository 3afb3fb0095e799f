"""The memory of a live run, beyond what one tracked step shows."""

from optracker.capture.backend import Backend
from optracker.capture.session import Session
from optracker.trace import Trace


class MemoryWatch:
    def __init__(self, session: Session, backend: Backend) -> None:
        self._session, self._backend = session, backend

    def step_ended(self, step: int, was_tracked: bool) -> None:
        """Called after every step, so it must cost next to nothing."""

    def completed(self, trace: Trace) -> Trace:
        return trace
