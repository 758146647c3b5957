"""`rigfit rollback`."""

from pathlib import Path

from rigfit.cli.deploy import work_through
from rigfit.cli.shared_options import Json


def command(host: str, /, *, config: Path = Path("config.yaml"), as_json: Json = False) -> int:
    """Return a host to its previous good release: rigfit, config, secrets and engines together.

    Parameters
    ----------
    host
        Its name under `hosts:`.
    config
        The fleet's config, for the host's `ssh` and `dir`.
    """
    from rigfit.config import load_config
    from rigfit.deploy.rollout import hosts_in_turn, roll_back

    loaded = load_config(config)
    return work_through(
        hosts_in_turn(loaded, [host]), lambda name, audience: roll_back(loaded, name, audience), as_json
    )
