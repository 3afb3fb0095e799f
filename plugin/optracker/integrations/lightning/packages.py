"""Lightning comes as two packages with unrelated classes. We serve whichever are installed."""

import contextlib
from functools import cache
from importlib import import_module
from operator import attrgetter
from types import ModuleType
from typing import Any

from optracker.errors import OpTrackerError


@cache
def installed_packages() -> tuple[ModuleType, ...]:
    found = []
    for name in ("lightning.pytorch", "pytorch_lightning"):
        with contextlib.suppress(ImportError):
            found.append(import_module(name))
    if not found:
        raise OpTrackerError('Lightning is not installed. Run "pip install pytorch-lightning".')
    return tuple(found)


def lightning_classes(path: str) -> tuple[Any, ...]:
    """The class at a dotted path, such as "loggers.MLFlowLogger", from each package."""
    return tuple(dict.fromkeys(map(attrgetter(path), installed_packages())))


def package_of(module: object) -> Any:
    """The package whose LightningModule this is, or None."""
    return next((p for p in installed_packages() if isinstance(module, p.LightningModule)), None)
