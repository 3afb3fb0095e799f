"""Each rank's figures reach rank 0's trace: real processes on gloo, with planted faults."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from torch import distributed
from torch.testing._internal.distributed.fake_pg import FakeStore

from dry_scripts import write
from optracker import load_trace, predict
from optracker.analysis.ranks import silent_ranks, slow_rank
from optracker.loops.rank_exchange import RankExchange
from optracker.prediction.host_work import uncarried_ms
from optracker.report import ranks
from optracker.trace.timings import Rank

pytestmark = pytest.mark.slow

PLANTED_MS = 60
SPAWNING = """
    from torch import distributed

    def work(rank):
        address = f"tcp://127.0.0.1:{sys.argv[1]}"
        distributed.init_process_group("gloo", address, rank=rank, world_size=2)
        model = nn.parallel.DistributedDataParallel(nn.Linear(1024, 1024))
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(20):
            model(torch.ones(1 + 511 * rank, 1024)).sum().backward()
            optimizer.step()
        distributed.destroy_process_group()

    torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
"""


def test_slow_ranks_and_a_dead_one_are_named_and_no_other():
    """One test has all the jobs, since they share the imports of one process."""
    command = [sys.executable, Path(__file__).with_name("rank_jobs.py"), write(SPAWNING)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    for noise in ("Traceback", "OpTrackerWarning", "TCPStore"):
        assert noise not in done.stderr, done.stderr

    names = ("loader", "balanced", "callback", "killed")
    loader, balanced, callback, killed = (load_trace(f"{n}/trace.json.gz") for n in names)

    for trace, cause in ((loader, "data_wait_ms"), (callback, "host_work_ms")):
        slow = slow_rank(trace.facts)
        assert (slow.rank.rank, slow.cause, silent_ranks(trace.facts)) == (1, cause, [])
        assert min(slow.cost_ms, uncarried_ms(trace.facts)) > 0.8 * PLANTED_MS
        assert predict(trace, "H100").high_ms > 0.8 * PLANTED_MS
    assert "the callback Upload" in ranks.sentences(callback)[0]

    assert ranks.sentences(balanced) == []
    for rank in balanced.facts.ranks:
        assert rank.step_ms > rank.data_wait_ms >= PLANTED_MS / 2
        assert rank.computing_ms > 0 and rank.peak_bytes > 2**26

    (dead,) = silent_ranks(killed.facts)
    assert dead.rank == 1 and dead.last_step < 12

    untracked = Path("untracked.json").read_text()
    assert [Path(f"{name}.json").read_text() for name in names[:3]] == [untracked] * 3

    # Neither the order in which the ranks end nor an earlier fit leaves a mark.
    ends = json.loads(Path("ends.json").read_text())
    assert [[rank[:3] for rank in found] for found in ends] == [
        [[0, 9, 0.0], [1, 9, 1.0]],
        [[0, 9, 10.0], [1, 9, 11.0]],
    ]
    # The second time, rank 1 had tracked another step.
    assert [Rank(*found[1]).computing_ms for found in ends] == [5.0, None]

    facts = load_trace("spawned/trace.json.gz").facts
    slow = slow_rank(facts)
    assert (slow.rank.rank, slow.cause, silent_ranks(facts)) == (1, "computing_ms", [])
    assert not uncarried_ms(facts)


def test_the_fake_process_group_has_nobody_to_ask():
    distributed.init_process_group("fake", rank=0, world_size=8, store=FakeStore())
    try:
        assert RankExchange.of_process() is None
    finally:
        distributed.destroy_process_group()
