"""A thread that samples the training thread's stack, and an exact clock of garbage collection."""

import gc
import sys
import threading
from time import perf_counter
from typing import Any

from optracker.capture.live.lines import Line
from optracker.capture.live.profiler import never_compile
from optracker.loops.ledger.frames import stack_of
from optracker.loops.ledger.stacks import OPERATORS, UNEXPLAINED, Owner, Place, place_of

COARSE_S = 0.02

# Python code keeps the interpreter's lock for 5 ms by default, which would hide shorter stretches.
_SWITCH_S = 0.0002
_LOST_S = 0.05  # No sample for this long beyond the interval means that the sampler did not run.


class Sampler:
    """Gives each second of the thread that made it to the place of the nearest sample.

    Attributes:
        is_validating: Whether the loop is known to validate, where its stack does not show that.
    """

    def __init__(self) -> None:
        self.is_validating = False
        self.interval_s = COARSE_S
        self._thread_id = threading.get_ident()
        self._times_s: dict[Place, float] = {}
        self._collecting_s: dict[Line, float] = {}
        self._place: Place | None = None
        self._counted_until_s: float | None = None  # None while paused
        self._collection_began_s = 0.0  # 0 between collections
        self._users_switch_s: float | None = None
        self._lock, self._stopped = threading.RLock(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="optracker-sampler", daemon=True)
        never_compile(Sampler._on_collection)
        gc.callbacks.append(self._on_collection)
        self._thread.start()

    def set_interval(self, interval_s: float) -> None:
        self.interval_s = interval_s
        if interval_s < COARSE_S and self._users_switch_s is None:
            self._users_switch_s = sys.getswitchinterval()
            sys.setswitchinterval(min(_SWITCH_S, self._users_switch_s))
        elif interval_s >= COARSE_S and self._users_switch_s is not None:
            if sys.getswitchinterval() <= _SWITCH_S:  # or the script has set its own meanwhile
                sys.setswitchinterval(self._users_switch_s)
            self._users_switch_s = None

    def resume(self, now_s: float) -> None:
        if self._counted_until_s is None:
            self._counted_until_s = now_s

    def pause(self, now_s: float) -> None:
        with self._lock:
            if self._counted_until_s is not None:
                rest_s = now_s - self._counted_until_s
                if rest_s > self.interval_s + _LOST_S:
                    self._add(UNEXPLAINED, rest_s)
                elif self._place is not None:
                    self._add(self._place, rest_s)
            self._counted_until_s = self._place = None

    def take(self) -> dict[Place, float]:
        """The seconds by place since the last call. Call it while paused."""
        times_s, self._times_s = self._times_s, {}
        while self._collecting_s:
            line, seconds = self._collecting_s.popitem()
            times_s[Place(Owner("gc", line=line))] = seconds
        return times_s

    def close(self) -> None:
        if not self._stopped.is_set():
            self._stopped.set()
            gc.callbacks.remove(self._on_collection)
            self.set_interval(COARSE_S)
            self._thread.join(1)

    def _run(self) -> None:
        has_lock = getattr(sys, "_is_gil_enabled", lambda: True)()  # Without it no read is safe.
        while has_lock and not self._stopped.wait(self.interval_s):
            if self._counted_until_s is not None:
                self._sample()

    def _sample(self) -> None:
        # The lock keeps a step from ending between the look at its stack and the entry.
        with self._lock:
            now_s = perf_counter()
            try:
                place = place_of(stack_of(self._thread_id), self.is_validating)
            except Exception:  # A thread's traceback would reach the user.
                place = UNEXPLAINED
            if self._counted_until_s is None or self._collection_began_s:
                return
            gap_s = max(now_s - self._counted_until_s, 0.0)
            # A late sample has waited for a call that held the interpreter, and found it ending.
            earlier_s = 0.0 if self._place is None else min(gap_s, self.interval_s) / 2
            self._add(self._place or OPERATORS, earlier_s)
            self._add(place, gap_s - earlier_s)
            self._place, self._counted_until_s = place, max(now_s, self._counted_until_s)

    def _add(self, place: Place, seconds: float) -> None:
        self._times_s[place] = self._times_s.get(place, 0.0) + max(seconds, 0.0)

    def _on_collection(self, phase: str, info: dict[str, Any]) -> None:
        """This can run inside compiled code, so it calls no other Python function."""
        if phase == "start":
            self._collection_began_s = perf_counter()
            return
        if (until_s := self._counted_until_s) is not None and self._collection_began_s:
            seconds, line = perf_counter() - self._collection_began_s, None
            caller = sys._getframe().f_back if info["generation"] == 2 else None
            if caller is not None and "collect" in caller.f_code.co_names:
                line = caller.f_code.co_filename, caller.f_lineno
            self._collecting_s[line] = self._collecting_s.get(line, 0.0) + seconds
            self._counted_until_s = until_s + seconds
        self._collection_began_s = 0.0
