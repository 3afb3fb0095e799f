"""The what-if `sequence_length`."""

from optracker.prediction.feature import Feature


class SequenceLength(Feature):
    name = "sequence_length"
