"""The ways to run a job: which hardware to try, and the best recipe for each."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any

from optracker import parsing
from optracker.analysis.assessment import devices_of
from optracker.analysis.fixed import kept_batch, pinned
from optracker.analysis.goal import Goal
from optracker.analysis.largest_batch import largest_batch
from optracker.analysis.mixing import mixing
from optracker.analysis.recipe import Recipe
from optracker.analysis.rows import Row
from optracker.analysis.search import Choice, Trial, best_recipes
from optracker.analysis.search.space import EVERYTHING, Alternatives, Space
from optracker.analysis.search.walk import Progress
from optracker.declarations import takes
from optracker.devices import Device, catalogue
from optracker.devices.offers import cloud_devices, instance_of
from optracker.devices.rent import as_rented, rent
from optracker.errors import OpTrackerError
from optracker.prediction.run_length import RunLength
from optracker.settings import SETTINGS, Settings, group
from optracker.trace import Trace
from optracker.what_ifs import WHAT_IFS, WhatIfs, gpus_per_rank

DEFAULT_COUNTS = (1, 2, 4, 8)
_LARGER_COUNTS = (16, 32, 64, 128, 256, 512)
_CIRCUMSTANCES = {"data_wait_ms", "torch_version"}  # what-ifs that change nothing in a script

_DeviceLike = str | os.PathLike[str] | Device
Lists = Mapping[str, Sequence[Any]]
"""The values to try, by what-if."""


@dataclass(frozen=True, repr=False, eq=False)
class Plan:
    """The ways to run a job.

    Attributes:
        estimates: Strictly ranked, best first.
        unsupported: Why choices were left out.
        fixed: What was not searched although no list gave it, and why.
    """

    trace: Trace
    settings: Settings
    estimates: Sequence[Row]
    unsupported: Sequence[str]
    fixed: Sequence[str] = ()

    @property
    def goal(self) -> Goal:
        return Goal.of(self.settings)

    @property
    def allowed(self) -> list[Row]:
        return [row for row in self.estimates if self.goal.objection(row) is None]

    @cached_property
    def shortlist(self) -> list[Row]:
        return self.goal.shortlist(self.estimates)

    @property
    def best(self) -> Row | None:
        """The recommended row. Every output leads with it."""
        return next(iter(self.shortlist), None)

    @property
    def listed(self) -> list[Row]:
        """The recommended row, then the others by their rank."""
        return sorted(self.estimates, key=lambda row: row is not self.best)

    @property
    def recommendation(self) -> str:
        return self.goal.plan_recommendation(self.estimates)

    @cached_property
    def baseline(self) -> Row | None:
        """The job unchanged, at its own count of the GPU that the run is about."""
        device = self.settings.main_device(self.trace.facts.gpu)
        if all(row.prediction.device.name != device.name for row in self.estimates):
            device = self.listed[0].prediction.device
        changes: dict[str, Any] = dict.fromkeys(WHAT_IFS.keys() - _CIRCUMSTANCES)
        try:
            row = Row.of(self.trace, device, replace(self.settings, **changes))
        except OpTrackerError:  # the job asks for something that this GPU lacks
            return None
        return row.over(row.length._replace(shared=True))


_KEYWORDS = {name: SETTINGS[name] for name in (*group("run"), *WHAT_IFS)}


@takes(_KEYWORDS)
def plan(
    trace: Trace, devices: _DeviceLike | Iterable[_DeviceLike] | None = None, **keywords: Any
) -> list[Row]:
    """The ways to run `trace` that fit and meet the limits, strictly ranked.

    There is a row for each GPU, count and combination of the what-ifs that are given, each as a
    value or a list. Its strategy, batch, checkpointing, compile and optimizer, where not given,
    are the best that were found. Each row has `what_ifs`, `trainer_args`, `code`, `prediction`,
    `samples_per_s`, `mfu`, `steps`, `hours`, `cost_usd` and `verdict`. `recommended` is true for
    the one that `optracker plan` recommends. The other keywords are the settings of the whole run,
    as docs/configuration.md lists them.

    Example:
        >>> best = plan(trace, ["L4", "H100"], total_steps=100_000, deadline_hours=12)[0]
        >>> best.name, best.hours, best.cost_usd, best.trainer_args

    Raises:
        OpTrackerError: If none is left. The message names the nearest.
    """
    of_run = {name: keywords.pop(name) for name in group("run") if name in keywords}
    WhatIfs(**dict.fromkeys(keywords))  # refuses a keyword that is no what-if either
    targets: Any = catalogue() if devices == "all" else devices
    settings = Settings(targets=targets, **of_run)
    if settings.targets:
        settings = replace(settings, device=settings.targets[0])
    elif devices is not None:
        raise OpTrackerError("devices is empty. Name a GPU, or pass None for the usual ones.")
    lists = {name: parsing.items(value) for name, value in keywords.items() if value is not None}
    found = search(trace, settings, lists, refine_beaten=True)
    if not found.allowed:
        raise OpTrackerError(" ".join([found.recommendation, *found.fixed]))
    return [replace(row, recommended=row is found.best) for row in found.allowed]


def search(
    trace: Trace,
    settings: Settings,
    lists: Lists,
    alternatives: Alternatives = EVERYTHING,
    progress: Progress[Any] = iter,
    *,
    refine_beaten: bool = False,
    any_framework: bool = False,
) -> Plan:
    """`lists` beat the settings' what-ifs. Unless counts are given, they grow until one fits."""
    _check(trace, settings)
    given = {*lists, *settings.what_ifs}
    keeps = not settings.split_batch and mixing(trace) is not None
    space = Space(trace, alternatives, keeps_batch=keeps, any_framework=any_framework)
    outcomes: list[tuple[Choice, Row | OpTrackerError]] = []
    larger = () if keeps or "gpus" in given else _LARGER_COUNTS
    for more in ({}, *({"gpus": [count]} for count in larger)):
        among = choices(trace, settings, {**lists, **more})
        among = [choice for choice in among if all(choice != old for old, _ in outcomes)]
        found = best_recipes(trace, among, space, refine_beaten=refine_beaten, progress=progress)
        rows = [_row(trace, settings, each) if isinstance(each, Trial) else each for each in found]
        outcomes += zip(among, rows, strict=True)
        if {row.prediction.peak_overflows for _, row in outcomes if isinstance(row, Row)} != {True}:
            break
    ranked = _ranked(trace, settings, outcomes)
    left_out = filter(None, [space.why_not_resized])
    fixed = [*(kept_batch(trace, given) if keeps else ()), *pinned(trace, settings, lists)]
    return replace(ranked, unsupported=[*ranked.unsupported, *left_out], fixed=fixed)


