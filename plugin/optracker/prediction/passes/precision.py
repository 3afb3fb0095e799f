"""The what-ifs `precision` and `tf32`. dtypes.py follows a precision through the dataflow."""

import math
from collections import Counter
from dataclasses import replace
from functools import cache
from typing import Any

from optracker.costs.arguments import FLOATS
from optracker.costs.autocast import IN_HALF
from optracker.devices import Device
from optracker.errors import OpTrackerError
from optracker.parsing import PRECISIONS
from optracker.prediction.feature import Feature, Move, Rewrite
from optracker.prediction.graph import Draft, Graph
from optracker.prediction.options import Options
from optracker.prediction.passes.autocast import CASTS, Rules, widens
from optracker.prediction.passes.compiler.compiled import add_unseen_kernels, ran_compiled
from optracker.prediction.passes.dtypes import action_in_dtype, change_precision
from optracker.prediction.passes.grad_scaler import set_grad_scaler
from optracker.prediction.passes.parallel.collectives import is_trained
from optracker.prediction.passes.parallel.layout import (
    adds_deepspeed,
    gather_dtype,
    recorded_shards,
)
from optracker.prediction.passes.parallel.megatron import follows_megatron
from optracker.prediction.passes.reruns import without_aborted
from optracker.prediction.result import Prediction
from optracker.prediction.timing.hardware import HALVES
from optracker.trace import Trace
from optracker.trace.caching import computed_once
from optracker.what_ifs import WhatIfs

_BY_DTYPES = {dtypes: name for name, dtypes in PRECISIONS.items()}
_NOTABLE_FP32_SHARE = 0.05


class Precision(Feature):
    name = "precision"
    moves = tuple(
        Move(value, changes_arithmetic=True, frees_memory=True)
        for value in ("bf16-mixed", "16-mixed", "bf16-true")
    )

    def check_device(self, asked: WhatIfs, device: Device) -> None:
        if "bf16" in (precision := asked.precision or "") and "bfloat16" not in device.peak_tflops:
            instead = precision.replace("bf16", "16")
            raise OpTrackerError(f"{device.name} has no bf16. Use precision={instead} for it.")

    def recorded(self, trace: Trace) -> dict[str, Any]:
        """What the job asked for, unless the step shows that its own code chose otherwise."""
        asked = trace.facts.precision
        if asked in PRECISIONS and asked != "32-true":
            return {self.name: asked}
        autocasts = (op.autocast for step in trace.records[:1] for op in step.operations)
        if autocast := next(filter(None, autocasts), None):
            return {self.name: _BY_DTYPES.get(("float32", autocast), "32-true")}
        elements, _ = _weight_elements(trace)
        weights = max(elements, key=elements.__getitem__, default="float32")
        return {self.name: _BY_DTYPES[weights, None]}

    def apply(self, step: Rewrite) -> None:
        if follows_megatron(step.trace.facts):
            self._apply_without_autocast(step)
        else:
            self._apply(step)

    def _apply_without_autocast(self, step: Rewrite) -> None:
        """Megatron's mixed precision is a model in half precision, with master weights."""
        options = step.options
        half = replace(
            step, options=replace(options, precision=options.precision.replace("mixed", "true"))
        )
        self._apply(half)
        step.graph = half.graph
        if gather_dtype(step) in HALVES:
            step.apply(keep_master_weights, not options.is_sharded)

    def _apply(self, step: Rewrite) -> None:
        trace, options, changed = step.trace, step.options, step.changes(self.name)
        was_autocast, is_sharded = step.graph.was_autocast, options.is_sharded
        casts_shards = is_sharded and recorded_shards(trace) == 1 and not trace.facts.deepspeed
        gathered = (
            gather_dtype(step) if casts_shards and not follows_megatron(trace.facts) else None
        )
        autocast = PRECISIONS[options.precision][1]
        # A CPU autocasts other operators than a GPU does, so its recording is never taken as it is.
        follows_cuda = trace.ran_on_gpu or not (was_autocast or autocast)
        if autocast == trace.facts.gather_dtype == PRECISIONS[step.recorded.precision][0]:
            step.apply(keep_master_weights, not is_sharded)
        elif changed or gathered or not follows_cuda:
            rules = Rules(_renamed(step) if changed else (), autocast, was_autocast)
            step.apply(change_precision, rules, gathered)
        if trace.facts.optimizers and _lacks_master_weights(step):  # validation holds them too
            step.apply(keep_master_weights, False)
        if step.trains and (changed or not trace.ran_on_gpu):
            scales = options.precision == "16-mixed"
            step.apply(set_grad_scaler, scales, scales and options.optimizer not in ("fused", None))
        # These two come last, because they mend calls whose kernels are counted anew above.
        if "rerun" in step.graph.stages and step.graph.has_dataflow:
            step.apply(without_aborted)
        if ran_compiled(trace):
            step.apply(add_unseen_kernels)

    def phrase(self, options: Options) -> str:
        return options.precision

    def applies(self, move: Move, trace: Trace, step: Prediction) -> bool:
        if step.options.precision in ("32-true", "64-true"):
            has_bf16 = "bfloat16" in step.device.peak_tflops
            return bool(move.value == ("bf16-mixed" if has_bf16 else "16-mixed"))
        is_next = step.options.precision == "bf16-mixed" and move.value == "bf16-true"
        return is_next and takes_half_weights(trace)


