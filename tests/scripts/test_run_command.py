"""`optracker run`, and sweeps: real processes, real training."""

import os
import runpy
import signal
import subprocess
import sys
import warnings
from contextlib import suppress
from pathlib import Path
from statistics import fmean

import pytest
import torch

from dry_scripts import write
from lightning_jobs import store as store
from optracker import OpTrackerWarning, load_trace, predict
from optracker.cli import main
from optracker.integrations.publishing import Publisher
from optracker.integrations.scripts import factory

pytestmark = pytest.mark.slow

tomllib = pytest.importorskip("tomllib")

ROOT = Path(__file__).resolve().parents[2]
RUN = [sys.executable, "-m", "optracker", "run"]

PLAIN = """
    def train():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, 1))
        optimizer = torch.optim.AdamW(model.parameters())
        for number, batch in enumerate(DataLoader(torch.randn(80, 8), 4, shuffle=True), 1):
            model(batch).sum().backward()
            if number % 2 == 0:
                optimizer.step()
                optimizer.zero_grad()
        return [weight.tolist() for weight in model.parameters()]
"""
LIGHTNING = """
    import os, pytorch_lightning as pl
    from optracker import OpTrackerCallback

    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Linear(8, 1)
        def training_step(self, batch):
            return self.net(batch).sum()
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())
        def on_train_start(self):
            ours = [type(c).__name__ for c in self.trainer.callbacks if hasattr(c, "predictions")]
            os.write(1, f"rank {self.global_rank} {ours}\\n".encode())  # whole, among ranks

    def fit(**arguments):
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = pl.Trainer(accelerator="cpu", max_steps=3, **quiet, **arguments)
        trainer.fit(Model(), DataLoader(torch.randn(80, 8), 4))
"""


@pytest.fixture
def entry_points(tmp_path, monkeypatch):
    """Those of pyproject.toml, as installing it registers them."""
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    folder = tmp_path / "site" / "lightning_optracker-0.dist-info"
    folder.mkdir(parents=True)
    (folder / "METADATA").write_text("Name: lightning-optracker\nVersion: 0\n")
    lines = [f"[{group}]\noptracker = {points['optracker']}\n" for group, points in groups.items()]
    (folder / "entry_points.txt").write_text("".join(lines))
    monkeypatch.setenv("PYTHONPATH", str(folder.parent), prepend=os.pathsep)


def test_a_plain_loop_is_tracked_with_the_same_weights_and_its_exit_status():
    script = write(PLAIN, "print(train())\nsys.exit(int(sys.argv[2]))")
    namespace = {}
    exec(Path(script).read_text().partition("print(train())")[0], namespace)

    command = [*RUN, "optracker.output_dir=out", "optracker.targets=[]", script, "-m", "3"]
    done = subprocess.run(command, capture_output=True, text=True)

    assert done.returncode == 3, done.stderr
    assert "optracker:" in done.stdout and str(namespace["train"]()) in done.stdout
    trace = load_trace("out/trace.json.gz")
    assert (trace.steps, trace.facts.batch_size, trace.facts.accumulation) == ([5, 6, 7], 4, 2)
    linear = [op for op in trace.records[0].operations if op.name == "aten::linear"]
    assert [(op.module, op.batch) for op in linear] == [("0", 0), ("2", 0), ("0", 1), ("2", 1)]


FABRIC = """
    def train():
        from lightning_fabric import Fabric

        torch.manual_seed(0)
        fabric, model = Fabric(accelerator="cpu"), nn.Sequential(nn.Linear(8, 8), nn.Dropout())
        model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), fused=True))
        for batch in fabric.setup_dataloaders(DataLoader([torch.ones(n, 8) for n in LENGTHS])):
            fabric.backward(model(batch).sum())
            optimizer.step()
            optimizer.zero_grad()
        return model
"""
TRANSFORMERS = """
    def train():
        from transformers import Trainer, TrainingArguments

        class Model(nn.Sequential):
            def forward(self, x):
                return {"loss": super().forward(x).sum()}

        torch.manual_seed(0)
        model, data = Model(nn.Linear(8, 8), nn.Dropout()), [torch.ones(1, n, 8) for n in LENGTHS]
        arguments = TrainingArguments(
            "unused", per_device_train_batch_size=1, num_train_epochs=1, use_cpu=True,
            report_to=[], save_strategy="no", logging_nan_inf_filter=False,
        )
        Trainer(model, arguments, lambda rows: {"x": rows[0]}, data).train()
        return model
"""


