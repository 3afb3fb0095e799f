"""Lightning's `callbacks_factory`. Every Trainer in the environment calls it: keep it light."""

import os
from typing import Any

RUN_VARIABLE = "OPTRACKER_RUN"
"""Set by `optracker run`, to its `logger` group as JSON. DDP's processes inherit it."""

has_fit = False
"""Whether a Trainer has begun to fit in this process. The callback then does the tracking."""


def callbacks() -> list[Any]:
    if RUN_VARIABLE not in os.environ:
        return []
    from optracker.integrations.scripts.live_callback import RunCallback

    return [RunCallback()]
