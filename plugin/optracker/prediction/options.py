"""The what-ifs of a prediction: checking them, and filling them in from the trace."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, cast

from optracker.devices import Device
from optracker.errors import OpTrackerError
from optracker.parsing import PRECISIONS
from optracker.prediction.graph import Group
from optracker.prediction.passes.blocks import block_finder
from optracker.prediction.passes.compiler.compiled import COMPILED_NAMES
from optracker.prediction.timing.hardware import attention_backends, lineage
from optracker.trace import Optimizer, RunFacts, Step, Trace
from optracker.what_ifs import WHAT_IFS, WhatIfs

_BY_DTYPES = {dtypes: name for name, dtypes in PRECISIONS.items()}
_NEED_EDGES = ("batch_size", "compile", "quantize", "fp8", "tensor_parallel")
_NEED_DATAFLOW = (*_NEED_EDGES, "checkpointing", "optimizer")
_WITHOUT_FOREACH = ("LBFGS", "SparseAdam", "Muon", "Adafactor")


@dataclass(frozen=True, kw_only=True)
class Options(WhatIfs):
    """The what-ifs, with every "as recorded" filled in. What the trace cannot tell stays None.

    Attributes:
        attention: None is torch's own choice.
        torch_version: None is the newest.
        asked: The names of those that the user or the job set.
    """

    precision: str = "32-true"
    torch_version: tuple[int, int] | None = None  # type: ignore[assignment]
    accumulation: int = 1
    checkpointing: str = "none"
    compile: bool | str = False
    gpus: int = 1
    nodes: int = 1
    strategy: str = "ddp"
    tensor_parallel: int = 1
    matmul_tf32: bool = False
    cudnn_tf32: bool = True
    asked: frozenset[str] = field(default=frozenset(), compare=False)

    def __post_init__(self) -> None:
        """They are parsed already."""

    def has_torch(self, major: int, minor: int) -> bool:
        return self.torch_version is None or self.torch_version >= (major, minor)

    @property
    def ranks(self) -> int:
        """The data-parallel ones, each of which runs a batch."""
        return self.gpus // self.tensor_parallel

    @property
    def gpus_per_node(self) -> int:
        return math.ceil(self.gpus / self.nodes)

    def group(self, gpus: int, spacing: int = 1) -> Group:
        """`gpus` of them, `spacing` apart."""
        nodes = min(math.ceil(gpus * spacing / self.gpus_per_node), gpus)
        return Group(gpus, nodes, min(spacing, self.gpus_per_node) if nodes > 1 else 1)


def check_options(device: Device, **what_ifs: Any) -> None:
    """Raise `OpTrackerError` for a what-if that is malformed or that the GPU lacks."""
    asked, name, peaks = WhatIfs(**what_ifs), device.name, device.peak_tflops
    if "bf16" in (asked.precision or "") and "bfloat16" not in peaks:
        instead = (asked.precision or "").replace("bf16", "16")
        raise OpTrackerError(f"{name} has no bf16. Use precision={instead} for it.")
    if asked.tf32 and "tf32" not in peaks:
        raise OpTrackerError(f"{name} has no TF32. Leave tf32 unset for it.")
    if asked.fp8 and "float8" not in peaks:
        raise OpTrackerError(f"{name} has no fp8. Leave fp8 unset, or take an L40S, H100 or newer.")
    if (
        asked.fp8 == "mxfp8"
        and not lineage(device).startswith("blackwell")
        and device.architecture != "cdna4"
    ):
        raise OpTrackerError(f"{name} has no mxfp8, which came with Blackwell. Use fp8=rowwise.")
    if asked.quantize == "int8" and "int8" not in peaks:
        raise OpTrackerError(f"{name} has no int8 matmul. Use quantize=nf4 for it.")
    if asked.compile and device.architecture == "pascal":
        raise OpTrackerError(f"{name} is too old for torch.compile. Set compile=false for it.")
    offered = attention_backends(device, parse_version(asked.torch_version))
    if asked.attention not in (None, *offered):
        under = f" under torch {asked.torch_version}" if asked.torch_version else ""
        raise OpTrackerError(
            f"{name} has no {asked.attention} attention{under}. It has {', '.join(offered)}."
        )
    if asked.gpus is not None and (asked.nodes or 1) > asked.gpus:
        raise OpTrackerError(
            f"gpus={asked.gpus} cannot fill nodes={asked.nodes}. gpus is the total over all nodes."
        )
    if asked.gpus is not None and asked.gpus % (asked.tensor_parallel or 1):
        raise OpTrackerError(
            f"tensor_parallel={asked.tensor_parallel} does not divide gpus={asked.gpus}. "
            "Set gpus to a multiple of it."
        )


def resolve_options(trace: Trace, **what_ifs: Any) -> Options:
    """What is not given is as the job asks, and else as recorded."""
    given = WhatIfs(**what_ifs).what_ifs
    given |= job_layout(trace.facts, given)
    stored: Mapping[str, Any] = trace.facts.what_ifs or {}  # a later release may know more
    job = WhatIfs(**{name: stored[name] for name in WHAT_IFS if name in stored}).what_ifs
    if given["gpus"] % job.get("tensor_parallel", 1):
        del job["tensor_parallel"]
    asked = job | given
    if "tf32" in asked:
        asked |= {"matmul_tf32": asked["tf32"], "cudnn_tf32": asked["tf32"]}
    if "torch_version" in asked:
        asked["torch_version"] = parse_version(asked["torch_version"])
    options = replace(recorded_options(trace), **asked, asked=frozenset(asked))
    if "optimizer" not in asked and not trace.ran_on_gpu:
        options = replace(options, optimizer=_optimizer(trace, options.has_torch(2, 0)))
    _check_trace(trace, options)
    return options


def job_layout(facts: RunFacts, given: Mapping[str, Any]) -> dict[str, Any]:
    """The job's own GPUs, nodes and strategy, as far as the `given` what-ifs leave them open."""
    layout: dict[str, Any] = {"gpus": 1, "strategy": "ddp"}
    if facts.origin != "imported":  # a profile is one rank's, with its collectives as measured
        layout = {"gpus": facts.world_size or 1, "strategy": facts.strategy or "ddp"}
        if "gpus" not in given and (facts.nodes or 1) > 1:
            layout["nodes"] = facts.nodes
    return {name: value for name, value in layout.items() if name not in given}


