"""A plan as text and as JSON."""

import json
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from optracker.analysis.assessment import unmodelled_note
from optracker.analysis.planning import Plan
from optracker.analysis.rows import Row
from optracker.analysis.savings import Saving, against_baseline
from optracker.prediction.resolving import resolve_options
from optracker.report import prices, terminal, text, wording
from optracker.report.figures import cells_of, figures_of
from optracker.what_ifs import WHAT_IFS

_NEAREST_ROWS = 8
_LEFT = ("GPUs", "instances", "precision", "fits")
_INDENT = "   "

Savings = tuple[Saving | None, Saving | None]
"""What other arithmetic would save, and what another framework would."""


def plan_summary(plan: Plan, savings: Savings = (None, None), top: int | None = None) -> str:
    """The shortlist or the `top` rows, and the code for the first."""
    if top is not None or not plan.allowed:
        table = _ranked(plan, top or _NEAREST_ROWS, batches=False)
    else:
        table = _shortlist(plan)
    baseline = text.wrapped(against_baseline(plan))
    fixed = [line for sentence in plan.fixed for line in text.wrapped(sentence)]
    fixed += [line for saving in savings for line in text.wrapped(str(saving or ""))]
    if (best := plan.best) is None:
        return terminal.paragraphs(*table, [*baseline, *fixed], _notes(plan, plan.estimates[0]))
    return terminal.paragraphs(
        *table,
        [*text.wrapped(plan.recommendation), *baseline],
        fixed,
        text.wrapped(f"To run on {prices.quote(best)}"),
        map(text.plain, best.code.splitlines()),
        _notes(plan, best),
    )


def plan_table(plan: Plan, top: int, *, batches: bool = False) -> str:
    """`batches`: each row has a batch size of its own, which is shown with its throughput."""
    first = plan.listed[0]
    advice = [*text.wrapped(plan.recommendation), *text.wrapped(first.verdict)]
    return terminal.paragraphs(
        *_ranked(plan, top, batches), advice if plan.allowed else [], _notes(plan, first)
    )


def plan_json(plan: Plan, savings: Savings = (None, None)) -> str:
    saving, ported = savings
    options = [
        _row_json(row)
        | {"excluded": plan.goal.objection(row), "shortlisted": row in plan.shortlist}
        for row in plan.listed
    ]
    document = {
        "best": options[0] if plan.allowed else None,
        "recommendation": plan.recommendation,
        "baseline": plan.baseline and figures_of(plan.baseline),
        "against_baseline": against_baseline(plan) or None,
        "fixed": list(plan.fixed),
        "options": options,
        "unsupported": list(plan.unsupported),
        "saving": saving and _row_json(saving.row),
        "other_framework": ported and _row_json(ported.row),
    }
    return json.dumps(document, indent=2)


def _row_json(row: Row) -> dict[str, Any]:
    return figures_of(row) | {
        "instance": row.rent and row.rent.instance,
        "price_date": prices.dated(row.rent.basis) if row.rent and row.rent.basis else None,
        "what_ifs": row.what_ifs,
        "trainer_args": row.trainer_args,
        "code": row.code,
        "cautions": row.cautions,
    }


def recipe_words(plan: Plan, row: Row) -> str:
    """What tells a row from the traced job, and what to mind."""
    differing = (
        name
        for name in WHAT_IFS.keys() - {"gpus", "nodes", *row.recipe._fields}
        if len({other.what_if.get(name) for other in plan.estimates}) > 1
    )
    given = [f"{name}={row.what_if.get(name)}" for name in sorted(differing)]
    nodes, precision = row.prediction.options.nodes, row.prediction.options.precision
    if "precision" not in row.what_if and precision != resolve_options(plan.trace).precision:
        given.append(precision)  # on a GPU without bf16
    if nodes > 1:
        given.append(f"{nodes} nodes")
    changes = [*given, *row.changes]
    return "; ".join([", ".join(changes) or "as traced", *row.cautions])


def _title(plan: Plan, rows: Sequence[Row], what: str) -> list[str]:
    precisions = {row.prediction.options.precision for row in rows}
    precision = f" in {precisions.pop()}" if len(precisions) == 1 else ""
    return [
        *text.wrapped(f"optracker: {wording.subject(plan.trace)}"),
        *text.wrapped(f"Predicted{precision}, {what}:"),
    ]


