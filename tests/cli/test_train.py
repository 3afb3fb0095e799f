import sys
from pathlib import Path

import pytest

from lightning_jobs import FILES, TINY_GPT, artifacts, broken_server, our_warnings, runs
from lightning_jobs import store as store
from optracker import load_trace
from optracker.cli import main
from optracker.integrations import publishing
from optracker.integrations.hydra import job

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("store")]

SHORT = ["trainer.max_steps=2", "trainer.accelerator=cpu", "trainer.enable_progress_bar=false"]

OWN_MODEL = """
import pytorch_lightning as pl
import torch

class Mine(pl.LightningModule):
    def __init__(self, width: int, fail: bool = False):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(3, width)

    def training_step(self, batch, batch_idx):
        return self.layer(batch).sum() + 1 / (not self.hparams.fail)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

def loader(batch_size):
    return torch.utils.data.DataLoader(torch.ones(40, 3), batch_size)
"""
OWN = ["model._target_=my_model.Mine", "data._target_=my_model.loader", "data.batch_size=5"]


@pytest.fixture(autouse=True)
def own_model(tmp_path, monkeypatch):
    (tmp_path / "my_model.py").write_text(OWN_MODEL)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("my_model", None)


def test_a_sweep_makes_a_named_run_per_job_and_one_table(store, capsys):
    status = main(
        [
            *("train", "-m", "model=gpt,resnet,lstm", "optracker.device=H100"),
            *("optracker.metrics_threshold_ms=0.5", "optracker.blacklist.ops=[aten::copy_]"),
            *("model.batch_size=2", "model.width=8", "optracker.output_dir=out", *SHORT),
            *("trainer.log_every_n_steps=1", "optracker.torch_version=2.10"),
        ]
    )
    found = runs(store)
    assert status == 0
    assert [run.info.run_name for run in found] == ["gpt", "resnet", "lstm"]
    table = capsys.readouterr().out.rpartition("optracker: 3 jobs")[2]
    for run in found:
        assert run.info.status == "FINISHED" and artifacts(store, run) >= FILES
        assert {"loss", "predicted_step_ms", "step_ms/T4"} <= run.data.metrics.keys()
        assert run.data.params["optracker/metrics_threshold_ms"] == "0.5"
        assert run.data.params["optracker/torch_version"] == "2.10"
        assert run.data.params["config/model/width"] == "8"
        assert f"\n{run.info.run_name} " in table and run.info.run_id in table
    models = [load_trace(f"out/{number}/trace.json.gz").facts.model for number in range(3)]
    assert models == ["GPT", "ResNet", "LSTM"]


def test_a_model_and_data_from_a_file_in_the_working_folder(store):
    arguments = [*OWN, "model.width=7", "optracker.output_dir=out", "trainer.precision=16-mixed"]
    assert main(["train", *arguments, *SHORT]) == 0
    trace = load_trace("out/trace.json.gz")
    assert (trace.parameters[0].shape, trace.facts.batch_size) == ((7, 3), 5)
    (run,) = runs(store)
    assert run.info.run_name == "Mine"
    assert run.data.params["optracker/precision"] == "16-mixed"  # which a CPU ran as bf16


def test_a_config_from_a_folder_of_ones_own(capsys):
    Path("my configs/model").mkdir(parents=True)
    Path("my configs/model/mine.yaml").write_text("_target_: my_model.Mine\nwidth: 4\n")
    assert main(["train", "--config-dir", "my configs", "model=mine", "--cfg", "job"]) == 0
    assert "model:\n  _target_: my_model.Mine\n  width: 4\n" in capsys.readouterr().out


def test_a_job_that_fails_leaves_the_others(store, capsys):
    assert main(["train", "-m", *OWN, "model.width=2", "model.fail=true,false", *SHORT]) == 1
    assert [run.info.status for run in runs(store)] == ["FAILED", "FINISHED"]
    printed = capsys.readouterr()
    assert "ZeroDivisionError" in printed.err and "no result" in printed.out


def test_a_dead_server_does_not_stop_training(store, monkeypatch):
    monkeypatch.setattr(job, "_OPEN_LIMIT_S", 0.2)
    monkeypatch.setattr(publishing, "UPLOAD_LIMIT_S", 0.2)
    with broken_server("hanging") as address, our_warnings() as messages:
        places = [f"logger.tracking_uri={address}", "optracker.output_dir=out"]
        assert main(["train", *TINY_GPT, *SHORT, *places, "logger.run_name=first"]) == 0
    assert "optracker upload" in messages[-1]
    assert main(["upload", "out", "--tracking-uri", store.tracking_uri]) == 0
    assert [run.info.run_name for run in runs(store)] == ["first"]


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["-m", "optracker.device=L4,H10"], 'Unknown GPU "H10"'),
        (["optracker.devcie=L4"], "Did you mean device"),
        (["optracker.steps=[3"], "malformed"),
        (["optracker.device=T4", "optracker.precision=bf16"], "no bf16"),
        (["model=gtp"], "Did you mean gpt"),
        (["model=gpt,lstm"], "-m"),
        (["largest_batch=true"], "dry-run"),
        (["sed=1"], "sed"),
        (["seed=a"], "whole number"),
        (["model.layer=2"], "Did you mean layers"),
        (["model.width=wide"], "expected int"),
        (["model.batch_size=0"], "1 or more"),
        (["trainer.max_step=2"], "Did you mean max_steps"),
        (["trainer.precision=17"], "trainer: "),
        (["model._target_=my_model.Yours"], "cannot import"),
        (["model._target_=torch.nn.ReLU"], "LightningModule"),
        (["model._target_=my_model.Mine"], "model.width=VALUE"),
        (["model._target_=my_model.Mine", "model.width=2"], "data._target_"),
        (["--config-dir", "nowhere"], "does not exist"),
    ],
)
def test_a_mistake_is_one_line_and_no_run(arguments, advice, store, capsys):
    assert main(["train", *arguments]) == 2
    last_line = capsys.readouterr().err.splitlines()[-1]
    assert last_line.startswith("optracker: ") and advice in last_line
    assert not runs(store)


def test_a_config_in_another_encoding_is_refused(capsys):
    Path("configs/model").mkdir(parents=True)
    Path("configs/model/mine.yaml").write_text("_target_: my_model.Mine\n", encoding="utf-16")
    assert main(["train", "--config-dir", "configs", "model=mine"]) == 2
    assert "UTF-8" in capsys.readouterr().err
