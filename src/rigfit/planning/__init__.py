"""From an Entry to a Plan, with advice. Does no I/O and reads no clock.

A *Subject* is a command with all that its assessment rests on; an *Appraisal* is its Assessment in the light of past
launches; a *Plan* adds the advice that holds for any engine. A written command is never changed, and neither is a
value that the operator declared.

Only `Plan` is imported here, because the gateway unpickles Plans and must not load the engines to do so. The tables
are in `formats`, `speculation` and `speed`.
"""

from rigfit.planning.plan import ModelFacts, Plan

__all__ = ["ModelFacts", "Plan"]
