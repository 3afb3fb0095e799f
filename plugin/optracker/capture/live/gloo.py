"""Letting gloo's collectives end before the profiler stops.

Each writes its end into the profiler's record from a thread of its own. If that comes after the
stop, the record is freed, and the write corrupts the heap. DDP does not prevent it: the thread
wakes training first, and on a busy machine may get to write only much later.
"""

import json
import time

import torch
from torch import distributed

# A collective may wait for a rank that waits for us, and two that end out of turn look unfinished.
_LIMIT_S = 1.0
_POLL_S = 0.001


def wait_for_collectives() -> None:
    if not (distributed.is_available() and distributed.is_initialized()):
        return
    dump = getattr(torch._C._distributed_c10d, "_dump_fr_trace_json", None)
    if dump is None:  # an older torch cannot say, but its threads get a turn
        time.sleep(10 * _POLL_S)
        return
    deadline_s = time.monotonic() + _LIMIT_S
    while _is_busy(dump(includeCollectives=False)) and time.monotonic() < deadline_s:
        time.sleep(_POLL_S)


def _is_busy(flight_record: bytes) -> bool:
    """The record is gloo's alone. NCCL keeps another."""
    groups = json.loads(flight_record).get("pg_status", {}).values()
    return any(g["last_completed_collective"] != g["last_enqueued_collective"] for g in groups)
