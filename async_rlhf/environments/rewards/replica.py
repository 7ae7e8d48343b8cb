"""One reward server that speaks OpenRLHF's protocol. Its URL may hold a key, so no message shows more than the host."""

import asyncio
import base64
import json
import logging
import re
from dataclasses import dataclass
from urllib.parse import quote, unquote

import aiohttp
from yarl import URL

from async_rlhf.data.urls import as_written
from async_rlhf.environments.rewards.outcomes import from_openrlhf
from async_rlhf.errors import OptionsError
from async_rlhf.options.base import VARIABLE, expand_variables
from async_rlhf.types import Failure, Outcome

log = logging.getLogger(__name__)

MAX_ANSWER_BYTES = 2**22
MAX_REDIRECTS = 3
WORTH_RETRYING = frozenset({408, 425, 429, *range(500, 600)}) - {501, 505}


@dataclass(frozen=True, slots=True)
class Setback:
    """A failure that another attempt may cure."""

    cause: str
    retry_after: float = 0.0


class Replica:
    """A client of one reward server. `load` counts its open requests."""

    def __init__(self, number: int, given: str) -> None:
        address = expand_variables(given, f"URL {number} of --reward.remote_url")
        try:
            url = URL(address)
            self._url = as_written(address).with_user(None)
            (url.raw_host or "").encode("idna")  # as looking the name up will
        except ValueError:
            raise OptionsError(
                f"URL {number} of --reward.remote_url is not valid. It should be like http://HOST:PORT/PATH."
            ) from None
        self.title = f"Reward server {number} ({url.origin()})"
        self.load = 0
        self._headers = {"Content-Type": "application/json"}
        secrets = {self._url.raw_query_string, *(value for value in url.query.values() if len(value) >= 6)}
        secrets |= {part for part in (*url.parts, *self._url.raw_parts) if len(part) >= 12}  # a key may be in the path
        for variable in VARIABLE.finditer(given):
            secrets |= _forms(expand_variables(variable[0], self.title), str(url.origin()))
        if url.user or url.password:
            token = base64.b64encode(f"{url.user or ''}:{url.password or ''}".encode()).decode()
            self._headers["Authorization"] = f"Basic {token}"
            secrets |= {token, url.password or url.user or ""}
        self._secrets = sorted(filter(None, secrets), key=len, reverse=True)

    async def probe(self) -> None:
        """Warn if the server cannot be reached. That is no error, since it may still be starting."""
        try:
            async with asyncio.timeout(2):
                _, writer = await asyncio.open_connection(self._url.raw_host, self._url.port)
            writer.close()
        except OSError as error:
            log.warning("%s cannot be reached yet (%s). Check --reward.remote_url.", self.title, type(error).__name__)

    async def ask(self, session: aiohttp.ClientSession, body: bytes) -> Outcome | Setback:
        url = self._url
        self.load += 1
        try:
            for _ in range(MAX_REDIRECTS + 1):
                async with session.post(url, data=body, headers=self._headers, allow_redirects=False) as answer:
                    content = await _content(answer)
                if (moved := _redirect(answer)) is None:
                    break
                url = moved
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
            problem = str(error).replace(str(url), str(url.origin()))  # aiohttp quotes the whole URL
            return Setback(f"{self.title} failed with {type(error).__name__}: {self._redact(problem)}")
        finally:
            self.load -= 1
        return self._read(answer, content)

    def _read(self, answer: aiohttp.ClientResponse, content: bytes) -> Outcome | Setback:
        if not 200 <= answer.status < 300:
            cause = f"{self.title} answered {answer.status}: {self._excerpt(content)}"
            if answer.status not in WORTH_RETRYING:
                return Failure(cause)
            wait = answer.headers.get("Retry-After", "")
            return Setback(cause, float(wait) if wait.isdecimal() else 0.0)
        if len(content) > MAX_ANSWER_BYTES:
            return Failure(f"{self.title} answered with more than {MAX_ANSWER_BYTES >> 20} MiB for one sample.")
        try:
            outcome = from_openrlhf(json.loads(content))
        except (ValueError, RecursionError):
            return Failure(f"{self.title} did not answer with JSON: {self._excerpt(content)}")
        if isinstance(outcome, Failure):
            expected = """{"rewards": [one finite number]}, and optionally "scores" and "extra_logs\""""
            return Failure(f"{self.title} must answer {expected}, but answered {self._excerpt(content)}")
        return outcome

    def _excerpt(self, content: bytes) -> str:
        return repr(self._redact(content.decode(errors="replace"))[:300])

    def _redact(self, text: str) -> str:
        for secret in self._secrets:  # error pages like to quote the request
            text = text.replace(secret, "***")
        return text


def _forms(value: str, origin: str) -> set[str]:
    """How a server might quote a variable's value: whole or in parts, escaped or not. The host is no secret."""
    parts = {value, *(part for part in re.split(r"[/?&=:@#]", value) if len(part) >= 6)}
    forms = {form for part in parts for form in (part, unquote(part), quote(part), quote(part, safe=""))}
    return {form for form in forms if form not in origin}


async def _content(answer: aiohttp.ClientResponse) -> bytes:
    """The body, read only until it exceeds the limit."""
    try:
        return await answer.content.readexactly(MAX_ANSWER_BYTES + 1)
    except asyncio.IncompleteReadError as end:
        return end.partial


def _redirect(answer: aiohttp.ClientResponse) -> URL | None:
    """A redirect's target on the same server, as for a trailing slash. aiohttp would also take samples to others."""
    if answer.status not in (307, 308):
        return None
    try:
        there, here = as_written(answer.headers["Location"], answer.url), answer.url
        same_server = (there.scheme, there.raw_host, there.port) == (here.scheme, here.raw_host, here.port)
        return there.with_user(None) if same_server else None
    except (KeyError, ValueError):
        return None
