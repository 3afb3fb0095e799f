"""The description of an MLflow run."""

import re
from collections.abc import Sequence

from optracker.analysis import Assessment
from optracker.report import figures, measurements, text, wording

MAX_LENGTH = 5000
"""The most that a tag holds in every MLflow store."""

# The last character of each match is the one that would be read as markup.
_MARKUP = re.compile(
    r"""
    [\\`*\[\]<>&|~@]
    | (?<![^\W_])_ | _(?![^\W_])  # emphasis, which an underscore inside a word is not
    | :(?=\S) | www\.             # links and emoji
    | ^[-+=\#\ ] | ^\d+[.)](?!\S)  # lists, headings and code blocks
    """,
    re.VERBOSE,
)


def description(assessment: Assessment) -> str:
    trace, headline = assessment.trace, assessment.headline
    columns = figures.SUMMARY
    rows = [[row.get(name, "") for name in columns] for row in wording.gpu_rows(assessment)]
    aligned = (":--" if figures.COLUMNS[name].is_left else "--:" for name in columns)
    lines = [
        f"**{_escaped(assessment.recommendation)}**\n",
        f"{_escaped(assessment.verdict)}\n",
        f"{_escaped(f'Predicted in {wording.scenario(headline.prediction)}.')}\n",
        _row([name[0].upper() + name[1:] for name in columns]),
        f"|{'|'.join(aligned)}|",
        *map(_row, rows),
        "",
    ]
    facts = [
        f"{wording.subject(trace)}.",
        *measurements.sentences(trace, assessment.measured),
        wording.run_scope(assessment.estimates),
        *filter(None, [measurements.self_check(assessment), wording.throughput(headline)]),
        *wording.caveats(assessment),
    ]
    lines += [f"- {_escaped(fact)}" for fact in facts]
    ending = "\n\nThe artifact report.html has the details."
    # Whole lines go, so that no escape is cut in half.
    while sum(map(len, lines)) + len(lines) + len(ending) > MAX_LENGTH:
        lines.pop()
    return "\n".join(lines) + ending


def _escaped(sentence: str) -> str:
    """Character references, which every Markdown renderer shows as plain text."""
    return _MARKUP.sub(lambda match: f"{match[0][:-1]}&#{ord(match[0][-1])};", text.plain(sentence))


def _row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(map(_escaped, cells))} |"
