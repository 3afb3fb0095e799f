"""The one way into a dry run, for scripts, the configs and Python alike."""

import logging
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any

import torch

from optracker.capture.live.profiler import Profiler, profiler_is_running
from optracker.dryrun.callers import is_own_code
from optracker.dryrun.failures import explanation
from optracker.dryrun.guard.sandbox import sandbox
from optracker.dryrun.patches import Function, Patches
from optracker.dryrun.shims.registry import SHIMS
from optracker.dryrun.state import DryState
from optracker.dryrun.threads import in_dry_run
from optracker.imports import on_import
from optracker.settings import Settings
from optracker.trace import Trace

_LIGHTNING = r"(pytorch_)?lightning(\.|_fabric|$)"


def run_dry(job: Callable[[DryState], Trace], settings: Settings | None = None) -> Trace:
    """Run `job` in the sandbox. It calls the user's code inside `pretending`.

    The job must keep none of the user's objects, since they may write when they are deleted.
    """

    def work() -> Trace:
        dry = DryState(box, settings or Settings())
        try:
            return job(dry)
        finally:  # A library may keep a shim's function, which holds the state and so the model.
            vars(dry).update(vars(DryState(box)))

    _start_torch()
    with sandbox() as box:
        trace = box.run(work)
    return replace(trace, notes=(*box.notes, *trace.notes))


@contextmanager
def pretending(dry: DryState) -> Iterator[None]:
    """Inside it, tensors have no memory, and what the job asks of GPUs is written to `dry`."""
    with Patches() as patches, Patches(are_guards=True) as guards:

        def install(*names: str) -> None:
            for name in names:
                for shim in SHIMS[name]:
                    shim.install(sys.modules[name], guards if shim.is_guard else patches, dry)
            patches.spread_aliases()
            guards.spread_aliases()

        def effects() -> int:
            return patches.calls + guards.calls + dry.mode.calls + dry.sandbox.overlay.changes

        _forget_misled_modules(patches, effects)
        _quieten(patches)
        try:
            with on_import(SHIMS, install), dry.mode:
                yield
        except Exception as error:
            if (ours := dry.sandbox.explanation(error) or explanation(error)) is None:
                raise
            raise ours from None


@cache
def _start_torch() -> None:
    """Two parts of torch start on first use, which must not be on a thread of the sandbox.

    Autograd starts a thread for each GPU, and the profiler wants the thread that imported torch.
    """
    if not profiler_is_running():
        profiler = Profiler(gpu=False, memory=False)
        profiler.start()
        profiler.stop()
    with torch.inference_mode(False), torch.enable_grad():
        torch.ones((), device="cpu", requires_grad=True).clone().backward()


def _forget_misled_modules(patches: Patches, effects: Callable[[], int]) -> None:
    """A module of the user's that asked for the GPU as it was imported would keep our answer.

    So would any that imported it. They are all dropped, and the next import of each is a real one.
    """
    imported: list[str] = []
    misled: list[str] = []

    @patches.wrap(SourceFileLoader, "exec_module")
    def _(original: Function, loader: Any, module: ModuleType) -> None:
        patches.calls -= 1  # an import alone misleads nobody
        before = effects()
        original(loader, module)
        if is_own_code(loader.path):
            imported.append(loader.name)
            if effects() != before:
                misled.append(loader.name)

    @patches.callback
    def _() -> None:
        for name in imported if misled else ():
            package, _, attribute = name.rpartition(".")
            module = sys.modules.pop(name, None)
            if module is not None and getattr(sys.modules.get(package), attribute, None) is module:
                delattr(sys.modules[package], attribute)


class _OnDryThreads(type):
    def __subclasscheck__(cls, subclass: type) -> bool:
        return in_dry_run()


class _DryRunWarning(Warning, metaclass=_OnDryThreads):
    """A category that matches every warning on a dry run's threads, and no other."""


def _quieten(patches: Patches) -> None:
    """Lightning's remarks are about the CPU that we give it, and torch's about unused workers."""
    warnings.filterwarnings("ignore", category=_DryRunWarning, module=_LIGHTNING)
    warnings.filterwarnings("ignore", "This DataLoader will create", _DryRunWarning)

    def is_shown(record: logging.LogRecord) -> bool:
        return record.levelno > logging.INFO or not in_dry_run()

    for package in ("lightning.pytorch", "pytorch_lightning"):
        remarks = logging.getLogger(f"{package}.utilities.rank_zero")
        remarks.addFilter(is_shown)
        patches.callback(remarks.removeFilter, is_shown)

    @patches.callback
    def _() -> None:
        filters: Any = warnings.filters
        filters[:] = [each for each in filters if each[2] is not _DryRunWarning]
