"""Each rank's figures reach rank 0's trace: real processes on gloo, with planted faults."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from torch import distributed
from torch.testing._internal.distributed.fake_pg import FakeStore

from dry_scripts import write
from lightning_jobs import store as store
from optracker import load_trace
from optracker.analysis.ranks import silent_ranks, slow_rank, uncarried_ms
from optracker.loops.rank_exchange import RankExchange
from optracker.report import ranks

pytestmark = pytest.mark.slow

PLANTED_MS = 60


def python(*arguments, folder=None):
    command = [sys.executable, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, cwd=folder)
    assert done.returncode == 0, done.stderr
    for noise in ("Traceback", "OpTrackerWarning", "TCPStore"):
        assert noise not in done.stderr, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    python(Path(__file__).with_name("rank_jobs.py"), folder=folder)
    return folder


def test_fits_in_one_process_group_each_name_their_own_slow_rank_or_dead_one(results):
    names = ("loader", "balanced", "callback", "killed")
    loader, balanced, callback, killed = (load_trace(results / n / "trace.json.gz") for n in names)

    for trace, cause in ((loader, "data_wait_ms"), (callback, "host_work_ms")):
        slow = slow_rank(trace.facts)
        assert (slow.rank.rank, slow.cause, silent_ranks(trace.facts)) == (1, cause, [])
        assert min(slow.cost_ms, uncarried_ms(trace.facts)) > 0.8 * PLANTED_MS
    assert "the callback Upload" in ranks.sentences(callback)[0]

    assert ranks.sentences(balanced) == []
    for rank in balanced.facts.ranks:
        assert rank.step_ms > rank.data_wait_ms >= PLANTED_MS / 2
        assert rank.computing_ms > 0 and rank.peak_bytes > 2**26

    (dead,) = silent_ranks(killed.facts)
    assert dead.rank == 1 and dead.last_step < 12

    untracked = (results / "untracked.json").read_text()
    assert [(results / f"{name}.json").read_text() for name in names[:3]] == [untracked] * 3

    # Neither the order in which the ranks end nor an earlier fit leaves a mark.
    ends = json.loads((results / "ends.json").read_text())
    assert [[rank[:3] for rank in found] for found in ends] == [
        [[0, 9, 0.0], [1, 9, 1.0]],
        [[0, 9, 10.0], [1, 9, 11.0]],
    ]


def test_a_spawned_loop_that_destroys_its_group_names_the_rank_that_computes_slowly(store):
    spawning = """
        import socket, time
        from torch import distributed

        class Throttle(torch.autograd.Function):
            @staticmethod
            def forward(context, x):
                return x.clone()
            @staticmethod
            def backward(context, gradient):
                time.sleep(0.06 * distributed.get_rank())
                return gradient

        def work(rank, port):
            address = f"tcp://127.0.0.1:{port}"
            distributed.init_process_group("gloo", address, rank=rank, world_size=2)
            model = nn.parallel.DistributedDataParallel(nn.Linear(8, 1))
            optimizer = torch.optim.SGD(model.parameters())
            for batch in DataLoader(torch.randn(64, 8), 4):
                Throttle.apply(model(batch)).sum().backward()
                optimizer.step()
            distributed.destroy_process_group()

        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            port = free.getsockname()[1]
        torch.multiprocessing.start_processes(work, (port,), nprocs=2, start_method="fork")
    """
    settings = ["optracker.output_dir=out", "optracker.targets=[]"]
    printed = " ".join(python("-m", "optracker", "run", *settings, write(spawning)).split())
    facts = load_trace("out/trace.json.gz").facts
    assert "The other ranks wait for rank 1: its computing" in printed
    assert slow_rank(facts).cost_ms > 0.8 * PLANTED_MS and not silent_ranks(facts)


def test_the_fake_process_group_has_nobody_to_ask():
    distributed.init_process_group("fake", rank=0, world_size=8, store=FakeStore())
    try:
        assert RankExchange.of_process() is None
    finally:
        distributed.destroy_process_group()
