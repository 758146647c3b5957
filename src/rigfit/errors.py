"""Failures that a user can act on. Anything else that is raised is a bug."""

from collections.abc import Iterable


def quotation(lines: Iterable[str]) -> str:
    """Another program's words, to follow a cause."""
    return "".join(f"\n  | {line}" for line in lines)


class RigfitError(Exception):
    """An operation failed. `cause` says what happened, with the figures; `remedy` says what to try next."""

    exit_status = 1

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(cause, remedy)
        self.cause = cause
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.cause}\n{self.remedy}" if self.remedy else self.cause


class UsageError(RigfitError):
    """The command line, or a value on it, is wrong."""

    exit_status = 2


class ConfigError(UsageError):
    """A file that the operator wrote is wrong."""

    def __init__(self, cause: str, remedy: str = "", file: str | None = None, line: int | None = None) -> None:
        super().__init__(cause, remedy)
        self.file = file
        self.line = line

    def __str__(self) -> str:
        place = ":".join(str(part) for part in (self.file, self.line) if part is not None)
        if place and self.file is None:
            place = f"line {place}"
        return f"{place}: {super().__str__()}" if place else super().__str__()
