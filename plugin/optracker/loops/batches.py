"""How many samples and numbers a batch holds."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

_MAX_DEPTH = 4
_MAX_ITEMS = 32
_SEQUENCES, _MAPPINGS = (list, tuple), (dict, Mapping)


def batch_size_of(batch: Any) -> int | None:
    """The length of its first tensor. Only containers are searched, so no iterator is used up."""
    if isinstance(batch, PackedSequence):
        return int(batch.batch_sizes[0])
    if isinstance(batch, torch.Tensor):
        return batch.size(0) if batch.dim() else None
    if dataclasses.is_dataclass(batch):
        batch = [getattr(batch, field.name, None) for field in dataclasses.fields(batch)]
    elif isinstance(batch, Mapping):
        batch = list(batch.values())
    if isinstance(batch, list | tuple):
        return next((size for size in map(batch_size_of, batch) if size is not None), None)
    return None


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
