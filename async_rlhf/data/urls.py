"""URLs that are requested exactly as they are written, since a signature covers their escapes."""

import string
from urllib.parse import quote, urljoin, urlsplit

from yarl import URL


def as_written(address: str, base: URL | None = None) -> URL:
    """`address` may be relative to `base`, as a redirect's is. Raises ValueError unless the result is http or https.

    Only what cannot stand in a request is escaped. yarl alone would also undo escapes such as %2F.
    """
    parts = urlsplit(urljoin(str(base), address) if base and not urlsplit(address).netloc else address)
    server = URL(f"{parts.scheme or (base.scheme if base else '')}://{parts.netloc}")
    if server.scheme not in ("http", "https") or not server.raw_host:
        raise ValueError("The URL is not of http or https.")
    path, query = (quote(part, string.punctuation, errors="surrogateescape") for part in (parts.path, parts.query))
    return URL.build(scheme=server.scheme, authority=server.raw_authority, path=path, query_string=query, encoded=True)
