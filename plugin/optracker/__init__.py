"""Track every operator of a training step and predict its time on other GPUs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from optracker.analysis import Finding, diagnose, plan
    from optracker.capture.loading import load_trace
    from optracker.capture.observers import Observer
    from optracker.capture.tracker import OperationTracker
    from optracker.devices import Device, get_device
    from optracker.errors import OpTrackerError, OpTrackerWarning
    from optracker.integrations.lightning.callback import OpTrackerCallback
    from optracker.integrations.lightning.dry_run import dry_run
    from optracker.prediction import Prediction, predict
    from optracker.report.results import compare, summarize
    from optracker.trace import Operation, Trace

__all__ = [
    "Device",
    "Finding",
    "Observer",
    "OpTrackerCallback",
    "OpTrackerError",
    "OpTrackerWarning",
    "Operation",
    "OperationTracker",
    "Prediction",
    "Trace",
    "compare",
    "diagnose",
    "dry_run",
    "get_device",
    "load_trace",
    "plan",
    "predict",
    "summarize",
]

# Exports load on first use, so that reading a trace never pays for importing torch.
_HOMES = {
    "Device": "devices",
    "Finding": "analysis",
    "Observer": "capture.observers",
    "OpTrackerCallback": "integrations.lightning.callback",
    "OpTrackerError": "errors",
    "OpTrackerWarning": "errors",
    "Operation": "trace",
    "OperationTracker": "capture.tracker",
    "Prediction": "prediction",
    "Trace": "trace",
    "compare": "report.results",
    "diagnose": "analysis",
    "dry_run": "integrations.lightning.dry_run",
    "get_device": "devices",
    "load_trace": "capture.loading",
    "plan": "analysis",
    "predict": "prediction",
    "summarize": "report.results",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'optracker' has no attribute {name!r}")
    return getattr(import_module(f"optracker.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
