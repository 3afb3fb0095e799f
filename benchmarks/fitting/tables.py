"""Observations from the published tables of single operators."""

import csv
import gzip
import math
import random
from collections.abc import Callable, Iterator
from pathlib import Path

from fitting.observations import Observation, alone, burst, circumstance
from optracker.costs import Work, count
from optracker.costs.arguments import window_positions
from optracker.costs.attention import attend, unfused
from optracker.costs.convolution import convolve
from optracker.costs.matmul import gemm
from optracker.costs.work import Attention, Convolution, Matmul, streaming
from optracker.devices import Device, get_device
from optracker.prediction.timing.cudnn import cudnn_of
from optracker.prediction.timing.hardware import format_of
from optracker.prediction.timing.terms import Resource, Term, target_of
from optracker.trace import Argument, Call, TensorSpec

Row = dict[str, str]
Timings = Iterator[tuple[list[Work], str]]  # kernels, and the column that holds their time

_ROWS_PER_GROUP = 250
_SUSTAINED_MS = 1.0  # repeats of a longer kernel outlast the delay of the power limit
_CEILING_SIDE = 8192
_CEILING_WEIGHT = 3  # of one format on one GPU
_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "float8": "float8_e4m3fn"}
_TORCH_OF_SOURCE = {"neusight": (2, 1)}
_BACKENDS = {
    "cudnn": "cudnn",
    "torch_sdpa_cudnn": "cudnn",
    "torch_sdpa_flash_attention": "flash",
    "torch_sdpa_math": "math",
}


def _integers(row: Row, columns: str) -> list[int]:
    return [int(row[column]) for column in columns.split()]


def _gemm(row: Row, dtype: str, _: Device) -> Timings:
    batch, m, n, k = _integers(row, "batch m n k")
    # Training multiplies whole batches; the tables' many single tokens would outvote those.
    if min(m, n) >= 32 and batch * m >= 256 and max(m * n, m * k, n * k) < 2**31:
        row_lengths = (m, n, k) if row["source"] == "deepbench" else (n, k)
        aligned = all(length % 8 == 0 for length in row_lengths)
        yield [gemm(Matmul(batch, m, n, k, aligned), dtype)], "ms"


def _gemm_fp8(row: Row, dtype: str, device: Device) -> Timings:
    """Each row also quantizes its bf16 activations, and the product comes out in bf16."""
    for (product,), column in _gemm(row, dtype, device):
        m, n, k = _integers(row, "m n k")
        kind = "gemm_rowwise" if row["source"].endswith("rowwise") else "gemm"
        product = product._replace(kind=kind, moved_bytes=product.moved_bytes + m * n)
        works = [streaming("fused", m * k, "bfloat16", passes=1.5), product]
        if kind == "gemm":  # one scale for all takes a pass of its own, and kernels around it
            works.insert(0, streaming("reduction", m * k, "bfloat16", 1)._replace(launches=3))
        yield works, column


def _convolution(row: Row, dtype: str, _: Device) -> Timings:
    batch, c_in, c_out, h, w = _integers(row, "batch c_in c_out h w")
    rows = window_positions(h, *_integers(row, "kernel_h stride_h pad_h"))
    columns = window_positions(w, *_integers(row, "kernel_w stride_w pad_w"))
    taps = int(row["kernel_h"]) * int(row["kernel_w"])
    passes = {"forward": "forward", "input_grad": "grad_input", "weight_grad": "grad_weight"}
    for direction, column in passes.items():
        pixels = (batch * h * w, batch * rows * columns)
        shape = Convolution(direction, 1, c_in, c_out, *pixels, taps, channels_last=False)
        yield [convolve(shape, dtype)], f"{column}_ms"


def _attention(row: Row, dtype: str, device: Device) -> Timings:
    """Only the kernels that torch has. Before Hopper, every "flash_attention" is torch's."""
    backend = _BACKENDS.get(row["backend"])
    if row["backend"] == "flash_attention" and device.architecture in ("ampere", "ada"):
        backend = "flash"
    if backend is None:
        return
    batch, seq, heads, kv_heads, head_dim = _integers(row, "batch seq heads kv_heads head_dim")
    sizes = (batch * heads, batch * kv_heads, seq, seq, head_dim)
    for backward, column in ((False, "forward_ms"), (True, "backward_ms")):
        shape = Attention(backward, *sizes, row["causal"] == "True", False, False, backend)
        if seq >= 1024 and batch * heads >= 32:
            yield _in_tf32(shape, dtype) if backend == "math" else [attend(shape, dtype)], column


def _in_tf32(shape: Attention, dtype: str) -> list[Work]:
    """These rows beat the fp32 peak twice over, so TF32 was on."""
    works = unfused(shape, dtype, "float32")
    return [work._replace(dtype="tf32") if work.is_product else work for work in works]


