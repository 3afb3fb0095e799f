"""Precision, odd sizes, the optimizer, compile and accumulation, each beside its mended twin."""

from dataclasses import replace
from functools import cache

import pytest
import torch
from torch import nn

from dry_models import Lit, live
from dry_scripts import traced
from optracker import diagnose, predict
from optracker.prediction.features import moves_for
from optracker.trace.timings import OccasionalCost

SCRIPT = """
import copy
import torch.nn.functional as F
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = {first}
        self.blocks = nn.ModuleList({block} for _ in range({depth}))
        self.head = {head}
    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            {body}
        return self.head(x)  # head
model = Net().to("cuda", {dtype})
{setup}
optimizer = torch.optim.{optimizer}
data = torch.utils.data.TensorDataset(torch.zeros(1, {shape}, dtype={dtype}).expand(10**6, {shape}))
for number, (x,) in enumerate(DataLoader(data, batch_size={batch})):
    with torch.autocast("cuda", torch.bfloat16, enabled={autocast}):
        loss = {loss}
    loss.backward()
    if (number + 1) % {batches} == 0:
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            {after}
"""
GOOD = {
    "first": "nn.Linear(64, 2048)",
    "block": "nn.Linear(2048, 2048)",
    "head": "nn.Linear(2048, 64)",
    "body": "x = F.gelu(block(x))",
    "depth": 4,  # the fewest blocks that are folded
    "dtype": "torch.float32",
    "setup": "",
    "optimizer": "AdamW(model.parameters(), fused=True)",
    "shape": "1024, 64",
    "batch": 8,
    "autocast": True,
    "loss": "model(x.cuda()).square().mean()",
    "batches": 1,
    "after": "pass",
}
SMALL = {"shape": "64"}
TINY = {"first": "nn.Identity()", "block": "nn.Linear(64, 64)", "head": "nn.Identity()", **SMALL}
INDENT = "\n            "


def text_of(**changes):
    return SCRIPT.format(**GOOD | changes)


def job(**changes):
    return _traced(text_of(**changes))


_traced = cache(traced)


def of_kind(trace, kind, device="A100", **what_ifs):
    return [f for f in diagnose(trace, device, data_wait_ms=0, **what_ifs) if f.kind == kind]


def planted(kind, mistake, twin, **shared):
    """The finding, once its rank, its saving and its line have been checked."""
    bad, good = job(**shared | mistake), job(**shared | twin)
    (found,) = [f for f in diagnose(bad, "A100", data_wait_ms=0)[:3] if f.kind == kind]
    bad_ms, good_ms = (predict(t, "A100", data_wait_ms=0).run_time_ms for t in (bad, good))
    assert found.saved_ms == pytest.approx(bad_ms - good_ms, rel=0.25)
    assert not of_kind(good, kind)
    assert len(found.message) < 150
    lines = ["", "", "", *text_of(**shared | mistake).split("\n")]  # after the imports
    marked = [number for number, line in enumerate(lines, 1) if "# here" in line]
    if marked:
        assert found.source.endswith(f"train.py:{marked[0]}")
    return found


@pytest.fixture(autouse=True)
def _no_finding_fails(recwarn):
    yield
    assert not [each.message for each in recwarn if "The finding" in str(each.message)]


@pytest.mark.parametrize("dtype", ["torch.float32", "torch.float64"])
def test_a_step_in_full_precision_is_told_to_use_autocast(dtype):
    found = planted("precision", {"autocast": False, "dtype": dtype}, {})
    assert found.changes_arithmetic
    assert found.source is None
    assert "bf16-mixed" in found.message
    assert ("TF32" in found.message) == (dtype == "torch.float32")


def test_a_gpu_without_bf16_is_told_fp16_and_a_scaler():
    (found,) = of_kind(job(autocast=False), "precision", "T4")
    assert "GradScaler (16-mixed)" in found.message
    assert "TF32" not in found.message


def test_tf32_is_advised_where_autocast_would_crash():
    loss = "F.binary_cross_entropy(model(x.cuda()).sigmoid(), x.cuda())"
    twin = {"setup": "torch.set_float32_matmul_precision('high')"}
    try:
        found = planted("tf32", {}, twin, autocast=False, loss=loss)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert "rules out half precision" in found.message


@pytest.mark.parametrize("cast", ["", ".float()"])
def test_an_fft_allows_autocast_only_behind_a_cast(cast):
    loss = f"torch.fft.rfft(model(x.cuda()){cast}).abs().mean()"
    assert bool(of_kind(job(autocast=False, loss=loss, depth=1), "precision")) == bool(cast)


