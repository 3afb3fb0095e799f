"""Findings about frozen weights that take more bits than they need: a LoRA's base, or a teacher."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import takewhile

from optracker.analysis.findings.kernels.precision import precision
from optracker.analysis.findings.kernels.settings import can_run
from optracker.analysis.findings.lead import Job, Lead, finding
from optracker.costs.arguments import FLOATS
from optracker.costs.quantized import NF4_BYTES, dequantize
from optracker.parsing import PRECISIONS
from optracker.prediction.fix import Fix, Pass
from optracker.prediction.graph import Draft, Graph, Value
from optracker.prediction.graph.blocks import block_finder
from optracker.prediction.growth import amount
from optracker.prediction.passes.autocast import Rules
from optracker.prediction.passes.dtypes import change_precision
from optracker.prediction.pipeline import folded_graphs

_NOTABLE_PEAK_SHARE = 0.1
_WORTH_QUANTIZING_PEAK_SHARE = 0.25


@finding
def fp32_weights(job: Job) -> Iterator[Lead]:
    """Only autocast lets half weights meet the fp32 ones that train."""
    options = job.step.options
    frozen = [value for value in _frozen(job) if value.dtype == "float32"]
    is_flat = options.is_sharded and job.facts.fsdp_version != 2  # A flat weight has one dtype.
    if is_flat or not _is_notable(job, frozen, _NOTABLE_PEAK_SHARE):
        return
    fix, also = Fix(), ""
    if options.precision == "32-true":
        fixes = (lead.fix for lead in precision(job) if "precision" in lead.fix.what_ifs)
        fix = next(fixes, fix)
        also = f", and train in {fix.what_ifs.get('precision')}"
    dtype = PRECISIONS[fix.what_ifs.get("precision", options.precision)][1]
    outside = _multiplied_outside_autocast(job.graph_after())
    frozen = [value for value in frozen if value.parameter not in outside]
    if dtype and _is_notable(job, frozen, _NOTABLE_PEAK_SHARE):
        parameters = frozenset(value.parameter for value in frozen)
        fix |= Fix(passes=(Pass(_in_half, (parameters, dtype)),))
        yield _lead(job, "fp32_weights", frozen, "are in fp32", f"Load them in {dtype}{also}.", fix)


@finding
def unquantized_weights(job: Job) -> Iterator[Lead]:
    step, graph = job.step, job.graph
    block_of = block_finder(graph.parameters)
    frozen = [
        value
        for value in _frozen(job)
        if value.parameter is not None
        and len((parameter := graph.parameters[value.parameter]).shape) > 1
        and block_of(parameter.module)
    ]
    if not _is_notable(job, frozen, _WORTH_QUANTIZING_PEAK_SHARE) or step.options.is_sharded:
        return
    if step.options.quantize:
        parameters = frozenset(value.parameter for value in frozen)
        fix = Fix(passes=(Pass(_in_4_bits, (parameters,), "quantize"),))
        cure = "bitsandbytes converts only nn.Linear layers, so make them such, and skip none."
        lead = _lead(job, "unquantized_weights", frozen, "stayed unquantized", cure, fix)
        yield replace(lead, is_fault=True)
    elif step.gpu_overflows and job.facts.transformers_models and can_run(job, quantize="nf4"):
        cure = 'Load them with BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4").'
        fix = Fix({"quantize": "nf4"})
        yield _lead(job, "unquantized_weights", frozen, "are not quantized", cure, fix)


def _frozen(job: Job) -> list[Value]:
    """The float weights that no step changes. An average of weights would not move in half."""
    if not job.graph.has_dataflow or "backward" not in job.graph.stages:
        return []
    changed = set()
    for graph in folded_graphs(job.trace):
        written = {value for node in graph.nodes for value in node.writes + node.updates}
        changed |= {
            value.parameter
            for number, value in enumerate(graph.values)
            if value.role in ("gradient", "optimizer_state")
            or (value.role == "parameter" and number in written)
        }
    weights = (value for value in job.graph_after("quantize").values if value.role == "parameter")
    changed.add(None)
    return [value for value in weights if value.dtype in FLOATS and value.parameter not in changed]


def _bytes(weights: list[Value]) -> float:
    return sum(value.size_bytes * value.copies for value in weights)


def _is_notable(job: Job, weights: list[Value], share: float) -> bool:
    return bool(weights) and _bytes(weights) >= share * (job.step.peak_memory_bytes or 0)


def _lead(job: Job, kind: str, weights: list[Value], state: str, cure: str, fix: Fix) -> Lead:
    paths = [job.graph.parameters[value.parameter or 0].module.split(".") for value in weights]
    shared = takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False))
    module = ".".join(names[0] for names in shared) or None
    cause = f"{amount(_bytes(weights))} of frozen weights {state}."
    return Lead(kind, cause, cure, fix, module=module, changes_arithmetic=True)


def _multiplied_outside_autocast(graph: Graph) -> set[int | None]:
    """The weights that would meet fp32 inputs, since the job's autocast does not reach them."""
    nodes = (node for node in graph.nodes if node.stage != "backward" and node.action.works)
    outside = (node for node in nodes if not graph.operations[node.op].autocast)
    reads = (value for node in outside for value in node.reads) if graph.was_autocast else ()
    return {graph.values[value].parameter for value in reads}


def _in_half(graph: Graph, parameters: Collection[int | None], dtype: str) -> Graph:
    values = [
        value.in_dtype(dtype)
        if value.role == "parameter" and value.parameter in parameters
        else value
        for value in graph.values
    ]
    graph = replace(graph, values=values)
    if graph.was_autocast and graph.facts.hardware in ("cuda", "rocm"):
        return change_precision(graph, Rules((), dtype, True), None)
    return graph  # `precision` follows the dtypes anyway.


def _in_4_bits(graph: Graph, parameters: Collection[int | None]) -> Graph:
    """Each weight is expanded for the forward pass, and again for backward."""
    draft, expanded = Draft(graph), set()
    for at, node in enumerate(graph.nodes):
        for number in node.reads if node.action.works else ():
            value = graph.values[number]
            is_new = (number, node.stage) not in expanded
            if value.role == "parameter" and value.parameter in parameters and is_new:
                expanded.add((number, node.stage))
                draft.values[number] = value._replace(
                    size_bytes=value.elements * NF4_BYTES, dtype="uint8"
                )
                work = dequantize(value.elements, NF4_BYTES, value.dtype or "float32")
                action, whole = replace(node.action, works=(work,)), draft.add(value.temporary())
                draft.before[at].append(node.beside(action, [number], [whole]))
                draft.nodes[at] = draft.nodes[at].renamed({number: whole})
    return draft.finish(doubt=0.1)
