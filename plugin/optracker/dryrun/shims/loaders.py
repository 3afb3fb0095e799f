"""A DataLoader is drawn from for real, for its rate and its mix of sizes, and then repeats."""

import ast
import copy
import gc
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import count, islice
from statistics import fmean, median
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset
from torch.utils.data._utils import worker
from torch.utils.data.dataloader import _SingleProcessDataLoaderIter

from optracker.capture.fake import FakeMode
from optracker.capture.fake.memory import has_values, is_on_gpu
from optracker.capture.fake.stand_ins import values_of
from optracker.capture.fake.tensor import DryTensor, computing
from optracker.dryrun.callers import asked_by_script
from optracker.dryrun.patches import Patches
from optracker.dryrun.shims.registry import shim
from optracker.dryrun.sites import Call, Place, called, own_frames, source_of
from optracker.dryrun.state import DryState
from optracker.errors import OpTrackerError
from optracker.jobs import JobSpec
from optracker.loops.batches import loader_sizes
from optracker.loops.padding import Padding

SURVEY_S = 2.0
_MOST_BATCHES = 200
_MOST_KEPT_BYTES = 2**28
_MOST_SAMPLES = 2**20
_SHARED = JobSpec(arguments={"makes_others": True}, names={"loader": "the training DataLoader"})


class Feed:
    """What a few seconds of one loader showed.

    Attributes:
        batch_ms: The time for one batch in one process. None if it gave no batch.
        largest_weight: The share of largest batches among typical ones that gives the mean size.
        gives_largest: Which of the two it repeats.
        length: The batches of an epoch, if that is known.
        is_open: Whether an epoch of it is going on.
        made_by: What a plan must know to change the loader.
    """

    def __init__(self, loader: DataLoader[Any], batches: Iterator[Any], mode: FakeMode) -> None:
        self.workers: int = loader.num_workers
        self.pins_memory, self.padding = bool(loader.pin_memory), Padding()
        self.batch_sizes = list(loader_sizes(loader))
        self.gives_largest = self.is_open = False
        self.latest: Any = None
        self.made_by = JobSpec()
        self._mode = mode
        self._by_size: dict[int, Any] = {}
        with ExitStack() as swaps:
            sizes, times_s, has_ended = self._survey(batches, swaps)
        self.batches_seen = len(sizes)
        self.length = len(sizes) if has_ended else _length(loader)
        if has_ended and len(sizes) > 1:
            sizes.pop()  # the rest of an epoch says nothing of its other batches
        mean = fmean(sizes or [0])
        kept = [size for size in self._by_size if size in sizes]
        self._largest = max(sizes, default=0)
        self._typical = max((size for size in kept if size <= mean), default=min(kept, default=0))
        spread = self._largest - self._typical
        self.largest_weight = max(mean - self._typical, 0) / spread if spread else 0.0
        self.varies = bool(spread)
        # The first batch pays for opening and shuffling.
        self.batch_ms = 1000 * median(times_s[1:] or times_s) if times_s else None

    def __iter__(self) -> Iterator[Any]:
        self.is_open = True
        for _ in islice(count(), self.length):
            batch = self._by_size[self._largest if self.gives_largest else self._typical]
            self.latest = _fresh(batch, self._mode)
            yield self.latest
        self.is_open = False

    def _survey(
        self, batches: Iterator[Any], swaps: ExitStack
    ) -> tuple[list[int], list[float], bool]:
        sizes: list[int] = []
        times_s: list[float] = []
        calls_before, start_s = self._mode.calls_aside, time.perf_counter()
        for batch in batches:
            times_s.append(time.perf_counter() - start_s)
            if len(times_s) == 1 and self._mode.calls_aside > calls_before:
                swaps.enter_context(_real_tensors())
            sizes.append(sum(tensor.nbytes for tensor in batch_tensors(batch)))
            with self._mode.aside():
                self.padding.note(batch)
            if sum(self._by_size) < _MOST_KEPT_BYTES or sizes[-1] == max(sizes):
                self._by_size.setdefault(sizes[-1], batch)
            if len(sizes) == _MOST_BATCHES or (sum(times_s[1:]) > SURVEY_S and len(sizes) > 2):
                return sizes, times_s, False
            start_s = time.perf_counter()
        return sizes, times_s, True


