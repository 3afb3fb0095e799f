"""A DataLoader is drawn from for real, for its rate and its mix of sizes, and then repeats."""

import copy
import time
from collections.abc import Iterator
from itertools import count, islice
from statistics import fmean, median
from types import SimpleNamespace
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch.utils.data import DataLoader, Dataset
from torch.utils.data._utils import worker
from torch.utils.data.dataloader import _SingleProcessDataLoaderIter

from optracker.capture.fake import FakeMode
from optracker.capture.fake.tensor import DryTensor, has_values, tensors_of
from optracker.dryrun.patches import Patches
from optracker.dryrun.shims.registry import shim
from optracker.dryrun.state import DryState
from optracker.errors import OpTrackerError
from optracker.loops.batches import loader_sizes

SURVEY_S = 2.0
_MOST_BATCHES = 200
_MOST_KEPT_BYTES = 2**28
_MOST_SAMPLES = 2**20


class Feed:
    """What a few seconds of one loader showed.

    Attributes:
        batch_ms: The time for one batch in one process. None for data without values.
        largest_weight: The share of largest batches among typical ones that gives the mean size.
        gives_largest: Which of the two it repeats.
        is_open: Whether an epoch of it is going on.
    """

    def __init__(self, loader: DataLoader[Any], batches: Iterator[Any], mode: FakeMode) -> None:
        self.workers: int = loader.num_workers
        self.batch_sizes = list(loader_sizes(loader))
        self.gives_largest = self.is_open = False
        self.latest: Any = None
        self._mode = mode
        mode.calls_without_values = 0
        self._by_size: dict[int, Any] = {}
        sizes, times_s, has_ended = self._survey(batches)
        self.batches_seen = len(sizes)
        self._length = len(sizes) if has_ended else _length(loader)
        if has_ended and len(sizes) > 1:
            sizes.pop()  # the rest of an epoch says nothing of its other batches
        mean = fmean(sizes or [0])
        kept = [size for size in self._by_size if size in sizes]
        self._largest = max(sizes, default=0)
        self._typical = max((size for size in kept if size <= mean), default=min(kept, default=0))
        spread = self._largest - self._typical
        self.largest_weight = max(mean - self._typical, 0) / spread if spread else 0.0
        self.varies = bool(spread)
        self.batch_ms: float | None = None
        if times_s and not mode.calls_without_values:
            self.batch_ms = 1000 * median(times_s)  # the first pays for opening and shuffling

    def __iter__(self) -> Iterator[Any]:
        self.is_open = True
        for _ in islice(count(), self._length):
            batch = self._by_size[self._largest if self.gives_largest else self._typical]
            self.latest = _fresh(batch, self._mode)
            yield self.latest
        self.is_open = False

    def _survey(self, batches: Iterator[Any]) -> tuple[list[int], list[float], bool]:
        sizes: list[int] = []
        times_s: list[float] = []
        start_s = time.perf_counter()
        for batch in batches:
            times_s.append(time.perf_counter() - start_s)
            sizes.append(sum(tensor.nbytes for tensor in tensors_of([batch])))
            if sum(self._by_size) < _MOST_KEPT_BYTES or sizes[-1] == max(sizes):
                self._by_size.setdefault(sizes[-1], batch)
            if len(sizes) == _MOST_BATCHES or (sum(times_s) > SURVEY_S and len(sizes) > 2):
                return sizes, times_s, False
            start_s = time.perf_counter()
        return sizes, times_s, True


@shim("torch")
def _loaders(_torch: Any, patches: Patches, dry: DryState) -> None:
    feeds: dict[DataLoader[Any], Feed] = {}

    @patches.wrap(DataLoader, "__iter__")
    def _(_: Any, loader: DataLoader[Any]) -> Iterator[Any]:
        check_batch_size(getattr(loader.batch_sampler, "batch_size", None))
        if not (dry.is_set_up and torch.is_grad_enabled()):
            return (_fresh(batch, dry.mode) for batch in _real_batches(loader, dry.mode))
        if loader not in feeds:
            feeds[loader] = Feed(loader, _real_batches(loader, dry.mode), dry.mode)
            dry.feeds.append(feeds[loader])
        return iter(feeds[loader])


def check_batch_size(size: Any) -> None:
    if isinstance(size, int) and size > _MOST_SAMPLES:
        raise OpTrackerError(
            f"A batch of {size:,} samples is too large: a dry run loads at most {_MOST_SAMPLES:,}."
        )


def _real_batches(loader: DataLoader[Any], mode: FakeMode) -> Iterator[Any]:
    """Load batches in this process: a worker would start the script again, without the shims."""
    with mode.aside(), Patches() as patches:
        if loader.num_workers and loader.worker_init_fn is not None:
            info = SimpleNamespace(id=0, num_workers=1, seed=0, dataset=loader.dataset)
            patches.answer(worker, "get_worker_info", info, aliases=True)
            patches.spread_aliases()
            loader.worker_init_fn(0)
        with torch._C._DisableTorchDispatch():
            _with_plain_tensors(loader.dataset)
        alone = copy.copy(loader)
        vars(alone).update(num_workers=0, pin_memory=False, timeout=0)
        batches = _SingleProcessDataLoaderIter(alone)
    while True:
        with mode.aside():
            batch = next(batches, batches)
        if batch is batches:
            return
        yield batch


def _with_plain_tensors(data: Any, depth: int = 8) -> Any:
    """A data set that was built in the dry run holds DryTensors, which are slow to index."""
    if isinstance(data, DryTensor):
        return data.detach() if has_values(data) else data
    items: Any = vars(data) if isinstance(data, Dataset) else data
    if depth and type(items) is tuple:
        return tuple(_with_plain_tensors(item, depth - 1) for item in items)
    if depth and type(items) in (list, dict):
        keys: Any = range(len(items)) if type(items) is list else list(items)
        is_raw = type(items) is list and items and isinstance(items[0], str | int | float)
        for key in () if is_raw else keys:
            items[key] = _with_plain_tensors(items[key], depth - 1)
    return data


def _fresh(batch: Any, mode: FakeMode) -> Any:
    """A copy that the step may change."""
    with mode.unrecorded(keeps_memory=True):
        return apply_to_collection(batch, torch.Tensor, torch.clone, allow_frozen=True)


def _length(loader: DataLoader[Any]) -> int | None:
    try:
        return DataLoader.__len__(loader)
    except TypeError:
        return None
