"""The command line: one module per command, which parses, calls and renders, and holds no rule of its own."""

from rigfit.cli.app import main

__all__ = ["main"]
