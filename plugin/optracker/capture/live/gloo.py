"""Letting gloo's collectives end before the profiler stops.

Each writes its end into the profiler's record from a thread of its own. If that comes after the
stop, the record is freed, and the write corrupts the heap. DDP does not prevent it: the thread
wakes training first, and on a busy machine may get to write only much later.
"""

import json
import time

import torch

# A collective may wait for a rank that waits for us, and two that end out of turn look unfinished.
_LIMIT_S = 1.0
_POLL_S = 0.001


def wait_for_collectives() -> None:
    deadline_s = time.monotonic() + _LIMIT_S
    while _is_busy() and time.monotonic() < deadline_s:
        time.sleep(_POLL_S)


def _is_busy() -> bool:
    """By gloo's flight recorder, where torch has one. NCCL has another, and is not at risk."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return False
    dump = getattr(torch._C._distributed_c10d, "_dump_fr_trace_json", lambda **_: "{}")
    groups = json.loads(dump(includeCollectives=False)).get("pg_status", {}).values()
    return any(g["last_completed_collective"] != g["last_enqueued_collective"] for g in groups)
