"""The what-ifs `gpus`, `nodes` and `strategy`: which of DDP and sharding the mesh calls for."""

import math
from dataclasses import replace
from typing import Literal

from optracker.costs import Work
from optracker.costs.optimizers import share_of_launch
from optracker.devices import Device
from optracker.errors import OpTrackerError, listed
from optracker.parsing import PRECISIONS
from optracker.prediction.feature import Feature, Move, Rewrite
from optracker.prediction.graph import Graph, Group
from optracker.prediction.options import Options
from optracker.prediction.passes.parallel.ddp import all_reduce_gradients, without_buckets
from optracker.prediction.passes.parallel.deepspeed import hold_as_deepspeed
from optracker.prediction.passes.parallel.flat_gradients import differentiate_frozen
from optracker.prediction.passes.parallel.megatron import (
    NANOTRON,
    follows_megatron,
    hold_as_megatron,
    record_streams,
    shard_as_nanotron,
    without_overlap,
)
from optracker.prediction.passes.parallel.sharding import Sharding, shard
from optracker.prediction.timing.hardware import HALVES
from optracker.trace import RunFacts, Trace, dtype_bytes
from optracker.trace.caching import computed_once
from optracker.what_ifs import MODEL_PARALLEL, WhatIfs, gpus_per_rank

ZERO_STAGES: dict[str, Literal[1, 2, 3]] = {"zero1": 1, "zero2": 2, "fsdp": 3, "hsdp": 3}


class Gpus(Feature):
    name = "gpus"

    def check_device(self, asked: WhatIfs, device: Device) -> None:
        gpus = asked.gpus or 1
        if (asked.nodes or 1) > gpus:
            raise OpTrackerError(
                f"gpus={gpus} cannot fill nodes={asked.nodes}. gpus is the total over all nodes."
            )
        given = asked.what_ifs
        if gpus % gpus_per_rank(given):
            degrees = [f"{name}={given[name]}" for name in MODEL_PARALLEL if given.get(name, 1) > 1]
            raise OpTrackerError(
                f"{' times '.join(degrees)} does not divide gpus={gpus}. "
                "Set gpus to a multiple of it."
            )

    def phrase(self, options: Options) -> str | None:
        if options.gpus == 1:
            return None
        nodes = f" on {options.nodes} nodes" if options.nodes > 1 else ""
        ways = [Strategy().label(options.strategy)] if options.replicas > 1 else []
        for name in (*MODEL_PARALLEL, "expert_parallel"):
            if (degree := getattr(options, name)) > 1:
                ways.append(f"{name.replace('_', ' ')}ism over {degree}")
        return f"{options.gpus} GPUs{nodes} with {listed(ways, len(ways))}"


class Nodes(Feature):
    """The number of nodes needs no pass: the mesh tells which collectives cross the network."""

    name = "nodes"


