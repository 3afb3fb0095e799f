import html
import json
import runpy
from dataclasses import replace
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

import optracker
from chrome_files import small_step
from optracker.analysis.findings import Diagnosis
from optracker.analysis.findings.lead import Lead
from optracker.cli import main
from optracker.prediction.fix import Fix
from optracker.trace import Listing
from optracker.trace.growth import Growth
from report_traces import (
    HOSTILE_NAMES,
    linear,
    made_trace,
    matmuls,
    tower,
    track_training,
    with_facts,
)


@pytest.fixture
def compare(capsys):
    def run(before, after, *flags):
        before.save("a.json.gz")
        after.save("b.json.gz")
        status = main(["compare", "a.json.gz", "b.json.gz", *flags])
        out, err = capsys.readouterr()
        return status, json.loads(out) if "--json" in flags else out + err

    return run


def test_a_trace_compared_with_itself(compare):
    status, out = compare(tower(), tower(), "--fail-above", "0%")
    assert status == 0
    assert out.endswith("No change.\n")


def test_two_recordings_of_one_model_show_no_noise(compare):
    again = with_facts(tower.__wrapped__(), data_wait_ms=80.0, plain_step_ms=200.0)
    status, out = compare(tower(), again, "--fail-above", "0", "--json")
    assert (status, out["change_percent"], out["modules"], out["outside_modules"]) == (0, 0, [], [])


def test_measured_kernel_times_do_not_enter(compare):
    slow = small_step()
    for event in slow.events:
        event["dur"] /= 2 if event["cat"] == "kernel" else 1
    _, out = compare(small_step().load(), slow.load(), "--json")
    assert (out["device"], out["change_percent"], out["modules"]) == ("H100-SXM", 0, [])
    _, out = compare(small_step().load(), slow.load(), "--measured", "--json")
    operations = [op for module in out["outside_modules"] for op in module["operations"]]
    assert (operations[0]["name"], operations[0]["status"]) == ("aten::mm", "faster")
    assert (operations[0]["before_ms"], operations[0]["after_ms"]) == (0.4, 0.2)


def test_a_widened_layer_comes_first(compare):
    _, out = compare(tower(), tower(widened=1), "--device", "T4", "--json")
    changed = [module["module"] for module in out["modules"]]
    assert set(changed[:2]) == {"blocks.1.0", "blocks.1.2"}
    assert set(changed) == {"blocks.1.0", "blocks.1.1", "blocks.1.2"}
    first = out["modules"][0]
    assert first["status"] == "slower"
    linears = {op["status"] for op in first["operations"] if op["name"] == "aten::linear"}
    assert linears == {"added", "removed"}
    changes = [m["after_ms"] - m["before_ms"] for m in out["modules"] + out["outside_modules"]]
    whole = out["after"]["device_time_ms"] - out["before"]["device_time_ms"]
    assert sum(changes) == pytest.approx(whole)


def test_added_and_removed_modules_are_named_in_full(compare):
    old, new = "encoder." * 12 + "old", "decoder." * 12 + "new"
    many = [linear(f"more.{i}", 8, 8, 8) for i in range(30)]
    _, out = compare(made_trace([linear(old, 8, 8, 8)]), made_trace([linear(new, 8, 8, 8), *many]))
    added, removed = out.partition("Added modules:")[2].split("Removed modules:")
    assert added.split() == [new, *(f"more.{i}" for i in range(30))]
    assert removed.split()[0] == old


def test_one_more_call_of_an_operation_is_slower(compare):
    op = linear("a", 4096, 4096, 4096)
    _, out = compare(made_trace([op]), made_trace([op, replace(op)]), "--json")
    (change,) = out["modules"][0]["operations"]
    assert (change["status"], change["before_calls"], change["after_calls"]) == ("slower", 1, 2)


def test_a_blacklist_on_one_side_is_no_change(compare):
    hidden = replace(tower(), listing=Listing(blacklist_modules=("head",)))
    assert compare(tower(), hidden)[1].endswith("No change.\n")


def test_the_gate(compare):
    four = matmuls()
    five = made_trace([linear(f"layers.{i}", 8192, 4096, 4096) for i in range(5)])
    assert compare(four, five)[0] == 0
    assert compare(four, five, "--fail-above", "26%")[0] == 0
    assert compare(five, four, "--fail-above", "5%")[0] == 0
    status, out = compare(four, five, "--fail-above", "24")
    assert status == 1
    assert "is above 24%" in out
    assert compare(four, five, "--fail-above", "5%", "--json")[1]["regression"] is True


