"""Who may call, and over what: the API key and TLS, for HTTP and gRPC alike."""

import hmac
import ssl
from pathlib import Path

from lockstep._service.startup import StartupError
from lockstep.settings import Settings


def key_matches(authorization: bytes, api_key: str) -> bool:
    """Whether an Authorization header is `Bearer KEY`. The time taken tells nothing of the key."""
    scheme, _, given = authorization.partition(b" ")
    return hmac.compare_digest(given.strip(), api_key.encode()) and scheme.lower() == b"bearer"


def server_identity(settings: Settings) -> tuple[bytes, bytes] | None:
    """The private key and the certificate chain, or None for no TLS."""
    if not settings.tls_cert and not settings.tls_key:
        return None
    if not settings.tls_cert or not settings.tls_key:
        raise StartupError("Give both --tls-cert and --tls-key, or neither.")
    try:
        # gRPC would report a wrong file only as a port that cannot be bound.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(settings.tls_cert, settings.tls_key, password="")
        return Path(settings.tls_key).read_bytes(), Path(settings.tls_cert).read_bytes()
    except OSError as error:
        raise StartupError(
            f"--tls-cert and --tls-key are not a PEM certificate and its unencrypted key ({error})."
        ) from error


def trusted_roots(path: str | Path) -> bytes:
    """The certificates in a PEM file. Raises OSError if it has none."""
    ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
    return Path(path).read_bytes()
