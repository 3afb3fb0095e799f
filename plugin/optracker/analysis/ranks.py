"""Compares the ranks of a job: which one the others wait for, why, and what that costs.

Collectives give all ranks the same step time. A slow rank therefore shows only in its own work, or
in how long the others' collectives wait for it.
"""

from collections.abc import Sequence
from statistics import fmean, median, median_low
from typing import Literal, NamedTuple

from optracker.prediction.host_work import HOST_NOISE, NOTABLE_MS
from optracker.trace import RunFacts
from optracker.trace.timings import Rank

Cause = Literal["data_wait_ms", "host_work_ms", "computing_ms"]
"""The field of `Rank` that holds this part of its own work."""

_CAUSES: tuple[Cause, ...] = ("data_wait_ms", "host_work_ms", "computing_ms")
_NOTABLE_SHARE = 0.05
_KERNEL_NOISE = 1.05  # Kernels are steadier than a busy host.
_FULLER, _FULLER_BYTES = 1.1, 2**27


class SlowRank(NamedTuple):
    """The rank that the others wait for.

    Attributes:
        cause: None if the others' collectives wait for it, and its own figures do not say why.
        usual_ms: What the cause takes on the other ranks.
        cost_ms: What the wait adds to each step, and `share` its part of the step.
        alike: The numbers of other ranks that are about as slow, for the same cause.
    """

    rank: Rank
    cause: Cause | None
    usual_ms: float
    cost_ms: float
    share: float
    alike: tuple[int, ...]


def slow_rank(facts: RunFacts) -> SlowRank | None:
    ranks = [rank for rank in facts.ranks or () if rank.step_ms]
    if len(ranks) < 2:
        return None
    step_ms = median(rank.step_ms or 0.0 for rank in ranks)
    usual_ms = {cause: _usual_ms(ranks, cause) for cause in _CAUSES}
    excess_ms = {
        rank.rank: {cause: _excess_ms(rank, cause, usual_ms[cause], facts) for cause in _CAUSES}
        for rank in ranks
    }
    if all(rank.waiting_ms is not None for rank in ranks):
        slow = min(ranks, key=lambda rank: rank.waiting_ms or 0.0)
        waits_ms = [rank.waiting_ms or 0.0 for rank in ranks if rank is not slow]
        cost_ms = median(waits_ms) - (slow.waiting_ms or 0.0)
    else:
        slow = max(ranks, key=lambda rank: sum(excess_ms[rank.rank].values()))
        own_ms = {r: r.host_ms + (r.computing_ms or usual_ms["computing_ms"]) for r in ranks}
        late_ms = own_ms[slow] - median_low(own_ms.values())
        # Queued kernels can hide a host's work, so the others wait only for as long as they idle.
        idle_ms = step_ms - max(usual_ms.values())
        cost_ms = min(sum(excess_ms[slow.rank].values()), late_ms, idle_ms)
    if not _is_notable(cost_ms, step_ms):
        return None
    cause = max(_CAUSES, key=excess_ms[slow.rank].__getitem__)
    least_ms = cost_ms / len(_CAUSES)
    if excess_ms[slow.rank][cause] < least_ms:
        return SlowRank(slow, None, 0.0, cost_ms, cost_ms / step_ms, ())
    alike = tuple(n for n, ms in excess_ms.items() if n != slow.rank and ms[cause] > cost_ms / 2)
    return SlowRank(slow, cause, usual_ms[cause], cost_ms, cost_ms / step_ms, alike)


def silent_ranks(facts: RunFacts) -> list[Rank]:
    """Those that never reported, or stopped before the others did."""
    ranks = facts.ranks or ()
    steps = [rank.last_step for rank in ranks if rank.last_step is not None]
    latest = max(steps, default=0)
    return [
        rank
        for rank in ranks
        if rank == Rank(rank.rank) or (rank.last_step is not None and rank.last_step < latest)
    ]


def fullest_rank(facts: RunFacts) -> tuple[Rank, int] | None:
    """The rank whose memory peaks clearly above the others', with their usual peak in bytes."""
    ranks = sorted((r for r in facts.ranks or () if r.peak_bytes), key=lambda r: r.peak_bytes or 0)
    if len(ranks) < 2:
        return None
    usual_bytes = median_low(rank.peak_bytes or 0 for rank in ranks)
    least_bytes = max(_FULLER * usual_bytes, usual_bytes + _FULLER_BYTES)
    return (ranks[-1], usual_bytes) if (ranks[-1].peak_bytes or 0) > least_bytes else None


def collectives_ms(facts: RunFacts) -> tuple[float, float] | None:
    """The mean time in which a rank's collectives wait for the last rank, and then transfer."""
    ranks = [r for r in facts.ranks or () if r.waiting_ms is not None and r.transfer_ms]
    if not ranks:
        return None
    return fmean(r.waiting_ms or 0.0 for r in ranks), fmean(r.transfer_ms or 0.0 for r in ranks)


def _usual_ms(ranks: Sequence[Rank], cause: Cause) -> float:
    known_ms: list[float] = [ms for rank in ranks if (ms := getattr(rank, cause)) is not None]
    return median_low(known_ms or [0.0])


def _excess_ms(rank: Rank, cause: Cause, usual_ms: float, facts: RunFacts) -> float:
    """What this rank takes longer than is usual, or 0 if noise could explain it."""
    own_ms: float = getattr(rank, cause) or 0.0
    is_kernels = cause == "computing_ms" and facts.hardware in ("cuda", "rocm")
    noise = _KERNEL_NOISE if is_kernels else HOST_NOISE
    return own_ms - usual_ms if own_ms > noise * usual_ms else 0.0


def _is_notable(cost_ms: float, step_ms: float) -> bool:
    return cost_ms >= max(NOTABLE_MS, _NOTABLE_SHARE * step_ms)