def _check_trace(trace: Trace, options: Options) -> None:
    """Refuse a what-if that needs what the trace lacks."""
    recorded = recorded_options(trace)
    changed = [
        name
        for name in WHAT_IFS
        if name in options.asked and getattr(options, name) != getattr(recorded, name)
    ]
    again = "Track the step with OpTrackerCallback or a dry run"
    for name in changed:
        asked = f"{name}={getattr(options, name)}"
        if name in _NEED_DATAFLOW and not all(step.storages for step in trace.records):
            raise OpTrackerError(
                f"{asked} needs the dataflow, which a profiler's trace lacks. {again}."
            )
        needs_more = name in _NEED_EDGES or (name == "accumulation" and recorded.accumulation > 1)
        if needs_more and any(_is_from_first_release(step) for step in trace.records):
            raise OpTrackerError(
                f"{asked} needs more dataflow than optracker 0.1 recorded. {again} again."
            )
    if "accumulation" in changed and all(op.phase != "backward" for op in trace.operations):
        raise OpTrackerError("accumulation needs a training step. For inference, set batch_size.")
    if "batch_size" in changed and recorded.batch_size is None:
        raise OpTrackerError(
            f"The trace does not tell its batch size, so it cannot be changed. {again}."
        )
    if "compile" in changed and not options.compile and ran_compiled(trace):
        raise OpTrackerError(
            f"The step ran compiled, which hides its operators. {again}, uncompiled."
        )


def _is_from_first_release(step: Step) -> bool:
    return step.operations[0].batch is None and any(
        op.phase == "backward" for op in step.operations
    )


