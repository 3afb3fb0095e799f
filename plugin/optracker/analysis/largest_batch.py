"""The largest batch that fits a GPU, found with few predictions."""

from collections.abc import Callable

from optracker.errors import OpTrackerError
from optracker.prediction import Prediction

MAX_BATCH_SIZE = 2**20
_MAX_GROWTH = 64  # the peak of a small batch lies in the optimizer, and says little of a large one
_GUESSES = 8  # after these the search halves, so that it ends whatever memory does


def largest_batch(predict_at: Callable[[int], Prediction], start: int = 1) -> int:
    """A batch size that fits while the next may not. It is 0 if none is sure to.

    Memory is nearly linear in the batch, so each guess is where the line through the last two
    peaks meets the highest safe one.
    """
    fitting, too_large = 0, MAX_BATCH_SIZE + 1
    peaks: list[tuple[int, int]] = []
    size = start
    while fitting + 1 < too_large:
        size = min(max(size, fitting + 1), too_large - 1)
        prediction = predict_at(size)
        if prediction.peak_memory_bytes is None:
            raise OpTrackerError("The trace does not tell the memory, so no batch size is found.")
        if not prediction.peak_overflows:
            fitting = size
        else:
            too_large = size
        peaks.append((size, prediction.peak_memory_bytes))
        if len(peaks) == 1:
            size = 2 * size if fitting else 1  # every GPU asks for these two graphs
        elif len(peaks) < _GUESSES:
            size = _crossing(peaks[-2], peaks[-1], prediction.safe_peak_bytes)
        else:
            size = min((fitting + too_large) // 2, _MAX_GROWTH * max(fitting, 1))
    return fitting


def _crossing(before: tuple[int, int], last: tuple[int, int], memory_bytes: float) -> int:
    bytes_per_sample = (last[1] - before[1]) / (last[0] - before[0])
    if bytes_per_sample <= 0:
        return _MAX_GROWTH * last[0]
    return min(int(last[0] + (memory_bytes - last[1]) / bytes_per_sample), _MAX_GROWTH * last[0])
