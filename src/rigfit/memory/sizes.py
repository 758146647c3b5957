"""Sizes and counts as people write them."""

import re
from fractions import Fraction

KIB = 1024
MIB = 1024 * KIB
GIB = 1024 * MIB
TIB = 1024 * GIB

_UNITS = {"": 1, "k": KIB, "m": MIB, "g": GIB, "t": TIB}
_SIZE = re.compile(r"(\d{1,18}(?:\.\d{1,12})?|\.\d{1,12})\s*(?:([kmgt])(?:i?b|i)?|b|bytes)", re.IGNORECASE | re.ASCII)
_COUNT = re.compile(r"(\d{1,3}(?:[,_]\d{3}){1,4}|\d{1,12})|(\d{1,9}(?:\.\d{1,6})?)\s*([km])", re.IGNORECASE | re.ASCII)


def parse_size(text: str) -> int:
    """`24GB`, `24 GiB` and `24G` are one size, because memory is sold in powers of two under all three names."""
    match = _SIZE.fullmatch(" ".join(text.split()))
    if match is None:
        raise ValueError(f"{text!r} is not a size; write a number and a unit, such as 24GiB, 1.5GiB or 600MiB")
    return round(Fraction(match[1]) * _UNITS[(match[2] or "").lower()])


def parse_count(text: str) -> int:
    """A number of tokens. `32k` is 32,768, as in the names of context lengths."""
    match = _COUNT.fullmatch(" ".join(text.split()))
    if match is None:
        raise ValueError(f"{text!r} is not a count; write a whole number, such as 32768 or 32k")
    if match[1]:
        return int(match[1].replace(",", ""))
    return round(Fraction(match[2]) * _UNITS[match[3].lower()])


def format_size(size_bytes: float) -> str:
    magnitude = abs(size_bytes)
    if magnitude >= GIB:
        return f"{size_bytes / GIB:.{1 if magnitude >= 10 * GIB else 2}f}".rstrip("0").rstrip(".") + " GiB"
    if magnitude >= MIB:
        return f"{size_bytes / MIB:.0f} MiB"
    if magnitude >= KIB:
        return f"{size_bytes / KIB:.0f} KiB"
    return f"{size_bytes:.0f} B"
