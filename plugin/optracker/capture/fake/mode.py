"""The dispatch mode of a dry run: it computes small constants, and only shapes for the rest."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from optracker.capture.fake.guesses import pass_guess_on
from optracker.capture.fake.shapes import DependsOnValues, describe, output_layouts
from optracker.capture.fake.storages import Record, Storages
from optracker.capture.fake.switches import ranges_passing_by
from optracker.capture.fake.tensor import (
    Layout,
    adopted,
    contiguous,
    hollow,
    layout_of,
    tensors_of,
)
from optracker.capture.fake.traits import CONVOLUTIONS, ONES, RESIZES, SELECTIONS, Traits, traits_of
from optracker.capture.fake.values import (
    MOST_KNOWN_ELEMENTS,
    MOST_KNOWN_FLOATS,
    Assumptions,
    caller,
    refuse_sparse,
    running_modes,
    value_needed,
)

_numel = torch.Tensor.numel
_enable_record_function = torch._C._autograd._enable_record_function


class FakeMode(TorchDispatchMode):
    """Inside it, every new tensor is a DryTensor, and no tensor from outside is changed.

    Attributes:
        computes_data: Whether data that is in memory already may be worked on, at any size.
        is_after_backward: Whether a loop has finished a batch, and has not begun the next.
        calls: How many operators it has been asked to run.
        calls_without_values: Those that could not be computed while it stepped aside.
    """

    def __init__(self) -> None:
        super().__init__()
        self.assumptions = Assumptions()
        self.computes_data = self.is_after_backward = False
        self.calls = self.calls_without_values = 0
        self._is_aside, self._is_recording = False, True
        self._data: set[int] = set()  # addresses
        self.storages = Storages()
        self.has_sparse_gradients = False
        self._is_answering = False
        self._on_exit = ExitStack()

    def __enter__(self) -> "FakeMode":
        self._on_exit.enter_context(ranges_passing_by())
        running_modes.append(self)
        super().__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._on_exit.close()
        running_modes.remove(self)
        super().__exit__(*error)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled in a dry run, and the guard costs time in every call

    @contextmanager
    def answering(self) -> Iterator[None]:
        """Let `.item()` of an unknown value through, for a caller who drops the result."""
        self._is_answering = True
        try:
            yield
        finally:
            self._is_answering = False

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Compute for real, and unrecorded, wherever the values are there."""
        was_aside, self._is_aside = self._is_aside, True
        try:
            with _disable_current_modes(), self.unrecorded():
                yield
        finally:
            self._is_aside = was_aside

    @contextmanager
    def unrecorded(self, keeps_memory: bool = False) -> Iterator[None]:
        was_recording, self._is_recording = self._is_recording, False
        was_muted = self.storages.is_muted
        self.storages.is_muted |= not keeps_memory
        _enable_record_function(False)
        try:
            yield
        finally:
            self._is_recording, self.storages.is_muted = was_recording, was_muted
            _enable_record_function(was_recording)

    def lets_through(self, are_known: bool) -> bool:
        self.calls_without_values += self._is_aside and not are_known
        return self._is_aside and are_known

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        traits = traits_of(func)
        self.calls += 1
        if traits.is_composite:  # it arrives whole only under inference_mode
            super().__enter__()
            try:
                return func.decompose(*args, **kwargs)
            finally:
                super().__exit__(None, None, None)
        _enable_record_function(False)
        try:
            result = self._call(func, traits, args, kwargs)
        finally:
            _enable_record_function(self._is_recording)
        if traits.name == "index":
            self.storages.note_gather(result)
        elif traits.name in CONVOLUTIONS and args[0].is_contiguous():
            # oneDNN copies each operand to a layout of its own, and each result back.
            self.storages.note_scratch(max(tensor.nbytes for tensor in tensors_of([args, result])))
        return result

    def _call(self, func: Any, traits: Traits, args: Any, kwargs: dict[str, Any]) -> Any:
        inputs = tensors_of([*args, *kwargs.values()])
        device = kwargs.get("device")
        is_meta = device.type == "meta" if device else any(tensor.is_meta for tensor in inputs)
        # A lazy parameter is a subclass of its own. Its real memory is never touched.
        if is_meta or (traits.name == "empty" and caller() == "torch.nn.parameter"):
            with torch._C._DisableTorchDispatch():
                return func(*args, **kwargs)
        if device:
            kwargs = {**kwargs, "device": torch.device("cpu")}
        if kwargs.get("pin_memory"):
            kwargs = {**kwargs, "pin_memory": False}
        if traits.name == "lift_fresh":
            return self._taken_in(args[0])
        if traits.name == "_sparse_coo_tensor_with_dims_and_tensors":
            return self._as_dense(args[2], args[4])
        if traits.name.startswith(("_to_sparse", "_sparse")):
            refuse_sparse()
        return self._on_cpu(func, traits, args, kwargs, inputs)

    def _on_cpu(
        self, func: Any, traits: Traits, args: Any, kwargs: Any, inputs: list[torch.Tensor]
    ) -> Any:
        records = self.storages.note_inputs(inputs)
        if traits.is_view:
            return self._compute(func, args, kwargs, inputs)
        if traits.name == "add":
            self.storages.note_sum(inputs[0])
        is_data = self.computes_data and self._are_data(records)
        known = traits.ignores_values or all(
            (record.known and (is_data or size <= MOST_KNOWN_ELEMENTS)) or not size
            for record, size in zip(records, map(_numel, inputs), strict=True)
        )
        if traits.written:
            return self._write(func, traits, args, kwargs, inputs, known)
        try:
            layouts = _layouts(func, traits, args, kwargs)
        except DependsOnValues:
            if not known:
                return self._guess(func, args, kwargs)
            layouts = None
        if known and all(_is_small(layout, traits) for layout in _flat(layouts)):
            if "empty" in traits.name:  # so that no run depends on what the memory last held
                return self._zeroed(self._compute(func, args, kwargs, inputs))
            return self._compute(func, args, kwargs, inputs, is_data)
        if is_data and sum(math.prod(x.shape) for x in _flat(layouts)) <= sum(map(_numel, inputs)):
            return self._compute(func, args, kwargs, inputs, is_data)
        result = self._hollow(layouts)
        pass_guess_on(func, traits, args, inputs, result)
        return result

    def _are_data(self, records: list[Record]) -> bool:
        is_loaded = any(record.foreign or record.address in self._data for record in records)
        return is_loaded and all(record.known for record in records)

    def _compute(
        self, func: Any, args: Any, kwargs: Any, inputs: list[torch.Tensor], is_data: bool = False
    ) -> Any:
        with torch._C._DisableTorchDispatch():
            result = self._adopt(func(*args, **kwargs), inputs)
        if is_data:
            self._data.update(map(self.storages.address, tensors_of([result])))
        return result

    def _zeroed(self, tensor: torch.Tensor) -> torch.Tensor:
        with torch._C._DisableTorchDispatch():
            tensor.zero_()
        return tensor

    def _adopt(self, result: Any, inputs: list[torch.Tensor]) -> Any:
        if isinstance(result, list | tuple):
            return type(result)([self._adopt(item, inputs) for item in result])
        if isinstance(result, torch.Tensor):
            if not any(result is tensor for tensor in inputs):
                result = adopted(result)
            self.storages.note_output(result)
        return result

    def _hollow(self, layouts: Any) -> Any:
        if type(layouts) is Layout:
            tensor = hollow(layouts)
            self.storages.note_output(tensor)
            return tensor
        if isinstance(layouts, list | tuple):
            return type(layouts)(map(self._hollow, layouts))
        return layouts

    def _taken_in(self, tensor: torch.Tensor) -> Any:
        """The result of `torch.tensor` or `from_numpy`, whose memory may be the user's."""
        if tensor.numel() <= MOST_KNOWN_ELEMENTS:
            return self._compute(torch.clone, (tensor,), {}, [], self.computes_data)
        return tensor if self.computes_data else self._hollow(layout_of(tensor))

    def _write(
        self,
        func: Any,
        traits: Traits,
        args: Any,
        kwargs: dict[str, Any],
        inputs: list[torch.Tensor],
        known: bool,
    ) -> Any:
        written = [args[i] if i < len(args) else kwargs.get(name) for i, name in traits.written]
        targets = tensors_of(written)
        records = list(map(self.storages.record, targets))
        are_ours = all(r.known and not r.foreign and r.size_bytes for r in records)
        if known and are_ours and traits.name not in RESIZES:
            return self._compute(func, args, kwargs, inputs)
        is_plain = traits.is_pointwise and traits.written[0][0] == 0
        if is_plain and all(tensor.shape == inputs[0].shape for tensor in inputs):
            self.storages.forget(targets)
            return args[0] if func._schema.returns else None
        try:
            layouts = _layouts(func, traits, args, kwargs)
        except DependsOnValues:
            value_needed(traits.name)
        self.storages.forget(targets)
        returns = func._schema.returns
        aliased = iter(written)
        results = [
            self._resized(next(aliased), layout) if returned.alias_info else self._hollow(layout)
            for returned, layout in zip(
                returns, [layouts] if len(returns) == 1 else layouts or (), strict=True
            )
        ]
        return tuple(results) if len(results) > 1 else results[0] if results else None

    def _resized(self, tensor: Any, layout: Any) -> Any:
        if type(layout) is Layout and layout.shape != tensor.shape:
            with torch._C._DisableTorchDispatch():
                tensor.set_(self._hollow(layout))
            self.storages.note_output(tensor)
        return tensor

    def _guess(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The result of a call that depends on values, where the unknown ones cannot matter."""
        name = traits_of(func).name
        if name == "_local_scalar_dense":
            if self._is_answering:
                return 0.0 if args[0].is_floating_point() else False
            value_needed("using a tensor as a number")
        if name in ("equal", "allclose"):
            return self.assumptions.decide(True, is_finiteness_check=False)
        if name == "_unique2" and caller().startswith("torchmetrics."):  # is a class out of range?
            return self._adopt(tuple(map(_one_zero, (args[0].dtype, torch.long, torch.long))), [])
        if name == "bincount" and len(args) > 2 and args[2]:
            dtype = torch.int64 if args[1] is None else args[1].dtype
            return self._hollow(contiguous(args[2:3], dtype))
        if name not in SELECTIONS or not all(map(self.storages.knows, tensors_of(args[1:]))):
            value_needed(name)
        with torch._C._DisableTorchDispatch():
            blank = torch.zeros((), dtype=torch.bool).expand(args[0].shape)
            selected, *sizes = tensors_of([func(blank, *args[1:], **kwargs)])
        result = self._hollow(layout_of(selected)._replace(dtype=args[0].dtype))
        return (result, *self._adopt(sizes, [])) if sizes else result

    def _as_dense(self, shape: list[int], values: torch.Tensor) -> Any:
        if torch._C._current_autograd_node() is None:
            refuse_sparse()
        self.has_sparse_gradients = True
        return self._hollow(contiguous(shape, values.dtype))


def _layouts(func: Any, traits: Traits, args: Any, kwargs: dict[str, Any]) -> Any:
    exact = not traits.is_pointwise
    named = describe(tuple(kwargs.values()), exact)
    layouts = output_layouts(
        func, describe(args, exact), tuple(kwargs), named, torch.get_default_dtype()
    )
    if layouts is DependsOnValues:
        raise DependsOnValues
    return layouts


def _flat(layouts: Any) -> list[Layout]:
    if type(layouts) is Layout:
        return [layouts]
    return [x for item in layouts for x in _flat(item)] if isinstance(layouts, list | tuple) else []


def _is_small(layout: Layout, traits: Traits) -> bool:
    is_float = layout.dtype.is_floating_point and traits.name not in ONES
    return math.prod(layout.shape) <= (MOST_KNOWN_FLOATS if is_float else MOST_KNOWN_ELEMENTS)


def _one_zero(dtype: torch.dtype) -> torch.Tensor:
    with torch._C._DisableTorchDispatch():
        return torch.zeros(1, dtype=dtype)
