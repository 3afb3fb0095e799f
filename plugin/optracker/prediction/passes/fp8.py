"""Linear layers in fp8, as torchao trains them: each matmul converts its two operands first."""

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
from optracker.prediction.passes.linears import find_linears, without_output_layer
from optracker.prediction.result import Prediction
from optracker.trace import Call, Trace, dtype_bytes
from optracker.what_ifs import WhatIfs

_FP8 = "float8_e4m3fn"
_ALIGNMENT = 16  # of both sides of a weight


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
    converter = _Converter(graph, scaling)
    for at in sorted(at for linear in aligned for at in linear.products):
        converter.convert(at)
    return converter.draft.finish(doubt=0.08)


class _Converter:
    def __init__(self, graph: Graph, scaling: str) -> None:
        self.draft = Draft(graph)
        self._one_scale = scaling == "tensorwise"
        self._scales: dict[tuple[int, str], int] = {}
        self._product, self._kernels = cache(self._in_fp8), cache(_conversion)

    def convert(self, at: int) -> None:
        node, values = self.draft.nodes[at], self.draft.values
        operands = sorted(dict.fromkeys(node.reads), key=lambda v: -values[v].size_bytes)[:2]
        narrow = {value: self._narrowed(at, node, value) for value in operands}
        self.draft.nodes[at] = node._replace(
            action=self._product(node.action), reads=tuple(map(narrow.get, node.reads, node.reads))
        )

    def _narrowed(self, at: int, node: Node, source: int) -> int:
        draft, value = self.draft, self.draft.values[source]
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
        made = draft.add(value.temporary().in_dtype(_FP8))
        draft.before[at].append(node.beside(cast, [source, scale], [made]))
        return made

    def _in_fp8(self, action: Action) -> Action:
        def narrow(work: Work) -> Work:
            kind = "gemm" if self._one_scale else "gemm_rowwise"
            return in_8_bits(work, _FP8, work.dtype)._replace(kind=kind)

        works = (narrow(w) if isinstance(w.shape, Matmul) else w for w in action.works)
        return replace(action, works=tuple(works))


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
