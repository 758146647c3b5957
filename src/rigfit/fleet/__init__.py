"""What the hosts of a fleet offer, and which of them gets a request.

Each host streams its *Offer* to the others. The *Roster* listens to those streams and holds a *View* of every host; a
host is down when its stream ends or falls silent. `choose` turns the Views into an order of hosts. A *Link* is the way
for one host to call another. A *Drain* keeps new work away from a host for a limited time.

Hosts share a config file and no state. An Offer only orders the hosts: the host that is asked decides. What a host
offers counts for more than what this host's config says of it, because the two files differ during an update.

This package serves no HTTP route.
"""

from rigfit.fleet.choice import choose, holders, undecided
from rigfit.fleet.drain import Drain
from rigfit.fleet.keys import KEY_HEADER, fleet_keys
from rigfit.fleet.link import HostError, HostRefused, Link
from rigfit.fleet.offers import HEARTBEAT_SECONDS, OFFERS_PATH, ModelOffer, Offer, Standing, View, config_digest
from rigfit.fleet.roster import SILENCE_SECONDS, Roster

__all__ = [
    "HEARTBEAT_SECONDS",
    "KEY_HEADER",
    "OFFERS_PATH",
    "SILENCE_SECONDS",
    "Drain",
    "HostError",
    "HostRefused",
    "Link",
    "ModelOffer",
    "Offer",
    "Roster",
    "Standing",
    "View",
    "choose",
    "config_digest",
    "fleet_keys",
    "holders",
    "undecided",
]
