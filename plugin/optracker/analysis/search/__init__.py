"""The best recipe for each choice of hardware, found with few predictions."""

from optracker.analysis.search.cell import Trial
from optracker.analysis.search.space import Choice
from optracker.analysis.search.walk import best_recipes

__all__ = ["Choice", "Trial", "best_recipes"]
