"""What hosts show each other."""

import hmac

from rigfit.config import Config

KEY_HEADER = "X-Rigfit-Fleet-Key"


def fleet_keys(config: Config) -> tuple[str, ...]:
    """A host shows the first and accepts any.

    Each is a digest, so any text can be a key. With no `fleetKey` they come from `apiKeys`, which thus never travel.
    With neither, the one key is no secret, like the rest of such a gateway.
    """
    secrets = (config.fleet_key,) if config.fleet_key else config.api_keys or ("",)
    return tuple(
        hmac.new(key.encode(errors="surrogateescape"), b"rigfit fleet", "sha256").hexdigest() for key in secrets
    )
