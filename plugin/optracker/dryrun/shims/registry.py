"""The registry of shims: the functions that adapt a library to a dry run."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from optracker.dryrun.patches import Patches
from optracker.dryrun.state import DryState

Install = Callable[[Any, Patches, DryState], None]


class Shim(NamedTuple):
    install: Install
    is_guard: bool


SHIMS: dict[str, list[Shim]] = defaultdict(list)


def shim(*modules: str, is_guard: bool = False) -> Callable[[Install], Install]:
    """Have the function called with each of these modules that a job imports.

    Args:
        is_guard: Whether the shim prevents harm. The job is then stopped if the library lacks a
            name that the shim patches.
    """

    def register(install: Install) -> Install:
        for module in modules:
            SHIMS[module].append(Shim(install, is_guard))
        return install

    return register
