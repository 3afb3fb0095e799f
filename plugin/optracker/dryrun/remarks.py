"""What a dry run's steps show that their prediction leaves out or takes on trust."""

import re
import sys
from collections.abc import Iterator, Sequence
from linecache import getlines
from pathlib import Path

from optracker.dryrun.state import DryState
from optracker.jobs import JobSpec
from optracker.jobs.liger import from_liger
from optracker.jobs.spec import named
from optracker.trace import Operation, Step, tensors_in
from optracker.trace.listing import does_no_work
from optracker.trace.stand_ins import dependent_work

_GPU_ONLY = re.compile(
    r"""(?:(?:import|from) +|["'])(mamba[_-]ssm|causal[_-]conv1d|selective_scan_cuda|fla|natten"""
    r"""|megablocks|grouped_gemm|MultiScaleDeformableAttention)\b[. "'\n]"""
)
_EXCHANGE = re.compile(r"c10d\w*::(all_?to_?all|i?send|i?recv)")
_CROSS_ENTROPY = re.compile(r"aten::(cross_entropy_loss|nll_loss)")
_NOTABLE_BYTES = 2**20
_NOTABLE_HOST_BYTES = 2**24  # a core needs some milliseconds for them
_MOST_LINES = 3


def remarks_on(steps: Sequence[Step]) -> Iterator[str]:
    if lines := [line for step in steps for line in dependent_work(step)]:
        yield (
            "A dry run has no weights, so these lines went on with stand-ins for the values that "
            f"they asked for: {listed(lines)}. The range allows for the work that depends on them."
        )
    collectives = (op for step in steps for op in step.operations if _communicates(op))
    if lines := [op.source or op.name for op in collectives]:
        yield f"The job's own collectives take no time in this prediction: {listed(lines)}."
    if lines := [op.source or op.name for step in steps for op in _heavy_on_host(step)]:
        yield f"The time of work on large tensors on the host is left out: {listed(lines)}."


def missing_kernels(steps: Sequence[Step]) -> Iterator[str]:
    """Name the GPU-only packages that code of the step would use, and that are not installed."""
    sources = {
        op.source for step in steps for op in step.operations if op.source and op.phase == "forward"
    }
    for file in sorted({source.rpartition(":")[0] for source in sources}):
        named = {name.replace("-", "_") for name in _GPU_ONLY.findall("".join(getlines(file)))}
        if missing := sorted(name for name in named if name not in sys.modules):
            names = " and ".join(missing)
            yield f"the kernels of {names} (not installed, so {Path(file).name} fell back)"


def parallel_by_hand(steps: Sequence[Step], dry: DryState) -> Iterator[str]:
    """Name the parallelism that the script's own code carries out. Its trace may be a part."""
    unfollowed = sorted(dry.axes.keys() - dry.followed_axes - {"tensor_parallel"})
    for name in unfollowed:
        yield f"the script's own {named(name, dry.axes[name])} (traced with 1 on that axis)"
    if not unfollowed and dry.world_size > 1 and _has_call(steps, _EXCHANGE):
        yield "the script's own all-to-alls or sends (only its first GPU's part is traced)"
    if dry.spec.what_ifs.get("accumulation", 1) > dry.micro_batches > 1:
        yield "several runs of a pipeline's schedule in a step (predicted as one)"


def liger_in(steps: Sequence[Step], dry: DryState) -> JobSpec:
    """What Liger would have done. That depends on who takes the loss."""
    if dry.liger is None:
        return JobSpec()
    if dry.model_takes_loss or dry.spec.what_ifs.get("fused_kernels"):
        return from_liger(dry.liger, "model")
    return from_liger(dry.liger, "script" if _has_call(steps, _CROSS_ENTROPY) else None)


def _has_call(steps: Sequence[Step], name: re.Pattern[str]) -> bool:
    calls = (call for step in steps for op in step.operations for call in op.call.walk())
    return any(name.match(call.name) for call in calls)


def _communicates(op: Operation) -> bool:
    calls = (call for call in op.call.walk() if "c10d" in call.name)
    return any(t.size_bytes >= _NOTABLE_BYTES for call in calls for t in tensors_in(call.inputs))


def _heavy_on_host(step: Step) -> Iterator[Operation]:
    if not any(each.role == "parameter" and each.device == "cuda" for each in step.storages):
        return  # the whole step is taken to run on the GPU
    for op in step.operations:
        used = [step.storages[at] for at in (*op.reads, *op.writes) if at is not None]
        is_large = sum(storage.size_bytes for storage in used) >= _NOTABLE_HOST_BYTES
        if is_large and all(s.device == "cpu" for s in used) and not does_no_work(op.call):
            yield op


def listed(lines: list[str]) -> str:
    lines = list(dict.fromkeys(lines))
    more = f" and {len(lines) - _MOST_LINES} more" if len(lines) > _MOST_LINES else ""
    return ", ".join(lines[:_MOST_LINES]) + more
