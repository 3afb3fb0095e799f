"""A two-job sweep, as MLflow's own server shows it in a real browser."""

import contextlib
import io
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from typing import NamedTuple

import pytest
from mlflow import MlflowClient

from optracker.cli import main

pytestmark = pytest.mark.slow


class Sweep(NamedTuple):
    store: str
    output: str
    runs: list


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    store = f"sqlite:///{folder / 'mlflow.db'}"
    overrides = ["model=gpt", "model.layers=1,2", "model.width=32", "model.sequence_length=16"]
    overrides += ["trainer.max_steps=2", "optracker.total_steps=100000"]
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(io.StringIO()) as output:
        patch.chdir(folder)
        patch.setenv("MLFLOW_TRACKING_URI", store)
        assert main(["train", "-m", *overrides]) == 0
    client = MlflowClient(store)
    experiment = client.get_experiment_by_name("optracker").experiment_id
    return Sweep(
        store, output.getvalue(), client.search_runs([experiment], order_by=["start_time"])
    )


@pytest.fixture(scope="module")
def server(browser, sweep, tmp_path_factory):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "mlflow", "server", "--backend-store-uri", sweep.store]
    command += ["--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    folder = tmp_path_factory.mktemp("server")
    environment = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(
            command, cwd=folder, env=environment, stdout=log, stderr=log, start_new_session=True
        )
    try:
        deadline = time.monotonic() + 240
        while not is_listening(port):
            assert process.poll() is None, (folder / "log").read_text()
            assert time.monotonic() < deadline, "the server did not start"
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_the_run_page_and_the_compare_page(page, server, sweep):
    errors = []
    page.on("console", lambda message: message.type == "error" and errors.append(message))
    page.on("pageerror", errors.append)
    run = sweep.runs[0].info
    page.goto(f"{server}/#/experiments/{run.experiment_id}/runs/{run.run_id}/artifacts/report.html")
    report = page.frame_locator("iframe")
    assert "the step is bound by" in report.locator("#verdict").inner_text()
    report.locator("#gpu").select_option("T4")
    shown_ms = float(report.locator("#picked").inner_text().split()[2])
    assert shown_ms == pytest.approx(sweep.runs[0].data.metrics["step_ms/T4"], rel=0.006)
    report.locator("#search").fill("aten::linear head forward")
    assert report.locator("body").evaluate("() => history.state.search").startswith("aten::")
    assert report.locator("#operators tbody tr").count() == 1
    report.locator("#modules button", has_text="(model)").click()
    assert "blocks" not in report.locator("#modules").inner_text()
    # MLflow's own page complains of the web fonts and the like that it cannot reach.
    assert [
        e for e in errors if not getattr(e, "location", {}).get("url", "").startswith("http")
    ] == []

    page.goto(server + re.search(r"Compare: \S+?(/#/\S+)", sweep.output)[1])
    key = min(sweep.runs[0].data.metrics)  # the table draws only the rows in view
    for cell in (key, *(f"{round(run.data.metrics[key], 3):g}" for run in sweep.runs)):
        page.get_by_role("grid").get_by_text(cell, exact=True).first.wait_for()
    page.get_by_text("summary.svg", exact=True).dispatch_event("click")
    drawn = (
        "[...document.images].filter((i) => i.src.startsWith('blob:') && i.naturalWidth === 360)"
    )
    page.wait_for_function(f"new Set({drawn}.map((image) => image.src)).size === 2")


def test_the_sweep_ends_with_a_table_and_its_runs_share_their_keys(sweep):
    table = sweep.output.partition("optracker: 2 jobs")[2]
    assert table.startswith(", predicted on H100-SXM")
    assert len(re.findall(r" [\d.]+ +[\d.]+ +[\d.]+-[\d.]+ ", table)) == 2
    first, second = (run.data for run in sweep.runs)
    assert first.metrics.keys() == second.metrics.keys()
    assert "the step is bound by" in first.tags["mlflow.note.content"]


def test_compare_takes_run_ids(sweep, monkeypatch, capsys):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", sweep.store)
    run_ids = [run.info.run_id for run in sweep.runs]
    assert main(["compare", *run_ids, "--fail-above", "5%", "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["added_modules"][0] == "blocks.1"
