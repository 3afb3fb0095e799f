"""`summarize` and `compare`: what the commands print, as objects that also show in a notebook."""

import html
import os
from collections.abc import Mapping
from typing import Any

from optracker.analysis import Assessment, Finding, assess
from optracker.analysis.comparison import Comparison, compare_predicted
from optracker.declarations import takes
from optracker.devices import Device
from optracker.errors import OpTrackerError
from optracker.prediction import Prediction
from optracker.report import changes, terminal
from optracker.report.changes_markdown import comparison_markdown
from optracker.settings import SETTINGS, Settings, group
from optracker.trace import Trace

_OF_COMPARE = {name: SETTINGS[name] for name in (*group("what-ifs"), *group("links"))}
_OF_SUMMARY = {name: SETTINGS[name] for name in ("device", "targets", *_OF_COMPARE, *group("run"))}


class _Shown:
    """Shows as its `repr` in a terminal and in a notebook."""

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self))}</pre>"


class Summary(_Shown):
    """One trace on several GPUs.

    Attributes:
        prediction: The step on `device`, which the findings are for.
        predictions: The steps on `device` and `targets`, by the GPUs' full names.
        hours, cost_usd: Of the whole run on `device`. None if its length or the price is unknown.
    """

    def __init__(self, assessment: Assessment) -> None:
        self._assessment, headline = assessment, assessment.headline
        self.prediction: Prediction = headline.prediction
        self.predictions: Mapping[str, Prediction] = assessment.predictions
        self.hours, self.cost_usd = headline.hours, headline.cost_usd

    @property
    def findings(self) -> list[Finding]:
        return self._assessment.findings

    @property
    def notes(self) -> list[str]:
        return self._assessment.notes

    def __repr__(self) -> str:
        return terminal.summary(self._assessment)


class Changes(_Shown):
    """What changed between two traces.

    Attributes:
        before, after: The predictions of the two fed steps.
        change, memory_change: Of the step and of its peak, where 0.05 is 5% more.
        lines, modules: Those that changed, the largest change first.
    """

    def __init__(self, comparison: Comparison) -> None:
        self._comparison = comparison
        old, new = comparison.before, comparison.after
        self._names = old.trace.facts.model or "before", new.trace.facts.model or "after"
        self.before, self.after = old.prediction, new.prediction
        self.change, self.memory_change = comparison.change, comparison.memory_change
        self.stops_fitting = comparison.stops_fitting
        self.lines, self.modules = comparison.lines, [*comparison.modules, *comparison.outside]

    @property
    def new_findings(self) -> list[Finding]:
        return self._comparison.new_findings

    @property
    def markdown(self) -> str:
        """A comment for a pull request."""
        return comparison_markdown(self._comparison, self._names, changes.TOP)

    def __repr__(self) -> str:
        return changes.comparison_table(self._comparison, self._names, changes.TOP)


@takes(_OF_SUMMARY)
def summarize(trace: Trace, *, anchor: bool = True, **settings: Any) -> Summary:
    """What `optracker predict` prints: how long, how much, whether it fits and what to fix.

    Example:
        >>> summarize(trace, device="H100", targets=["L40S"], total_steps=100_000)

    Args:
        anchor: Whether to scale the times that the trace measured on a GPU, if it has any.
        settings: As the callback takes them.
    """
    _check("summarize", trace)
    return Summary(assess(trace, Settings.from_mapping(settings), anchor=anchor))


@takes(_OF_COMPARE)
def compare(
    before: Trace,
    after: Trace,
    device: str | os.PathLike[str] | Device | None = None,
    **what_ifs: Any,
) -> Changes:
    """What `optracker compare` prints. No measured time enters, so equal code compares equal.

    Example:
        >>> changes = compare(before, after, "H100")
        >>> assert changes.change < 0.05 and not changes.stops_fitting, changes

    Args:
        device: By default the GPU that ran `before`, or else an H100.
        what_ifs: As `predict` takes them, for both traces.
    """
    _check("compare", before, after)
    settings = Settings.from_mapping({**what_ifs, "device": device})
    gpu = settings.main_device(before.facts.gpu)
    return Changes(compare_predicted(before, after, gpu, settings.what_ifs))


def _check(function: str, *traces: object) -> None:
    for trace in traces:
        if not isinstance(trace, Trace):
            raise OpTrackerError(
                f"{function} takes a Trace, not {type(trace).__name__}. load_trace(path) reads one."
            )