@pytest.mark.parametrize("limit", ["0.05", "fast", "nan", "inf", "-5%"])
def test_a_limit_that_is_no_clear_percentage_is_a_usage_error(compare, limit):
    with pytest.raises(SystemExit) as stop:
        compare(matmuls(), matmuls(), f"--fail-above={limit}")
    assert stop.value.code == 2


def test_other_usage_errors(compare, capsys):
    status, out = compare(matmuls(), tower(), "--measured")
    assert (status, "A has no measured times" in out) == (2, True)
    assert compare(tower(), tower(), "--measured", "--device", "T4")[0] == 2
    assert main(["compare", "a.json.gz", "missing.json"]) == 2
    assert main(["compare", "a.json.gz", "0" * 32]) == 2
    assert "MLFLOW_TRACKING_URI" in capsys.readouterr().err


ON_L4 = ("--device", "L4")  # It has 22 GiB.


def leaking(size_mib, **facts):
    return matmuls(growth=(Growth(size_mib * 2**20, "never"),), **facts)


@pytest.mark.parametrize("gate", ["--fail-above=5%", "--fail-memory-above=9000%"])
def test_a_step_that_stops_fitting_fails_any_gate(compare, gate):
    small, large, larger = (matmuls(weights_gib=gib) for gib in (1, 30, 31))
    status, out = compare(small, large, *ON_L4, gate)
    assert (status, "B no longer fits the GPU." in out) == (1, True)
    assert compare(large, larger, *ON_L4, gate)[0] == 0
    assert compare(large, small, *ON_L4, gate)[0] == 0


def test_without_a_gate_the_command_only_lists(compare):
    status, out = compare(matmuls(), matmuls(weights_gib=30), *ON_L4, "--json")
    assert (status, out["stops_fitting"], out["regression"]) == (0, True, False)


def test_the_gate_on_memory(compare):
    ten, twelve = matmuls(weights_gib=10), matmuls(weights_gib=12)
    status, out = compare(ten, twelve, "--fail-above=0")
    assert (status, "larger" in out, "No change" in out) == (0, True, False)
    # The 2 GiB come on top of 10 GiB of weights and under 3 GiB of all else.
    assert compare(ten, twelve, "--fail-memory-above=15%")[0] == 1
    assert compare(ten, twelve, "--fail-memory-above=21%")[0] == 0
    assert compare(twelve, ten, "--fail-memory-above=0")[0] == 0


def test_a_new_leak_is_judged_over_the_run(compare):
    status, out = compare(matmuls(), leaking(4), *ON_L4, "--fail-above=5%")
    assert (status, "B may no longer fit the GPU: it is full near step" in out) == (1, True)
    short = leaking(4, planned_steps=256)  # It keeps 1 GiB in all.
    status, out = compare(matmuls(), short, *ON_L4, "--fail-above=5%")
    assert (status, "grows by 4.0 MiB in every step" in out) == (0, True)
    assert compare(matmuls(), short, *ON_L4, "--fail-memory-above=10%")[0] == 1
    assert compare(short, short, *ON_L4, "--fail-memory-above=0")[0] == 0


def test_an_unknown_fit_fails_only_if_the_modelled_memory_runs_out(compare):
    doubt = {"unmodelled_settings": ("something new",)}
    status, out = compare(matmuls(), matmuls(**doubt), *ON_L4, "--fail-above=5%")
    assert (status, "B's fit is unknown." in out) == (0, True)
    status, out = compare(matmuls(), matmuls(weights_gib=30, **doubt), *ON_L4, "--fail-above=5%")
    assert (status, "may no longer fit" in out) == (1, True)


def test_unknown_memory_does_not_pass_the_gate_on_memory(compare):
    status, out = compare(matmuls(), small_step().load(), "--fail-memory-above=5%")
    assert (status, "Trace B does not tell its memory" in out) == (2, True)


