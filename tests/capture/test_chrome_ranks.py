"""Folders of profiles, one for each rank."""

import gzip
import json
import os
import subprocess
import sys
import weakref
from pathlib import Path

import pytest

from chrome_files import ChromeFile, small_step
from optracker import OpTrackerError, load_trace, predict
from optracker.capture import loading
from optracker.cli import main

ALL_REDUCE = "ncclDevKernel_AllReduce_Sum_f32_RING_LL"


def write_rank(rank, late_ms=0, *, steps=(2, 3), world_size=3, name=None, transfer_ms=4, **args):
    """Steps of 50 ms: a stall, a matmul of 10 ms, and a collective that ends with the step.

    So the rank that is 36 ms late waits for nobody. Each host's clock is an hour off the last.
    """
    file = ChromeFile()
    file.header["distributedInfo"] = {"rank": rank, "world_size": world_size}
    length, late = 46_010 + 1000 * transfer_ms, 1000 * late_ms
    for step in steps:
        start = rank * 3_600_000_000 + step * length
        file.range(f"ProfilerStep#{step}", start, length)
        file.add("python_function", "data.py(7): augment", start, late)
        at = start + late
        file.operator("aten::mm", at, 20, [4096, 4096], [4096, 4096])
        file.launch("sgemm", at + 8, at + 10, 10_000)
        file.operator("c10d::allreduce_", at + 20, 20)
        file.launch(ALL_REDUCE, at + 25, at + 10_010, length - late - 10_010, stream=20, **args)
        file.runtime("cudaDeviceSynchronize", at + 50, length - late - 50)
    path = Path("logs", name or f"host{rank}_1.{steps[0]}.pt.trace.json")
    path.parent.mkdir(parents=True, exist_ok=True)
    return file.write(path)


def communication(trace):
    return [(r.rank, round(r.waiting_ms, 3), round(r.transfer_ms, 3)) for r in trace.facts.ranks]


def test_a_collectives_transfer_is_its_shortest_duration_whatever_the_clocks_say():
    for rank, late_ms in enumerate((0, 36, 6)):
        write_rank(rank, late_ms)
    trace = load_trace("logs")
    assert communication(trace) == [(0, 36, 4), (1, 0, 4), (2, 30, 4)]
    slow = trace.facts.ranks[1]
    assert (slow.step_ms, slow.computing_ms, slow.host_work_ms) == pytest.approx((50.01, 10, 36))
    assert (slow.host_work.name, slow.host_work.source) == ("augment", "data.py:7")
    assert "those of rank 1" in trace.notes[0]
    assert predict(trace, "B200").communication_ms == pytest.approx(4)
    trace.save("trace.json.gz")
    assert load_trace("trace.json.gz") == trace


