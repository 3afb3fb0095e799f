"""Bringing the facts of an older trace up to date, once, when it is loaded."""

from dataclasses import replace

from optracker.errors import OpTrackerError
from optracker.trace.facts import RunFacts
from optracker.what_ifs import WhatIfs


def upgraded(facts: RunFacts) -> RunFacts:
    """Release 0.1 named a strategy after its class. Now it has a what-if's name, or none."""
    try:
        return replace(facts, strategy=WhatIfs(strategy=facts.strategy).strategy)
    except OpTrackerError:
        unmodelled = (*(facts.unmodelled_settings or ()), f"the strategy {facts.strategy}")
        return replace(facts, strategy=None, unmodelled_settings=unmodelled)
