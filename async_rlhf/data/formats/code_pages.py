"""Tells which legacy encoding a text is in."""


def plausible_code_pages(sample: bytes) -> list[str]:
    from charset_normalizer import from_bytes

    return [match.encoding for match in from_bytes(sample)]
