"""A comparison as text."""

from optracker.analysis import units
from optracker.analysis.comparison import Comparison, ModuleChange, Side
from optracker.report import terminal, text, wording
from optracker.report.figures import fit, step_range

_OPERATIONS = 4


def comparison_table(comparison: Comparison, names: tuple[str, str], top: int) -> str:
    before, after = comparison.before, comparison.after
    if after.prediction is None:
        where = dict.fromkeys(wording.hardware(side.trace) for side in (before, after))
        basis = f"Measured on {' and '.join(where)}:"
    else:
        basis = (
            f"Predicted on {after.prediction.device.name}, unanchored, without the wait for data:"
        )
    old, new = _figures(before), _figures(after)
    totals = [("", "A", "B"), *((name, old[name], new[name]) for name in old)]
    changes = [*comparison.modules[:top], *comparison.outside]
    hidden = len(comparison.modules[top:])
    return terminal.paragraphs(
        [f"{side}: {text.plain(name)}" for side, name in zip("AB", names, strict=True)],
        [*text.wrapped(basis), *text.table(totals)],
        [
            *(_changes(changes) if changes else []),
            *([f"{hidden} more: --top {hidden + top} shows them all."] if hidden else []),
        ],
        _named("Added", comparison.added_modules),
        _named("Removed", comparison.removed_modules),
        [_outcome(comparison)],
    )


def _figures(side: Side) -> dict[str, str]:
    figures, step = {"step ms": units.figure(side.step_ms, 4)}, side.prediction
    if step is None:
        return figures
    peak_bytes = step.peak_memory_bytes
    return figures | {
        "80% range": step_range(step.low_ms, step.high_ms),
        "with the loader, ms": units.figure(side.loaded_step_ms or 0.0, 4),
        "device time ms": units.figure(step.device_time_ms, 4),
        "bound by": step.bound_by,
        "precision": step.options.precision,
        "memory GiB": units.UNKNOWN if peak_bytes is None else units.gib(peak_bytes),
        "fits": fit(step.fits, step.tight),
    }


def _signed(change_ms: float) -> str:
    return f"{'+' if change_ms > 0 else ''}{units.figure(change_ms, 2)}"


def _changes(changes: list[ModuleChange]) -> list[str]:
    rows = [("module, and its operations", "", "A ms", "B ms", "change")]
    for module in changes:
        times = (units.figure(module.before_ms, 2), units.figure(module.after_ms, 2))
        rows.append((module.label, module.status, *times, _signed(module.change_ms)))
        for op in module.operations[:_OPERATIONS]:
            label = f"  {op.key.name} {op.key.shapes}".rstrip()
            rows.append((label, op.status, "", "", _signed(op.change_ms)))
        if rest := module.operations[_OPERATIONS:]:
            rest_ms = sum(op.change_ms for op in rest)
            rows.append((f"  {len(rest)} more", "", "", "", _signed(rest_ms)))
    return text.table(rows, left=(0, 1))


def _named(title: str, modules: list[str]) -> list[str]:
    """List the modules under a title, in full however long their names are."""
    return [f"{title} modules:", *(f"  {text.plain(name)}" for name in modules)] if modules else []


def _outcome(comparison: Comparison) -> str:
    if comparison.change:
        direction = "longer" if comparison.change > 0 else "shorter"
        return f"B's step is {units.percent(abs(comparison.change))} {direction} than A's."
    lists = (
        comparison.modules,
        comparison.outside,
        comparison.added_modules,
        comparison.removed_modules,
    )
    return "The step takes the same time." if any(lists) else "No change."
