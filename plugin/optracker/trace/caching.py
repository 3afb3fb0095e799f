"""Computing something once for each trace or graph, which never change."""

from collections.abc import Callable
from functools import wraps
from typing import TypeVar

Owner = TypeVar("Owner")
Result = TypeVar("Result")


def computed_once(function: Callable[[Owner], Result]) -> Callable[[Owner], Result]:
    """Cache a function's result on its argument, as `cached_property` does for a method."""
    key = f"{function.__module__}.{function.__qualname__}"

    @wraps(function)
    def cached(owner: Owner) -> Result:
        known = vars(owner)
        if key not in known:
            known[key] = function(owner)
        result: Result = known[key]
        return result

    return cached
