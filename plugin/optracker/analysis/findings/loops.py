"""The finding of a Python loop of tiny operators, which one operator on a whole tensor can do."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from optracker.analysis.findings.lead import SIZED, Job, Lead, finding
from optracker.analysis.labels import users_line
from optracker.prediction.fix import Fix, Pass
from optracker.prediction.graph import NOTHING, Draft, Graph
from optracker.prediction.passes.native import SUMS
from optracker.prediction.passes.resizing import resized_action
from optracker.trace import Operation

_LEAST_REPEATS, _LEAST_OPERATIONS = 8, 32
_BODY_LINES = 12
_MOST_LOOPS = 2
_PHASES = ("forward", "other")
_SLICING = ("Select", "Slice", "Unbind", "Split", "CopySlices", "Stack", "Index")
_GATHERING = (*SUMS, "aten::copy_", "aten::index_put_", "aten::cat", "aten::maximum", "aten::max")


@finding
def python_loop(job: Job) -> Iterator[Lead]:
    timed = [(op, each.task) for op, each in job.operations if op.phase != "backward"]
    ops = [op for op, _ in timed if _is_candidate(op)]
    repeats: dict[str, int] = defaultdict(int)
    for (line, *_), count in Counter(map(_call_site, ops)).items():
        repeats[line] = max(repeats[line], count)
    looped = [line for line, count in repeats.items() if count >= _LEAST_REPEATS]
    launches = Counter(users_line(op) for op in ops)
    bodies = sorted(_bodies(looped), key=lambda body: -sum(launches[line] for line in body))
    for body in bodies[:_MOST_LOOPS]:
        tasks = [task for op, task in timed if users_line(op) in body]
        is_tiny = sum(task.device_ms for task in tasks) < sum(task.host_ms for task in tasks)
        if is_tiny and len(tasks) >= _LEAST_OPERATIONS and _can_be_batched(job, body):
            line = max(body, key=launches.__getitem__)
            yield Lead(
                "python_loop",
                f"A Python loop runs {len(tasks):,} tiny operators, each with its own launch.",
                "Compute on the whole tensor at once.",
                Fix(passes=(Pass(_batched, (frozenset(body),), SIZED),)),
                line,
                next(op.module for op in ops if users_line(op) == line),
                tuple(body),
            )


def _is_candidate(op: Operation) -> bool:
    is_own = op.source is not None and "-packages" not in op.source
    is_loading = (op.user_range or "").startswith("enumerate(DataLoader)")
    return is_own and op.phase in _PHASES and not (op.recomputed or op.compiled or is_loading)


def _call_site(op: Operation) -> tuple[str, str | None, str, int | None]:
    """A line that every block runs once is no loop, since each block is another module."""
    return users_line(op) or "", op.module, op.name, op.batch


def _bodies(lines: Sequence[str]) -> Iterator[list[str]]:
    """Lines that are near each other are taken for one loop."""
    places = ((line.rpartition(":"), line) for line in lines)
    body: list[str] = []
    last = ("", 0)
    for file, number, line in sorted(
        (f, int(n), line) for (f, _, n), line in places if n.isdigit()
    ):
        if body and (file != last[0] or number - last[1] > _BODY_LINES):
            yield body
            body = []
        body.append(line)
        last = file, number
    if body:
        yield body


def _can_be_batched(job: Job, body: list[str]) -> bool:
    """Not if a turn needs the result of the one before, as an RNN's does, for more than a sum."""
    graph = job.graph_after()
    ancestors: dict[int, frozenset[Hashable]] = {}
    for node in graph.nodes:
        op = graph.operations[node.op]
        if node.stage not in _PHASES or users_line(op) not in body:
            continue
        if any(graph.values[value].role == "parameter" for value in node.updates):
            return False  # a weight average, which has a finding of its own
        site = users_line(op), node.action.call.name, node.action.call.inputs
        earlier = frozenset().union(*(ancestors.get(value, ()) for value in node.reads))
        if node.action.has_product and site in earlier:
            return False
        depth = sum(1 for each in earlier if isinstance(each, tuple) and each[0] == site)
        if op.name not in _GATHERING and node.action.works:
            if depth >= _LEAST_REPEATS // 2:
                return False
            earlier |= {site, (site, depth)}
        ancestors.update(dict.fromkeys(filter(None, node.writes + node.updates), earlier))
    return True


def _batched(graph: Graph, body: frozenset[str]) -> Graph:
    """The first turn's kernels do the work of all. Cutting out the pieces, and its backward, go."""
    draft = Draft(graph)
    turns: dict[Hashable, list[int]] = defaultdict(list)
    for at, node in enumerate(graph.nodes):
        op = graph.operations[node.op]
        if users_line(op) in body and node.stage != "optimizer" and "AccumulateGrad" not in op.name:
            is_slicing = node.stage == "backward" and any(name in op.name for name in _SLICING)
            if is_slicing:
                draft.nodes[at] = node.doing(NOTHING)
            else:
                turns[node.stage, _call_site(op), node.action.call.name].append(at)
    for first, *others in turns.values():
        node = graph.nodes[first]
        if others:
            action = replace(resized_action(node.action, 1 + len(others)), syncs=False)
            draft.nodes[first] = node.doing(action)
        for at in others:
            draft.nodes[at] = graph.nodes[at].doing(NOTHING)
    return draft.finish()
