import os
import runpy
from pathlib import Path

import pytest
from hypothesis import settings

from optracker.integrations.scripts import factory
from optracker.prediction.feature import Rewrite
from optracker.prediction.graph import Graph
from optracker.trace.caching import computed_once

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")

ROOT = Path(__file__).resolve().parents[1]

QUICK_START = ROOT / "tests" / "quick_start"
runpy.run_path(str(QUICK_START / "sitecustomize.py"))
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, (str(QUICK_START), os.environ.get("PYTHONPATH")))
)


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    """Each test runs in an empty folder, without the developer's settings."""
    monkeypatch.chdir(tmp_path)
    ours = ("OPTRACKER_OVERRIDES", "OPTRACKER_ACCELERATE_CONFIG", "ACCELERATE_MIXED_PRECISION")
    for name in (*ours, factory.RUN_VARIABLE, "MLFLOW_TRACKING_URI", "MLFLOW_RUN_ID"):
        monkeypatch.setenv(name, "")  # so that what a command sets in this process is undone too
        monkeypatch.delenv(name)
    monkeypatch.setattr(factory, "has_fit", False)


@pytest.fixture(scope="session")
def measurements():
    folder = Path(os.environ.get("OPTRACKER_MEASUREMENTS", ROOT.parent / "shared" / "measurements"))
    if not folder.is_dir():
        pytest.skip("needs the folder of GPU measurements: set OPTRACKER_MEASUREMENTS")
    return folder


def pytest_collection_modifyitems(items):
    """The longest files go first, so that no worker is left alone with one at the end."""
    longest = ("test_printed_changes", "test_docs", "test_oracle", "test_gpu_check")
    ranks = {name: rank for rank, name in enumerate((*longest, "test_distributed"))}
    items.sort(key=lambda i: ranks.get(i.path.stem, 9) if i.get_closest_marker("slow") else 9)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA or ROCm GPU")


@pytest.fixture(autouse=True)
def _lint_after_every_pass(monkeypatch):
    apply = Rewrite.apply

    def linted(step, *arguments):
        apply(step, *arguments)
        _lint(step.graph)

    monkeypatch.setattr(Rewrite, "apply", linted)


_lint = computed_once(Graph.lint)
