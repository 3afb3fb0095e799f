"""A dry run finds the steps of any loop, puts up with its CUDA habits, and does no harm."""

import gc
import os
import sys
import weakref
from pathlib import Path

import pytest
import torch

from dry_scripts import calls, dry_run_script, traced, write, written
from optracker import OpTrackerError, predict

SETUP = """
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 2)).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
"""
LOOP = """
    for _ in range(10**9):
        optimizer.zero_grad()
        loss = model(torch.randn(4, 8, device="cuda")).sum()
        {}
        loss.backward()
        optimizer.step()
"""
TRAIN = SETUP + LOOP.format("")


def work(trace):
    return [(op.name, op.phase, op.module, op.inputs[:1]) for op in trace.operations]


def test_a_script_runs_as_python_would_and_leaves_the_process_as_it_was(tmp_path, capsys):
    (tmp_path / "src").mkdir()
    (tmp_path / "src" / "beside.py").write_text("WIDTH = 8")
    hello = "import beside, os\nprint(__name__, sys.argv, __file__)\nos.environ['LEFT'] = '1'\n"
    before = list(sys.argv), list(sys.path), sys.modules["__main__"], torch.tensor, torch.save

    trace, _ = dry_run_script(write(hello, TRAIN, name="src/train.py"), ["-m", "a=b"])

    assert capsys.readouterr() == (
        f"__main__ ['src/train.py', '-m', 'a=b'] {tmp_path}/src/train.py\n",
        "",
    )
    assert (sys.argv, sys.path, sys.modules["__main__"], torch.tensor, torch.save) == before
    assert "LEFT" not in os.environ
    assert "to" not in vars(torch.Tensor)
    assert [op.module for op in calls(trace, "aten::linear")] == ["0", "2"]
    assert {op.phase for op in trace.operations} >= {"forward", "backward", "optimizer"}
    assert (trace.facts.batch_size, trace.facts.planned_steps) == (4, None)


@pytest.mark.parametrize(
    "line",
    [
        "sys.modules['second_name'] = sys.modules['__main__']",  # as `multiprocess` does
        "sys.models.compiled = torch.compile(abs)",  # as bitsandbytes does
        "torch.distributed.fsdp.fully_shard(subclass(nn.Identity)())",
        "subclass(nn.parallel.DistributedDataParallel)(model)",
        "torch.ones(1).cuda().as_subclass(subclass(torch.Tensor))",
    ],
)
def test_a_scripts_model_ends_with_its_dry_run(line, monkeypatch):
    monkeypatch.setitem(sys.modules, "second_name", None)
    monkeypatch.setattr(sys, "models", weakref.WeakSet(), raising=False)
    subclass = """
        import torch.distributed.fsdp
        def subclass(kind):
            return type("Own", (kind,), {"method": lambda self: None})
        sys.models.add(model)
    """

    traced(SETUP, subclass, line, LOOP.format(""))
    gc.collect()

    assert list(sys.models) == []


def test_cuda_habits():
    trace = traced(
        """
        assert torch.cuda.is_available() and torch.cuda.is_bf16_supported()
        assert torch.cuda.get_device_capability() == (8, 9) and torch.cuda.device_count() == 1
        assert 20 < torch.cuda.get_device_properties(0).total_memory / 2**30 < 24
        torch.cuda.set_device(0)
        torch.cuda.manual_seed_all(0)
        device, scaler = torch.device("cuda:0"), torch.cuda.amp.GradScaler()
        with device:
            model = nn.Linear(8, 8)
        optimizer = torch.optim.AdamW(model.to(0).parameters(), fused=True, capturable=True)
        generator = torch.Generator(device="cuda")
        while True:
            start = torch.cuda.Event(enable_timing=True)
            start.record()
            x = torch.randn(4, 8, generator=generator).pin_memory().to(device, non_blocking=True)
            assert x.is_cuda
            with torch.autocast("cuda"):
                loss = (model(x) * torch.tensor([2.0], device=device)).sum()
            scaler.scale(loss + torch.zeros_like(loss, device="cuda")).backward()
            scaler.step(optimizer)
            scaler.update()
            torch.cuda.synchronize()
            print(f"{loss:.3f}", float(loss), loss.cpu().detach().numpy())
            start.elapsed_time(start)
        """,
        overrides=["optracker.device=L4"],
    )

    assert trace.facts.precision == "16-mixed"
    assert calls(trace, "aten::_fused_adamw_")
    assert len(calls(trace, "aten::item")) == 4
    assert not torch.cuda.is_available() or torch.version.cuda