class Strategy(Feature):
    name = "strategy"
    moves = (
        Move("ddp", "DDP", "common"),
        Move("zero1", "ZeRO-1"),
        Move("zero2", "ZeRO-2", "thorough"),
        Move("fsdp", "FSDP", "common", frees_memory=True),
        Move("hsdp", "HSDP", "thorough"),
    )

    def undo(self, step: Rewrite) -> None:
        facts = step.trace.facts
        if (facts.world_size or 1) > 1 or facts.strategy == "ddp":
            step.apply(without_buckets)

    def apply(self, step: Rewrite) -> None:
        options, facts, recorded = step.options, step.trace.facts, recorded_shards(step.trace)
        mesh = options.mesh
        if options.is_sharded:
            groups = mesh.group("shard"), mesh.group("data")
            dtypes = gather_dtype(step), facts.reduce_dtype or facts.gradient_dtype
            # DeepSpeed reduces in every batch, whatever the loop asks for.
            defers = bool(facts.defers_reduction and not facts.deepspeed)
            how = Sharding(ZERO_STAGES[options.strategy], *groups, *dtypes, recorded)
            is_flat = facts.fsdp_version == 1
            how = how._replace(defers=defers and options.accumulation > 1, is_flat=is_flat)
            if options.strategy == "zero2" and _gathers_in_every_batch(facts, how.defers):
                how = how._replace(stage=3, reshards=False)
            if is_flat and recorded == 1 and not all(p.trainable for p in step.trace.parameters):
                step.apply(differentiate_frozen)
            step.apply(shard, how)
        else:
            if recorded > 1:
                step.apply(shard, Sharding(3, Group(1), recorded=recorded))
            if mesh.data > 1 and step.trains:
                step.apply(all_reduce_gradients, mesh.group("data"))
        if adds_deepspeed(step.trace):
            stage = ZERO_STAGES.get(options.strategy, 0)
            step.apply(hold_as_deepspeed, stage, mesh.shard, PRECISIONS[options.precision][0])
        if options.is_sharded or options.replicas < options.gpus or options.expert_parallel > 1:
            step.apply(launch_for_own_share)
        if keeps_whole_gradients(options):
            if follows_megatron(facts) and (dtype := gather_dtype(step)) in HALVES:
                step.apply(hold_as_megatron, dtype, options.is_sharded)
                if facts.framework == NANOTRON and options.is_sharded:
                    step.apply(shard_as_nanotron)
                if facts.framework == NANOTRON and not options.has_torch(2, 8):
                    step.apply(record_streams)
            if facts.overlaps_reduction is False and options.replicas > 1:
                step.apply(without_overlap)


def launch_for_own_share(graph: Graph) -> Graph:
    """A launch of a foreach kernel takes only so many elements, so a GPU's share needs fewer."""

    def recounted(work: Work) -> Work:
        most = max(share_of_launch(len(graph.parameters), work.elements), 1)
        return work._replace(launches=min(work.launches, most)) if work.kind == "foreach" else work

    changed = {
        action: replace(action, works=works)
        for action in {node.action for node in graph.nodes if node.stage == "optimizer"}
        if (works := tuple(map(recounted, action.works))) != action.works
    }
    nodes = [
        node.doing(changed[node.action]) if node.action in changed else node for node in graph.nodes
    ]
    return replace(graph, nodes=nodes)


def keeps_whole_gradients(options: Options) -> bool:
    return not options.is_sharded or options.strategy == "zero1"


def _gathers_in_every_batch(facts: RunFacts, defers: bool) -> bool:
    """FSDP frees the weights after each backward, but for its first version under `no_sync`.

    It shards any job whose framework is known, unless that job uses DeepSpeed.
    """
    return bool(facts.framework) and not (facts.deepspeed or (facts.fsdp_version == 1 and defers))


def adds_deepspeed(trace: Trace) -> bool:
    """Whether DeepSpeed's master weights and buffers are missing. A live trace shows them."""
    facts = trace.facts
    return bool(facts.deepspeed and facts.optimizers) and facts.origin == "dry"


def gather_dtype(step: Rewrite) -> str | None:
    """The dtype in which the weights are handed to forward. None is their own."""
    weights, autocast = PRECISIONS[step.options.precision]
    if follows_megatron(step.trace.facts):
        return autocast or weights
    return weights if adds_deepspeed(step.trace) else step.trace.facts.gather_dtype or autocast


@computed_once
def recorded_shards(trace: Trace) -> int:
    """Into how many parts the traced run divided its weights."""
    facts, step = trace.facts, trace.records[0]
    if facts.origin == "dry" or (facts.world_size or 1) == 1:
        return 1
    if facts.strategy in ZERO_STAGES:
        replicas = (facts.nodes or 1) if facts.strategy == "hsdp" else 1
        parts = gpus_per_rank({**(facts.traced_what_ifs or {}), "context_parallel": 1})
        return max((facts.world_size or 1) // (replicas * parts), 1)
    # A plain loop does not say, but FSDP2's parameters have their whole shapes.
    held_bytes = sum(storage.size_bytes for storage in step.storages if storage.role == "parameter")
    if not held_bytes or not any(name.startswith("FSDP::") for name, *_ in step.ranges):
        return 1
    whole_bytes = sum(math.prod(p.shape) * dtype_bytes(p.dtype) for p in trace.parameters)
    return max(round(whole_bytes / held_bytes), 1)
