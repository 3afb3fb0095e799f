"""The what-if `offload`."""

from optracker.prediction.feature import Feature


class Offload(Feature):
    name = "offload"
