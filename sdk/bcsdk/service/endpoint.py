"""The address and the certificate with which a service listens."""

import ssl
from dataclasses import dataclass

from bcsdk.errors import UsageError
from bcsdk.system.network import create_tls_context


@dataclass(frozen=True)
class Endpoint:
    """Where a service listens. Without `key_path`, the key is in the certificate's file."""

    host: str
    port: int
    certificate_path: str | None = None
    key_path: str | None = None

    def create_tls_context(self) -> ssl.SSLContext | None:
        """Load the certificate. Return None if there is none."""
        if self.certificate_path:
            return create_tls_context(self.certificate_path, self.key_path)
        if self.key_path:
            raise UsageError("--tls-key requires --tls-cert")
        return None

    def format_url(self, bound_port: int) -> str:
        """Return the HTTP URL. `bound_port` differs from `port` if that is 0."""
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{'https' if self.certificate_path else 'http'}://{host}:{bound_port}"
