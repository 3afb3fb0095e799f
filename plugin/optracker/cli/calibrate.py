"""optracker calibrate: time kernels on the GPU at hand, and write a device file."""

import argparse
import os
from pathlib import Path

from optracker.devices import Calibration
from optracker.devices.file import safe_name, write_device
from optracker.errors import OpTrackerError
from optracker.report import terminal

_HARDWARE = "cuda"  # torch's name for ROCm too


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--output",
        type=Path,
        metavar="FILE",
        help="the file to write, after which the GPU is named (default: GPU-calibrated.yaml)",
    )


def run(args: argparse.Namespace) -> int:
    # These take seconds to import, which --help should not.
    from rich.console import Console
    from rich.progress import track

    from optracker.calibration import detect, timer
    from optracker.calibration.card import calibrated_device
    from optracker.calibration.suite import suite

    card = detect.detect_card()
    gpu = card.known.name if card.known else safe_name(card.name)
    path = (args.output or Path(f"{gpu}-calibrated.yaml")).expanduser()
    _check_writable(path)

    cases = track(suite(card.dtypes), f"Timing {gpu}", console=Console(stderr=True))
    timings, layer_launch_us, skipped = timer.measure(cases, _HARDWARE)
    lines = [
        f"Skipped {len(operators)} of {', '.join(sorted(set(operators)))}: {reason}"
        for reason, operators in skipped.items()
    ]
    if not timings:
        raise OpTrackerError(" ".join([f"No kernel ran on {card.name}.", *lines]))
    calibration = Calibration(timings, layer_launch_us, detect.environment(card))
    try:
        write_device(calibrated_device(card, safe_name(path.stem), calibration), path)
    except OSError as error:
        raise OpTrackerError(f"Cannot write {path}: {error.strerror}.") from None
    if not card.known:
        lines.append(
            f"{card.name} is not in the catalogue, so its peaks, bandwidth and power are estimates."
            " Put its interconnect in the file before you predict several of them."
        )
    use = f"Wrote {len(timings)} timings to {path}. Pass that path wherever a GPU is named."
    terminal.show(terminal.paragraphs(terminal.notes(lines), [use]))
    return 0


def _check_writable(path: Path) -> None:
    """Refuse an unwritable path before the minutes of timing, not after them."""
    if os.path.lexists(path):
        raise OpTrackerError(f"{path} exists. Remove it, or name another file with --output.")
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise OpTrackerError(f"Cannot write in {path.parent}. Name another file with --output.")
