"""Where the gateway listens."""

import ipaddress
import socket
import ssl
from pathlib import Path

from rigfit.config import Config
from rigfit.errors import RigfitError, UsageError
from rigfit.listening import Listen, address_of_url, parse_address


def choose_address(listen: str | None, config: Config, host: str | None, *, tls: bool) -> Listen:
    if host is not None and host not in config.hosts:
        known = f"Its hosts are {', '.join(config.hosts)}." if config.hosts else "It has no `hosts:`."
        raise UsageError(f"The config has no host {host!r}.", known)
    if listen:
        return parse_address(listen)
    if host is not None and config.hosts[host].url:
        return address_of_url(config.hosts[host].url)
    return Listen("127.0.0.1", 8443 if tls else 8080)


def local_url(listener: socket.socket, *, tls: bool) -> str:
    """Where a program on this machine reaches it."""
    return f"{'https' if tls else 'http'}://{Listen(*listener.getsockname()[:2]).from_here}"


def is_private(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def tls_context(certificate: Path | None, key: Path | None) -> ssl.SSLContext | None:
    if certificate is None and key is None:
        return None
    if certificate is None or key is None:
        raise UsageError("TLS needs both --tls-cert-file and --tls-key-file.")
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certificate, key, password="")  # never prompt: this is a service
    except OSError as error:
        remedy = "Both must be readable PEM files that belong together, and the key must have no passphrase."
        raise RigfitError(f"Cannot use {certificate} and {key} for TLS: {error.strerror}.", remedy) from None
    return context
