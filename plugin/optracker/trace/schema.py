"""Version 1 of the trace file: the type and range of every field. See docs/trace-format.md."""

from typing import get_args

from optracker.trace import limits
from optracker.trace.columns import (
    Added,
    Column,
    Lists,
    Mappings,
    Nullable,
    Number,
    Objects,
    Plain,
    Records,
    Runs,
)
from optracker.trace.facts import Parameter
from optracker.trace.listing import METRICS, Listing
from optracker.trace.steps import Kernel, Operation, Phase, Range, Role, Step, Storage, Wait

TEXT = Plain(str)
FLAG = Plain(bool)
COUNT = Number(int, low=0, high=limits.MAX_INTEGER)
POSITIVE = Number(int, low=1, high=limits.MAX_INTEGER)
_ID = Number(int, low=-limits.MAX_INTEGER, high=limits.MAX_INTEGER)
_TIME = Number(int, float, low=-limits.MAX_TIME, high=limits.MAX_TIME)
DURATION = Number(int, float, low=0, high=limits.MAX_TIME)
FIGURE = Number(int, float, low=0, high=1e100)

LISTING = Objects(
    Listing,
    {
        "metrics": Lists(Plain(str, among=METRICS)),
        "metrics_threshold_ms": FIGURE,
        "blacklist_ops": Lists(TEXT),
        "blacklist_modules": Lists(TEXT),
    },
)
MODULES = Mappings(TEXT)
PARAMETERS = Records(
    Parameter,
    {"name": TEXT, "module": TEXT, "shape": Lists(COUNT), "dtype": TEXT, "trainable": FLAG},
)


def steps(text: Column, call: Column) -> Records:
    """The steps, whose strings and calls refer to the tables of one file."""
    kernel = Records(
        Kernel,
        {
            "name": text,
            "kind": Plain(str, among=("kernel", "copy", "memset")),
            "stream": _ID,
            "start_us": _TIME,
            "duration_us": DURATION,
            "launch_us": Nullable(_TIME),
            "grid": Nullable(Lists(COUNT)),
            "block": Nullable(Lists(COUNT)),
            "registers": Nullable(COUNT),
            "shared_memory_bytes": Nullable(COUNT),
        },
    )
    operation = {
        "call": call,
        "step": COUNT,
        "phase": Plain(str, among=get_args(Phase)),
        "module": Nullable(text),
        "source": Nullable(text),
        "thread": _ID,
        "start_us": _TIME,
        "end_us": _TIME,
        "run_time_ms": Nullable(DURATION),
        "forward": Nullable(COUNT),
        "recomputed": FLAG,
        "autocast": Nullable(text),
        "user_range": Nullable(text),
        "reads": Runs(Nullable(COUNT)),
        "writes": Runs(COUNT),
        "child_spans_us": Runs(_TIME),
        "kernels": Runs(kernel),
        "missing_kernels": COUNT,
        "metrics": Mappings(FIGURE),
        "batch": Added(Nullable(COUNT), None),
        "compiled": Added(FLAG, False),
        "nested_reads": Added(Runs(Nullable(COUNT)), ()),
        "caller": Added(Nullable(text), None),
        "python_lines": Added(Nullable(COUNT), None),
    }
    storage = {
        "size_bytes": COUNT,
        "role": Plain(str, among=get_args(Role)),
        "dtype": Nullable(text),
        "allocated_us": Nullable(_TIME),
        "freed_us": Nullable(_TIME),
        "producer": Nullable(COUNT),
        "parameter": Nullable(COUNT),
        "device": Nullable(text),
        "growth": Added(Nullable(COUNT), None),
    }
    user_range = {"name": text, "thread": _ID, "start_us": _TIME, "end_us": _TIME}
    wait = {"start_us": _TIME, "end_us": _TIME, "stream": Nullable(_ID)}
    return Records(
        Step,
        {
            "index": COUNT,
            "operations": Runs(Records(Operation, operation, limits.MAX_OPERATIONS)),
            "storages": Runs(Records(Storage, storage)),
            "duration_ms": Nullable(DURATION),
            "ranges": Runs(Records(Range, user_range)),
            "waits": Runs(Records(Wait, wait)),
            "orphan_kernels": Runs(kernel),
            "weight": Added(FIGURE, 1.0),
        },
        limits.MAX_STEPS,
    )
