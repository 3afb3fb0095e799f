"""The files of a run, besides its trace."""

import os
from collections.abc import Callable
from pathlib import Path

from optracker.analysis import Assessment
from optracker.errors import OpTrackerError
from optracker.files import write_atomically
from optracker.report.markdown import FINDINGS_FILE, findings_markdown
from optracker.report.page import report_html
from optracker.report.svg import summary_svg
from optracker.report.tables import operations_csv, predictions_csv
from optracker.report.timeline import timeline_json

FILES: dict[str, Callable[[Assessment], str]] = {
    "predictions.csv": predictions_csv,
    "operations.csv": operations_csv,
    "summary.svg": summary_svg,
    FINDINGS_FILE: findings_markdown,
    "report.html": report_html,
    "timeline.json": timeline_json,
}


def write_files(assessment: Assessment, folder: str | os.PathLike[str]) -> list[Path]:
    return [write_file(Path(folder, name), render(assessment)) for name, render in FILES.items()]


def write_file(path: Path, content: str) -> Path:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise OpTrackerError(f'Cannot write "{path}": {reason}.') from error
    return path
