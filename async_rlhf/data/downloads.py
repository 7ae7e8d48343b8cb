"""Fetches an image that a row names by its address. No message holds more of that than the host."""

import asyncio
import ssl

import aiohttp
import yarl

from async_rlhf.data.rows import BadRow

DEADLINE = 30.0  # seconds, for all attempts together
PAUSES = (0.5, 2.0)  # before the later attempts, since a large data set is sure to meet a hiccup


def download(url: str, limit: int, tls: ssl.SSLContext) -> bytes:
    """It stops reading once it has more than `limit` bytes. Blocking, and for a thread that has no event loop."""
    try:
        address = yarl.URL(url)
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
    body = bytearray()
    async with (
        aiohttp.ClientSession(trust_env=True, raise_for_status=True) as session,
        session.get(address, ssl=tls) as response,
    ):
        while len(body) <= limit and (part := await response.content.read(1 << 16)):
            body += part
    return bytes(body)
