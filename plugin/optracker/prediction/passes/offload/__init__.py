"""The what-if `offload`, and paged optimizers: what lives in the host's memory."""

from optracker.prediction.passes.offload.feature import Offload

__all__ = ["Offload"]
