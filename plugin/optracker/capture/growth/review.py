"""Tell what builds up from what replaces the last step's tensors, and from state made once."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import fmean

import torch

from optracker.capture.growth.heap import Place, places_of
from optracker.capture.growth.statements import Store, is_own, release_of, variables_set_at
from optracker.capture.growth.watchlist import Cohort, Survivor, Watchlist
from optracker.trace import Step, Trace
from optracker.trace.growth import Growth, Release

_EARLY_STEPS = 8  # a list that is seen this early is taken to have been filled from the start

_PREFETCHED_STEPS, _NOTABLE_BYTES = 3, 2**20  # a loop holds its batches about that long

_Found = tuple[Growth, set[tuple[int, int]]]
"""With its storages, each as a step's index and a position in that step."""


class GrowthFinder:
    """A run's two watchlists, and what they show."""

    def __init__(self, address_of: Callable[[torch.Tensor], int], is_dry: bool) -> None:
        self.training, self.validation = (
            Watchlist(address_of, is_dry),
            Watchlist(address_of, is_dry),
        )
        self._reviews = _Review(self.training, False), _Review(self.validation, True)

    def look(self) -> None:
        """Find the lists that hold the survivors, while the script's variables still exist."""
        for review in self._reviews:
            review.look()

    def completed(
        self,
        trace: Trace,
        epoch_steps: int | None = None,
        validation_batches: int | None = None,
        trusts_end: bool = False,
    ) -> Trace:
        """The trace with its growth.

        Args:
            trusts_end: Whether the loop itself has let go of what was freed after its latest step.
                In a script, the loop's function may have returned.
        """
        (training, validation), devices = self._reviews, trace.tells_devices
        found = training.growth(trace.records, devices, epoch_steps, trusts_end)
        found += validation.growth(trace.validation, devices, validation_batches, True)
        return _with_growth(trace, found) if found else trace


@dataclass
class _Suspect:
    """The survivors that one line makes, in each cohort in which they have lasted."""

    key: Hashable
    lasting: list[tuple[Cohort, list[Survivor]]]
    is_copied: bool = False

    @property
    def first(self) -> Survivor:
        """Stands for the others: the last that the oldest cohort made."""
        return self.lasting[0][1][-1]


