"""Replicas of a reward server that speaks OpenRLHF's protocol. A URL may hold a key, so no message shows one."""

import asyncio
import base64
import json
import logging
import random
import ssl
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import httpx

from async_rlhf.errors import OptionsError
from async_rlhf.rewards.connection import ERRORS, MAX_ANSWER_BYTES, Answer, Connection
from async_rlhf.rewards.outcomes import from_openrlhf, to_openrlhf
from async_rlhf.rewards.source import Lanes, overdue
from async_rlhf.samples import Failure, Outcome, Sample
from async_rlhf.tasks import gather

log = logging.getLogger(__name__)

FIRST_PAUSE = 0.5  # seconds; it doubles with every retry
LONGEST_PAUSE = 30.0
MAX_REDIRECTS = 3
WORTH_RETRYING = frozenset({408, 425, 429, *range(500, 600)}) - {501, 505}


@dataclass(frozen=True, slots=True)
class _Setback:
    """A failure that another attempt may cure."""

    cause: str
    retry_after: float = 0.0


class _Replica:
    def __init__(self, number: int, address: str, tls: ssl.SSLContext) -> None:
        try:
            url = httpx.URL(address)
            url.raw_host.decode().encode("idna")  # as looking the name up will
        except (httpx.InvalidURL, UnicodeError):
            url = httpx.URL()
        if not url.host or (url.port or 0) > 65535:
            raise OptionsError(
                f"URL {number} of --reward.remote_url is not valid. It should be like http://HOST:PORT/PATH."
            )
        self.title = f"Reward server {number} ({url.scheme}://{url.netloc.decode()})"
        self.load = 0
        self._url = url.copy_with(userinfo=b"")
        self._address = url.raw_host.decode(), url.port or (443 if url.scheme == "https" else 80)
        self._tls = tls if url.scheme == "https" else None
        self._headers = [(b"host", url.netloc), (b"content-type", b"application/json")]
        secrets = {url.query.decode(), *(value for _, value in url.params.multi_items() if len(value) >= 6)}
        if url.userinfo:
            token = base64.b64encode(f"{url.username}:{url.password}".encode()).decode()
            self._headers.append((b"authorization", f"Basic {token}".encode()))
            secrets |= {token, url.password or url.username}
        self._secrets = sorted(filter(None, secrets), key=len, reverse=True)
        self._idle: list[Connection] = []

    async def probe(self) -> None:
        """Only warn, because the server may still be starting."""
        try:
            async with asyncio.timeout(2):
                _, writer = await asyncio.open_connection(*self._address)
            writer.close()
        except OSError as error:
            log.warning("%s cannot be reached yet (%s). Check --reward.remote_url.", self.title, type(error).__name__)

    async def ask(self, body: bytes) -> Outcome | _Setback:
        connection = self._idle.pop() if self._idle else Connection(*self._address, self._tls)
        self.load += 1
        try:
            return self._read(await self._post(connection, body))
        except ERRORS as error:
            return _Setback(f"{self.title} failed with {type(error).__name__}: {self._redact(str(error))}")
        finally:
            self.load -= 1
            self._idle.append(connection)

    def close(self) -> None:
        for connection in self._idle:
            connection.close()

    async def _post(self, connection: Connection, body: bytes) -> Answer:
        url = self._url
        for _ in range(MAX_REDIRECTS + 1):
            answer = await connection.post(url.raw_path, self._headers, body)
            moved = self._redirect(url, answer)
            if moved is None:
                break
            url = moved
        return answer

    def _redirect(self, url: httpx.URL, answer: Answer) -> httpx.URL | None:
        """Servers redirect over a trailing slash. Samples and credentials never follow to another server."""
        if answer.status not in (307, 308):
            return None
        try:
            moved = url.join(answer.headers[b"location"].decode())
        except (KeyError, ValueError, httpx.InvalidURL):
            return None
        return moved if (moved.scheme, moved.netloc) == (url.scheme, url.netloc) else None

    def _read(self, answer: Answer) -> Outcome | _Setback:
        content = answer.content
        if not 200 <= answer.status < 300:
            cause = f"{self.title} answered {answer.status}: {self._excerpt(content)}"
            if answer.status not in WORTH_RETRYING:
                return Failure(cause)
            wait = answer.headers.get(b"retry-after", b"")
            return _Setback(cause, float(wait) if wait.isdigit() else 0.0)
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


class HttpSource:
    name = "http"

    def __init__(self, urls: Sequence[str], *, timeout: float, retries: int, max_concurrency: int) -> None:
        """Blocking, since it reads the certificate store."""
        tls = httpx.create_ssl_context()
        self._replicas = [_Replica(number, url, tls) for number, url in enumerate(urls, 1)]
        self._timeout = timeout
        self._retries = retries
        self._lanes = Lanes(max_concurrency)
        self._slots = asyncio.Semaphore(max_concurrency)
        self._jitter = random.Random()

    async def start(self) -> None:
        await gather(*(replica.probe() for replica in self._replicas))

    async def judge(self, samples: Sequence[Sample]) -> list[Outcome]:
        return await self._lanes.map(self._judge_one, samples)

    async def close(self) -> None:
        for replica in self._replicas:
            replica.close()

    async def _judge_one(self, sample: Sample) -> Outcome:
        async with self._slots:  # also held between retries, which gives a struggling server room
            query, prompts, labels = to_openrlhf(sample)
            try:
                body = json.dumps({"query": query, "prompts": prompts, "labels": labels}, default=_plain).encode()
            except (TypeError, ValueError) as error:
                return Failure(f"The label cannot be sent to the reward server as JSON: {error}")
            return await self._ask(body)

    async def _ask(self, body: bytes) -> Outcome:
        tries = dict.fromkeys(self._replicas, 0)  # of the replicas that have not run into the deadline
        for attempt in range(self._retries + 1):
            fewest = min(tries.values())
            replica = self._least_loaded([replica for replica, count in tries.items() if count == fewest])
            tries[replica] += 1
            try:
                async with asyncio.timeout(self._timeout):
                    answer = await replica.ask(body)
            except TimeoutError:
                del tries[replica]
                answer = _Setback(overdue(replica.title, self._timeout).cause)
            if not isinstance(answer, _Setback):
                return answer
            cause = answer.cause
            if attempt:
                cause += f" (the last of {attempt + 1} attempts; see --reward.retries)"
            if not tries or attempt == self._retries:
                break
            if all(tries.values()):  # a replica that has not failed yet needs no pause
                pause = FIRST_PAUSE * 2 ** min(attempt, 10) * self._jitter.uniform(0.75, 1.25)
                await asyncio.sleep(min(max(pause, answer.retry_after), LONGEST_PAUSE))
        return Failure(cause)

    def _least_loaded(self, candidates: Collection[_Replica]) -> _Replica:
        replica = min(candidates, key=lambda replica: replica.load)
        self._replicas.remove(replica)  # to the back, so that equally loaded ones take turns
        self._replicas.append(replica)
        return replica


def _plain(value: Any) -> object:
    """Arrays as lists, and dates and decimals as text."""
    return value.tolist() if hasattr(value, "tolist") else str(value)
