"""Small Chrome traces written event by event, for tests that need a GPU's side of a step."""

import json
from pathlib import Path

from optracker.capture.loading import load_trace

H100 = "NVIDIA H100 80GB HBM3"
EPOCH_US = 1_700_000_000_000


class ChromeFile:
    """Times are microseconds from the start of the file."""

    def __init__(self, gpu=H100):
        self.events = []
        self.header = {"deviceProperties": [{"id": 0, "name": gpu, "computeMajor": 9}] * bool(gpu)}

    def add(self, category, name, start, duration, thread=1, args=None):
        event = {"ph": "X", "cat": category, "name": name, "pid": 1, "tid": thread}
        self.events.append({**event, "ts": EPOCH_US + start, "dur": duration, "args": args or {}})

    def range(self, name, start, duration):
        self.add("user_annotation", name, start, duration)

    def operator(self, name, start, duration, *shapes, thread=1, dtype="float"):
        args = {"Input Dims": list(shapes), "Input type": [dtype] * len(shapes)}
        self.add("cpu_op", name, start, duration, thread, args if shapes else None)

    def runtime(self, name, start, duration=2, thread=1):
        correlation = len(self.events) + 1
        self.add("cuda_runtime", name, start, duration, thread, {"correlation": correlation})
        return correlation

    def kernel(self, name, correlation, start, duration, stream=7, category="kernel", **args):
        args = {"device": 0, "stream": stream, "correlation": correlation, **args}
        self.add(category, name, start, duration, stream, args)

    def launch(self, name, at, start, duration, thread=1, **args):
        correlation = self.runtime("cudaLaunchKernel", at, thread=thread)
        self.kernel(name, correlation, start, duration, **args)

    def text(self):
        return json.dumps({**self.header, "traceEvents": self.events})

    def write(self, path="profile.json"):
        Path(path).write_text(self.text())
        return Path(path)

    def load(self, **options):
        return load_trace(self.write(), **options)


def small_step(gpu=H100):
    """A 1,000 us step: a matmul of 400 us, an addition of 100 us and a Triton kernel of 200 us."""
    file = ChromeFile(gpu)
    file.range("ProfilerStep#3", 0, 1000)
    file.operator("aten::mm", 10, 20, [2048, 2048], [2048, 2048])
    file.launch("sgemm", 18, 20, 400)
    file.operator("aten::add", 40, 20, [4096, 4096], [4096, 4096])
    file.launch("add_kernel", 48, 420, 100)
    file.operator("triton_poi_fused_0", 70, 20, [4096, 4096])
    file.launch("triton_poi_fused_0", 78, 520, 200, grid=[65536, 1, 1], block=[256, 1, 1])
    file.runtime("cudaDeviceSynchronize", 100, 620)
    return file


def unmarked_training():
    """Two iterations that use all that the importer reads, from a GPU outside the catalogue."""
    file = ChromeFile("NVIDIA GeForce RTX 4070")
    gpu = {"numSms": 46, "computeMajor": 8, "computeMinor": 9, "totalGlobalMem": 12 * 2**30}
    file.header["deviceProperties"][0] |= gpu
    file.header["distributedInfo"] = {"world_size": 2}
    node, square = "autograd::engine::evaluate_function: ", [256, 256]
    for at in (0, 1000):
        file.range("enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__", at, 90)
        file.add("python_function", "nn.Module: Linear_0", at + 100, 90)
        file.operator("aten::conv2d", at + 110, 20, [2, 3, 8, 8], [4, 3, 3, 3], *[[]] * 5)
        file.launch("implicit_gemm", at + 112, at + 120, 30, grid=[8, 1, 1], block=[128, 1, 1])
        file.operator("CompiledFunction", at + 140, 40, [2, 4, 6, 6])
        file.operator("aten::mm", at + 142, 10, square, square)
        file.launch("sgemm", at + 144, at + 150, 50)
        file.kernel("triton_", file.runtime("cudaGraphLaunch", at + 160), at + 200, 50)
        file.operator(f"{node}torch::autograd::AccumulateGrad", at + 300, 40, thread=2)
        file.operator("torch::autograd::AccumulateGrad", at + 301, 5, square, thread=2)
        file.add("user_annotation", "nccl:all_reduce", at + 310, 20, thread=2)
        file.launch("ncclKernel_SendRecv", at + 315, at + 320, 100, thread=2, stream=20)
        file.range("Optimizer.step#SGD.step", at + 400, 100)
        file.add("cpu_op", "aten::_foreach_mul_", at + 410, 50, args={"Input type": ["TensorList"]})
        file.operator("aten::mul_", at + 412, 10, square)
        file.kernel("multi_tensor_apply_kernel", 10**6 + at, at + 430, 20)
        file.runtime("cudaStreamSynchronize", at + 600, 20)
    held = {"Device Type": 1, "Total Allocated": 2**30}
    file.events.append({"ph": "i", "name": "[memory]", "args": held})
    return file


def stalling_steps(stall, steps=3, syncs=True):
    """Steps of 50 ms. `stall(file, start, step)` fills the first 30, in which nothing is launched.

    Then ten matmuls of 2 ms are launched within 1 ms. Without `syncs` the next step begins there.
    """
    file, length = ChromeFile(), 50_010 if syncs else 31_000
    for step in range(steps):
        start = step * length
        file.range(f"ProfilerStep#{step}", start, length)
        stall(file, start, step)
        for n in range(10):
            at = start + 30_000 + 100 * n
            file.operator("aten::mm", at, 100, [2048, 2048], [2048, 2048])
            file.launch("sgemm", at + 8, start + 30_010 + 2000 * n, 2000)
        if syncs:
            file.runtime("cudaDeviceSynchronize", start + 31_000, 19_010)
    return file
