"""What the callback keeps and does during a call of `Trainer.fit`."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from optracker.capture.observers import Observer
from optracker.errors import describe
from optracker.integrations.live_run import LiveRun
from optracker.loops.lightning_source import LightningSource
from optracker.settings import Settings
from optracker.trace import Trace


class Fit(LiveRun):
    """A live run whose events come from a callback.

    Attributes:
        overrides: The text of OPTRACKER_OVERRIDES when the fit began.
        is_open: Whether the fit is to be tracked, and has not ended.
    """

    def __init__(self, settings: Settings, overrides: str = "", trace: Trace | None = None) -> None:
        super().__init__(settings)
        self.overrides, self.trace = overrides, trace
        self.problem = "the fit ran no training step."
        self.is_open = self._has_started = False
        self.started_s = time.monotonic()
        self.loader_started_s = time.perf_counter()
        self._source: LightningSource | None = None

    def note_loader(self, trainer: Any) -> None:
        """The loader's workers start when it is set up, which can be at any of several points."""
        if trainer.train_dataloader is None:
            self.loader_started_s = time.perf_counter()

    def start(
        self, trainer: Any, observers: Sequence[Observer], on_answer: Callable[[], None]
    ) -> None:
        if self.is_open and not self._has_started:
            self._has_started = True
            self.is_alone, self.curves.first_step = trainer.world_size == 1, trainer.global_step
            try:
                self._source = LightningSource(
                    trainer, self.settings, observers, on_answer, self.note_reading
                )
                self.follower = self._source.follower
            except Exception as error:
                self.problem = f"tracking could not start ({describe(error)})."

    def tell(self, hook: Callable[..., None], *arguments: Any) -> None:
        """Call a method of `LightningSource`, if the fit is being followed."""
        if self.follower is not None:
            self.follower.tell(hook, self._source, *arguments)

    def stop(self, exception: BaseException | None = None) -> None:
        super().stop(exception)
        self._source = None  # it holds the Trainer
