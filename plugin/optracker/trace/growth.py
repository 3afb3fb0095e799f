"""Memory that builds up from step to step."""

from typing import Literal, NamedTuple

Release = Literal[
    "never",  # none was seen, and the script has no statement for one
    "window",  # each step's tensors go after `kept_steps`, as in a bounded deque
    "epoch",  # all go at the end of each epoch or validation, which has `kept_steps`
    "unknown",  # none was seen, but one may come
]


class Growth(NamedTuple):
    """What one line keeps beyond the next step, in every step.

    Attributes:
        size_bytes: In one recorded step or, if `in_validation`, in one validation batch.
        is_assumed: Whether the release was read from the script and has not been seen.
        source: The line that stores the tensors or else the one that makes them, as "file:line".
        holder: What the script calls the place in which they are stored.
        is_copied: Whether `torch.cat` copies all that is kept, so that it is there twice.
        on_host: Whether a run on a GPU would keep them in the host's memory.
    """

    size_bytes: int
    release: Release
    kept_steps: int | None = None
    is_assumed: bool = False
    source: str | None = None
    holder: str | None = None
    in_validation: bool = False
    is_copied: bool = False
    on_host: bool = False
