"""Extends a predicted step to the whole run: throughput, hours and cost."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

from optracker.analysis import units
from optracker.analysis.verdict import verdict
from optracker.devices import Device
from optracker.devices.rent import Rent, as_rented, rent
from optracker.prediction import Prediction, predict
from optracker.prediction.growth import validation_batches_per_step
from optracker.prediction.resolving import job_layout
from optracker.prediction.run_length import Batching, RunLength
from optracker.settings import Settings
from optracker.trace import Trace

NOMINAL_STEPS = 10_000
"""A run of unknown length is ranked and shown at this many steps of one GPU."""

_MS_PER_HOUR = 3_600_000
_E = TypeVar("_E", bound="Estimate")


@dataclass(frozen=True, repr=False, eq=False)
class Estimate:
    """The whole run on one choice of GPU, count and precision. Every figure is predicted.

    A figure is None where the batch size, the run's length or the price is unknown.

    Attributes:
        what_if: The keywords with which `predict` made `prediction`.
        rent: What its hardware costs, and on whose word.
    """

    trace: Trace
    prediction: Prediction
    what_if: Mapping[str, Any]
    length: RunLength
    rent: Rent | None

    @classmethod
    def of(cls: type[_E], trace: Trace, device: Device, settings: Settings, **changes: Any) -> _E:
        """`changes` are keywords of `predict`, which beat the settings' own."""
        what_if = settings.what_ifs | changes
        what_if |= job_layout(trace.facts, what_if)
        rented = _rent(device, what_if, settings)
        if rented and rented.instances > 1:
            what_if["nodes"] = rented.instances
        prediction = predict(trace, as_rented(device, rented), **what_if)
        return cls.around(trace, prediction, what_if, settings)

    @classmethod
    def around(
        cls: type[_E],
        trace: Trace,
        prediction: Prediction,
        what_if: Mapping[str, Any],
        settings: Settings,
    ) -> _E:
        """Build the estimate around a prediction that has been made already."""
        length = RunLength.of(trace.facts, settings.total_steps)
        rented = _rent(prediction.device, what_if, settings)
        return cls(trace, prediction.over(length), what_if, length, rented)

    def over(self: _E, length: RunLength) -> _E:
        """This estimate for a run of another length, which decides whether its growth fits."""
        return replace(self, prediction=self.prediction.over(length), length=length)

    @property
    def gpus(self) -> int:
        return self.prediction.options.gpus

    @property
    def price_per_hour(self) -> float | None:
        """US dollars for each GPU in use, which also pays for those of its instance that idle."""
        return None if self.rent is None else self.rent.usd_per_hour / self.gpus

    @property
    def name(self) -> str:
        """The hardware: "L4", "8 x L4" or, for an instance that was named, "2 x g6.48xlarge"."""
        device, rented = self.prediction.device.name, self.rent
        named = rented is not None and rented.instance == device
        count = rented.instances if rented and named else self.gpus
        return device if count == 1 else f"{count} x {device}"

    @property
    def samples_per_s(self) -> float | None:
        """The throughput of all GPUs together."""
        return self._per_s(self.prediction.samples_per_step)

    @property
    def tokens_per_s(self) -> float | None:
        return self._per_s(self.prediction.tokens_per_step)

    def _per_s(self, per_step: float | None) -> float | None:
        step_ms = self.prediction.run_time_ms
        return per_step * 1000 / step_ms if per_step and step_ms else None

    @cached_property
    def validation_ms(self) -> float | None:
        """What validation adds to the run for each step. None if it is left out."""
        batches = validation_batches_per_step(self.trace, self.prediction.options)
        if batches is None or not self.trace.validation:
            return None
        return batches * (self.prediction.validation_batch_ms or 0.0)

    @cached_property
    def occasional_ms(self) -> float:
        """What the costs that come now and then add to the run for each step."""
        job, predicted = Batching.of_job(self.trace.facts), Batching.of(self.prediction.options)
        epochs_ratio = math.prod(predicted) / math.prod(job)  # a larger step makes a shorter epoch
        return sum(
            cost.time_ms / cost.every_steps * (epochs_ratio if cost.follows_epochs else 1)
            for cost in self.trace.facts.occasional_costs or ()
            if cost.every_steps and cost.kind != "unexplained"
        )

    @property
    def once_ms(self) -> float:
        """The costs that have been seen and are not expected again, such as compiling."""
        costs = self.trace.facts.occasional_costs or ()
        return sum(cost.time_ms * cost.occurrences for cost in costs if not cost.every_steps)

    @property
    def mfu(self) -> float | None:
        """Model FLOPs utilisation: the share of the GPU's peak that the model's own FLOPs use."""
        step = self.prediction
        attainable_flops = step.peak_tflops * 1e9 * step.run_time_ms
        return (
            step.model_flops / attainable_flops if attainable_flops and step.model_flops else None
        )

    @property
    def steps(self) -> int | None:
        return None if self._steps is None else math.ceil(self._steps)

    @property
    def _steps(self) -> float | None:
        return self.length.steps_of(math.prod(Batching.of(self.prediction.options)))

    @property
    def hours(self) -> float | None:
        return self.hours_at(self.prediction.run_time_ms)

    @property
    def cost_usd(self) -> float | None:
        return self.cost_usd_at(self.prediction.run_time_ms)

    @cached_property
    def verdict(self) -> str:
        return verdict(self.trace, self.prediction, self.what_if)

    def hours_at(self, step_ms: float) -> float | None:
        """The run's hours at another step time, such as an end of the range, with all costs."""
        if self._steps is None:
            return None
        scale = step_ms / (self.prediction.run_time_ms or 1.0)
        besides_ms = self._steps * ((self.validation_ms or 0.0) + self.occasional_ms) + self.once_ms
        return (self._steps * step_ms + scale * besides_ms) / _MS_PER_HOUR

    def cost_usd_at(self, step_ms: float) -> float | None:
        hours = self.hours_at(step_ms)
        if hours is None or self.price_per_hour is None:
            return None
        return hours * self.gpus * self.price_per_hour

    def with_length(self) -> "Estimate":
        """This estimate, at the nominal length if the run's own is unknown."""
        if self.length.steps is not None:
            return self
        return replace(self, length=self.length._replace(steps=NOMINAL_STEPS))

    def time_and_cost(self) -> str:
        """Such as "3.1 h (2.7-3.6 h) for $2.50"."""
        run, step = self.with_length(), self.prediction
        hours, low, high = (
            run.hours_at(ms) or 0.0 for ms in (step.run_time_ms, step.low_ms, step.high_ms)
        )
        time = f"{units.duration(hours)} ({units.duration_span(low, high)})"
        return time if run.cost_usd is None else f"{time} for {units.dollars(run.cost_usd)}"

    @property
    def fit_remark(self) -> str:
        """What follows its time and cost, unless it is sure to fit."""
        if self.prediction.near_limit:
            return ", may not fit"
        return {True: "", False: ", does not fit", None: ", fit unknown"}[self.prediction.fits]

    def __repr__(self) -> str:
        steps = units.counted(self.with_length().steps or 0, "step")
        precision, fit = self.prediction.options.precision, self.fit_remark
        return f"Estimate({self.name}, {precision}: {steps} in {self.time_and_cost()}{fit})"


def _rent(device: Device, what_if: Mapping[str, Any], settings: Settings) -> Rent | None:
    gpus, nodes = what_if.get("gpus", 1), what_if.get("nodes")
    return rent(device, gpus, nodes, settings.prices, settings.cloud, settings.spot)
