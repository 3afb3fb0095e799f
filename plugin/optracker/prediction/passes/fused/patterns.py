"""Finds norms, rotary embeddings and the gates of MLPs by their arithmetic."""

from collections.abc import Iterator
from typing import NamedTuple

from optracker.costs.arguments import integers
from optracker.prediction.graph import AUTOCAST
from optracker.prediction.passes.fused.flow import CAST_NAMES, Flow
from optracker.trace import tensors_in

NORM, ROTARY, GATE = "norm", "rotary embedding", "gated MLP"

_MOMENTS = ("mean", "var", "std", "sum")
_AFTER_MOMENTS = frozenset({"mul", "div", "add", "sub", "reciprocal", *CAST_NAMES})
_JOINS = ("cat", "stack")
_DEEPEST_OPERAND = 3  # operators, as in x - x.mean() or 1 + weight.float()


class Pattern(NamedTuple):
    """Forward nodes that one kernel replaces. `sources` are the activations that it works on."""

    kind: str
    nodes: list[int]
    sources: list[int]
    results: list[int]


def find_patterns(flow: Flow) -> list[Pattern]:
    found, taken = [], set[int]()
    for each in (*_norms(flow), *_in_pairs(flow, _rotations(flow)), *_gates(flow)):
        if taken.isdisjoint(each.nodes):
            found.append(each)
            taken.update(each.nodes)
    return found


def _is_closed(flow: Flow, nodes: list[int]) -> bool:
    """Whether nothing else wants what the nodes pass among themselves."""
    return set(flow.leaving(nodes)) <= {flow.result(max(nodes))}


def _norms(flow: Flow) -> Iterator[Pattern]:
    """Torch's own operators, and norms that are written out around a root."""
    for at in flow.named("layer_norm", "native_layer_norm", "rms_norm", "_fused_rms_norm"):
        nodes = flow.runs([at], ())["forward"]
        if sources := sorted(flow.inputs(nodes), key=flow.elements)[-1:]:
            yield Pattern(NORM, nodes, sources, [flow.result(at)])
    for at in flow.named("rsqrt", "sqrt", "std", "pow"):
        if (source := _normalized(flow, at)) is None:
            continue
        for x in (_before_cast(flow, source), source):
            nodes = _norm_around(flow, at, x, source)
            is_applied = flow.elements(flow.result(nodes[-1])) == flow.elements(source)
            if is_applied and _is_closed(flow, nodes):
                yield Pattern(NORM, nodes, [x], [flow.result(nodes[-1])])
                break


def _before_cast(flow: Flow, value: int) -> int:
    at = flow.maker(value)
    return flow.nodes[at].reads[0] if at is not None and flow.name(at) in CAST_NAMES else value


def _normalized(flow: Flow, root: int) -> int | None:
    """The tensor of whose rows' second moments `root` takes the root."""

    def uncast(value: int) -> int:
        at = flow.maker(value)
        return flow.nodes[at].reads[0] if at is not None and flow.name(at) == AUTOCAST else value

    def before(at: int | None) -> int | None:
        operands = [] if at is None else flow.operands(at)
        return flow.maker(uncast(operands[0])) if len(operands) == 1 else None

    at = root if flow.name(root) == "std" else before(root)
    while flow.name(at) in ("add", "div", "mul"):
        at = before(at)
    if at is None or flow.name(at) not in _MOMENTS or not flow.operands(at):
        return None
    call = flow.nodes[at].action.call
    if integers(call, 1) not in ((-1,), (len(tensors_in(call.inputs)[0].shape) - 1,)):
        return None
    if flow.name(at) in ("mean", "sum"):
        at = before(at)
        if at is None or flow.name(at) not in ("pow", "square", "mul"):
            return None
    centring = before(at)
    terms = flow.operands(centring) if centring and flow.name(centring) == "sub" else []
    is_centred = "mean" in [flow.name(flow.maker(value)) for value in terms]
    return next(map(uncast, terms if is_centred else flow.operands(at)), None)


