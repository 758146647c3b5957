"""Histograms of speeds, in the shape and with the bins of llama-swap's /api/metrics/stats."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

_FEWEST_BINS = 5
_MOST_BINS = 20


def histogram(ascending: Sequence[float]) -> dict[str, Any] | None:
    if not ascending:
        return None
    low, high = ascending[0], ascending[-1]
    sturges = math.ceil(math.log2(len(ascending))) + 1
    count = 1 if low == high else min(max(sturges, _FEWEST_BINS), _MOST_BINS)
    width = (high - low) / count
    edges = [0, *(bisect_left(ascending, low + step * width) for step in range(1, count)), len(ascending)]
    return {
        "bins": [end - start for start, end in pairwise(edges)],
        "min": low,
        "max": high,
        "binSize": width,
        **{f"p{percent}": _percentile(ascending, percent) for percent in (50, 95, 99)},
    }


def _percentile(ascending: Sequence[float], percent: int) -> float:
    rank = (len(ascending) - 1) * percent / 100
    below, above = ascending[math.floor(rank)], ascending[math.ceil(rank)]
    return below + (above - below) * (rank % 1)
