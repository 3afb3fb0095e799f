"""In each job the weights equal an untracked run's, with a right trace or one warning."""

import dataclasses
import itertools

import pytest
import pytorch_lightning as pl
import torch
from omegaconf import OmegaConf
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint
from pytorch_lightning.profilers import PyTorchProfiler
from pytorch_lightning.tuner import Tuner
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, IterableDataset

from lightning_jobs import QUIET, Net, fit, loader, operations, our_warnings, runs, tracked
from lightning_jobs import store as store
from optracker import OpTrackerCallback
from optracker.integrations.demo import GPT, LSTM, ResNet

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("store")]


def phases(trace, name):
    return {op.phase for op in operations(trace, name)}


@pytest.mark.parametrize(
    "make_model",
    [
        lambda: GPT(2, 8, 32, width=16, layers=1),
        lambda: ResNet(2, 8, width=4, blocks_per_stage=1),
        lambda: LSTM(2, 8, 32, width=8),
    ],
    ids=["gpt", "resnet", "lstm"],
)
def test_demo_models(make_model):
    trace = tracked(make_model=make_model, data=lambda: None, max_steps=9).trace
    assert trace.steps == [5, 6, 7]
    assert {"forward", "backward", "optimizer"} <= {op.phase for op in trace.operations}
    assert operations(trace, "aten::dropout")


def test_accumulation_and_clipping():
    job = {"accumulate_grad_batches": 3, "gradient_clip_val": 0.1, "data": lambda: loader(27)}
    trace = tracked(**job).trace
    assert trace.steps == [5, 6, 7]
    assert len(operations(trace, "aten::linear")) == 3 * 2
    assert len(operations(trace, "aten::sqrt")) == 4  # Adam updates each parameter once
    assert phases(trace, "aten::clamp") == {"optimizer"}
    assert not operations(trace, "aten::stack")[1:]  # clipping's own, and none of the loader's
    assert (trace.facts.accumulation, trace.facts.batch_size, trace.facts.planned_steps) == (
        3,
        4,
        9,
    )


def test_a_short_last_cycle_is_noted():
    trace = tracked(accumulate_grad_batches=3, data=lambda: loader(7)).trace
    assert trace.steps == [2]
    assert len(operations(trace, "aten::linear")) == 2
    assert any("fewer than 3 batches" in note for note in trace.notes)


class Gan(Net):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers():
            optimizer.zero_grad()
            self.manual_backward(self.loss(batch))
            optimizer.step()

    def configure_optimizers(self):
        return torch.optim.Adam(self.body.parameters()), torch.optim.SGD(self.head.parameters())


def test_two_optimizers_make_one_step():
    trace = tracked(make_model=Gan, max_steps=18).trace
    assert trace.steps == [5, 6, 7]
    assert [op.phase for op in operations(trace, "aten::linear")] == ["forward"] * 4
    assert [o.name.rpartition(".")[2] for o in trace.facts.optimizers] == ["Adam", "SGD"]
    assert trace.facts.planned_steps == 9
    assert tracked(make_model=Gan, max_steps=6).trace.steps == [2]


def test_lbfgs():
    closures = []

    class Lbfgs(Net):
        def training_step(self, batch, batch_idx):
            closures.append(batch_idx)
            return self.loss(batch)

        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), lr=0.01, max_iter=3)

    trace = tracked(make_model=Lbfgs).trace
    calls = closures.count(5) // 2  # of the tracked and the untracked fit
    assert calls > 1
    assert [op.phase for op in operations(trace, "aten::mse_loss")] == ["forward"] * calls
    assert phases(trace, "aten::dot") == {"optimizer"}


def test_bf16_autocast():
    trace = tracked(precision="bf16-mixed").trace
    assert trace.facts.precision == "bf16-mixed"
    assert {op.autocast for op in operations(trace, "aten::linear")} == {"bfloat16"}
    assert any('precision="16-mixed"' in note for note in trace.notes)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant):
    class Checkpointed(Net):
        def forward(self, x):
            return self.head(checkpoint(self.body, x.requires_grad_(), use_reentrant=reentrant))

    trace = tracked(make_model=Checkpointed).trace
    first_layer = [op for op in operations(trace, "aten::linear") if op.module == "body.0"]
    assert [op.recomputed for op in first_layer] == [False, True]


