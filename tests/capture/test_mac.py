"""What MPS does differently, on a CPU: a linear layer is one kernel, and memory is unreported."""

import subprocess
import sys

import pytest

from optracker import load_trace, predict
from optracker.costs import count
from optracker.trace import Call, TensorSpec

pytestmark = pytest.mark.slow

# A kernel that is registered for `linear` changes its autograd formula for the whole process.
PROGRAM = """
import torch
from optracker import OperationTracker
from optracker.capture import session
from optracker.capture.live.profiler import Profiler, record_this_thread
from optracker.integrations.demo import GPT, ResNet

def unseen(function):
    def run(*arguments):
        record_this_thread(False)
        result = function(*arguments)
        record_this_thread(True)
        return result
    return run

def backward(x, gradient, weight, mask):
    rows = gradient.flatten(0, -2)
    return gradient @ weight, rows.t() @ x.flatten(0, -2), rows.sum(0) if mask[2] else None

def save(machine):
    for model in GPT(4, 64, 512, width=128, layers=2), ResNet(4, 32, width=16):
        model.log = lambda *arguments, **keywords: None
        batch, optimizer = next(iter(model.train_dataloader())), model.configure_optimizers()
        tracker = OperationTracker(model)
        for _ in range(2):
            with tracker.track():
                optimizer.zero_grad()
                model.training_step(batch, 0).backward()
                optimizer.step()
            trace, tracker = tracker.get_tracked_trace(), OperationTracker(model)
        trace.save(f"{type(model).__name__}-{machine}.json.gz")

save("cpu")
library = torch.library.Library("aten", "IMPL")
library.impl("linear", unseen(lambda x, w, b=None: x @ w.t() + (0 if b is None else b)), "CPU")
library.impl("linear_backward", unseen(backward), "CPU")
session.Profiler = lambda **_: Profiler(gpu=False, memory=False)
save("mac")
"""


def test_a_mac_gives_the_predictions_of_a_cpu():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for model in ("GPT", "ResNet"):
        traces = [load_trace(f"{model}-{machine}.json.gz") for machine in ("cpu", "mac")]
        assert any(op.name == "LinearBackward0" for op in traces[1].operations)
        for precision in ("32-true", "16-mixed"):
            cpu, mac = (predict(trace, "T4", precision=precision) for trace in traces)
            assert (mac.model_flops, mac.syncs, mac.unmodelled_ms) == (
                cpu.model_flops,
                cpu.syncs,
                {},
            )
            assert mac.device_time_ms == pytest.approx(cpu.device_time_ms, rel=0.02)
            assert sum(mac.memory[:4]) == pytest.approx(sum(cpu.memory[:4]), rel=0.1)


def test_whole_kernels_in_a_profile_have_their_cost():
    x, weight, gradient = (TensorSpec(s, "float32") for s in [(2, 8, 16), (32, 16), (2, 8, 32)])
    forward = Call("aten::linear", (x, weight, None))
    backward = Call("aten::linear_backward", (x, gradient, weight, (False, True, False)))
    assert [work.flops for call in (forward, backward) for work in count(call)] == [16384] * 2
    image, pooled = TensorSpec((1, 4, 8, 8), "float32"), TensorSpec((1, 4, 4, 4), "float32")
    works = count(Call("aten::max_pool2d_backward", (pooled, image, (2, 2))))
    assert works and all(work.kind != "unknown" for work in works)
