"""The description of an MLflow run, and findings.md."""

import re
from collections.abc import Sequence

from optracker.analysis import Assessment, Finding
from optracker.report import figures, measurements, source_lines, text, wording

MAX_LENGTH = 5000
"""The most that a tag holds in every MLflow store."""

FINDINGS_FILE = "findings.md"

_DESCRIBED_FINDINGS = 3
_FINDING_CELLS = 300

# The last character of each match is the one that would be read as markup.
_MARKUP = re.compile(
    r"""
    [\\`*\[\]<>&|~@]
    | (?<![^\W_])_ | _(?![^\W_])  # emphasis, which an underscore inside a word is not
    | :(?=\S)(?!\d+(?![\w:])) | www\.  # links and emoji, which a line's number is not
    | ^[-+=\#\ ] | ^\d+[.)](?!\S)  # lists, headings and code blocks
    """,
    re.VERBOSE,
)


def description(assessment: Assessment) -> str:
    trace, headline = assessment.trace, assessment.headline
    columns = figures.SUMMARY
    rows = [[row.get(name, "") for name in columns] for row in wording.gpu_rows(assessment)]
    aligned = (":--" if figures.COLUMNS[name].is_left else "--:" for name in columns)
    findings = assessment.findings[:_DESCRIBED_FINDINGS]
    lines = [
        f"**{_escaped(assessment.recommendation)}**\n",
        f"{_escaped(assessment.verdict)}\n",
        *_findings(assessment, findings, quotes=False),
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


def findings_markdown(assessment: Assessment) -> str:
    scenario = wording.scenario(assessment.headline.prediction)
    lines = [
        "# Findings\n",
        _escaped(f"{wording.subject(assessment.trace)}. Predicted in {scenario}.") + "\n",
        _escaped(assessment.verdict) + "\n",
    ]
    found = _findings(assessment, assessment.findings[: wording.MOST_FINDINGS], quotes=True)
    return "\n".join(lines + (found or [_escaped(wording.no_findings(assessment)) + "\n"]))


def _findings(assessment: Assessment, findings: Sequence[Finding], quotes: bool) -> list[str]:
    if not findings:
        return []
    lines = [_escaped(f"What would help most on {assessment.headline.name}:") + "\n"]
    for rank, finding in enumerate(findings, 1):
        place = f"{source_lines.place(finding.source)} - " if finding.source else ""
        words = _escaped(text.shortened(place + finding.message, _FINDING_CELLS))
        gain = finding.gain and f" **{_escaped(finding.gain)}**"
        lines.append(f"{rank}. {words}{gain}\n")
        if quotes:
            lines += _quoted(source_lines.quote(finding.source))
    joint = wording.joint_gain(assessment, findings)
    return [*lines, f"{_escaped(joint)}\n"] if joint else lines


def _quoted(quote: source_lines.Quote) -> list[str]:
    """Each line starts with its number, so none can close the fence."""
    code = [
        f"    {'>' if number == quote.number else ' '} {number:>4}  {line}".rstrip()
        for number, line in quote.lines.items()
    ]
    block = ["    ```", *code, "    ```\n"] if code else []
    return [*block, f"    {quote.remark}\n"] if quote.remark else block


def _escaped(sentence: str) -> str:
    """Character references, which every Markdown renderer shows as plain text."""
    return _MARKUP.sub(lambda match: f"{match[0][:-1]}&#{ord(match[0][-1])};", text.plain(sentence))


def _row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(map(_escaped, cells))} |"
