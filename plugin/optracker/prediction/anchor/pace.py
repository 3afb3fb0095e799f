"""Undoing the profiler's slowdown, so that a step's replay on its own GPU gives the plain step."""

from collections.abc import Callable, Sequence

from optracker.prediction.anchor.timeline import Pace, Timeline
from optracker.prediction.data import loading
from optracker.prediction.host_work import HostWork
from optracker.trace import Trace

_USUAL_HOST = 0.5  # the profiler about doubles the host's work: see docs/overhead.md
_HIDDEN = 0.02
_STARVED = 0.1


def find_pace(trace: Trace, timelines: Sequence[Timeline]) -> Pace:
    plain_ms = trace.facts.plain_step_ms
    if not plain_ms:
        return Pace()
    measured_ms = [
        [kernel.duration_us / 1e3 for op in step.operations for kernel in op.kernels]
        for step in trace.records
    ]

    wait_ms, workers_ms, _ = loading(trace.facts, None)
    work = HostWork.of(trace.facts)
    weights = [step.weight for step in trace.records]
    weights = weights if any(weights) else [1.0] * len(weights)

    def step_ms(pace: Pace, work: HostWork = work) -> float:
        return sum(
            weight
            * work.step_ms(line.replay(line.tasks(ms, {}, pace), line.transfers(ms)), wait_ms)
            for line, ms, weight in zip(timelines, measured_ms, weights, strict=True)
        ) / sum(weights)

    if workers_ms > (1 - _STARVED) * plain_ms:
        # The plain step was the loader's, and says only that the host was no slower.
        return Pace(_solve(lambda host: step_ms(Pace(host)), plain_ms, 0.05, _USUAL_HOST))
    # The host's work may be most of the step, so what shows is judged by the rest.
    if step_ms(Pace()) - step_ms(Pace(_USUAL_HOST)) > _HIDDEN * step_ms(Pace(), HostWork()):
        # Below some pace the kernels hide the host, and the plain step says no more about it.
        goal_ms = max(plain_ms, step_ms(Pace(0.05)) + _HIDDEN / 4 * step_ms(Pace(0.05), HostWork()))
        return Pace(_solve(lambda host: step_ms(Pace(host)), goal_ms, 0.05, 10.0))
    # The kernels hide the host already. Stretching it until it showed would make the host the
    # limit of every faster GPU, on no evidence but noise.
    return Pace(_USUAL_HOST, _solve(lambda d: step_ms(Pace(_USUAL_HOST, d)), plain_ms, 1.0, 10.0))


def _solve(rising: Callable[[float], float], goal: float, low: float, high: float) -> float:
    for _ in range(13):
        middle = (low * high) ** 0.5
        low, high = (middle, high) if rising(middle) <= goal else (low, middle)
    return low
