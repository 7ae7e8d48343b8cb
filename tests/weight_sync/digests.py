"""The weight sync's checksum, for one tensor."""

from async_rlhf.weight_sync.hasher import WeightHasher


def digest(tensor):
    hasher = WeightHasher()
    hasher.add("", tensor)
    return hasher.checksum(0).digest
