"""The user's own line, where an operation ran inside an installed library."""

import runpy
import sys

import lightning as L
import pytest
import torch

from chrome_files import ChromeFile
from optracker import OperationTracker, dry_run, load_trace
from optracker.analysis.labels import users_line

LIBRARY = """import torch
from torch.utils.checkpoint import checkpoint

class Block(torch.nn.Linear):
    def forward(self, x, then=lambda x: x):
        x = then(super().forward(x))
        return checkpoint(lambda x: x.sin().cos(), x, use_reentrant=False)

def train(model, optimizer, x):
    model(x).sum().backward()
    optimizer.step()
"""


@pytest.fixture
def library(tmp_path):
    (file := tmp_path / "site-packages" / "zoo.py").parent.mkdir()
    file.write_text(LIBRARY)
    return runpy.run_path(str(file))


def here(lines_on=0):
    return f"{__file__}:{sys._getframe(1).f_lineno + lines_on}"


def lines(trace, *names):
    return [users_line(op) for op in trace.operations if op.name in names]


def test_a_librarys_work_has_the_line_that_called_it_also_after_a_call_back(library):
    block, tracker = library["Block"](4, 4), OperationTracker()
    inner, outer = here(3), here(6)

    def then(x):
        return block(x).relu()

    with tracker.track():
        y = block(torch.ones(2, 4), then)
        y.sum().backward()
    tracker.get_tracked_trace().save("trace.json.gz")
    trace = load_trace("trace.json.gz")
    assert lines(trace, "aten::linear") == [outer, inner]
    assert lines(trace, "aten::sin") == [inner, outer, outer, inner]  # the last two are reruns
    assert lines(trace, "AddmmBackward0") == [inner, outer]
    for op in trace.operations:
        assert (op.caller is not None) == ("zoo.py" in op.source)


def test_a_line_that_runs_the_whole_step_gives_way_to_the_librarys(library):
    block, tracker = library["Block"](4, 4), OperationTracker()
    optimizer, x = torch.optim.SGD(block.parameters()), torch.ones(2, 4)
    with tracker.track():
        library["train"](block, optimizer, x)
    found = lines(tracker.get_tracked_trace(), "aten::linear", "aten::sum")
    assert [line.rpartition("zoo.py:")[2] for line in found] == ["6", "10"]


def test_a_dry_run_records_the_caller(library):
    line = here(8)

    class Model(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.block = library["Block"](4, 4)

        def training_step(self, x):
            return self.block(x).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    assert set(lines(dry_run(Model, lambda: torch.ones(2, 4)), "aten::linear")) == {line}


@pytest.mark.parametrize("as_frames", [True, False])
def test_imported_stacks_give_the_caller(as_frames):
    stack = ["train.py(3): main", "net.py(7): step", "peft/x.py(1): f", "timm/vit.py(9): forward"]
    file = ChromeFile()
    file.range("ProfilerStep#1", 0, 100)
    for depth, frame in enumerate(stack if as_frames else ()):
        file.add("python_function", frame, 1 + depth, 90 - 2 * depth)
    file.add(
        "cpu_op", "aten::mm", 10, 5, args={} if as_frames else {"Call stack": ";".join(stack[::-1])}
    )
    file.launch("sgemm", 11, 20, 10)
    (op,) = file.load().operations
    assert (op.source, op.caller) == ("timm/vit.py:9", "net.py:7")
