"""What a reader of a prediction should know about the job, beyond what its passes say."""

from collections.abc import Iterator

from optracker.devices import Device, find_device
from optracker.devices.links import Usual, ends
from optracker.devices.torch_builds import build_note
from optracker.prediction.options import Options
from optracker.prediction.passes.offload.feature import has_only_fsdp1, library_of
from optracker.prediction.passes.parallel.layout import recorded_shards
from optracker.prediction.unmodelled import unmodelled_settings
from optracker.trace import RunFacts, Trace


def of_job(trace: Trace, device: Device, options: Options) -> Iterator[str]:
    if settings := unmodelled_settings(trace, options):
        yield f"Not modelled, so the range is much wider: {'; '.join(settings)}."
    if recorded_shards(trace) > 1 and not options.is_sharded:
        yield "The trace was sharded. Its weights count whole here, and its buffers remain."
    yield from _of_links(device, options)
    yield from _of_offload(trace.facts, options)
    traced = find_device(trace.facts.gpu or "")
    has_build = traced is not None and traced.name == device.catalogue_name
    if not has_build and (note := build_note(device, options.torch_version)):
        yield note
    if options.gpus > 1 and not trace.parameters:
        yield "The trace names no parameters, so their communication may be missing."
    if trace.facts.origin == "dry" and trace.facts.data_wait_ms is options.data_wait_ms is None:
        yield "No loader was timed, so the GPU is taken to be always fed. data_wait_ms sets a wait."


def _of_offload(facts: RunFacts, options: Options) -> Iterator[str]:
    if options.offload == "optimizer" and not facts.deepspeed:
        yield (
            "FSDP cannot offload the optimizer alone, so that is predicted as DeepSpeed does it. "
            "DeepSpeed's buckets, 1 to 4 GB by default, count only if the job is traced with it."
        )
    library = library_of(facts, options) if options.offload == "weights" else None
    if library == "fsdp2" and has_only_fsdp1(facts):
        yield (
            "Offload on one GPU is predicted as FSDP2 does it. Lightning's FSDPStrategy frees far "
            'less there, so use Fabric or the strategy "deepspeed_stage_3_offload".'
        )
    is_summed = facts.defers_reduction or options.pipeline_parallel > 1
    if library == "fsdp1" and options.accumulation > 1 and not is_summed:
        yield "Under offload, FSDP1 loses the gradients that it accumulates outside no_sync."


def _of_links(device: Device, options: Options) -> Iterator[str]:
    if options.gpus_per_node > device.gpus_per_node:
        yield (
            f"A node seldom holds more than {device.gpus_per_node} of {device.name}."
            " Set nodes, or communication is predicted too fast."
        )
    inside = device.interconnect_gb_per_s
    if options.gpus_per_node > 1 and isinstance(inside, Usual) and inside.slowest < inside.fastest:
        cause = "These GPUs have no peer-to-peer copies, so their" if inside.through_host else "The"
        yield f"{cause} link is taken to carry {_rate(inside)}. interconnect_gb_per_s sets it."
    if options.nodes > 1:
        yield (
            f"Each node's network is taken to carry {_rate(device.network_gb_per_s)}."
            " network_gb_per_s sets it."
        )


def _rate(gb_per_s: float) -> str:
    slowest, fastest = ends(gb_per_s)
    span = f", and the range covers {slowest:.4g} to {fastest:.4g}" if slowest < fastest else ""
    return f"{gb_per_s:.4g} GB/s{span}"
