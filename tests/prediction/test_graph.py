"""Memory and the passes on graphs of a few nodes, worked out by hand."""

import pytest

from optracker import get_device
from optracker.costs.matmul import gemm
from optracker.costs.work import Matmul, streaming
from optracker.prediction.features import FEATURES
from optracker.prediction.graph import ACCUMULATE_GRAD, Action, Graph, Group, Node, Value
from optracker.prediction.graph.axes import name_axes
from optracker.prediction.graph.unfold import collectives_of
from optracker.prediction.mesh import Mesh
from optracker.prediction.passes.accumulation import accumulate
from optracker.prediction.passes.batch_size import change_batch_size
from optracker.prediction.passes.checkpointing import checkpoint, without_reruns
from optracker.prediction.passes.compiler.compile import compile_model
from optracker.prediction.passes.fp8 import use_fp8
from optracker.prediction.passes.parallel.ddp import all_reduce_gradients
from optracker.prediction.passes.parallel.sharding import Sharding, shard
from optracker.prediction.simulate.memory import WORKSPACE_BYTES, peak_memory
from optracker.prediction.simulate.replay import Replay, Task, Transfer
from optracker.trace import Call, Operation, Parameter, RunFacts, TensorSpec
from optracker.what_ifs import WHAT_IFS

ROWS, WIDTH = 64, 16
ACTIVATION, WEIGHT = 4 * ROWS * WIDTH, 4 * WIDTH**2


def two_layers():
    """Each of two blocks is `tanh(sin(x @ w))`, and Python holds nothing."""
    values, nodes, operations = [Value(0)], [], []

    def value(size_bytes=ACTIVATION, role="activation", parameter=None, before=False):
        values.append(Value(size_bytes, "float32", role, parameter, before, role != "activation"))
        return len(values) - 1

    def run(name, layer, reads, forward_id=None, shape=None, writes=None):
        works = [
            gemm(shape, "float32")
            if shape
            else streaming("elementwise", ROWS * WIDTH, "float32", 2)
        ]
        stage = "forward" if forward_id is None and name != ACCUMULATE_GRAD else "backward"
        call = Call(name, (TensorSpec((WIDTH, WIDTH), "float32"),))
        action = Action(call, () if name == ACCUMULATE_GRAD else tuple(works))
        writes = (value(),) if writes is None else writes
        forward_id = len(nodes) if stage == "forward" else forward_id
        nodes.append(Node(action, len(nodes), stage, reads, writes, forward_id=forward_id))
        operations.append(Operation(call, 0, stage, module=f"blocks.{layer}"))
        return writes[0] if writes else None

    x, saved = value(role="input", before=True), []
    for layer in range(2):
        weight = value(WEIGHT, "parameter", layer, before=True)
        product = run("mm", layer, (x, weight), shape=Matmul(1, ROWS, WIDTH, WIDTH))
        sine = run("sin", layer, (product,))
        saved.append((layer, x, weight, product, sine))
        x = run("tanh", layer, (sine,))
    gradient = x
    for layer, source, weight, product, sine in reversed(saved):
        gradient = run("tanh'", layer, (gradient, sine), 3 * layer + 2)
        gradient = run("sin'", layer, (gradient, product), 3 * layer + 1)
        made = (value(WEIGHT, "gradient", layer),)
        run("mm'", layer, (gradient, source), 3 * layer, Matmul(1, WIDTH, WIDTH, ROWS), made)
        if layer:
            gradient = run(
                "mm'", layer, (gradient, weight), 3 * layer, Matmul(1, ROWS, WIDTH, WIDTH)
            )
        run(ACCUMULATE_GRAD, layer, made, writes=())
    parameters = tuple(
        Parameter("w", f"blocks.{n}", (WIDTH, WIDTH), "float32", True) for n in range(2)
    )
    return Graph(nodes, values, tuple(operations), RunFacts(batch_size=ROWS), parameters)


def peak_bytes(graph):
    return peak_memory(graph, get_device("H100"), 1).allocated_bytes - WORKSPACE_BYTES


def names(graph, stage):
    return [n.action.call.name for n in graph.nodes if n.stage == stage and n.action.works]


def flops(graph):
    return sum(w.flops * n.times for n in graph.nodes for w in n.action.works if w.is_product)


def test_a_value_lives_from_its_writer_to_its_last_reader():
    # As backward starts: the batch, three values of each block, and the first gradient.
    assert peak_bytes(two_layers()) == 2 * WEIGHT + 8 * ACTIVATION


def test_a_value_that_python_holds_lives_longer():
    action = Action.of("any")
    chain = [Node(action, 0, "forward", (at,), (at + 1,)) for at in range(3)]
    values = [Value(0), Value(100), Value(20), Value(50)]
    assert peak_bytes(Graph(chain, values, ())) == 120
    assert peak_bytes(Graph([*chain[:2], chain[2]._replace(holds=(1,))], values, ())) == 170


