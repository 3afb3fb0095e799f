"""The highest memory of a prediction, over its steps, its validation and its pipeline's stages."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from optracker.devices import Device, find_device
from optracker.prediction.anchor.scaling import changes_nothing
from optracker.prediction.growth import Kept
from optracker.prediction.libraries import libraries_of
from optracker.prediction.memory import Memory
from optracker.prediction.options import Options
from optracker.prediction.simulate.memory import measured_memory, peak_memory
from optracker.prediction.simulate.modelled import TimedStep
from optracker.prediction.simulate.stage_memory import fullest_memory
from optracker.prediction.stages import PipelinedStep, pipeline_of, receive_buffer_bytes
from optracker.trace import Trace


@dataclass(frozen=True)
class Peaks:
    """Counts memory on demand, since a search rejects most recipes by their time."""

    trace: Trace
    gpu: Device
    options: Options
    steps: list[TimedStep]
    time_validation: Callable[[], list[TimedStep]]
    kept: tuple[Kept, ...]
    _fullest: dict[int, Memory] = field(default_factory=dict)

    def memory(self) -> Memory | None:
        memory = self._highest()
        return memory.after_run_in(self.gpu.memory_gib * 2**30) if memory and self._ran else memory

    @property
    def _ran(self) -> bool:
        """Whether the trace is of this very job, on this kind of GPU."""
        facts, options = self.trace.facts, self.options
        own = find_device(facts.gpu) if facts.gpu and self.trace.ran_on_gpu else None
        if own is None or own.name != self.gpu.catalogue_name:
            return False
        is_alike = options.gpus == (facts.world_size or 1)
        is_alike &= options.gpus == 1 or options.strategy == facts.strategy
        has_room = own.memory_gib <= self.gpu.memory_gib
        return is_alike and has_room and changes_nothing(self.trace, options)

    def _highest(self) -> Memory | None:
        facts, steps, validation = self.trace.facts, self.steps, self.time_validation()
        has_dataflow = all(step.graph.has_dataflow for step in (*steps, *validation))
        if has_dataflow and facts.graphed_reserved_bytes is None:
            held = [each.holder(None) for each in self.kept if each.recorded.in_validation]
            peaks = [self._peak(*each) for each in enumerate(steps)]
            for each in enumerate(validation, len(steps)):
                peaks.append(self._peak(*each).holding(held))
                peaks[-1].in_validation = True
            return max(peaks, key=sum)
        if facts.peak_allocated_bytes is None or not changes_nothing(self.trace, self.options):
            return None
        peak_bytes, graph = facts.peak_allocated_bytes, steps[0].graph
        return measured_memory(peak_bytes, graph, self.gpu, self.options.gpus)

    def doubts(self) -> Iterator[str]:
        """Name a pipeline's receive buffers, if the GPU has no room for them."""
        if isinstance(step := self.steps[0], PipelinedStep):
            size_bytes = receive_buffer_bytes(step.pipeline, self.trace.facts)
            memory = self.memory() if size_bytes else None
            if memory and 0 <= self.gpu.memory_gib * 2**30 - memory.peak_bytes < size_bytes:
                yield "the receive buffers of torch's pipelining"

    def _peak(self, number: int, step: TimedStep) -> Memory:
        trace, gpu, options = self.trace, self.gpu, self.options
        if options.pipeline_parallel == 1:
            return peak_memory(step.graph, gpu, options.gpus)
        if number not in self._fullest:
            if isinstance(step, PipelinedStep):
                cut = step.pipeline
            else:
                cut = pipeline_of(trace, number, options, libraries_of(trace, gpu, options))
            self._fullest[number] = fullest_memory(cut.stages, cut.schedule, gpu, options.gpus)
        return self._fullest[number]
