"""Which row of `p.operations` each kernel is charged to."""

import csv
import io
import json
import math

import lightning as L
import pandas
import pytest
import torch
from torch import nn

from chrome_files import ChromeFile
from optracker import dry_run, predict
from optracker.analysis import assess
from optracker.analysis.breakdown import costliest, layer_label
from optracker.analysis.folding import fold_modules
from optracker.report.tables import operations_csv
from optracker.report.timeline import timeline_json
from optracker.settings import Settings
from tracing import track

ROWS, WIDTH, LAYERS, CLASSES = 4096, 1024, 6, 8192


class Net(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(
            *(
                nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU())
                for _ in range(LAYERS)
            )
        )
        self.head = nn.Linear(WIDTH, CLASSES)

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.head(self.blocks(batch[0])), batch[1]) / 4

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


@pytest.fixture(scope="module")
def trace():
    return dry_run(Net, lambda: (torch.randn(ROWS, WIDTH), torch.randint(CLASSES, (ROWS,))))


def named(step, name):
    return [op for op in step.operations if op.name == name and op.step == step.operations[0].step]


def by_module(step, trace):
    layers = fold_modules(trace)
    return dict(costliest(step, trace, lambda op: layer_label(op, layers)))


def test_the_copy_of_the_batch_is_a_row_with_the_batchs_bytes(trace):
    layer, x = nn.Linear(8, 8), torch.ones(512, 8)
    live = track(
        layer,
        x,
        optimizer=torch.optim.SGD(layer.parameters()),
        loss=lambda y: (x.to(x.device, non_blocking=True), y.sum())[1],
    )
    for each, name, sizes_bytes in [
        (live, "copy of the batch", [4 * 512 * 8]),
        (trace, "aten::to", [4 * ROWS * WIDTH, 8 * ROWS]),
    ]:
        step = predict(each, "H100")
        copies = named(step, name)
        assert [op.moved_bytes for op in copies] == sizes_bytes
        times_ms = by_module(step, each)
        assert times_ms["(copy to GPU)"] == pytest.approx(sum(op.run_time_ms for op in copies))
        assert times_ms["(optimizer)"] == pytest.approx(step.phase_ms["optimizer"])


@pytest.mark.parametrize(
    ("what_if", "owner"),
    [({"strategy": "ddp"}, "(DDP)"), ({"strategy": "fsdp"}, "(FSDP)")],
)
def test_more_gpus_add_rows_and_leave_the_layers_as_they_were(trace, what_if, owner):
    alone, among = predict(trace, "H100"), predict(trace, "H100", gpus=8, **what_if)
    before, after = by_module(alone, trace), by_module(among, trace)
    assert after.pop(owner) > 0
    del before["(optimizer)"], after["(optimizer)"]
    assert after == pytest.approx(before)


def test_a_rerun_is_a_marked_row_in_backward(trace):
    plain, step = predict(trace, "H100"), predict(trace, "H100", checkpointing="full")
    linears = named(step, "aten::linear")
    again = [op for op in linears if op.recomputed]
    assert [op.module for op in again] == [f"blocks.{n}.1" for n in reversed(range(LAYERS))]
    assert {(op.phase, op.flops) for op in again} == {("backward", 2 * ROWS * WIDTH**2)}
    assert [op for op in linears if not op.recomputed] == named(plain, "aten::linear")


def test_a_fused_kernel_counts_for_its_largest_operation(trace):
    step = predict(trace, "H100", compile=True)
    assert all(op.moved_bytes < 100 for op in named(step, "aten::div") if op.phase == "forward")
    (loss,) = named(step, "aten::cross_entropy_loss")
    assert loss.moved_bytes >= 4 * ROWS * CLASSES


@pytest.mark.parametrize(
    "what_if",
    [
        {"precision": "16-mixed", "optimizer": "foreach", "accumulation": 4, "gpus": 2},
        {"precision": "bf16-mixed", "fp8": "tensorwise", "checkpointing": "full"},
        {"compile": True, "checkpointing": "selective", "gpus": 8, "strategy": "fsdp"},
    ],
)
def test_the_rows_of_each_phase_add_up_to_it(trace, what_if):
    step = predict(trace, "H100", **what_if)
    for phase, ms in step.phase_ms.items():
        rows = (op for op in step.operations if op.phase == phase)
        assert math.fsum(op.run_time_ms * trace.step_weights[op.step] for op in rows) == (
            pytest.approx(ms)
        )


def test_a_measured_all_reduce_is_not_charged_to_the_node_that_launched_it():
    file = ChromeFile()
    file.range("ProfilerStep#0", 0, 5000)
    file.operator("autograd::engine::evaluate_function: torch::autograd::AccumulateGrad", 10, 50)
    file.launch("add_kernel", 12, 20, 100)
    file.launch("ncclKernel_AllReduce", 30, 120, 4000, stream=20)
    rows = predict(file.load(), "H100").operations
    assert [op.name for op in rows] == ["AccumulateGrad", "collective"]
    assert [op.run_time_ms for op in rows] == pytest.approx([0.1, 4.0])
    assert [op.recorded.run_time_ms for op in rows] == pytest.approx([0.1, 4.0])


def test_the_files_mark_added_and_recomputed_work(trace):
    assessment = assess(trace, Settings(device="H100", checkpointing="full"))
    rows = list(csv.DictReader(io.StringIO(operations_csv(assessment))))
    marks = {(row["name"], row["recomputed"], row["added"]) for row in rows}
    assert {("aten::linear", "yes", "yes"), ("aten::linear", "no", "no")} < marks
    events = json.loads(timeline_json(assessment))["traceEvents"]
    assert {event["cat"] for event in events if event["args"].get("recomputed")} == {"backward"}


def test_operations_convert_to_flat_frames(trace):
    for operations in (trace.operations, predict(trace, "H100").operations):
        frame = operations.to_pandas()
        assert list(frame.name) == list(pandas.DataFrame(operations).name)
        head = frame[(frame.module == "head") & (frame.phase == "forward")].iloc[0]
        assert head.flops == 2 * ROWS * WIDTH * CLASSES
        assert head.inputs.startswith(f"float32[{ROWS}, {WIDTH}], ")
        assert all(map(pandas.api.types.is_scalar, head))


def test_work_that_is_added_to_a_measured_step_takes_its_modelled_time():
    file, square = ChromeFile(), [4096, 4096]
    file.range("ProfilerStep#0", 0, 5000)
    file.operator("aten::mm", 0, 20, square, square)
    file.launch("sgemm", 2, 10, 3000)
    file.operator("autograd::engine::evaluate_function: torch::autograd::AccumulateGrad", 30, 50)
    file.operator("torch::autograd::AccumulateGrad", 31, 40, square)
    step = predict(measured := file.load(), "H100", gpus=2)
    (modelled,) = named(predict(measured, "H100", gpus=2, anchor=False), "DDP's copy")
    assert step.anchored
    assert {op.name: op.run_time_ms for op in step.operations} == pytest.approx(
        {"aten::mm": 3.0, "AccumulateGrad": 0.0, "DDP's copy": modelled.run_time_ms}
    )
