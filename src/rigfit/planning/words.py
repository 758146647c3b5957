"""Commands and references, as people read them."""

import posixpath
import re
import shlex
from collections.abc import Sequence


def model_name(reference: str) -> str:
    """What clients would call it: the file's or the repository's name, without shard number or quantization tag."""
    name = posixpath.basename(posixpath.normpath(reference))
    name = re.sub(r"(-\d{5}-of-\d{5})?\.gguf$|(-GGUF)?(:.*)?$", "", name, count=1, flags=re.IGNORECASE)
    return name if name.strip(".") else "model"


def speed_range(tokens_per_s: tuple[float, float]) -> str:
    slow, fast = (f"{speed:.0f}" if speed >= 10 else f"{speed:.1f}" for speed in tokens_per_s)
    return f"about {fast} tokens/s" if slow == fast else f"{slow} to {fast} tokens/s"


def flag_groups(argv: Sequence[str]) -> list[list[str]]:
    """Each flag with the values that follow it."""
    groups: list[list[str]] = []
    for word in argv:
        if not groups or re.match(r"--?[a-zA-Z]", word):
            groups.append([])
        groups[-1].append(word)
    return groups


def new_flags(before: Sequence[str], after: Sequence[str]) -> str:
    old = flag_groups(before)
    return " ".join(shlex.join(group) for group in flag_groups(after) if group not in old)