def test_a_pass_leaves_its_input_as_it_was():
    graph = two_layers()
    before = (list(graph.nodes), list(graph.values))
    (
        checkpoint(graph, False),
        accumulate(graph, 3),
        change_batch_size(name_axes(graph), 2),
        use_fp8(graph, "rowwise"),
    )
    compile_model(graph, "compiled", True), shard(graph, Sharding(3, Group(2)))
    assert (graph.nodes, graph.values) == before


def test_checkpointing_reruns_each_block_as_far_as_backward_needs():
    saving = checkpoint(two_layers(), selective=False)
    assert names(saving, "rerun") == ["mm", "sin", "tanh", "mm", "sin"]
    assert peak_bytes(saving) < peak_bytes(two_layers())
    assert names(checkpoint(two_layers(), selective=True), "rerun") == ["sin", "tanh", "sin"]
    assert peak_bytes(without_reruns(saving, everywhere=True)) == peak_bytes(two_layers())


def test_a_larger_batch_grows_the_side_that_the_weight_lacks():
    larger = change_batch_size(name_axes(two_layers()), 4)
    shapes = {work.shape for node in larger.nodes for work in node.action.works if work.shape}
    assert shapes == {Matmul(1, 4 * ROWS, WIDTH, WIDTH), Matmul(1, WIDTH, WIDTH, 4 * ROWS)}
    assert peak_bytes(larger) == 2 * WEIGHT + 4 * 8 * ACTIVATION


def test_later_batches_add_to_the_gradients_of_the_first():
    cycle = accumulate(two_layers(), 10)
    assert flops(cycle) == 10 * flops(two_layers())
    assert (
        sum(
            n.times for n in cycle.nodes if n.action.call.name == ACCUMULATE_GRAD and n.action.works
        )
        == 2 * 9
    )
    assert peak_bytes(cycle) == peak_bytes(two_layers()) + 2 * WEIGHT


def test_compiling_leaves_one_kernel_between_products_and_keeps_no_sine():
    compiled = compile_model(two_layers(), "compiled", whole=True)
    assert names(compiled, "forward") == ["mm", "fused", "mm"]  # only backward needs the rest
    assert names(compiled, "backward") == ["fused", "mm'", "mm'", "fused", "mm'"]
    # The batch, both products, the first block's result and the first gradient.
    assert peak_bytes(compiled) == 2 * WEIGHT + 5 * ACTIVATION


def test_fp8_converts_all_products_but_the_last_layers():
    works = [w for node in use_fp8(two_layers(), "tensorwise").nodes for w in node.action.works]
    assert ["float8" in w.dtype for w in works if w.is_product] == [True, False, False, False, True]


def test_ddp_sends_one_small_bucket_and_fsdp_each_unit():
    def sent(graph):
        return [exchange[:2] for exchange, _, _ in collectives_of(graph)]

    assert sent(all_reduce_gradients(two_layers(), Group(2))) == [("all_reduce", 2 * WEIGHT)]
    gather, scatter = ("all_gather", WEIGHT), ("reduce_scatter", WEIGHT)
    assert sent(shard(two_layers(), Sharding(3, Group(2)))) == [gather] * 4 + [scatter] * 2


def test_a_collective_slows_the_kernels_beside_it_and_no_other_link():
    tasks = [Task(0, 10)] * 3
    assert Replay(tasks, [Transfer(6, after=0, before=3, drag=0.2)]).time_ms() == pytest.approx(31)
    assert (
        Replay(tasks, [Transfer(30, 0, 3, "network"), Transfer(1, 1, 2, "nvlink")]).time_ms() == 40
    )


@pytest.mark.parametrize(
    ("damage", "fault"),
    [
        (lambda nodes: nodes.reverse(), "before any node has written it"),
        (lambda nodes: nodes.append(nodes[0]._replace(reads=(999,))), "does not exist"),
        (lambda nodes: nodes.append(nodes[0]._replace(op=999)), "does not hold"),
    ],
)
def test_lint_finds_a_damaged_graph(damage, fault):
    graph = two_layers()
    graph.lint()
    damage(graph.nodes)
    with pytest.raises(ValueError, match=fault):
        graph.lint()


def test_every_what_if_has_one_feature():
    assert FEATURES.keys() == WHAT_IFS.keys()
    for name, feature in FEATURES.items():
        assert all(WHAT_IFS[name].parse(move.value) == move.value for move in feature.moves)


def test_a_meshs_outer_axes_cross_the_network():
    mesh = Mesh(pipeline=1, data=2, shard=4, tensor=4, gpus_per_node=8)  # 32 GPUs on 4 nodes
    assert mesh.group("tensor") == Group(4)
    assert mesh.group("shard") == Group(4, nodes=2, sharers=4)
    assert mesh.group("data") == Group(2, nodes=2, sharers=8)
