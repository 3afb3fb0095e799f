"""From a trace and a GPU to a prediction: build a graph, rewrite it, time it and replay it."""

from optracker.prediction.predictor import predict
from optracker.prediction.resolving import check_options
from optracker.prediction.result import PredictedOperation, Prediction

__all__ = ["PredictedOperation", "Prediction", "check_options", "predict"]
