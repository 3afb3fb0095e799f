"""Score the importer, the anchored and unanchored predictions and the replay on real GPU traces.

    python benchmarks/traces.py MEASUREMENTS

Run like this it uses the shipped coefficients, whose fit saw these traces. benchmarks/accuracy.py
leaves each workload out of the fit, and only its errors are fit to quote.
"""

import argparse
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from typing import Any

from optracker import Operation, Prediction, Trace, load_trace, predict
from optracker.capture.build.kernels import OUTSIDE
from optracker.costs import count
from optracker.prediction.anchor.timeline import is_collective
from optracker.prediction.timing.coefficients import Coefficients, current, using
from optracker.trace import Kernel

FittedWithout = Callable[[str], Coefficients]
Traces = dict[str, Trace]

PAIRED = ("qwen", "vit", "bert_small")
TRAINING = (
    "h100_vgg13_train",
    "v100_resnet50_train_2021_schema",
    "mi300x_resnet_checkpointed_train",
)
_DIRECTIONS = (("h100", "mi300x"), ("mi300x", "h100"))
_FAMILIES = {
    "convolution": "conv",
    "linear": "linear|addmm",
    "pooling": "pool",
    "ReLU and dropout": "relu|dropout",
}


def report(measurements: Path, fitted_without: FittedWithout = lambda name: current()) -> str:
    """Markdown. `fitted_without(name)` is a fit that saw that file's workload on no GPU."""
    traces = load_all(measurements)
    sections = (
        imports(traces, published_totals(measurements)),
        anchored(traces, fitted_without),
        unanchored(traces, fitted_without),
        dry_run_kernels(traces["h100_vgg13_train"]),
        replays(traces),
    )
    return "\n\n".join(sections)


def load_all(measurements: Path) -> Traces:
    paths = sorted((measurements / "traces").glob("*.json.gz"))
    return {path.name.removesuffix(".json.gz"): load_trace(path) for path in paths}


def published_totals(measurements: Path) -> dict[str, tuple[int, float]]:
    """Each file's kernel count and time, from the table that comes with them."""
    totals = {}
    for line in (measurements / "README.md").read_text(encoding="utf-8").splitlines():
        if row := re.fullmatch(r"\| (`.*`) \|.*\| ([\d, ]+) \| ([\d., ]+) \|", line):
            for name, kernels, ms in zip(*(cell.split(", ") for cell in row.groups()), strict=True):
                totals[name.strip("`")] = int(kernels), float(ms)
    return totals


def all_operations(trace: Trace) -> list[Operation]:
    return [op for step in trace.records for op in step.operations]


def kernel_totals(trace: Trace) -> tuple[int, float]:
    kernels = [kernel for op in all_operations(trace) for kernel in op.kernels]
    kernels += [kernel for step in trace.records for kernel in step.orphan_kernels]
    kernels = [kernel for kernel in kernels if kernel.kind == "kernel"]
    return len(kernels), round(_total_ms(kernels), 3)


def attributed_share(trace: Trace) -> float:
    operations = all_operations(trace)
    owned = (kernel for op in operations if op.name != OUTSIDE for kernel in op.kernels)
    return _total_ms(owned) / _total_ms(kernel for op in operations for kernel in op.kernels)


def device_ms(trace: Trace) -> float:
    """Per step, without collectives."""
    kernels = (kernel for op in all_operations(trace) for kernel in op.kernels)
    return _total_ms(k for k in kernels if not is_collective(k)) / len(trace.records)


def on_itself(trace: Trace, **options: Any) -> Prediction:
    return predict(trace, trace.facts.gpu or "", **options)


def with_halved_kernels(trace: Trace) -> Trace:
    """Only the durations change, so that the waits are still seen to have drained the queue."""

    def halved(op: Operation) -> Operation:
        kernels = (k._replace(duration_us=k.duration_us / 2) for k in op.kernels)
        return replace(op, kernels=tuple(kernels))

    steps = (
        replace(step, operations=tuple(map(halved, step.operations))) for step in trace.records
    )
    return replace(trace, records=tuple(steps))


def imports(traces: Traces, published: dict[str, tuple[int, float]]) -> str:
    rows = [
        (
            name,
            "{}, {:.3f}".format(*kernel_totals(trace)),
            "yes" if kernel_totals(trace) == published[name] else "NO",
            sum(k.kind == "kernel" for step in trace.records for k in step.orphan_kernels),
            f"{attributed_share(trace):.2%}",
        )
        for name, trace in traces.items()
    ]
    titles = ("File", "Kernels, ms", "As published", "Without a launch", "Attributed")
    return _section("Import", titles, rows)


