"""The run's course, read at a bounded rate."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from optracker.capture.backend import AllocatorTotals, Backend
from optracker.capture.live.lines import Line
from optracker.capture.live.stalls import LineUse
from optracker.loops.ledger.parts import mean_parts, owners_ms
from optracker.loops.ledger.stacks import Place
from optracker.trace.timings import StepPart

_EACH_OF_THE_FIRST = 30
_SPACING_S = (1.0, 60.0)
_SHARE_OF_RUN = 0.002


class Reading(NamedTuple):
    """The means of the plain steps since the reading before.

    Attributes:
        step: The number of the last of them, and `steps` their count.
        step_ms: By the host's clock, with all that came between the steps.
        parts: They add up to `step_ms`.
        samples_per_s: Of this process. None until a tracked step has shown the batch size.
        memory: At the end of the last step.
    """

    step: int
    steps: int
    step_ms: float
    parts: tuple[StepPart, ...]
    samples_per_s: float | None
    memory: AllocatorTotals | None


@dataclass(slots=True)
class _Window:
    last_step: int = 0
    steps: int = 0
    duration_s: float = 0.0
    times_s: dict[Place, float] = field(default_factory=lambda: defaultdict(float))
    memory: AllocatorTotals | None = None


class Readings:
    """Each of the first steps is a reading. Later ones come from a second to a minute apart.

    They wait in `due` until `tell`, so that no timed step pays for them.
    """

    def __init__(
        self, backend: Backend, uses: Mapping[Line, LineUse], listener: Callable[[Reading], None]
    ) -> None:
        self.samples_per_step: int | None = None
        self.due: list[_Window] = []
        self._backend, self._uses, self._listener = backend, uses, listener
        self._window = _Window()
        self._count, self._run_s, self._spacing_s = 0, 0.0, 0.0

    def add(self, step: int, duration_s: float, times_s: Mapping[Place, float]) -> None:
        window = self._window
        window.last_step = step
        window.steps += 1
        window.duration_s += duration_s
        for place, seconds in times_s.items():
            window.times_s[place] += seconds
        if window.duration_s >= self._spacing_s:
            self.close_window()

    def close_window(self) -> None:
        window, self._window = self._window, _Window()
        if window.steps:
            window.memory = self._backend.memory()
            self.due.append(window)
            self._count, self._run_s = self._count + 1, self._run_s + window.duration_s
            if self._count >= _EACH_OF_THE_FIRST:
                self._spacing_s = min(
                    max(_SHARE_OF_RUN * self._run_s, _SPACING_S[0]), _SPACING_S[1]
                )

    def tell(self) -> None:
        while self.due:
            window = self.due.pop(0)
            step_ms, samples = window.duration_s * 1000 / window.steps, self.samples_per_step
            parts = mean_parts(owners_ms(window.times_s, self._uses), window.steps, step_ms)
            rate = samples * 1000 / step_ms if samples and step_ms else None
            self._listener(
                Reading(window.last_step, window.steps, step_ms, parts, rate, window.memory)
            )
