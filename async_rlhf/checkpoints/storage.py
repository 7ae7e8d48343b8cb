"""Storage for torch.distributed.checkpoint that holds no pickle.

The stock storage pickles its index and unpickles values, so opening a checkpoint can run any code. Here each rank
writes the raw bytes of its chunks to one file, and a JSON index says where they are and what their checksum is.
"""

import math
import os
import zlib
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel
from torch import Tensor
from torch.distributed.checkpoint import (
    ChunkStorageMetadata,
    LoadPlan,
    LoadPlanner,
    Metadata,
    SavePlan,
    SavePlanner,
    StorageReader,
    StorageWriter,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from async_rlhf.checkpoints import disk

_INDEX = "index.json"
_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}


class StoredChunk(BaseModel):
    """A box within a tensor, and where its bytes are."""

    offsets: list[int]
    sizes: list[int]
    rank: int
    position: int
    crc32: int


class Entry(BaseModel):
    """A tensor in the index."""

    dtype: str
    shape: list[int]
    chunks: list[StoredChunk] = []


class Index(BaseModel):
    """The contents of a role's index.json."""

    tensors: dict[str, Entry]


class _Folder:
    """What the writer and the reader have in common."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def data_file(self, rank: int) -> Path:
        return self.folder / f"rank{rank}.bin"

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id is not None:
            self.folder = Path(checkpoint_id)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return True

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        return plans


class Writer(_Folder, StorageWriter):
    """Writes a rank's chunks, and on the first rank the index."""

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        self._rank: int = kwargs["rank"]
        # Without parents: a node that cannot see the driver's staging folder must fail, not write to its own disk.
        self.folder.mkdir(exist_ok=True)

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        results = []
        with self.data_file(self._rank).open("wb") as file:
            for item in plan.items:
                tensor = planner.resolve_data(item)
                assert isinstance(tensor, Tensor) and item.tensor_data is not None
                box, data = item.tensor_data.chunk, _bytes_of(tensor.cpu().contiguous())
                chunk = StoredChunk(
                    offsets=list(box.offsets),
                    sizes=list(box.sizes),
                    rank=self._rank,
                    position=file.tell(),
                    crc32=zlib.crc32(data),
                )
                file.write(data)
                results.append(WriteResult(item.index, len(data), chunk))
        disk.sync(self.data_file(self._rank))
        return _done(results)

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        tensors = {
            name: Entry(dtype=str(saved.properties.dtype), shape=list(saved.size))
            for name, saved in metadata.state_dict_metadata.items()
            if isinstance(saved, TensorStorageMetadata)
        }
        for rank_results in results:
            for result in rank_results:
                tensors[result.index.fqn].chunks.append(result.storage_data)
        (self.folder / _INDEX).write_text(Index(tensors=tensors).model_dump_json(), encoding="utf-8")
        disk.sync(self.folder / _INDEX)
        disk.sync(self.folder)


class Reader(_Folder, StorageReader):
    """Reads chunks, and checks their checksums."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._tensors = Index.model_validate_json((folder / _INDEX).read_bytes()).tensors
        self._chunks = {
            MetadataIndex(name, chunk.offsets): chunk
            for name, entry in self._tensors.items()
            for chunk in entry.chunks
            if all(chunk.sizes)  # a rank's empty shard may share its offsets with another's
        }

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return Metadata(
            {
                name: TensorStorageMetadata(
                    TensorProperties(_DTYPES[entry.dtype]),
                    torch.Size(entry.shape),
                    [ChunkStorageMetadata(torch.Size(c.offsets), torch.Size(c.sizes)) for c in entry.chunks],
                )
                for name, entry in self._tensors.items()
            }
        )

    def set_up_storage_reader(self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        """The constructor has read the index."""

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        for item in plan.items:
            if math.prod(item.lengths) == 0:
                continue
            saved = self._read(item.storage_index)
            box = tuple(slice(at, at + size) for at, size in zip(item.storage_offsets, item.lengths, strict=True))
            target = planner.resolve_tensor(item).detach()
            target.copy_(saved[box])
            planner.commit_tensor(item, target)
        return _done(None)

    def _read(self, index: MetadataIndex) -> Tensor:
        chunk = self._chunks[index]
        tensor = torch.empty(chunk.sizes, dtype=_DTYPES[self._tensors[index.fqn].dtype], device="cpu")
        data, path = _bytes_of(tensor), self.data_file(chunk.rank)
        with path.open("rb") as file:
            file.seek(chunk.position)
            if file.readinto(data) != len(data):
                raise ValueError(f"{path.name} is cut off within {index.fqn}")
        if zlib.crc32(data) != chunk.crc32:
            raise ValueError(f"{index.fqn} in {path.name} does not match its checksum")
        return tensor


def _bytes_of(tensor: Tensor) -> memoryview:
    """The memory of a contiguous CPU tensor, without a copy. It goes through uint8 because numpy has no bfloat16."""
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().data


def _done(result: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(result)
    return future
