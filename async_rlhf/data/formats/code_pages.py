"""Tells which of the encodings that Excel and Notepad use besides Unicode a text may be in."""

import re

# Windows in every region, then Excel's "CSV (Macintosh)" and "CSV (MS-DOS)".
_CODE_PAGES = [f"cp{number}" for number in (1252, 1250, 1251, 1253, 1254, 1255, 1256, 874, 932, 949, 950)]
_CODE_PAGES += ["gb18030", "mac_roman", "cp850"]
_ENOUGH_BYTES = 10  # different ones that are not ASCII; with fewer, the statistics pick at random
_CLEAR_LEAD = 0.03

# What other encodings look like when they are read as Western European, and real Western text does not.
_GARBLED = re.compile(
    r"""
      [À-ÖØ-öø-ÿ]{4} | [^\0-\x7f\xa0]{5}  # another script
    | [a-z][À-ÖØ-ÞŠŒŽŸ] | [ðþýÐÞÝšž] | [ìù][a-z] | õ(?!e) | [øè][íá] | [a-z]{3}[¹³¿]  # another Latin alphabet
    | [A-Za-z][¡-¬¯\xb1\xb3\xb5\xb6\xb8-¿\u201a„†‡‰][a-z]  # a symbol inside a word
    | [^\0-\x7f][¢-¨¬¯\xb8\u201a†‡] | [ƒ\u02c6\u02dc]  # symbols that hardly occur
    """,
    re.VERBOSE,
)


def plausible_code_pages(sample: bytes) -> list[str]:
    """One encoding if the case is clear. Otherwise all that fit, the likeliest first."""
    # Most such files are English with a few accents or curly quotes, which is too little for statistics.
    western = sample.decode("cp1252", "replace")
    if "\ufffd" not in western and len(_GARBLED.findall(western)) * 100 <= sum(byte > 0x7F for byte in sample):
        return ["cp1252"]

    from charset_normalizer import from_bytes

    matches = list(from_bytes(sample, cp_isolation=_CODE_PAGES, preemptive_behaviour=False))
    names = [match.encoding for match in matches]
    leads = len(matches) < 2 or matches[1].chaos - matches[0].chaos >= _CLEAR_LEAD
    if leads and sum(byte > 0x7F for byte in set(sample)) >= _ENOUGH_BYTES:
        return names[:1]
    return names if len(names) > 1 else []
