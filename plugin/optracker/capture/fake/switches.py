"""The setting of torch's dispatcher that differs while a dry run lasts."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

_RANGE_OPERATORS = ("_record_function_enter_new", "_record_function_exit._RecordFunction")


@contextmanager
def ranges_passing_by() -> Iterator[None]:
    """A `record_function` range that began inside the mode's handler would be lost with it."""
    with torch.library._scoped_library("profiler", "IMPL") as library:
        for name in _RANGE_OPERATORS:
            library.impl(name, torch.library.fallthrough_kernel, "Python")
        yield
