"""Reads a file as text: unpacked, decoded, and with "\\n" for every kind of line end."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path

import webencodings

from async_rlhf.data.reading import Reading
from async_rlhf.data.rows import MAX_ROW_CHARS, TOO_LARGE, quoted
from async_rlhf.errors import DataError

_BLOCK = 1 << 16
_NOT_TEXT = {
    b"PK\x03\x04": "a ZIP archive or an Excel workbook. Unpack it, or give it a name that ends in .xlsx",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save it as .xlsx or CSV",
    b"PAR1\x15": "a Parquet file. Give it a name that ends in .parquet",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or use gzip",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the data with `git lfs pull`",
}
_REMEDY = "Save the file as UTF-8, or name its encoding with --data.encoding, such as cp1252 or utf-16-le."
_NUL = (
    "the text holds a NUL character, as UTF-16 without a byte-order mark does. Remove it, or name the encoding "
    "with --data.encoding, such as utf-16-le or utf-8."
)


def read_lines(path: Path, reading: Reading) -> Iterator[str]:
    """The file's lines, each ending in "\\n". One that is longer than a row may be is refused."""
    pieces: list[str] = []
    size = count = 0
    for chunk in read_chunks(path, reading):
        lines = chunk.split("\n")
        pieces.append(lines[0])
        size += len(lines[0])
        if size > MAX_ROW_CHARS:
            raise DataError(f"{path}, line {count + 1}: {TOO_LARGE}")
        if len(lines) > 1:
            lines[0], pieces = "".join(pieces), [lines.pop()]
            size, count = len(pieces[0]), count + len(lines)
            for line in lines:
                yield line.removeprefix("\ufeff") + "\n"  # files that were joined have a mark each
    if rest := "".join(pieces).removesuffix("\x1a"):  # the end-of-file mark of Windows' `copy`
        yield rest + "\n"


def read_chunks(path: Path, reading: Reading) -> Iterator[str]:
    """The file's text, in pieces that may end anywhere."""
    newlines, line = io.IncrementalNewlineDecoder(None, translate=True), 1
    try:
        for text in map(newlines.decode, _decode(_read_blocks(path), reading.encoding)):
            if "\0" in text and not reading.encoding:  # English in UTF-16 is valid UTF-8
                line += text.count("\n", 0, text.index("\0"))
                raise DataError(f"{path}, line {line}: {_NUL}")
            line += text.count("\n")
            yield text
    except UnicodeDecodeError as error:
        line += newlines.decode(error.object[: error.start].decode(error.encoding, "replace"), final=True).count("\n")
        encoding = reading.encoding or error.encoding
        raise DataError(f"{path}, line {line}: the text is not valid {encoding}. {_REMEDY}") from None
    except UnicodeError as error:
        raise DataError(f"{path} cannot be read with --data.encoding {quoted(reading.encoding)}: {error}") from None
    yield newlines.decode("", final=True)


def _decode(blocks: Iterator[bytes], encoding: str | None) -> Iterator[str]:
    """Decodes as a byte-order mark says, or else as `encoding`, or else as UTF-8."""
    codec = codecs.lookup(encoding or "utf-8")
    if codec.name.startswith("utf-32"):  # webencodings would take its mark for UTF-16's
        return codecs.iterdecode(blocks, codec.name)
    return webencodings.iter_decode(blocks, webencodings.Encoding(codec.name, codec), errors="strict")[0]


def _read_blocks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as raw:
        file = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
        try:
            block = file.read(_BLOCK)
            for start, kind in _NOT_TEXT.items():
                if block.startswith(start):
                    raise DataError(f"{path} is {kind}.")
            while block:
                yield block
                block = file.read(_BLOCK)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise DataError(f"{path}: the gzip data is cut off or damaged ({error}). Copy the file again.") from None
