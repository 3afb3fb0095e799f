"""Small real training jobs, and MLflow stores and servers, for the integration tests."""

import contextlib
import copy
import functools
import http.server
import os
import shutil
import socket
import tempfile
import threading
import time
import warnings
from pathlib import Path

import mlflow
import pytest
import pytorch_lightning as pl
import torch
from mlflow import MlflowClient
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from optracker import OpTrackerCallback, OpTrackerWarning

ROOT = Path(__file__).resolve().parents[1]
FILES = {"trace.json.gz", "operations.csv", "predictions.csv", "timeline.json", "summary.svg"}
FILES |= {"findings.md"}
TINY_GPT = ["model.width=16", "model.layers=1", "model.vocabulary_size=32", "model.batch_size=2"]
QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


class Net(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, 12), nn.ReLU(), nn.Dropout(0.3))
        self.head = nn.Linear(12, 1)

    def forward(self, x):
        return self.head(self.body(x))

    def loss(self, batch):
        x, y = batch
        return nn.functional.mse_loss(self(x), y)

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def configure_optimizers(self):
        return torch.optim.Adam([p for p in self.parameters() if p.requires_grad])


def loader(batches=10, batch_size=4):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(batches * batch_size, 6, generator=generator)
    return DataLoader(TensorDataset(x, x.sum(1, keepdim=True)), batch_size, shuffle=True)


def fit(ours, /, make_model=Net, data=loader, validation=None, **trainer_arguments):
    pl.seed_everything(0, verbose=False)
    model = make_model()
    arguments = QUIET | {"max_epochs": 1} | copy.deepcopy(trainer_arguments)
    arguments["callbacks"] = [*ours, *arguments.get("callbacks", [])]
    pl.Trainer(**arguments).fit(model, data(), validation and validation())
    return model


def at_step(step, action):
    """A model that calls `action` in this step."""

    class Acting(Net):
        def training_step(self, batch, batch_idx):
            if self.global_step == step:
                action()
            return self.loss(batch)

    return Acting


def wait_until(condition):
    give_up_s = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < give_up_s
        time.sleep(0.05)


def same_weights(one, other):
    ours, theirs = one.state_dict(), other.state_dict()
    return ours.keys() == theirs.keys() and all(torch.equal(ours[k], theirs[k]) for k in ours)


@contextlib.contextmanager
def our_warnings():
    """Gives a list that, afterwards, holds the text of each OpTrackerWarning."""
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages += [str(w.message) for w in caught if w.category is OpTrackerWarning]


def tracked(settings=None, warns=None, **job):
    """The callback after a fit that ended with the weights of an untracked one."""
    callback = OpTrackerCallback(**{"targets": []} | (settings or {}))
    with our_warnings() as messages:
        model = fit([callback], **job)
    assert same_weights(model, fit([], **job))
    assert len(messages) == (warns is not None), messages
    assert warns is None or warns in messages[0]
    return callback


def silent(**settings):
    """A callback that tracks, and writes and prints nothing."""
    callback = OpTrackerCallback(**settings)
    callback._deliver = lambda *arguments: None
    return callback


def operations(trace, name, step=None):
    step = trace.steps[0] if step is None else step
    return [op for op in trace.operations if op.name == name and op.step == step]


@functools.cache
def _empty_store():
    folder = tempfile.TemporaryDirectory()
    MlflowClient(f"sqlite:///{folder.name}/mlflow.db").search_experiments()
    return folder


def new_store(folder):
    """The URI of an empty store. Copying one is a hundred times faster than creating one."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    shutil.copy(Path(_empty_store().name, "mlflow.db"), folder)
    return f"sqlite:///{Path(folder).resolve()}/mlflow.db"


@pytest.fixture
def store(tmp_path):
    """A client of mlflow.db in the working folder. MLflow's and Lightning's globals are undone."""
    environment = dict(os.environ)
    yield MlflowClient(new_store(tmp_path))
    mlflow.set_tracking_uri(None)
    os.environ.clear()
    os.environ.update(environment)


def runs(client):
    ids = [experiment.experiment_id for experiment in client.search_experiments()]
    return client.search_runs(ids, order_by=["attributes.start_time ASC"])


def artifacts(client, run):
    return {file.path for file in client.list_artifacts(run.info.run_id)}


def run_folders():
    return sorted(Path("optracker_runs").iterdir())


@contextlib.contextmanager
def broken_server(kind):
    """The address of a loopback server of our own that is "down", "hanging" or "failing"."""
    if kind == "down":
        with socket.socket() as reserved:  # bound and not listening: connections are refused
            reserved.bind(("127.0.0.1", 0))
            yield f"http://127.0.0.1:{reserved.getsockname()[1]}"
        return
    released = threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if kind == "hanging":
                released.wait()
            self.send_error(500 if kind == "failing" else 400)

        do_POST = do_GET

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            released.set()
            server.shutdown()
