"""Run by test_every_rank.py: DDP jobs on gloo, in processes that are forked from this one."""

import json
import multiprocessing
import os
import signal
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytorch_lightning as pl
import torch
from torch import distributed, nn
from torch.utils.data import DataLoader

from optracker import OpTrackerCallback
from optracker.cli import main
from optracker.integrations.publishing import Publisher
from optracker.loops import rank_exchange
from optracker.trace.timings import Rank

PLANTED_S = 0.06


class Samples(torch.utils.data.Dataset):
    def __init__(self, delay_s):
        self.delay_s = delay_s

    def __len__(self):
        return 32

    def __getitem__(self, index):
        if self.delay_s:
            time.sleep(self.delay_s)
        return torch.full((6,), index / 32)


class Upload(pl.Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_rank == 1:
            time.sleep(PLANTED_S)


class Model(pl.LightningModule):
    def __init__(self, last_step):
        super().__init__()
        self.layers, self.last_step = nn.Sequential(nn.Linear(6, 4), nn.Dropout(0.3)), last_step

    def training_step(self, batch, batch_idx):
        if self.global_step == self.last_step:
            os.kill(os.getpid(), signal.SIGKILL)
        return self.layers(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def fit(name, *callbacks, delay_s=0, last_step=None):
    """Rank 0 saves the trace, if the fit is tracked, and the weights."""
    pl.seed_everything(0)
    model, ours = Model(last_step), OpTrackerCallback(enabled=name != "untracked", output_dir=name)
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=1,
        callbacks=[ours, *callbacks],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(model, DataLoader(Samples(delay_s)))
    if trainer.is_global_zero:
        Path(f"{name}.json").write_text(json.dumps([p.tolist() for p in model.parameters()]))


def fits(rank):
    fit("untracked")
    fit("loader", delay_s=PLANTED_S * rank)
    fit("balanced", delay_s=PLANTED_S / 2)
    fit("callback", Upload())
    with suppress(RuntimeError):  # gloo tells rank 0 that its peer has gone.
        fit("killed", last_step=12 if rank else None)


def ends(rank):
    """Rank 0 ends first, and then last. At last its server goes while rank 1 still reports."""
    distributed.init_process_group("gloo")
    found = []
    for first in (0, 1):
        exchange = rank_exchange.RankExchange.of_process()
        exchange.post(
            Rank(0, last_step=9 + rank, step_ms=10.0 * first + rank, computing_ms=5.0), first * rank
        )
        while rank == 0 and not exchange.ranks():
            time.sleep(0.01)
        distributed.barrier()
        for turn in (first, 1 - first):
            if rank == turn:
                exchange.close()
            distributed.barrier()
        found.append(exchange.ranks())
    if rank == 0:
        Path("ends.json").write_text(json.dumps(found))
    else:
        exchange = rank_exchange.RankExchange.of_process()
        exchange.post(Rank(0))
        client = distributed.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))
        client.wait(["optracker/0/3/1"])
    distributed.barrier()
    while rank == 1 and exchange._thread.is_alive():
        time.sleep(0.01)


def as_rank(job, rank, port):
    variables = {"RANK": rank, "LOCAL_RANK": rank, "GROUP_RANK": 0, "MASTER_PORT": port}
    variables |= {"WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1"}
    os.environ.update({name: str(value) for name, value in variables.items()})
    os.environ["TORCHELASTIC_RUN_ID"] = "test"
    job(rank)


def run_command(script, port):
    sys.exit(main(["run", "optracker.output_dir=spawned", script, str(port)]))


if __name__ == "__main__":
    Publisher.begin = Publisher.finish = lambda self, *_: self.published  # The trace is enough.
    torch.optim.Adam([torch.ones(1)])  # This imports much, once for all processes.
    new_process, exit_codes = multiprocessing.get_context("fork").Process, []
    for job in (fits, ends, run_command):
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            port = free.getsockname()[1]
        if job is run_command:
            processes = [new_process(target=job, args=(sys.argv[1], port))]
        else:
            processes = [new_process(target=as_rank, args=(job, rank, port)) for rank in range(2)]
        for action in ("start", "join"):
            for process in processes:
                getattr(process, action)()
        exit_codes += [process.exitcode for process in processes]
    sys.exit(exit_codes != [0, -signal.SIGKILL, 0, 0, 0])
