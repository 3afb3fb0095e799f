"""Memory that builds up. The same scripts run live and dry, with and without Lightning."""

import contextlib
import gc
import json
import linecache
import runpy
import textwrap
import weakref
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn

from dry_scripts import dry_run_script
from optracker import OperationTracker, OpTrackerCallback, OpTrackerError, load_trace, plan, predict
from optracker.analysis import assess
from optracker.analysis.planning import search
from optracker.capture.backend import BACKENDS, AllocatorTotals, CpuBackend
from optracker.capture.session import Session
from optracker.loops.memory_watch import MemoryWatch
from optracker.loops.torch_source import TorchHooksSource
from optracker.report import documents, terminal
from optracker.settings import Settings
from tracing import track

MIB, GIB = 2**20, 2**30
BATCH, OUT, WEIGHT = 4 * 16 * 64, 4 * 16 * 256, 4 * 64 * 256  # bytes
EPOCH, VALIDATION = 12, 6  # batches

HEAD = """
import pytorch_lightning as pl, torch
from torchmetrics import CatMetric
from collections import deque
from torch import nn
data = lambda n: torch.utils.data.DataLoader(torch.randn(16 * n, 64), batch_size=16)
"""
PLAIN = """
def main():
    net, loader = nn.Linear(64, {width}), data(12)
    optimizer = torch.optim.Adam(net.parameters())
    {start}
    for epoch in range(2):
        for i, x in enumerate(loader):
            out = net(x)
            loss = out.square().mean()
            {step}
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        {epoch_end}
main()
"""
LIGHTNING = """
class Job(pl.LightningModule):
    def __init__(self):
        super().__init__()
        net = self.net = nn.Linear(64, {width})
        {start}
    def training_step(self, x, i):
        net = self.net
        out = net(x)
        loss = out.square().mean()
        self.log("loss", loss, on_epoch=True)
        {step}
        return loss
    def on_train_epoch_end(self):
        {epoch_end}
    def validation_step(self, x, i):
        out = self.net(x)
        {validate}
    def on_validation_epoch_end(self):
        {validation_end}
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())
pl.Trainer(
    max_epochs=2, accelerator="cpu", logger=False, enable_checkpointing=False,
    enable_progress_bar=False, enable_model_summary=False, callbacks=globals().get("callbacks"),
).fit(Job(), data(12), data(6))
"""


@pytest.fixture(autouse=True)
def small_heap():
    """What other tests have left is hidden from the searches."""
    gc.freeze()
    yield
    gc.unfreeze()


def run(way, start="$kept = []", step="pass", width=256, settings=None, **parts):
    """The trace of a script in which "$" begins a name that lasts."""
    is_plain = way.endswith("plain")
    parts = dict.fromkeys(["epoch_end", "validate", "validation_end"], "pass") | parts
    step = textwrap.indent(step, " " * (12 if is_plain else 8)).lstrip()
    text = (PLAIN if is_plain else LIGHTNING).format(start=start, step=step, width=width, **parts)
    (script := Path("job.py").resolve()).write_text(
        HEAD + text.replace("$", "" if is_plain else "self.")
    )
    linecache.clearcache()
    if way.startswith("dry"):
        return dry_run_script(str(script))[0]
    if is_plain:
        chosen = Settings(**settings or {})
        source = TorchHooksSource(chosen, lambda: source.follower.trace(), id, lambda: True)
        try:
            runpy.run_path(str(script))
        finally:
            source.end()
        return source.follower.finish()
    callback = OpTrackerCallback(targets=[])
    runpy.run_path(str(script), {"callbacks": [callback]})
    return callback.trace


def found(trace):
    return [(each.size_bytes, each.release, each.kept_steps) for each in trace.facts.growth or ()]


def line_of(growth):
    file, _, number = growth.source.rpartition(":")
    return Path(file).read_text().splitlines()[int(number) - 1].strip()


WAYS = ["live plain", "live lightning", "dry plain", "dry lightning"]
APPEND = "$kept.append(out.detach())"


