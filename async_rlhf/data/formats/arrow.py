"""Parquet and Arrow files, read a small batch at a time."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from async_rlhf.data.reading import Reading, Records
from async_rlhf.data.rows import quoted
from async_rlhf.errors import DataError

BATCH_ROWS = 64  # turning a batch into Python objects holds the GIL


def read_parquet(path: Path, reading: Reading) -> Records:
    def batches() -> Iterator[Any]:
        import pyarrow.parquet

        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            yield from file.iter_batches(BATCH_ROWS, use_threads=False)

    return read_batches(str(path), batches())


def read_arrow(path: Path, reading: Reading) -> Records:
    def batches() -> Iterator[Any]:
        import pyarrow

        with path.open("rb") as file:
            if file.peek(6).startswith(b"ARROW1"):
                reader = pyarrow.ipc.open_file(file)
                yield from map(reader.get_batch, range(reader.num_record_batches))
            else:  # as `datasets` writes it
                yield from pyarrow.ipc.open_stream(file)

    return read_batches(str(path), batches())


def read_batches(name: str, batches: Iterable[Any]) -> Records:
    import pyarrow

    number = 0
    try:
        for batch in batches:
            for start in range(0, batch.num_rows, BATCH_ROWS):
                part = batch.slice(start, BATCH_ROWS)
                for cells in zip(*map(_as_written, part.columns), strict=True):
                    number += 1
                    yield f"{name}, record {number}", dict(zip(batch.column_names, cells, strict=True))
    except (pyarrow.ArrowException, ValueError, OverflowError) as error:
        raise DataError(
            f"{name} is damaged, cut off or not what its name says, after {number:,} rows: {quoted(error, 200)}"
        ) from None


def _as_written(column: Any) -> list[Any]:
    import pyarrow

    if pyarrow.types.is_float32(column.type):  # widened directly, 0.1 would become 0.10000000149011612
        column = column.cast(pyarrow.string()).cast(pyarrow.float64())
    elif pyarrow.types.is_decimal(column.type):  # exact, and fit for JSON
        column = column.cast(pyarrow.string())
    return column.to_pylist()
