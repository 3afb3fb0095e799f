"""Every private name of another library that we rely on is there, and a missing one is told."""

import ast
import importlib
import pkgutil
import warnings
from contextlib import suppress
from functools import reduce
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader

import optracker
from dry_models import Lit, dry, live
from optracker import OpTrackerWarning
from optracker.capture.live import context
from optracker.dryrun.shims.registry import SHIMS

SOURCE = Path(optracker.__file__).parent

pytestmark = pytest.mark.filterwarnings("ignore:::pytorch_lightning", "ignore:::lightning")


def dotted_names():
    """Every `torch.a._b` in the source."""
    for path in SOURCE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            name = ast.unparse(node) if isinstance(node, ast.Attribute) else ""
            if name.startswith("torch.") and "._" in name and name.replace(".", "").isidentifier():
                yield name


def test_the_names_that_the_source_spells_out():
    for module in pkgutil.walk_packages([str(SOURCE)], "optracker."):
        if not module.name.endswith("__main__"):
            importlib.import_module(module.name)  # and with it, each `from torch._x import _y`
    importlib.import_module("torch._dynamo")
    names = set(dotted_names())

    missing = [
        n
        for n in names
        if reduce(lambda o, a: getattr(o, a, None), n.split(".")[1:], torch) is None
    ]

    assert len(names) > 15
    assert missing == []


def test_the_names_that_a_dry_run_patches_and_a_live_step_watches():
    for library in SHIMS:
        with suppress(ImportError):
            importlib.import_module(library)
    context._check_defined.cache_clear()

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        dry(lambda: nn.Linear(4, 4), 2, 4)
        trace = live(lambda: Lit(nn.Linear(4, 4)), lambda: torch.ones(2, 4))

    assert [str(w.message) for w in caught if w.category is OpTrackerWarning] == []
    assert trace.notes == ()
    assert trace.facts.data_wait_ms is not None


@pytest.mark.parametrize(
    ("make", "names"),
    [
        (pl.strategies.DDPStrategy, "_ddp_comm_hook"),
        (pl.strategies.FSDPStrategy, "_activation_checkpointing_kwargs _precision_plugin"),
        (pl.strategies.ModelParallelStrategy, "_data_parallel_size _tensor_parallel_size"),
        (lambda: iter(DataLoader([1])), "_next_data _index_sampler _num_workers _num_yielded"),
        (lambda: iter(DataLoader([1], num_workers=1)), "_next_data _prefetch_factor"),
        (lambda: torch.distributed.fsdp.wrap.ModuleWrapPolicy([]), "_module_classes _run_policy"),
        (lambda: torch.compile(nn.Linear(1, 1)), "_orig_mod"),
        (lambda: torch.ones(1), "_cdata _is_view"),
    ],
)
def test_the_members_that_we_read(make, names):
    made = make()

    assert [name for name in names.split() if not hasattr(made, name)] == []


def test_a_name_that_has_gone_gives_a_warning(monkeypatch):
    monkeypatch.delattr(importlib.import_module("torch.hub"), "_get_cache_or_reload")

    with pytest.warns(OpTrackerWarning, match="_get_cache_or_reload is gone"):
        dry(lambda: nn.Linear(4, 4), 2, 4)
    with pytest.warns(OpTrackerWarning, match="steps may be misread"):
        context._check_defined("amp/autocast_mode.py", "renamed")
