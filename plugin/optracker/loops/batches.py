"""How many samples and numbers a batch holds."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.utils.rnn import PackedSequence

from optracker.costs.attention import SDPA
from optracker.trace import Call, Step, tensors_in

_MAX_DEPTH = 4
_MAX_ITEMS = 32
_SEQUENCES, _MAPPINGS = (list, tuple), (dict, Mapping)
_CONVOLUTIONS = ("aten::conv1d", "aten::conv2d", "aten::conv3d")
_RNNS = ("aten::lstm", "aten::gru", "aten::rnn_tanh", "aten::rnn_relu")


class BatchShapes(NamedTuple):
    """What is known of a batch when it arrives.

    Attributes:
        leading: The first two dimensions of each of its tensors.
        loader_sizes: The `batch_size` of each loader that it may have come from.
    """

    leading: frozenset[tuple[int, ...]]
    loader_sizes: tuple[int, ...]

    @classmethod
    def of(cls, batch: Any, loader_sizes: Iterable[int]) -> "BatchShapes":
        return cls(frozenset(_leading(batch)), tuple(loader_sizes))

    def samples(self, step: Step) -> int | None:
        """The batch size by the loader, or else by the operators of `step`. None if unclear."""
        firsts = {shape[0] for shape in self.leading}
        common = next(iter(firsts)) if len(firsts) == 1 else None
        for size in self.loader_sizes:
            if any(size in shape for shape in self.leading):
                return size
        if self.loader_sizes:
            if common is None or common > self.loader_sizes[0]:  # samples were joined or copied
                return self.loader_sizes[0]
            return common if common > 1 else None  # one row may be one sample, or many packed
        calls = (op.call for op in step.operations if op.phase == "forward")
        seen = set(filter(None, map(_batch_and_length, calls)))
        confirmed = firsts & {size for size, _ in seen}
        time_first = {size for size, length in seen if (length, size) in self.leading}
        found = (time_first if not confirmed else None) or (firsts if common else confirmed)
        return next(iter(found)) if len(found) == 1 else None


def loader_sizes(loaders: Any) -> Iterator[int]:
    """The batch size of a loader, or of each in a collection. One that does not batch has none."""
    if isinstance(loaders, Mapping | list | tuple):
        for loader in loaders.values() if isinstance(loaders, Mapping) else loaders:
            yield from loader_sizes(loader)
    elif isinstance(size := getattr(getattr(loaders, "batch_sampler", 0), "batch_size", None), int):
        yield size


def pins_memory(loaders: Any) -> bool | None:
    """Whether a loader, or every one of a collection, has `pin_memory`. None if one cannot tell."""
    if isinstance(loaders, Mapping | list | tuple):
        each = list(map(pins_memory, loaders.values() if isinstance(loaders, Mapping) else loaders))
        return None if None in each or not each else all(each)
    return pins if isinstance(pins := getattr(loaders, "pin_memory", None), bool) else None


def _leading(batch: Any) -> Iterator[tuple[int, ...]]:
    """The shapes of a batch's tensors. Only containers are searched, so no iterator is used up."""
    if isinstance(batch, PackedSequence):
        yield (int(batch.batch_sizes[0]),)
    elif isinstance(batch, torch.Tensor):
        yield from [tuple(batch.shape[:2])] if batch.dim() else []
    elif dataclasses.is_dataclass(batch):
        yield from _leading([getattr(batch, f.name, None) for f in dataclasses.fields(batch)])
    elif isinstance(batch, Mapping | list | tuple):
        for item in batch.values() if isinstance(batch, Mapping) else batch:
            yield from _leading(item)


def _batch_and_length(call: Call) -> tuple[int, int | None] | None:
    """The batch size that an operator shows, and the sequence's length if it has one."""
    if call.name not in (*_RNNS, SDPA, *_CONVOLUTIONS):
        return None
    shapes = [tensor.shape for tensor in tensors_in(call.inputs)]
    if len(shapes) < 2:
        return None
    first, second = shapes[:2]
    if call.name in _RNNS and len(first) == len(second) == 3:  # the input and the first state
        return second[1], first[0] * first[1] // (second[1] or 1)
    if call.name == SDPA and len(first) == 4:
        return first[0], first[2]
    return (first[0], None) if call.name in _CONVOLUTIONS else None


def elements_of(batch: Any, depth: int = 0) -> int:
    """The numbers in its tensors. It runs in every step, so it samples long lists."""
    items: Sequence[Any]
    if isinstance(batch, _SEQUENCES):
        items = batch
    elif isinstance(batch, torch.Tensor):
        return batch.numel()
    elif isinstance(batch, _MAPPINGS):
        items = list(batch.values())
    elif hasattr(batch, "__dataclass_fields__"):
        items = [getattr(batch, name, None) for name in batch.__dataclass_fields__]
    else:
        return 0
    if len(items) > _MAX_ITEMS:
        sample = items[:: -(-len(items) // _MAX_ITEMS)]
        return elements_of(sample, depth) * len(items) // len(sample)
    total = 0
    for item in items:
        if type(item) is torch.Tensor:
            total += item.numel()
        elif depth < _MAX_DEPTH:
            total += elements_of(item, depth + 1)
    return total
