"""On the host: a Site's scripts, and its keeper as a service."""

import hashlib
import shlex
from pathlib import Path

from rigfit.deploy import service
from rigfit.deploy.site import Site
from rigfit.deploy.stocking import Tell
from rigfit.files import write_atomically

# An upgrade of the system's Python leaves the good release unable to run, and the next must still be able to start.
_SCRIPT = """#!/bin/sh
root={root}
for link in good current; do
    python="$(cd -P "$root/$link" 2>/dev/null && pwd)/venv/bin/python" &&
        "$python" -P -c 'import rigfit' 2>/dev/null && exec "$python" -P -m rigfit.deploy.{module} "$root" "$@"
done
echo "No release in $root can run. Deploy again." >&2
exit {status}
"""


def see_to_keeper(site: Site, login: dict[str, str], say: Tell, warn: Tell) -> None:
    """A unit that does not linger would be stopped as this SSH session ends, so then the keeper is detached instead."""
    # The keeper's script gives up with status 0, or systemd would start it again every 2 s for ever.
    for name, module, status in (("keeper", "keeper", 0), ("rigfit", "console", 1)):
        script = _SCRIPT.format(root=shlex.quote(str(site.root)), module=module, status=status)
        write_atomically(site.root / "bin" / name, script, 0o755)
    keeper = service.Service(_service_name(site.root), ("/bin/sh", str(site.root / "bin" / "keeper")), site.root)
    runs = site.has_keeper()
    if runs and keeper.unit_file.exists():
        return
    has_systemd = service.has_systemd()
    if lasting := has_systemd and service.linger():
        service.enable(keeper)  # beside a detached keeper too, for the next boot
    if runs:
        return
    site.running_note.unlink(missing_ok=True)
    if lasting:
        say(f"starting the systemd user unit {keeper.name}")
        service.restart(keeper)
        return
    service.detach(keeper, site.log_file, login)
    may_not_linger = (
        "The account may not linger, so it runs as a detached process and will not survive a reboot. "
        f"After {service.linger_command()} there, the next release brings a systemd unit."
    )
    warn(may_not_linger if has_systemd else service.NOT_ACROSS_REBOOTS)


def _service_name(root: Path) -> str:
    """One account may hold several Sites."""
    return "rigfit-host" if root == Path.home() / "rigfit" else f"rigfit-{hashlib.sha256(bytes(root)).hexdigest()[:8]}"
