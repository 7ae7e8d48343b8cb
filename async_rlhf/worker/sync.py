"""A worker's part in the weight sync."""

from async_rlhf.engines.local.engine import TransformersEngine
from async_rlhf.tasks import in_thread
from async_rlhf.weight_sync.checksum import WeightChecksum
from async_rlhf.weight_sync.link import Link, Transport
from async_rlhf.weight_sync.sender import WeightSender
from async_rlhf.weight_sync.update import Contents, WeightUpdate
from async_rlhf.worker.engine import WorkerEngine
from async_rlhf.worker.models import WorkerModels


class WorkerSync:
    """Sends the actor's weights, or has the engine receive them. A worker that has both does both at once."""

    def __init__(self, ip: str, models: WorkerModels, engine: WorkerEngine) -> None:
        self._ip, self._models, self._engine = ip, models, engine
        self.sender: WeightSender | None = None

    def prepare(self) -> None:
        """Free what the actor holds from training, since an engine on the same devices is about to wake."""
        self._models.actor.keep_only_weights()

    def open_link(self, transport: Transport, engines: int) -> Link | None:
        """Return where the engines find the sender, or None if they are in its processes."""
        models, engine = self._models, self._engine.engine
        beside = engine if isinstance(engine, TransformersEngine) else None
        self.sender = self.sender or WeightSender(models.config, models.device, models.actor, transport, beside)
        return None if beside else self.sender.listen(self._ip, engines)

    def connect_sender(self, link: Link) -> str | None:
        assert self.sender
        return self.sender.connect(link)

    def send(self, update: WeightUpdate) -> WeightChecksum:
        assert self.sender
        return self.sender.send(update)

    def send_average(self, update: WeightUpdate) -> WeightChecksum:
        """Send the moving average. In a model that the engine shares, it stays until `put_average_back`."""
        if self._engine.shares_model:
            self._models.actor.use_average(True)
            return self.send(update)
        with self._models.actor.averaged():
            return self.send(update)

    def put_average_back(self) -> None:
        self._models.actor.use_average(False)

    async def abort(self) -> None:
        """End a pending connect or send. This is async, since the thread for blocking methods is stuck in those."""
        if self.sender:
            await in_thread(self.sender.abort)

    async def connect_receiver(self, link: Link, index: int) -> str | None:
        return await self._engine.receiver.connect(link, index)

    async def needs(self) -> Contents:
        return self._engine.receiver.needs

    async def receive(self, update: WeightUpdate) -> WeightChecksum:
        return await self._engine.receiver.receive(update)
