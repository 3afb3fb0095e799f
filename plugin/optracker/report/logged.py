"""The metrics and tags of a run.

No key depends on the model or on which GPU is the headline, so that runs line up in MLflow's
tables. A figure that is unknown has no key.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence

from optracker.analysis import Assessment, units
from optracker.analysis.assessment import unmodelled_share
from optracker.analysis.breakdown import step_split_ms
from optracker.analysis.planning import Plan
from optracker.devices import Device
from optracker.prediction.host_work import HostWork
from optracker.report import measurements, text, wording
from optracker.report.figures import NONE, as_metrics, figures_of
from optracker.settings import Settings
from optracker.trace import Trace

_KEY_LENGTH = 100
_CONFIG = "config"


def metrics(assessment: Assessment) -> dict[str, float]:
    headline, best = assessment.headline, assessment.best
    step = headline.prediction
    own = as_metrics(figures_of(headline))
    figures: dict[str, float | None] = {f"predicted_{name}": value for name, value in own.items()}
    facts, check = assessment.trace.facts, assessment.self_check
    figures |= {
        "measured_step_ms": assessment.trace.run_time_ms,
        "measured_data_wait_ms": facts.data_wait_ms,
        "measured_host_work_ms": HostWork.of(facts).time_ms if facts.step_parts else None,
        "measured_loader_ms": facts.loader_ms,
        "measured_allocated_gib": _gib(facts.peak_allocated_bytes),
        "self_check_step_ms": check.run_time_ms if check else None,
        "self_check_error": measurements.self_check_error(assessment),
    }
    figures["unmodelled_share"] = unmodelled_share(step)
    figures |= {f"split_ms/{part}": ms for part, ms in step_split_ms(step).items()}
    if best is not None:
        figures |= {"recommended_run_hours": best.hours, "recommended_cost_usd": best.cost_usd}
    for estimate in assessment.estimates:
        gpu = key_part(estimate.prediction.device.name)
        figures |= {
            f"{name}/{gpu}": value for name, value in as_metrics(figures_of(estimate)).items()
        }
    return {
        key: float(value)
        for key, value in figures.items()
        if value is not None and math.isfinite(value)
    }


def largest_batch_metrics(plan: Plan) -> dict[str, float]:
    """`plan` has one row for each GPU, at its largest batch.

    The figures are 0 where none fits, and absent where the fit is unknown.
    """
    figures = {}
    for estimate in plan.estimates:
        gpu = key_part(estimate.prediction.device.name)
        found = (estimate.prediction.options.batch_size, estimate.samples_per_s)
        if estimate.prediction.fits is None:
            continue
        batch_size, samples_per_s = found if estimate.prediction.fits else (0, 0)
        figures[f"largest_batch/{gpu}"] = float(batch_size or 0)
        figures[f"largest_batch_samples_per_s/{gpu}"] = float(samples_per_s or 0)
    return figures


def tags(assessment: Assessment) -> dict[str, str]:
    step, best = assessment.headline.prediction, assessment.best
    return {
        "optracker.device": text.plain(step.device.name),
        "optracker.bound_by": step.bound_by,
        "optracker.recommended": NONE if best is None else text.plain(best.name),
    }


def params(
    settings: Settings, trace: Trace, assessment: Assessment | None, overrides: Sequence[str] = ()
) -> dict[str, str]:
    """The same keys for every run, so that MLflow's tables show only what differs.

    Args:
        overrides: KEY=VALUE, as the user gave them or as `config_entries` does.
    """
    listing = settings.listing
    values = {name: getattr(settings, name) for name in Settings.names()}
    for name in ("enabled", "output_dir", "blacklist"):
        del values[name]
    if assessment is not None:
        values |= wording.predicted_what_ifs(assessment.headline.prediction)
    values |= {
        "device": settings.main_device(trace.facts.gpu),
        "targets": settings.target_devices(),
        "metrics": listing.metrics,
        "blacklist.ops": listing.blacklist_ops,
        "blacklist.modules": listing.blacklist_modules,
    }
    pairs = (override.partition("=") for override in overrides)
    return {
        **{f"optracker/{name}": _shown(value) for name, value in values.items()},
        **{_override_key(key): value for key, _, value in pairs},
    }


def config_entries(config: Mapping[str, object], key: str = _CONFIG) -> Iterator[str]:
    """A job's config as KEY=VALUE, under the keys that a Lightning logger gives it."""
    for name, value in config.items():
        inner = f"{key}/{key_part(str(name))}"
        if isinstance(value, Mapping):
            yield from config_entries(value, inner)
        else:
            yield f"{inner}={value}"


def _override_key(key: str) -> str:
    return key if key.startswith(f"{_CONFIG}/") else f"hydra/{key_part(key.lstrip('+'))}"


def _shown(value: object) -> str:
    if isinstance(value, Device):
        return value.name
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_shown, value))}]"
    return str(value)


def key_part(name: str) -> str:
    """`name` in the characters that MLflow allows on every platform."""
    return re.sub(r"[^\w .-]|^\.|\.$", "_", name[:_KEY_LENGTH])


def _gib(size_bytes: int | None) -> float | None:
    return None if size_bytes is None else size_bytes / units.GIB
