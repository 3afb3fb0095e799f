"""How long the loader takes, seen from outside: no sample and no random number is touched."""

import math
import multiprocessing
import os
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from statistics import fmean
from typing import Any

import psutil

_MAX_FETCHES, _RECENT_FETCHES = 1000, 10
_HANDOVER_S = 0.003  # a batch that is ready can take this long to reach us on a busy machine
_CPU_TICK_S = 0.01
_HICCUP_S = 0.012


class LoaderClock:
    """Times each fetch. With workers, it also bounds their rate, which a slow step hides.

    From below: by their CPU time, and by the batches that training had to wait for. From above: by
    how soon the first batches came, and by how many came in all.

    Args:
        started_s: A time before the workers started.
    """

    def __init__(
        self, loaders: Any, started_s: float, now_s: Callable[[], float] = time.perf_counter
    ) -> None:
        # Of several loaders, the one with the fewest workers is taken to set the pace.
        self._workers, prefetch = min(_worker_pools(loaders), default=(0, 0))
        self.restarts_workers = bool(self._workers) and not getattr(
            loaders, "persistent_workers", 0
        )
        self._depth = self._workers * prefetch  # the batches that may be ready ahead of time
        self._now_s = now_s
        # How long each took, and how long ago its worker delivered the batch before.
        self._fetches: deque[tuple[float, float | None]] = deque(maxlen=_MAX_FETCHES)
        self._arrivals_s: deque[float] = deque(maxlen=self._workers or 1)
        self._cold_s: deque[float] = deque(maxlen=_MAX_FETCHES)
        self._is_cold = False
        self._cpu: _WorkersCpu | None = None
        self._first_round_s = math.inf
        self._longest_window = (0, 0.0)  # batches made for sure, and the seconds that they took
        self._started_s = self._asked_s = self._first_s = started_s
        self._position = 0
        self.fetch_count = self._fetches_used = self._batches_fed = 0

    def start_fetch(self, is_cold: bool = False) -> None:
        """`is_cold` after our own work, which empties the processor's caches."""
        self._is_cold = is_cold
        self._asked_s = self._now_s()

    def end_fetch(self) -> None:
        now_s, position, workers = self._now_s(), self._position, self._workers
        self._position += 1
        self.fetch_count += 1
        if position and self._is_cold and not workers:
            self._cold_s.append(now_s - self._asked_s)
        elif position:  # an epoch's first includes the start of its workers
            cycle_s = now_s - self._arrivals_s[0] if len(self._arrivals_s) == workers > 0 else None
            self._fetches.append((now_s - self._asked_s, cycle_s))
        else:
            self._first_s = now_s
        if not workers:
            return
        self._arrivals_s.append(now_s)
        if self._cpu is None:
            self._cpu = _WorkersCpu()
        if position == 0:
            self._first_round_s = min(self._first_round_s, now_s - self._started_s)
        elif position - self._depth >= self._longest_window[0]:
            self._longest_window = position - self._depth + 1, now_s - self._first_s

    def note_batch(self) -> None:
        """A batch has reached the model."""
        if self.fetch_count > self._fetches_used:
            self._fetches_used, self._batches_fed = self.fetch_count, self._batches_fed + 1

    @property
    def fetches_per_batch(self) -> int:
        return max(round(self._fetches_used / max(self._batches_fed, 1)), 1)

    def interrupt(self) -> None:
        """Validation or the epoch's end: other workers may run from here on, and ours may stop."""
        if self._cpu is not None:
            self._cpu.read(self.fetch_count, for_good=True)

    def forget_fetches(self) -> None:
        """The loader's pace may have changed. The latest few stand in until there are more."""
        self._fetches = deque(list(self._fetches)[-_RECENT_FETCHES:], maxlen=_MAX_FETCHES)

    def end_epoch(self) -> None:
        self._position, self._started_s = 0, self._now_s()
        self._arrivals_s.clear()

    def facts(self, fetches_per_step: int) -> dict[str, Any]:
        to_step_ms = 1000 * fetches_per_step
        if not self._workers:
            times_s = [took_s for took_s, _ in self._fetches] or list(self._cold_s)
            return {"data_wait_ms": _usual(times_s) * to_step_ms} if times_s else {}
        quickest_s = min((took_s for took_s, _ in self._fetches), default=0.0)
        ready_s, starved_s = [], []
        for took_s, cycle_s in self._fetches:
            if took_s <= max(2 * quickest_s + _HANDOVER_S, 0.05 * (cycle_s or 0.0)):
                ready_s.append(took_s)
            elif cycle_s is not None:  # its worker was busy with it for all that time
                starved_s.append(cycle_s)
        least_s, most_s = self._batch_bounds_s(starved_s)
        return {
            "data_wait_ms": _usual(ready_s or [0.0]) * to_step_ms,
            "loader_workers": self._workers,
            "loader_ms": least_s * to_step_ms,
            "loader_slowest_ms": most_s * to_step_ms if math.isfinite(most_s) else None,
        }

    def _batch_bounds_s(self, starved_s: list[float]) -> tuple[float, float]:
        workers, (made, window_s) = self._workers, self._longest_window
        delivered_s = window_s / math.ceil(made / workers) / workers if made else math.inf
        rounds = sum(cycle_s is not None for _, cycle_s in self._fetches) / workers
        waited_s = 0.0
        if starved_s:
            waited_s = min(fmean(starved_s) / workers, delivered_s)
            if len(starved_s) >= rounds / 2:
                return waited_s, waited_s
            waited_s *= len(starved_s) / rounds
        busy_s = 0.0
        if self._cpu is not None:
            cpu_s, fetched = self._cpu.read(self.fetch_count)
            busy_s = cpu_s / (fetched + self._depth) / min(workers, os.cpu_count() or workers)
        least_s = max(waited_s, min(busy_s, delivered_s))
        return least_s, max(least_s, min(delivered_s, self._first_round_s / workers))