def recorded_options(trace: Trace) -> Options:
    """What the recorded operations show, on one GPU."""
    known = trace.derived.get("options")
    if isinstance(known, Options):
        return known
    facts = trace.facts
    operations = [op for step in trace.records for op in step.operations]
    names = called_names(trace)
    version = parse_version(facts.torch_version)
    batches = 1 + max((op.batch or 0 for op in operations), default=0)
    options = trace.derived["options"] = Options(
        precision=_precision(trace),
        matmul_tf32=bool(facts.matmul_tf32),
        cudnn_tf32=facts.cudnn_tf32 is not False,
        torch_version=version,
        batch_size=facts.batch_size or None,
        accumulation=facts.accumulation or batches,
        checkpointing=_checkpointing(trace, {op.module for op in operations if op.recomputed}),
        compile=any(op.compiled for op in operations) or ran_compiled(trace),
        optimizer=_optimizer(trace, version is None or version >= (2, 0)),
        quantize=_quantized(names),
        fp8="tensorwise" if any(name.startswith("aten::_scaled_mm") for name in names) else None,
    )
    return options


def called_names(trace: Trace) -> set[str]:
    """Of the operations, and of all calls below them."""
    if "names" not in trace.derived:
        calls = {id(op.call): op.call for step in trace.records for op in step.operations}.values()
        trace.derived["names"] = {each.name for call in calls for each in call.walk()}
    return cast(set[str], trace.derived["names"])


def ran_compiled(trace: Trace) -> bool:
    ranges = {name for step in trace.records for name, *_ in step.ranges}
    return any(name.startswith(COMPILED_NAMES) for name in called_names(trace) | ranges)


def _checkpointing(trace: Trace, rerun: set[str | None]) -> str:
    """A loss in chunks, or the like, is no checkpointing of the model's blocks."""
    if not rerun:
        return "none"
    block_of = block_finder(trace.parameters)
    has_blocks = any(block_of(parameter.module) for parameter in trace.parameters)
    return "full" if any(map(block_of, rerun)) or not has_blocks else "none"


def _quantized(names: set[str]) -> str | None:
    found = " ".join(name for name in names if name.startswith("bitsandbytes::"))
    return "nf4" if "4bit" in found else "int8" if "int8" in found else None


def _precision(trace: Trace) -> str:
    """What was asked for, unless the step shows that the user's own code chose otherwise."""
    asked = trace.facts.precision
    if asked in PRECISIONS and asked != "32-true":
        return asked
    autocasts = (op.autocast for step in trace.records[:1] for op in step.operations)
    if autocast := next(filter(None, autocasts), None):
        return _BY_DTYPES.get(("float32", autocast), "32-true")
    elements = weight_elements(trace)
    return _BY_DTYPES[max(elements, key=elements.__getitem__, default="float32"), None]


def weight_elements(trace: Trace, *, trainable: bool = False) -> Counter[str]:
    """By float dtype."""
    elements: Counter[str] = Counter()
    for parameter in trace.parameters:
        if (parameter.dtype, None) in _BY_DTYPES and (parameter.trainable or not trainable):
            elements[parameter.dtype] += math.prod(parameter.shape)
    return elements


def _optimizer(trace: Trace, has_foreach: bool) -> str | None:
    """As a GPU would run it."""

    def style(optimizer: Optimizer) -> str:
        if "8bit" in optimizer.name or optimizer.fused:
            return "fused" if optimizer.fused else "8bit"
        is_torchs = optimizer.name.startswith("torch.optim.")
        by_default = has_foreach and is_torchs and not optimizer.name.endswith(_WITHOUT_FOREACH)
        return (
            "foreach" if optimizer.foreach or (by_default and optimizer.foreach is None) else "loop"
        )

    styles = set(map(style, trace.facts.optimizers))
    return "loop" if len(styles) > 1 else next(iter(styles), None)


def parse_version(text: object) -> tuple[int, int] | None:
    match = re.match(r"(\d{1,3})\.(\d{1,3})", text.strip()) if isinstance(text, str) else None
    return (int(match[1]), int(match[2])) if match else None