def at_largest_batches(
    trace: Trace, settings: Settings, lists: Lists, progress: Progress[Any] = iter
) -> Plan:
    """Plan each choice at the largest batch that fits it, or at 1. The run keeps its samples."""
    _check(trace, settings)
    settings = replace(settings, split_batch=True)  # other batches are what was asked for
    length = RunLength.of(trace.facts, settings.total_steps)._replace(shared=True, divisible=True)

    def row_at(choice: Choice, batch_size: int) -> Row:
        return Row.of(
            trace, choice.device, settings, **{**choice.what_if, "batch_size": batch_size}
        )

    def largest(choice: Choice) -> Row:
        size = largest_batch(lambda n: row_at(choice, n).prediction, trace.facts.batch_size or 1)
        return replace(row_at(choice, size or 1).over(length), split_batch=True)

    outcomes: list[tuple[Choice, Row | OpTrackerError]] = []
    for choice in progress(choices(trace, settings, lists)):
        try:
            outcomes.append((choice, largest(choice)))
        except OpTrackerError as error:
            outcomes.append((choice, error))
    return _ranked(trace, settings, outcomes)


def choices(trace: Trace, settings: Settings, lists: Lists) -> list[Choice]:
    """Pair each GPU with each combination of the listed values, on as few nodes as hold it."""
    values = {name: [value] for name, value in settings.what_ifs.items()}
    for name, listed in lists.items():
        if not listed:
            noun = "GPU count" if name == "gpus" else name
            raise OpTrackerError(f"A plan needs at least one {noun}, and the list is empty.")
        values[name] = list(dict.fromkeys(getattr(WhatIfs(**{name: v}), name) for v in listed))
    names = [name for name in WHAT_IFS if name in values and name != "gpus"]
    devices = devices_of(trace, settings)
    if settings.cloud and settings.targets is None and settings.device == "auto":
        devices = replace(settings, targets=tuple(cloud_devices(settings.cloud))).target_devices()
    found = []
    for device, combination in product(devices, product(*(values[name] for name in names))):
        given = {name: v for name, v in zip(names, combination, strict=True) if v is not None}
        for gpus in values.get("gpus") or _counts(trace, device, settings, given):
            nodes = given.get("nodes") and min(given["nodes"], gpus)
            rented = rent(device, gpus, nodes, settings.prices, settings.cloud, settings.spot)
            nodes = nodes or (rented and rented.instances) or math.ceil(gpus / device.gpus_per_node)
            what_if = given | {"gpus": gpus, "nodes": nodes}
            price = None if rented is None else rented.usd_per_hour
            found.append(Choice(as_rented(device, rented), what_if, price))
    return found


