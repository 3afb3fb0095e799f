"""Check tracking and prediction on the GPU at hand, in under ten minutes.

    python benchmarks/gpu_check.py [--toy] [--gpu NAME] [--output FOLDER]
    python benchmarks/gpu_check.py --twins [PAIR ...]

The first table runs each what-if for real, with transformers, peft, bitsandbytes and torchao where
they are installed. The second tracks real steps, and needs only torch, Lightning and rich. Without
a GPU all runs at toy size on the CPU. It exits with 1 if tracking changes weights or loses kernels.

--twins instead times the jobs of twins/ beside their mended twins, which takes longer.
"""

import argparse
import os
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

import torch

sys.path.append(str(Path(__file__).resolve().parents[1] / "plugin"))  # for a bare checkout

from optracker import OperationTracker, OpTrackerError, Trace, dry_run, get_device, predict
from optracker.integrations.demo import GPT, LSTM, ResNet
from real import what_ifs
from twins import timing

PRECISIONS = ("32-true", "bf16-mixed")
WHAT_IFS_S = 400  # none starts later


def resnet50() -> ResNet:
    """The demo's data, loss and optimizer around timm's network."""
    import timm

    class ResNet50(ResNet):
        def __init__(self) -> None:
            super().__init__(batch_size=32, image_size=224, classes=1000)
            del self.stem, self.blocks, self.head
            self.network = timm.create_model("resnet50")

        def forward(self, images: torch.Tensor) -> Any:
            return self.network(images)

    return ResNet50()


def models(toy: bool) -> dict[str, Callable[[], Any]]:
    if toy:
        return {
            "ResNet": partial(ResNet, 2, image_size=8, width=4, blocks_per_stage=1),
            "GPT": partial(GPT, 2, 8, vocabulary_size=32, width=16, layers=1, heads=2),
            "LSTM": partial(LSTM, 2, 4, vocabulary_size=32, width=8, layers=1),
        }
    return {
        "ResNet": resnet50 if find_spec("timm") else partial(ResNet, 32, 96, width=64),
        "GPT": partial(GPT, 8, 512, vocabulary_size=32768, width=768, layers=8, heads=12),
        "LSTM": partial(LSTM, 64, 128, vocabulary_size=8192, width=1024),
    }


class Training:
    """A freshly seeded model that trains on one batch."""

    def __init__(self, make: Callable[[], Any], precision: str, device: str) -> None:
        torch.manual_seed(0)
        self.device, self.precision = device, precision
        self.module = make().to(device)
        self.module.log = lambda *args, **kwargs: None  # there is no Trainer to log to
        self.batch = [part.to(device) for part in next(iter(self.module.train_dataloader()))]
        self.optimizer = self.module.configure_optimizers()

    def step(self) -> None:
        self.optimizer.zero_grad()
        with torch.autocast(self.device, torch.bfloat16, enabled=self.precision == "bf16-mixed"):
            loss = self.module.training_step(self.batch, 0)
        loss.backward()
        self.optimizer.step()

    def time_ms(self, steps: int, tracker: OperationTracker | None = None) -> float:
        """The median step, without what the tracker does before and after it."""
        times_ms = []
        for _ in range(steps):
            with tracker.track() if tracker else nullcontext():
                start_s = self._now_s()
                self.step()
                times_ms.append((self._now_s() - start_s) * 1e3)
        return median(times_ms)

    def _now_s(self) -> float:
        if self.device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()


@dataclass
class Case:
    model: str
    make: Callable[[], Any]
    precision: str
    device: str
    repeats: int

    def training(self, warm_up: int = 0) -> Training:
        training = Training(self.make, self.precision, self.device)
        for _ in range(warm_up):
            training.step()
        return training

    def plain_ms(self) -> float:
        return self.training(self.repeats).time_ms(4 * self.repeats)

    def track(self, plain_ms: float) -> tuple[Trace, float]:
        training = self.training(self.repeats)
        tracker = OperationTracker(training.module)
        tracked_ms = training.time_ms(self.repeats, tracker)
        trace = tracker.get_tracked_trace()
        return replace(trace, facts=replace(trace.facts, plain_step_ms=plain_ms)), tracked_ms

    def dry_run(self) -> Trace:
        shapes = [(part.shape, part.dtype) for part in self.training().batch]
        return dry_run(self.make, lambda: [torch.zeros(s, dtype=dtype) for s, dtype in shapes])

    def compare_weights(self) -> str:
        torch.use_deterministic_algorithms(True, warn_only=True)
        try:
            plain = self._weights(tracked=False)
            if all(map(torch.equal, plain, self._weights(tracked=True))):
                return "equal"
            repeats = all(map(torch.equal, plain, self._weights(tracked=False)))
            return "DIFFER" if repeats else "not reproducible"
        finally:
            torch.use_deterministic_algorithms(False)

    def _weights(self, *, tracked: bool) -> list[torch.Tensor]:
        training = self.training(warm_up=1)
        training.time_ms(1, OperationTracker(training.module) if tracked else None)
        training.step()
        return [value.cpu() for value in training.module.state_dict().values()]


