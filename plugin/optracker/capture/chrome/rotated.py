"""Steps that begin in the middle of an iteration.

Lightning ends a `ProfilerStep` after `training_step`, so each holds one batch's backward and update
and then the next batch's forward. That is one iteration's work, and is linked as if it were one.
"""

from bisect import bisect_right

from optracker.capture.events import NODE_PREFIX, Event
from optracker.trace import Step
from optracker.trace.stretches import LOADING_RANGE

_NEXT_BATCH = (LOADING_RANGE, "[pl][profile]run_training_batch")


class Rotation:
    """Does nothing for a step whose forward comes first. `events` are sorted by start."""

    def __init__(self, events: list[Event]) -> None:
        self.update_spans: list[tuple[int, int]] = []
        self._links_ns: list[tuple[int, int]] = []
        numbered = [(event.sequence, event) for event in events if event.sequence is not None]
        nodes = [(n, event) for n, event in numbered if event.name.startswith(NODE_PREFIX)]
        if not nodes:
            return
        numbers = [n for n, _ in nodes]
        oldest, newest = min(numbers), max(numbers)
        if any(n <= oldest for n, event in numbered if event.start_ns < nodes[0][1].start_ns):
            return
        # The last call with a sequence number is the one that made its node.
        makers_ns = {n: event.start_ns for n, event in numbered if n > newest}
        offset = min(makers_ns, default=0) - oldest
        links_ns = [
            (e.start_ns, makers_ns[n + offset]) for n, e in nodes if n + offset in makers_ns
        ]
        if 2 * len(links_ns) < len(nodes):
            return
        self._links_ns = links_ns
        # In the first step, the range of the update began before the profiler did.
        begin_ns = nodes[-1][1].end_ns
        later_ns = [
            e.start_ns for e in events if e.start_ns > begin_ns and e.name.startswith(_NEXT_BATCH)
        ]
        self.update_spans = [(begin_ns, later_ns[0])] if later_ns else []

    def link(self, step: Step, zero_ns: int) -> None:
        operations = step.operations
        starts_us = [op.start_us for op in operations]
        first_maker = len(operations)
        for times_ns in self._links_ns:
            node, maker = (bisect_right(starts_us, (ns - zero_ns) / 1e3) - 1 for ns in times_ns)
            if 0 <= node < maker and operations[node].phase == "backward":
                operations[node].forward = maker
                operations[node].place_at(operations[maker])
                first_maker = min(first_maker, maker)
        for op in operations[first_maker:]:
            op.phase = "forward"