def _norm_around(flow: Flow, root: int, x: int, source: int) -> list[int]:
    """The nodes from `x` to the root, and those after it that only need `x` and weights besides."""
    nodes: set[int] = set()

    def ancestors(at: int, depth: int) -> set[int] | None:
        found = {at}
        for value in flow.operands(at):
            maker = flow.maker(value)
            if value == x or maker in nodes or flow.values[value].role == "parameter":
                continue
            if flow.elements(value) <= 1:
                continue
            names = (*_AFTER_MOMENTS, *_MOMENTS, AUTOCAST, "pow", "square")
            if maker is None or not depth or flow.name(maker) not in names:
                return None
            if (more := ancestors(maker, depth - 1)) is None:
                return None
            found |= more
        return found

    nodes |= ancestors(root, 3 * _DEEPEST_OPERAND) or {root}
    last, is_applied = root, False
    while (at := flow.only_reader(last)) is not None and flow.name(at) in _AFTER_MOMENTS:
        is_widening = flow.values[flow.result(at)].size_bytes > flow.values[x].size_bytes
        if is_applied and flow.name(at) in CAST_NAMES and is_widening:
            break
        if (more := ancestors(at, _DEEPEST_OPERAND)) is None:
            break
        nodes |= more
        last, is_applied = at, flow.elements(flow.result(at)) == flow.elements(source)
    return sorted(nodes)


def _rotations(flow: Flow) -> Iterator[Pattern]:
    """`x * cos + rotate_half(x) * sin`, the same by halves, or a product of complex numbers."""
    for at in flow.named("add", "mul", *_JOINS):
        makers = [flow.maker(value) for value in flow.operands(at)]
        names, specs = sorted(map(flow.name, makers)), flow.nodes[at].action.call.inputs
        if flow.name(at) == "mul":
            is_complex = any(spec.dtype.startswith("complex") for spec in tensors_in(specs))
            nodes = [at] if is_complex and _scaled(flow, at) is not None else []
        elif flow.name(at) == "add":
            nodes = _by_rotated_half(flow, at, makers) if names == ["mul", "mul"] else []
        else:
            nodes = _by_halves(flow, at, makers) if names == ["add", "sub"] else []
        if not nodes:
            continue
        while (cast := flow.only_reader(max(nodes))) and flow.name(cast) in CAST_NAMES:
            nodes.append(cast)
        for value in flow.learned.intersection(flow.inputs(nodes)):
            narrow = flow.values[_before_cast(flow, value)]
            is_widened = narrow.size_bytes < flow.values[value].size_bytes
            if is_widened and set(flow.readers(value)) <= set(nodes):
                nodes += flow.writers[value][:1]
        sources = [value for value in flow.inputs(nodes) if value in flow.learned]
        if len(sources) == 1 and _is_closed(flow, nodes):
            yield Pattern(ROTARY, sorted(nodes), sources, [flow.result(max(nodes))])


def _scaled(flow: Flow, at: int | None) -> int | None:
    """The activation that a node multiplies by a table, which no weight has gone into."""
    operands = flow.operands(at) if at is not None and flow.name(at) == "mul" else []
    learned = [value for value in operands if value in flow.learned]
    return learned[0] if len(operands) == 2 and len(learned) == 1 else None


def _by_rotated_half(flow: Flow, total: int, products: list[int | None]) -> list[int]:
    for value in (_scaled(flow, at) for at in products):
        join = None if value is None else flow.maker(value)
        if join is not None and flow.name(join) in _JOINS:
            makers = map(flow.maker, flow.operands(join))
            if negations := [at for at in makers if flow.name(at) == "neg"]:
                return [at for at in (*products, *negations, join, total) if at is not None]
    return []


def _by_halves(flow: Flow, join: int, halves: list[int | None]) -> list[int]:
    products = [flow.maker(v) for at in halves if at is not None for v in flow.operands(at)]
    if len(products) != 4 or any(_scaled(flow, at) is None for at in products):
        return []
    return [at for at in (*products, *halves, join) if at is not None]


def _in_pairs(flow: Flow, rotations: Iterator[Pattern]) -> list[Pattern]:
    """One kernel rotates the queries and the keys, if nothing runs between them."""
    found: list[Pattern] = []
    for each in rotations:
        last = found[-1] if found and len(found[-1].sources) == 1 else None
        between = range(last.nodes[-1] + 1, each.nodes[0]) if last else ()
        if last and not any(flow.nodes[at].action.works for at in between):
            nodes, sources = sorted(last.nodes + each.nodes), last.sources + each.sources
            found[-1] = Pattern(ROTARY, nodes, sources, last.results + each.results)
        else:
            found.append(each)
    return found


def _gates(flow: Flow) -> Iterator[Pattern]:
    for at in flow.named("silu", "gelu"):
        product = flow.only_reader(at)
        if product is None or flow.name(product) != "mul" or len(flow.operands(product)) != 2:
            continue
        nodes, size = [at, product], flow.elements(flow.result(product))
        sources = flow.inputs(nodes)
        are_whole = all(v in flow.learned and flow.elements(v) >= size for v in sources)
        if sources and are_whole and _is_closed(flow, nodes):
            yield Pattern(GATE, nodes, sources, [flow.result(product)])