class _Review:
    """Judges a watchlist again and again, and remembers where tensors lay while they lived."""

    def __init__(self, watchlist: Watchlist, in_validation: bool) -> None:
        self._watchlist, self._in_validation = watchlist, in_validation
        self._places: dict[Hashable, tuple[Place, int]] = {}  # each with the steps since its birth

    def look(self) -> None:
        wanted: dict[Hashable, list[int]] = {}
        suspects = sorted(self._suspects(True), key=lambda each: -each.first.size_bytes)
        for suspect in suspects:
            if (first := suspect.first).freed_in is None and not suspect.is_copied:
                wanted[suspect.key] = [first.address]
                if first.root is not None and first.root.storage() is not None:
                    wanted[suspect.key].append(first.root.address)
        tensors = self._watchlist.tensors() if wanted else {}
        tensors = {a: tensors[a] for each in wanted.values() for a in each if a in tensors}
        places = places_of(tensors)
        for suspect in suspects:
            if found := [places[a] for a in wanted.get(suspect.key, ()) if a in places]:
                self._places[suspect.key] = found[0], self._age(suspect.lasting[0][0])

    def growth(
        self, steps: Sequence[Step], tells_devices: bool, period: int | None, trusts_end: bool
    ) -> list[_Found]:
        """`period` is the steps of an epoch, or the batches of a validation."""
        weights = {step.index: step.weight for step in steps}
        sizes: dict[Growth, float] = defaultdict(float)
        storages: dict[Growth, set[tuple[int, int]]] = defaultdict(set)
        for suspect in self._suspects(trusts_end):
            if (growth := self._judged(suspect, tells_devices, period, trusts_end)) is not None:
                line = growth._replace(size_bytes=0)
                sizes[line] += growth.size_bytes * _scale(suspect, weights)
                for cohort, survivors in suspect.lasting:
                    storages[line] |= {(cohort.index, each.position) for each in survivors}
        return [(line._replace(size_bytes=round(n)), storages[line]) for line, n in sizes.items()]

    def _age(self, cohort: Cohort) -> int:
        """The whole steps that have run since."""
        return self._watchlist.now - 1 - cohort.born_in

    def _suspects(self, trusts_end: bool) -> Iterator[_Suspect]:
        cohorts, now = self._watchlist.cohorts, self._watchlist.now
        for key in dict.fromkeys(key for cohort in cohorts for key in cohort.survivors):
            made = [(each, each.survivors[key]) for each in cohorts if key in each.survivors]
            lasting = [
                (cohort, kept)
                for cohort, survivors in made
                if (kept := [s for s in survivors if s.outlives_next(cohort.born_in, now)])
            ]
            sizes = [sum(each.size_bytes for each in survivors) for _, survivors in made]
            if lasting:
                yield _Suspect(key, lasting)
            elif all(survivors[-1].added_bytes > 0 for _, survivors in made):
                if all(before < after for before, after in pairwise(sizes[:3])):
                    yield _Suspect(key, made, is_copied=True)
            elif len(cohorts) == 1 and made[0][1][-1].role == "activation":
                # No step has followed, so only the older entries of a list can tell.
                is_alive = made[0][1][-1].freed_in is None or not trusts_end
                if not self._age(cohorts[0]) and is_alive and cohorts[0].stores:
                    yield _Suspect(key, made)

    def _judged(
        self, suspect: _Suspect, tells_devices: bool, period: int | None, trusts_end: bool
    ) -> Growth | None:
        (cohort, survivors), first = suspect.lasting[0], suspect.first
        place, age = self._places.get(suspect.key, (None, 0))
        stores = _storing(suspect, cohort.stores, place)
        if not (share := self._share_of_steps(suspect, stores, place, age)):
            return None
        files = {line[0] for line in cohort.lines if line}
        releases = {release_of(store, files) for store in stores}
        release: Release = releases.pop() if len(releases) == 1 else "unknown"
        store = stores[0] if len(stores) == 1 else None
        holder = store and store.holder
        if place is not None and place.is_metric:
            release, holder = "epoch", f"the metric's {min(place.names)}"
        elif suspect.is_copied and self._in_validation and release == "unknown":
            release = "epoch"
        if period and self._age(cohort) > period and not suspect.is_copied:
            release = "never" if release == "epoch" or not stores else release
        if share < 1 or (release == "epoch" and not period):
            release = "unknown"
        bound = self._bound(suspect, place, store, period, trusts_end)
        release, kept_steps = bound or (release, period if release == "epoch" else None)
        moved = {each.on_host for each in stores}
        on_host = first.device == "cpu" if tells_devices else moved == {True}
        if not (tells_devices or on_host or moved <= {False}) and release == "never":
            release = "unknown"
        size_bytes = sum(s.added_bytes if suspect.is_copied else s.size_bytes for s in survivors)
        if kept_steps and kept_steps <= _PREFETCHED_STEPS and size_bytes < _NOTABLE_BYTES:
            return None
        return Growth(
            round(size_bytes * share),
            release,
            kept_steps,
            release == "epoch" and not bound,
            store.source if store else next(filter(None, first.sources), None),
            holder,
            self._in_validation,
            suspect.is_copied,
            on_host,
        )

    def _share_of_steps(
        self, suspect: _Suspect, stores: list[Store], place: Place | None, age: int
    ) -> float:
        """The share of the steps that keep such tensors. It is 0 for state that is made once."""
        first, cohorts = suspect.first, self._watchlist.cohorts
        making = [suspect.key in each.survivors for each in cohorts]
        is_repeated = len(cohorts) > 1 and all(making[-3:]) and first.role != "gradient"
        if suspect.is_copied:
            is_attribute = any("." in store.holder for store in stores)
            return float(is_attribute or (is_repeated and bool(stores)))
        if not (first.is_new or stores):  # a batch may lie in the data set's own list
            return 0.0
        is_appended = bool(stores) and stores[0].kind == "append"
        if place is not None and is_appended:
            if not age:
                return float(place.before >= 2 * len(suspect.lasting[0][1]))
            added = place.before if ".appendleft(" in stores[0].text else place.after
            if all(making[-3:]) and added >= max(age - 1, 1):  # the next step may store it
                return 1.0
            return min(added / age, 1.0) if making[-1] or added >= sum(making) else 0.0
        if len(cohorts) > 1:
            return float(is_repeated)
        return float(bool(stores) and self._age(cohorts[0]) > 0 and first.role == "activation")

    def _bound(
        self,
        suspect: _Suspect,
        place: Place | None,
        store: Store | None,
        period: int | None,
        trusts_end: bool,
    ) -> tuple[Release, int] | None:
        """How long the tensors are kept, if a release has been seen or a list has a fixed size."""
        each_step = 1 if suspect.first.is_in_graph else len(suspect.lasting[0][1])
        if place is not None and place.maxlen:
            return "window", max(place.maxlen // each_step, 1)
        lives = [
            (cohort.born_in, freed_in)
            for cohort, survivors in suspect.lasting
            if (freed_in := survivors[-1].freed_in)
            and (trusts_end or freed_in < self._watchlist.now)
        ]
        if suspect.is_copied or not lives:
            is_its_list = place and store and (not place.names or place.names & store.names)
            if place and store and is_its_list and store.kind == "item":
                return "window", max((place.before + 1 + place.after) // each_step, 1)
            return None
        born_in, freed_in = max(lives, key=lambda life: life[1] - life[0])
        is_at_once = max(Counter(freed for _, freed in lives).values()) > 1
        if len(lives) > 1 and not is_at_once and len({end - start for start, end in lives}) == 1:
            return "window", freed_in - born_in
        if period and ((freed_in + 1) % period <= 1 or freed_in == self._watchlist.now):
            return "epoch", period
        older = min(born_in, place.before // each_step if place else _EARLY_STEPS)
        return "window" if period else "epoch", older + freed_in - born_in


def _storing(suspect: _Suspect, stores: list[Store], place: Place | None) -> list[Store]:
    """The statement that keeps the tensors or, if that is not clear, those that may."""
    first = suspect.first
    if suspect.is_copied:
        folds = [store for store in stores if store.kind == "fold"]
        making = [store for store in folds if store.holds(first.sources[0])]
        return making or [s for s in folds if "cat" in s.text and s.time_ns >= first.time_ns][-1:]
    adding = [store for store in stores if store.kind != "fold"]
    named = [store for store in adding if place and store.names & place.names]
    if named or not first.is_new or (place is not None and place.is_metric):
        return named[:1]
    roots = [each[-1].root.source for _, each in suspect.lasting if each[-1].root]
    roots = roots[:1] if first.is_in_graph or not place else []
    own = [] if first.is_in_graph else first.sources
    variables = set[str]().union(*map(variables_set_at, [*roots, *own[:1]]))
    found = (
        [store for store in adding if any(map(store.holds, own[:1]))]
        or [store for store in adding if store.variables & variables]
        or [store for store in stores if any(map(store.holds, roots))]
        or [store for store in adding if store.variables and any(map(store.holds, own))]
    )
    if found or not (place or len(suspect.lasting) > 1):
        return found[-1:]
    return [store for store in adding if is_own(store.file)]


def _scale(suspect: _Suspect, weights: Mapping[int, float]) -> float:
    """The mean over the run's mix of batches, against the oldest cohort."""
    sizes = {
        cohort.index: sum(s.added_bytes if suspect.is_copied else s.size_bytes for s in survivors)
        for cohort, survivors in suspect.lasting
    }
    total = sum(weights.get(index, 0.0) for index in sizes)
    mean = fmean(sizes.values())
    if total:
        mean = sum(size * weights.get(index, 0.0) for index, size in sizes.items()) / total
    return mean / next(iter(sizes.values()))


def _with_growth(trace: Trace, found: Sequence[_Found]) -> Trace:
    """The trace with these among its facts, the largest first, and their storages marked."""
    found = sorted(found, key=lambda pair: -pair[0].size_bytes)

    def marked(step: Step, in_validation: bool) -> Step:
        numbers = {
            position: number
            for number, (growth, storages) in enumerate(found)
            for index, position in storages
            if index == step.index and growth.in_validation == in_validation
        }
        storages = (s._replace(growth=numbers.get(at)) for at, s in enumerate(step.storages))
        return replace(step, storages=tuple(storages)) if numbers else step

    return replace(
        trace,
        records=tuple(marked(step, False) for step in trace.records),
        validation=tuple(marked(step, True) for step in trace.validation),
        facts=replace(trace.facts, growth=tuple(growth for growth, _ in found)),
    )
