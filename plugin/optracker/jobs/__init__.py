"""How a job is set up: one description, and one pure reader for each framework.

A live run and a dry run only fetch a framework's arguments, and hand them to the same reader. No
reader imports its framework, or changes what it is given.
"""

from optracker.jobs.spec import JobSpec

__all__ = ["JobSpec"]
