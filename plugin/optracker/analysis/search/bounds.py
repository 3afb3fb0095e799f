"""What the predictions so far prove about a recipe that has not been predicted.

Less checkpointing is never slower, and it and a larger batch never need less memory. Compiling and
a fused optimizer make no kernel slower. They and fused kernels never need more memory. A smaller
batch saves no launches and no communication, but its kernels may be faster per sample: it may stay
in the cache, or have fewer pairs of samples. So the kernels of each batch size are timed, on one
GPU. Offload and more parallelism make no kernel much faster.
"""

import math
from collections import defaultdict
from collections.abc import Hashable
from typing import Any, NamedTuple

from optracker.analysis.recipe import DEGREES, Recipe
from optracker.analysis.search.space import COMPILED, FUSED, RECOMPUTED
from optracker.prediction import Prediction
from optracker.prediction.memory import Memory

# Sharding adds copies and takes the casts of weights away. This much holds with it and without.
_SURE = 0.9
# Inductor's launches cost the host more than torch's, so fusing few kernels can lengthen its work.
_EAGER_HOST = 0.7

ALONE: dict[str, Any] = {
    **dict.fromkeys((*DEGREES, "accumulation"), 1),
    "strategy": "ddp",
    "offload": "none",
}


class Shards(NamedTuple):
    """Into how many parts each is split, at most. Offload leaves nothing on the GPU."""

    weights: float
    gradients: float
    optimizer: float

    @classmethod
    def of(cls, recipe: Recipe, gpus: int) -> "Shards":
        stage = {"ddp": 0, "zero1": 1, "zero2": 2}.get(recipe.strategy, 3)
        split = recipe.tensor_parallel * recipe.pipeline_parallel * recipe.expert_parallel
        shards = cls(*(gpus if stage >= least else split for least in (3, 2, 1)))
        if recipe.offload == "none":
            return shards
        return cls(math.inf if recipe.offload == "weights" else shards.weights, math.inf, math.inf)


def _line(recipe: Recipe, gpus: int) -> Hashable:
    """What two recipes must share for one to bound the other: all that has no known order."""
    unordered = recipe._replace(compile=False, optimizer=None, checkpointing="none")
    return gpus, unordered._replace(batch_size=1, accumulation=1)


def _hosted(recipe: Recipe) -> Hashable:
    """What decides how much offload keeps on the hosts."""
    return recipe.offload, recipe.strategy, recipe.optimizer, recipe.accumulation > 1


def _as_tuned(first: Recipe, second: Recipe) -> bool:
    fused = first.optimizer in (second.optimizer, "fused")
    return fused and COMPILED[first.compile] >= COMPILED[second.compile]


def _no_slower(first: Recipe, second: Recipe) -> bool:
    recomputes_less = RECOMPUTED[first.checkpointing] <= RECOMPUTED[second.checkpointing]
    is_alike = first.fused_kernels == second.fused_kernels
    return recomputes_less and is_alike and _as_tuned(first, second)


def _host_share(known: Recipe, recipe: Recipe) -> float:
    """The part of the `known` recipe's host time that the other has at least."""
    return _EAGER_HOST if known.compile != recipe.compile != "reduce-overhead" else 1.0


def alone(recipe: Recipe) -> Recipe:
    """The recipe cut down to one batch on one GPU. CUDA graphs go, as they change no kernel."""
    compiled = min(recipe.compile, True, key=COMPILED.__getitem__)
    return recipe._replace(compile=compiled, **ALONE)


def _fewer_launches(recipe: Recipe) -> int:
    """A stage launches only its own blocks, and a loop over the experts only the GPU's own."""
    return recipe.pipeline_parallel * recipe.expert_parallel


class _Alone(NamedTuple):
    """The times of one batch on one GPU. Sharding leaves at least the share `kept` of them."""

    passes_ms: float
    update_ms: float
    host_ms: float
    kept: float


class _Timed(NamedTuple):
    recipe: Recipe
    probe: Recipe
    step_ms: float
    host_ms: float


class Least(NamedTuple):
    """The least that a recipe's fed step takes, and the least that the host needs to launch it."""

    step_ms: float
    host_ms: float


