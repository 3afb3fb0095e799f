"""The size of report.html for a large trace, and its time to open.

    python benchmarks/report_size.py

Opening needs Chromium on PATH and the playwright package.
"""

import shutil
import statistics
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from optracker.analysis import assess
from optracker.report.page import report_html
from optracker.trace import Call, Operation, RunFacts, Step, TensorSpec, Trace

_OFFLINE = (
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)


def large_trace(operations: int, name_length: int = 30) -> Trace:
    """The worst case for grouping: no two modules have the same shapes, so that none folds."""
    recorded = []
    for position in range(operations):
        layer, part = divmod(position, 2)
        inputs = (TensorSpec((64 + layer, 512), "float32"), TensorSpec((512, 512), "float32"))
        module = f"stage{layer // 100}.{f'layer{layer}'.rjust(name_length, 'x')}"
        call, source = Call("aten::mm", inputs), f"model.py:{layer}"
        recorded.append(Operation(call, 0, "backward" if part else "forward", module, source))
    return Trace((Step(0, tuple(recorded)),), RunFacts(origin="dry", model="Large"))


def chromium_path() -> str | None:
    return next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)


@contextmanager
def chromium() -> Iterator[Any]:
    """A browser that reaches nothing but this machine."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium_path(), args=list(_OFFLINE))


def open_seconds(path: Path) -> tuple[float, float]:
    """From navigation until the drawn page is painted: wall time, and the tab's CPU time.

    Each is the median of five fresh tabs.
    """
    painted = "new Promise(done => requestAnimationFrame(() => setTimeout(done)))"
    wall_s, cpu_s = [], []
    with chromium() as browser:
        for _ in range(5):
            page = browser.new_page()
            tools = page.context.new_cdp_session(page)
            tools.send("Performance.enable")
            page.goto(path.as_uri())
            page.wait_for_selector("#operators tbody tr")
            wall_s.append(page.evaluate(f"{painted}.then(() => performance.now())") / 1000)
            metrics = tools.send("Performance.getMetrics")["metrics"]
            cpu_s += [metric["value"] for metric in metrics if metric["name"] == "ProcessTime"]
            page.close()
    return statistics.median(wall_s), statistics.median(cpu_s)


def main() -> None:
    assessment = assess(large_trace(100_000))
    page = report_html(assessment).encode()
    print(f"{len(assessment.estimates)} GPUs: {len(page) / 1e6:.2f} MB")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "report.html")
        path.write_bytes(page)
        print("opened in {:.2f} s ({:.2f} s of CPU time)".format(*open_seconds(path)))


if __name__ == "__main__":
    main()