def test_collectives_are_matched_within_their_process_group():
    for rank in range(4):
        group = {"Collective name": "allreduce", "Process Group Ranks": str(rank // 2)}
        write_rank(rank, 36 * (rank % 2), world_size=4, transfer_ms=4 + rank // 2, **group)
    assert communication(load_trace("logs")) == [(0, 36, 4), (1, 0, 4), (2, 36, 5), (3, 0, 5)]


def test_sends_and_receives_are_not_paired_by_their_order():
    for rank in range(2):
        write_rank(rank, 36 * rank, world_size=2, **{"Collective name": "recv"})
    trace = load_trace("logs")
    assert [rank.waiting_ms for rank in trace.facts.ranks] == [None, None]
    assert "waiting is not told from transfer" in trace.notes[0]


def test_cycles_strays_and_missing_or_damaged_ranks_are_sorted_out():
    write_rank(0, 0, steps=(2, 3), world_size=4)
    write_rank(0, 6, steps=(7, 8), world_size=4)
    write_rank(0, 0, steps=(12, 13), world_size=4)
    write_rank(2, 0, steps=(2, 3), world_size=4)
    plain = write_rank(2, 36, steps=(7, 8), world_size=4)
    plain.with_suffix(".json.gz").write_bytes(gzip.compress(plain.read_bytes()))
    plain.unlink()
    cut = write_rank(1, world_size=4)
    cut.write_text(cut.read_text()[:-500])
    Path("logs/config.json").write_text('{"lr": 0.1}')
    Path("logs/events.out.tfevents.1").write_bytes(b"\0")
    small_step().write("logs/other.json")
    trace = load_trace("logs")
    assert (trace.steps, communication(trace)) == ([7, 8], [(0, 30, 4), (2, 0, 4)])
    notes = " ".join(trace.notes)
    for words in ("no profile of rank 1, 3.", "truncated", "1 profile(s) name no rank", "cycles"):
        assert words in notes


def test_ranks_may_have_folders_of_their_own_and_be_known_by_name_alone():
    for rank in range(2):
        path = write_rank(rank, 36 * rank, name=f"rank_{rank}/profile.json")
        path.write_text(path.read_text().replace("distributedInfo", "other"))
    assert communication(load_trace("logs")) == [(0, 36, 4), (1, 0, 4)]


def test_only_one_profile_is_held_at_a_time(monkeypatch):
    held, read = [], loading.read_chrome_trace

    def watched(chunks):
        assert not any(profile() for profile in held)
        imported = read(chunks)
        held.append(weakref.ref(imported.profile))
        return imported

    monkeypatch.setattr(loading, "read_chrome_trace", watched)
    for rank in range(3):
        write_rank(rank)
    load_trace("logs")
    assert len(held) == 4


def test_a_folder_with_one_trace_opens_it():
    Path("run").mkdir()
    trace = load_trace(small_step().write("run/profile.json"))
    assert load_trace("run") == trace
    with pytest.raises(OpTrackerError, match=r'"trace\.json\.gz" and "profile\.json"'):
        trace.save("run/trace.json.gz") or load_trace("run")
    released = Path(__file__).parents[1] / "released/0.2.0/run"
    assert load_trace(released) == load_trace(released / "trace.json.gz")


@pytest.mark.parametrize(
    ("write", "words"),
    [
        (lambda: Path("logs/config.json").write_text("{}"), "holds no trace"),
        (lambda: Path("logs/a.json").write_text('{"traceEvents": ['), '"a.json" is damaged'),
        (lambda: [write_rank(0), write_rank(0, name="b.json")], "the same steps"),
        (lambda: [write_rank(0), write_rank(1, world_size=8)], "number of ranks"),
        (lambda: [small_step().write(f"logs/{name}.json") for name in "ab"], "name no rank"),
    ],
)
def test_an_empty_or_ambiguous_folder_is_refused(write, words):
    Path("logs").mkdir()
    write()
    with pytest.raises(OpTrackerError, match=words):
        load_trace("logs")


def test_the_commands_take_a_folder(capsys):
    for rank in range(2):
        write_rank(rank, 36 * rank, world_size=2)
    Path("logs").rename("lr=0.1")
    assert main(["predict", "--device", "H100", "lr=0.1"]) == 0
    assert "wait for rank 1" in " ".join(capsys.readouterr().out.split())
    assert main(["report", "lr=0.1", "--device", "H100"]) == 0
    assert main(["compare", "lr=0.1", "lr=0.1"]) == 0
    capsys.readouterr()
    main(["plan", "lr=0.1", "--device", "H100", "--gpus", "1", "--json"])
    assert json.loads(capsys.readouterr().out)


JOB = """
import sys, time, torch, torch.distributed as dist
from torch.profiler import profile, record_function, schedule, tensorboard_trace_handler

rank = int(sys.argv[1])
dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=rank, world_size=2)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
write = tensorboard_trace_handler("logs", use_gzip=bool(rank))
cycles = schedule(wait=0, warmup=1, active=2, repeat=2)
with profile(record_shapes=True, schedule=cycles, on_trace_ready=write) as profiler:
    for step in range(6):
        with record_function("augment"):
            time.sleep(0.5 * rank * (step > 3))
        model(torch.ones(4, 8)).sum().backward()
        profiler.step()
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_two_real_processes_show_which_one_is_waited_for():
    Path("job.py").write_text(JOB)
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    jobs = [
        subprocess.Popen([sys.executable, "job.py", rank], env=os.environ | loopback)
        for rank in "01"
    ]
    try:
        assert [job.wait(timeout=180) for job in jobs] == [0, 0]
    finally:
        for job in jobs:
            job.kill()
    trace = load_trace("logs")
    quick, slow = trace.facts.ranks
    assert (trace.steps, slow.host_work.name) == ([4, 5], "augment")
    assert slow.host_work_ms >= 499
    assert quick.waiting_ms > max(slow.waiting_ms, quick.host_work_ms)
    assert quick.transfer_ms == pytest.approx(slow.transfer_ms)
    assert "those of rank 1" in trace.notes[0]
