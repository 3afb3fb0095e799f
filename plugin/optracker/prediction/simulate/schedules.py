"""The order in which the ranks of a pipeline run their micro-batches: 1F1B, plain or interleaved.

Stage `s` is on rank `s % ranks`, as in torch.distributed.pipelining and in Megatron.
"""

from functools import lru_cache
from typing import NamedTuple


class Turn(NamedTuple):
    """One micro-batch's forward or backward pass through one stage."""

    stage: int
    backward: bool
    batch: int


class Schedule(NamedTuple):
    ranks: int
    stages_per_rank: int
    batches: int

    @property
    def stages(self) -> int:
        return self.ranks * self.stages_per_rank

    @property
    def rounds(self) -> int:
        return max(self.batches // self.ranks, 1)

    @property
    def round_batches(self) -> int:
        """How many micro-batches an interleaved rank runs on one stage before it takes its next."""
        return self.batches // self.rounds if self.stages_per_rank > 1 else self.ranks

    def shortened(self, rounds: int) -> "Schedule":
        return self._replace(batches=min(rounds * self.round_batches, self.batches))

    def turns_of(self, rank: int) -> list[Turn]:
        """Some forward passes, then one forward and one backward in turn, then the rest."""
        own, size, total = self.stages_per_rank, self.round_batches, self.batches
        later_ranks = self.ranks - 1 - rank
        warm_up = later_ranks if own == 1 else (own - 1) * size + 2 * later_ranks

        def turn(number: int, backward: bool) -> Turn:
            done, local = divmod(number // size, own)
            stage = (own - 1 - local if backward else local) * self.ranks + rank
            return Turn(stage, backward, done * size + number % size)

        turns = []
        for number in range(own * total + warm_up):
            if number < own * total:
                turns.append(turn(number, False))
            if number >= warm_up:
                turns.append(turn(number - warm_up, True))
        return turns


@lru_cache(maxsize=64)
def in_order(schedule: Schedule) -> list[tuple[Turn, int | None]]:
    """All turns, each after the one whose message it waits for, and with that one's position."""
    left = [schedule.turns_of(rank)[::-1] for rank in range(schedule.ranks)]
    positions: dict[Turn, int] = {}
    found: list[tuple[Turn, int | None]] = []
    for _ in range(sum(map(len, left))):
        for turns in left:
            while turns:
                stage, backward, batch = turns[-1]
                sender = Turn(stage + (1 if backward else -1), backward, batch)
                if 0 <= sender.stage < schedule.stages and sender not in positions:
                    break
                positions[turns[-1]] = len(found)
                found.append((turns.pop(), positions.get(sender)))
        if not any(left):
            return found
    raise AssertionError(f"The ranks of {schedule} wait for each other.")


@lru_cache(maxsize=1024)
def in_flight(schedule: Schedule, rank: int) -> set[tuple[int, tuple[int, ...]]]:
    """At each backward pass: which of the rank's stages runs, and the micro-batches of each."""
    counts, found = [0] * schedule.stages_per_rank, set()
    for stage, backward, _ in schedule.shortened(4).turns_of(rank):
        if backward:
            found.add((stage // schedule.ranks, tuple(counts)))
        counts[stage // schedule.ranks] += -1 if backward else 1
    return found