def test_frozen_shared_lazy_and_sparse_parameters():
    class Mixed(Net):
        def __init__(self):
            super().__init__()
            self.body.requires_grad_(False)
            self.lazy = nn.LazyLinear(12)
            self.first, self.second = nn.Linear(12, 12), nn.Linear(12, 12)
            self.second.weight = self.first.weight
            self.table = nn.Embedding(2, 12, sparse=True)

        def forward(self, x):
            hidden = self.lazy(self.body(x)) + self.table((x[:, 0] > 0).long())
            return self.head(self.second(self.first(hidden)))

        def configure_optimizers(self):
            return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], lr=0.01)

    for steps in (None, [0]):
        trace = tracked({"steps": steps}, make_model=Mixed).trace
        parameters = {parameter.name: parameter for parameter in trace.parameters}
        assert not parameters["body.0.weight"].trainable
        assert parameters["lazy.weight"].shape == (12, 12)
        assert "first.weight" in parameters and "second.weight" not in parameters
        assert operations(trace, "EmbeddingBackward0")[0].module == "table"


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(context, gradient):
        return gradient * 3 * context.saved_tensors[0] ** 2


@torch.library.custom_op("real_jobs::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


twice.register_autograd(lambda context, gradient: gradient * 2)


def test_custom_function_and_operator():
    class Custom(Net):
        def forward(self, x):
            return self.head(twice(Cube.apply(self.body(x))))

    trace = tracked(make_model=Custom).trace
    assert phases(trace, "Cube") == {"forward"}
    # Torch's versions differ in what they call it.
    custom = [op.phase for op in trace.records[0].operations if "twice" in op.name]
    assert custom == ["forward", "backward"]
    assert phases(trace, "CubeBackward") == {"backward"}


@pytest.mark.parametrize("whole", [False, True])
def test_torch_compile_compiles_no_more_than_without_us(whole):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    def make_model():
        torch.compiler.reset()
        graphs.append("new fit")
        model = Net()
        if whole:
            return torch.compile(model, backend=backend)
        model.compile(backend=backend, fullgraph=True)
        return model

    trace = tracked(make_model=make_model).trace
    untracked_start = graphs.index("new fit", 1)
    assert untracked_start == len(graphs) - untracked_start > 1
    assert trace.steps == [5, 6, 7]
    assert any("Compiled" in r.name for r in trace.records[0].ranges) or any(
        "Compiled" in op.name for op in trace.operations
    )


class Stream(IterableDataset):
    """Batches of these sizes, with no length."""

    def __init__(self, sizes):
        self.sizes = sizes

    def __iter__(self):
        for size in self.sizes:
            yield torch.ones(size, 6) / size, torch.ones(size, 1)


def stream(sizes):
    return lambda: DataLoader(Stream(sizes), batch_size=None)


def test_iterable_dataset_with_varying_shapes():
    trace = tracked(data=stream([7, 7, 7, 7, 7, 6, 7, 8, 7])).trace
    rows = [operations(trace, "aten::linear", step)[0].inputs[0].shape[0] for step in trace.steps]
    assert rows == [6, 7, 8]
    assert (trace.facts.batch_size, trace.facts.planned_steps) == (7, None)


def test_a_short_iterable_dataset_tracks_its_last():
    assert tracked(data=stream([2] * 3)).trace.steps == [2]


def test_an_end_that_cannot_be_foreseen_is_a_warning():
    callback = tracked(data=stream([2] * 4), accumulate_grad_batches=2, warns="Set steps=[1]")
    assert callback.trace is None


@dataclasses.dataclass
class Pair:
    x: torch.Tensor
    y: torch.Tensor


@pytest.mark.parametrize("kind", [dict, Pair])
def test_dict_and_dataclass_batches(kind):
    class Named(Net):
        def loss(self, batch):
            return super().loss(batch.values() if kind is dict else (batch.x, batch.y))

    def data():
        return DataLoader([kind(x=x, y=y) for x, y in loader()], batch_size=None, collate_fn=same)

    def same(batch):
        return batch

    trace = tracked(make_model=Named, data=data).trace
    assert trace.facts.batch_size == 4
    inputs = [s.size_bytes for s in trace.records[0].storages if s.role == "input"]
    assert sorted(inputs) == [4 * 1 * 4, 4 * 6 * 4]


class Validated(Net):
    def validation_step(self, batch, batch_idx):
        self.log("score", torch.erfc(self(batch[0])).sum() * 0)


def test_validation_inside_a_cycle_is_not_in_the_step():
    trace = tracked(
        make_model=Validated,
        data=lambda: loader(18),
        validation=lambda: loader(1),
        accumulate_grad_batches=2,
        val_check_interval=1,
    ).trace
    assert trace.steps == [5, 6, 7]
    assert len(operations(trace, "aten::linear")) == 2 * 2
    assert not operations(trace, "aten::erfc")
    assert [op.name for op in trace.validation[0].operations].count("aten::erfc") == 1


def test_a_batch_skipped_with_minus_one_is_no_step():
    class Skipping(Net):
        def on_train_batch_start(self, batch, batch_idx):
            torch.erfc(torch.ones(batch_idx))
            return -1 if batch_idx == 6 else None

    trace = tracked(make_model=Skipping, max_epochs=2).trace
    assert trace.steps == [5, 6, 7]
    batch_indices = [operations(trace, "aten::erfc", step) for step in trace.steps]
    assert [[op.inputs[0].shape for op in ops] for ops in batch_indices] == [[(5,)], [(0,)], [(1,)]]


def test_batches_that_are_none_and_losses_that_are_none():
    class Picky(Net):
        def training_step(self, batch, batch_idx):
            return None if batch_idx == 3 else self.loss(batch)

    def data():
        batches = list(loader(12))
        return DataLoader([*batches[:6], None, *batches[6:]], batch_size=None)

    trace = tracked(make_model=Picky, data=data).trace
    assert [len(operations(trace, "aten::linear", step)) for step in (5, 6, 7)] == [2, 2, 2]


@pytest.mark.parametrize(("patience", "steps"), [(1, [3]), (4, [5, 6, 7])])
def test_early_stopping(patience, steps):
    callback = tracked(
        make_model=Validated,
        data=lambda: loader(2),
        validation=lambda: loader(1),
        max_epochs=100,
        callbacks=[EarlyStopping("score", patience=patience)],
    )
    assert callback.trace.steps == steps


def test_fast_dev_run():
    trace = tracked(fast_dev_run=True).trace
    assert (trace.steps, trace.facts.planned_steps) == ([0], None)


def test_the_tuner_makes_no_run(store):
    class Tunable(Net):
        lr, batch_size = 0.01, 2

        def train_dataloader(self):
            return loader(10, self.batch_size)

    callback, model = OpTrackerCallback(targets=[]), Tunable()
    trainer = pl.Trainer(**QUIET, max_epochs=1, callbacks=[callback])
    with our_warnings() as messages:
        Tuner(trainer).scale_batch_size(model, max_trials=1, steps_per_trial=1)
        Tuner(trainer).lr_find(model, num_training=3, update_attr=False)
        assert callback.trace is None
        trainer.fit(model)
    assert (messages, callback.trace.steps, len(runs(store))) == ([], [5, 6, 7], 1)
    assert callback.trace.facts.batch_size == model.batch_size


def test_a_resumed_run_warms_up_again():
    settings = OmegaConf.create({"targets": ["L4"], "blacklist": {"ops": ["aten::relu"]}})
    saver = ModelCheckpoint("saved", "first")
    trainer = pl.Trainer(
        **QUIET | {"enable_checkpointing": True},
        max_epochs=1,
        callbacks=[OpTrackerCallback(**settings), saver],
    )
    trainer.fit(Net(), loader())
    assert torch.load(saver.best_model_path, weights_only=True)["global_step"] == 10

    weights = []
    for callbacks in ([], [callback := OpTrackerCallback(**settings)]):
        pl.seed_everything(0, verbose=False)
        trainer = pl.Trainer(**QUIET, max_epochs=2, callbacks=callbacks)
        trainer.fit(model := Net(), loader(), ckpt_path=saver.best_model_path)
        weights.append(model.head.weight)
    assert torch.equal(*weights)
    assert callback.trace.steps == [5, 6, 7]


def test_each_fit_has_its_own_trace_and_run(store):
    callback = OpTrackerCallback(targets=[])
    fit([callback])
    first = callback.trace
    fit([callback], max_steps=2)
    assert (first.steps, callback.trace.steps, len(runs(store))) == ([5, 6, 7], [1], 2)
    with our_warnings() as messages:
        fit([callback], max_epochs=0)
    assert (callback.trace, dict(callback.predictions)) == (None, {})
    assert messages == ["There is no trace: the fit ran no training step."]


@pytest.mark.parametrize("package", ["pytorch_lightning", "lightning.pytorch"])
def test_lightning_cli_from_yaml(package, tmp_path, monkeypatch):
    pytest.importorskip("jsonargparse")
    lightning = pytest.importorskip(package)
    cli = pytest.importorskip(f"{package}.cli")

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(6, 1)

        def training_step(self, batch, batch_idx):
            return self.layer(batch[0]).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

        def train_dataloader(self):
            return loader()

    (tmp_path / "job.yaml").write_text("""
        trainer:
          max_steps: 4
          accelerator: cpu
          logger: false
          enable_checkpointing: false
          callbacks:
            - class_path: optracker.OpTrackerCallback
              init_args:
                steps: [2]
                device: L4
                targets: [4090, T4]
                blacklist: {ops: ["aten::sum"]}
                prices: {L4: 1}
                precision: 16-mixed
    """)
    monkeypatch.setattr("sys.argv", ["script"])
    trainer = cli.LightningCLI(Model, args=["fit", "--config", "job.yaml"]).trainer
    (callback,) = (c for c in trainer.callbacks if isinstance(c, OpTrackerCallback))
    assert callback.trace.steps == [2]
    assert list(callback.predictions) == ["L4", "RTX-4090", "T4"]
    assert not operations(callback.trace, "aten::sum")


def test_lightnings_profiler_keeps_its_results(tmp_path):
    callback, profiler = OpTrackerCallback(), PyTorchProfiler(tmp_path, "profile")
    with our_warnings() as messages:
        pl.Trainer(**QUIET, max_epochs=1, profiler=profiler, callbacks=[callback]).fit(
            Net(), loader()
        )
    assert len(messages) == 1 and "PyTorchProfiler" in messages[0]
    assert callback.trace is None
    # Its default schedule records three steps.
    assert sum(event.name == "aten::linear" for event in profiler.function_events) == 3 * 2


def test_a_profiler_around_the_fit_keeps_its_results():
    callback = OpTrackerCallback()
    with our_warnings() as messages, torch.profiler.profile() as profile:
        fit([callback])
    assert len(messages) == 1 and "another profiler" in messages[0]
    assert sum(event.name == "aten::linear" for event in profile.events()) == 10 * 2


def test_a_profiler_that_starts_inside_a_tracked_step_keeps_its_results():
    counts = []

    class Profiled(Net):
        def training_step(self, batch, batch_idx):
            if batch_idx != 5:
                return self.loss(batch)
            with torch.profiler.profile() as profile:
                loss = self.loss(batch)
            counts.append(sum(event.name == "aten::linear" for event in profile.events()))
            return loss

    tracked(make_model=Profiled, warns="another profiler")
    assert counts == [2, 2]


def test_a_loader_that_the_step_reads_itself():
    class Pulling(Net):
        def training_step(self, dataloader_iter):
            return sum(self.loss(batch) for batch, _, _ in itertools.islice(dataloader_iter, 2))

    trace = tracked(make_model=Pulling, data=lambda: loader(20)).trace
    assert len(operations(trace, "aten::linear")) == 2 * 2
