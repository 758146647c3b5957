"""The words that every layer shares: sizes, Pool, Claim, Fit, Launch and Observation.

Memory is whole bytes, with the unit in the name; it is converted only for display.
"""

from rigfit.memory.fit import Basis, Fit, PoolUse, Verdict
from rigfit.memory.launch import PORT, Controls, Launch, LaunchKey, Observation, Share
from rigfit.memory.pools import RAM, Claim, Holder, Pool
from rigfit.memory.sizes import GIB, KIB, MIB, format_size, parse_count, parse_size

__all__ = [
    "GIB",
    "KIB",
    "MIB",
    "PORT",
    "RAM",
    "Basis",
    "Claim",
    "Controls",
    "Fit",
    "Holder",
    "Launch",
    "LaunchKey",
    "Observation",
    "Pool",
    "PoolUse",
    "Share",
    "Verdict",
    "format_size",
    "parse_count",
    "parse_size",
]