def test_a_float64_target_is_found_at_its_line():
    body = "x = F.gelu(block(x) * scale).bfloat16()  # here"
    mistake, twin = (
        {"setup": f"scale = torch.ones(2048, dtype=torch.float{bits}).cuda()"} for bits in (64, 32)
    )
    planted("precision", mistake, twin, body=body)


OFF = f'with torch.autocast("cuda", enabled=False):{INDENT}    '


def test_a_region_outside_autocast_is_found_and_half_weights_are_not_advised():
    body = f"{OFF}x = F.gelu(block(x.float()))  # here"
    planted("outside_autocast", {"body": body}, {})
    trace = job(body=body)
    step = predict(trace, "A100")
    assert "bf16-true" not in str([step.notes, [move for _, move in moves_for(trace, step)]])


def test_a_region_is_priced_on_a_gpus_own_trace_and_at_another_batch_size():
    trace = job(body=f"{OFF}x = F.gelu(block(x.float()))  # here")
    as_on_gpu = replace(trace, facts=replace(trace.facts, hardware="cuda"))
    (dry,), (real,) = (of_kind(t, "outside_autocast", batch_size=16) for t in (trace, as_on_gpu))
    assert real.saved_ms == pytest.approx(dry.saved_ms, rel=0.05)


def test_a_checkpointed_region_is_mended_in_its_rerun_too():
    body = "x = torch.utils.checkpoint.checkpoint(run, block, x, use_reentrant=False)"
    start = f"import torch.utils.checkpoint\ndef run(block, x):{INDENT}"
    mistake = {"setup": f"{start}{OFF}return F.gelu(block(x.float()))  # here"}
    planted("outside_autocast", mistake, {"setup": f"{start}return F.gelu(block(x))"}, body=body)


def test_a_region_that_needs_fp32_is_left_alone():
    body = f"{OFF}x = torch.fft.fft(block(x.float())).real"
    assert not of_kind(job(body=body), "outside_autocast")


def test_an_odd_vocabulary_is_named_with_its_padding():
    mistake, twin = ({"head": f"nn.Linear(2048, {words})"} for words in (50_257, 50_304))
    found = planted("odd_size", mistake, twin)
    assert "50,257" in found.message
    assert "50,304" in found.message
    assert found.module == "head"
    assert not of_kind(job(**mistake), "odd_size", compile=True)  # Inductor pads


def test_odd_sizes_that_meet_are_padded_together_and_still_split_into_heads():
    def sized(width, hidden):
        block = f"nn.TransformerEncoderLayer({width}, 10, {hidden}, 0, batch_first=True)"
        return {"first": f"nn.Linear(64, {width})", "block": block, "head": "nn.Identity()"}

    found = planted("odd_size", sized(630, 2730), sized(640, 2752), depth=1)
    assert "630 and 2,730" in found.message
    assert "640 and 2,752" in found.message


def test_odd_channels_are_found():
    def sized(n):
        return {"first": f"nn.Conv2d(3, {n}, 3)", "block": f"nn.Conv2d({n}, {n}, 3)"}

    setup = "model.to(memory_format=torch.channels_last)"
    shared = {"head": "nn.Identity()", "shape": "3, 224, 224", "setup": setup, "depth": 2}
    assert "to 64." in planted("odd_size", sized(63), sized(64), **shared).message


def test_an_unfused_optimizer_gets_the_best_form_that_it_has():
    found = planted("unfused_optimizer", {"optimizer": "AdamW(model.parameters())"}, {}, **SMALL)
    assert "fused=True" in found.message
    loop = job(optimizer="RMSprop(model.parameters(), foreach=False)", **TINY)
    assert "foreach=True" in of_kind(loop, "unfused_optimizer")[0].message


def test_lightning_cannot_clip_for_a_fused_optimizer_under_mixed_precision():
    module = Lit(nn.Sequential(*(nn.Linear(8, 8) for _ in range(12))))
    trace = live(lambda: module, lambda: torch.ones(4, 8), gradient_clip_val=1.0)
    unclipped = replace(trace, facts=replace(trace.facts, arguments=None))
    for precision in ("32-true", "bf16-mixed"):  # the first is told to become the second
        assert not of_kind(trace, "unfused_optimizer", precision=precision)
        assert of_kind(unclipped, "unfused_optimizer", precision=precision)