@pytest.mark.parametrize("loop", [FABRIC, TRANSFORMERS], ids=["Fabric", "transformers"])
def test_a_frameworks_loop_is_predicted_for_its_mix_of_batches(loop, store, monkeypatch):
    lengths = [10] * 20 + [100] * 8 + [300, 100]
    for name in ("argv", "path"):
        monkeypatch.setattr(sys, name, list(getattr(sys, name)))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    script = write(f"LENGTHS = {lengths}\n", loop, "torch.save(train().state_dict(), 'weights')")
    runpy.run_path(script)
    plain = torch.load("weights")

    assert main(["run", "optracker.output_dir=out", "optracker.targets=[]", script]) == 0

    torch.testing.assert_close(torch.load("weights"), plain, rtol=0, atol=0)
    trace = load_trace("out/trace.json.gz")
    linears = [op for op in trace.operations if op.name == "aten::linear"]
    assert {op.inputs[0].shape[1] for op in linears} == set(lengths)
    assert all(op.module in ("0", "model.0") for op in linears)  # if other tests left a model
    step = predict(trace, "T4")
    # Forward, and the weight's gradient. The first step is not seen.
    assert step.model_flops == pytest.approx(2 * 2 * 8 * 8 * fmean(lengths), rel=0.1)
    assert step.syncs == {}  # although a CPU's fused AdamW reads its step counters


def test_the_first_process_that_a_script_spawns_is_tracked():
    spawning = """
        def work(rank):
            train()
        if __name__ == "__main__":
            torch.multiprocessing.spawn(work, nprocs=1)
    """
    command = [*RUN, "optracker.output_dir=out", "optracker.targets=[]", write(PLAIN, spawning)]

    done = subprocess.run(command, capture_output=True, text=True, timeout=300)

    assert (done.returncode, "never updated" in done.stderr) == (0, False), done.stderr
    assert load_trace("out/trace.json.gz").steps == [5, 6, 7]


def test_ddps_processes_are_tracked_and_a_scripts_own_callback_only_once(entry_points):
    fits = """
        fit(devices=2, strategy="ddp")
        if torch.distributed.get_rank() == 0:
            torch.distributed.destroy_process_group()
            fit(devices=1, callbacks=[OpTrackerCallback(enabled=False)])
    """

    command = [*RUN, "optracker.output_dir=out", "optracker.steps=[1]", write(LIGHTNING, fits)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)

    assert done.returncode == 0, done.stderr
    assert sorted(line for line in done.stdout.splitlines() if line.startswith("rank")) == [
        "rank 0 ['OpTrackerCallback']",
        "rank 0 ['RunCallback']",
        "rank 1 ['RunCallback']",
    ]
    trace = load_trace("out/trace.json.gz")
    assert (trace.steps, trace.facts.world_size) == ([1], 2)


