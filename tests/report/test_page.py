"""report.html in a real browser."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

from chrome_files import small_step
from optracker import get_device, load_trace
from optracker.analysis import assess
from optracker.analysis.planning import search
from optracker.devices import catalogue
from optracker.report import text
from optracker.report.page import report_html
from optracker.settings import Settings
from optracker.trace import Storage
from report_size import large_trace
from report_traces import HOSTILE_NAMES, gpt, hostile_trace, made_trace, matmuls, tower, with_facts
from syncing_job import LINE, syncing_trace

pytestmark = pytest.mark.slow


@pytest.fixture
def show(page):
    """Opens a report, and fails the test if it has an error or asks for any other file."""
    path, problems = Path("report.html").absolute(), []
    ours = (path.as_uri(), path.with_name("frame.html").as_uri())
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", problems.append)
    page.on("dialog", problems.append)
    page.on("request", lambda request: request.url in ours or problems.append(request))

    def open_report(trace, **settings):
        assessment = assess(trace, Settings(**settings))
        path.write_text(report_html(assessment), encoding="utf-8")
        page.goto(path.as_uri())
        return assessment

    yield open_report
    assert problems == []


def column(page, table, position):
    cells = page.locator(f"#{table} tbody td:nth-child({position})").all_inner_texts()
    return [cell.split("\n")[0] for cell in cells]


def numbers(page, table, position):
    return [float(cell.replace(",", "")) for cell in column(page, table, position)]


def test_the_details_follow_the_chosen_gpu(page, show):
    assessment = show(tower())
    assert page.inner_text("#verdict") == assessment.verdict
    for name, choose in (
        ("T4", lambda: page.select_option("#gpu", "T4")),
        ("L4", lambda: page.click("#gpus tbody th:text-matches('^L4(?!0)')")),
        ("H200", lambda: page.click("#cost-plot .point:has-text('H200') circle")),
    ):
        choose()
        step = assessment.predictions[name]
        model_ms = sum(
            op.run_time_ms
            for op in step.operations
            if op.phase != "optimizer" and op.module is not None
        )
        modules = dict(zip(column(page, "modules", 1), column(page, "modules", 4), strict=True))
        assert page.input_value("#gpu") == name
        assert float(modules["(model)Sequential"]) == pytest.approx(model_ms, rel=0.006)


def test_search_sort_and_fold(page, show):
    show(tower())
    assert numbers(page, "operators", 4) == sorted(numbers(page, "operators", 4), reverse=True)
    first_page = len(column(page, "operators", 1))
    page.click("#more")
    assert len(column(page, "operators", 1)) > first_page
    page.click("#operators th button:text('Calls')")
    page.click("#operators th button:text('Calls')")
    assert numbers(page, "operators", 3) == sorted(numbers(page, "operators", 3))
    page.fill("#search", "ATEN::linear head")
    assert sorted(column(page, "operators", 1)) == ["AddmmBackward0", "aten::linear"]
    assert "512x256, 10x256, 10" in page.inner_text("#operators tbody")
    assert "tests/report_traces.py:" in page.inner_text("#operators tbody")

    assert "[0-2]3 \u00d7 Sequential" in column(page, "modules", 1)
    page.click("#modules button:text('blocks')")
    assert "[0-2]" not in page.inner_text("#modules")


def test_a_long_list_of_modules_is_cut_until_asked_for(page, show):
    show(large_trace(80), targets=[])
    page.click("#modules button:text('stage0')")
    assert page.locator("#modules tbody tr").count() == 2 + 30 + 1
    page.click("#modules button:text('Show 10 more')")
    assert page.locator("#modules tbody tr").count() == 2 + 40


def test_hostile_names_are_text(page, show):
    gpu = replace(get_device("L4"), name=HOSTILE_NAMES[0])
    show(replace(hostile_trace(), notes=HOSTILE_NAMES), device=gpu)
    for name in map(text.plain, HOSTILE_NAMES):
        assert name in page.inner_text("#modules")
        assert name in page.inner_text("#basis")
    assert HOSTILE_NAMES[0] in page.title()
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 2)


@pytest.mark.parametrize(
    ("make_trace", "settings"),
    [
        (lambda: small_step().load(), {}),
        (lambda: matmuls(weights_gib=300), {"precision": "bf16-mixed", "total_steps": 10**8}),
        (lambda: made_trace([]), {"device": "RTX 3080", "targets": []}),
        (syncing_trace, {"targets": []}),
        (tower, {"gpus": 8, "prices": {"T4": 0}}),
        (matmuls, {"targets": catalogue(), "gpus": 1, "total_steps": 10**7}),
    ],
)
def test_nothing_is_cut_off_on_a_phone_or_in_mlflows_frame(page, show, make_trace, settings):
    show(make_trace(), **settings)
    overflowing = """[...document.querySelectorAll("html, .scroll, section")]
        .filter((box) => box.scrollWidth > box.clientWidth)
        .map((box) => box.innerText.slice(0, 40))"""
    for width, scheme in ((390, "dark"), (514, "light"), (660, "dark"), (1280, "light")):
        page.set_viewport_size({"width": width, "height": 600})
        page.emulate_media(color_scheme=scheme)
        page.reload()
        assert (width, page.evaluate(overflowing)) == (width, [])
        assert page.locator("#gpus thead th:text('Cost')").is_visible()
    assert not any(word in page.inner_text("main") for word in ("NaN", "undefined", "Infinity"))


def test_a_point_of_the_plan_shows_its_recipe_and_its_code_to_copy(page, show):
    page.context.grant_permissions(["clipboard-read"])
    show(gpt(), device="L4", targets=[], total_steps=1000)
    rows = search(gpt(), Settings(device="L4", targets=[], total_steps=1000), {}).listed
    assert page.inner_text("#recipe .name") == rows[0].name
    row = next(row for row in rows if row.gpus == 8)
    page.press("#plan-plot .point:has-text('8 x L4')", "Enter")
    recipe = page.inner_text("#recipe")
    assert "the global batch grows from 4 to 8" in recipe
    assert f"Memory: {row.prediction.peak_memory_bytes / 2**30:.1f} of 22.1 GiB" in recipe
    assert "communication" in recipe
    page.click("#copy")
    assert page.evaluate("navigator.clipboard.readText()").strip() == row.code


def test_the_loader_validation_and_the_mix_of_batches_are_shown(page, show):
    (step,) = tower().records
    larger = replace(
        step,
        index=step.index + 1,
        operations=tuple(replace(op, step=step.index + 1) for op in step.operations),
        storages=(*step.storages, Storage(2**20, "input")),
        weight=1 / 3,
    )
    facts = {"data_wait_ms": 40.0, "batches_seen": 80, "validation_batches_per_step": 0.5}
    trace = with_facts(replace(tower(), records=(step, larger), validation=(step,)), **facts)
    fed_ms = show(trace, targets=[]).headline.prediction.fed_step_ms
    assert "The loader takes 40 ms" in page.inner_text("#around")
    assert column(page, "around", 2) == ["75%", "25%"]
    assert f"were measured, it takes {fed_ms:#.3g} ms" in page.inner_text("#split")
    assert "Validation takes" in page.inner_text("#split")


@pytest.mark.parametrize("in_frame", [False, True])
def test_the_gpu_and_the_search_are_remembered(page, show, in_frame):
    step = show(tower(), targets=["T4"]).predictions["T4"]
    report = page.main_frame
    if in_frame:  # MLflow's frame is such a one, and has no storage.
        Path("frame.html").write_text('<iframe sandbox="allow-scripts" src="report.html"></iframe>')
        page.goto(Path("frame.html").absolute().as_uri())
        report = page.frames[1]
    report.select_option("#gpu", "T4")
    report.fill("#search", "aten::relu")
    report.goto("about:blank")
    with report.expect_navigation():
        report.evaluate("history.back()")
    assert (report.input_value("#gpu"), report.input_value("#search")) == ("T4", "aten::relu")
    assert sorted(column(report, "operators", 1)) == ["ReluBackward0", "aten::relu"]
    shown_ms = float(report.inner_text("#picked").split()[2])
    assert shown_ms == pytest.approx(step.run_time_ms, rel=0.006)


def test_a_finding_shows_its_source_and_leads_to_its_operators(page, show):
    show(syncing_trace(), targets=[])
    sync = page.locator(".finding", has_text="job/train.py:3")
    assert sync.locator(".marked").inner_text().strip() == LINE
    assert (
        page.locator("#findings").bounding_box()["y"] < page.locator(".cards").bounding_box()["y"]
    )
    sync.get_by_text("Show its operators").click()
    assert column(page, "operators", 1) == ["aten::item"]
    assert 0 <= page.locator("#search").bounding_box()["y"] < 900
    page.locator(".finding", has_text="bf16").get_by_text("Show its operators").click()
    assert column(page, "operators", 1) == ["aten::mm"]
    assert "together" in page.inner_text("#together")


def test_the_peak_opens_down_to_its_tensors(page, show):
    step = show(gpt(), device="L4", targets=[]).headline.prediction
    weights = page.locator("#holders > details", has_text="Weights")
    weights.locator("summary").first.press("Enter")
    weights.locator("details summary").first.click()
    # Each of the two blocks has an MLP's two matrices, of 4 x 2,048 x 2,048 floats each.
    assert re.search(r"2 . float32\[\d+, \d+\]\s+128 MiB", weights.inner_text())
    peak = f"Peak, {step.peak_memory_bytes / 2**30:.2f} GiB"
    assert page.inner_text(".readout").startswith(peak)
    page.hover("#course svg", position={"x": 60, "y": 100})
    assert not page.inner_text(".readout").startswith("Peak")
    held_bytes = sum(h.size_bytes for h in step.memory.holders if h.module is not None)
    assert column(page, "modules", 7)[0] == f"{held_bytes / 2**30:.2f} GiB"


def test_a_profiles_total_is_not_split(page, show):
    show(with_facts(small_step().load(), peak_allocated_bytes=2**32), targets=[])
    assert "not split4.00 GiB" in page.inner_text("#memory")
    assert "optimizer" not in page.inner_text("#memory")
    assert "Not split" in page.inner_text("#holders")


def test_a_search_finds_folded_layers_and_only_what_is_shown(page, show):
    show(tower(widened=1, blocks=4))
    for term, modules in (
        ("blocks.2.1", {"blocks.[0,2-3].1"}),
        ("blocks.1.1", {"blocks.1.1"}),
        ("blocks.4", set()),
        ("tests/ head aten::", {"head"}),
        ("sequential head aten::", {"head"}),
    ):
        page.fill("#search", term)
        assert set(column(page, "operators", 2)) == modules


def test_the_keyboard_keeps_its_place(page, show):
    show(large_trace(80), targets=["L4"])
    for control, focused in (
        ("#operators th button:text('Calls')", "#operators th button"),
        ("#modules button:text('stage0')", "#modules button[aria-expanded=true]"),
        ("#modules button:text('Show 10 more')", "#modules tr:nth-child(33) .name"),
        ("#more", "#operators tr:nth-child(16)"),
        ("#cost-plot .point:has-text('L4')", "#cost-plot .chosen"),
    ):
        page.press(control, "Enter")
        assert page.evaluate("(css) => document.activeElement.matches(css)", focused), control
    assert page.input_value("#gpu") == "L4"
    page.set_viewport_size({"width": 390, "height": 400})
    page.focus("#search")
    hidden = """() => document.activeElement.getBoundingClientRect().top
        < document.querySelector("nav").getBoundingClientRect().bottom"""
    page.keyboard.press("Tab")
    page.evaluate("scrollBy(0, document.getElementById('search').getBoundingClientRect().top - 9)")
    page.keyboard.press("Shift+Tab")
    assert not page.evaluate(hidden)


def test_the_roofline_of_the_traces_own_gpu_agrees_with_the_measured_table(
    page, show, measurements
):
    assessment = show(load_trace(measurements / "traces" / "h100_vgg13_train.json.gz"))
    assert page.inner_text("#roofline-basis") == "Measured on H100-SXM."
    assert "348 ms" in page.inner_text(".card:has-text('Measured step')")
    rows = page.evaluate("JSON.parse(document.getElementById('data').textContent).operators")
    convolutions = [row for row in rows if row["name"] == "aten::conv2d"]
    moved, ms = (
        sum(map(f, convolutions))
        for f in (lambda r: r["measuredWork"][1], lambda r: r["measuredMs"])
    )
    listed = next(rate for rate in assessment.measured.rates if rate.name == "aten::conv2d")
    assert moved / ms * 1000 == pytest.approx(listed.bytes_per_s, rel=0.002)
    assert "1. ConvolutionBackward0" in page.inner_text("#roofline table")
    page.select_option("#gpu", "H200")
    assert page.inner_text("#roofline-basis") == "Predicted for H200."


def test_memory_that_does_not_fit_is_struck_out_beyond_the_gpus_own(page, show):
    step = show(matmuls(weights_gib=30), device="T4", targets=[]).headline.prediction
    capacity, excess = (
        page.locator(f"#memory .{part}").bounding_box() for part in ("capacity", "excess")
    )
    assert excess["x"] == pytest.approx(capacity["x"] + capacity["width"], abs=1)
    overshoot = step.peak_memory_bytes / 2**30 / step.device.memory_gib
    assert 1 + excess["width"] / capacity["width"] == pytest.approx(overshoot, rel=0.01)


def test_light_and_dark(page, show):
    show(matmuls())
    for scheme, bright in (("light", True), ("dark", False)):
        page.emulate_media(color_scheme=scheme)
        colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
        assert (int(colour[4:].split(",")[0]) > 128) == bright
