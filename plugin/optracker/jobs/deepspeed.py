"""The reader of DeepSpeed's config, which every framework passes on in the same form."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from optracker.errors import OpTrackerError
from optracker.jobs.spec import OFFLOAD, JobSpec

_ZERO_STAGES = ("ddp", "zero1", "zero2", "fsdp")


def from_deepspeed(config: Any) -> JobSpec:
    zero = loaded(config, "DeepSpeed's config").get("zero_optimization") or {}
    targets = (zero.get(key) or {} for key in ("offload_optimizer", "offload_param"))
    offloads = any(target.get("device", "none") != "none" for target in targets)
    strategy = _ZERO_STAGES[int(zero.get("stage", 0))]
    return JobSpec(strategy=strategy, unmodelled=(OFFLOAD,) if offloads else ())


def loaded(config: Any, title: str) -> Mapping[str, Any]:
    """A config that is given as a mapping, as JSON text or as the path of a JSON file."""
    if isinstance(config, Mapping) or not config:
        return config or {}
    try:
        is_text = str(config).lstrip().startswith("{")
        found: Mapping[str, Any] = json.loads(config if is_text else Path(config).read_bytes())
    except (OSError, ValueError) as error:
        raise OpTrackerError(f"{title} {config} cannot be read: {error}") from None
    return found
