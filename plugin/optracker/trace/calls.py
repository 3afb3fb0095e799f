"""What was called, on which shapes.

These values hold no times and no storages, so that the repeated layers of a model give equal
calls: each is stored once and costed once.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple, TypeAlias

_ENGINE_PREFIXES = ("torch::", "torch.distributed.", "autograd::")


@lru_cache(maxsize=256)
def dtype_bytes(dtype: str) -> int:
    """The size of a dtype, by the bits in its name. "float4_e2m1fn_x2" has two values in a byte."""
    bits = re.search(r"\d{1,3}", dtype)
    return max(int(bits[0]) // 8, 1) if bits else 1


def only_delegates(name: str) -> bool:
    """Autograd nodes and Python functions have no namespace, and no kernels of their own."""
    return name.startswith(_ENGINE_PREFIXES) if "::" in name else not name.startswith("triton_")


class TensorSpec(NamedTuple):
    """A tensor without its values. `dtype` is torch's name for it, such as "float32"."""

    shape: tuple[int, ...]
    dtype: str
    strides: tuple[int, ...] | None = None
    device: str | None = None  # "cpu" or "cuda"
    sparse: bool = False

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def size_bytes(self) -> int:
        return self.numel * dtype_bytes(self.dtype)

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


Argument: TypeAlias = "TensorSpec | tuple[Argument, ...] | bool | int | float | str | None"
"""Lists are plain tuples. None is an absent argument, or one that was not recorded."""


class Call(NamedTuple):
    """An operator call with its arguments in schema order, and the calls that it made."""

    name: str
    inputs: tuple[Argument, ...] = ()
    children: tuple[Call, ...] = ()

    def walk(self) -> Iterator[Call]:
        """This call and all below it, in the order in which they started."""
        yield self
        for child in self.children:
            yield from child.walk()


def tensors_in(arguments: Iterable[Argument]) -> list[TensorSpec]:
    """The tensors among `arguments`, with lists flattened."""
    found = []
    for argument in arguments:
        if isinstance(argument, TensorSpec):
            found.append(argument)
        elif isinstance(argument, tuple):
            found += tensors_in(argument)
    return found
