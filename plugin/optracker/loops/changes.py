"""Noticing that the work of a step has changed for good, and saying how."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from statistics import median, median_low
from typing import Literal, NamedTuple

import torch

from optracker.trace import Step, tensors_in

_WINDOW = 10
_STAYS_STEPS = 3
_WEIGHTS_PER_STEP = 100  # So many are looked at in a step, on average.
_SHIFT, _SHIFT_S, _SHIFTED_WINDOWS, _SHIFTED_FOR_S = 1.3, 0.005, 2, 0.5
_EXPLAINED = 0.4
_RESIZED_LEVELS = 10
_MAX_PLATEAUS = 8
_NOTABLE = 0.1


class Change(NamedTuple):
    """A lasting change of the work.

    Attributes:
        kind: A shift in the step's time is "host" if the time outside operators explains it.
        step: The first that is known to differ.
        sign: What showed the change, in words.
        level: That of the steps since, if their size has changed.
    """

    kind: Literal["weights", "size", "host", "time", "compile"]
    step: int
    sign: str
    level: int = 0


class _Window(NamedTuple):
    first_step: int
    level: int
    is_even: bool
    step_s: float
    outside_s: float


class ChangeWatch:
    """Watches the weights that train, the batches' size and the step's time.

    Attributes:
        lasting_level: The level of the steps, if they have changed to it and kept to it.
    """

    def __init__(self, optimizers: Callable[[], Sequence[torch.optim.Optimizer]]) -> None:
        self.lasting_level: int | None = None
        self._optimizers = optimizers
        self._trained: tuple[int, int] | None = None  # how many tensors, and their numbers
        self._next_look = self._differing_steps = 0
        self._steps: list[tuple[int, int, float, float]] = []
        self._usual: _Window | None = None
        self._shifted: list[_Window] = []
        self._plateaus: set[int] = set()

    def restart(self) -> None:
        self._steps, self._usual, self._shifted = [], None, []

    def of_weights(self, step: int) -> Change | None:
        """Call after every step. A GAN switches weights on and off, so a change must stay."""
        if step < self._next_look:
            return None
        groups = [group["params"] for each in self._optimizers() for group in each.param_groups]
        trained = [weight for weights in groups for weight in weights if weight.requires_grad]
        if self._trained is not None and len(trained) == self._trained[0]:
            self._differing_steps = 0
            self._next_look = step + _STAYS_STEPS + sum(map(len, groups)) // _WEIGHTS_PER_STEP
            return None
        self._differing_steps += 1
        if self._trained is not None and self._differing_steps < _STAYS_STEPS:
            return None
        before, self._trained = self._trained, (len(trained), sum(w.numel() for w in trained))
        self._differing_steps = 0
        if before is None:
            return None
        sign = f"{self._trained[1]:,} weights train, not {before[1]:,}"
        return Change("weights", step + 1 - _STAYS_STEPS, sign)

    def of_step(self, step: int, level: int, duration_s: float, outside_s: float) -> Change | None:
        """Call after every plain step. It spent `outside_s` outside operators."""
        self._steps.append((step, level, duration_s, outside_s))
        if len(self._steps) < _WINDOW:
            return None
        numbers, levels, times_s, outsides_s = zip(*self._steps, strict=True)
        self._steps, level = [], median_low(levels)
        # An epoch's last batch may be smaller.
        is_even = levels.count(level) >= _WINDOW - 2
        window = _Window(numbers[0], level, is_even, median(times_s), sum(outsides_s) / _WINDOW)
        usual = self._usual
        if level != self.lasting_level:
            self.lasting_level = None
        if usual is None or (window.is_even and abs(level - usual.level) > _RESIZED_LEVELS):
            self._usual, self._shifted = window, []
            return self._resized(usual, window)
        if not (window.is_even and usual.is_even) and abs(level - usual.level) > _RESIZED_LEVELS:
            self._shifted = []  # Other sizes explain another time.
            return None
        return self._shift(usual, window)

    def _resized(self, usual: _Window | None, window: _Window) -> Change | None:
        """Sizes that come back, or that drift as sorted data's do, are a mix and no change."""
        is_new = window.level not in self._plateaus and len(self._plateaus) < _MAX_PLATEAUS
        if is_new:
            self._plateaus.add(window.level)
        if usual is None or not (is_new and usual.is_even):
            return None
        ratio = math.exp((window.level - usual.level) / 100)
        self.lasting_level = window.level
        sign = f"a batch holds {ratio:.2g} times the numbers"
        return Change("size", window.first_step, sign, window.level)

    def _shift(self, usual: _Window, window: _Window) -> Change | None:
        shorter_s, longer_s = sorted((usual.step_s, window.step_s))
        if longer_s < max(_SHIFT * shorter_s, shorter_s + _SHIFT_S):
            self._shifted = []
            return None
        shifted = [
            w for w in self._shifted if (w.step_s > usual.step_s) == (longer_s > usual.step_s)
        ]
        self._shifted = shifted = [*shifted, window]
        if len(shifted) < _SHIFTED_WINDOWS or len(shifted) * _WINDOW * longer_s < _SHIFTED_FOR_S:
            return None
        self.restart()
        sign = f"a step takes {window.step_s * 1000:,.3g} ms, not {usual.step_s * 1000:,.3g}"
        # A busy machine slows the host's work too, but hardly makes it come or go.
        less_s, more_s = sorted((usual.outside_s, window.outside_s))
        is_host = more_s > 2 * less_s and more_s - less_s > _EXPLAINED * (longer_s - shorter_s)
        return Change("host" if is_host else "time", shifted[0].first_step, sign)


def differences(before: Sequence[Step], after: Step, with_sizes: bool) -> list[str]:
    """How a step differs from the earlier one that is most like it."""
    changes, like = min(
        ((list(_differences(step, after, with_sizes)), step) for step in before),
        key=lambda pair: len(pair[0]),
    )
    known = {op.source for op in like.operations}
    added = Counter(op.source for op in after.operations if op.source and op.source not in known)
    if changes and added:
        source = added.most_common(1)[0][0].replace("\\", "/").rpartition("/")[2]
        changes.append(f"new work at {source}")
    return changes


def _differences(before: Step, after: Step, with_sizes: bool) -> Iterator[str]:
    counts = [Counter(op.phase for op in step.operations) for step in (before, after)]
    for phase in ("forward", "backward", "optimizer", "other"):
        old, new = counts[0][phase], counts[1][phase]
        if abs(new - old) > _NOTABLE * min(counts[0].total(), counts[1].total()):
            yield f"{new:,} {phase} operations, not {old:,}"
    if with_sizes and (shapes := (_input_shape(before), _input_shape(after)))[0] != shapes[1]:
        yield f"inputs of {shapes[1]}, not {shapes[0]}"
    old, new = _numbers_read(before), _numbers_read(after)
    if with_sizes and old and abs(new - old) > _NOTABLE * old:
        yield f"operators that read {new / old:.2g} times the numbers"


def _input_shape(step: Step) -> str:
    """That of the largest tensor of the batch, as the first operator to read it has it."""
    reads = (
        (tensor, step.storages[read])
        for op in step.operations
        if op.phase == "forward"
        for tensor, read in zip(tensors_in(op.inputs), op.reads, strict=False)
        if read is not None and step.storages[read].role == "input"
    )
    largest = max(reads, key=lambda pair: pair[1].size_bytes, default=None)
    return "x".join(map(str, largest[0].shape)) if largest else "another shape"


def _numbers_read(step: Step) -> int:
    return sum(tensor.numel for op in step.operations for tensor in tensors_in(op.inputs))
