"""Users' names as harmless text, and tables of aligned columns."""

import textwrap
from collections.abc import Container, Sequence
from itertools import zip_longest

from rich.cells import cell_len, set_cell_size

WIDTH = 80

_GAP = "  "


def plain(text: str) -> str:
    """`text` with control characters spelled out, so that it cannot move a terminal's cursor."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def shortened(text: str, cells: int) -> str:
    """Shorten text to `cells` columns by dropping its middle."""
    text = plain(text)
    if cell_len(text) <= cells:
        return text
    start = set_cell_size(text, (cells - 3) // 2)
    return start + ending(text, cells - cell_len(start))


def ending(text: str, cells: int) -> str:
    """Shorten text to `cells` columns from its start: a module's path says most at its end."""
    text = plain(text)
    return text if cell_len(text) <= cells else f"...{set_cell_size(text[::-1], cells - 3)[::-1]}"


def wrapped(text: str, indent: str = "") -> list[str]:
    """Lines that fit. Those after the first start with `indent`."""
    text = plain(text)
    for columns in (WIDTH, WIDTH * 3 // 4, WIDTH // 2):  # textwrap takes wide characters for narrow
        lines = textwrap.wrap(text, columns, subsequent_indent=indent, break_on_hyphens=False)
        if all(cell_len(line) <= WIDTH for line in lines):
            break
    return lines


def table(
    rows: Sequence[Sequence[str]],
    left: Container[int] = (0,),
    elastic: int = 0,
    cells: int = WIDTH,
) -> list[str]:
    """Columns are aligned right unless in `left`. The `elastic` one is cut to make them fit."""
    texts = [list(map(plain, row)) for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*texts, strict=True)]
    gap = _GAP if sum(widths) + len(_GAP) * (len(widths) - 1) <= cells else " "
    excess = sum(widths) + len(gap) * (len(widths) - 1) - cells
    if excess > 0:
        widths[elastic] = max(widths[elastic] - excess, min(widths[elastic], 9))
    lines = []
    for row in texts:
        row[elastic] = shortened(row[elastic], widths[elastic])
        padded = [
            _padded(cell, size, position in left)
            for position, (cell, size) in enumerate(zip(row, widths, strict=True))
        ]
        lines.append(gap.join(padded).rstrip())
    return lines


def side_by_side(first: Sequence[str], second: Sequence[str], second_at: int) -> list[str]:
    rows = zip_longest(first, second, fillvalue="")
    return [(_padded(left, second_at, True) + right).rstrip() for left, right in rows]


def _padded(text: str, cells: int, left: bool) -> str:
    padding = " " * (cells - cell_len(text))
    return text + padding if left else padding + text
