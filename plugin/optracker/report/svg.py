"""summary.svg: each GPU's step, small enough to sit beside other runs' in Compare Runs.

There they are compared by eye, so all have the same axis, which therefore is logarithmic.
"""

import math
from html import escape

from optracker.analysis import Assessment, Estimate
from optracker.analysis.breakdown import step_split_ms
from optracker.report import text, wording
from optracker.report.figures import UNSUPPORTED

COLOURS = {
    "data": "#d98e04",
    "host_work": "#b5541c",
    "forward": "#2f6fde",
    "backward": "#17a08b",
    "optimizer": "#8a5cd6",
    "other": "#7d8899",
    "communication": "#d6548c",
    "offload": "#7a9a1e",
    "host": "#d3d8e0",
}
_INK, _MUTED, _ALARM = "#1b2330", "#5d6879", "#c22f2f"
_WIDTH, _MARGIN, _ROW = 360, 16, 32
_TICKS = ("1 ms", "10 ms", "100 ms", "1 s", "10 s", "100 s")
_DECADES_BEFORE = 0.5  # of the first tick


def summary_svg(assessment: Assessment) -> str:
    step = assessment.headline.prediction
    parts = [
        _text(_MARGIN, 22, text.shortened(wording.subject(assessment.trace), 42), bold=True),
        _text(
            _MARGIN, 40, text.shortened(f"Predicted in {wording.scenario(step)}", 56), _MUTED, 11
        ),
    ]
    y = 64
    for estimate in assessment.estimates:
        parts += _row(estimate, y)
        y += _ROW
    for decade, tick in enumerate(_TICKS):
        anchor = "end" if tick == _TICKS[-1] else "middle"
        parts.append(_text(_x(10**decade), y - 4, tick, _MUTED, 11, anchor=anchor))
    y += 18
    for name in assessment.unsupported:
        parts.append(_text(_MARGIN, y, f"{text.shortened(name, 30)}: {UNSUPPORTED}", _MUTED))
        y += 18
    split = {part: ms for part, ms in step_split_ms(step).items() if ms}
    parts += _split(step.device.name, split, y)
    height = y + 34 + 16 * math.ceil(len(split) / 3)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" '
        f'viewBox="0 0 {_WIDTH} {height}" font-family="system-ui, Helvetica, Arial, sans-serif">\n'
        + "\n".join([_box(0, 0, _WIDTH, height, "#fff"), *parts])
        + "\n</svg>\n"
    )


def _x(ms: float) -> float:
    """A step beyond the axis sits at its end."""
    share = (math.log10(max(ms, 1e-9)) + _DECADES_BEFORE) / (len(_TICKS) - 1 + _DECADES_BEFORE)
    return round(_MARGIN + min(max(share, 0.0), 1.0) * (_WIDTH - 2 * _MARGIN), 1)


def _row(estimate: Estimate, y: int) -> list[str]:
    step, cells = estimate.prediction, wording.gpu_cells(estimate)
    figures, colour, mark = (
        f"{cells['step ms']} ms ({cells['80% range']})",
        _INK,
        COLOURS["forward"],
    )
    if step.fits is False:
        figures, colour, mark = f"{figures}, does not fit", _ALARM, _ALARM
    elif step.fit_doubts:
        figures += estimate.fit_remark
    elif estimate.cost_usd is not None:
        figures += f", {cells['cost']}"
    return [
        _text(
            _MARGIN, y, text.shortened(cells["GPU"], max(44 - len(figures), 9)), colour, bold=True
        ),
        _text(_WIDTH - _MARGIN, y, figures, colour, anchor="end"),
        _box(_MARGIN, y + 9, _WIDTH - 2 * _MARGIN, 1, COLOURS["host"]),
        *(_box(_x(10**decade), y + 6, 1, 7, COLOURS["host"]) for decade in range(len(_TICKS))),
        _box(_x(step.low_ms), y + 8, _x(step.high_ms) - _x(step.low_ms), 3, mark),
        f'<circle cx="{_x(step.run_time_ms)}" cy="{y + 9.5}" r="4" fill="{mark}"/>',
    ]


def _split(gpu: str, split_ms: dict[str, float], y: int) -> list[str]:
    parts = [_text(_MARGIN, y, f"Shares of the step on {text.shortened(gpu, 30)}", _MUTED, 11)]
    x, step_ms = float(_MARGIN), sum(split_ms.values())
    for position, (part, ms) in enumerate(split_ms.items()):
        width = ms / step_ms * (_WIDTH - 2 * _MARGIN)
        parts.append(_box(x, y + 6, width, 11, COLOURS[part]))
        x += width
        row, column = divmod(position, 3)
        left, line = _MARGIN + column * 110, y + 34 + row * 16
        parts += [
            _box(left, line - 9, 9, 9, COLOURS[part]),
            _text(left + 13, line, part.replace("_", " "), _MUTED, 11),
        ]
    return parts


def _box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="{height}" fill="{colour}"/>'


def _text(
    x: float,
    y: float,
    words: str,
    colour: str = _INK,
    size: int = 12,
    *,
    bold: bool = False,
    anchor: str = "start",
) -> str:
    return (
        f'<text x="{x}" y="{y}" fill="{colour}" font-size="{size}" text-anchor="{anchor}" '
        f'font-weight="{600 if bold else 400}">{escape(text.plain(words))}</text>'
    )
