"""The certificates that outgoing connections trust."""

import os
import ssl

import certifi


def client_context() -> ssl.SSLContext:
    """Blocking, since it reads the certificate store."""
    named = os.environ.get("SSL_CERT_FILE") or os.environ.get("SSL_CERT_DIR")  # OpenSSL reads these itself
    return ssl.create_default_context(cafile=None if named else certifi.where())
