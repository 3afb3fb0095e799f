"""Values on demand, for tensors that a dry run has not computed.

Such a tensor remembers the call that made it. When code needs its values, the calls are replayed.
What follows from known values alone comes out exact. The replay stops at weights, at the products
that read them and at very large tensors, and starts from random numbers there. All that follows is
really computed, so indices are in range and masks agree with each other: the result is a stand-in.
"""

import math
import re
from typing import Any, NamedTuple

import torch

from optracker.capture.fake.memory import (
    HOST,
    Layout,
    has_values,
    in_memory,
    layout_of,
    mapped,
    marks,
    tensors_of,
    view_of,
)
from optracker.capture.fake.values import MOST_KNOWN_ELEMENTS, value_needed

MOST_ELEMENTS = 2**25
"""The most elements of one tensor in a replay."""

_MOST_ONE_HOT_ELEMENTS = 2**28
_MOST_DEPTH = 150  # calls in a row, each of which takes a few of Python's frames
_PRODUCTS = re.compile(r"mm$|convolution|attention|rnn|embedding")


class _Call:
    """A call that can be replayed. Its tensors are `_Reference`s, or are in memory."""

    __slots__ = ("arguments", "depth", "func", "is_exact", "layouts", "results")

    def __init__(self, func: Any, arguments: Any, layouts: list[Layout] | None) -> None:
        self.func, self.arguments = func, arguments
        self.layouts = layouts  # of its results. None if it changes its first argument
        self.results: list[torch.UntypedStorage] | None = None
        self.depth, self.is_exact = 0, True


class _Reference:
    """A tensor as it was at one moment. It does not keep that tensor's storage alive."""

    __slots__ = ("layout", "offset", "source", "storage_elements")

    def __init__(self, tensor: torch.Tensor) -> None:
        storage = tensor.untyped_storage()
        self.source: Source | None = vars(storage).get("source")
        self.layout, self.offset = layout_of(tensor), int(tensor.storage_offset())
        self.storage_elements = storage.nbytes() // tensor.element_size()


class Source(NamedTuple):
    """The call that made a storage, and which of its results that is.

    Attributes:
        is_one_hot: Whether it is a very large one-hot tensor, which is replayed as booleans.
    """

    call: _Call
    position: int
    is_one_hot: bool = False


def is_exact(tensor: torch.Tensor) -> bool:
    source = marks(tensor).get("source")
    return has_values(tensor) or (source is not None and source.call.is_exact)


def remember(func: Any, name: str, args: Any, kwargs: Any, inputs: Any, result: Any) -> None:
    """Give the tensors of `result` their source."""
    outputs = tensors_of([result])
    if "empty" in name or (_PRODUCTS.search(name) and not all(map(is_exact, inputs))):
        return
    if all(tensor.numel() <= MOST_ELEMENTS for tensor in outputs):
        call = _call(func, args, kwargs, inputs, list(map(layout_of, outputs)))
        for position, tensor in enumerate(outputs if call else ()):
            marks(tensor)["source"] = Source(call, position)  # type: ignore[arg-type]
    # `one_hot` arrives as these two. Without its values, a loop over experts would run none.
    elif name == "eq":
        marks(result)["equality"] = _call(func, args, kwargs, inputs, [layout_of(result)])
    elif name == "_to_copy" and result.dtype == torch.int64 and marks(inputs[0]).get("equality"):
        marks(result)["source"] = Source(marks(inputs[0])["equality"], 0, is_one_hot=True)


def source_after_write(func: Any, args: Any, kwargs: Any, inputs: Any) -> Source | None:
    """The source that the first argument will have, once the call has changed it."""
    target = args[0]
    if target.untyped_storage().nbytes() > MOST_ELEMENTS * target.element_size():
        return None
    reference = _Reference(target)
    if has_values(target) and target.numel():
        storage = in_memory(target).untyped_storage().clone()
        reference.source = Source(_finished([storage], is_exact=True), 0)
    call = _call(func, (reference, *args[1:]), kwargs, inputs, None)
    return None if call is None else Source(call, 0)


def keep(tensor: torch.Tensor, values: torch.Tensor, are_exact: bool) -> None:
    """Make `values`, which have the tensor's layout, its source."""
    marks(tensor)["source"] = Source(_finished([values.untyped_storage()], are_exact), 0)