def test_accumulation_is_one_batch_and_a_what_if_whatever_comes_before():
    loop = """
        forwards = []
        model[0].register_forward_hook(lambda *_: forwards.append(1))
        with torch.no_grad():
            for _ in range(200):
                model(torch.ones(4, 8))
        for number in range(10**9):
            assert len(forwards) < 9
            model(torch.ones(4, 8)).sum().backward()
            if number % {} == 0:  # so the first step has one batch
                optimizer.step()
                optimizer.zero_grad()
    """

    plain, accumulated = (traced(SETUP, loop.format(batches)) for batches in (1, 40))

    assert accumulated.facts.what_ifs == {"accumulation": 40}
    assert work(accumulated) == work(plain)
    peaks = [predict(t, "T4", accumulation=1).peak_memory_bytes for t in (plain, accumulated)]
    assert peaks[0] == pytest.approx(peaks[1], abs=8)  # a loss


def test_a_gan_has_both_its_models_and_updates_and_not_its_first_samples():
    trace = traced(
        """
        generator, critic = nn.Linear(4, 8), nn.Sequential(nn.Linear(8, 1))
        optimizers = torch.optim.Adam(generator.parameters()), torch.optim.SGD(critic.parameters())
        for number in range(100):
            critic(torch.randn(2, 8)).sum().backward()
            fake = generator(torch.randn(2, 4))
            critic(fake.detach()).sum().backward()
            optimizers[1].step()
            critic(fake).sum().backward()
            optimizers[0].step()
            if number % 50 == 0:
                with torch.no_grad():
                    generator(torch.randn(64, 4))
        """
    )

    modules = [op.module for op in calls(trace, "aten::linear")]
    assert modules == ["critic.0", "generator", "critic.0", "critic.0"]
    assert (len(trace.facts.optimizers), trace.facts.what_ifs) == (2, None)


def test_a_script_for_torchrun():
    trace = traced(
        """
        import os, torch.distributed as dist
        from torch.utils.data import DistributedSampler
        dist.init_process_group("nccl")
        assert (os.environ["LOCAL_RANK"], dist.get_world_size()) == ("0", 8)
        assert len(DistributedSampler(range(80))) == 10
        """,
        SETUP,
        "model = nn.parallel.DistributedDataParallel(torch.compile(model), device_ids=[0])",
        LOOP.format("dist.all_reduce(torch.ones(2**20, device=0))"),
        overrides=["optracker.gpus=8"],
    )

    assert (trace.facts.world_size, trace.facts.strategy) == (8, "ddp")
    assert [parameter.name for parameter in trace.parameters[:2]] == ["0.weight", "0.bias"]
    assert "own collectives take no time" in trace.notes[0]


def test_a_compiled_function_marks_its_operations():
    trace = traced(
        SETUP,
        """
        @torch.compile
        def loss_of(x):
            return model(x).sum()

        while True:
            loss_of(torch.ones(4, 8)).exp().backward()
            optimizer.step()
        """,
    )

    compiled = {op.name: op.compiled for op in trace.operations}
    assert [compiled[f"aten::{name}"] for name in ("linear", "sum", "exp")] == [True, True, False]
    assert (trace.facts.what_ifs, trace.facts.compiled_modules) == ({"compile": True}, ())


def test_the_loader_gives_its_rate_and_its_typical_and_largest_batch():
    trace = traced(
        """
        import time

        class Data(torch.utils.data.Dataset):
            def __len__(self):
                return 41
            def __getitem__(self, index):
                time.sleep(0.002)
                return torch.ones(100 if index == 17 else 10, 8)

        loader = DataLoader(Data(), 2, collate_fn=lambda x: nn.utils.rnn.pad_sequence(x, True))
        assert sum(len(batch) for batch in loader) == 41
        """,
        SETUP,
        """
        for batch in loader:
            model(batch.cuda()).sum().backward()
            optimizer.step()
        """,
    )

    lengths = [calls(trace, "aten::linear", step)[0].inputs[0].shape[1] for step in (0, 1)]
    assert lengths == [10, 100]
    assert [step.weight for step in trace.records] == pytest.approx([19 / 20, 1 / 20])
    assert trace.facts.data_wait_ms >= 4
    assert not calls(trace, "aten::pad_sequence")


