"""Tells the remarks after an answer that take it back from those that leave it standing."""

import re

from async_rlhf.environments.rewards.maths.qualifiers import NUMBER_WORD

_SENTENCE_GAP = re.compile(r"(?<=[.!?])\s+(?=\S)|\n")
_SUBJECT = r"(?:that|this|it|which|i|(?:my|the|that|this) (?:answer|result|sum|total|calculation|working))"
_DISOWNS = re.compile(
    rf"\b{_SUBJECT}(?:'s|'m| is| was| am| seems| looks| must be) (?:\w+ly |all |just )?"
    r"(?:wrong|incorrect|false|mistaken|a mistake|an error|a typo|a lie|too (?:high|low|big|small|large))\b"
    r"(?! (?:for|if|when|unless) )"
    rf"|\b{_SUBJECT}(?:(?:'s| is| was) not| isn't| wasn't| (?:cannot|can't) be| (?:does not|doesn't) (?:look|seem))"
    r" (?:quite )?(?:right|correct|true|it|the answer)\b"
    r"|\bi(?:'ve| have)? (?:made (?:a mistake|an error)|mis(?:counted|calculated|read|spoke)|lied|retract)\b"
    r"|(?<!for )\bmy (?:mistake|bad)\b|\b(?:scratch|ignore|disregard|strike) (?:that|the above)(?! ?\w)"
    r"|\btake (?:that|it) back\b"
    r"|\bnever ?mind(?! ?\w)|\bjust (?:kidding|joking)\b"
)
_SUPPOSES = re.compile(r"\b(?:if|unless|whether|in case|hope|(?:not|n't) think)\b[^,;]*$")
_LOOKS_BACK = re.compile(r"\b(?:earlier|before|previous(?:ly)?|at first|last time)\b")
_OPENING = r"(?:^|[.!?,;:\n(\u2013\u2014-]|\b(?:but|oh|hmm+|actually|wait|no))\s*"
_REFUSES = re.compile(
    rf"{_OPENING}(?:no|nope|(?:or )?not|not really|it isn't|it(?:'s| is) not|i (?:don't|do not) know)(?:[,.!]|\s*$)"
    r"(?! really)|\bcorrection:|\bon second thoughts?\b"
)
_FAULT = re.compile(r"\b(?:wrong|incorrect|mistaken?)\b")
_EXCUSED = re.compile(
    r"\b(?:no|not|nothing|never|without|if|unless|whether|common|easy|avoid|for (?:my|the|any))\b|n't\b"
)
_APOLOGY = re.compile(r"\b(?:sorry|apologies) (?:for|about) [\w -]{0,30}(?:wait|delay)\b")
_HESITATES = re.compile(rf"{_OPENING}(?:wait|hold on)(?! (?:for|until|till|time|here|\d))\b")
_CONFIRMS = re.compile(r"\byes\b|\b(?:is|was|'s) (?:indeed )?(?:right|correct)\b|\bchecks out\b")
# These take an answer back only if another follows.
_INTRODUCES = re.compile(
    r"\b(?:sorry|apolog\w+|oops|whoops|correction|mistaken?|wrong|wait|i meant?|make that)\b"
    r"|\bactually\b(?! (?:an? )?(?:even|odd|prime|divisible|multiple|easy|quite|very)\b)"
)
_OTHER_ANSWER = re.compile(rf"\d|\b{NUMBER_WORD}\b|\b(?:is|'s|be) (?:one|more|less|higher|lower|\(?[b-h]\)?(?! ?\w))\b")
_INSTEAD = re.compile(r"\d[^.!?\n\d]*\binstead\b(?! of)|\binstead\b(?! of)[^.!?\n]{0,80}\d")
_COURTESY = re.compile(
    r"\W*(?:please |and |so )?(?:(?:i )?hope|let me know|feel free|thanks?\b|have an? \w+|good luck|you're welcome"
    r"|(?:i'm |i am )?(?:happy|glad) to|(?:i'm|i am) \d+ ?% (?:sure|certain|confident)"
    rf"|{_APOLOGY.pattern}|(?:don't|do not) hesitate|if you (?:have|need|want|would like))"
)
_GIVES_VALUE = re.compile(r"=|(?:[,:;]|\b(?:is|are|be)\b)\D{0,200}\d|\b(?:but|answer is)\b")


def disowns(remarks: str) -> bool:
    """Whether the remarks say that what came before is wrong."""
    for sentence in _SENTENCE_GAP.split(_plain(remarks)):
        found = _DISOWNS.search(sentence)
        is_meant = found and not (sentence.endswith("?") or _SUPPOSES.search(sentence[: found.start()][-80:]))
        if is_meant and not _LOOKS_BACK.search(sentence):
            return True
    return False


def takes_back(remarks: str) -> bool:
    """Whether the remarks disown the answer before them, break off from it, or bring in another."""
    text = _APOLOGY.sub("", _plain(remarks))
    if disowns(text) or _names_a_fault(text) or _REFUSES.search(text) or _INSTEAD.search(text):
        return True
    if (pause := _HESITATES.search(text)) and not _CONFIRMS.search(text, pause.end()):
        return True
    return bool((opening := _INTRODUCES.search(text)) and _OTHER_ANSWER.search(text, opening.end()))


def without_courtesies(text: str) -> str:
    """The text without closing sentences that only thank, wish well or offer more. Their numbers are no answers."""
    end = len(text)
    for gap in reversed(list(re.finditer(r"(?<=[.!?])\s+(?=\S)|\n(?=[ \t]*\S)", text))):
        sentence = _plain(text[gap.end() : end])
        courtesy = _COURTESY.match(sentence)
        if not courtesy or _GIVES_VALUE.search(sentence) or takes_back(sentence[courtesy.end() :]):
            break
        end = gap.start()
    return text[:end]


def _names_a_fault(text: str) -> bool:
    """Whether the remarks name a fault. Directly after the value, as in "60 wrong answers", it is what is counted."""
    return any(
        _FAULT.search(sentence) and not (_EXCUSED.search(sentence) or _LOOKS_BACK.search(sentence))
        for sentence in _SENTENCE_GAP.split(re.sub(r"^(?: [a-z]+){1,3}", "", text))
    )


def _plain(text: str) -> str:
    return text.replace("\u2019", "'").lower()
