"""The two ways in which a bucket's bytes get from one process to another. The same class serves both ends."""

import ast
import os
import socket
from datetime import timedelta
from functools import partial
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch.multiprocessing.reductions import rebuild_cuda_tensor, reduce_tensor

from async_rlhf.errors import WorkerError
from async_rlhf.models.parallel.rendezvous import address_family
from async_rlhf.models.torch_private import gloo_group, nccl_options
from async_rlhf.weight_sync.buckets import Bucket, BucketEntry
from async_rlhf.weight_sync.channel import Channel


class Wire(Protocol):
    """Carries buckets from the senders of a link to its readers."""

    def send(self, bucket: Bucket | None) -> None:
        """Return once the readers have the bucket. None ends the sync."""

    def receive(self) -> Bucket | None: ...

    def close(self) -> None: ...


def open_wire(channel: Channel, member: int, device: torch.device) -> Wire:
    """Open this member's end of the wire. It blocks until every member of the link has done the same."""
    kind = IpcWire if channel.link.transport == "ipc" else BroadcastWire
    return kind(channel, member, device)


class BroadcastWire:
    """A wire from the actor's first rank to all readers, over a gloo or NCCL group of its own."""

    def __init__(self, channel: Channel, member: int, device: torch.device) -> None:
        self._channel, self._member, self._device = channel, member, device
        channel.meet(member)
        self._group: Any = channel.call(partial(_join_group, channel, member, device), "forming the transfer group")

    def send(self, bucket: Bucket | None) -> None:
        link = self._channel.link
        for reader in range(link.senders, link.size):
            self._channel.post(reader, bucket and {"entries": bucket.entries, "size": len(bucket.data)})
        if bucket:
            self._broadcast(bucket.data)

    def receive(self) -> Bucket | None:
        header = self._channel.take(self._member)
        if header is None:
            return None
        data = torch.empty(header["size"], dtype=torch.uint8, device=self._device)
        self._broadcast(data)
        return Bucket([BucketEntry(*entry) for entry in header["entries"]], data)

    def close(self) -> None:
        group, self._group = self._group, None
        if group is not None and self._device.type == "cuda":
            group.abort()  # ends a kernel that waits for a dead peer; gloo only needs its sockets closed

    def _broadcast(self, data: Tensor) -> None:
        # The broadcast runs on another stream, and must not overlap the actor's own NCCL calls either.
        _synchronize(self._device)
        self._channel.call(partial(_broadcast, self._group, data), "the broadcast")


class IpcWire:
    """A wire from each actor rank to the reader on its GPU, which copies buckets straight out of the rank's memory."""

    def __init__(self, channel: Channel, member: int, device: torch.device) -> None:
        self._channel, self._member, self._device = channel, member, device
        # Processes number their GPUs differently, so partners are found by the hardware's own id.
        gpus = channel.meet(member, _gpu_id(device))
        link = channel.link
        sending = member < link.senders
        others = range(link.senders, link.size) if sending else range(link.senders)
        self._partner = next((other for other in others if gpus[other] == gpus[member]), None)
        if self._partner is None and not sending:
            raise WorkerError(f"No actor rank shares GPU {gpus[member]} with its engine, which CUDA IPC needs.")

    def send(self, bucket: Bucket | None) -> None:
        if self._partner is None:
            return
        self._channel.post(self._partner, bucket and {"entries": bucket.entries, "handle": _export(bucket.data)})
        if bucket:
            self._channel.take(self._member)  # the memory is ours again

    def receive(self) -> Bucket | None:
        assert self._partner is not None
        header = self._channel.take(self._member)
        if header is None:
            return None
        data = _copy_from(header["handle"], self._device)
        self._channel.post(self._partner, "copied")
        return Bucket([BucketEntry(*entry) for entry in header["entries"]], data)

    def close(self) -> None:
        torch.cuda.ipc_collect()


def _join_group(channel: Channel, member: int, device: torch.device) -> Any:
    link = channel.link
    store = Channel.join(link).store  # a client of its own, because the group's waits would lock the channel's
    # Longer than the channel's own deadline, which gives the better message.
    timeout = timedelta(seconds=link.timeout + 5)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        group = _nccl_group(store, member, link.size, timeout)
    else:
        group = gloo_group(store, member, link.size, timeout, _address_towards(link.host, link.port))
    _broadcast(group, torch.zeros(1, dtype=torch.uint8, device=device))  # NCCL connects at its first use
    return group


def _nccl_group(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    # By default a watchdog ends the whole process when a peer dies. With blocking waits there is none, and the wait
    # raises. The constructor reads this from the environment alone. The class is named, because from torch 2.15 the
    # back end "nccl" is another one.
    switch = "TORCH_NCCL_BLOCKING_WAIT"
    before = os.environ.get(switch)
    os.environ[switch] = "1"
    try:
        return dist.ProcessGroupNCCL(store, rank, size, nccl_options(timeout))
    finally:
        if before is None:
            del os.environ[switch]
        else:
            os.environ[switch] = before


def _address_towards(host: str, port: int) -> str:
    """This machine's address on the route to `host`. Connecting a datagram socket sends nothing."""
    with socket.socket(address_family(host), socket.SOCK_DGRAM) as probe:
        probe.connect((host, port))
        return probe.getsockname()[0]


def _broadcast(group: Any, data: Tensor) -> None:
    if data.is_cuda:
        torch.cuda.set_device(data.device)  # each thread has a current device of its own
    options = dist.BroadcastOptions()
    options.rootRank = 0
    group.broadcast([data], options).wait()
    _synchronize(data.device)


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _gpu_id(device: torch.device) -> str:
    return str(torch.cuda.get_device_properties(device).uuid)


def _export(data: Tensor) -> str:
    """A handle on a whole buffer of bytes. It is a literal and not a pickle, so reading it runs no code."""
    _synchronize(data.device)
    _, arguments = reduce_tensor(data)
    return repr((len(data), arguments[7:]))  # the first seven are types, the layout and our number for the GPU


def _copy_from(handle: str, device: torch.device) -> Tensor:
    size, memory = ast.literal_eval(handle)
    layout = (Tensor, (size,), (1,), 0, torch.TypedStorage, torch.uint8, device.index)
    data = rebuild_cuda_tensor(*layout, *memory).clone()
    _synchronize(device)
    return data
