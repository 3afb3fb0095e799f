"""What limits a step and, if it does not fit, the nearest way to run it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from optracker.analysis import units
from optracker.analysis.breakdown import PHASES, step_split_ms
from optracker.analysis.labels import short_source
from optracker.analysis.mixing import mixing, why_batch_is_kept
from optracker.analysis.owners import host_work_parts, owner_of
from optracker.analysis.recipe import Recipe, described
from optracker.analysis.search import Choice, Trial, best_recipes
from optracker.analysis.search.space import Space
from optracker.prediction import Prediction
from optracker.prediction.features import FEATURES
from optracker.trace import Trace

WORTHWHILE_GAIN = 0.05

_WAYS_TO_FIT = {
    name: [move.value for move in feature.moves if move.frees_memory and move.search]
    for name, feature in FEATURES.items()
}
_FEWEST_CHANGES = 1e3  # as a margin, which no gain in time outweighs
_MOST_GPUS = 512

_BOUNDS = {
    "data": "data loading",
    "host": "the host",
    "bandwidth": "memory bandwidth",
    "compute": "compute",
    "communication": "communication",
    "offload": "offload",
}


def verdict(
    trace: Trace,
    step: Prediction,
    what_if: Mapping[str, Any],
    rivals: Sequence[Prediction] = (),
    *,
    split_batch: bool = False,
) -> str:
    """One or two sentences. `rivals` are the same step on other GPUs."""
    keeps_batch = not split_batch and mixing(trace) is not None
    name = step.device.name
    bound = f"bound by {_BOUNDS[step.bound_by]}{_evidence(trace, step)}"
    if step.fills_up:
        return _of_growth(step, bound)
    if step.fits is False:
        need = memory_need(step)
        finding = f"On {name} the step does not fit (it needs {need}) and would be {bound}."
        return f"{finding} {_way_to_fit(trace, step, what_if, rivals, keeps_batch)}".rstrip()
    if step.near_limit and step.gpu_overflows:
        finding = f"On {name} the step is {bound}, and may not fit: it needs {memory_need(step)}."
        return f"{finding} {_way_to_fit(trace, step, what_if, rivals, keeps_batch)}".rstrip()
    if step.near_limit:
        growth = f"the GPU is nearly full at its end, since {step.leaks[0].cause}"
        return f"On {name} the step is {bound}, and the run may not fit: {growth}."
    if step.fits is None and step.memory is not None:
        doubt = f"it needs {memory_need(step)} without {units.listed(step.fit_doubts)}"
        bound += f", and its fit is unknown ({doubt})"
    of_host = f" Offload needs {host_need(step)}." if step.host_memory_bytes else ""
    return f"On {name} the step is {bound}.{of_host}"


def waits_of(step: Prediction) -> str:
    """What `exposed_communication_ms` consists of."""
    return "the bubble and collectives" if step.options.pipeline_parallel > 1 else "collectives"


def host_need(step: Prediction) -> str:
    """Such as "120 GiB of the host's memory, which has 64"."""
    host = "the host's" if step.options.nodes == 1 else "each node's"
    room = step.device.host_memory_gib
    need = f"{units.gib(step.host_memory_bytes)} GiB of {host} memory"
    return f"{need}, which has {room:g}" if room else need


def memory_need(step: Prediction) -> str:
    need = f"{units.gib(step.peak_memory_bytes or 0)} of {step.device.memory_gib:.1f} GiB"
    if step.host_overflows:
        return f"{need}, and {host_need(step)}" if step.gpu_overflows else host_need(step)
    if step.fills_up:
        return f"{need} at first and is {filling(step)}"
    return f"about {need}, which is too close to call" if step.near_limit else need


def filling(step: Prediction) -> str:
    """When the GPU is full, and why."""
    of_run = "" if step.run_steps is None else f" of {math.ceil(step.run_steps):,}"
    return f"full near step {step.out_of_memory_step:,}{of_run}, since {step.leaks[0].cause}"


def _of_growth(step: Prediction, bound: str) -> str:
    if step.fits is False:
        fit = "the run does not fit: the GPU is"
    else:
        fit = f"the fit depends on {units.listed(step.fit_doubts)}: the GPU would be"
    return f"On {step.device.name} the step is {bound}, and {fit} {filling(step)}."


def _evidence(trace: Trace, step: Prediction) -> str:
    of_step = f"of {units.figure(step.run_time_ms)} ms"
    if step.bound_by == "data":
        return f": it waits {units.figure(step.data_wait_ms)} {of_step} for batches"
    if step.bound_by == "communication":
        return f": {waits_of(step)} add {units.figure(step.exposed_communication_ms)} {of_step}"
    if step.bound_by == "offload":
        cause = "paging adds" if step.options.offload == "none" else "copies and the CPU add"
        return f": {cause} {units.figure(step.exposed_offload_ms)} {of_step}"
    if step.bound_by != "host":
        return ""
    if step.host_work_ms > step.host_time_ms:
        owners = units.listed(list(map(owner_of, host_work_parts(trace))), 2) or "a slow rank"
        spent = f"{units.figure(step.host_work_ms)} {of_step}"
        return f": it spends {spent} outside operators, in {owners}"
    split_ms = step_split_ms(step)
    busy = f": the GPU computes for {units.figure(sum(split_ms[p] for p in PHASES))} {of_step}"
    if not step.syncs:
        return busy
    lines = sorted(step.syncs, key=step.syncs.__getitem__, reverse=True)
    syncs = units.counted(sum(step.syncs.values()), "sync")
    return f"{busy}, with {syncs} at {units.listed(list(map(short_source, lines)))}"


def _way_to_fit(
    trace: Trace,
    step: Prediction,
    what_if: Mapping[str, Any],
    rivals: Sequence[Prediction],
    keeps_batch: bool,
) -> str:
    """The fewest changes that do it on the same GPUs or, if no other kind has room, on more."""
    roomy = [rival.device.name for rival in rivals if rival.fits]
    elsewhere = f"As it is, it fits on {units.listed(roomy)}." if roomy else ""
    now, gpus = Recipe.of(step.options), step.options.gpus
    space = Space(trace, _WAYS_TO_FIT, now, gpus, keeps_batch=keeps_batch)
    settled = {name: value for name, value in what_if.items() if name not in Recipe._fields}
    count = gpus
    while count <= max(_MOST_GPUS, gpus):
        nodes = (
            step.options.nodes if count == gpus else math.ceil(count / step.device.gpus_per_node)
        )
        choice = Choice(step.device, settled | {"gpus": count, "nodes": nodes})
        (found,) = best_recipes(trace, [choice], space, margin=_FEWEST_CHANGES, nearest=False)
        if isinstance(found, Trial) and found.prediction.over(step.length).fills_up:
            return elsewhere  # the notes name what builds up, which no recipe cures
        if isinstance(found, Trial) and found.prediction.fits:
            changes = described(found.recipe, now, count, bool(step.options.batch_size))
            where = "" if count == gpus else f" on {count} GPUs"
            need = units.gib(found.prediction.peak_memory_bytes or 0)
            also = (
                f" and {host_need(found.prediction)}" if found.prediction.host_memory_bytes else ""
            )
            way = f"With {units.listed(changes, 5)} it would fit{where}, in {need} GiB{also}."
            return f"{way} {elsewhere}"
        if keeps_batch:
            return f"{why_batch_is_kept(trace, 'its batch was not split or spread')} {elsewhere}"
        if count == gpus and roomy:
            break
        count *= 2
    return elsewhere
