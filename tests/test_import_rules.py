"""Data flows one way, and heavy libraries stay where they are needed."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

SOURCE = Path(__file__).resolve().parents[1] / "plugin" / "optracker"

LAYERS = [
    {"errors", "files", "imports", "signals"},
    {"parsing", "declarations"},
    {"what_ifs"},
    {"trace"},
    {"devices"},
    {"settings", "overrides"},
    {"costs"},
    {"capture"},
    {"jobs"},
    {"loops"},
    {"dryrun"},
    {"prediction"},
    {"calibration"},
    {"analysis"},
    {"report"},
    {"integrations"},
    {"cli", "__main__", "__init__"},
]
INTEGRATIONS = [
    {"__init__", "folders", "ownership", "signal_watch", "demo", "curves", "news", "own_rank"},
    {"mlflow"},
    {"run_folder"},
    {"answer"},
    {"early_answer"},
    {"publishing"},
    {"live_run"},
    {"lightning"},
    {"hydra"},
    {"scripts"},
]
RANK = {package: rank for rank, layer in enumerate(LAYERS) for package in layer}
INNER_RANK = {part: rank for rank, layer in enumerate(INTEGRATIONS) for part in layer}
OUTER = {"integrations", "cli", "__init__", "__main__"}
NEAR_TORCH = {"capture", "jobs", "loops", "dryrun"}
FRAMEWORKS = {"lightning", "pytorch_lightning", "lightning_fabric", "hydra", "omegaconf", "mlflow"}


def imports(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{'.' * node.level}{node.module}.{alias.name}" for alias in node.names)


def faults(path, source):
    package = Path(path).parts[0].removesuffix(".py")
    for name in imports(source):
        library, other, inner, *_ = (*name.split("."), "", "")
        if not library:
            yield f"{path}: a relative import hides its layer"
        if library == "optracker":
            if RANK.get(other, len(LAYERS)) > RANK[package]:
                yield f"{path}: {other} comes after {package}"
            if other == package == "integrations":
                own = Path(path).parts[1].removesuffix(".py")
                if INNER_RANK[inner] > INNER_RANK[own]:
                    yield f"{path}: {inner} comes after {own}"
            if other == "capture" and package not in OUTER | NEAR_TORCH:
                yield f"{path}: prediction and what follows it know only the trace"
        if library in FRAMEWORKS and package not in OUTER | {"overrides"}:
            yield f"{path}: only integrations and cli know {library}"
        if library == "torch" and package not in NEAR_TORCH | {"calibration", "integrations"}:
            yield f"{path}: imports torch"
    if not Path(path).as_posix().startswith(("capture/", "loops/", "dryrun/")) and any(
        name.startswith("torch.") and "._" in name and "__" not in name
        for name in [*imports(source), *attributes(source)]
    ):
        yield f"{path}: private torch APIs belong in capture, loops or dryrun"


def attributes(source):
    nodes = ast.walk(ast.parse(source))
    return [ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute)]


def test_packages_import_only_what_their_layer_allows():
    files = sorted(SOURCE.rglob("*.py"))
    assert files
    found = [fault for f in files for fault in faults(f.relative_to(SOURCE), f.read_text("utf-8"))]
    assert found == []


@pytest.mark.parametrize(
    ("path", "source"),
    [
        ("costs/a.py", "from optracker.prediction import predict"),
        ("report/a.py", "from optracker.capture.loading import load_trace"),
        ("report/a.py", "from optracker import load_trace"),
        ("analysis/a.py", "def f():\n    import mlflow"),
        ("prediction/a.py", "import torch"),
        ("integrations/a.py", "import torch\ntorch._C.anything()"),
        ("integrations/lightning/a.py", "from optracker.integrations.scripts import factory"),
        ("trace/a.py", "from ..cli import main"),
    ],
)
def test_the_check_finds_a_broken_rule(path, source):
    assert list(faults(path, source))


def test_reading_and_predicting_a_trace_loads_no_heavy_library():
    program = """
import sys, optracker
from optracker.trace import Call, Operation, Step, TensorSpec
x = TensorSpec((64, 64), "float32")
optracker.Trace((Step(0, (Operation(Call("aten::mm", (x, x)), 0, "forward"),)),)).save("t.json.gz")
assert optracker.predict(optracker.load_trace("t.json.gz"), "T4").run_time_ms > 0
print(*{"torch", "mlflow", "hydra", "pytorch_lightning", "numpy", "scipy"} & set(sys.modules))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stdout.strip()) == (0, ""), done.stderr
