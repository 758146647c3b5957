"""`python -m rigfit`."""

from rigfit.cli import main

main()
