"""Context parallelism, against torch's own ring attention under a fake process group."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
from torch import distributed
from torch.distributed.tensor.experimental._context_parallel import _attention as torchs
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import sequence_models as models
from optracker import OpTrackerError, predict
from optracker.costs.work import Attention
from optracker.prediction.graph.unfold import collectives_of

pytestmark = pytest.mark.filterwarnings("ignore:::pytorch_lightning", "ignore:::lightning")
aten = torch.ops.aten
BATCH, LENGTH = 4, 256


class Log(TorchDispatchMode):
    """The collectives with their bytes, attention's pieces, and the other kernels' bytes."""

    def __init__(self):
        super().__init__()
        self.collectives, self.pieces, self.moved_bytes = Counter(), Counter(), 0

    def __torch_dispatch__(self, op, _, args=(), kwargs=None):
        result, name = op(*args, **kwargs or {}), op.name()
        if "all_gather" in name or "all_to_all" in name:
            self.collectives["all_gather" if "gather" in name else "send", result.nbytes] += 1
        elif "attention" in name:
            backward = "backward" in name
            query, key = args[backward : backward + 2]
            causal = any(each is True for each in args)
            self.pieces[backward, query.size(2), key.size(2), causal] += 1
        elif name.startswith("aten::") and not (op.is_view or "unsafe_view" in name):
            tensors = tree_leaves((() if "zeros" in name else args, result))
            self.moved_bytes += sum(t.nbytes for t in tensors if isinstance(t, torch.Tensor))
        return result


def ring_of_torch(gpus, kv_heads, causal):
    """The layer on the last rank. `context_parallel` calls these for CUDA's kernels only."""
    shapes = [(BATCH, LENGTH // gpus, heads, 64) for heads in (models.HEADS, kv_heads, kv_heads)]
    query, key, value = (
        torch.ones(shape, dtype=torch.bfloat16).transpose(1, 2) for shape in shapes
    )
    distributed.init_process_group("fake", store=FakeStore(), rank=gpus - 1, world_size=gpus)
    try:
        with pytest.MonkeyPatch.context() as patch, Log() as log:
            patch.setattr(torchs._cp_options, "enable_load_balance", causal)
            ring = distributed.group.WORLD, 2
            kernel = aten._scaled_dot_product_flash_attention_for_cpu
            out, lse = torchs._templated_ring_attention(*ring, kernel, query, key, value, causal)
            kernel = aten._scaled_dot_product_flash_attention_for_cpu_backward
            torchs._templated_ring_attention_backward(
                *ring, kernel, out, "grad_out", query, key, value, out, lse, causal, dropout_p=0.0
            )
    finally:
        distributed.destroy_process_group()
    return log


def split(model="llama", context_parallel=4, **what_ifs):
    what_ifs = {"gpus": context_parallel, "precision": "bf16-true"} | what_ifs
    trace = models.traced(model, BATCH, LENGTH)
    return predict(trace, "H100", context_parallel=context_parallel, **what_ifs)


def of_ring(step):
    issued = (each.collective for each in collectives_of(step.timed_steps[0].graph))
    gpus, of_ddp = step.options.context_parallel, ("all_reduce", "broadcast")
    return Counter(c[:2] for c in issued if c.group.gpus == gpus and c.kind not in of_ddp)


@pytest.mark.parametrize(
    ("model", "kv_heads", "causal", "gpus"),
    [("llama", 2, True, 2), ("llama", 2, True, 8), ("gpt", 4, True, 4), ("bert", 4, False, 4)],
)
def test_it_sends_and_computes_what_torch_does(model, kv_heads, causal, gpus):
    real, step = ring_of_torch(gpus, kv_heads, causal), split(model, gpus)
    assert of_ring(step) == real.collectives
    actions = [node.action for node in step.timed_steps[0].graph.nodes]
    shapes = (w.shape for a in actions for w in a.works if isinstance(w.shape, Attention))
    pieces = Counter((s.backward, s.queries, s.keys, s.causal) for s in shapes)
    assert pieces == real.pieces
    moved_bytes = sum(a.works[0].moved_bytes for a in actions if a.call.name.startswith("context"))
    assert moved_bytes == pytest.approx(real.moved_bytes, rel=0.05)


def test_each_gpu_has_its_part_of_the_work_and_of_the_activations():
    whole, part = (split(context_parallel=gpus, sequence_length=32768) for gpus in (1, 4))
    assert part.model_flops == pytest.approx(whole.model_flops / 4, rel=1e-3)
    assert part.memory.activations_bytes == pytest.approx(
        whole.memory.activations_bytes / 4, rel=0.03
    )
    assert part.tokens_per_step == whole.tokens_per_step == BATCH * 32768
    # Long pieces hide all but the last gradients' way home.
    assert 0 < part.exposed_communication_ms < part.communication_ms / 2


def test_tensor_parallelism_divides_the_bytes_and_checkpointing_gathers_again():
    alone = of_ring(split())
    halved = {(kind, size_bytes / 2): count for (kind, size_bytes), count in alone.items()}
    assert of_ring(split(gpus=8, tensor_parallel=2)) == halved
    again = of_ring(split("deep", checkpointing="full", compile=True, fp8="tensorwise"))
    more = again - of_ring(split("deep"))
    assert [(kind, count) for (kind, _), count in more.items()] == [("all_gather", 6)]


def test_fsdp_shards_over_the_gpus_of_a_sequence():
    sharded, whole = (split(strategy=name).memory.weights_bytes for name in ("fsdp", "ddp"))
    assert sharded == pytest.approx(whole / 4, rel=0.01)


@pytest.mark.parametrize(
    ("model", "what_ifs", "cause"),
    [
        ("by hand", {}, "the trace has none"),
        ("mistral", {}, "layers.0.self_attn: its attention has a mask"),
        ("flash", {}, "the trace has none"),
        ("llama", {"sequence_length": 4}, "8 chunks"),
        ("llama", {"attention": "math"}, "needs a fused attention kernel"),
    ],
)
def test_what_cannot_be_split_is_refused(model, what_ifs, cause):
    with pytest.raises(OpTrackerError, match=cause):
        split(model, **what_ifs)


@pytest.mark.parametrize("model", ["mistral", "flash"])
def test_a_job_that_splits_other_attention_itself_gets_a_note(model):
    trace = models.traced(model, BATCH, LENGTH)
    facts = replace(trace.facts, world_size=4, what_ifs={"context_parallel": 4})
    what_ifs = {"precision": "bf16-true", "sequence_length": 8192}
    step = predict(replace(trace, facts=facts), "H100", **what_ifs)
    whole_flops = predict(trace, "H100", **what_ifs).model_flops
    assert step.model_flops == pytest.approx(whole_flops / 4, rel=1e-3)
    assert "torch's ring could not split this model" in " ".join(step.notes)