@shim("torch")
def _loaders(_torch: Any, patches: Patches, dry: DryState) -> None:
    feeds: dict[DataLoader[Any], Feed] = {}
    made: dict[tuple[int, int | None], JobSpec] = {}
    at_line: dict[Place, set[tuple[int, int | None]]] = defaultdict(set)

    def key_of(loader: DataLoader[Any]) -> tuple[int, int | None]:
        """Frameworks make a loader anew, with the same data set and batch size."""
        batches = getattr(loader.batch_sampler, "batch_sampler", loader.batch_sampler)
        return id(loader.dataset), getattr(batches, "batch_size", None)

    @patches.wrap(DataLoader, "__init__")
    def _(original: Any, self: DataLoader[Any], *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if self.batch_size and (call := Call.making(self)):
            made.setdefault(key_of(self), _made_by(call, self))
            at_line[call.place].add(key_of(self))
            for key in at_line[call.place] if len(at_line[call.place]) > 1 else ():
                made[key] |= _SHARED

    @patches.wrap(torch.utils.data, "random_split", aliases=True)
    def _(original: Any, *args: Any, **kwargs: Any) -> Any:
        if not any("seed" in source_of(Place.of(frame).file) for frame in own_frames()):
            dry.note_call("split", Call.of("random_split"))
        return original(*args, **kwargs)

    @patches.wrap(DataLoader, "__len__")
    def _(original: Any, loader: DataLoader[Any]) -> Any:
        if asked_by_script() and key_of(loader) in made:
            made[key_of(loader)] = called("length", Call.of("len")) | made[key_of(loader)]
        return original(loader)

    @patches.wrap(DataLoader, "__iter__")
    def _(_: Any, loader: DataLoader[Any]) -> Iterator[Any]:
        check_batch_size(getattr(loader.batch_sampler, "batch_size", None))
        if not (dry.is_set_up and torch.is_grad_enabled()):
            return (_fresh(batch, dry.mode) for batch in _real_batches(loader, dry.mode))
        if loader not in feeds:
            feeds[loader] = Feed(loader, _real_batches(loader, dry.mode), dry.mode)
            feeds[loader].made_by = made.get(key_of(loader), JobSpec())
            dry.feeds.append(feeds[loader])
            dry.drawn_at += map(Place.of, islice(own_frames(), 1))
        return iter(feeds[loader])


def _made_by(call: Call, loader: DataLoader[Any]) -> JobSpec:
    is_stream = isinstance(loader.dataset, IterableDataset)
    sampler = "stream" if is_stream else type(loader.sampler).__name__
    dataset = call.argument(0, "dataset")
    arguments = {"batch_size": loader.batch_size, "sampler": sampler}
    spec = JobSpec(arguments=arguments, names={"dataset": dataset} if dataset else {})
    # A line whose `shuffle` is a variable is likely to make a loader for validation later on.
    varies = any(
        k.arg == "shuffle" and not isinstance(k.value, ast.Constant) for k in call.node.keywords
    )
    return spec | called("loader", call) | (_SHARED if varies else JobSpec())


def batch_tensors(batch: Any, depth: int = 8) -> list[torch.Tensor]:
    """The tensors in a batch, also inside the job's own classes, such as a graph."""
    if isinstance(batch, torch.Tensor):
        return [batch]
    items: Any = batch.values() if isinstance(batch, Mapping) else batch
    if not isinstance(batch, Mapping | list | tuple):
        is_data = not callable(batch) or hasattr(batch, "to")
        is_data = is_data and not isinstance(batch, torch.nn.Module | ModuleType | Dataset)
        items = getattr(batch, "__dict__", {}).values() if is_data else ()
    return [t for item in items for t in batch_tensors(item, depth - 1)] if depth else []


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
        alone = copy.copy(loader)
        vars(alone).update(num_workers=0, pin_memory=False, timeout=0)
        batches = _SingleProcessDataLoaderIter(alone)
    while True:
        with mode.aside():
            batch = next(batches, batches)
        if batch is batches:
            return
        yield batch


@contextmanager
def _real_tensors() -> Iterator[None]:
    """Make every tensor of data on the host a plain one for a while, wherever the job keeps it.

    A data set that was built in the dry run holds DryTensors, which are slow to index.
    """
    swapped = []
    with computing():
        for tensor in [item for item in gc.get_objects() if type(item) is DryTensor]:
            if not (is_on_gpu(tensor) or tensor.requires_grad or hasattr(tensor, "_is_param")):
                if has_values(tensor):
                    plain = tensor.detach()
                else:  # its first sample stands for all
                    plain = values_of(tensor[:1] if tensor.dim() else tensor).expand(tensor.shape)
                swapped.append((tensor, plain))
    for pair in swapped:
        _swap(*pair)
    try:
        yield
    finally:
        for pair in swapped:
            _swap(*pair)


def _swap(a: torch.Tensor, b: torch.Tensor) -> None:
    with suppress(RuntimeError):  # torch holds a weak reference to it
        torch._C._swap_tensor_impl(a, b)
        a.__class__, b.__class__ = b.__class__, a.__class__


def _fresh(batch: Any, mode: FakeMode) -> Any:
    """A copy that the step may change."""
    with mode.unrecorded(keeps_memory=True):
        clones = {id(tensor): tensor.clone() for tensor in batch_tensors(batch)}
        return copy.deepcopy(batch, clones)


def _length(loader: DataLoader[Any]) -> int | None:
    try:
        return DataLoader.__len__(loader)
    except TypeError:
        return None