def test_the_entry_point_imports_nothing_unless_it_is_switched_on(entry_points):
    program = """
import sys
from importlib.metadata import entry_points
for group in ("lightning.pytorch", "pytorch_lightning"):
    print([point.load()() for point in entry_points(group=f"{group}.callbacks_factory")])
print(sum(name.startswith("optracker") for name in sys.modules), "torch" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)

    assert done.stdout == "[[]]\n[[]]\n4 False\n", done.stderr


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize(
    ("script", "status", "shown"),
    [
        ("import os; os.kill(os.getpid(), 15)", -signal.SIGTERM, ""),
        ("import sys; assert 'torch' not in sys.modules", 0, "never updated an optimizer"),
        ("def main():\n    1 / 0\nmain()", 1, 'line 3, in <module>\n    main()\n  File "'),
    ],
)
def test_a_script_ends_as_it_would_have(script, status, shown):
    Path("job.py").write_text(script)

    done = subprocess.run([*RUN, "job.py"], capture_output=True, text=True)

    assert done.returncode == status
    assert shown in done.stderr
    assert "launch.py" not in done.stderr


@pytest.fixture
def warnings_of(monkeypatch):
    """Runs a script that ignores all warnings, and gives those of ours that are shown anyway."""
    for name in ("argv", "path"):
        monkeypatch.setattr(sys, name, list(getattr(sys, name)))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    monkeypatch.setattr(Publisher, "finish", lambda self, *_: self.published)
    connector = "pytorch_lightning.trainer.connectors.callback_connector"
    monkeypatch.setattr(f"{connector}._load_external_callbacks", lambda _: factory.callbacks())

    def run(lines):
        script = write("import warnings\nwarnings.simplefilter('ignore')", PLAIN, LIGHTNING, lines)
        with warnings.catch_warnings(record=True) as shown, suppress(SystemExit):
            main(["run", "optracker.output_dir=out", "optracker.steps=[5]", script])
        return " ".join(str(each.message) for each in shown if each.category is OpTrackerWarning)

    return run


@pytest.mark.parametrize(
    ("lines", "reason"),
    [
        ("sys.exit(0)", "never updated an optimizer"),
        ("pl.Trainer(logger=False)", "never updated an optimizer"),
        ("fit()", "There is no trace: the fit ended after 3 step(s)"),
        ("torch.optim.SGD(Model().parameters()).step()", "There is no trace: a step begins"),
    ],
)
def test_a_run_without_a_trace_says_why(lines, reason, warnings_of):
    assert reason in warnings_of(lines)


def test_a_script_can_ignore_our_warnings_by_name(warnings_of):
    ignoring = "import optracker\nwarnings.simplefilter('ignore', optracker.OpTrackerWarning)"
    assert warnings_of(ignoring) == ""


def test_a_trainer_that_never_fits_leaves_the_scripts_own_loop_to_be_tracked(warnings_of):
    warnings_of("pl.Trainer(logger=False)\ntrain()")

    assert load_trace("out/trace.json.gz").steps == [5]


def test_a_scripts_own_dry_run_is_no_part_of_its_job(warnings_of):
    warnings_of("""
        import gc, optracker
        gc.freeze()  # so that no model of an earlier test is found
        left = []
        optracker.dry_run(lambda: left.append(Model()) or left[0], lambda: torch.ones(4, 8))
        train()
        gc.unfreeze()
    """)

    trace = load_trace("out/trace.json.gz")
    assert (trace.facts.model, trace.steps) == ("Sequential", [5])


def test_each_job_of_a_sweep_has_a_process_and_the_worst_status_counts(capfd):
    Path("job.py").write_text("import os; exit(3 * ('L4' in os.environ['OPTRACKER_OVERRIDES']))")

    assert main(["run", "-m", "optracker.device=L4,T4", "job.py"]) == 3
    assert capfd.readouterr().out.count("no result") == 2


def test_a_sweep_has_a_row_for_each_job(capfd, monkeypatch):
    def in_this_process(arguments):
        try:
            return main(arguments)
        except SystemExit as leaving:
            return leaving.code

    monkeypatch.setattr("optracker.integrations.scripts.sweep._run", in_this_process)
    script = write("import os\nassert os.environ['WORLD_SIZE'] == '1'", PLAIN, "train()")

    status = main(["dry-run", "-m", "optracker.gpus=1,2", "optracker.targets=[]", script])

    shown = capfd.readouterr().out
    assert status == 1
    assert "understood train.py as 1 GPU, 32-true, batches of 4, accumulation=2." in shown
    rows = [line for line in shown.splitlines() if line.startswith("train.py gpus=")]
    assert [" yes " in rows[0], "no result" in rows[1]] == [True, True], rows
    assert "compare-runs" in shown


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run"], "Give a script"),
        (["run", "absent.py"], 'no script "absent.py"'),
        (["dry-run", "python", "train.py"], "without python or torchrun"),
        (["run", "optracker.gpus=none", "train.py"], "gpus"),
        (["run", "-m", "optracker.gpus=range(1,99999)", "train.py"], "more than 1,000 jobs"),
    ],
)
def test_misuse_is_explained(arguments, message, capsys):
    assert main(arguments) == 2
    assert message in capsys.readouterr().err
