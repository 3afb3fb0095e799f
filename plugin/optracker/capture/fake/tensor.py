"""The tensor of a dry run.

It is not torch's `FakeTensor`, which is several times slower and which libraries look for:
transformers then passes a mask where a real run passes `is_causal=True`.
"""

import copy
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import _disable_current_modes

from optracker.capture.fake.values import (
    MOST_KNOWN_ELEMENTS,
    UnknownNumber,
    running_modes,
    value_needed,
)
from optracker.errors import OpTrackerError

_CPU = torch.device("cpu")

_SCALARS = {int, float, bool, type(None), torch.dtype}
_ONE = UnknownNumber()


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class DryTensor(torch.Tensor):
    """A CPU tensor whose storage holds memory only if its values were computed."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        are_known = all(map(has_values, tensors_of([args, kwargs])))
        # A mode covers only its own thread, and steps aside for a loader.
        if running_modes and not running_modes[-1].lets_through(are_known):
            return running_modes[-1].__torch_dispatch__(func, types, args, kwargs)
        if not are_known:
            raise OpTrackerError(
                f"{func} was called on a tensor that a dry run left behind. Such a tensor has no "
                "values: build the model again to train it."
            )
        with torch._C._DisableTorchDispatch():  # data, or a constant that a library has cached
            return func(*args, **(kwargs or {}))

    def item(self) -> Any:
        if not running_modes or has_values(self):
            return super().item()
        with running_modes[-1].answering():
            super().item()  # so that the trace shows the wait for the device
        return guess_of(self)

    def __bool__(self) -> bool:
        return super().__bool__() if has_values(self) or self.numel() > 1 else bool(self.item())

    def __float__(self) -> float:
        return float.__float__(self.item()) if not has_values(self) else super().__float__()

    def __index__(self) -> int:
        """A known index is on the host, as in a script's own sampler, and costs no wait."""
        if not has_values(self):
            value_needed("using a tensor as an index")
        with torch._C._DisableTorchDispatch():
            return super().__index__()

    def tolist(self) -> Any:
        if not (has_values(self) or self.dim()):
            return self.item()
        return self._read(".tolist()").tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self._read(".numpy()").numpy()

    def _read(self, asker: str) -> torch.Tensor:
        """A loss, or what a loop reads once the step's work is done, is only for its records."""
        mode = running_modes[-1] if running_modes else None
        if has_values(self) or mode is None or (self.dim() and not mode.is_after_backward):
            return self._plain(asker)
        mode.assumptions.add()
        with mode.answering():
            torch.Tensor.item(hollow(contiguous((), self.dtype)))  # the wait for the device
        with _disable_current_modes():
            return torch.ones((), dtype=self.dtype).expand(self.shape)

    def _plain(self, asker: str) -> torch.Tensor:
        if not has_values(self):
            value_needed(asker)
        with _disable_current_modes(), torch._C._DisableTorchDispatch(), torch.no_grad():
            return self.detach()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        copied = memo[id(self)] = self.detach().clone().requires_grad_(self.requires_grad)
        vars(copied).update(copy.deepcopy(vars(self), memo))
        return copied

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Lightning pickles hyperparameters, and a DataLoader's workers their batches."""
        if has_values(self):  # as a plain tensor, since it may be a script's cache of its data
            plain = self._plain("pickling")
            # `torch.save` leaves what it saves in a reference cycle. Collecting that makes torch
            # 2.6 report a living storage as freed, so it gets a copy of all that may yet change.
            if plain.numel() <= MOST_KNOWN_ELEMENTS:
                with _disable_current_modes():
                    plain = plain.clone()
            return plain.__reduce_ex__(protocol)
        is_parameter = isinstance(self, torch.nn.Parameter)
        return unpickled, (*layout_of(self), self.requires_grad, is_parameter)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"tensor(..., size={tuple(self.shape)}, dtype={self.dtype})"

    def __format__(self, format_spec: str) -> str:
        return format(self.item(), format_spec) if self.dim() == 0 else repr(self)


def has_values(tensor: torch.Tensor) -> bool:
    return not tensor.numel() or not is_marked_unknown(tensor)


def is_marked_unknown(tensor: torch.Tensor) -> bool:
    return "is_unknown" in vars(tensor.untyped_storage())


def mark_unknown(tensor: torch.Tensor) -> None:
    """The mark is on the storage, so every view has it, and it outlasts the dry run."""
    vars(tensor.untyped_storage())["is_unknown"] = True


def guess_of(tensor: torch.Tensor) -> UnknownNumber:
    guess: UnknownNumber = vars(tensor.untyped_storage()).get("guess", _ONE)
    return guess


def set_guess(tensor: torch.Tensor, guess: UnknownNumber) -> None:
    if guess is not _ONE:
        vars(tensor.untyped_storage())["guess"] = guess


def hollow(layout: Layout) -> DryTensor:
    """A tensor whose storage has a size and no memory."""
    shape, strides, dtype = layout
    tensor: DryTensor = torch.Tensor._make_wrapper_subclass(
        DryTensor, shape, strides, dtype=dtype, device=_CPU
    )
    mark_unknown(tensor)
    return tensor


def unpickled(shape: Any, strides: Any, dtype: Any, requires_grad: bool, is_parameter: bool) -> Any:
    tensor = hollow(Layout(shape, strides, dtype))
    if is_parameter:
        return torch.nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_(requires_grad)


def adopted(tensor: torch.Tensor) -> DryTensor:
    """The same storage as a DryTensor."""
    return torch.Tensor._make_subclass(DryTensor, tensor)


def contiguous(shape: Sequence[int], dtype: torch.dtype) -> Layout:
    strides = (math.prod(shape[dimension + 1 :]) for dimension in range(len(shape)))
    return Layout(tuple(shape), tuple(strides), dtype)


def layout_of(tensor: torch.Tensor) -> Layout:
    return Layout(tuple(tensor.shape), tensor.stride(), tensor.dtype)


def tensors_of(values: Iterable[Any]) -> list[torch.Tensor]:
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):  # a union would be built anew in each call
            found += tensors_of(value)
        elif type(value) not in _SCALARS and isinstance(value, Mapping):
            found += tensors_of(value.values())
    return found
