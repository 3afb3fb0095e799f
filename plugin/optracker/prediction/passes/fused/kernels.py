"""The what-if `fused_kernels`."""

from optracker.prediction.feature import Feature


class FusedKernels(Feature):
    name = "fused_kernels"
