"""Retakes docs/report.png: the top of the report that the first guide makes.

    python benchmarks/report_picture.py

It needs Chromium on PATH and the packages playwright and pillow.
"""

import io
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image

from report_size import chromium

_PICTURE = Path(__file__).resolve().parents[1] / "docs/report.png"
_JOB = """model=gpt model.layers=12 model.width=1024 model.sequence_length=512 model.batch_size=32
    optracker.precision=bf16-mixed optracker.total_steps=100000 optracker.data_wait_ms=0
    optracker.output_dir=run logger.tracking_uri=sqlite:///mlflow.db"""
_WIDTH_PX = 930
_MARGIN_PX = 8


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, chromium() as browser:
        command = [sys.executable, "-m", "optracker", "dry-run", *_JOB.split()]
        subprocess.run(command, cwd=folder, check=True)
        page = browser.new_page(
            viewport={"width": _WIDTH_PX, "height": 800}, device_scale_factor=1.5
        )
        page.goto(Path(folder, "run/report.html").as_uri())
        page.wait_for_selector("#operators tbody tr")
        gpus = page.locator("section:has(#gpus)").bounding_box()
        height_px = gpus["y"] + gpus["height"] + _MARGIN_PX
        clip = {"x": 0, "y": 0, "width": _WIDTH_PX, "height": height_px}
        picture = Image.open(io.BytesIO(page.screenshot(clip=clip, full_page=True)))
    picture.convert("RGB").quantize().save(_PICTURE, optimize=True)
    print(f"Wrote {_PICTURE}")


if __name__ == "__main__":
    main()
