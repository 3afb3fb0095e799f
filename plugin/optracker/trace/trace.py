"""The trace: the only link between capture and everything after it."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, fields
from functools import cached_property

from optracker.trace.contents import Contents
from optracker.trace.file import read_contents, write_contents
from optracker.trace.frames import OperationList
from optracker.trace.steps import Operation


@dataclass(frozen=True, repr=False)
class Trace(Contents):
    """The operations of one or more training steps, and the facts of their run."""

    @property
    def steps(self) -> list[int]:
        """The numbers of the tracked steps."""
        return [step.index for step in self.records]

    @cached_property
    def operations(self) -> OperationList[Operation]:
        """The operations of all steps, less the blacklisted ones."""
        every = (op for step in self.records for op in step.operations)
        return OperationList(op for op in every if not self.listing.hides(op))

    @cached_property
    def step_weights(self) -> dict[int, float]:
        """The part of the run that each step stands for, by its number."""
        total = sum(step.weight for step in self.records)
        even = 1 / max(len(self.records), 1)
        return {step.index: step.weight / total if total else even for step in self.records}

    @property
    def run_time_ms(self) -> float | None:
        """The measured step: a plain one if any was timed, else the tracked ones' mean."""
        if self.facts.origin == "dry":
            return None
        if self.facts.plain_step_ms is not None:
            return self.facts.plain_step_ms
        timed = [(s.duration_ms, s.weight) for s in self.records if s.duration_ms is not None]
        total = sum(weight for _, weight in timed)
        return sum(ms * weight for ms, weight in timed) / total if total else None

    @property
    def ran_on_gpu(self) -> bool:
        return self.facts.hardware in ("cuda", "rocm")

    @cached_property
    def tells_devices(self) -> bool:
        """Whether its tensors tell the GPU from the host. Otherwise all count as the GPU's."""
        storages = (storage for step in self.records[:1] for storage in step.storages)
        return self.ran_on_gpu or any(
            s.role == "parameter" and s.device == "cuda" for s in storages
        )

    def __getstate__(self) -> dict[str, object]:
        """A copy or a pickle leaves out what was computed from the trace and cached on it."""
        return {each.name: getattr(self, each.name) for each in fields(self)}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the trace as one compressed JSON file, which `load_trace` reads."""
        write_contents(self, path)

    def __repr__(self) -> str:
        facts = self.facts
        lines = [
            f"Trace of {facts.model or 'a model'} ({facts.origin})",
            f"  {len(self.operations):,} operations in {len(self.records)} step(s)",
        ]
        if self.run_time_ms is not None:
            lines.append(
                f"  measured step: {self.run_time_ms:.2f} ms on {facts.gpu or facts.hardware}"
            )
        return "\n".join(lines)


def read_trace(chunks: Iterable[bytes]) -> Trace:
    """The trace in an unpacked file. Raises `BadTrace`."""
    return Trace(**vars(read_contents(chunks)))