def _counts(
    trace: Trace, device: Device, settings: Settings, given: Mapping[str, Any]
) -> list[int]:
    """The usual ones and the job's own, each rounded up to what can be rented."""
    if not settings.split_batch and mixing(trace):
        job = Recipe.of_job(trace)
        return [job.ranks(trace.facts.world_size or 1) * gpus_per_rank({**job._asdict(), **given})]
    counts = {*DEFAULT_COUNTS, trace.facts.world_size or 1}
    if named := instance_of(device):
        counts = {named.gpus}
    whole = {**given, "context_parallel": 1}  # the experts may be shared within a sequence
    sharing = math.lcm(gpus_per_rank(given), gpus_per_rank(whole) * given.get("expert_parallel", 1))
    sharing *= gpus_per_rank(trace.facts.traced_what_ifs or {})
    paid = {
        rented.gpus if (rented := rent(device, count, cloud=settings.cloud)) else count
        for count in counts
    }
    return sorted({math.ceil(count / sharing) * sharing for count in paid})


def _check(trace: Trace, settings: Settings) -> None:
    limits = Goal.of(settings).limits
    if limits and RunLength.of(trace.facts, settings.total_steps).steps is None:
        raise OpTrackerError(
            f"The trace does not say how long the run is, so {limits} cannot be checked. "
            "Set total_steps (--total-steps)."
        )


def _row(trace: Trace, settings: Settings, trial: Trial) -> Row:
    row = Row.around(trace, trial.prediction, trial.what_if, settings)
    return replace(row.over(row.length._replace(shared=True)), split_batch=settings.split_batch)


def _ranked(
    trace: Trace, settings: Settings, outcomes: Sequence[tuple[Choice, Row | OpTrackerError]]
) -> Plan:
    rows = [row for _, row in outcomes if isinstance(row, Row)]
    worked = {pair for choice, row in outcomes if row in rows for pair in choice.what_if.items()}
    refusals = [(choice, error) for choice, error in outcomes if isinstance(error, OpTrackerError)]
    for choice, error in refusals:
        untried = {name for name, _ in choice.what_if.items() - worked} - {"gpus", "nodes"}
        if untried or not rows:  # a mistake, not one GPU's limit
            raise error
    reasons = list(dict.fromkeys(str(error) for _, error in refusals))
    return Plan(trace, settings, Goal.of(settings).ranked(rows), reasons)
