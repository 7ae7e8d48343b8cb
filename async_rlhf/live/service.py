"""The half of a live run that faces its users, and outlasts rollbacks: the journal, the versions and their engines."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Awaitable, Callable
from pathlib import Path

from async_rlhf.checkpoints.versions import Version, VersionStore
from async_rlhf.config import Config
from async_rlhf.errors import AsyncRLHFError, JournalError, OptionsError
from async_rlhf.live.feedback import Feedback
from async_rlhf.roles.engine_pool import EnginePool
from async_rlhf.roles.weights.from_disk import VersionWeights
from async_rlhf.serving.traffic import Metric, Traffic
from async_rlhf.tasks import in_thread
from async_rlhf.tracking import ratings
from async_rlhf.tracking.ratings import VersionTotals
from async_rlhf.tracking.unsolved import Rewards
from async_rlhf.weight_sync.checksum import WeightChecksum

LISTED_VERSIONS = 50  # whose ratings /metrics and the report show


class LiveService:
    def __init__(
        self, config: Config, feedback: Feedback, versions: VersionStore, engines: EnginePool[VersionWeights]
    ) -> None:
        self.feedback = feedback
        self.versions = versions
        self.engines = engines
        self.traffic = Traffic()
        self.decisions = Counter({"passed": 0, "failed": 0, "returned": 0})  # of the gate
        self.dropped = Counter({"stale": 0, "greedy": 0, "expired": 0})  # ratings
        self.best_scores: tuple[int, dict[int, Rewards]] | None = None  # the best served version, and its rewards
        self.served = self._chosen()
        self._config = config
        self._changing = asyncio.Lock()
        self._totals: tuple[VersionTotals, list[VersionTotals]]  # as they were last read

    @classmethod
    async def open(
        cls,
        stack: contextlib.AsyncExitStack,
        config: Config,
        engines: EnginePool[VersionWeights],
        kind: str,
        feedback: Feedback,
    ) -> "LiveService":
        """`kind` is that of the engines."""
        output = Path(config.ckpt.output_dir)
        versions = await in_thread(VersionStore, output, kind)
        service = cls(config, feedback, versions, engines)
        stack.push_async_callback(service._close)
        service._totals = await service.feedback.run(lambda journal: journal.totals(LISTED_VERSIONS))
        engines.weights.want(service.served)
        engines.start_in_background()
        return service

    async def publish(self, write: Callable[[Path], Awaitable[WeightChecksum]]) -> None:
        """Keep the weights that `write` saves as the newest version. A failure leaves nothing of it."""
        staging = await in_thread(self.versions.begin)
        try:
            checksum = await write(staging)
            async with self._changing:
                await self.engines.weights.check(self.engines.ready, Version(checksum.version, staging, checksum))
                await in_thread(self.versions.commit, staging, checksum)
        finally:
            await in_thread(self.versions.abort, staging)

    async def prune(self, best: int | None) -> None:
        async with self._changing:
            await in_thread(self.versions.prune, self._config.live.kept_versions, {best})

    async def pin(self, number: int | None) -> None:
        async with self._changing:
            kept = self.versions.kept
            if number is not None and (isinstance(number, bool) or number not in list(kept)):
                raise OptionsError(
                    f"Version {number!r} is not kept. The kept versions are {', '.join(map(str, kept))}. "
                    "--live.kept_versions keeps more."
                )
            version = kept[max(kept) if number is None else number]
            await self.engines.weights.check(self.engines.ready, version)
            await in_thread(self.versions.pin, None if number is None else version.number)
        await self.serve_chosen()

    async def serve_chosen(self) -> None:
        async with self._changing:
            if version := self._chosen():
                self.engines.weights.want(version)
                await self.engines.sync()
                self.served = version

    async def take_metrics(self) -> dict[str, float]:
        """For a step's line."""
        whole = await self._write_totals()
        return self.traffic.take_metrics() | {"live/share_rated": whole.ratings / max(whole.replies, 1)}

    async def metrics(self) -> list[Metric]:
        """For Prometheus."""
        with contextlib.suppress(JournalError):  # the other metrics are needed most when the disk fails
            self._totals = await self.feedback.run(lambda journal: journal.totals(LISTED_VERSIONS))
        whole, listed = self._totals
        means = {each.version: each.rewards / each.ratings for each in listed if each.ratings}
        return [
            Metric("served_version", "The steps that it was trained for.", self.served.number if self.served else 0),
            Metric("pinned", "1 while a version is pinned.", self.versions.pinned is not None),
            Metric("serving_engines", "Those that can answer.", len(self.engines.ready)),
            Metric("share_rated", "Of all recorded replies.", whole.ratings / max(whole.replies, 1)),
            Metric("replies_total", "Recorded replies.", {each.version: each.replies for each in listed}, "version"),
            Metric("ratings_total", "Rated replies.", {each.version: each.ratings for each in listed}, "version"),
            Metric("mean_rating", "Of the rated replies.", means, "version"),
            Metric("unrecorded_replies_total", "Those that the journal could not take.", self.feedback.unrecorded),
            Metric("dropped_ratings_total", "Ratings that were not trained on.", self.dropped, "reason"),
            Metric(
                "gate_decisions_total", "Checked versions, and returns to one that passed.", self.decisions, "decision"
            ),
        ]

    def _chosen(self) -> Version | None:
        number = self.versions.newest if self.versions.pinned is None else self.versions.pinned
        return None if number is None else self.versions.kept[number]

    async def _write_totals(self) -> VersionTotals:
        whole, listed = await self.feedback.run(lambda journal: journal.totals(LISTED_VERSIONS))
        with contextlib.suppress(OSError):  # only the report reads it
            await in_thread(ratings.write, Path(self._config.ckpt.output_dir), whole, listed)
        return whole

    async def _close(self) -> None:
        await self.engines.stop()
        with contextlib.suppress(AsyncRLHFError):
            await self._write_totals()
