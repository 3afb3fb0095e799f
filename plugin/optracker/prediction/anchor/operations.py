"""The time on the target of each measured kernel, operation by operation."""

from collections.abc import Collection
from dataclasses import dataclass
from statistics import median

from optracker.devices import Device
from optracker.prediction.anchor.names import is_product
from optracker.prediction.anchor.roles import COLLECTIVES, Role
from optracker.prediction.anchor.waves import scale_by_waves
from optracker.prediction.simulate.modelled import KernelTime
from optracker.prediction.simulate.replay import Task
from optracker.prediction.timing.hardware import is_amd
from optracker.trace import Kernel, Operation, Step

_UNRESOLVED_MS = 0.01  # a kernel this short can show as zero on a clock of whole microseconds
# Across vendors, a kernel this long keeps half of its measured distance from the model. A shorter
# one says more about the origin's library than about the work.
_HALF_TRUST_MS = 0.05


@dataclass(frozen=True)
class Change:
    """Scales the measured step's operations to the step that is asked for.

    Attributes:
        dtype: The format of the measured step's products.
        same_work: Whether no what-if changes what each GPU does.
        samples_ratio: A step's samples, over those that were measured.
        replaced: The collectives that modelled ones stand in for.
    """

    origin: Device
    target: Device
    dtype: str
    same_work: bool
    samples_ratio: float
    replaced: Collection[Role]


class Scaler:
    """Goes through the operations of one step in order.

    Attributes:
        kernels_ms: The time of each of their kernels on the target.
        added: By operation, work that was not measured: that of a what-if, or of a lost kernel.
        by_waves_ms, filled_ms, collectives_ms: As in `Anchored`.
    """

    def __init__(self, step: Step, roles: list[list[Role]], change: Change) -> None:
        self.kernels_ms: list[float] = []
        self.added: dict[int, Task] = {}
        self.by_waves_ms = self.filled_ms = self.collectives_ms = 0.0
        self._step, self._roles, self._change = step, roles, change
        self._crosses_vendors = is_amd(change.origin) != is_amd(change.target)
        durations_us = [kernel.duration_us for op in step.operations for kernel in op.kernels]
        self._usual_kernel_ms = median(durations_us or [0.0]) / 1e3
        self._coarse_clock = all(duration_us % 1 == 0 for duration_us in durations_us)

    def scale(self, position: int, old: KernelTime, new: KernelTime, syncs: bool) -> KernelTime:
        """`old` and `new` are the model's, for the origin as recorded and for the target."""
        op, change = self._step.operations[position], self._change
        old_ms, new_ms = _ruled_ms(old), _ruled_ms(new)
        ratio = self._ratio(op, self._roles[position], old_ms, new_ms)
        growth = 1.0 if op.phase == "optimizer" else change.samples_ratio
        device_ms = compute_ms = by_waves_ms = 0.0
        compute_share = min(new.compute_ms / new_ms, 1) if new_ms else 0.0
        for kernel, role in zip(op.kernels, self._roles[position], strict=True):
            ms = kernel.duration_us / 1e3
            if role in COLLECTIVES:
                ms *= role not in change.replaced
                self.collectives_ms += ms
            elif role is Role.HOST_COPY:  # the link's time, not the GPU's
                ms *= growth
            elif role is Role.RULED and ratio is not None:
                ms *= ratio
                compute_ms += compute_share * ms
            else:
                ms *= growth * self._by_waves(kernel)
                by_waves_ms += ms
                compute_ms += ms * is_product(kernel)
            self.kernels_ms.append(ms)
            device_ms += ms

        filled_ms = self._lost_ms(op, old_ms or None) * (growth if ratio is None else ratio)
        added_ms = filled_ms + (0.0 if old_ms else new_ms)
        added_sync = new.task.syncs and not old.task.syncs
        if added_ms or added_sync or new.task.host_ms != old.task.host_ms:
            self.added[position] = Task(new.task.host_ms - old.task.host_ms, added_ms, added_sync)
        self.filled_ms += filled_ms
        self.by_waves_ms += by_waves_ms

        task = Task(new.task.host_ms, device_ms + added_ms, syncs or added_sync)
        if not task.device_ms:
            return KernelTime(task)
        return new._replace(
            task=task,
            compute_ms=compute_ms + compute_share * added_ms,
            unmodelled_ms=by_waves_ms,
            # The model's ratio is as unsure as the less sure of its two times.
            spread_ms=task.device_ms * max(old.spread, new.spread),
            launches=max(len(op.kernels) + new.launches - old.launches, 1),
        )

    def _ratio(
        self, op: Operation, roles: list[Role], old_ms: float, new_ms: float
    ) -> float | None:
        """New over old time for the kernels that cost rules explain, or None without such rules."""
        if not old_ms:
            return None
        ruled = [k for k, role in zip(op.kernels, roles, strict=True) if role is Role.RULED]
        measured_ms = sum(kernel.duration_us for kernel in ruled) / 1e3
        if not self._crosses_vendors or not measured_ms or op.missing_kernels:
            return new_ms / old_ms
        each_ms = measured_ms / max(sum(kernel.kind == "kernel" for kernel in ruled), 1)
        trust = each_ms / (each_ms + _HALF_TRUST_MS)
        by_model = float(new_ms / measured_ms * (measured_ms / old_ms) ** trust)
        if not self._change.same_work:  # waves know nothing of a what-if
            return by_model
        # The model, too, is least sure of short kernels. Their waves are a second opinion.
        by_waves = sum(k.duration_us * self._by_waves(k) for k in ruled) / 1e3 / measured_ms
        return float(by_model * (by_waves / by_model) ** ((1 - trust) / 2)) if by_model else 0.0

    def _by_waves(self, kernel: Kernel) -> float:
        return scale_by_waves(kernel, self._change.origin, self._change.target, self._change.dtype)

    def _lost_ms(self, op: Operation, modelled_ms: float | None) -> float:
        """The origin's time for launched kernels that have no event, or one of no length."""
        if not op.missing_kernels:
            return 0.0
        timed = sum(kernel.kind == "kernel" and kernel.duration_us > 0 for kernel in op.kernels)
        each_ms = self._usual_kernel_ms
        if modelled_ms is not None:
            each_ms = modelled_ms / (timed + op.missing_kernels)
        lost = op.missing_kernels
        if self._coarse_clock and (modelled_ms is None or each_ms < _UNRESOLVED_MS):
            lost -= sum(kernel.kind == "kernel" and not kernel.duration_us for kernel in op.kernels)
        return max(lost, 0) * each_ms


def _ruled_ms(timed: KernelTime) -> float:
    ms = timed.task.device_ms - timed.unmodelled_ms
    return ms if ms > 1e-9 * timed.task.device_ms else 0.0
