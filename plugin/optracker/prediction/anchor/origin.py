"""The GPU whose measured kernels a prediction starts from, and whether it can do without them."""

from collections import defaultdict
from typing import NamedTuple

from optracker.devices import Device, find_device
from optracker.devices.unlisted import described_device
from optracker.prediction.anchor.roles import COLLECTIVES, Role, trace_roles
from optracker.trace import Trace
from optracker.trace.caching import computed_once

MOST_UNSEEN = 0.2  # of the kernels' time: with more than this, shapes do not describe a step
_SAME_SMS = 0.1


class Origin(NamedTuple):
    """`is_described`: it is not in the catalogue, and its figures are those of a relative."""

    device: Device
    is_described: bool = False


@computed_once
def has_shapes(trace: Trace) -> bool:
    calls = (c for step in trace.records for op in step.operations for c in op.call.walk())
    return trace.facts.origin != "imported" or any(call.inputs for call in calls)


@computed_once
def has_kernels(trace: Trace) -> bool:
    return any(
        k.duration_us for step in trace.records for op in step.operations for k in op.kernels
    )


@computed_once
def unseen_shares(trace: Trace) -> dict[str, float]:
    """Each operation's share of the measured kernel time that no shapes stand for."""
    if trace.facts.hardware == "cpu":
        return {}
    unseen_us: dict[str, float] = defaultdict(float)
    total_us = 0.0
    for step, roles in zip(trace.records, trace_roles(trace), strict=True):
        for op, own in zip(step.operations, roles, strict=True):
            for kernel, role in zip(op.kernels, own, strict=True):
                total_us += kernel.duration_us * (role not in COLLECTIVES)
                if role is Role.UNSEEN and kernel.duration_us:
                    unseen_us[op.name] += kernel.duration_us
    return {name: us / total_us for name, us in unseen_us.items()}


def find_origin(trace: Trace, target: Device, *, asked: bool) -> Origin | None:
    """The GPU to scale from, or None. A trace that shapes do not describe is anchored unasked."""
    if not trace.ran_on_gpu or not has_kernels(trace):
        return None
    if not asked and has_shapes(trace) and sum(unseen_shares(trace).values()) <= MOST_UNSEEN:
        return None
    name, properties = trace.facts.gpu or "", trace.facts.gpu_properties or {}
    listed = find_device(name)
    is_named = name.casefold() in map(str.casefold, (target.name, *target.aliases))
    if is_named and (not listed or target.calibration):
        return Origin(target)
    # A partition of a GPU may go by the name of the whole.
    if listed and properties.get("numSms", listed.sm_count) > (1 - _SAME_SMS) * listed.sm_count:
        is_calibrated = target.calibration is not None and target.catalogue_name == listed.name
        return Origin(target if is_calibrated else listed)
    described = described_device(name, properties, is_amd=trace.facts.hardware == "rocm")
    return Origin(described, described.extends is not None) if described else None
