import os
import subprocess
import sys
from pathlib import Path

import pytest

from chrome_files import small_step
from optracker import get_device, load_trace

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "gpu_check.py"
BARE = """
import os, runpy, sys
import pytorch_lightning  # it uses omegaconf where that is installed
absent = ["hydra", "omegaconf", "mlflow", "timm", "transformers"]
absent += [name for name in sys.modules if name.partition(".")[0] in absent]
sys.modules.update(dict.fromkeys(absent))
sys.argv = sys.argv[1:]
sys.path.insert(0, os.path.dirname(sys.argv[0]))
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def check_bare(*arguments):
    on_cpu = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [sys.executable, "-c", BARE, SCRIPT, *arguments], capture_output=True, text=True, env=on_cpu
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_it_runs_on_a_cpu_with_only_torch_lightning_and_rich():
    printed = check_bare("--output", "traces")
    assert printed.count("| equal |") == 6
    assert printed.count("| not run: ") == 11
    assert load_trace("traces/GPT-bf16-mixed.json.gz").facts.plain_step_ms > 0


@pytest.mark.benchmark
def test_twins_are_timed_and_predicted():
    rows = check_bare("--twins", "loss_by_sentence", "blocking_logger", "frozen_in_fp32")
    *timed, absent = (row.split(" | ") for row in rows.splitlines()[-3:])
    for cells in timed:
        job_ms, twin_ms, saved_ms, predicted_ms = (float(c.removesuffix(" ms")) for c in cells[1:5])
        assert saved_ms == pytest.approx(job_ms - twin_ms, abs=0.02)
        assert predicted_ms > 0
    assert absent[1] == "not run: needs transformers |"


def test_lost_kernels_fail_the_check():
    import gpu_check

    file = small_step()
    assert gpu_check.kernel_check(file.load()) == "3 of 3"
    file.runtime("cudaLaunchKernel", 12)
    assert gpu_check.kernel_check(file.load()) == "ONLY 3 of 4"


@pytest.mark.benchmark
def test_the_what_ifs_are_run_and_predicted(capsys):
    from real import what_ifs

    what_ifs.report(get_device("H100"), toy=True, limit_s=600)
    lines = capsys.readouterr().out.splitlines()[2:]
    cells = {line.split(" | ")[1]: line.split(" | ")[2:4] for line in lines}
    predicted_ms = {
        label: float(cells[label][1]) for label in ("none", "accumulation 4", "checkpointing full")
    }
    assert (
        predicted_ms["none"] < predicted_ms["checkpointing full"] < predicted_ms["accumulation 4"]
    )
    assert not any("refused" in line for line in lines)


def test_our_timed_steps_are_those_of_the_cases():
    from timings.cases import GROUPS
    from timings.steps import read_steps

    assert {step.job for step in read_steps()} == {job for jobs in GROUPS.values() for job in jobs}
