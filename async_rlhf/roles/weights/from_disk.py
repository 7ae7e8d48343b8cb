"""The weights that a live run serves. The engines read them from a version on disk, and so outlast any rollback.

Invariants:
- The engines take a new version one at a time. Replies in flight go on under it.
- If one cannot load a new version, all go back to the one before.
"""

import asyncio
import contextlib
import logging
from collections.abc import Iterable, Iterator

from async_rlhf.checkpoints.versions import SavedVersion
from async_rlhf.cluster.calls import Call
from async_rlhf.errors import CheckpointError, WorkerLostError
from async_rlhf.roles.engine_client import EngineClient
from async_rlhf.roles.role import Role
from async_rlhf.roles.weights.base import Engines, EngineWeights
from async_rlhf.tasks import gather
from async_rlhf.weight_sync.checksum import confirm
from async_rlhf.worker import worker

logger = logging.getLogger(__name__)

RESTART_PAUSE = 5.0  # seconds, after a start that failed without a death


class VersionWeights(EngineWeights):
    """Has each engine load the version that is wanted. Until one is, the engines start and wait."""

    independent = True

    def __init__(self) -> None:
        self._wanted: SavedVersion | None = None
        self._held: dict[EngineClient, SavedVersion] = {}
        self._last_good: SavedVersion | None = None  # the last that all engines held, or else the first that any did
        self._load_error: Exception | None = None  # why they went back to it
        self._one_at_a_time = asyncio.Lock()

    def want(self, version: SavedVersion | None) -> None:
        """The pool's `sync` then returns once no other version can answer.

        If this one cannot be loaded, `sync` raises once the one before answers again.
        """
        self._wanted, self._load_error = version, None

    async def check(self, engines: Iterable[EngineClient], version: SavedVersion) -> None:
        """Raise if these engines could not load it."""

        async def check(engine: EngineClient) -> None:
            with contextlib.suppress(WorkerLostError):  # it checks again after its restart
                await _check(engine, version)

        await gather(*map(check, engines))

    def held_by(self, team: Engines) -> int | None:
        return held.number if (held := self._held.get(team[0])) else None

    def is_current(self, team: Engines) -> bool:
        return self._held.get(team[0]) is self._wanted

    def forget(self, team: Engines) -> None:
        self._held.pop(team[0], None)

    @contextlib.contextmanager
    def syncing(self) -> Iterator[None]:
        yield
        if self._load_error:
            raise self._load_error
        self._note_good(self._wanted)

    async def give(self, pool: Role, team: Engines) -> None:
        [engine] = team
        if not (version := self._wanted):
            return
        if engine not in self._held:
            try:
                await _check(engine, version)
            except CheckpointError:
                if version is self._wanted:  # or else it has been replaced and removed meanwhile
                    raise
        async with self._one_at_a_time:
            if version is not self._wanted:  # another engine may have failed to load it
                return
            async with pool.lease(step := version.number, shared=True) as lease:
                with engine.syncing():
                    call = Call.of(worker.versions.load, version.folder, version.number)
                    [loaded] = await pool.call(lease, engine.workers, {0: call}, name=f"{pool.name}.sync", step=step)
        confirm(version.checksum, [loaded.value])
        self._held[engine] = version
        self._note_good(self._last_good or version)

    async def recover(self, team: Engines, error: Exception) -> Exception | None:
        [engine] = team
        if goes_back := self._last_good and self._wanted is not self._last_good:
            logger.warning("A serving engine goes back to version %d. %s", self.version, error)
            self._wanted, self._load_error = self._last_good, error
        engine.loaded = False  # its weights may be half written
        await engine.workers.stop(str(error))
        if not self._last_good:
            raise error
        if goes_back:
            return None
        await asyncio.sleep(RESTART_PAUSE)
        return error

    def _note_good(self, version: SavedVersion | None) -> None:
        self._last_good, self.version = version, version.number if version else None


async def _check(engine: EngineClient, version: SavedVersion) -> None:
    call = Call.of(worker.versions.check, version.folder, version.checksum)
    await engine.workers.call({0: call}, label="Reading a version")
