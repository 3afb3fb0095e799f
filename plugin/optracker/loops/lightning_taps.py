"""What a callback is not told: when the loader works, and when a batch arrives from it.

Lightning reports the first to `trainer.profiler`, and hands each batch to the precision plugin
before any hook sees it. Both are tapped for the length of a fit, and go on working as before.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

_TRAINING_FETCH = "[_TrainingEpochLoop].train_dataloader_next"
_VALIDATION_FETCH = "[_EvaluationLoop].val_next"

Around = Callable[[str, AbstractContextManager[Any]], AbstractContextManager[Any]]


class Listener(Protocol):
    def start_fetch(self) -> None: ...

    def end_fetch(self) -> None: ...

    def start_validation_fetch(self) -> None: ...

    def arrive(self, batch: Any) -> None: ...

    def fail(self, error: Exception) -> None: ...


class Taps:
    """The listener's faults go to its `fail`, and never to the Trainer."""

    def __init__(self, trainer: Any, listener: Listener) -> None:
        self._trainer, self._plugin = trainer, trainer.precision_plugin
        self._profiler = trainer.profiler = _ProfilerTap(trainer.profiler, listener)
        self._own_converter = vars(self._plugin).get("convert_input")
        self._plugin.convert_input = _InputTap(self._plugin.convert_input, listener)

    def watch_actions(self, around: Around | None) -> None:
        """Have `around` see each hook and action by its name. None costs a step nothing."""
        profile = self._profiler.tapped.profile
        self._profiler.profile = (lambda name: around(name, profile(name))) if around else profile

    def remove(self) -> None:
        self.watch_actions(None)
        if self._trainer.profiler is self._profiler:
            self._trainer.profiler = self._profiler.tapped
        vars(self._plugin).pop("convert_input", None)
        if self._own_converter is not None:
            self._plugin.convert_input = self._own_converter


class _Tap:
    def __init__(self, tapped: Any, listener: Listener) -> None:
        self.tapped, self._listener = tapped, listener

    def __reduce__(self) -> tuple[Any, ...]:
        """A loader's spawned workers can get the Trainer, through a data module."""
        return _untapped, (self.tapped,)


def _untapped(tapped: Any) -> Any:
    return tapped


class _InputTap(_Tap):
    def __call__(self, batch: Any) -> Any:
        try:
            self._listener.arrive(batch)
        except Exception as error:
            self._listener.fail(error)
        return self.tapped(batch)


class _ProfilerTap(_Tap):
    def __init__(self, tapped: Any, listener: Listener) -> None:
        super().__init__(tapped, listener)
        self.profile = tapped.profile

    def start(self, action_name: str) -> None:
        try:
            if action_name == _TRAINING_FETCH:
                self._listener.start_fetch()
            elif action_name == _VALIDATION_FETCH:
                self._listener.start_validation_fetch()
        except Exception as error:
            self._listener.fail(error)
        self.tapped.start(action_name)

    def stop(self, action_name: str) -> None:
        self.tapped.stop(action_name)
        if action_name == _TRAINING_FETCH:
            try:
                self._listener.end_fetch()
            except Exception as error:
                self._listener.fail(error)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.tapped, name)
