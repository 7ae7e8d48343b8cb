"""Reward servers as a grader: each sample goes to the least busy replica, and is retried on the others."""

import asyncio
import json
import random
from collections.abc import Collection, Sequence
from typing import Any

import aiohttp

from async_rlhf.environments.rewards.grader import Lanes, overdue
from async_rlhf.environments.rewards.outcomes import to_openrlhf
from async_rlhf.environments.rewards.replica import Replica, Setback
from async_rlhf.tasks import gather
from async_rlhf.tls import client_context
from async_rlhf.types import Failure, Outcome, Sample

CONNECT_TIMEOUT = 10.0
LONGEST_IDLE = 4.0  # many servers hang up after 5 s, and a firewall may forget a connection without a word
FIRST_PAUSE = 0.5  # seconds; it doubles with every retry
LONGEST_PAUSE = 30.0


class HttpGrader:
    """The grader for the URLs in --reward.remote_url, which are replicas of one reward server."""

    name = "http"
    _session: aiohttp.ClientSession  # made by `start`, since it belongs to the loop

    def __init__(self, urls: Sequence[str], *, timeout: float, retries: int, max_concurrency: int) -> None:
        """Blocking, since it reads the certificate store."""
        self._tls = client_context()
        self._replicas = [Replica(number, url) for number, url in enumerate(urls, 1)]
        self._timeout = timeout
        self._retries = retries
        self._lanes = Lanes(max_concurrency)
        self._slots = asyncio.Semaphore(max_concurrency)
        self._jitter = random.Random()

    async def start(self) -> None:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=LONGEST_IDLE, ssl=self._tls),
            timeout=aiohttp.ClientTimeout(connect=CONNECT_TIMEOUT),
            cookie_jar=aiohttp.DummyCookieJar(),  # a balancer's cookie would pin every request to one of its servers
            max_field_size=2**16,
        )
        await gather(*(replica.probe() for replica in self._replicas))

    async def compute_rewards(self, samples: Sequence[Sample]) -> list[Outcome]:
        return await self._lanes.map(self._judge_one, samples)

    async def close(self) -> None:
        if hasattr(self, "_session"):
            await self._session.close()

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
                    answer = await replica.ask(self._session, body)
            except TimeoutError:
                del tries[replica]
                answer = Setback(overdue(replica.title, self._timeout).cause)
            if not isinstance(answer, Setback):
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

    def _least_loaded(self, candidates: Collection[Replica]) -> Replica:
        replica = min(candidates, key=lambda replica: replica.load)
        self._replicas.remove(replica)  # to the back, so that equally loaded ones alternate
        self._replicas.append(replica)
        return replica


def _plain(value: Any) -> object:
    """Arrays as lists, and dates and decimals as text."""
    return value.tolist() if hasattr(value, "tolist") else str(value)
