"""The summary of a run, on one screen: how long and how much, does it fit, and what to fix."""

import math
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence

from rich.cells import cell_len

from optracker.analysis import Assessment, Finding, units
from optracker.analysis.breakdown import costliest, layer_label
from optracker.analysis.holders import peak_sentence
from optracker.analysis.labels import short_source
from optracker.prediction.operations import BLACKLISTED
from optracker.report import figures, measurements, text, wording
from optracker.report.names import shortened_names

Item = list[str]
"""Lines that an update prints together or not at all. One without lines parts two paragraphs."""

_FINDINGS = _COSTLIEST = _ACHIEVED = 3
_NOTES = 3
_NAME_CELLS = 30
_NOTABLE_WAIT = 1.03
_WORTH_REPEATING = 0.03
_FED = "without this machine's wait for data, loggers and long Python"
_NUMBER = re.compile(r"\d[\d,]*\.?\d*")


def summary(assessment: Assessment, *, folder: str | os.PathLike[str] | None = None) -> str:
    return joined(items_of(assessment, folder))


def items_of(assessment: Assessment, folder: str | os.PathLike[str] | None = None) -> list[Item]:
    trace, step = assessment.trace, assessment.headline.prediction
    measured = [
        *measurements.sentences(trace, assessment.measured),
        measurements.self_check(assessment),
    ]
    is_dry = trace.facts.origin == "dry"
    subject = wording.subject(trace).rpartition(", ")[0]
    if "batch " in wording.scenario(step):
        subject = subject.partition(", batch ")[0]
    achieved = measurements.achieved_rows(assessment.measured)[:_ACHIEVED]
    items = [
        text.wrapped(
            f"optracker: {subject}, {wording.scenario(step)}{', dry run' if is_dry else ''}"
        ),
        text.wrapped("" if is_dry else " ".join(filter(None, measured))),
        text.table([measurements.ACHIEVED_HEADER, *achieved]) if achieved else [],
        None,
        *_gpus(assessment),
        None,
        *_advice(assessment),
        text.wrapped(peak_sentence(step) or ""),
        text.wrapped(_costliest(assessment)),
        None,
        *([notes([note]) for note in _notes(assessment)]),
        # Never wrapped, so that it can be copied and clicked.
        [f"Files:  {text.plain(os.fspath(folder))}"] if folder else [],
    ]
    return [item or [] for item in items if item != []]


def joined(items: Sequence[Item]) -> str:
    return "\n".join(line for item in items for line in item or [""]).strip("\n")


def update(old: Sequence[Item], new: Sequence[Item]) -> str:
    """What a reader of the old summary has not seen. It is empty if that is nothing."""
    changed = [item for item in new if item and not any(_is_alike(item, each) for each in old)]
    return (
        joined([["optracker: what has changed since the summary above"], *changed])
        if changed
        else ""
    )


