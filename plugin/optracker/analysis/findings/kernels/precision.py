"""Findings about number formats: a whole step, or a region of it, in more bits than it needs."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby

from optracker.analysis.findings.kernels.settings import can_run, mixed_precision
from optracker.analysis.findings.lead import Job, Lead, finding
from optracker.analysis.labels import users_line
from optracker.costs.autocast import RECURRENT
from optracker.parsing import PRECISIONS
from optracker.prediction.fix import Fix, Pass
from optracker.prediction.graph import Draft, Graph, Node
from optracker.prediction.options import called_names
from optracker.prediction.passes.autocast import CASTS, Rules, needs_fp32, widens
from optracker.prediction.passes.dtypes import change_precision
from optracker.prediction.passes.precision import takes_half_weights
from optracker.prediction.timing.hardware import HALVES
from optracker.trace import tensors_in

_NOTABLE_FP32_SHARE = 0.03
_LEAST_FLOPS_SHARE = 0.001  # fp32 may be 30 times slower than the rest
_MOST_REGIONS = 3
_BY_CUDNN = RECURRENT | {"aten::convolution"}
_BCE = "aten::binary_cross_entropy"  # CUDA's autocast refuses it in any dtype


@finding
def precision(job: Job) -> Iterator[Lead]:
    options, mixed = job.step.options, mixed_precision(job)
    if options.precision not in ("32-true", "64-true"):
        return
    is_double = options.precision == "64-true"
    cause = f"The step runs in {'float64' if is_double else 'fp32'}."
    obstacle = _fails_in_half(job)
    # DeepSpeed has no autocast, and casts the whole model.
    if not (obstacle or job.facts.deepspeed) and can_run(job, precision=mixed):
        cure = f"{'Keep the weights in fp32. ' if is_double else ''}{_switch(job, mixed)}"
        cure += ", or at least allow TF32." if _lacks_tf32(job) and not is_double else "."
        yield _setting("precision", cause, cure, precision=mixed)
    if is_double:
        yield _setting("precision", cause, "Use float32.", precision="32-true")
    else:
        yield from _tf32(job, f", and {obstacle} rules out half precision" if obstacle else "")


def _setting(kind: str, cause: str, cure: str, **what_ifs: str | bool) -> Lead:
    return Lead(kind, cause, cure, Fix(what_ifs), changes_arithmetic=True, rivalry="precision")


def _switch(job: Job, mixed: str) -> str:
    short, dtype = "bf16" if mixed == "bf16-mixed" else "fp16", PRECISIONS[mixed][1]
    scaler = "" if short == "bf16" else " with a GradScaler"
    return {
        "transformers": f"Set {short}=True ({mixed})",
        "accelerate": f'Set mixed_precision="{short}" ({mixed})',
        "lightning": f'Set precision="{mixed}"',
        "fabric": f'Set precision="{mixed}"',
    }.get(job.facts.framework or "", f"Use torch.autocast in {dtype}{scaler} ({mixed})")


def _lacks_tf32(job: Job) -> bool:
    options = job.step.options
    is_known = job.facts.matmul_tf32 is not None or options.tf32 is not None
    is_allowed = options.matmul_tf32 and options.cudnn_tf32
    return is_known and not is_allowed and "tf32" in job.step.device.peak_tflops


def _tf32(job: Job, reason: str = "") -> Iterator[Lead]:
    if _lacks_tf32(job):
        options, switches = job.step.options, []
        if not options.matmul_tf32:
            switches.append('torch.set_float32_matmul_precision("high")')
        if not options.cudnn_tf32 and (not switches or called_names(job.trace) & _BY_CUDNN):
            switches.append("torch.backends.cudnn.allow_tf32 = True")
        cause = f"fp32 products run without TF32{reason}."
        yield _setting("tf32", cause, f"Add {' and '.join(switches)}.", tf32=True)


def _fails_in_half(job: Job) -> str | None:
    """An operator that autocast would hand a dtype that it has no kernel for."""
    names = called_names(job.trace)
    if _BCE in names:
        return _BCE.removeprefix("aten::")
    if not any(map(needs_fp32, names)):
        return None
    graph = job.graph_after()
    graph = change_precision(graph, Rules((("float64", "float32"),), "bfloat16", False), None)
    casts = (node.reads[:1] for node in graph.nodes if _asks_for_fp32(node))
    widened = set(casts) - {()}
    for node in graph.nodes:
        call = node.action.call
        if node.stage == "forward" and needs_fp32(call.name) and node.reads[:1] not in widened:
            dtypes = [graph.values[value].dtype for value in node.reads]
            dtypes += [tensor.dtype for tensor in tensors_in(call.inputs)]
            if not graph.has_dataflow or any(dtype in HALVES for dtype in dtypes):
                return call.name.removeprefix("aten::")
    return None


def _asks_for_fp32(node: Node) -> bool:
    return node.action.call.name in CASTS and widens(node.action.call)


@finding
def outside_autocast(job: Job) -> Iterator[Lead]:
    step = job.step
    dtype = PRECISIONS[step.options.precision][1]
    # Math attention computes in fp32 whatever it is given, and has a finding of its own.
    fp32_ms = {name: ms for name, ms in step.fp32_ms.items() if "attention" not in name.lower()}
    if not dtype or sum(fp32_ms.values()) < _NOTABLE_FP32_SHARE * step.device_time_ms:
        return
    graph = job.graph_after()
    regions = _regions(graph) if graph.was_autocast and graph.has_dataflow else {}
    flops = {line: _fp32_flops(graph, nodes) for line, nodes in regions.items()}
    works = ((w, n) for n in graph.nodes if n.stage == "forward" for w in n.action.works)
    least_flops = _LEAST_FLOPS_SHARE * sum(w.flops * graph.copies_of(n) for w, n in works)
    lines = sorted((each for each in flops if flops[each] > least_flops), key=flops.__getitem__)
    for line in lines[-_MOST_REGIONS:]:
        products = [graph.operations[n.op] for n in regions[line] if n.action.has_product]
        yield Lead(
            "outside_autocast",
            f"{products[0].name.removeprefix('aten::')} runs in fp32, outside autocast.",
            "Unless this region needs fp32, run it under autocast, without .float().",
            Fix(passes=(Pass(_under_autocast, (line, dtype)),)),
            line,
            products[0].module,
            tuple(filter(None, dict.fromkeys([line, *map(users_line, products)]))),
            changes_arithmetic=True,
        )
    if lines:
        return
    yield from _tf32(job)
    if dtype == "bfloat16" and takes_half_weights(job.trace):
        # An autograd node's name says less than that of the operator which it comes from.
        name = max(fp32_ms, key=lambda name: ("Backward" not in name, fp32_ms[name]))
        cause = f"Autocast leaves {name.removeprefix('aten::')} in fp32."
        cure = "Keep the weights in bf16 (bf16-true)."
        yield _setting("outside_autocast", cause, cure, precision="bf16-true")


def _regions(graph: Graph) -> dict[str | None, list[Node]]:
    """The stretches of forward work that have fp32 products and no autocast, by their first line.

    That is the line of the first cast or product. A stretch that must be in fp32 is left out.
    """

    def is_outside(node: Node) -> bool:
        return node.stage in ("forward", "rerun") and not graph.operations[node.op].autocast

    regions: dict[str | None, list[Node]] = defaultdict(list)
    for outside, stretch in groupby(graph.nodes, is_outside):
        nodes = list(stretch) if outside else []
        names = {node.action.call.name for node in nodes}
        if _fp32_flops(graph, nodes) and _BCE not in names and not any(map(needs_fp32, names)):
            starts = (at for at, n in enumerate(nodes) if n.action.has_product or _asks_for_fp32(n))
            nodes = nodes[next(starts) :]
            regions[users_line(graph.operations[nodes[0].op])] += nodes
    return regions


def _fp32_flops(graph: Graph, nodes: Iterable[Node]) -> float:
    return sum(
        work.flops * graph.copies_of(node)
        for node in nodes
        for work in node.action.works
        if work.is_product and work.dtype == "float32"
    )


def _under_autocast(graph: Graph, line: str | None, dtype: str) -> Graph:
    """The region's operations count as autocast's, and the casts that feed them do nothing."""
    region, draft, operations = _regions(graph).get(line, []), Draft(graph), list(graph.operations)
    for node in region:
        operations[node.op] = replace(operations[node.op], autocast=dtype)
    inputs = {value for node in region for value in node.reads}
    for at, node in enumerate(graph.nodes):
        if node.stage != "backward" and inputs.intersection(node.writes) and _asks_for_fp32(node):
            idle = node.action.call._replace(children=())
            draft.nodes[at] = node.doing(replace(node.action, call=idle))
    graph = replace(draft.finish(), operations=tuple(operations))
    if graph.facts.hardware not in ("cuda", "rocm"):  # `precision` follows the dtypes anyway
        return graph
    return change_precision(graph, Rules((), dtype, True), None)


@finding
def stray_float64(job: Job) -> Iterator[Lead]:
    """One float64 tensor, often from NumPy, makes all that is computed from it float64."""
    graph = job.graph
    if job.step.options.precision == "64-true" or not any(
        work.dtype == "float64" for action in graph.actions for work in action.works
    ):
        return
    graph = job.graph_after()
    doubles = [node for node in graph.nodes if node.stage == "forward" and _is_double(graph, node)]
    if doubles:
        ops = [graph.operations[node.op] for node in doubles]
        sizes = [sum(work.moved_bytes for work in node.action.works) for node in doubles]
        first = next(op for op, size in zip(ops, sizes, strict=True) if size >= max(sizes) / 100)
        yield Lead(
            "precision",
            f"{first.name.removeprefix('aten::')} and what follows from it run in float64.",
            "Keep its inputs in float32.",
            Fix(passes=(Pass(_without_float64),)),
            users_line(first),
            first.module,
            tuple(filter(None, dict.fromkeys(map(users_line, ops)))),
            changes_arithmetic=True,
        )


def _is_double(graph: Graph, node: Node) -> bool:
    dtypes = [work.dtype for work in node.action.works]
    return bool(dtypes) and "float64" in (*dtypes, *(graph.values[v].dtype for v in node.writes))


def _without_float64(graph: Graph) -> Graph:
    return change_precision(graph, Rules((("float64", "float32"),), None, False), None)
