"""Turns predictions into answers: the whole run, the verdict, plans and comparisons.

- A summary starts in assessment.py, with an estimate.py for each GPU and the verdict.py.
- findings/ spots what to fix, and prices each fix with the same model.
- A plan starts in planning.py. search/ finds each row's recipe, goal.py picks a row, and edits/
  writes its changes to the user's script.
- comparison.py compares two traces. grouping.py and folding.py list the operations of one.
"""

from optracker.analysis.assessment import Assessment, assess, diagnose
from optracker.analysis.estimate import Estimate
from optracker.analysis.findings import Finding
from optracker.analysis.planning import plan

__all__ = ["Assessment", "Estimate", "Finding", "assess", "diagnose", "plan"]
