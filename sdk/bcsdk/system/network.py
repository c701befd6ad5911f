"""Loopback detection and TLS configuration."""

import ipaddress
import os
import socket
import ssl

from bcsdk.errors import UsageError


def is_loopback(host: str) -> bool:
    """Return whether traffic to `host` stays on this machine, and so needs no TLS.

    Only "localhost" is resolved: any other name could later resolve to a different address.
    """
    try:
        entries = socket.getaddrinfo(host, None) if host == "localhost" else ()
        addresses = [entry[4][0] for entry in entries] or [host]
        return all(ipaddress.ip_address(address).is_loopback for address in addresses)
    except ValueError, OSError:
        return False


def create_default_context(
    purpose: ssl.Purpose, ca_path: str | os.PathLike[str] | None = None
) -> ssl.SSLContext:
    """Create Python's default context, but verify chains by the rules of `openssl verify`."""
    context = ssl.create_default_context(purpose, cafile=ca_path)
    # Strict mode requires extensions, such as keyUsage in a CA, that openssl omits by default.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context


def create_tls_context(certificate_path: str, key_path: str | None) -> ssl.SSLContext:
    """Create a server context for TLS 1.2 or later. The certificate file may contain the key."""
    context = create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certificate_path, key_path)
    except OSError as error:
        raise UsageError(
            f"cannot use the certificate {certificate_path} with the key {key_path or 'in it'}; "
            f"they must be matching PEM files: {error.strerror}"
        ) from None
    return context
