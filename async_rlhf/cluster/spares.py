"""Worker processes that are started before a run needs them, so that they import while the driver does."""

from collections.abc import Sequence

from async_rlhf.cluster.worker import Placement, Process
from async_rlhf.tasks import gather, observe


class Spares:
    """A placement whose `spawn` first hands out the processes that `preload` has started."""

    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._waiting: list[tuple[Sequence[int], int, Process]] = []  # each with its devices and threads

    async def preload(self, devices: Sequence[int], threads: int, factory: str) -> None:
        """Returns once the process is on its way. If its import fails, that shows when it is put to use."""
        process = await self._placement.spawn(devices, threads)
        self._waiting.append((devices, threads, process))
        process.call("preload", (factory,), False).add_done_callback(observe)

    async def spawn(self, devices: Sequence[int], threads: int) -> Process:
        for spare in self._waiting:
            if spare[:2] == (devices, threads) and not spare[2].ray_lost:
                self._waiting.remove(spare)
                return spare[2]
        return await self._placement.spawn(devices, threads)

    async def release(self) -> None:
        unused, self._waiting = self._waiting, []
        await gather(*(process.kill() for *_, process in unused))
        await self._placement.release()