@pytest.mark.parametrize("way", WAYS)
def test_each_holder_is_found_with_its_line_and_all_else_is_no_growth(way):
    once = "1" if way.startswith("dry") else "5"  # the first step that is traced
    trace = run(
        way,
        "$kept, $seen, $once, $losses = [], [], [], []; $few = deque(maxlen=100); $total = 0; "
        "$average = [p.detach().clone() for p in net.parameters()]",
        """\
$losses.append(loss.detach())
$kept.append({"step": i, "out": out})
$few.append(out.detach().double())
$seen.append(out.detach().half())
$total += loss
$last = out.detach() + 1
$average = [0.9 * a + 0.1 * p.detach() for a, p in zip($average, net.parameters())]
if i == ONCE and not $once:
    $once.extend([p.detach().clone() for p in net.parameters()])""".replace("ONCE", once),
        epoch_end="$seen.clear()",
    )
    assert found(trace) == [
        (2 * OUT, "window", 100),
        (OUT, "never", None),
        (OUT // 2, "epoch", EPOCH),
    ]
    leak = trace.facts.growth[1]
    assert leak.holder == ("kept" if "plain" in way else "self.kept")
    assert line_of(leak).startswith(f"{leak.holder}.append(")
    assert trace.facts.growth[2].is_assumed == way.startswith("dry")
    assert predict(trace, "T4").memory.growth_bytes == OUT
    trace.save("trace.json.gz")
    assert load_trace("trace.json.gz") == trace


CAT = "$kept = out.detach() if $kept is None else torch.cat([$kept, out.detach()])"
POP = f"{APPEND}\nif len($kept) > 10:\n    $kept.pop(0)"


# Nothing runs backward through this, so the layer keeps its input and tanh its result.
GRAPH = "net(x).tanh().sum()"
OTHER_WAYS = {
    "graph, in place": ("live plain", "0", f"$kept += {GRAPH}", (OUT + BATCH, "never", None)),
    "graph": ("dry plain", "0", f"$kept = $kept + {GRAPH}", (OUT + BATCH, "never", None)),
    "batch": ("live lightning", "[]", "$kept.append(x)", (BATCH, "never", None)),
    "batch, dry": ("dry lightning", "[]", "$kept.append(x)", (BATCH, "never", None)),
    "gradient": ("live plain", "[]", "$kept.append(net.weight.grad)", (WEIGHT, "never", None)),
    "cat": ("live plain", "None", CAT, (OUT, "never", None)),
    "cat, dry": ("dry lightning", "None", CAT, (OUT, "never", None)),
    "cat, sliding": ("live plain", "None", f"{CAT}[-16:]", None),
    "pop": ("live plain", "[]", POP, (OUT, "window", 10)),
    "pop, not reached": ("dry plain", "[]", POP, (OUT, "unknown", None)),
    "dict": ("dry plain", "{}", "$kept[i] = out.detach()", (OUT, "unknown", None)),
    "metric": ("dry lightning", "CatMetric()", "$kept.update(out.data)", (OUT, "epoch", EPOCH)),
}


@pytest.mark.parametrize("case", OTHER_WAYS)
def test_other_ways_to_keep_tensors(case):
    way, start, step, expected = OTHER_WAYS[case]
    assert found(run(way, f"$kept = {start}", step)) == ([expected] if expected else [])


@pytest.mark.parametrize("steps", [[6], [3, 9]])
def test_tracked_steps_need_not_be_several_or_consecutive(steps):
    once = f"if len(times) == {steps[0]}:\n    once = out * 2"
    step = f"{APPEND}\nlast = out.detach() + 1\n{once}\ntimes.append(0)"
    trace = run("live plain", "kept = []; times = []", step, settings={"steps": steps})
    assert found(trace) == [(OUT, "never", None)]


@pytest.mark.parametrize("way", ["live lightning", "dry lightning"])
def test_validation_keeps_its_outputs_for_good_or_until_it_ends(way):
    leaking = predict(run(way, validate="$kept.append(out)"), "T4")
    assert leaking.memory.growth_bytes == OUT * VALIDATION // EPOCH
    cleared = run(way, validate="$kept.append(out)", validation_end="$kept.clear()")
    assert found(cleared) == [(OUT, "epoch", VALIDATION)]
    assert predict(cleared, "T4").memory.growth_bytes == 0
    (growth,) = cleared.facts.growth
    long = replace(cleared.facts, growth=(growth._replace(kept_steps=1 + 16 * GIB // OUT),))
    assert predict(replace(cleared, facts=long), "T4").fits is False


@pytest.mark.parametrize("way", ["live plain", "dry plain", "dry lightning"])
def test_what_is_moved_to_the_host_fills_no_gpu(way):
    step = predict(run(way, step="moved = out.detach().cpu()\n$kept.append(moved)"), "T4")
    assert (step.memory.growth_bytes, step.out_of_memory_step) == (0, None)
    assert "keeps that on the host" in step.notes[0]


@pytest.fixture(scope="module")
def traces():
    return {}


class TestTheRun:
    """Each step keeps 4 MiB."""

    @pytest.fixture
    def trace(self, traces):
        if not traces:
            traces["leak"] = run("dry lightning", step=APPEND, width=2**16)
        return traces["leak"]

    @staticmethod
    def released(trace, release, kept_steps=None):
        growth = trace.facts.growth[0]._replace(release=release, kept_steps=kept_steps)
        return replace(trace, facts=replace(trace.facts, growth=(growth,)))

    def test_a_job_fits_until_the_gpu_is_nearly_full(self, trace):
        step = predict(trace, "T4")
        room = step.device.memory_gib * GIB - step.peak_memory_bytes
        full = step.out_of_memory_step
        assert (full - 1) * 4 * MIB <= room < full * 4 * MIB
        assert step.fits  # for its own 24 steps
        for total_steps, fits in (
            (full * 9 // 10, True),
            (full, None),
            (full + 1, None),
            (full * 11 // 10, False),
        ):
            settings = Settings(device="T4", targets=[], total_steps=total_steps)
            assert assess(trace, settings).headline.prediction.fits is fits

    @pytest.mark.parametrize(
        ("what_ifs", "mib"),
        [
            ({"batch_size": 64}, 16),
            ({"precision": "16-mixed"}, 2),
            ({"accumulation": 5}, 20),
            ({"compile": True, "gpus": 4}, 4),
        ],
    )
    def test_growth_follows_the_what_ifs(self, trace, what_ifs, mib):
        assert predict(trace, "T4", **what_ifs).memory.growth_bytes == mib * MIB

    def test_every_output_agrees_and_names_the_cause(self, trace):
        assessment = assess(trace, Settings(device="T4", targets=["H200"], total_steps=20_000))
        t4, h200 = json.loads(documents.assessment_json(assessment))["predictions"]
        assert (t4["fits"], h200["fits"], t4["growth_bytes"]) == (False, True, 4 * MIB)
        summary = " ".join(terminal.summary(assessment).split())
        assert f"full near step {t4['out_of_memory_step']:,} of 20,000" in summary
        assert "self.kept at job.py:" in summary
        assert assessment.best.name == "H200"

    def test_a_plan_rents_no_more_gpus_for_it(self, trace):
        settings = Settings(device="T4", targets=[], total_steps=10**6)
        assert max(row.gpus for row in search(trace, settings, {}).estimates) == 8
        with pytest.raises(OpTrackerError, match=r"self\.kept at job\.py:\d+ grows by"):
            plan(trace, "T4", total_steps=10**6, gpus=1)

    def test_the_fit_is_unknown_where_the_run_so_far_cannot_tell(self, trace):
        endless = replace(trace, facts=replace(trace.facts, planned_steps=None))
        assert predict(endless, "T4").fits is None
        unknown = self.released(trace, "unknown")
        assert predict(unknown, "T4").fits is True
        settings = Settings(device="T4", targets=[], total_steps=20_000)
        assert assess(unknown, settings).headline.prediction.fits is None

    def test_what_an_epoch_keeps_counts_towards_the_peak(self, trace):
        cleared = self.released(trace, "epoch", EPOCH)
        for what_ifs, mib in (({}, 4 * 11), ({"batch_size": 32}, 8 * 5), ({"gpus": 4}, 4 * 2)):
            step, alone = (predict(each, "T4", **what_ifs) for each in (cleared, trace))
            assert step.peak_memory_bytes - alone.peak_memory_bytes == mib * MIB
            assert (step.memory.growth_bytes, step.out_of_memory_step) == (0, None)


def tracked_loop(steps, keep, warm_up=0):
    net = nn.Linear(64, 256)
    optimizer, tracker = torch.optim.SGD(net.parameters(), 0.1), OperationTracker(net)
    for step, rows in enumerate(steps):
        with tracker.track() if step >= warm_up else contextlib.nullcontext():
            out = net(torch.ones(rows, 64))
            keep.append(out.detach())
            out.sum().backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
    return tracker.get_tracked_trace()


def test_the_tracker_takes_the_mean_of_varying_batches_and_keeps_no_tensor():
    kept = []
    trace = tracked_loop([8, 24, 16, 16], kept)
    assert found(trace) == [(OUT, "never", None)]
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in kept]
    kept.clear()
    assert not any(storage() for storage in storages)


def test_one_tracked_step_is_judged_by_what_its_list_held_before():
    assert found(tracked_loop([16] * 4, [], warm_up=3)) == [(OUT, "never", None)]
    assert found(tracked_loop([16], [])) == []


class Allocator(CpuBackend):
    totals, readings = AllocatorTotals(GIB, 6 * GIB, 4 * GIB, 9 * GIB), 0

    def memory(self):
        self.readings += 1
        return self.totals


@pytest.mark.parametrize(("most_steps", "expected"), [(10**6, [(MIB, "unknown", None)]), (99, [])])
def test_the_allocators_total_shows_growth_that_no_tracked_step_had(most_steps, expected):
    trace, backend = tracked_loop([16], []), Allocator(torch.device("cpu"))
    watch = MemoryWatch(Session(None), backend)
    for step in range(1000):
        backend.totals = AllocatorTotals(GIB + min(step, most_steps) * MIB, 0, 0, 0)
        watch.step_ended(step, False)
    assert found(watch.completed(trace)) == expected
    assert backend.readings == 7


def test_a_step_that_replays_cuda_graphs_has_the_allocators_memory(monkeypatch):
    monkeypatch.setitem(BACKENDS, "cpu", Allocator)
    net = nn.Linear(64, 256)
    tracker = OperationTracker(net)
    with tracker.track():
        with torch.profiler.record_function("cudaGraphLaunch"):
            pass
        net(torch.ones(16, 64)).sum().backward()
    trace = tracker.get_tracked_trace()
    memory = predict(trace, "T4").memory
    assert (memory.allocated_bytes, memory.reserved_bytes) == (4 * GIB, 6 * GIB)
    assert predict(trace, "T4", precision="16-mixed").fits is None


def test_the_update_cannot_use_what_is_free_in_the_graphs_pool():
    """The activations peak in the pool, and Adam's one copy of the weights lies outside it."""
    net = nn.Sequential(nn.Linear(1024, 1024), nn.Tanh(), nn.Linear(1024, 1024), nn.Tanh())
    trace = track(net, torch.ones(8, 1024), optimizer=torch.optim.Adam(net.parameters()))
    trace = replace(trace, facts=replace(trace.facts, batch_size=8))
    plain, graphed = (
        predict(trace, "H100", batch_size=4096, compile=how).memory
        for how in (True, "reduce-overhead")
    )
    batch_bytes, weights_bytes = 16 * MIB, 8 * MIB
    assert graphed.allocated_bytes - plain.allocated_bytes == batch_bytes
    more_bytes = graphed.reserved_bytes - plain.reserved_bytes
    assert more_bytes == pytest.approx(batch_bytes + weights_bytes, rel=0.02)
