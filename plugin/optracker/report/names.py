"""Shortens the paths of modules, and keeps the parts that tell them apart."""

from collections.abc import Sequence

from rich.cells import cell_len

from optracker.report import text

_GAP = ".."


def shortened_names(names: Sequence[str], cells: int) -> list[str]:
    """Each name in at most `cells` columns. Whole parts go first, the least telling before."""
    paths = [text.plain(name).replace("..", "\0").split(".") for name in names]  # as in [0,2..30]
    return [_shortened(path, [each for each in paths if each != path], cells) for path in paths]


def _shortened(path: list[str], others: list[list[str]], cells: int) -> str:
    telling = _telling(path, others)

    def worth(at: int) -> tuple[bool, bool, int]:
        return at in telling, at == len(path) - 1, at

    kept = sorted(range(len(path)), key=worth)
    while len(kept) > 1 and cell_len(_joined(path, kept)) > cells:
        del kept[0]
    name = _joined(path, kept)
    return text.shortened(name if cell_len(name) <= cells else name.strip("."), cells)


def _telling(path: list[str], others: list[list[str]]) -> set[int]:
    """The last part, and for each name that those so far do not rule out, where it branches off."""
    telling = {len(path) - 1}
    for other in others:
        parts = iter(other)
        if other[-1] == path[-1] and all(path[at] in parts for at in sorted(telling)):
            differing = (at for at, part in enumerate(path) if other[at : at + 1] != [part])
            telling.add(next(differing, 0))
    return telling


def _joined(path: list[str], kept: list[int]) -> str:
    """A gap stands for the parts that are left out."""
    name, last = "", -1
    for at in sorted(kept):
        name += ("." if name else "") if at == last + 1 else "..."
        name, last = name + path[at], at
    return (name if last == len(path) - 1 else f"{name}...").replace("\0", _GAP)
