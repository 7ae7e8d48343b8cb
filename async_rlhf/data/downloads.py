"""Fetches an image that a row names by its URL. An error names only the URL's host, since the rest may be secret."""

import asyncio
import ssl
import urllib.request

import aiohttp
import yarl

from async_rlhf.data.rows import BadRow
from async_rlhf.data.urls import as_written

DEADLINE = 30.0  # seconds, for all attempts together
PAUSES = (0.5, 2.0)  # before the later attempts, since a large data set is sure to meet a hiccup
MAX_REDIRECTS = 10
_MOVED = (301, 302, 303, 307, 308)


def download(url: str, limit: int, tls: ssl.SSLContext) -> bytes:
    """The body at `url`, read until it has more than `limit` bytes. Blocking, and for a thread with no event loop."""
    try:
        address = as_written(url)
    except ValueError:
        raise BadRow("an image's URL is not valid") from None
    try:
        return asyncio.run(asyncio.wait_for(_with_retries(address, limit, tls), DEADLINE))
    except TimeoutError:
        why = f"did not send it within {DEADLINE:g} s"
    except aiohttp.ClientResponseError as error:
        why = f"answered with status {error.status}"
    except (aiohttp.ClientError, OSError, ValueError) as error:  # their messages quote the address
        why = f"cannot be read ({type(error).__name__})"
    raise BadRow("an image cannot be fetched", f"{address.host or 'Its server'} {why}.")


async def _with_retries(address: yarl.URL, limit: int, tls: ssl.SSLContext) -> bytes:
    for pause in PAUSES:
        try:
            return await _get(address, limit, tls)
        except aiohttp.ClientResponseError as error:
            if error.status < 500 and error.status != 429:
                raise
        except (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError):
            pass
        await asyncio.sleep(pause)
    return await _get(address, limit, tls)


async def _get(address: yarl.URL, limit: int, tls: ssl.SSLContext) -> bytes:
    """One attempt. It follows redirects itself, since aiohttp would quote URLs again and send logins from .netrc."""
    async with aiohttp.ClientSession(raise_for_status=True) as session:
        for _ in range(MAX_REDIRECTS + 1):
            async with session.get(address, ssl=tls, proxy=_proxy(address), allow_redirects=False) as response:
                if response.status in _MOVED:
                    address = as_written(response.headers.get("Location", ""), address)
                    continue
                body = bytearray()
                while len(body) <= limit and (part := await response.content.read(1 << 16)):
                    body += part
                return bytes(body)
    raise BadRow("an image cannot be fetched", f"{address.host} redirects more than {MAX_REDIRECTS} times.")


def _proxy(address: yarl.URL) -> str | None:
    """The proxy that the environment names for this address."""
    proxy = urllib.request.getproxies().get(address.scheme)
    if not proxy or urllib.request.proxy_bypass(f"{address.raw_host}:{address.port}"):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"
