"""The what-if `context_parallel`."""

from optracker.prediction.feature import Feature


class ContextParallel(Feature):
    name = "context_parallel"
