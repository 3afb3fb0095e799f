"""The time of a mean step, as it is and under other hosts, links and obstacles."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from optracker.devices import Device
from optracker.devices.machines import link_ends
from optracker.prediction.data import Loading
from optracker.prediction.host_work import HostWork
from optracker.prediction.result import Obstacle
from optracker.prediction.simulate.modelled import TimedStep
from optracker.prediction.simulate.replay import Task
from optracker.prediction.simulate.totals import weighted_mean


@dataclass(frozen=True)
class StepTime:
    """The tracked steps on one machine, with the host's work and the loader beside them."""

    steps: Sequence[TimedStep]
    work: HostWork
    loading: Loading

    def ms(
        self,
        without: Obstacle | None = None,
        host_slowdown: float = 1,
        work: HostWork | None = None,
    ) -> float:
        work = HostWork() if without == "host_work" else work or self.work
        wait_ms, workers_ms = (0.0, 0.0) if without == "data" else self.loading[:2]
        replays = [step.replay for step in self.steps]
        if without == "syncs":
            replays = [each.changed(lambda task: task._replace(syncs=False)) for each in replays]
        elif without == "host":
            replays = [each.changed(lambda task: Task(0.0, task.device_ms)) for each in replays]
        elif host_slowdown != 1:
            slowed = partial(_with_slower_host, slowdown=host_slowdown)
            replays = [each.changed(slowed) for each in replays]
        times_ms = [work.step_ms(each, wait_ms, without != "communication") for each in replays]
        return max(weighted_mean(self.steps, times_ms), workers_ms)

    def by_links_ms(self, machine: Device) -> Iterator[float]:
        """The step on the slowest and on the fastest links that the machine may have."""
        wait_ms, workers_ms, _ = self.loading
        for end in link_ends(machine):
            if end != machine:
                replays = (step.replay.on_links_of(end) for step in self.steps)
                times_ms = [self.work.step_ms(replay, wait_ms) for replay in replays]
                yield max(weighted_mean(self.steps, times_ms), workers_ms)

    def by_host_work_ms(self, spread: float) -> tuple[float, float]:
        """The step with the least host work on a fast host, and with the most on a slow one."""
        work, ratio = self.work, math.exp(spread)
        ends_ms = work.least_ms / ratio, work.most_ms * ratio
        least_ms, most_ms = (self.ms(work=work._replace(time_ms=ms)) for ms in ends_ms)
        return least_ms, most_ms


def _with_slower_host(task: Task, slowdown: float) -> Task:
    return Task(task.host_ms * slowdown, *task[1:])
