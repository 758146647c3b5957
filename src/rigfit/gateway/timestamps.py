"""RFC 3339, the form of every time in the API."""

from datetime import UTC, datetime

from rigfit.gateway.failures import Failure


def rfc3339(epoch_seconds: float) -> str:
    return datetime.fromtimestamp(epoch_seconds, UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")


def parse_rfc3339(parameter: str, text: str) -> float:
    try:
        moment = datetime.fromisoformat(text.replace(" ", "+"))  # an unescaped + arrives as a space
        if moment.tzinfo is not None:
            return moment.timestamp()
    except (ValueError, OverflowError):
        pass
    raise Failure(400, f"{parameter} must be an RFC 3339 time such as 2026-01-31T12:00:00Z, not {text!r}")
