"""The what-if `pipeline_parallel`."""

from optracker.prediction.feature import Feature


class PipelineParallel(Feature):
    name = "pipeline_parallel"