def _memory_bound(row: Row, dtype: str, _: Device) -> Timings:
    x = TensorSpec(tuple(_integers(row, "rows cols")), dtype)
    calls: dict[str, tuple[str, tuple[Argument, ...]]] = {
        "add": ("add", (x, x)),
        "relu": ("relu", (x,)),
        "softmax": ("_softmax", (x, -1)),
        "layer_norm": ("native_layer_norm", (x, x.shape[1:])),
        "rms_norm": ("native_layer_norm", (x, x.shape[1:])),
    }
    if row["op"] in calls:  # the other elementwise operators take just as long
        name, inputs = calls[row["op"]]
        yield list(count(Call(f"aten::{name}", inputs))), "forward_ms"
        yield list(count(Call("aten::native_layer_norm_backward", (x, x)))), "backward_ms"


# Each table's reader, and the weight of the rows of one operator on one GPU together.
_TABLES: dict[str, tuple[Callable[[Row, str, Device], Timings], float]] = {
    "gemm": (_gemm, 20),
    "gemm_fp8": (_gemm_fp8, 6),
    "conv": (_convolution, 6),
    "attention": (_attention, 8),
    "memory_bound": (_memory_bound, 4),
}


def read_tables(measurements: Path) -> list[Observation]:
    """A seeded sample of each table, so that the largest source does not decide the fit."""
    observations = []
    for table, (read, weight) in _TABLES.items():
        for rows in _groups(measurements / "ops" / f"{table}.csv.gz"):
            _shuffle(rows)
            sample: list[Observation] = []
            for row in rows[: 20 * _ROWS_PER_GROUP]:
                sample += _observe(table, row, read)
                if len(sample) >= _ROWS_PER_GROUP:
                    break
            share = min(weight / max(len(sample), 1), 1)
            observations += [observation._replace(weight=share) for observation in sample]
    return observations + list(_ceilings(measurements))


def _shuffle(rows: list[Row]) -> None:
    """Long kernels come first more often: they are few in the tables, and most of a step."""
    uniform = random.Random(0).uniform
    rows.sort(key=lambda row: -math.log(uniform(0, 1)) / min(float(row.get("ms", 1)), 1) ** 0.5)


def _ceilings(measurements: Path) -> Iterator[Observation]:
    """The best rates of a few large matmuls. They are all that is known of some GPUs."""
    with (measurements / "ops" / "gemm_best_tflops.csv").open(newline="") as file:
        rows = [(row, get_device(row["gpu"])) for row in csv.DictReader(file)]
    for row, device in rows:
        repeats = sum(other == device for _, other in rows)
        for column, dtype in (_DTYPES | {"tf32": "tf32"}).items():
            if row.get(column) and format_of(dtype) in device.peak_tflops:
                work = gemm(Matmul(1, *[_CEILING_SIDE] * 3), dtype)
                yield Observation(
                    work.flops / float(row[column]) / 1e9,
                    target_of(device, None),
                    alone([work]),
                    _CEILING_WEIGHT / repeats,
                    "ceilings",
                    power_factors=burst(row["source"]),
                )


def _groups(path: Path) -> list[list[Row]]:
    groups: dict[tuple[str | None, ...], list[Row]] = {}
    with gzip.open(path, "rt", newline="") as file:
        for row in csv.DictReader(file):
            key = tuple(row.get(column) for column in ("source", "gpu", "dtype", "op", "backend"))
            groups.setdefault(key, []).append(row)
    return list(groups.values())


def _observe(
    table: str, row: Row, read: Callable[[Row, str, Device], Timings]
) -> Iterator[Observation]:
    device = get_device(row["gpu"])
    source = row["source"].removesuffix("-rowwise").removesuffix("-tensorwise")
    version = _TORCH_OF_SOURCE.get(source)
    # Events around an eager call time its launch too, and attention's rows hold a cache write.
    overhead = None
    if source in ("neusight", "deepbench") or table == "attention":
        launch = circumstance(f"launch of {source} {table}", 0.5)
        overhead = Term(
            Resource.FIXED, 0.02, (launch, circumstance(f"launch by {source}", 0.5, "gpu"))
        )
    # Such rows time cuDNN's best or only kernel, which need not be the one that torch gets.
    factors = {"conv": (circumstance(f"{source} conv", 0.12),)}.get(table, ())
    if (source, table) == ("cudnn-frontend", "memory_bound"):
        factors = (circumstance("cuDNN's norms", 0.5),)
    for works, column in read(row, _DTYPES[row["dtype"]], device):
        ms = float(row[column] or 0)
        if ms > (0.06 if overhead else 0):
            if table == "conv":
                works = cudnn_of(device, False).kernels(*works)
            yield Observation(
                ms,
                target_of(device, version),
                alone(works),
                weight=1,
                source=source,
                overhead=overhead,
                factors=factors,
                power_factors=burst(source) if ms < _SUSTAINED_MS else (),
            )
