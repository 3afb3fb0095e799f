"""Under `optracker run`, a signal ends the run as killed, and the script as it would have."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from lightning_jobs import FILES, artifacts, runs, wait_until
from lightning_jobs import store as store
from optracker import load_trace
from optracker.cli import main
from optracker.integrations import signal_watch
from optracker.integrations.answer import Answer
from optracker.signals import deferred

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals"),
]

START = """
import pathlib, signal, sys, time, torch
signal.signal(signal.SIGINT, signal.default_int_handler)
model = torch.nn.Linear(4, 1)
def pause(step):
    if step == 9:
        pathlib.Path("ready").touch()
        while True:
            time.sleep(0.01)
"""
LOOP = """
optimizer = torch.optim.SGD(model.parameters())
try:
    for step in range(10):
        model(torch.ones(2, 4)).sum().backward()
        optimizer.step()
        pause(step)
finally:
    time.sleep(0.2)
    print("tidied up")
"""
LIGHTNING = """
import pytorch_lightning as pl
def die(number, frame):
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
signal.signal(signal.SIGTERM, die)
class Model(pl.LightningModule):
    def training_step(self, batch):
        pause(self.global_step)
        return self.net(batch).sum()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())
module = Model()
module.net = model
trainer = pl.Trainer(accelerator="cpu", logger=False, enable_checkpointing=False, max_steps=20)
trainer.fit(module, torch.utils.data.DataLoader(torch.ones(40, 4)))
"""


@pytest.mark.parametrize(
    ("script", "flags", "number", "status", "tidies_up"),
    [
        (LOOP, [], signal.SIGTERM, -signal.SIGTERM, False),
        (LIGHTNING, [], signal.SIGTERM, -signal.SIGTERM, False),
        (LOOP, ["-m", "optracker.device=L4,T4"], signal.SIGINT, 130, True),
    ],
    ids=["no handler", "Lightning", "sweep"],
)
def test_a_signal_ends_the_run_as_killed(script, flags, number, status, tidies_up, store, tmp_path):
    Path("job.py").write_text(START + script)
    Path("temporary").mkdir()
    with subprocess.Popen(
        [sys.executable, "-m", "optracker", "run", *flags, "optracker.targets=[]", "job.py"],
        env=os.environ | {"TMPDIR": str(tmp_path / "temporary")},
        stdout=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        wait_until(lambda: Path("ready").exists() or process.poll() is not None)
        os.killpg(process.pid, number)
        printed = process.communicate(timeout=300)[0]

    assert (process.returncode, b"tidied up" in printed) == (status, tidies_up)
    (run,) = runs(store)
    assert run.info.status == "KILLED" and artifacts(store, run) >= FILES
    assert not [*Path().glob("temporary/optracker*"), *Path().rglob("*.partial")]


def test_a_script_that_handles_the_signal_keeps_its_status(store, monkeypatch):
    for name in ("argv", "path"):
        monkeypatch.setattr(sys, name, list(getattr(sys, name)))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    handling = """
import signal, time, torch
model = torch.nn.Linear(4, 1)
def pause(step):
    if step == 9:
        before = signal.signal(signal.SIGTERM, lambda *_: print("saving"))
        signal.raise_signal(signal.SIGTERM)
        signal.signal(signal.SIGTERM, before)
"""
    Path("job.py").write_text(handling + LOOP)
    assert main(["run", "optracker.targets=[]", "job.py"]) == 0
    assert [run.info.status for run in runs(store)] == ["KILLED"]


def test_sigterm_ends_a_dry_run_in_the_search_for_its_report(monkeypatch):
    def search(*_):
        signal.raise_signal(signal.SIGTERM)
        Path("went on").touch()

    monkeypatch.setattr(Answer, "add_reports", search)
    Path("job.py").write_text("import time, torch\nmodel, pause = torch.nn.Linear(4, 1), id" + LOOP)
    before = signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    try:
        with pytest.raises(SystemExit, match="143"):
            main(["dry-run", "optracker.output_dir=out", "optracker.targets=[]", "job.py"])
    finally:
        signal.signal(signal.SIGTERM, before)

    assert load_trace("out").operations and not Path("went on").exists()


def test_a_watched_script_sees_only_its_own_handlers():
    before, heard = signal.getsignal(signal.SIGTERM), []
    with signal_watch.watching():
        assert signal.signal(signal.SIGTERM, lambda *_: heard.append(1)) == before
        with deferred():
            signal.raise_signal(signal.SIGTERM)
            signal.raise_signal(signal.SIGTERM)
            assert not heard
        assert heard == [1] and signal_watch.arrived_since()
        signal.signal(signal.SIGTERM, before)
    assert signal.getsignal(signal.SIGTERM) == before and signal.signal.__module__ == "signal"