def values_of(tensor: torch.Tensor) -> torch.Tensor:
    """Replay what led to a tensor. Call it with Python dispatch and autograd turned off."""
    return in_memory(tensor) if has_values(tensor) else _resolve(_Reference(tensor))


def _finished(results: list[torch.UntypedStorage], is_exact: bool) -> _Call:
    call = _Call(None, None, None)
    call.results, call.is_exact = results, is_exact
    return call


def _call(func: Any, args: Any, kwargs: Any, inputs: Any, layouts: Any) -> _Call | None:
    depth, are_exact = 0, True
    for tensor in inputs:
        if has_values(tensor):
            continue
        source = marks(tensor).get("source")
        is_large = tensor.numel() > MOST_ELEMENTS and not (source and source.is_one_hot)
        if is_large or (source and source.call.depth >= _MOST_DEPTH):
            return None
        are_exact &= source is not None and source.call.is_exact
        depth = max(depth, source.call.depth if source else 0)
    call = _Call(func, mapped(_captured, (args, kwargs)), layouts)
    call.depth, call.is_exact = depth + 1, are_exact
    return call


def _captured(tensor: torch.Tensor) -> Any:
    """Only a data set is known and large. It is not copied, since no step changes it."""
    if not has_values(tensor):
        return _Reference(tensor)
    values = in_memory(tensor).detach()
    return values.clone() if values.numel() <= MOST_KNOWN_ELEMENTS else values


def _resolve(reference: _Reference) -> torch.Tensor:
    shape, _, dtype = reference.layout
    if reference.source is not None:
        call, position, is_one_hot = reference.source
        if is_one_hot:
            if reference.storage_elements > _MOST_ONE_HOT_ELEMENTS:
                value_needed(f"a one-hot tensor of over {_MOST_ONE_HOT_ELEMENTS:,} numbers")
            flags = reference.layout._replace(dtype=torch.bool)
            return view_of(_replay(call)[position], flags, reference.offset)
        storage = _replay(call)[position]
    elif reference.storage_elements <= MOST_ELEMENTS:
        storage = _drawn((reference.storage_elements,), dtype).untyped_storage()
    elif math.prod(shape) <= MOST_ELEMENTS:
        return _drawn(shape, dtype)
    else:
        return _drawn(shape[-1:] if shape[-1] <= MOST_ELEMENTS else (), dtype).expand(shape)
    return view_of(storage, reference.layout, reference.offset)


def _replay(call: _Call) -> list[torch.UntypedStorage]:
    if call.results is None:
        args, kwargs = mapped(_resolve, call.arguments, _Reference)
        if call.layouts is None:
            target = call.arguments[0][0]
            storage = args[0].untyped_storage().clone()
            args = (view_of(storage, target.layout, target.offset), *args[1:])
        try:
            with torch.random.fork_rng(devices=[]):  # checkpointing must see the same values twice
                torch.default_generator.manual_seed(0)
                results = tensors_of([call.func(*args, **kwargs)])
        except (RuntimeError, IndexError):  # random numbers are no valid input for it
            results = [_drawn(shape, dtype) for shape, _, dtype in call.layouts or ()]
            call.is_exact = False
        if call.layouts is None:
            call.results = [storage]
        else:
            call.results = list(map(_storage, results, call.layouts))
        call.arguments, call.depth = None, 0
    return call.results


def _storage(values: torch.Tensor, layout: Layout) -> torch.UntypedStorage:
    shape, strides, dtype = layout
    stored = torch.empty_strided(shape, strides, dtype=dtype, device=HOST)
    stored.copy_(values if values.shape == shape else _drawn(shape, dtype))
    if dtype.is_floating_point and dtype.itemsize > 1:
        stored.masked_fill_(stored.isnan(), 1)
    return stored.untyped_storage()


def _drawn(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """The same numbers each time. Integers are zeros, which are valid indices."""
    if not (dtype.is_floating_point or dtype == torch.bool):
        return torch.zeros(shape, dtype=dtype, device=HOST)
    if math.prod(shape) == 1:
        return torch.ones(shape, dtype=dtype, device=HOST)
    generator = torch.Generator().manual_seed(0)
    numbers = torch.randn(shape, dtype=torch.float32, device=HOST, generator=generator)
    return numbers > 0 if dtype == torch.bool else numbers.to(dtype)