def anchored(traces: Traces, fitted_without: FittedWithout) -> str:
    rows, errors, unchanged, notes = [], [], [], []
    for workload in PAIRED:
        for origin, target in _DIRECTIONS:
            source, truth = (traces[f"{gpu}_{workload}_infer"] for gpu in (origin, target))
            with using(fitted_without(f"h100_{workload}_infer")):
                prediction = predict(source, truth.facts.gpu or "")
            measured_ms = device_ms(truth)
            errors.append(prediction.device_time_ms / measured_ms - 1)
            unchanged.append(device_ms(source) / measured_ms - 1)
            figures = (f"{measured_ms:.3f}", f"{prediction.device_time_ms:.3f}")
            shares = (f"{errors[-1]:+.1%}", f"{unchanged[-1]:+.1%}")
            rows.append((workload, f"{origin} to {target}", *figures, *shares))
            if workload == "qwen":
                streamed_ms = sum(
                    op.run_time_ms for op in prediction.operations if _streams(op.recorded)
                )
                true_ms = sum(op.run_time_ms or 0 for op in truth.operations if _streams(op))
                notes.append(f"{streamed_ms / true_ms - 1:+.1%} from {origin}")
    rows.append(("mean", "", "", "", _mean_error(errors), _mean_error(unchanged)))
    titles = ("Workload", "Direction", "Measured ms", "Predicted ms", "Error", "No change")
    return (
        _section("Anchored device time", titles, rows)
        + f"\n\nQwen's memory-bound operators: {', '.join(notes)}."
    )


def unanchored(traces: Traces, fitted_without: FittedWithout) -> str:
    files = [f"{gpu}_{w}_infer" for w in PAIRED for gpu in ("h100", "mi300x")]
    rows, errors = [], []
    for name in [*files, *TRAINING]:
        with using(fitted_without(name)):
            predicted_ms = on_itself(traces[name], anchor=False).device_time_ms
        measured_ms = device_ms(traces[name])
        errors.append(predicted_ms / measured_ms - 1)
        rows.append((name, f"{measured_ms:.3f}", f"{predicted_ms:.3f}", f"{errors[-1]:+.1%}"))
    rows.insert(len(files), ("mean of these six", "", "", _mean_error(errors[: len(files)])))
    titles = ("File", "Measured ms", "Predicted ms", "Error")
    return _section("Unanchored device time, without collectives", titles, rows)


def dry_run_kernels(measured: Trace) -> str:
    title = "Kernels of VGG-13: a lowered dry run beside the H100's"
    if not find_spec("torchvision"):
        return f"### {title}\n\nNot run: it needs torchvision."
    real: Counter[str] = Counter()
    for op in all_operations(measured):
        real[_family(op)] += sum(kernel.kind == "kernel" for kernel in op.kernels)
    lowered: Counter[str] = Counter()
    for op, launches in _lowered_vgg():
        lowered[_family(op)] += launches
    rows = [(family, real[family], round(lowered[family])) for family in real | lowered]
    difference = f"{round(lowered.total())} ({lowered.total() / real.total() - 1:+.1%})"
    rows.append(("all", real.total(), difference))
    return _section(title, ("Family", "Measured", "Launch"), rows)


def _lowered_vgg() -> list[tuple[Operation, float]]:
    import torch
    import torchvision

    from fitting.observations import kernels_of_operations
    from optracker import dry_run, get_device
    from optracker.integrations.demo import ResNet
    from optracker.prediction.predictor import launches_of

    class Vgg(ResNet):
        def __init__(self) -> None:
            super().__init__()
            del self.stem, self.blocks, self.head
            self.network = torchvision.models.vgg13()

        def forward(self, images: torch.Tensor) -> Any:
            return self.network(images)

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.Adam(self.parameters())

    trace = dry_run(Vgg, lambda: (torch.empty(512, 3, 224, 224), torch.zeros(512).long()))
    # A predicted operation rounds its launches, and a foreach list gives each a fraction of one.
    step = trace.records[0]
    kernels = kernels_of_operations(step, launches_of(trace, get_device("H100")))
    pairs = zip(step.operations, kernels, strict=True)
    return [(op, sum(work.launches for work in works)) for op, works in pairs]


def replays(traces: Traces) -> str:
    rows = []
    for name, trace in traces.items():
        if any(step.orphan_kernels for step in trace.records):
            continue
        measured_ms, replayed_ms = trace.run_time_ms or 0, on_itself(trace).run_time_ms
        gain = 1 - on_itself(with_halved_kernels(trace)).run_time_ms / replayed_ms
        figures = (f"{measured_ms:.2f}", f"{replayed_ms:.2f}")
        rows.append((name, *figures, f"{replayed_ms / measured_ms - 1:+.1%}", f"{gain:.1%}"))
    titles = ("File", "Measured ms", "Replayed ms", "Error", "Shorter with kernels halved")
    return _section("Replay", titles, rows)


def _streams(op: Operation) -> bool:
    return not any(work.is_product for work in count(op.call))


def _family(op: Operation) -> str:
    if op.phase == "optimizer":
        return "optimizer"
    found = (family for family, words in _FAMILIES.items() if re.search(words, op.name.lower()))
    return next(found, "loss and the rest")


def _total_ms(kernels: Iterable[Kernel]) -> float:
    return sum(kernel.duration_us for kernel in kernels) / 1e3


def _mean_error(errors: list[float]) -> str:
    return f"{fmean(map(abs, errors)):.1%}"


def _section(title: str, titles: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = (" | ".join(map(str, row)) for row in (titles, ["---"] * len(titles), *rows))
    return f"### {title}\n\n" + "\n".join(f"| {line} |" for line in lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("measurements", type=Path)
    print(report(parser.parse_args().measurements))
