"""What users stored with a release opens, whole, in every later one.

Each folder here was written by that release, and must never be edited or made again. The job was a
Linear(64, 128), a ReLU and a Linear(128, 10) on batches of 32, from 0.2.0 on with validation
and a worker. The device file's timing is made up.
"""

import gzip
import json
import shutil
from pathlib import Path

import pytest

from lightning_jobs import artifacts, runs
from lightning_jobs import store as store
from optracker import get_device, load_trace, predict
from optracker.analysis import assess
from optracker.cli import main
from optracker.report import logged
from optracker.settings import Settings

RELEASES = sorted(Path(__file__).parent.glob("[0-9]*"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name, autouse=True)
def _copy(request, _own_folder):
    shutil.copytree(request.param, ".", dirs_exist_ok=True)


def test_the_trace_and_the_device_file_are_read_whole():
    trace, device = load_trace("run/trace.json.gz"), get_device("gpu.yaml")
    assert (trace.steps, trace.facts.batch_size, trace.facts.planned_steps) == ([5], 32, 40)
    assert [p.shape for p in trace.parameters] == [(128, 64), (128,), (10, 128), (10,)]
    listed = Path("run/operations.csv").read_text().splitlines()[1:]
    assert len(trace.operations) == len(listed)
    assert (device.name, device.memory_gib, len(device.calibration.timings)) == ("my-t4", 14.74, 1)

    step = predict(trace, device)
    assert step.model_flops == 2 * 32 * (2 * 64 * 128 + 3 * 128 * 10)
    assert step.memory.weights_bytes == pytest.approx(4 * (65 * 128 + 129 * 10), rel=0.05)
    trace.save("again.json.gz")
    assert load_trace("again.json.gz") == trace


def test_the_commands_take_them(capsys):
    trace = "run/trace.json.gz"
    assert main(["predict", trace, "--device", "gpu.yaml"]) == 0
    assert "my-t4" in capsys.readouterr().out
    assert main(["compare", trace, trace]) == 0
    assert "No change." in capsys.readouterr().out
    assert main(["report", trace, "--output", "new.html"]) == 0
    assert "Classifier" in Path("new.html").read_text("utf-8")


def test_the_folder_is_uploaded_whole_and_once(store):
    manifest = json.loads(Path("run/mlflow.json").read_text())
    for _ in range(2):
        assert main(["upload", "run", "--tracking-uri", store.tracking_uri]) == 0
    (run,) = runs(store)
    assert (run.data.metrics, run.data.params) == (manifest["metrics"], manifest["params"])
    assert (artifacts(store, run), run.info.status) == (set(manifest["files"]), "FINISHED")


def test_no_key_of_mlflow_has_gone():
    manifest, trace = (
        json.loads(Path("run/mlflow.json").read_text()),
        load_trace("run/trace.json.gz"),
    )
    settings = Settings(device="L4", targets=["gpu.yaml"])
    assessment = assess(trace, settings)
    assert logged.metrics(assessment).keys() >= manifest["metrics"].keys()
    assert logged.params(settings, trace, assessment).keys() >= manifest["params"].keys()
    assert logged.tags(assessment).keys() >= manifest["tags"].keys()


@pytest.mark.parametrize(
    ("stored", "strategy", "unmodelled"),
    [("deepspeed", "zero2", None), ("modelparallel", None, ("the strategy modelparallel",))],
)
def test_a_strategy_that_was_named_after_its_class(stored, strategy, unmodelled):
    document = json.loads(gzip.decompress(Path("run/trace.json.gz").read_bytes()))
    document["facts"] |= {"strategy": stored, "world_size": 2}
    Path("old.json").write_text(json.dumps(document))

    trace = load_trace("old.json")

    assert (trace.facts.strategy, trace.facts.unmodelled_settings) == (strategy, unmodelled)
    assert predict(trace, "L4").options.gpus == 2
