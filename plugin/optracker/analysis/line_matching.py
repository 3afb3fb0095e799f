"""Pairs the source lines of two traces by what they run, since numbers and folders change."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import groupby, pairwise, product

from optracker.analysis.labels import PerCall, owner, shapes, short_source, users_line
from optracker.trace import Trace

_LEAST_OVERLAP = 0.3  # A line whose module was renamed keeps a third.
_INDEX = re.compile(r"\d+")


@dataclass
class _Line:
    """`work` holds each operator's name, alone and with its module."""

    work: set[object] = field(default_factory=set)
    shapes: set[str] = field(default_factory=set)
    neighbours: set[object] = field(default_factory=set)


def matching_lines(before: Trace, after: Trace) -> dict[str, str]:
    """The line of `after` that each line of `before` has become. Removed lines are left out."""
    candidates = []
    for (old, was), (new, now) in product(_lines(before).items(), _lines(after).items()):
        overlap, same_file = _overlap(was.work, now.work), file_name(old) == file_name(new)
        if overlap == 1 or (same_file and overlap >= _LEAST_OVERLAP):
            context = _overlap(was.neighbours, now.neighbours)
            candidates.append(((overlap, same_file, was.shapes == now.shapes, context), old, new))
    pairs: dict[str, str] = {}
    taken = set()
    # The sort is stable, so lines that nothing tells apart pair in the order in which they run.
    for _, old, new in sorted(candidates, key=lambda each: each[0], reverse=True):
        if old not in pairs and new not in taken:
            pairs[old] = new
            taken.add(new)
    return pairs


def file_name(source: str) -> str:
    return short_source(source).rpartition(":")[0]


def _lines(trace: Trace) -> dict[str, _Line]:
    lines: dict[str, _Line] = defaultdict(_Line)
    shapes_of = PerCall(shapes)
    sourced = [(line, op) for op in trace.operations if (line := users_line(op))]
    calls = [(line, op) for line, op in sourced if op.forward is None]
    for line, op in calls:
        lines[line].work |= {op.name, (_INDEX.sub("", owner(op) or ""), op.name)}
        lines[line].shapes.add(shapes_of(op.call))
    order = (line for line, _ in groupby(line for line, _ in calls))
    for first, second in set(pairwise(order)):
        lines[first].neighbours.add(("next", frozenset(lines[second].work)))
        lines[second].neighbours.add(("previous", frozenset(lines[first].work)))
    # Some lines are known only by their backward, where a blacklist hides their operators.
    for line, op in sourced:
        if line not in lines:
            lines[line].work.add(op.name)
    return lines


def _overlap(first: set[object], second: set[object]) -> float:
    shared = len(first & second)
    return shared and shared / (len(first) + len(second) - shared)
