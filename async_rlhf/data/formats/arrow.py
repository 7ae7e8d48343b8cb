"""Reads Parquet and Arrow files, a small batch at a time."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from itertools import chain, islice
from pathlib import Path
from typing import Any

from async_rlhf.data.formats.structs import Restorer, json_parser
from async_rlhf.data.formats.unpacking import ALWAYS_ALLOWED, MAX_RATIO, Unpacking
from async_rlhf.data.reading import Reading, Records
from async_rlhf.data.rows import quoted
from async_rlhf.errors import DataError

BATCH_ROWS = 64  # turning a batch into Python objects holds the GIL
_BATCH_BYTES = 1 << 27


def read_parquet(path: Path, reading: Reading) -> Records:
    def batches() -> Iterator[Any]:
        import pyarrow.parquet

        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            metadata, size = file.metadata, path.stat().st_size
            for index, group in enumerate(map(metadata.row_group, range(metadata.num_row_groups))):
                row_bytes = _largest_row(group)
                if group.total_byte_size > 1000 * size:  # no real text packs so well, and one row may not fit in memory
                    Unpacking(path).add(row_bytes)
                yield from file.iter_batches(_rows_per_batch(row_bytes), [index], use_threads=False)

    return read_batches(str(path), lambda: _within_limit(batches, path), reading)


def read_arrow(path: Path, reading: Reading) -> Records:
    def batches() -> Iterator[Any]:
        import pyarrow

        with path.open("rb") as file:
            if file.peek(6).startswith(b"ARROW1"):
                reader = pyarrow.ipc.open_file(file)
                yield from map(reader.get_batch, range(reader.num_record_batches))
            else:  # as `datasets` writes it
                yield from pyarrow.ipc.open_stream(file)

    return read_batches(str(path), lambda: _within_limit(batches, path), reading)


def read_batches(name: str, batches: Callable[[], Iterable[Any]], reading: Reading) -> Records:
    """The rows of Arrow's record batches. `batches` may be called more than once."""
    import pyarrow

    def rows() -> Iterator[dict[str, Any]]:
        return chain.from_iterable(map(_rows_of, batches()))

    number = 0
    try:
        with ExitStack() as stack:
            restorer = None
            for batch in batches():
                if restorer is None:
                    restorer = Restorer(batch.schema, reading.columns, rows)
                    stack.callback(restorer.close)
                for row in map(restorer.restore, _rows_of(batch)):
                    number += 1
                    yield f"{name}, record {number}", row
    except (DataError, MemoryError):
        raise
    except (pyarrow.ArrowException, ValueError, OverflowError, RecursionError) as error:
        raise DataError(
            f"{name} is damaged, cut off or not what its name says, after {number:,} rows: {quoted(error, 200)}"
        ) from None


def _largest_row(group: Any) -> int:
    """An estimate of a row group's largest row, in bytes. A repeated value is stored once, and counts each time."""
    size = group.total_byte_size // max(1, group.num_rows)
    for column in map(group.column, range(group.num_columns)):
        if column.has_dictionary_page and column.physical_type.endswith("BYTE_ARRAY"):
            share = (column.data_page_offset - column.dictionary_page_offset) / max(1, column.total_compressed_size)
            size += int(share * column.total_uncompressed_size * column.num_values / max(1, group.num_rows))
    return size


def _rows_per_batch(row_bytes: int) -> int:
    return max(1, min(BATCH_ROWS, _BATCH_BYTES // max(1, row_bytes)))


def _within_limit(batches: Callable[[], Iterable[Any]], path: Path) -> Iterator[Any]:
    if path.stat().st_size < ALWAYS_ALLOWED // MAX_RATIO:  # cheap to read twice, and refused before any row is stored
        deque(islice(_slices(batches(), path), 1000), maxlen=0)
    yield from _slices(batches(), path)


def _slices(batches: Iterable[Any], path: Path) -> Iterator[Any]:
    """The batches in slices that are safe to turn into Python objects, up to the limit on a file's unpacked size."""
    import pyarrow

    unpacking = Unpacking(path)
    for batch in batches:
        start = 0
        while start < batch.num_rows:
            part = batch.slice(start, _rows_per_batch(batch.slice(start, BATCH_ROWS).nbytes))
            for column in part.columns:
                unpacking.add(
                    (column.dictionary_decode() if pyarrow.types.is_dictionary(column.type) else column).nbytes
                )
            start += part.num_rows
            yield part


def _rows_of(batch: Any) -> Iterator[dict[str, Any]]:
    for start in range(0, batch.num_rows, BATCH_ROWS):
        for cells in zip(*map(_as_written, batch.slice(start, BATCH_ROWS).columns), strict=True):
            yield dict(zip(batch.column_names, cells, strict=True))


def _as_written(column: Any) -> list[Any]:
    import pyarrow

    if pyarrow.types.is_float32(column.type):  # widened directly, 0.1 would become 0.10000000149011612
        column = column.cast(pyarrow.string()).cast(pyarrow.float64())
    elif pyarrow.types.is_decimal(column.type):  # exact, and fit for JSON
        column = column.cast(pyarrow.string())
    cells, parse = column.to_pylist(), json_parser(column.type)
    return [cell if cell is None else parse(cell) for cell in cells] if parse else cells
