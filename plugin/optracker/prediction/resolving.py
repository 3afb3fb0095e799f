"""Checking the what-ifs of a prediction, and filling the others in from the trace."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from optracker.devices import Device
from optracker.errors import OpTrackerError
from optracker.prediction.feature import TRACK_AGAIN
from optracker.prediction.features import FEATURES
from optracker.prediction.options import Options, parse_version
from optracker.prediction.passes.optimizer import style_on_gpu
from optracker.trace import RunFacts, Trace
from optracker.trace.caching import computed_once
from optracker.what_ifs import MODEL_PARALLEL, WHAT_IFS, WhatIfs, gpus_per_rank


def check_options(device: Device, **what_ifs: Any) -> None:
    """Raise `OpTrackerError` for a what-if that is malformed or that the GPU lacks."""
    asked = WhatIfs(**what_ifs)
    for name in asked.what_ifs:
        FEATURES[name].check_device(asked, device)


def resolve_options(trace: Trace, **what_ifs: Any) -> Options:
    """A what-if that is not given is as the job asks for it, and else as recorded."""
    given = _beyond_traced(trace, WhatIfs(**what_ifs).what_ifs)
    given |= job_layout(trace.facts, given)
    stored: Mapping[str, Any] = trace.facts.what_ifs or {}  # a later release may know more
    job = WhatIfs(**{name: stored[name] for name in WHAT_IFS if name in stored}).what_ifs
    asked = _within_gpus(job, given) | given
    if "tf32" in asked:
        asked |= {"matmul_tf32": asked["tf32"], "cudnn_tf32": asked["tf32"]}
    if trace.facts.deepspeed and "precision" in asked:  # DeepSpeed uses no autocast
        asked["precision"] = asked["precision"].replace("mixed", "true")
    if "torch_version" in asked:
        asked["torch_version"] = parse_version(asked["torch_version"])
    options = replace(recorded_options(trace), **asked, asked=frozenset(asked))
    if "optimizer" not in asked and not trace.ran_on_gpu:
        options = replace(options, optimizer=style_on_gpu(trace, options.has_torch(2, 0)))
    _check_trace(trace, options)
    return options


def _beyond_traced(trace: Trace, given: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out what the operations already show, so that no pass applies it a second time."""
    traced = trace.facts.traced_what_ifs or {}
    for name in traced.keys() & given.keys():
        if given[name] not in (traced[name], getattr(recorded_options(trace), name)):
            raise OpTrackerError(
                f"{name}={given[name]} needs a trace of the plain model, and this one ran with "
                f"{name}={traced[name]}. Track or dry-run the job without that."
            )
    return {name: value for name, value in given.items() if name not in traced}


def _within_gpus(job: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The job's what-ifs, without the parallelism for which the given GPUs leave no room."""
    kept = {name: value for name, value in job.items() if name not in MODEL_PARALLEL}
    for name in (name for name in MODEL_PARALLEL if name in job):
        if given["gpus"] % gpus_per_rank({**kept, name: job[name], **given}) == 0:
            kept[name] = job[name]
    replicas = given["gpus"] // gpus_per_rank({**kept, **given, "context_parallel": 1})
    if replicas % kept.get("expert_parallel", 1):
        del kept["expert_parallel"]
    return kept


def job_layout(facts: RunFacts, given: Mapping[str, Any]) -> dict[str, Any]:
    """The job's own GPUs, nodes and strategy, as far as the `given` what-ifs leave them open."""
    layout: dict[str, Any] = {"gpus": 1, "strategy": "ddp"}
    if facts.origin != "imported":  # a profile is one rank's, with its collectives as measured
        layout = {"gpus": facts.world_size or 1, "strategy": facts.strategy or "ddp"}
        if "gpus" not in given and (facts.nodes or 1) > 1:
            layout["nodes"] = facts.nodes
    return {name: value for name, value in layout.items() if name not in given}


@computed_once
def recorded_options(trace: Trace) -> Options:
    """What the recorded operations show, on one GPU."""
    shown = (feature.recorded(trace) for feature in FEATURES.values())
    traced = trace.facts.traced_what_ifs or {}
    context = int(traced.get("context_parallel", 1))
    return Options(
        **{name: value for fields in shown for name, value in fields.items()},
        traced_parts=gpus_per_rank(traced) // context,
        traced_context=context,
    )


def _check_trace(trace: Trace, options: Options) -> None:
    """Refuse a what-if that needs what the trace lacks."""
    recorded = recorded_options(trace)
    for name, feature in FEATURES.items():
        value = getattr(options, name)
        if name not in options.asked or value == getattr(recorded, name):
            continue
        if feature.needs and not all(step.storages for step in trace.records):
            raise OpTrackerError(
                f"{name}={value} needs the dataflow, which a profiler's trace lacks. {TRACK_AGAIN}."
            )
        if feature.needs == "dataflow" and trace.facts.coarse_dataflow:
            raise OpTrackerError(
                f"{name}={value} needs more dataflow than optracker 0.1 recorded. "
                f"{TRACK_AGAIN} again."
            )
        feature.check_trace(trace, options, recorded)
