"""How much of a batch of token ids is padding. Only tensors on the host are read."""

from collections.abc import Mapping
from statistics import fmean
from typing import Any

import torch

_MOST_BATCHES = 32
_LEAST_LENGTH = 16


class Padding:
    """Reads a batch's `attention_mask` or else its ids, whose rows end in runs of one value."""

    def __init__(self) -> None:
        self._shares: list[tuple[float, float]] = []

    def note(self, batch: Any) -> None:
        if len(self._shares) < _MOST_BATCHES and (lengths := _lengths(batch)):
            rows, width = lengths
            self._shares.append((fmean(rows) / width, max(rows) / width))

    def facts(self) -> dict[str, float]:
        names = "token_share", "trimmed_share"
        return dict(zip(names, map(fmean, zip(*self._shares, strict=True)), strict=False))


def _lengths(batch: Any) -> tuple[list[int], int] | None:
    """Each sample's tokens, and the length to which all are padded."""
    mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None
    if _is_rows(mask):
        return torch.as_tensor(mask).count_nonzero(1).tolist(), torch.as_tensor(mask).shape[1]
    items = batch.values() if isinstance(batch, Mapping) else batch
    items = items if isinstance(batch, Mapping | list | tuple) else [batch]
    ids = next((item for item in items if _is_rows(item)), None)
    if ids is None or ids.dtype == torch.bool or ids.count_nonzero() == 0:
        return None
    is_token = ids != ids[:, -1].mode().values
    lengths = (is_token * torch.arange(1, ids.shape[1] + 1)).amax(1)
    # Padding comes only at a row's end. A value that is common elsewhere too is a token.
    is_padding = lengths.all() and lengths.sum() - is_token.sum() <= lengths.sum() / 20
    return (lengths.tolist(), ids.shape[1]) if is_padding else None


def _is_rows(item: Any) -> bool:
    if not isinstance(item, torch.Tensor) or item.dim() != 2 or not item.is_cpu:
        return False
    is_whole = not (item.is_floating_point() or item.is_complex() or item.is_sparse)
    return is_whole and len(item) > 0 and item.shape[1] >= _LEAST_LENGTH