PAIRS = "for e, p in zip(ema.parameters(), model.parameters()): "


@pytest.mark.parametrize(
    "loop",
    [
        f"{PAIRS}e.mul_(0.99).add_(p, alpha=0.01)",
        "for n, p in model.named_parameters(): kept[n] = kept[n].lerp(p, 0.01)",
    ],
)
def test_a_loop_that_averages_weights_is_found_at_its_line(loop):
    twin = "torch._foreach_lerp_(list(ema.parameters()), list(model.parameters()), 0.01)"
    kept = "kept = {n: p.detach().clone() for n, p in model.named_parameters()}"
    shared = TINY | {"setup": f"ema = copy.deepcopy(model); {kept}"}
    found = planted("unfused_average", {"after": f"{loop}  # here"}, {"after": twin}, **shared)
    assert "in 8 pieces" in found.message


COMPILED = {"setup": "model = torch.compile(model)"}
GRAPHED = {"setup": "model = torch.compile(model, mode='reduce-overhead')"}


def test_compile_is_advised_for_its_fusion():
    found = planted("compile", {}, COMPILED, body="x = x + block(x).tanh().square() * x.sigmoid()")
    assert "reduce-overhead" not in found.message


def test_cuda_graphs_are_advised_where_launches_bound_the_step():
    assert "reduce-overhead" in planted("compile", {}, GRAPHED, **TINY).message


def test_cuda_graphs_do_not_capture_a_sync():
    trace = job(body="x = F.gelu(block(x)); x.sum().item()", **TINY)
    assert "reduce-overhead" not in str(of_kind(trace, "compile"))
    plain, graphed = (predict(trace, "A100", compile=how) for how in (True, "reduce-overhead"))
    assert graphed.run_time_ms == plain.run_time_ms
    assert any("cannot capture the sync at train.py:" in note for note in graphed.notes)


def test_a_sync_that_transformers_skips_when_compiled_allows_cuda_graphs():
    trace = job(body="x = F.gelu(block(x)); x.sum().item()", **TINY)
    (step,) = trace.records
    ops = tuple(replace(op, source="transformers/masking_utils.py:291") for op in step.operations)
    in_library = replace(trace, records=(replace(step, operations=ops),))
    assert "cannot capture" not in str(predict(in_library, "A100", compile="reduce-overhead").notes)


def test_varying_shapes_rule_out_cuda_graphs():
    fusible = TINY | {"body": "x = F.gelu(block(x)).tanh().mul(2).add(x).sigmoid()"}
    trace, other = job(**fusible), job(**fusible | {"batch": 32})
    varying = replace(trace, records=(*trace.records, *other.records))
    (found,) = of_kind(varying, "compile")
    assert "reduce-overhead" not in found.message


def test_compile_is_not_advised_after_it_gave_up_or_for_a_gradient_penalty():
    trace = job(**TINY)
    costs = (OccasionalCost("compile", 900.0, 8, None, name="forward"),)
    gave_up = replace(trace, facts=replace(trace.facts, occasional_costs=costs))
    assert not of_kind(gave_up, "compile")
    gradient = (
        "torch.autograd.grad(model(y := x.cuda().requires_grad_()).sum(), y, None, True, True)"
    )
    assert not of_kind(job(loss=f"{gradient}[0].square().sum()", **TINY), "compile")


def test_a_profile_without_dataflow_is_told_of_its_launches_and_its_optimizer():
    trace = job(optimizer="AdamW(model.parameters())", **SMALL)
    (step,) = trace.records
    ops = tuple(replace(op, reads=(), writes=(), nested_reads=()) for op in step.operations)
    profile = replace(trace, records=(replace(step, operations=ops, storages=()),))
    assert "launch" in of_kind(profile, "compile", "B200")[0].message
    (guessed,), (known,) = (of_kind(each, "unfused_optimizer") for each in (profile, trace))
    assert guessed.saved_ms == pytest.approx(known.saved_ms, rel=0.25)


def test_small_batches_are_joined_where_the_host_bounds_the_step():
    found = planted("accumulation", {"batches": 4}, {"batch": 32}, **TINY)
    assert "batch of 32" in found.message


def test_batches_are_not_joined_if_their_samples_are_mixed():
    loss = "F.cross_entropy((y := model(x.cuda())) @ y.T, torch.arange(8, device='cuda'))"
    assert not of_kind(job(batches=4, loss=loss, **TINY), "accumulation")