class TimeBound:
    """A lower bound on a recipe's time on one kind of GPU, at any count."""

    def __init__(self) -> None:
        self.probed: set[Recipe] = set()
        self._alone: dict[int, dict[Recipe, _Alone]] = defaultdict(dict)  # by batch size
        self._lines: dict[Hashable, list[_Timed]] = defaultdict(list)

    def learn(self, recipe: Recipe, gpus: int, step: Prediction) -> None:
        timed = _Timed(recipe, alone(recipe), step.fed_step_ms, step.host_time_ms)
        self._lines[_line(recipe, gpus)].append(timed)
        if gpus == 1 and recipe == alone(recipe):
            self.probed.add(recipe)
            times_ms = defaultdict(float, step.phase_ms)
            self._alone[recipe.batch_size][recipe] = _Alone(
                times_ms["forward"] + times_ms["backward"],
                times_ms["optimizer"],
                step.host_time_ms,
                _SURE if "mixed" in step.options.precision else 1.0,
            )

    def least(self, recipe: Recipe, gpus: int) -> Least:
        step_ms, host_ms, probe, shards = 0.0, 0.0, alone(recipe), Shards.of(recipe, gpus)
        batches = recipe.accumulation / recipe.gpus_per_rank
        is_split = max(recipe.tensor_parallel, recipe.expert_parallel) > 1
        for other, one in self._alone[recipe.batch_size].items():
            if _no_slower(other, probe):
                share = _SURE if is_split else one.kept if max(shards) > 1 else 1
                update_ms = one.update_ms / shards.optimizer
                step_ms = max(step_ms, one.passes_ms * batches * share + update_ms)
                if recipe.compile != "reduce-overhead":
                    share *= _host_share(other, probe) / _fewer_launches(recipe)
                    host_ms = max(host_ms, one.host_ms * share)
        for timed in self._lines[_line(recipe, gpus)]:
            if timed.recipe.batch_size >= recipe.batch_size and _no_slower(timed.recipe, recipe):
                kept_ms = timed.host_ms * _host_share(timed.recipe, recipe)
                shortest_ms = timed.step_ms - (timed.host_ms - kept_ms)
                step_ms = max(step_ms, shortest_ms * self._split(timed.probe, recipe.batch_size))
                host_ms = max(host_ms, kept_ms)
        return Least(max(step_ms, host_ms), host_ms)

    def _split(self, probe: Recipe, size: int) -> float:
        """The share of a step that is left at a smaller batch. Only its kernels can get faster."""
        if size == probe.batch_size:
            return 1.0
        large = self._alone[probe.batch_size].get(probe)
        small = self._alone[size].get(probe._replace(batch_size=size))
        if not (large and small and large.passes_ms):
            return 0.0
        return min(small.passes_ms / size / (large.passes_ms / probe.batch_size), 1.0)


class MemoryBound:
    """A lower bound on a recipe's memory, shared by the GPUs that run the same kernels."""

    def __init__(self, trained_share: float, batch_power: int) -> None:
        self._trained_share, self._batch_power = trained_share, batch_power
        self._state_bytes = (0.0, 0.0, 0.0)  # unsharded, in the order of `Shards`
        self._activations: dict[Recipe, int] = {}
        self._lines: dict[Hashable, list[tuple[Recipe, Memory]]] = defaultdict(list)
        self._host_bytes: dict[Hashable, float] = {}  # over all nodes

    def learn_host(self, recipe: Recipe, step: Prediction) -> None:
        if recipe.pipeline_parallel == 1:  # whose fullest node has more than its share
            self._host_bytes[_hosted(recipe)] = step.host_memory_bytes * step.options.nodes

    def least_host_bytes(self, recipe: Recipe, nodes: int) -> float:
        """The hosts share the offloaded state, however many GPUs they have."""
        return self._host_bytes.get(_hosted(recipe), 0.0) / nodes

    def learn(self, recipe: Recipe, gpus: int, memory: Memory) -> None:
        if recipe.compile == "reduce-overhead":  # whose graphs keep a pool of their own
            return
        self._lines[_line(recipe, gpus)].append((recipe, memory))
        if recipe.gpus_per_rank == recipe.expert_parallel == 1 and recipe.offload == "none":
            alike = recipe._replace(strategy="", accumulation=1)
            known_bytes = self._activations.get(alike, memory.activations_bytes)
            self._activations[alike] = min(known_bytes, memory.activations_bytes)
        if max(Shards.of(recipe, gpus)) == 1 and not any(self._state_bytes):
            weights_bytes = memory.weights_bytes
            gradients_bytes = weights_bytes * self._trained_share
            self._state_bytes = (weights_bytes, gradients_bytes, memory.optimizer_bytes)

    def least_bytes(self, recipe: Recipe, gpus: int) -> float:
        shards = zip(self._state_bytes, Shards.of(recipe, gpus), strict=True)
        weights, gradients, optimizer = (size / parts for size, parts in shards)
        known = self._activations.items()
        activations = max((size * self._share(other, recipe) for other, size in known), default=0.0)
        activations *= _SURE / recipe.gpus_per_rank
        # Only accumulation keeps the gradients beside the activations.
        passing = (
            gradients + activations if recipe.accumulation > 1 else max(gradients, activations)
        )
        least = weights + optimizer + passing
        for other, memory in self._lines[_line(recipe, gpus)]:
            if share := self._share(other, recipe):
                held = memory.weights_bytes + memory.optimizer_bytes
                if recipe.accumulation > 1 or other.accumulation == 1:
                    held += memory.gradients_bytes
                # The driver's context is not the same on all of these GPUs.
                cached = max(memory.reserved_bytes - sum(memory[:4]), 0)
                least = max(least, held + (memory.activations_bytes + cached) * share)
        return least

    def _share(self, known: Recipe, recipe: Recipe) -> float:
        """The part of the `known` recipe's activations that the other has at least."""
        is_frugal = RECOMPUTED[known.checkpointing] >= RECOMPUTED[recipe.checkpointing]
        is_frugal &= FUSED[known.fused_kernels] >= FUSED[recipe.fused_kernels]
        if is_frugal and _as_tuned(known, recipe):
            return min(recipe.batch_size / known.batch_size, 1.0) ** self._batch_power
        return 0.0
