"""A file's bytes as text: unpacked, decoded, and with "\\n" for every kind of line end."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from async_rlhf.data.formats.code_pages import plausible_code_pages
from async_rlhf.data.reading import Reading
from async_rlhf.data.rows import MAX_ROW_CHARS, TOO_LARGE, quoted
from async_rlhf.errors import DataError

_BLOCK = 1 << 16
_MARKS = {  # UTF-32's little-endian mark begins like UTF-16's
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_NOT_TEXT = {
    b"PK\x03\x04": "a ZIP archive or an Excel workbook. Unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save the sheet as CSV",
    b"PAR1\x15": "a Parquet file. Give it a name that ends in .parquet",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or use gzip",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the data with `git lfs pull`",
}


def read_lines(path: Path, reading: Reading) -> Iterator[str]:
    """The file's lines, each ending in "\\n"."""
    rest, count = "", 0
    for chunk in read_chunks(path, reading):
        *lines, rest = (rest + chunk).split("\n") if "\n" in chunk else [rest + chunk]
        if len(lines[0] if lines else rest) > MAX_ROW_CHARS:
            raise DataError(f"{path}, line {count + 1}: {TOO_LARGE}")
        count += len(lines)
        for line in lines:
            yield line.removeprefix("\ufeff") + "\n"  # files that were joined have a mark each
    if rest := rest.removesuffix("\x1a"):  # the end-of-file mark of Windows' `copy`
        yield rest + "\n"


def read_chunks(path: Path, reading: Reading) -> Iterator[str]:
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    for index, text in enumerate(_decode(path, reading)):
        yield newlines.decode(text if index else text.lstrip("\ufeff"))
    yield newlines.decode("", final=True)


def _decode(path: Path, reading: Reading) -> Iterator[str]:
    blocks = _read_blocks(path)
    block, line = next(blocks, b""), 1
    for start, kind in _NOT_TEXT.items():
        if block.startswith(start):
            raise DataError(f"{path} is {kind}.")
    encoding = _marked_encoding(block) or reading.encoding or _wide_encoding(block)
    if encoding is None:
        # ASCII reads the same in all that remain, so the choice waits until there is something to judge by.
        while block and block.isascii():
            line += block.count(b"\n")
            yield block.decode()
            block = next(blocks, b"")
        block += next(blocks, b"")
        encoding = _guess_encoding(block, path, line, reading)
    elif not codecs.lookup(encoding).name.startswith("utf"):  # the option holds for all files, but may suit only one
        valid, invalid = _utf8_counts(block)
        if valid and not invalid:
            reading.notes.add(f"the file looks like UTF-8, but --data.encoding has it read as {encoding}.", str(path))
    try:
        decoder = codecs.getincrementaldecoder(encoding)()
        while block:
            text = decoder.decode(block)
            line += text.count("\n")
            yield text
            block = next(blocks, b"")
        yield decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        line += error.object[: error.start].decode(encoding, "replace").count("\n")
        raise DataError(
            f"{path}, line {line}: the text is not valid {encoding}. The file may mix encodings or be cut off. "
            "Save it as UTF-8, or name its encoding with --data.encoding."
        ) from None
    except (LookupError, UnicodeError) as error:
        raise DataError(f"{path} cannot be read with --data.encoding {quoted(encoding)}: {error}") from None


def _read_blocks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as raw:
        file = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
        try:
            while block := file.read(_BLOCK):
                yield block
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise DataError(f"{path}: the gzip data is cut off or damaged ({error}). Copy the file again.") from None


def _marked_encoding(head: bytes) -> str | None:
    return next((name for mark, name in _MARKS.items() if head.startswith(mark)), None)


def _wide_encoding(head: bytes) -> str | None:
    """UTF-16 without a mark shows by its zero bytes, which all stand on the same side of their pairs."""
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) < max(2, len(head) // 100):
        return None
    return "utf-16-le" if odd > 4 * even else "utf-16-be" if even > 4 * odd else None


def _utf8_counts(sample: bytes) -> tuple[int, int]:
    """How many characters beyond ASCII are valid UTF-8, and how many bytes are not."""
    text = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(sample, final=len(sample) < _BLOCK)
    return len(re.findall("[^\0-\x7f\udc80-\udcff]", text)), len(re.findall("[\udc80-\udcff]", text))


def _guess_encoding(sample: bytes, path: Path, first_line: int, reading: Reading) -> str:
    valid, invalid = _utf8_counts(sample)
    if invalid <= valid:
        return "utf-8"  # if it is damaged, decoding will say where

    lines = sample.splitlines()
    offset, example = next((offset, line) for offset, line in enumerate(lines) if not line.isascii())
    first = next(index for index, byte in enumerate(example) if byte > 0x7F)
    example = example[max(0, first - 20) :]
    where = f"{path}, line {first_line + offset}"
    # The sample may end inside a character, and its lines of pure ASCII would only dilute the evidence.
    whole = lines[:-1] if len(sample) > _BLOCK and lines[offset + 1 :] else lines
    names = plausible_code_pages(b"\n".join(line for line in whole if not line.isascii()))
    readings = [f"{quoted(example.decode(name, 'replace'), 40)} in {name}" for name in names[:4]]
    if len(names) != 1:
        choices = f" The line reads {', or '.join(readings)}." if names else ""
        raise DataError(
            f"{where}: the file is not UTF-8, and its encoding is unclear.{choices} "
            "Name the encoding with --data.encoding, or save the file as UTF-8."
        )
    reading.notes.add(f"the file is not UTF-8, and reads {readings[0]}. If that is wrong, set --data.encoding.", where)
    return names[0]
