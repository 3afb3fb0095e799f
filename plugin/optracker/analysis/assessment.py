"""Everything that the reports say about one trace."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from optracker.analysis import units
from optracker.analysis.estimate import Estimate
from optracker.analysis.findings import Diagnosis, Finding
from optracker.analysis.folding import Layer, fold_modules
from optracker.analysis.goal import Goal
from optracker.analysis.measured import Measured, measured
from optracker.analysis.verdict import verdict
from optracker.declarations import takes
from optracker.devices import Device, distinct, find_device
from optracker.errors import OpTrackerError
from optracker.prediction import Prediction, predict
from optracker.prediction.growth import growth_notes
from optracker.prediction.resolving import job_layout
from optracker.settings import Settings
from optracker.trace import Trace
from optracker.what_ifs import WHAT_IFS


@dataclass(frozen=True, repr=False, eq=False)
class Assessment:
    """One trace on several GPUs, with the same what-ifs.

    Attributes:
        estimates: The GPU that the run is about, then the targets.
        unsupported: Why a target could not be predicted, by its name.
        settings: As the user gave them, without the job's own GPUs and strategy.
    """

    trace: Trace
    estimates: tuple[Estimate, ...]
    unsupported: Mapping[str, str]
    goal: Goal
    settings: Settings

    @property
    def headline(self) -> Estimate:
        return self.estimates[0]

    @property
    def predictions(self) -> dict[str, Prediction]:
        return {e.prediction.device.name: e.prediction for e in self.estimates}

    @cached_property
    def measured(self) -> Measured | None:
        return measured(self.trace)

    @cached_property
    def self_check(self) -> Prediction | None:
        """The step on the GPU that ran it, predicted as if from a CPU: a test of the predictor."""
        facts = self.trace.facts
        device = find_device(facts.gpu or "")
        if device is None or facts.origin != "live" or not facts.plain_step_ms:
            return None
        try:
            return predict(self.trace, device, anchor=False)
        except OpTrackerError:
            return None

    @cached_property
    def layers(self) -> dict[str, Layer]:
        return fold_modules(self.trace)

    @cached_property
    def diagnosis(self) -> Diagnosis:
        return Diagnosis(self.headline, self.settings.split_batch)

    @property
    def findings(self) -> list[Finding]:
        """What to fix for the GPU that the run is about, the most valuable first."""
        return self.diagnosis.findings

    @cached_property
    def verdict(self) -> str:
        step, *rivals = self.predictions.values()
        what_if, split_batch = self.headline.what_if, self.settings.split_batch
        return verdict(self.trace, step, what_if, rivals, split_batch=split_batch)

    @cached_property
    def best(self) -> Estimate | None:
        return next((pick for _, pick in self.goal.picks(self.estimates)), None)

    @property
    def recommendation(self) -> str:
        return self.goal.recommendation(self.estimates)

    @property
    def notes(self) -> list[str]:
        """What a reader should know about the trace and the headline prediction."""
        step = self.headline.prediction
        notes = [*growth_notes(step.kept), *filter(None, [unmodelled_note(step)])]
        notes += [*self.trace.notes, *step.notes]
        return list(dict.fromkeys([*notes, *self.goal.notes(self.headline)]))


def assess(trace: Trace, settings: Settings | None = None, *, anchor: bool = True) -> Assessment:
    """Predict `trace` on the settings' device and targets. Only the device's faults are raised."""
    settings = settings or Settings()
    device, *targets = devices_of(trace, settings)
    estimates = [Estimate.of(trace, device, settings, anchor=anchor)]
    unsupported = {}
    for target in targets:
        try:
            estimates.append(Estimate.of(trace, target, settings, anchor=anchor))
        except OpTrackerError as error:
            unsupported[target.name] = str(error)
    return Assessment(trace, tuple(estimates), unsupported, Goal.of(settings), settings)


@takes(WHAT_IFS)
def diagnose(
    trace: Trace, device: str | os.PathLike[str] | Device, **what_ifs: Any
) -> list[Finding]:
    """What to fix in the job of `trace` for `device`, the most valuable first.

    Example:
        >>> for finding in diagnose(trace, "H100", precision="bf16-mixed"):
        ...     print(finding.source, finding.message, finding.saved_ms)

    Args:
        what_ifs: As `predict` takes them.
    """
    step = predict(trace, device, **what_ifs)
    what_ifs = {name: value for name, value in what_ifs.items() if value is not None}
    what_ifs |= job_layout(trace.facts, what_ifs)
    return Diagnosis(Estimate.around(trace, step, what_ifs, Settings())).findings


def devices_of(trace: Trace, settings: Settings) -> list[Device]:
    """The device, then the targets. Rows and MLflow keys go by name, so each name comes once."""
    return distinct((settings.main_device(trace.facts.gpu), *settings.target_devices()))


def unmodelled_share(step: Prediction) -> float:
    return sum(step.unmodelled_ms.values()) / step.device_time_ms if step.device_time_ms else 0.0


def unmodelled_note(step: Prediction) -> str | None:
    if not step.unmodelled_ms:
        return None
    names = sorted(step.unmodelled_ms, key=step.unmodelled_ms.__getitem__, reverse=True)
    how = "scaled from measured kernels" if step.anchored else "estimated from the bytes moved"
    share = units.percent(unmodelled_share(step))
    return f"Unmodelled, {share} of the device time and {how}: {units.listed(names)}."