def test_data_is_real_at_any_size_and_weights_are_not_read(capsys):
    torch.save(torch.arange(5_000_000), "tokens.pt")
    torch.save({"model": {"weight": torch.ones(2, 8)}, "step": torch.tensor(7)}, "start.pt")

    traced(
        """
        import numpy
        tokens, start = torch.load("tokens.pt"), torch.load("start.pt", map_location="cuda")
        pixels = torch.from_numpy(numpy.full((300, 1000), 6, "uint8")).float() / 2
        print(int((tokens + 1).max()), pixels.numpy().mean(), int(start["step"]))
        print(start["model"]["weight"].sum().item())
        """,
        TRAIN,
    )

    assert capsys.readouterr().out == "5000000 3.0 7\n?\n"


def test_nothing_is_saved_and_no_tracker_starts():
    Path("best.pt").write_text("real weights")
    harm = """
        import mlflow, safetensors.torch
        torch.save(model.state_dict(), "best.pt")
        model.load_state_dict(torch.load("best.pt"))
        safetensors.torch.save_file(model.state_dict(), "model.safetensors")
        mlflow.set_experiment("mine")
        with mlflow.start_run() as run:
            mlflow.log_metric("loss", 1.0)
    """

    traced(SETUP, harm, LOOP.format(""))

    assert written() == ["best.pt"]
    assert Path("best.pt").read_text() == "real weights"


@pytest.mark.parametrize(
    ("library", "lines"),
    [
        ("wandb", "import wandb\nwandb.login()\nassert wandb.init(config={'a': 1}).config.a == 1"),
        (
            "tensorboard",
            "from torch.utils.tensorboard import SummaryWriter\nSummaryWriter().add_scalar('a', 1)",
        ),
    ],
)
def test_other_trackers_start_no_run(library, lines):
    pytest.importorskip(library)

    traced(lines, TRAIN)

    assert written() == []


@pytest.mark.parametrize(
    "line",
    [
        "if torch.isnan(loss) or torch.isinf(loss).sum() > 0: sys.exit(3)",
        "if not torch.isfinite(loss).all(): sys.exit(3)",
        "loss = loss.abs() if loss.isfinite() else sys.exit(3)",
    ],
)
def test_a_step_is_finite(line):
    assert not traced(SETUP, LOOP.format(line)).notes


@pytest.mark.parametrize(
    "line", ["assert loss >= 0 and (~loss.isnan()).all()", "if loss.item() > 100: sys.exit(3)"]
)
def test_a_guard_is_passed_and_its_line_is_named(line):
    trace = traced(SETUP, LOOP.format(line))

    number = Path("train.py").read_text().splitlines().index(f"    {line}") + 1
    assert f"train.py:{number}." in trace.notes[0]


@pytest.mark.parametrize("line", ["while loss.item() > 0: pass", "loss = loss.to_sparse()"])
def test_what_needs_values_names_its_line_and_the_way_out(line):
    with pytest.raises(OpTrackerError, match=r"train.py:11: .*optracker run.*batch_size"):
        traced(SETUP, LOOP.format(line))


def test_a_script_that_fails_shows_its_own_traceback(capsys):
    with pytest.raises(SystemExit) as leaving:
        traced("def main():\n    {}['lr']\nmain()")

    shown = capsys.readouterr().err
    assert leaving.value.code == 1
    assert shown.count("File") == shown.count("train.py") == 2
    assert shown.endswith("KeyError: 'lr'\n")


@pytest.mark.parametrize(
    ("script", "overrides", "message"),
    [
        (SETUP, [], "ended before a steady training step"),
        (TRAIN, ["trainer.devices=2"], "has no Lightning Trainer"),
        (TRAIN, ["gpus=2"], 'Did you mean "optracker.gpus=2"'),
        (TRAIN, ["optracker.total_steps=200.000"], "total_steps"),
        ("torch.ones(10**21)", [], "too large to be a tensor"),
        ("torch.ones(10**10, 10**10)", [], "too large to be a tensor"),
        ("next(iter(DataLoader(range(10**10), 10**9)))", [], "1,000,000,000 samples is too large"),
    ],
)
def test_refusals(script, overrides, message):
    with pytest.raises(OpTrackerError, match=message):
        traced(script, overrides=overrides)
