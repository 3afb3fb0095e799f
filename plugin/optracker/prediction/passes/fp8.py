"""Linear layers in fp8, as torchao or TransformerEngine trains them.

In torchao each matmul converts its two operands first. TransformerEngine converts each tensor
once, to both orientations, and saves the fp8 copy for backward.
"""

from dataclasses import replace
from functools import cache
from typing import Any

from optracker.costs.quantized import in_8_bits
from optracker.costs.work import Matmul, Work, streaming
from optracker.devices import Device
from optracker.devices.builtin import traits_of
from optracker.errors import OpTrackerError
from optracker.prediction.feature import Feature, Move, Rewrite
from optracker.prediction.graph import Action, Draft, Graph, Node, Value
from optracker.prediction.options import Options, called_names
from optracker.prediction.passes.linears import Linear, find_linears, without_output_layer
from optracker.prediction.result import Prediction
from optracker.trace import Call, Trace, dtype_bytes
from optracker.what_ifs import WhatIfs

_FP8 = "float8_e4m3fn"
_ALIGNMENT = 16  # of both sides of a weight
_MX_BLOCK = 32  # elements that share a scale of one byte


class Fp8(Feature):
    name = "fp8"
    needs = "dataflow"
    moves = (Move("tensorwise", changes_arithmetic=True),)

    def check_device(self, asked: WhatIfs, device: Device) -> None:
        if "float8" not in device.peak_tflops:
            raise OpTrackerError(
                f"{device.name} has no fp8. Leave fp8 unset, or take an L40S, H100 or newer."
            )
        if asked.fp8 == "mxfp8" and not traits_of(device).has_mxfp8:
            raise OpTrackerError(
                f"{device.name} has no mxfp8, which came with Blackwell. Use fp8=rowwise."
            )

    def recorded(self, trace: Trace) -> dict[str, Any]:
        is_used = any(name.startswith("aten::_scaled_mm") for name in called_names(trace))
        return {self.name: "tensorwise" if is_used else None}

    def apply(self, step: Rewrite) -> None:
        if step.options.fp8 and not step.recorded.fp8:
            step.apply(use_fp8, step.options.fp8)

    def phrase(self, options: Options) -> str | None:
        return options.fp8 and f"{options.fp8} fp8"

    def instruction(self, value: str) -> str:
        return f"Convert the linear layers but the last to {value} scaling with torchao."

    def applies(self, move: Move, trace: Trace, step: Prediction) -> bool:
        is_half = step.options.precision not in ("32-true", "64-true")
        return is_half and "float8" in step.device.peak_tflops and not step.options.fp8


def use_fp8(graph: Graph, scaling: str) -> Graph:
    linears = without_output_layer(graph, find_linears(graph))
    shapes = {linear.parameter: graph.parameters[linear.parameter].shape for linear in linears}
    aligned = [each for each in linears if not any(n % _ALIGNMENT for n in shapes[each.parameter])]
    if not aligned:
        raise OpTrackerError(
            f"fp8 applies to linear layers before the output layer whose sizes divide by "
            f"{_ALIGNMENT}, and the trace has none. Use precision=bf16-mixed instead."
        )
    is_engine = graph.facts.fp8_library == "transformer_engine"
    converter = (_TransformerEngine if is_engine else _Torchao)(graph, scaling)
    for at, linear in sorted((at, each) for each in aligned for at in each.products):
        converter.convert(at, linear)
    return converter.finish()


class _Torchao:
    def __init__(self, graph: Graph, scaling: str) -> None:
        self._draft, self._scaling = Draft(graph), scaling
        self._one_scale = scaling == "tensorwise"
        self._scales: dict[tuple[int, str], int] = {}
        self._product, self._kernels = cache(self._in_fp8), cache(_conversion)
        self._kernel = cache(_fused_conversion)

    def convert(self, at: int, linear: Linear) -> None:
        node, values = self._draft.nodes[at], self._draft.values
        operands = sorted(dict.fromkeys(node.reads), key=lambda v: -values[v].size_bytes)[:2]
        narrow = {value: self._narrowed(at, node, value, linear) for value in operands}
        self._draft.nodes[at] = node._replace(
            action=self._product(node.action), reads=tuple(map(narrow.get, node.reads, node.reads))
        )

    def finish(self) -> Graph:
        return self._draft.finish(doubt=0.08)

    def _copy_of(self, source: int) -> int:
        copy = self._draft.values[source].temporary().in_dtype(_FP8)
        return self._draft.add(copy.scaled(1 + 1 / _MX_BLOCK) if self._scaling == "mxfp8" else copy)

    def _cast(self, node: Node, source: int, *copies: int) -> Node:
        value, made_bytes = self._draft.values[source], self._draft.values[copies[0]].size_bytes
        dtype, is_mx = value.dtype or "float32", self._scaling == "mxfp8"
        action = self._kernel(value.elements, dtype, made_bytes * len(copies), is_mx)
        return node.beside(action, [source], copies)

    def _narrowed(self, at: int, node: Node, source: int, linear: Linear) -> int:
        draft, value, made = self._draft, self._draft.values[source], self._copy_of(source)
        if self._scaling == "mxfp8":  # One kernel casts along the rows, or along the columns.
            draft.before[at].append(self._cast(node, source, made))
            return made
        find_scale, cast = self._kernels(
            value.elements, value.dtype or "float32", node.stage == "backward"
        )
        scale = self._scales.get((source, node.stage)) if self._one_scale else None
        if scale is None:
            # Only forward's rows get their scales on the way. Any other needs a whole pass first.
            is_on_the_way = not self._one_scale and node.stage != "backward"
            scale = draft.add(Value(value.elements / 256 if is_on_the_way else 4))
            self._scales[source, node.stage] = scale
            draft.before[at].append(node.beside(find_scale, [source], [scale]))
        draft.before[at].append(node.beside(cast, [source, scale], [made]))
        return made

    def _in_fp8(self, action: Action) -> Action:
        """Tensor cores apply the scales of mxfp8's blocks. Those of rows take an epilogue."""

        def narrow(work: Work) -> Work:
            kind = "gemm_rowwise" if self._scaling == "rowwise" else "gemm"
            return in_8_bits(work, _FP8, work.dtype)._replace(kind=kind)

        works = (narrow(w) if isinstance(w.shape, Matmul) else w for w in action.works)
        return replace(action, works=tuple(works))


