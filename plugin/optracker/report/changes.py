"""A comparison as text."""

from collections.abc import Iterator, Sequence, Sized

from optracker.analysis import units
from optracker.analysis.comparison import Comparison, ModuleChange, Side
from optracker.analysis.labels import short_source
from optracker.report import terminal, text, wording
from optracker.report.figures import fit

TOP = 10
"""The modules and the lines that are listed by default."""

_OPERATIONS = 4


def comparison_table(
    comparison: Comparison, names: tuple[str, str], top: int, regressions: Sequence[str] = ()
) -> str:
    return terminal.paragraphs(
        sides(names),
        [*basis(comparison), *text.table(totals(comparison))],
        changed_modules(comparison, top),
        changed_lines(comparison, top),
        _named("Added", comparison.added_modules),
        _named("Removed", comparison.removed_modules),
        ["New findings:", *found] if (found := new_findings(comparison)) else [],
        [line for each in (*outcome(comparison), *regressions) for line in text.wrapped(each)],
    )


def sides(names: tuple[str, str]) -> list[str]:
    return [f"{side}: {text.plain(name)}" for side, name in zip("AB", names, strict=True)]


def basis(comparison: Comparison) -> list[str]:
    before, after = comparison.before, comparison.after
    if after.prediction is None:
        where = dict.fromkeys(wording.hardware(side.trace) for side in (before, after))
        return text.wrapped(f"Measured on {' and '.join(where)}:")
    name = after.prediction.device.name
    return text.wrapped(f"Predicted on {name}, unanchored, without the wait for data:")


def totals(comparison: Comparison) -> list[tuple[str, str, str]]:
    before, after = comparison.before, comparison.after
    old, new = _figures(before), _figures(after)
    rows = [("", "A", "B"), *((name, old[name], new[name]) for name in old)]
    if after.prediction is None and before.peak_bytes and after.peak_bytes:
        rows.append(("allocated GiB", units.gib(before.peak_bytes), units.gib(after.peak_bytes)))
    if before.growth_bytes or after.growth_bytes:
        rows.append(("growth, MiB a step", _mib(before.growth_bytes), _mib(after.growth_bytes)))
    return rows


def changed_modules(comparison: Comparison, top: int) -> list[str]:
    changes = [*comparison.modules[:top], *comparison.outside]
    return [*(_changes(changes) if changes else []), *_more(comparison.modules, top)]


def changed_lines(comparison: Comparison, top: int) -> list[str]:
    rows = [("line, with its backward", "", "A ms", "B ms", "change")]
    for line in comparison.lines[:top]:
        source = short_source(line.after_source or f"{line.before_source} of A")
        times = (units.figure(line.before_ms, 2), units.figure(line.after_ms, 2))
        rows.append((source, line.status, *times, _signed(line.change_ms)))
    return [*text.table(rows, left=(0, 1)), *_more(comparison.lines, top)] if rows[1:] else []


def new_findings(comparison: Comparison) -> list[str]:
    return [line for each in comparison.new_findings for line in text.wrapped(f"- {each}", "  ")]


def _more(changes: Sized, top: int) -> list[str]:
    count = len(changes)
    return [f"{count - top} more: --top {count} shows them all."] if count > top else []


def _mib(size_bytes: float) -> str:
    return units.figure(size_bytes / 2**20, 2)


def _figures(side: Side) -> dict[str, str]:
    figures, step = {"step ms": units.figure(side.step_ms, 4)}, side.prediction
    if step is None:
        return figures
    peak_bytes = step.peak_memory_bytes
    return figures | {
        "80% range": units.span(step.low_ms, step.high_ms),
        "with the loader, ms": units.figure(side.loaded_step_ms or 0.0, 4),
        "device time ms": units.figure(step.device_time_ms, 4),
        "bound by": step.bound_by,
        "precision": step.options.precision,
        "memory GiB": units.UNKNOWN if peak_bytes is None else units.gib(peak_bytes),
        "fits": fit(step.fits, step.tight, step.near_limit),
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


def outcome(comparison: Comparison) -> list[str]:
    """The result in sentences, which hold no name of the user's."""
    memory = list(_memory(comparison))
    if comparison.change:
        direction = "longer" if comparison.change > 0 else "shorter"
        share = units.percent(abs(comparison.change))
        return [f"B's step is {share} {direction} than A's.", *memory]
    lists = (
        memory,
        comparison.modules,
        comparison.outside,
        comparison.added_modules,
        comparison.removed_modules,
        comparison.lines,
        comparison.new_findings,
    )
    return ["The step takes the same time.", *memory] if any(lists) else ["No change."]


def _memory(comparison: Comparison) -> Iterator[str]:
    before, after = comparison.before, comparison.after
    if change := comparison.memory_change:
        direction = "larger" if change > 0 else "smaller"
        yield f"B's peak memory is {units.percent(abs(change))} {direction}."
    old, new = before.prediction, after.prediction
    if old is None or new is None:
        return
    if (old.memory is None) != (new.memory is None):
        yield f"{'A' if old.memory is None else 'B'}'s memory is unknown."
    elif before.growth_bytes != after.growth_bytes:
        grown, was = _mib(after.growth_bytes), _mib(before.growth_bytes)
        yield f"B's memory grows by {grown} MiB in every step, and A's by {was}."
    if comparison.stops_fitting:
        verb = "no longer fits" if new.fits is False else "may no longer fit"
        full = f": it is full near step {new.out_of_memory_step:,}" if new.fills_up else ""
        yield f"B {verb} the GPU{full}."
    elif new.near_limit and not old.near_limit:
        yield "B may not fit: its memory is too close to the GPU's to call."
    elif new.fits != old.fits:
        yield {True: "B fits.", False: "B does not fit.", None: "B's fit is unknown."}[new.fits]
