"""Reading the frames of a thread that is running, without ever letting it run meanwhile.

Before Python 3.12, making a frame's object or its locals can start a garbage collection. That runs
Python code, which can hand the interpreter back to the other thread, whose frame is then gone in
the middle of being read. So each read here is one call into C, with collection off. No bytecode
runs in it, and so no other thread sees that collection was off.
"""

import gc
import sys
from collections.abc import Iterator
from itertools import accumulate, chain, islice, repeat, takewhile
from types import FrameType
from typing import Any


def stack_of(thread_id: int) -> list[FrameType]:
    """The thread's frames, innermost first."""
    every_top: Iterator[Any] = islice(iter(sys._current_frames, None), 1)
    top: Iterator[Any] = map(dict.get, every_top, [thread_id])
    return _at_once(takewhile(bool, accumulate(chain(top, repeat("f_back")), getattr)))


def self_of(frame: FrameType) -> Any:
    """Only for a function that rebinds no local: freeing the old value could run Python code."""
    return _at_once(map(getattr, [frame], ["f_locals"]))[0].get("self")


def _at_once(reads: Iterator[Any]) -> list[Any]:
    """`reads` must be made of built-ins alone."""
    guarded = chain(iter(gc.disable, None), reads, iter(gc.enable, None))
    chosen = map((reads, guarded).__getitem__, islice(iter(gc.isenabled, None), 1))
    return list(chain.from_iterable(chosen))
