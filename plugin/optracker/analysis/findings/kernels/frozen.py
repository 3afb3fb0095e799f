"""A frozen part of the model that computes the same outputs in every epoch."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import cache

from optracker.analysis.findings.lead import Job, Lead, finding
from optracker.analysis.labels import users_line
from optracker.costs import Work
from optracker.costs.work import Attention
from optracker.prediction.fix import Fix, Pass
from optracker.prediction.graph import NOTHING, UNKNOWN, Action, Draft, Graph, Node
from optracker.prediction.graph.blocks import block_finder
from optracker.prediction.pipeline import folded_graphs
from optracker.trace import RunFacts, Trace

_RANDOM = re.compile(r"aten::(rand|bernoulli|normal|uniform|multinomial|poisson|exponential|rrelu)")
_MOST_SAMPLE_BYTES = 2**23  # no disk holds more for each sample of a data set


@finding
def frozen_outputs(job: Job) -> Iterator[Lead]:
    graph = job.graph_after()
    if "backward" not in graph.stages or not graph.has_dataflow or _has_one_epoch(job.facts):
        return
    for modules in _parts(graph, _frozen_modules(job.trace)):
        positions, outputs = _cacheable(graph, modules)
        nodes = [graph.nodes[at] for at in positions]
        size_bytes = sum(graph.values[value].size_bytes for value in outputs)
        samples = (job.facts.batch_size or 1) * (job.facts.accumulation or 1)
        products = [graph.operations[node.op] for node in nodes if node.action.has_product]
        if not products or (job.facts.batch_size and size_bytes > samples * _MOST_SAMPLE_BYTES):
            continue
        if _may_be_averaged(job.trace, modules):
            continue
        module = max(set.intersection(*(set(_ancestors(each)) for each in modules)), key=len)
        name = module if len(modules) == 1 else f"The part from {modules[0]} to {modules[-1]}"
        yield Lead(
            "frozen_outputs",
            f"{name} is frozen, yet runs in every step.",
            "Cache its outputs, but only if the inputs repeat from epoch to epoch, unaugmented.",
            Fix(passes=(Pass(_cached, (modules,)),)),
            users_line(products[0]),
            module,
            tuple(dict.fromkeys(filter(None, map(users_line, products)))),
        )


def _has_one_epoch(facts: RunFacts) -> bool:
    """The function `dry_run` makes a Trainer of its own, whose one epoch says nothing."""
    is_own_trainer = facts.origin != "dry" or facts.planned_steps or "script" in (facts.names or {})
    given = facts.arguments or {}
    return "has_one_epoch" in given or (bool(is_own_trainer) and given.get("max_epochs") == 1)


def _may_be_averaged(trace: Trace, modules: tuple[str, ...]) -> bool:
    """Whether the part is a copy of another, which a hook may update in untracked steps."""
    own, others = Counter[object](), Counter[object]()
    for each in trace.parameters:
        (others if set(modules).isdisjoint(_ancestors(each.module)) else own)[each.shape] += 1
    has_hook = (trace.facts.arguments or {}).keys() & {"copies_model", "on_train_batch_end"}
    return bool(has_hook) and own <= others


def _ancestors(module: str) -> list[str]:
    names = module.split(".") if module else []
    return [".".join(names[:count]) for count in range(len(names) + 1)]


def _frozen_modules(trace: Trace) -> tuple[str, ...]:
    """The outermost modules whose weights never change, unless their block is trained."""
    changing: set[int | None] = set()
    for graph in folded_graphs(trace):
        changed = {value for node in graph.nodes for value in node.writes + node.updates}
        changing.update(
            value.parameter
            for at, value in enumerate(graph.values)
            if value.role == "gradient"
            or (value.role == "parameter" and (at in changed or not value.after))
        )
    takes_turns = len(trace.facts.optimizers) > 1
    trained = {
        module
        for at, each in enumerate(trace.parameters)
        if at in changing or (each.trainable and takes_turns)
        for module in _ancestors(each.module)
    }
    block_of = block_finder(trace.parameters)
    outermost = (
        next((module for module in _ancestors(each.module) if module not in trained), None)
        for each in trace.parameters
    )
    return tuple(dict.fromkeys(m for m in outermost if m and block_of(m) not in trained))


def _finder(graph: Graph, modules: tuple[str, ...]) -> Callable[[Node], str | None]:
    around = cache(lambda module: next((m for m in _ancestors(module) if m in modules), None))
    return lambda node: around(graph.module_of(node) or "")


def _repeating(graph: Graph, modules: tuple[str, ...]) -> set[int]:
    """The nodes that would compute the same in every epoch, if these modules are frozen."""
    updated = {value for node in graph.nodes for value in node.updates}
    varying = set()
    for at, value in enumerate(graph.values):
        if value.role == "parameter" and value.parameter is not None:
            if set(modules).isdisjoint(_ancestors(graph.parameters[value.parameter].module)):
                varying.add(at)
        elif value.before and value.role != "input" and (at in updated or not value.after):
            varying.add(at)  # such as the statistics of a batch norm in training mode
    differentiated = {node.forward_id for node in graph.nodes if node.stage == "backward"}
    found = set()
    for at, node in enumerate(graph.nodes):
        is_forward = node.stage in ("forward", "other") and node.forward_id not in differentiated
        if is_forward and varying.isdisjoint(node.reads) and not _is_random(node.action):
            found.add(at)
        else:
            varying.update(node.writes + node.updates)
    return found


def _is_random(action: Action) -> bool:
    drops = (
        w.kind == "dropout" or (isinstance(w.shape, Attention) and w.shape.dropout)
        for w in action.works
    )
    return any(drops) or any(_RANDOM.match(call.name) for call in action.call.walk())


def _parts(graph: Graph, frozen: tuple[str, ...]) -> list[tuple[str, ...]]:
    """The modules that repeat in all their work, grouped where one feeds another."""
    if not frozen:
        return []
    module_of, repeating = _finder(graph, frozen), _repeating(graph, frozen)
    working = [(at, node) for at, node in enumerate(graph.nodes) if node.action.works]
    unfit = {module_of(n) for at, n in working if at not in repeating}
    first: dict[str, str] = {}  # for each module, the first of its part
    sources: dict[int, str] = {}
    for at, node in working:
        source = next((sources[value] for value in node.reads if value in sources), None)
        if at in repeating and (module := module_of(node)) and module not in unfit:
            joined = {first[sources[value]] for value in node.reads if value in sources}
            joined.add(first.setdefault(module, module))
            earliest = next(each for each in first if each in joined)
            first = {m: earliest if f in joined else f for m, f in first.items()}
            source = module
        if at in repeating and source:
            sources |= dict.fromkeys(node.writes + node.updates, source)
    parts = defaultdict(list)
    for module, start in first.items():
        parts[start].append(module)
    return [tuple(part) for part in parts.values()]


def _cacheable(graph: Graph, modules: tuple[str, ...]) -> tuple[list[int], dict[int, int]]:
    """The part's nodes with those that only pool or reshape its results, and its outputs.

    Each output comes with the position of the last node that changes it.
    """
    module_of, repeating = _finder(graph, modules), _repeating(graph, modules)
    positions, made, outputs = [], dict[int, int](), dict[int, int]()
    for at, node in enumerate(graph.nodes):
        reads = [v for v in node.reads if v != UNKNOWN and v not in node.writes]
        follows = bool(reads) and all(v in made and v not in outputs for v in reads)
        if at in repeating and (module_of(node) or follows):
            positions.append(at)
            made |= dict.fromkeys(node.writes + node.updates, at)
        else:
            outputs |= {value: made[value] for value in node.reads if value in made}
    return positions, outputs


def _cached(graph: Graph, modules: tuple[str, ...]) -> Graph:
    """The outputs come with the batch, and what only the part reads stays off the GPU."""
    draft = Draft(graph)
    positions, outputs = _cacheable(graph, modules)
    uploads = {
        at
        for at, node in enumerate(graph.nodes)
        if any(w.kind == "transfer" for w in node.action.works)
    }
    unused = {value for at in positions for value in graph.nodes[at].reads}
    for at in positions:
        draft.nodes[at] = graph.nodes[at].emptied()
    for at, node in enumerate(draft.nodes):
        if node.action.works and at not in uploads:
            unused.difference_update(node.reads)
    for value in unused - outputs.keys():
        draft.values[value] = graph.values[value].scaled(0)
    is_uploaded = False
    for at in uploads:
        if not (unused - {UNKNOWN}).isdisjoint(draft.nodes[at].reads + draft.nodes[at].writes):
            draft.nodes[at], is_uploaded = draft.nodes[at].doing(NOTHING), True
    for value, at in outputs.items():
        cached = draft.values[value] = graph.values[value]._replace(role="input")
        copy = Work("transfer", cached.dtype or "float32", 0, cached.size_bytes, cached.elements)
        action = Action.of("upload", copy) if is_uploaded else NOTHING
        draft.after[at].append(graph.nodes[at].beside(action, writes=[value]))
    return draft.finish()
