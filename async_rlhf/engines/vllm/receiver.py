"""Drives a vLLM engine through a weight sync. The weights go straight to its workers, and never through here."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from async_rlhf.engines.vllm.engine import VllmEngine
from async_rlhf.errors import WorkerError
from async_rlhf.tasks import in_thread
from async_rlhf.weight_sync.channel import Channel
from async_rlhf.weight_sync.checksum import WeightChecksum
from async_rlhf.weight_sync.link import Link, LinkError
from async_rlhf.weight_sync.receiver import fail_link_on_error
from async_rlhf.weight_sync.update import Contents, WeightUpdate


class VllmReceiver:
    """A `Receiver` that has vLLM's workers read the weights, and collects their checksums."""

    def __init__(self, engine: VllmEngine, workers: int) -> None:
        self._engine, self._workers = engine, workers
        self._channel: Channel | None = None  # only for breaking the link, when the workers cannot
        self._found_tower = False  # the last load says whether the workers can leave it out of the next

    @property
    def needs(self) -> Contents:
        return "trained" if self._found_tower and self._engine.has_weights else "everything"

    async def connect(self, link: Link, index: int) -> str | None:
        try:
            self._channel = await in_thread(Channel.join, link)
            await fail_link_on_error(self._channel, self._join(link, link.senders + index * self._workers))
        except LinkError as error:
            return str(error)
        return None

    async def receive(self, update: WeightUpdate) -> WeightChecksum:
        if self._channel is None:
            return WeightChecksum(update.version, error="the engine is not connected")
        try:
            return await fail_link_on_error(self._channel, self._update(update))
        except LinkError as error:
            return WeightChecksum(update.version, error=str(error))

    async def load(self, folder: Path, update: WeightUpdate) -> WeightChecksum:
        return await self._update(update, str(folder))

    async def _join(self, link: Link, first_member: int) -> None:
        from vllm.distributed.weight_transfer.base import WeightTransferInitRequest

        request = WeightTransferInitRequest({"link": asdict(link), "first_member": first_member})
        await self._engine.call(self._engine.llm.init_weight_transfer_engine(request))
        await self._outcomes()

    async def _update(self, update: WeightUpdate, folder: str | None = None) -> WeightChecksum:
        from vllm.distributed.weight_transfer.base import WeightTransferUpdateRequest

        engine, llm, version = self._engine, self._engine.llm, update.version
        async with engine.changing_weights():
            holds = update.covering(self.needs).holds  # the workers then name what is missing
            if holds != "everything":
                await engine.call(llm.collective_rpc("expect", args=(holds,)))
            await engine.call(llm.start_weight_update())
            await engine.call(llm.update_weights(WeightTransferUpdateRequest({"version": version, "folder": folder})))
            # Also after a failed transfer, since that puts the model back in shape for the next one.
            await engine.call(llm.finish_weight_update(str(version)))
            outcomes = await self._outcomes()
            checksums = [outcome["checksum"] for outcome in outcomes]
            self._found_tower = all(outcome["has_tower"] for outcome in outcomes)
            if any(checksum != checksums[0] for checksum in checksums):
                raise WorkerError(
                    f"The tensor-parallel workers of an engine got different weights of version {version}."
                )
        return WeightChecksum(checksums[0]["version"], tuple(checksums[0]["names"]), checksums[0]["digest"])

    async def _outcomes(self) -> list[dict[str, Any]]:
        outcomes = await self._engine.call(self._engine.llm.collective_rpc("transfer_outcome"))
        # One worker's fault breaks the link for the others, so it is the cause.
        if fault := next((outcome["fault"] for outcome in outcomes if "fault" in outcome), None):
            raise WorkerError(f"vLLM could not take the actor's weights: {fault}")
        if cause := next((outcome["link_error"] for outcome in outcomes if "link_error" in outcome), None):
            raise LinkError(cause)
        return outcomes
