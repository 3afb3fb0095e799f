"""Predicts a trace on a GPU: builds a graph, rewrites it, times it and replays it."""

from optracker.prediction.operations import PredictedOperation
from optracker.prediction.predictor import predict
from optracker.prediction.resolving import check_options
from optracker.prediction.result import Prediction

__all__ = ["PredictedOperation", "Prediction", "check_options", "predict"]
