"""What to fix in a job, at which line, and what that saves.

A finding is one function in any file here. It gets a `Job`, spots a pattern and yields a `Lead`
with the fix. diagnosis.py prices, ranks and words them all.
"""

from optracker.analysis.findings.diagnosis import Diagnosis, Finding

__all__ = ["Diagnosis", "Finding"]
