"""Filling in what an older trace lacks, once, when it is loaded."""

from dataclasses import replace

from optracker.errors import OpTrackerError
from optracker.trace.contents import Contents
from optracker.trace.facts import RunFacts
from optracker.trace.steps import Step
from optracker.what_ifs import WhatIfs


def upgraded(trace: Contents) -> Contents:
    facts = _with_named_strategy(trace.facts)
    if any(map(_has_coarse_dataflow, trace.records)):
        facts = replace(facts, coarse_dataflow=True)
    return replace(trace, facts=facts)


def _with_named_strategy(facts: RunFacts) -> RunFacts:
    """Release 0.1 named a strategy after its class. Now it has a what-if's name, or none."""
    try:
        return replace(facts, strategy=WhatIfs(strategy=facts.strategy).strategy)
    except OpTrackerError:
        unmodelled = (*(facts.unmodelled_settings or ()), f"the strategy {facts.strategy}")
        return replace(facts, strategy=None, unmodelled_settings=unmodelled)


def _has_coarse_dataflow(step: Step) -> bool:
    """Release 0.1 recorded neither nested reads nor batch numbers. Later ones record both."""
    backward = [op for op in step.operations if op.phase == "backward"]
    is_old = all(op.batch is None and not op.nested_reads for op in backward)
    return is_old and any(op.reads for op in backward)
