"""Turns predictions into answers: the whole run, the verdict, plans and comparisons."""

from optracker.analysis.assessment import Assessment, assess
from optracker.analysis.estimate import Estimate
from optracker.analysis.planning import plan

__all__ = ["Assessment", "Estimate", "assess", "plan"]