def commit(folder, *lines, header=""):
    """The trace of a model whose forward has these lines, from line 6 on if there is no header."""
    path = Path(folder, "model.py").absolute()
    path.parent.mkdir()
    path.write_text(
        f"{header}import torch\nclass Net(torch.nn.Module):\n"
        "  def __init__(self):\n"
        "    super().__init__(); self.a, self.b = (torch.nn.Linear(64, 64) for _ in 'ab')\n"
        "  def forward(self, x):\n" + "".join(f"    {line}\n" for line in (*lines, "return x"))
    )
    found = runpy.run_path(str(path))
    return track_training(found["Net"](), found["torch"].ones(32, 64))


def test_changed_lines_are_named_and_moved_ones_are_not(compare):
    a, b, scale = "x = self.a(x)", "x = self.b(x)", "x = x * 2"
    before = commit("main", a, scale, "x = x.tanh()", b, scale)
    after = commit("branch", a, scale, "x = self.b(self.b(x))", "x = x.exp()", scale, header="\n")
    _, out = compare(before, after, "--json")
    changed = {
        (line["status"], Path(line["after_source"] or line["before_source"]).name)
        for line in out["lines"]
    }
    assert changed == {
        ("removed", "model.py:8"),
        ("slower", "model.py:9"),
        ("added", "model.py:10"),
    }
    assert "model.py:8 of A" in compare(before, after)[1]


def test_a_finding_that_has_only_moved_is_not_new(compare, monkeypatch):
    def leads(diagnosis):
        for op in diagnosis._job.trace.operations:
            if op.name == "aten::exp":
                yield Lead("exp", "It is slow.", "Drop it.", Fix(), op.source, measured_ms=9.0)

    monkeypatch.setattr(Diagnosis, "_leads", leads)
    a, b, exp = "x = self.a(x)", "x = self.b(x)", "x = x.exp()"
    before = commit("main", a, b, exp)
    assert compare(before, commit("moved", a, b, exp, header="\n\n"))[1].endswith("No change.\n")
    # The old finding's line now holds another operator, and the new one comes first.
    after = commit("branch", a, exp, b, exp)
    (new,) = compare(before, after, "--json")[1]["new_findings"]
    assert new["source"].endswith("model.py:7")
    assert "New findings:\n- model.py:7: It is slow. Drop it." in compare(before, after)[1]


@pytest.mark.parametrize("name", [*HOSTILE_NAMES[:-1], "```\n@team #1 </details>"])
def test_users_text_stays_text_in_markdown_and_in_a_notebook(compare, name):
    after = made_trace([linear(name, 8192, 4096, 4096, source=f"{name}:3")], model=name)
    before = made_trace([linear("plain", 8, 8, 8)])
    status, out = compare(before, after, "--markdown", "--fail-above=5%")
    assert (status, out.splitlines()[0]) == (1, "### optracker: regression")

    def outside_code(markdown):
        tokens = MarkdownIt().enable("table").parse(markdown)
        return [(token.type, token.content) for token in tokens if token.type != "fence"]

    harmless = made_trace([linear("other", 8192, 4096, 4096, source="other:3")])
    changes = optracker.compare(before, after)
    assert outside_code(changes.markdown) == outside_code(
        optracker.compare(before, harmless).markdown
    )
    for shown in (changes, optracker.summarize(after, targets=[])):
        inner = shown._repr_html_().removeprefix("<pre>").removesuffix("</pre>")
        assert ("<" in inner, html.unescape(inner)) == (False, str(shown))


def test_the_functions_return_what_the_commands_print(compare, capsys):
    _, out = compare(matmuls(), matmuls(weights_gib=30), *ON_L4)
    changes = optracker.compare(matmuls(), matmuls(weights_gib=30), "L4")
    assert str(changes).splitlines()[2:] == out.splitlines()[2:]
    assert (changes.change, changes.stops_fitting, changes.after.fits) == (0, True, False)

    main(["predict", "a.json.gz", "--device", "L4", "T4", "--total-steps", "3600"])
    summary = optracker.summarize(matmuls(), device="L4", targets=["T4"], total_steps=3600)
    assert f"{summary}\n" == capsys.readouterr().out
    assert summary.hours == pytest.approx(summary.predictions["L4"].run_time_ms / 1000)
    with pytest.raises(optracker.OpTrackerError, match="load_trace"):
        optracker.summarize("a.json.gz")
    with pytest.raises(optracker.OpTrackerError, match="precision"):
        optracker.compare(matmuls(), matmuls(), precison="bf16-mixed")
