"""`rigfit status`."""

from rigfit.cli.gateway_options import HERE, Where
from rigfit.cli.terminal import console, print_json


def command(*, where: Where = HERE, json: bool = False) -> int:
    """Show each pool and who holds it, what is loaded, and who waits for what.

    Parameters
    ----------
    json
        Print only JSON.
    """
    status = where.client().call("GET", "/api/status")
    if json:
        print_json(status)
    else:
        from rigfit.cli.status_view import show_status

        show_status(status, console())
    return 0
