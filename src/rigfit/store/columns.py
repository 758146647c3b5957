"""Values that SQLite or JSON would refuse, made into ones that they accept."""

import json
import math
from typing import Any

_LIMIT_NUMBER = 2**53


def storable_text(text: str) -> str:
    """A path or a client's JSON can hold a lone surrogate, which has no UTF-8 form."""
    return text.encode(errors="backslashreplace").decode()


def storable_number(value: object) -> float:
    """Counts and speeds come from engines' replies. Anything but a plain number of sane size counts as 0."""
    return value if isinstance(value, int | float) and abs(value) < _LIMIT_NUMBER and math.isfinite(value) else 0


def read_object(text: object) -> dict[str, Any] | None:
    """None for a row that was damaged in a way that SQLite does not notice."""
    try:
        document = json.loads(text) if isinstance(text, str) else None
    except ValueError:
        return None
    return document if isinstance(document, dict) else None
