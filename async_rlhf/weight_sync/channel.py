"""The side channel of a link: small JSON messages through a TCP store on the actor's first rank.

Every wait of a transfer goes through `Channel.wait`. So it has a deadline, and it ends at once when any member
reports a failure or the store's process dies. A failed channel stays failed: the cure is a new link.
"""

import json
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any, Self, TypeVar

from torch.distributed import DistError, TCPStore

from async_rlhf.models.parallel.rendezvous import join_store, open_store
from async_rlhf.weight_sync.link import Link, LinkError, Transport

T = TypeVar("T")

LONGEST_NAP = 0.05


class Channel:
    """One member's connection to a link's store, through which the members meet, talk and report failures."""

    def __init__(self, link: Link, store: TCPStore) -> None:
        self.link = link
        self.store = store

    @classmethod
    def listen(cls, host: str, transport: Transport, senders: int, readers: int, timeout: float) -> Self:
        store = open_store(host)
        return cls(Link(host, store.port, transport, senders, readers, timeout), store)

    @classmethod
    def join(cls, link: Link) -> Self:
        with _reaching_store():
            return cls(link, join_store(link.host, link.port))

    def meet(self, member: int, introduction: str = "") -> list[str]:
        """Wait until all members are there, and return what each says about itself."""
        keys = [f"member/{number}" for number in range(self.link.size)]
        with _reaching_store():
            self.store.set(keys[member], introduction)
            self.wait(lambda: self.store.check(keys), "all engines to connect")
            return [value.decode() for value in self.store.multi_get(keys)]

    def post(self, member: int, message: Any) -> None:
        with _reaching_store():
            self.store.queue_push(f"inbox/{member}", json.dumps(message))

    def take(self, member: int) -> Any:
        inbox = f"inbox/{member}"
        with _reaching_store():
            self.wait(lambda: self.store.queue_len(inbox) > 0, "the other side")
            return json.loads(self.store.queue_pop(inbox))

    def fail(self, cause: str) -> None:
        """End every member's waits. The first cause stands. Any thread may call this."""
        with suppress(DistError):  # without a store, they have ended already
            self.store.compare_set("failure", "", cause)

    def wait(self, done: Callable[[], bool], what: str) -> None:
        # A blocking read would lock the store's client, and could watch only one key.
        start = time.monotonic()
        while True:
            with _reaching_store():
                if self.store.check(["failure"]):
                    raise LinkError(self.store.get("failure").decode())
            if done():
                return
            waited = time.monotonic() - start
            if waited > self.link.timeout:
                raise LinkError(f"waited {waited:.0f} s for {what} (half of --cluster.call_timeout)")
            time.sleep(min(waited / 10, LONGEST_NAP))

    def call(self, collective: Callable[[], T], what: str) -> T:
        """Run something that blocks on peers. It gets a thread, which is left behind if the link fails first."""
        outcome: Future[T] = Future()

        def run() -> None:
            try:
                outcome.set_result(collective())
            except Exception as error:
                # Only the text is kept: the traceback would keep the group's connections open.
                outcome.set_exception(LinkError(f"{what} failed: {error}"))

        threading.Thread(target=run, name="weight-sync", daemon=True).start()
        self.wait(outcome.done, what)
        return outcome.result()


@contextmanager
def _reaching_store() -> Iterator[None]:
    try:
        yield
    except DistError as error:
        raise LinkError(f"the actor cannot be reached: {str(error).splitlines()[0]}") from None
