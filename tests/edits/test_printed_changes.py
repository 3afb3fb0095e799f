"""What a plan prints, made to a script and run: for real on CPUs, and as a dry run."""

import ast
import inspect
import re
import sys
from functools import cache
from pathlib import Path

import pytest

from edits import applying, cluster
from edits.cases import CASES, DEEPSPEED_CASES, GPU, SCRIPT, TRL_CASES, dry_run, row_of, trace_of
from optracker import predict
from optracker.analysis.edits import sheet

pytestmark = pytest.mark.slow

WRITING = r"sheet\.(?!advise|line_of|mention)|set_to\(|yield|append\(|return .*\[[f'\"]|command \+="
WRITERS = """context_parallel deepspeed expert_parallel hugging_face launch liger lightning loop
    model plain tensor_parallel"""


def cases(by_job, *marks):
    for job, recipes in by_job.items():
        for recipe in recipes:
            words = " ".join(f"{name}={value}" for name, value in recipe.items())
            yield pytest.param(job, recipe, id=f"{job.script}, {job.model}: {words}", marks=marks)


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    """Gives a job's trace, and the folder in which its lines are."""

    @cache
    def of(job):
        folder = tmp_path_factory.mktemp("job")
        return trace_of(job, folder), folder

    return of


@cache
def trained(job, folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        job.write(patch)
        return cluster.train(job.command, job.arguments.split(), job.gpus)[0]


@pytest.mark.parametrize(
    ("job", "recipe"), [*cases(CASES), *cases(DEEPSPEED_CASES | TRL_CASES, pytest.mark.trainers)]
)
def test_the_changed_script_trains_as_before_and_as_predicted(job, recipe, traced, monkeypatch):
    trace, folder = traced(job)
    row, before = row_of(trace, **recipe), trained(job, folder)
    with monkeypatch.context() as inside:
        inside.chdir(folder)
        code = row.code
    job.write(monkeypatch)
    command, flags = applying.apply(code, SCRIPT)
    arguments, options = [*job.arguments.split(), *flags], row.prediction.options

    learnt = before["first_loss"] - before["loss"]
    assert learnt > 0.1
    for after in cluster.train(command, arguments, row.gpus):
        assert after["steps"] == recipe.get("total_steps", before["steps"]), code
        if "total_steps" in recipe:
            assert after["loss"] < before["loss"], code
        else:
            share = 1e-3 if options.precision == "32-true" else 0.05
            assert after["loss"] == pytest.approx(before["loss"], abs=share * learnt), code

    changed = dry_run(command, arguments, row.gpus, options.nodes)
    step = predict(changed, GPU)
    assert not changed.facts.unmodelled_settings
    assert step.samples_per_step == row.prediction.samples_per_step == 16
    assert changed.facts.planned_steps == row.steps
    for name in ("fused_kernels", "offload", "context_parallel", "expert_parallel"):
        assert getattr(step.options, name) == getattr(options, name), code
    # The fed step, since each dry run times the loader anew.
    assert step.fed_step_ms == pytest.approx(row.prediction.fed_step_ms, rel=0.03), code
    assert step.peak_memory_bytes == pytest.approx(row.prediction.peak_memory_bytes, rel=0.03), code


def test_each_statement_that_prints_a_change_is_tried_above_or_marks_it(traced, monkeypatch):
    """A statement that sets a value counts only where that value was a new one."""
    run, printed, set_value = set(), set(), sheet.Sheet._set

    def noting(self, heading, line, new, old, untested):
        if new != old and not untested:
            printed.update((frame.filename, frame.lineno) for frame in inspect.stack(0)[1:5])
        set_value(self, heading, line, new, old, untested)

    def follow(frame, *_):
        run.add((frame.f_code.co_filename, frame.f_lineno))
        return follow if "edits" in frame.f_code.co_filename else None

    monkeypatch.setattr(sheet.Sheet, "_set", noting)
    for job, recipes in (CASES | DEEPSPEED_CASES).items():
        for row in [row_of(traced(job)[0], **recipe) for recipe in recipes]:
            sys.settrace(follow)
            try:
                assert row.code
            finally:
                sys.settrace(None)

    untried = []
    for path in (Path(sheet.__file__).with_name(f"{name}.py") for name in WRITERS.split()):
        for statement in printing_statements(ast.parse(path.read_text())):
            text = ast.unparse(statement)
            seen = printed if re.search(r"\.(argument|key|flag)\(|set_to\(", text) else run
            if (str(path), statement.lineno) not in seen:
                untried.append(f"{path.name}:{statement.lineno} {text}")
    assert not untried, "\n".join(untried)


def printing_statements(node):
    """Those that write to the sheet or yield a line, outside any block that marks its lines."""
    for block in (getattr(node, name, []) for name in ("body", "orelse")):
        simple = [each for each in block if not hasattr(each, "body")]
        if not any(re.search("NEEDS_GPU|BY_VERSION", ast.unparse(each)) for each in simple):
            yield from (each for each in simple if re.search(WRITING, ast.unparse(each)))
        for each in block:
            if getattr(each, "name", "") not in ("obstacles", "_pairs"):  # these print no change
                yield from printing_statements(each)