def _shortlist(plan: Plan) -> list[list[str]]:
    rows = plan.shortlist
    lines = [line for body in _table(plan, rows, batches=False) for line in body]
    title = _title(plan, rows, "the runs worth choosing among, the recommended one first")
    return [title, [*lines, *_remainder(plan, rows)], _scope(rows)]


def _ranked(plan: Plan, top: int, batches: bool) -> list[list[str]]:
    rows = plan.listed[:top]
    lines, *bodies = _table(plan, rows, batches)
    headed = zip((_heading(plan, row) for row in rows), bodies, strict=True)
    for heading, group in groupby(headed, key=lambda pair: pair[0]):
        lines += [*text.wrapped(heading), *(line for _, body in group for line in body)]
    lead = "" if rows[0] is plan.estimates[0] else "the recommended run and then the others "
    title = _title(plan, rows, f"{lead}ranked by {plan.goal.rank_by}")
    return [title, [*lines, *_remainder(plan, rows)], _scope(rows)]


def _table(plan: Plan, rows: Sequence[Row], batches: bool) -> list[list[str]]:
    """The lines of the header, then those of each row."""
    cells = [_cells(row, batches) for row in rows]
    columns = [name for name in cells[0] if any(each[name] for each in cells)]
    left = [position for position, name in enumerate(columns) if name in _LEFT]
    header, *body = text.table(
        [columns, *([each[name] for name in columns] for each in cells)], left
    )
    plain = (
        batches and all(row.gpus == 1 for row in rows) and len(rows) == len({r.name for r in rows})
    )
    recipes = (
        [] if plain else text.wrapped(_INDENT + recipe_words(plan, row), _INDENT) for row in rows
    )
    return [[header], *([line, *recipe] for line, recipe in zip(body, recipes, strict=True))]


def _cells(row: Row, batches: bool) -> dict[str, str]:
    """A column that is empty in all rows goes: not all fit in 80 cells, and JSON has them all."""
    cells, step = cells_of(row), row.prediction
    capacity = f"{step.device.memory_gib:.0f}"
    instances = prices.machines(row)
    doubt = " fit unknown" if step.fits is None else ""
    if step.near_limit:
        doubt = "" if step.overflows else " may not fit"  # An overflow's heading says so.
    doubt = doubt or (" at first" if step.fills_up else "")
    doubt = " host full" if step.host_overflows else doubt
    return {
        "GPUs": prices.hardware(row),
        "instances": instances,
        "batch": str(step.options.batch_size) if batches else "",
        "samples/s": cells["samples/s"] if batches else "",
        "step ms": "" if batches or instances else cells["step ms"],
        "run": cells["run"],
        "80% range": cells["run range"],
        "cost": cells["cost"],
        "GiB": cells["fits"] if step.memory is None else f"{cells['GiB']}/{capacity}{doubt}",
    }


def _heading(plan: Plan, row: Row) -> str:
    if row.prediction.overflows:
        return "-- out of memory --" if row.prediction.fits is False else "-- may not fit --"
    return f"-- not within {plan.goal.limits} --" if plan.goal.objection(row) else ""


def _remainder(plan: Plan, shown: Sequence[Row]) -> list[str]:
    rest = [row for row in plan.estimates if row not in shown]
    too_small = sum(row.prediction.fits is False for row in rest)
    unfit = f" ({too_small} without enough memory)" if too_small else ""
    words = f"{len(rest)} more{unfit}: --top {len(plan.estimates)} shows them all."
    return text.wrapped(words) if rest else []


def _scope(rows: Sequence[Row]) -> list[str]:
    length = rows[0].with_length().length
    scope = wording.run_scope(rows, length.steps)
    if any(row.with_length().steps != length.steps for row in rows):
        scope += " A row with a larger global batch sees the same samples in fewer steps."
    return text.wrapped(scope)


def _notes(plan: Plan, row: Row) -> list[str]:
    unmodelled = filter(None, [unmodelled_note(row.prediction)])
    notes = [*plan.unsupported, *unmodelled, *plan.trace.notes, *row.prediction.notes]
    return terminal.notes(list(dict.fromkeys(notes)))
