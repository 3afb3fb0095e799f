"""The facts of an imported run. The file states few; its operators and kernels show the rest."""

import re
from collections import Counter
from dataclasses import replace
from itertools import dropwhile, takewhile
from statistics import fmean
from typing import Any, Literal

from optracker.capture.chrome.reader import Profile
from optracker.capture.chrome.tf32 import used_tf32
from optracker.trace import Operation, Optimizer, Parameter, RunFacts, Step, Trace, tensors_in
from optracker.trace.stretches import LOADING_RANGE

_GPU_PROPERTIES = ("numSms", "totalGlobalMem", "computeMajor", "computeMinor", "warpSize")
_ON_A_MAC = re.compile(r"aten::\w*(?<![a-z])mps(?![a-z])")
# A loop that waits this share of a step for a loader's workers may be, or surely is, at their pace.
_MAYBE_STARVED, _STARVED = 0.05, 0.25
_AMPERE, _HOPPER = 8, 9  # compute capabilities
_PRODUCTS = frozenset(
    f"aten::{name}"
    for name in "linear matmul mm addmm bmm baddbmm conv1d conv2d conv3d convolution".split()  # noqa: SIM905
)
_PRECISIONS = {"float16": "16", "bfloat16": "bf16", "float32": "32", "float64": "64"}
_OPTIMIZER_RANGE = re.compile(r"Optimizer\.step#(\w+)\.step")
_TORCH_OPTIMIZERS = frozenset(
    """ASGD Adadelta Adagrad Adam AdamW Adamax LBFGS NAdam RAdam RMSprop Rprop SGD
    """.split()  # noqa: SIM905
)
_STRATEGIES = {
    "DistributedDataParallel": "ddp",
    "FullyShardedDataParallel": "fsdp",
    "FSDP::": "fsdp",
}


def completed(trace: Trace, profile: Profile) -> Trace:
    """`trace` with its facts, parameters and notes."""
    operations = [op for step in trace.records for op in step.operations]
    dtype, mixed = _compute_dtype(operations)
    if mixed:
        for op in operations:
            op.autocast = dtype if op.phase == "forward" or op.recomputed else None
    gpu = _gpu_properties(profile)
    accelerator = _accelerator(profile, gpu)
    hardware: Literal["cpu", "cuda", "rocm", "other"]
    hardware = "other" if accelerator else _hardware(profile, gpu)
    on_gpu = hardware in ("cuda", "rocm")
    figures = {
        key: n for key in _GPU_PROPERTIES if type(n := gpu.get(key)) is int and 0 <= n < 2**53
    }
    generation = _positive(gpu.get("computeMajor"), 0) if hardware == "cuda" else 0
    matmul_tf32, cudnn_tf32 = used_tf32(profile, has_tf32=generation >= _AMPERE)
    ranges = [r.name for step in trace.records for r in step.ranges]
    distributed = profile.header.get("distributedInfo")
    world_size = distributed.get("world_size") if type(distributed) is dict else None
    facts = RunFacts(
        origin="imported",
        hardware=hardware,
        gpu=gpu["name"] or None if hardware != "cpu" and type(gpu.get("name")) is str else None,
        gpu_properties=figures if figures and on_gpu else None,
        accelerator=accelerator,
        peak_allocated_bytes=profile.peak_allocated_bytes or None if on_gpu else None,
        precision=dtype and f"{_PRECISIONS[dtype]}-{'mixed' if mixed else 'true'}",
        matmul_tf32=matmul_tf32,
        cudnn_tf32=cudnn_tf32,
        attention_backends=_attention_backends(operations, generation),
        optimizers=_optimizers(ranges, operations, on_gpu=hardware != "cpu"),
        world_size=_positive(world_size, 0) or None,
        strategy=next((s for p, s in _STRATEGIES.items() for r in ranges if r.startswith(p)), None),
    )
    parameters = _parameters(trace.records[0])
    return replace(trace, facts=facts, parameters=parameters, notes=_notes(trace, profile))


def _gpu_properties(profile: Profile) -> dict[str, Any]:
    listed = profile.header.get("deviceProperties")
    gpus = [gpu for gpu in listed if type(gpu) is dict] if type(listed) is list else []
    used = [gpu for gpu in gpus if _positive(gpu.get("id"), 0) in profile.devices]
    return next(iter(used or gpus), {})


def _accelerator(profile: Profile, gpu: dict[str, Any]) -> str | None:
    """torch's name for the hardware, unless that was a CPU or a CUDA or ROCm GPU."""
    if profile.accelerator or profile.device_events:
        return profile.accelerator or ("xpu" if "Intel" in str(gpu.get("name")) else None)
    return "mps" if any(map(_ON_A_MAC.match, {event.name for event in profile.events})) else None


def _hardware(profile: Profile, gpu: dict[str, Any]) -> Literal["cpu", "cuda", "rocm"]:
    if not profile.device_events and not any("Launch" in call.name for call in profile.calls):
        return "cpu"
    on_amd = "AMD" in str(gpu.get("name")) or gpu.get("warpSize") == 64
    return "rocm" if on_amd or any(c.name.startswith("hip") for c in profile.calls) else "cuda"


