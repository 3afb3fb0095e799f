"""Frozen linear weights in fewer bits, as bitsandbytes keeps them."""

from dataclasses import replace
from functools import cache
from typing import Any

from optracker.costs.quantized import NF4_BYTES, dequantize, in_8_bits, quantize_rows
from optracker.costs.work import Matmul, streaming
from optracker.devices import Device
from optracker.errors import OpTrackerError
from optracker.prediction.feature import Feature, Move, Rewrite
from optracker.prediction.graph import AUTOCAST, Action, Draft, Graph, Node, Value
from optracker.prediction.options import Options, called_names
from optracker.prediction.passes.linears import find_linears, without_output_layer
from optracker.prediction.result import Prediction
from optracker.trace import Call, Trace
from optracker.what_ifs import WhatIfs

_BYTES = {"nf4": NF4_BYTES, "int8": 1.0}


class Quantize(Feature):
    name = "quantize"
    needs = "dataflow"
    moves = (Move("nf4", changes_arithmetic=True, frees_memory=True),)

    def check_device(self, asked: WhatIfs, device: Device) -> None:
        if asked.quantize == "int8" and "int8" not in device.peak_tflops:
            raise OpTrackerError(f"{device.name} has no int8 matmul. Use quantize=nf4 for it.")

    def recorded(self, trace: Trace) -> dict[str, Any]:
        found = " ".join(name for name in called_names(trace) if name.startswith("bitsandbytes::"))
        return {self.name: "nf4" if "4bit" in found else "int8" if "int8" in found else None}

    def apply(self, step: Rewrite) -> None:
        if step.changes(self.name):
            step.apply(quantize, step.options.quantize)

    def phrase(self, options: Options) -> str | None:
        return options.quantize and f"{options.quantize} weights"

    def instruction(self, value: str) -> str:
        four_bits = 'load_in_4bit=True, bnb_4bit_quant_type="nf4"'
        arguments = four_bits if value == "nf4" else "load_in_8bit=True"
        return f"Load the model with BitsAndBytesConfig({arguments})."

    def applies(self, move: Move, trace: Trace, step: Prediction) -> bool:
        return not step.options.quantize and not all(p.trainable for p in trace.parameters)


def quantize(graph: Graph, form: str) -> Graph:
    """A weight is expanded again for each matmul. Only int8's forward multiplies it as it is."""
    draft, values = Draft(graph), graph.values
    linears = without_output_layer(graph, find_linears(graph))
    frozen = [each for each in linears if not graph.parameters[each.parameter].trainable]
    if not frozen:
        raise OpTrackerError(
            f"quantize={form} applies to frozen linear layers, as under LoRA, and the trace has "
            "none that is not quantized already. For layers that train, see fp8 and optimizer=8bit."
        )
    parameters = {each.parameter for each in frozen}
    stored = {v.parameter: at for at, v in enumerate(values) if v.role == "parameter"}
    for at in map(stored.__getitem__, parameters):
        size_bytes = values[at].elements * _BYTES[form]
        draft.values[at] = values[at]._replace(size_bytes=size_bytes, dtype="uint8")
    for at, node in enumerate(graph.nodes):
        if node.action.call.name == AUTOCAST and any(
            values[v].parameter in parameters for v in node.writes
        ):
            draft.nodes[at] = node.emptied()
    expanding, in_int8 = cache(_expanding), cache(_in_int8)
    for linear in frozen:
        weight = stored[linear.parameter]
        for at in linear.products:
            node = graph.nodes[at]
            own = [value for value in node.reads if values[value].parameter == linear.parameter]
            if form == "int8" and node.stage != "backward":
                sums = Value(4 * sum(values[value].elements for value in node.writes))
                node = node._replace(
                    action=in_int8(node.action), writes=(*node.writes, draft.add(sums))
                )
                draft.nodes[at] = node.renamed(dict.fromkeys(own, weight))
            elif own:
                whole = _expanded(values[weight], node)
                action = expanding(form, whole.elements, whole.dtype)
                draft.before[at].append(node.beside(action, [weight], [made := draft.add(whole)]))
                draft.nodes[at] = node.renamed(dict.fromkeys(own, made))
    return draft.finish(doubt=0.1)


def _expanded(weight: Value, product: Node) -> Value:
    dtype = next(work.dtype for work in product.action.works if work.is_product)
    return weight.temporary().in_dtype(dtype)


def _expanding(form: str, elements: float, dtype: str) -> Action:
    if form == "nf4":  # the blocks' scales are quantized too, and expanded first
        scales = streaming("elementwise", elements / 64, "float32", 3)._replace(launches=2)
        return Action(
            Call("dequantize"), (scales, dequantize(elements, NF4_BYTES, dtype)), "bitsandbytes"
        )
    works = streaming("cast", elements, dtype, 1.5), streaming("strided", elements, dtype, 2)
    return Action(Call("dequantize"), works, "bitsandbytes")


def _in_int8(action: Action) -> Action:
    """LLM.int8(): it looks for outliers among the inputs, for which the host waits."""
    works = []
    for work in action.works:
        if isinstance(shape := work.shape, Matmul):
            rows = shape.batch * shape.m
            works += quantize_rows(rows * shape.k, work.dtype)
            works += (
                in_8_bits(work, "int8", "int32"),
                streaming("cast", rows * shape.n, work.dtype, 3),
            )
        else:
            works.append(work)
    return replace(action, works=tuple(works), dispatch="bitsandbytes", syncs=True)
