"""What the name of a measured kernel tells both the importer and the predictor."""

import re
from functools import lru_cache

_COLLECTIVE = re.compile(r"^(void )?(nccl|rccl|msccl)|^[^<]*(all_?reduce|cross_device_reduce)")


@lru_cache(maxsize=4096)
def names_collective(name: str) -> bool:
    return bool(_COLLECTIVE.search(name[:400]))