class Tf32(Feature):
    """TF32 needs no pass: `Libraries` picks each product's format when it is timed."""

    name = "tf32"

    def check_device(self, asked: WhatIfs, device: Device) -> None:
        if asked.tf32 and "tf32" not in device.peak_tflops:
            raise OpTrackerError(f"{device.name} has no TF32. Leave tf32 unset for it.")

    def recorded(self, trace: Trace) -> dict[str, Any]:
        facts = trace.facts
        return {"matmul_tf32": bool(facts.matmul_tf32), "cudnn_tf32": facts.cudnn_tf32 is not False}

    def phrase(self, options: Options) -> str | None:
        return "TF32" if options.matmul_tf32 and options.precision == "32-true" else None

    def instruction(self, value: bool) -> str:
        matmul = "torch.backends.cuda.matmul.allow_tf32 = " if value else ""
        return f"Set {matmul}torch.backends.cudnn.allow_tf32 = {value}."


@computed_once
def takes_half_weights(trace: Trace) -> bool:
    """Whether the trace shows that no fp32 tensor would meet a half-precision weight.

    The models of transformers are written for such weights. Other code must neither ask for fp32
    nor leave autocast before the last product.
    """
    models = tuple(f"{name}." if name else "" for name in trace.facts.transformers_models or ())
    forward = [op for op in trace.records[0].operations if op.phase == "forward"]
    was_autocast, has_fp32 = any(op.autocast for op in forward), False
    for op in forward:
        is_own = op.module is None or not f"{op.module}.".startswith(models)
        has_fp32 |= is_own and op.name in CASTS and widens(op.call)
        if op.name in IN_HALF and (has_fp32 or (is_own and was_autocast and not op.autocast)):
            return False
    return True


@computed_once
def _weight_elements(trace: Trace) -> tuple[Counter[str], Counter[str]]:
    """Count the elements of all weights, and of the trainable ones, by their float dtype."""
    elements, trainable = Counter[str](), Counter[str]()
    for parameter in trace.parameters:
        if (parameter.dtype, None) in _BY_DTYPES:
            elements[parameter.dtype] += math.prod(parameter.shape)
            trainable[parameter.dtype] += math.prod(parameter.shape) if parameter.trainable else 0
    return elements, +trainable


def _renamed(step: Rewrite) -> tuple[tuple[str, str], ...]:
    """What the dtypes that the program itself chose become."""
    weights, autocast = PRECISIONS[step.options.precision]
    old_weights, old_autocast = PRECISIONS[step.recorded.precision]
    elements, trainable = _weight_elements(step.trace)
    renamed = {old_autocast: autocast or weights} if old_autocast else {}
    for dtype in elements or [old_weights]:
        if dtype == "float32" and old_weights in HALVES and weights in HALVES:
            continue  # The job chose fp32 beside its half weights, as for adapters and logits.
        # Mixed precision keeps what it trains in fp32, and leaves a frozen half as it is.
        is_frozen = bool(trainable) and trainable[dtype] < elements[dtype] / 2
        stays_half = dtype in HALVES and (is_frozen or old_autocast)
        renamed[dtype] = autocast if autocast and stays_half else weights
    return tuple(sorted(pair for pair in renamed.items() if pair[0] != pair[1]))


def _lacks_master_weights(step: Rewrite) -> bool:
    """Whether the framework would update in fp32 the weights that the graph has in half."""
    is_mixed = PRECISIONS[step.options.precision][1] is not None
    upcasts = step.trace.facts.upcasts_weights and is_mixed and step.options.is_sharded
    return bool(upcasts or adds_deepspeed(step.trace)) and any(
        value.dtype in HALVES and is_trained(step.graph, value) for value in step.graph.values
    )


def keep_master_weights(graph: Graph, has_copy: bool) -> Graph:
    """Mixed precision without autocast: the step stays in half precision, the update is fp32."""
    draft, widened = Draft(graph), cache(action_in_dtype)
    temporaries: set[int] = set()
    for at, node in enumerate(graph.nodes):
        if node.stage == "optimizer" and node.action.works:
            draft.nodes[at] = node.doing(widened(node.action, "float32"))
            temporaries.update(node.writes)
    for at, value in enumerate(graph.values):
        is_state = value.role in ("gradient", "optimizer_state") or at in temporaries
        if (is_state or is_trained(graph, value)) and value.dtype in FLOATS:
            draft.values[at] = value.in_dtype("float32")
            if has_copy and value.role == "parameter":
                draft.add(value._replace(role="buffer"))
    return draft.finish()
