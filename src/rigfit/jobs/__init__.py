"""Planning work that is done in a process of its own, so that the gateway neither pauses for it nor keeps its imports.

A *Job* and its *Setting* are frozen values that cross to that process pickled; *Results* come back the same way.

This package imports neither `runtime` nor asyncio, which would make each such process much slower to start.
"""

from rigfit.jobs.kinds import Explanation, Inquest, Job, Lesson, Muster, Preparation, Result, Setting, Survey

__all__ = ["Explanation", "Inquest", "Job", "Lesson", "Muster", "Preparation", "Result", "Setting", "Survey"]
