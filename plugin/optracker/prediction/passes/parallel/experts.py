"""The what-if `expert_parallel`."""

from optracker.prediction.feature import Feature


class ExpertParallel(Feature):
    name = "expert_parallel"