class _WorkersCpu:
    """The CPU time of this process's children, from the first batch on."""

    def __init__(self) -> None:
        self._before_s = {
            child.pid: _cpu_s(child.pid)
            for child in multiprocessing.active_children()
            if child.daemon and child.pid is not None
        }
        self._reading = (0.0, 0)
        self._is_final = False

    def read(self, fetch_count: int, for_good: bool = False) -> tuple[float, int]:
        """The seconds, and the batches that were fetched in them."""
        if not self._is_final:
            used_s = (_cpu_s(pid) - before_s for pid, before_s in self._before_s.items())
            if total_s := sum(max(seconds - _CPU_TICK_S, 0.0) for seconds in used_s):
                self._reading = total_s, fetch_count - 1
        self._is_final |= for_good
        return self._reading


def _cpu_s(pid: int) -> float:
    with suppress(psutil.Error):  # it has ended
        times = psutil.Process(pid).cpu_times()
        return times.user + times.system
    return 0.0


def _usual(times_s: Sequence[float]) -> float:
    """The mean, since waits come in bursts, but without the machine's own hiccups.

    Those are the longest wait, and any that a busy machine's scheduler can account for.
    """
    if len(times_s) <= 3:
        return fmean(times_s)
    *times_s, _ = sorted(times_s)
    high_s = times_s[(len(times_s) - 1) * 3 // 4]
    return fmean(high_s if high_s < each < high_s + _HICCUP_S else each for each in times_s)


def _worker_pools(loaders: Any) -> Iterator[tuple[int, int]]:
    if isinstance(workers := getattr(loaders, "num_workers", None), int):
        if workers:
            yield workers, getattr(loaders, "prefetch_factor", None) or 2
    elif isinstance(loaders, Mapping | list | tuple):
        for loader in loaders.values() if isinstance(loaders, Mapping) else loaders:
            yield from _worker_pools(loader)