def kernel_check(trace: Trace) -> str:
    if not trace.ran_on_gpu:
        return "no GPU"
    operations = [op for step in trace.records for op in step.operations]
    found = sum(len(op.kernels) for op in operations if not op.name.startswith("(outside"))
    total = sum(len(op.kernels) + op.missing_kernels for op in operations)
    total += sum(len(step.orphan_kernels) for step in trace.records)
    return f"{found} of {total}" if found and found >= 0.99 * total else f"ONLY {found} of {total}"


def predicted(trace: Trace, gpu: str, case: Case, plain_ms: float) -> str:
    step_ms = predict(trace, gpu, precision=case.precision).run_time_ms
    error = f" ({step_ms / plain_ms - 1:+.0%})" if case.device == "cuda" else ""
    return f"{step_ms:.2f}{error}"


def check(cases: list[Case], gpu: str, output: Path | None) -> bool:
    # On CUDA even the steps after a profiled one are slower, so all plain ones come first.
    plain = [case.plain_ms() for case in cases]
    titles = ["Model", "Precision", "Weights", "Kernels in operators", "Measured ms"]
    titles += ["Tracked/plain", "Dry run ms", "Anchored ms", "Anchored on fp32 ms"]
    print(f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
    passed = True
    first_traces: dict[str, tuple[Trace, Trace]] = {}
    for case, plain_ms in zip(cases, plain, strict=True):
        trace, tracked_ms = case.track(plain_ms)
        if output:
            trace.save(output / f"{case.model}-{case.precision}.json.gz")
        if case.model not in first_traces:
            first_traces[case.model] = case.dry_run(), trace
        dry, in_fp32 = first_traces[case.model]
        weights, kernels = case.compare_weights(), kernel_check(trace)
        passed &= weights != "DIFFER" and not kernels.startswith("ONLY")
        cells = [case.model, case.precision, weights, kernels, f"{plain_ms:.2f}"]
        cells += [f"{tracked_ms / plain_ms:.2f}x", predicted(dry, gpu, case, plain_ms)]
        cells += [
            predicted(source, gpu, case, plain_ms) if source.ran_on_gpu else "no GPU"
            for source in (trace, in_fp32)
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
    return passed


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--toy", action="store_true", help="tiny models, as without a GPU")
    parser.add_argument("--gpu", help="this GPU's name in the catalogue, or its device file")
    parser.add_argument("--output", type=Path, help="a folder to keep the traces in")
    parser.add_argument("--twins", nargs="*", metavar="PAIR", help="time these pairs, or all")
    args = parser.parse_args(arguments)
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # makes cuBLAS reproducible
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu":  # On some CPUs, oneDNN fails on an LSTM in bf16.
        torch.backends.mkldnn.enabled = False
    hardware = torch.cuda.get_device_name() if device == "cuda" else "the CPU"
    gpu = args.gpu or (hardware if device == "cuda" else "H100")
    try:
        has_bf16 = "bfloat16" in get_device(gpu).peak_tflops
    except OpTrackerError as error:
        parser.error(f"{error} Name it with --gpu.")
    toy = args.toy or device == "cpu"
    cases = [
        Case(name, make, precision, device, repeats=1 if toy else 5)
        for name, make in models(toy).items()
        for precision in PRECISIONS[: 1 + has_bf16]
    ]
    print(f"torch {torch.__version__}. Measured on {hardware}, predicted for {gpu}.\n")
    if args.twins is not None:
        timing.report(args.twins, get_device(gpu), toy)
        return 0
    what_ifs.report(get_device(gpu), toy, WHAT_IFS_S)
    print()
    return 0 if check(cases, gpu, args.output) else 1


if __name__ == "__main__":
    sys.exit(main())
