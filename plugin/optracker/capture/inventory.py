"""Say which storages are weights, gradients, optimizer state, buffers and batches.

The profiler sees only what is allocated while it runs, and not what for. Nothing here holds a
tensor or an optimizer, and nothing calls an operator.
"""

import dataclasses
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from optracker.capture.clock import now_ns
from optracker.capture.events import Sighting
from optracker.capture.inspection import describe_optimizer, dtype_name
from optracker.trace import Optimizer, Parameter
from optracker.trace.steps import Role

_MAX_BATCH_DEPTH = 8


def storage_address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class Inventory:
    """The parameters and optimizers of a run, and the sightings of its current step.

    Attributes:
        storages: Those of the step's sightings, by their addresses.
    """

    def __init__(
        self,
        address_of: Callable[[torch.Tensor], int] = storage_address,
        device_of: Callable[[torch.Tensor], str] = lambda tensor: tensor.device.type,
    ) -> None:
        self.parameters: list[Parameter] = []
        self.optimizers: list[Optimizer] = []
        self.storages: dict[int, weakref.ref[torch.UntypedStorage]] = {}
        self.address_of, self._device_of = address_of, device_of
        self._positions_by_name: dict[str, int] = {}
        self._positions_by_id: dict[int, int] = {}
        self._optimizers: list[weakref.ref[torch.optim.Optimizer]] = []
        self._sightings: list[Sighting] = []
        self._watches: list[weakref.ref[Any]] = []

    def add_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizers = [known for known in self._optimizers if known() is not None]
        if all(known() is not optimizer for known in self._optimizers):
            self._optimizers.append(weakref.ref(optimizer))
            self.optimizers = [describe_optimizer(known) for known in self._live_optimizers()]

    def look(self, model: torch.nn.Module | None, *, watch: bool) -> None:
        """Sight all that outlasts a step. With `watch`, also learn when any of it is freed."""
        self._positions_by_id.clear()
        for name, module, weight in self._named_weights(model):
            position = self._positions_by_name.setdefault(name, len(self.parameters))
            self._positions_by_id[id(weight)] = position
            is_lazy = torch.nn.parameter.is_lazy(weight)
            shape = () if is_lazy else tuple(weight.shape)
            parameter = Parameter(
                name, module, shape, dtype_name(weight.dtype), weight.requires_grad
            )
            self.parameters[position : position + 1] = [parameter]
            if not is_lazy:
                self._sight(weight, "parameter", position, watch)
                self._sight(_gradient(weight), "gradient", position, watch)
        for buffer in () if model is None else model.buffers():
            self._sight(buffer, "buffer", None, watch)
        for optimizer in self._live_optimizers():
            for weight, state in optimizer.state.items():
                for tensor in _tensors(state):
                    owner = self._positions_by_id.get(id(weight))
                    self._sight(tensor, "optimizer_state", owner, watch)

    def see_gradients(
        self, optimizer: torch.optim.Optimizer, model: torch.nn.Module | None
    ) -> None:
        """Call after an update: the gradients may be gone by the end of the step."""
        if all(known() is not optimizer for known in self._optimizers):
            self.add_optimizer(optimizer)
            self.look(model, watch=False)
            return
        for weight in _weights(optimizer):
            position = self._positions_by_id.get(id(weight))
            self._sight(_gradient(weight), "gradient", position, watch=False)

    def see_batch(self, batch: Any) -> None:
        for tensor in _tensors(batch):
            self._sight(tensor, "input", None, watch=True)

    def take_sightings(self) -> list[Sighting]:
        self._watches.clear()
        self.storages = {}
        sightings, self._sightings = self._sightings, []
        return sightings

    def _live_optimizers(self) -> list[torch.optim.Optimizer]:
        return [optimizer for known in self._optimizers if (optimizer := known()) is not None]

    def _named_weights(
        self, model: torch.nn.Module | None
    ) -> Iterator[tuple[str, str, torch.Tensor]]:
        """The model's parameters, then those that only an optimizer knows."""
        for name, weight in () if model is None else model.named_parameters():
            yield name, name.rpartition(".")[0], weight
        for number, optimizer in enumerate(self._live_optimizers()):
            for position, tensor in enumerate(_weights(optimizer)):
                if id(tensor) not in self._positions_by_id:
                    yield f"optimizer{number}.{position}", "", tensor

    def _sight(
        self, tensor: torch.Tensor | None, role: Role, parameter: int | None, watch: bool
    ) -> None:
        if tensor is None or tensor.layout != torch.strided or torch.nn.parameter.is_lazy(tensor):
            return
        if hasattr(tensor, "__tensor_flatten__"):  # a wrapper, such as a sharded tensor
            for name in tensor.__tensor_flatten__()[0]:
                if isinstance(inner := getattr(tensor, name), torch.Tensor):
                    self._sight(inner, role, parameter, watch)
            return
        try:
            storage, address = tensor.untyped_storage(), self.address_of(tensor)
        except RuntimeError:  # not every kind of tensor has a storage
            return
        size_bytes = storage.nbytes()
        if role == "input":  # a slice of a data set is not the data set
            size_bytes = min(size_bytes, tensor.numel() * tensor.element_size())
        if not size_bytes:
            return
        dtype, device = dtype_name(tensor.dtype), self._device_of(tensor)
        sightings, position = self._sightings, len(self._sightings)
        sightings.append(Sighting(now_ns(), address, size_bytes, role, dtype, device, parameter))
        self.storages[address] = weakref.ref(storage)
        if watch:

            def note_free(_: object) -> None:
                sightings[position] = sightings[position]._replace(freed_ns=now_ns())

            self._watches.append(weakref.ref(storage, note_free))


def _gradient(weight: torch.Tensor) -> torch.Tensor | None:
    return weight.grad if weight.is_leaf else None


def _weights(optimizer: torch.optim.Optimizer) -> Iterable[torch.Tensor]:
    return (weight for group in optimizer.param_groups for weight in group["params"])


def _tensors(value: Any, depth: int = 0) -> Iterator[torch.Tensor]:
    """The tensors in any nest of mappings, sequences and dataclasses."""
    items: Iterable[Any] = ()
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping):
        items = value.values()
    elif isinstance(value, list | tuple):
        items = value
    elif dataclasses.is_dataclass(value):
        items = (getattr(value, field.name, None) for field in dataclasses.fields(value))
    if depth < _MAX_BATCH_DEPTH:
        for item in items:
            yield from _tensors(item, depth + 1)
