"""A comparison as a comment for a pull request.

The user's text stands only in code blocks. Elsewhere GitHub would turn even an escaped "@name" or
"#1" into a link.
"""

import re
from collections.abc import Sequence

from optracker.analysis.comparison import Comparison
from optracker.report import changes, terminal


def comparison_markdown(
    comparison: Comparison, names: tuple[str, str], top: int, regressions: Sequence[str] = ()
) -> str:
    header, *rows = (f"| {' | '.join(row)} |" for row in changes.totals(comparison))
    modules = _block(changes.changed_modules(comparison, top))
    summary = "<details><summary>Changed modules</summary>"
    return terminal.paragraphs(
        [f"### optracker: {'regression' if regressions else 'comparison'}"],
        [" ".join(changes.outcome(comparison)).replace("<", "&lt;")],
        [f"- **{sentence}**" for sentence in regressions],
        _block([*changes.sides(names), *changes.basis(comparison)]),
        [header, "|:--|--:|--:|", *rows],
        _section("New findings", changes.new_findings(comparison)),
        _section("Changed lines", changes.changed_lines(comparison, top)),
        [summary, "", *modules, "", "</details>"] if modules else [],
    )


def _section(title: str, lines: list[str]) -> list[str]:
    return [f"**{title}**", "", *_block(lines)] if lines else []


def _block(lines: list[str]) -> list[str]:
    """The fence is longer than any run of backticks inside it."""
    fence = "`" + max(["``", *re.findall("`+", "\n".join(lines))], key=len)
    return [f"{fence}text", *lines, fence] if lines else []
