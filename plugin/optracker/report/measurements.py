"""What was measured, in words and cells."""

from collections import defaultdict

from optracker.analysis import Assessment, units
from optracker.analysis.measured import AchievedRate, Measured
from optracker.report import ranks, step_parts, wording
from optracker.report.figures import NONE
from optracker.trace import Trace

ACHIEVED_HEADER = ("measured operator", "ms", "compute", "of peak", "memory", "of peak")


def sentences(trace: Trace, on_gpu: Measured | None) -> list[str]:
    if trace.run_time_ms is None:
        return [f"Measured: nothing{', this is a dry run' if trace.facts.origin == 'dry' else ''}."]
    profiled = ", under the profiler" if trace.facts.plain_step_ms is None else ""
    step_ms = units.figure(trace.run_time_ms)
    found = [f"Measured on {wording.hardware(trace)}: {step_ms} ms per step{profiled}."]
    found += step_parts.sentences(trace)
    if on_gpu is not None:
        busy, idle = units.figure(on_gpu.busy_ms), units.figure(on_gpu.idle_ms)
        found.append(f"The GPU was busy for {busy} ms and idle for {idle} ms.")
    if peak_bytes := trace.facts.peak_allocated_bytes:
        found.append(f"Its allocator's peak was {units.gib(peak_bytes)} GiB.")
    is_in_split = trace.facts.step_parts and not trace.facts.loader_workers
    found += filter(None, [None if is_in_split else loader(trace), mix(trace)])
    return [*found, *ranks.sentences(trace)]


def loader(trace: Trace) -> str | None:
    facts = trace.facts
    if not facts.data_wait_ms and not facts.loader_workers:
        return None
    where = "" if facts.origin == "imported" else " on this machine"
    wait = f"The loader takes {units.figure(facts.data_wait_ms or 0, 2)} ms of a step{where}"
    if not facts.loader_workers:
        return f"{wait}."
    least, most = (units.figure(ms or 0, 2) for ms in (facts.loader_ms, facts.loader_slowest_ms))
    need = most if least == most else f"{least} to {most}" if facts.loader_ms else f"up to {most}"
    if facts.loader_slowest_ms is None:
        need = f"at least {least}"
    workers = units.counted(facts.loader_workers, "worker")
    return f"{wait}, and with {workers} it needs {need} ms to make a step's batches."


def mix(trace: Trace) -> str | None:
    seen = trace.facts.batches_seen
    # A dry run counts its batches even if all are equal. If they differ, it tracks two sizes.
    if not seen or (trace.facts.origin == "dry" and len(mix_rows(trace)) < 2):
        return None
    return (
        f"Batches vary in size: times are for the mix of the {seen:,} that were seen, from "
        f"{units.counted(len(trace.records), 'tracked step')}, and memory is for the largest."
    )


def mix_rows(trace: Trace) -> list[tuple[str, str]]:
    """The size of each tracked step's inputs, with the share of the run that has that size."""
    sizes: dict[int, float] = defaultdict(float)
    for step in trace.records:
        input_bytes = sum(each.size_bytes for each in step.storages if each.role == "input")
        sizes[input_bytes] += trace.step_weights[step.index]
    return [
        (f"{units.figure(size / 2**10)} KiB", units.percent(share))
        for size, share in sorted(sizes.items())
    ]


def self_check_error(assessment: Assessment) -> float | None:
    """0.1 is a prediction that is 10% longer than the measured step."""
    check, measured_ms = assessment.self_check, assessment.trace.run_time_ms
    return check.run_time_ms / measured_ms - 1 if check and measured_ms else None


def self_check(assessment: Assessment) -> str | None:
    check, error = assessment.self_check, self_check_error(assessment)
    if check is None or error is None:
        return None
    memory = f" and {units.gib(check.memory.allocated_bytes)} GiB" if check.memory else ""
    return (
        f"Without these timings we would have predicted {units.figure(check.run_time_ms)} ms "
        f"({error:+.0%}){memory} for this GPU."
    )


def achieved_rows(on_gpu: Measured | None) -> list[tuple[str, ...]]:
    """The achieved rates of the operators above the threshold, slowest first."""
    rates = () if on_gpu is None else on_gpu.rates
    return [_row(rate) for rate in rates if rate.flops_per_s or rate.bytes_per_s]


def _row(rate: AchievedRate) -> tuple[str, ...]:
    def share(value: float | None) -> str:
        return units.percent(value) if value else NONE

    return (
        rate.name,
        units.figure(rate.run_time_ms),
        units.rate(rate.flops_per_s, "FLOP") if rate.flops_per_s else NONE,
        share(rate.share_of_peak_flops),
        units.rate(rate.bytes_per_s, "B") if rate.bytes_per_s else NONE,
        share(rate.share_of_peak_bandwidth),
    )
