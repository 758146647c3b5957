"""The values of `logTimeFormat`, which are the names of Go's time layouts."""

from datetime import datetime

_STAMP = "%b {day} %H:%M:%S"
_LAYOUTS = {
    "ansic": f"%a {_STAMP} %Y",
    "unixdate": f"%a {_STAMP} %Z %Y",
    "rubydate": "%a %b %d %H:%M:%S %z %Y",
    "rfc822": "%d %b %y %H:%M %Z",
    "rfc822z": "%d %b %y %H:%M %z",
    "rfc850": "%A, %d-%b-%y %H:%M:%S %Z",
    "rfc1123": "%a, %d %b %Y %H:%M:%S %Z",
    "rfc1123z": "%a, %d %b %Y %H:%M:%S %z",
    "rfc3339": "%Y-%m-%dT%H:%M:%S{zone}",
    "rfc3339nano": "%Y-%m-%dT%H:%M:%S.%f{zone}",
    "kitchen": "{hour}:%M%p",
    "stamp": _STAMP,
    "stampmilli": _STAMP + ".{milliseconds:03}",
    "stampmicro": _STAMP + ".%f",
    "stampnano": _STAMP + ".%f000",
}


def format_time(moment: datetime, layout: str) -> str:
    """An unknown layout gives no time at all."""
    pattern = _LAYOUTS.get(layout.lower(), "").format(
        day=f"{moment.day:2}",
        hour=moment.hour % 12 or 12,
        milliseconds=moment.microsecond // 1000,
        zone=moment.isoformat(timespec="seconds")[19:].replace("+00:00", "Z"),
    )
    return moment.strftime(pattern)