class _TransformerEngine(_Torchao):
    """Delayed scaling takes its scale from earlier steps, so no cast needs a pass before it.

    Megatron also casts each weight only in a step's first batch, and has one layer for all the
    projections that share an input. The frameworks that swap `nn.Linear` do neither.
    """

    def __init__(self, graph: Graph, scaling: str) -> None:
        super().__init__(graph, scaling)
        self._is_swapped = graph.facts.framework not in (None, "megatron")
        self._copies: dict[object, tuple[int, ...]] = {}
        self._done: set[object] = set()
        self._replaced: set[int] = set()
        self._made_again = {v for node in graph.nodes if node.stage == "rerun" for v in node.writes}

    def _narrowed(self, at: int, node: Node, source: int, linear: Linear) -> int:
        nodes, is_backward = self._draft.nodes, node.stage == "backward"
        is_saved = source in (linear.source, linear.weight)
        key = source, node.forward_id if self._is_swapped or not is_saved else None
        if key not in self._copies:
            is_read_again = any(
                source in nodes[each].reads and nodes[each].stage == "backward" and each != at
                for each in linear.products
            )
            self._copies[key] = tuple(self._copy_of(source) for _ in range(1 + is_read_again))
        stage = node.stage
        if is_saved and is_backward:  # A recorded rerun stops before its last matmul.
            stage = "rerun" if source in self._made_again else "forward"
        if (key, stage) not in self._done:
            self._done.add((key, stage))
            cast = self._cast(node, source, *self._copies[key])
            is_cached = source == linear.weight and not self._is_swapped
            self._draft.before[at].append(cast._replace(batches="first") if is_cached else cast)
        self._replaced.add(source)
        return self._copies[key][-1 if is_backward else 0]

    def finish(self) -> Graph:
        """Backward no longer keeps the wide tensors."""
        for at, node in enumerate(self._draft.nodes):
            if node.stage == "backward" and not self._replaced.isdisjoint(node.holds):
                holds = tuple(value for value in node.holds if value not in self._replaced)
                self._draft.nodes[at] = node._replace(holds=holds)
        return super().finish()


def _fused_conversion(elements: float, dtype: str, made_bytes: float, is_mx: bool) -> Action:
    """A library's own cast. The scales of blocks are then laid out as the tensor cores want."""
    works = [Work("fused", dtype, elements, elements * dtype_bytes(dtype) + made_bytes, elements)]
    if is_mx:
        works.append(streaming("fused", made_bytes / (_MX_BLOCK + 1), _FP8, 2))
    return Action(Call("to fp8"), tuple(works), "function")


def _conversion(elements: float, dtype: str, in_backward: bool) -> tuple[Action, Action]:
    """The kernels that convert a tensor to fp8. Without torch.compile, each line of it is one."""
    wide = 4 / dtype_bytes(dtype)
    scale = (
        streaming("elementwise", elements, dtype, 2),  # abs
        streaming("reduction", elements, dtype, 1),
        streaming("elementwise", 1, "float32", 2)._replace(launches=5),
    )
    cast = [
        streaming("cast", elements, dtype, 1 + wide),
        streaming("strided", elements, "float32", 2),  # times the scale
        streaming("elementwise", elements, "float32", 2),  # clamp
        streaming("cast", elements, "float32", 1.25),
    ]
    if in_backward:  # on average, three of backward's four operands lie the wrong way round
        cast.append(streaming("transpose", 0.75 * elements, _FP8, 2))
    return Action(Call("scale for fp8"), scale, "operator"), Action(
        Call("to fp8"), tuple(cast), "operator"
    )