def _positive(value: Any, default: int) -> int:
    return value if type(value) is int and 0 < value < 2**24 else default


def _compute_dtype(operations: list[Operation]) -> tuple[str | None, bool]:
    """The dtype of most products, and whether autocast cast fp32 arguments to it."""
    sizes: Counter[str] = Counter()
    cast_to = set()
    for call, uses in Counter(op.call for op in operations).items():
        products = [c for c in call.walk() if c.name in _PRODUCTS and tensors_in(c.inputs)]
        if products and (inner := tensors_in(products[-1].inputs)[0]).dtype in _PRECISIONS:
            sizes[inner.dtype] += uses * inner.numel
            if any(t.dtype == "float32" for t in tensors_in(products[0].inputs)):
                cast_to.add(inner.dtype)
    for half in ("bfloat16", "float16"):
        if half in cast_to:
            return half, True
    return (sizes.most_common(1)[0][0] if sizes else None), False


def _attention_backends(operations: list[Operation], generation: int) -> tuple[str, ...] | None:
    """The backends that torch had. From Hopper on it tries cuDNN first, so flash means no cuDNN."""
    used = {call.name for outermost in {op.call for op in operations} for call in outermost.walk()}
    if generation < _HOPPER or "aten::_scaled_dot_product_cudnn_attention" in used:
        return None
    return (
        ("flash", "efficient", "math")
        if "aten::_scaled_dot_product_flash_attention" in used
        else None
    )


def _optimizers(
    ranges: list[str], operations: list[Operation], *, on_gpu: bool
) -> tuple[Optimizer, ...]:
    classes = dict.fromkeys(match[1] for match in map(_OPTIMIZER_RANGE.match, ranges) if match)
    used = {op.name for op in operations if op.phase == "optimizer"}
    fused = any(name.startswith("aten::_fused_") for name in used)
    foreach = any(name.startswith("aten::_foreach_") for name in used) and not fused
    return tuple(
        Optimizer(
            f"torch.optim.{name.lower()}.{name}" if name in _TORCH_OPTIMIZERS else name,
            # A CPU loops by default, which says nothing of what the user asked for.
            foreach=foreach if on_gpu or foreach else None,
            fused=fused or None,
        )
        for name in classes
    )


def with_loader(trace: Trace) -> Trace:
    """Workers that cannot keep up set the step's length, however fast the GPU."""
    steps = [step for step in trace.records if step.weight]
    wait_ms = fmean(map(_data_wait_ms, steps))
    step_ms = fmean(step.duration_ms or 0.0 for step in steps)
    has_workers = any("#_MultiProcessing" in r.name for step in steps for r in step.ranges)
    facts = replace(
        trace.facts,
        data_wait_ms=wait_ms or None,
        loader_ms=step_ms if has_workers and wait_ms > _STARVED * step_ms else None,
        loader_slowest_ms=step_ms if has_workers and wait_ms > _MAYBE_STARVED * step_ms else None,
    )
    return replace(trace, facts=facts)


def _data_wait_ms(step: Step) -> float:
    """Loaders can nest, and one on a thread that runs no model keeps nobody waiting."""
    forward = Counter(op.thread for op in step.operations if op.phase != "backward")
    loop_threads = [thread for thread, _ in forward.most_common(1)]
    waited_us = reached_us = 0.0
    for loading in step.ranges:
        if loading.name.startswith(LOADING_RANGE) and loading.thread in loop_threads:
            waited_us += max(loading.end_us - max(loading.start_us, reached_us), 0.0)
            reached_us = max(reached_us, loading.end_us)
    return waited_us / 1e3


def _parameters(step: Step) -> tuple[Parameter, ...]:
    """The parameters that the first backward pass gave a gradient. The file does not name them."""
    from_backward = dropwhile(lambda op: op.phase != "backward", step.operations)
    backward = takewhile(lambda op: op.phase != "forward" or op.recomputed, from_backward)
    gradients = [
        gradient
        for op in backward
        if op.name.endswith("AccumulateGrad")
        for gradient in tensors_in(op.inputs[:1])
    ]
    return tuple(
        Parameter(f"parameter {position}", "", gradient.shape, gradient.dtype, trainable=True)
        for position, gradient in enumerate(reversed(gradients))
    )


def _notes(trace: Trace, profile: Profile) -> tuple[str, ...]:
    notes = list(trace.notes)
    partial = [step.index for step in trace.records if _lacks_its_forward(step)]
    if partial:
        notes.append(
            f"Step {partial[0]} holds a backward pass without its forward, so the figures per "
            "step are too low. Profile steps from the middle of a longer run."
        )
    if len(profile.devices) > 1:
        notes.append(f"The kernels of {len(profile.devices)} GPUs are counted as one GPU's.")
    return tuple(notes)


def _lacks_its_forward(step: Step) -> bool:
    nodes = [op for op in step.operations if op.phase == "backward" and "Backward" in op.name]
    return 2 * sum(op.forward is not None for op in nodes) < len(nodes)
