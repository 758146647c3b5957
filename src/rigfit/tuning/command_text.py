"""Setting a flag in the text of a command, and leaving every other character as it is."""

import re
import shlex
from collections.abc import Sequence

_VALUE = r"""(?!--?[A-Za-z])(?:'[^'\n]*'|"(?:[^"\\\n]|\\.)*"|[^\s'"\\])+"""
_GAP = r"(?:=|(?:[ \t]|\\?\n)+)"
_SCRIPT = re.compile(r"""\s-[a-z]*c\s+(["'])""")


def replaced(text: str, spellings: Sequence[str], value: str | None) -> str:
    """Wherever the flag stands outside a comment. With no such place, the text as it was."""
    names = "|".join(map(re.escape, spellings))
    flag = re.compile(rf"(?P<before>(?:^|[ \t]+))(?P<flag>{names})(?![\w.-])(?:(?P<gap>{_GAP}){_VALUE})?", re.MULTILINE)
    for found in reversed(list(flag.finditer(text))):
        line_start = text.rfind("\n", 0, found.start()) + 1
        if text[line_start : found.start("flag")].lstrip().startswith("#"):
            continue
        if value is not None:
            setting = found["flag"] + (f"{found['gap'] or ' '}{shlex.quote(value)}" if value else "")
            text = text[: found.start("flag")] + setting + text[found.end() :]
        elif found.start() > line_start:
            text = text[: found.start()] + text[found.end() :]
        elif rest_of_line := re.match(r"[ \t]*\\?(\n|$)", text[found.end() :]):
            earlier = text[:line_start] if rest_of_line[1] else text[:line_start].rstrip("\\ \t\n")
            text = earlier + text[found.end() + rest_of_line.end() :]
        else:
            text = text[: found.start("flag")] + text[found.end() :].lstrip(" \t")
    return text


def appended(text: str, flag: str, value: str) -> str:
    """On a line of its own if the others have theirs, and inside the script of an `sh -c`."""
    setting = f"{flag} {shlex.quote(value)}" if value else flag
    lines = text.split("\n")
    used = [number for number, line in enumerate(lines) if line.strip() and not line.lstrip().startswith("#")]
    if not used:
        return setting + text
    last = lines[used[-1]].rstrip()
    if (script := _SCRIPT.search(text)) and last.endswith(script[1]):
        inside = setting.replace("'", "'\\''") if script[1] == "'" else re.sub(r'(["\\$`])', r"\\\1", setting)
        lines[used[-1]] = f"{last[:-1]} {inside}{script[1]}"
    elif len(used) > 1:
        joint = " \\" if lines[used[-2]].rstrip().endswith("\\") and not last.endswith("\\") else ""
        lines[used[-1]] = f"{last}{joint}\n{last[: len(last) - len(last.lstrip())]}{setting}"
    else:
        lines[used[-1]] = f"{last} {setting}"
    return "\n".join(lines)
