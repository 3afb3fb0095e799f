"""Score the findings on jobs with one planted mistake each. It takes some minutes, and no GPU.

    python benchmarks/twins/score.py [PAIR ...] [--output FOLDER]

A saving is judged against the difference between the predictions of the job and of its twin.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

sys.path.append(str(Path(__file__).resolve().parents[1]))

from optracker import Device, Finding, Trace, diagnose, get_device, load_trace
from optracker.analysis import Estimate
from optracker.analysis.labels import short_source
from optracker.settings import Settings
from twins.pair import Pair, marked_lines
from twins.pairs import PAIRS
from twins.running import traced

FIRST, TOLERANCE = 3, 0.25

_TITLES = (
    *("Pair", "Kind", "Rank", "At its line", "Saving", "Between the twins", "Error"),
    *("Twin is clear", "First findings"),
)


class Cost(NamedTuple):
    """One step's share of the whole run's time, and its peak with what it keeps for good."""

    step_ms: float
    size_bytes: int

    @classmethod
    def of(cls, trace: Trace, device: Device) -> "Cost":
        run = Estimate.of(trace, device, Settings()).with_length()
        memory = run.prediction.memory
        return cls(run.hours * 3.6e6 / run.steps, memory.peak_bytes + memory.growth_bytes)


class Score(NamedTuple):
    """`findings` are the job's, and `lines` are those that its script marks."""

    pair: Pair
    findings: Sequence[Finding]
    twins_findings: Sequence[Finding]
    lines: set[str]
    difference: float

    def is_at_line(self, finding: Finding) -> bool:
        return finding.source in self.lines if finding.source else self.pair.is_setting

    @property
    def finding(self) -> Finding | None:
        of_kind = [finding for finding in self.findings if finding.kind == self.pair.kind]
        return max(of_kind, key=self.is_at_line, default=None)

    @property
    def is_found(self) -> bool:
        return self.finding in self.findings[:FIRST] and self.is_at_line(self.finding)

    @property
    def error(self) -> float | None:
        if self.finding is None or self.difference <= 0:
            return None
        return saving_of(self.pair, self.finding) / self.difference - 1

    @property
    def is_priced(self) -> bool:
        return self.error is not None and abs(self.error) <= TOLERANCE

    @property
    def is_twin_clear(self) -> bool:
        return all(finding.kind != self.pair.kind for finding in self.twins_findings)

    def cells(self) -> list[str]:
        pair, finding = self.pair, self.finding
        found = ["none", "", ""]
        if finding is not None:
            place = short_source(finding.source or "no line")
            found = [str(self.findings.index(finding) + 1)]
            found += ["yes" if self.is_at_line(finding) else f"NO: {place}"]
            found += [amount(pair, saving_of(pair, finding))]
        return [
            *(pair.name, pair.kind, *found, amount(pair, self.difference)),
            "" if self.error is None else f"{self.error:+.0%}",
            "yes" if self.is_twin_clear else "NO",
            ", ".join(each.kind for each in self.findings[:FIRST]),
        ]


def saving_of(pair: Pair, finding: Finding) -> float:
    return finding.saved_ms if pair.saves == "time" else finding.saved_bytes


def amount(pair: Pair, value: float) -> str:
    return f"{value:,.2f} ms" if pair.saves == "time" else f"{value / 2**20:,.0f} MiB"


def score(pair: Pair, folder: Path, device: Device, toy: bool = False) -> Score:
    scripts = pair.write(folder, toy)
    job, twin = (_trace(pair, script, device) for script in scripts)
    before, after = Cost.of(job, device), Cost.of(twin, device)
    difference = before.step_ms - after.step_ms
    if pair.saves == "memory":
        difference = before.size_bytes - after.size_bytes
    findings = diagnose(job, device), diagnose(twin, device)
    return Score(pair, *findings, marked_lines(scripts[0]), difference)


_traces: dict[tuple[str, str], Path] = {}


def _trace(pair: Pair, script: Path, device: Device) -> Trace:
    """Many pairs have the same twin, which is traced once."""
    key, saved = (script.read_text(), device.name), script.with_suffix(".json.gz")
    if script.stem.endswith("_mended") and key in _traces and _traces[key].exists():
        return load_trace(_traces[key])
    trace = traced(pair, script, device)
    trace.save(saved)
    _traces[key] = saved
    return trace


def rates(scores: Sequence[Score]) -> list[str]:
    """Each is of all pairs, so a mistake that is not found is not priced either."""
    passes = {
        f"Among the first {FIRST} findings, at its line": [each.is_found for each in scores],
        f"Saving within {TOLERANCE:.0%}": [each.is_priced for each in scores],
        "The twin does not get the finding": [each.is_twin_clear for each in scores],
    }
    return [
        f"{title}: {sum(passed)} of {len(passed)} ({sum(passed) / (len(passed) or 1):.0%})"
        for title, passed in passes.items()
    ]


def chosen(names: Sequence[str]) -> list[Pair]:
    if unknown := set(names) - set(PAIRS):
        sys.exit(f"There is no pair {', '.join(sorted(unknown))}. They are: {', '.join(PAIRS)}.")
    return [PAIRS[name] for name in names or PAIRS]


def print_row(cells: Iterable[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pairs", nargs="*", metavar="PAIR", help="by default, all")
    parser.add_argument("--output", type=Path, help="a folder to keep the scripts and traces in")
    args = parser.parse_args(arguments)
    pairs, scores = chosen(args.pairs), []
    print_row(_TITLES)
    print_row(["---"] * len(_TITLES))
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(args.output or scratch).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        for pair in pairs:
            if pair.missing:
                print_row([pair.name, pair.kind, f"not run: needs {pair.missing[0]}"])
                continue
            scores.append(score(pair, folder, get_device(pair.device)))
            print_row(scores[-1].cells())
    print("", *rates(scores), sep="\n")


if __name__ == "__main__":
    main()
