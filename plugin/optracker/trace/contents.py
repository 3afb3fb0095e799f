"""The contents of a trace, which are what its file stores."""

from dataclasses import dataclass, field

from optracker.trace.facts import Parameter, RunFacts
from optracker.trace.listing import Listing
from optracker.trace.steps import Step


@dataclass(frozen=True, repr=False)
class Contents:
    """The stored parts of a trace.

    Attributes:
        records: Each training step in full.
        modules: The class name of each module, by its path.
        notes: What a reader should know about how the trace was taken.
        validation: Batches of the validation loop, each as a step.
    """

    records: tuple[Step, ...]
    facts: RunFacts = field(default_factory=RunFacts)
    parameters: tuple[Parameter, ...] = ()
    modules: dict[str, str] = field(default_factory=dict)
    listing: Listing = field(default_factory=Listing)
    notes: tuple[str, ...] = ()
    validation: tuple[Step, ...] = ()