def show(report: str) -> None:
    """Print it whole, also where the stream cannot encode a user's name."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(report.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def paragraphs(*blocks: Iterable[str]) -> str:
    return "\n\n".join(filter(None, map("\n".join, blocks)))


def notes(sentences: list[str]) -> list[str]:
    return [line for sentence in sentences for line in text.wrapped(f"- {sentence}", "  ")]


def _is_alike(item: Item, other: Item) -> bool:
    one, two = " ".join(item), " ".join(other)
    if _NUMBER.sub("0", one).split() != _NUMBER.sub("0", two).split():
        return False
    numbers = ([float(n.replace(",", "")) for n in _NUMBER.findall(each)] for each in (one, two))
    return all(math.isclose(a, b, rel_tol=_WORTH_REPEATING) for a, b in zip(*numbers, strict=True))


def _gpus(assessment: Assessment) -> Iterator[Item]:
    steps, goal, estimates = assessment.predictions, assessment.goal, assessment.estimates
    picks = goal.picks(estimates)
    titles = {id(pick): title.lower().partition(" ")[0] for title, pick in picks}
    rows = []
    for estimate in estimates:
        step, cells = estimate.prediction, figures.cells_of(estimate)
        memory = "-" if step.memory is None else f"{cells['GiB']} of {step.device.memory_gib:.0f}"
        name = estimate.name if estimate.gpus > 1 else step.device.name
        title = titles.get(id(estimate), "") if len(estimates) > 1 else ""
        rows.append(cells | {"GPU": name, "memory GiB": memory, "": title})
    rows += [{"GPU": name, "step ms": figures.UNSUPPORTED} for name in assessment.unsupported]
    is_held_up = any(step.run_time_ms > _NOTABLE_WAIT * step.fed_step_ms for step in steps.values())
    table, fed = _table(rows, with_fed=is_held_up), f"Fed: {_FED}."
    names = [text.plain(row["GPU"]) for row in rows]
    if is_held_up and not all(map(str.startswith, table[1:], names)):  # a name was cut
        first = assessment.headline
        table = _table(rows, with_fed=False)
        fed = f"Fed, {_FED}: {units.figure(first.prediction.fed_step_ms)} ms on {first.name}."
    yield table
    if is_held_up:
        yield text.wrapped(fed)
    if full := [f"{s.out_of_memory_step:,} on {name}" for name, s in steps.items() if s.fills_up]:
        yield text.wrapped(f"Growth fills the memory near step {', '.join(full)}.")
    yield text.wrapped(wording.full_hosts(steps.values()))
    yield text.wrapped(wording.run_scope(estimates))
    if not picks or goal.limits:
        yield text.wrapped(assessment.recommendation)


def _table(rows: Sequence[Mapping[str, str]], with_fed: bool) -> Item:
    headings = ["GPU", "step ms", "80% range", *(["fed ms"] if with_fed else [])]
    headings += ["memory GiB", "fits", "run", "cost", ""]
    lines = [[row.get(heading, "") for heading in headings] for row in rows]
    return text.table([headings, *lines], left=[0, headings.index("fits"), len(headings) - 1])


def _advice(assessment: Assessment) -> Iterator[Item]:
    findings = assessment.findings
    shown = findings[:_FINDINGS]
    lead = "What would help most:" if shown else "Nothing that we look for would gain 2%."
    yield text.wrapped(f"{assessment.verdict} {lead}")
    for number, finding in enumerate(shown, 1):
        yield _finding(number, finding)
    together = assessment.diagnosis.together(shown) if len(shown) > 1 else None
    rest = [f"Together: {together}."] if together and str(together) else []
    if more := len(findings) - len(shown):
        rest.append(f"{more} more {'is' if more == 1 else 'are'} in the report.")
    yield text.wrapped(" ".join(rest))


def _finding(number: int, finding: Finding) -> Item:
    """The gain stands at the right margin, on the message's last line if there is room."""
    line = f"{short_source(finding.source)}  " if finding.source else ""
    *lines, last = text.wrapped(f"{number}. {line}{finding.message}", "   ")
    if (room := text.WIDTH - cell_len(last)) > len(finding.gain) + 1:
        return [*lines, (last + finding.gain.rjust(room)).rstrip()]
    return [*lines, last, *(each.rjust(text.WIDTH) for each in text.wrapped(finding.gain))]


def _costliest(assessment: Assessment) -> str:
    step, layers = assessment.headline.prediction, assessment.layers
    modules = costliest(step, assessment.trace, lambda op: layer_label(op, layers))
    shown = modules[:_COSTLIEST] + [row for row in modules[_COSTLIEST:] if row[0] == BLACKLISTED]
    names = shortened_names([name for name, _ in shown], _NAME_CELLS)
    shares = [units.percent(ms / step.device_time_ms) for _, ms in shown]
    listed = ", ".join(map(" ".join, zip(names, shares, strict=True)))
    return f"Costliest: {listed}." if shown else ""


def _notes(assessment: Assessment) -> list[str]:
    """A note that other GPUs repeat with their own figures is said once."""
    gists: dict[str, str] = {}
    is_told = any(each.kind == "growth" for each in assessment.findings[:_FINDINGS])
    for note in wording.caveats(assessment):
        if is_told and note.startswith("Memory builds up") and note.endswith("for good."):
            continue
        gist = note.partition(": ")[2] if note.startswith(tuple(assessment.predictions)) else note
        gists.setdefault(_NUMBER.sub("0", gist or note), note)
    told = list(gists.values())
    if len(told) > _NOTES + 1:
        told[_NOTES:] = [f"{len(told) - _NOTES} more notes are in the report."]
    return told
