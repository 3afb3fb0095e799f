"""The loader's part in a step: it carries over from the traced machine."""

from dataclasses import replace
from typing import NamedTuple

from optracker.devices import Device
from optracker.devices.machines import instance_with_vcpus
from optracker.prediction.feature import Feature, Rewrite
from optracker.prediction.graph import Draft, Graph
from optracker.prediction.options import Options
from optracker.trace import RunFacts

# A loader within this of the step is not worth a note.
_NOTABLE = 1.05


class DataWait(Feature):
    """The replay takes the wait for data as an argument. Only the batch's copy needs a pass."""

    name = "data_wait_ms"

    def apply(self, step: Rewrite) -> None:
        if step.graph.facts.loader_pins_memory is False:
            step.apply(_from_pageable_memory)

    def phrase(self, options: Options) -> str | None:
        wait_ms = options.data_wait_ms
        return None if wait_ms is None else f"{wait_ms:,g} ms of waiting for data"


def uploaded(graph: Graph) -> list[int]:
    """The positions of the nodes that copy the batch to the GPU."""
    return [
        at
        for at, node in enumerate(graph.nodes)
        if any(work.kind == "transfer" for work in node.action.works)
        and any(graph.values[value].role == "input" for value in node.reads + node.writes)
    ]


def _from_pageable_memory(graph: Graph) -> Graph:
    draft = Draft(graph)
    for at in uploaded(graph):
        node = graph.nodes[at]
        works = (
            work._replace(kind="transfer_pageable") if work.kind == "transfer" else work
            for work in node.action.works
        )
        draft.nodes[at] = node.doing(replace(node.action, works=tuple(works)))
    return draft.finish()


class Loading(NamedTuple):
    """A step takes `max(its replay with wait_ms on the host, workers_ms)`.

    Attributes:
        wait_ms: What the training loop itself spends in the loader.
        workers_ms: What the loader's workers need for a step's batches. No GPU steps faster.
        slowest_ms: The most that they may need, which the range must reach.
    """

    wait_ms: float = 0.0
    workers_ms: float = 0.0
    slowest_ms: float = 0.0

    def crowded(self, slowdown: float) -> "Loading":
        return Loading(self.wait_ms, self.workers_ms * slowdown, self.slowest_ms * slowdown)

    def notes(self, step_ms: float) -> list[str]:
        """The notes on the loader, for a step of `step_ms` that includes the loader's part."""
        if self.slowest_ms <= step_ms * _NOTABLE:
            return []
        return [
            f"The loader must feed {1000 / step_ms:,.1f} steps a second. Training here was too "
            f"slow to show that it can feed more than {1000 / self.slowest_ms:,.1f}, so the range "
            "reaches that rate. Set data_wait_ms=0 if the loader will keep up."
        ]


def loading(facts: RunFacts, data_wait_ms: float | None, samples_ratio: float = 1.0) -> Loading:
    """The loader's times for the predicted step.

    Args:
        data_wait_ms: The what-if, which replaces all that was measured.
        samples_ratio: A rank's samples in the predicted step, over those in a recorded one.
    """
    if data_wait_ms is not None:
        return Loading(data_wait_ms)
    workers_ms = facts.loader_ms or 0.0
    measured = facts.data_wait_ms or 0.0, workers_ms, max(facts.loader_slowest_ms or 0, workers_ms)
    return Loading(*(ms * samples_ratio for ms in measured))


class Crowding(NamedTuple):
    """The loader's workers on one node, where each GPU's process starts its own."""

    workers: int
    device: Device

    @property
    def slowdown(self) -> float:
        """Workers beyond the node's vCPUs take turns on them."""
        return max(self.workers / self.device.vcpus, 1.0) if self.device.vcpus else 1.0

    def notes(self) -> list[str]:
        if self.slowdown == 1:
            return []
        roomier = instance_with_vcpus(self.device, self.workers)
        return [
            f"The loader's {self.workers} workers share the {self.device.vcpus} vCPUs of "
            f"{self.device.instance or self.device.name}, so it takes {self.slowdown:.3g} times as "
            f"long.{f' {roomier} has a vCPU for each.' if roomier else ''}"
        ]
