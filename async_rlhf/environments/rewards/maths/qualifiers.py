"""Words next to a value that change it, bound it or deny it. A value with such words is not the reply's answer.

Words that only scale it, such as "dozen", are part of its unit.
"""

import re

REACH = 90  # characters on either side of the value that are read

ORDINAL = (
    r"(?:third|fourth|fifth|sixth|seventh|eighth|ninth|tenth|eleventh|twelfth|[a-z]+teenth|[a-z]+tieth"
    r"|hundredth|thousandth|[mb]illionth)"
)
NUMBER_WORD = (
    r"(?:zero|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|[a-z]{3,5}teen"
    r"|(?:twen|thir|for|fif|six|seven|eigh|nine)ty|hundred|thousand|[mb]illion|dozen)"
)
_NUMBER = rf"(?:[$]?\d[\d,.]*|(?:a )?(?:one|{NUMBER_WORD})\b)"
_FRACTION = rf"(?:half|halves|(?:quarter|{ORDINAL})s?)"
_COMPARED = r"(?:more|less|greater|fewer|larger|smaller|bigger|higher|lower)"
_UNIT = r"(?:[a-z]+ ){0,2}?"
_NOT = r"(?:\bnot|\bcannot|n't|\bnever|\bno longer|\bneither|\bnor|\bunlikely|\bimpossible(?: for [a-z ]{1,20})?)"
_LINK = (
    r"(?:be|been|have been|equals?|to|going|comes?|out|adds?|up|totals?|ever|even|possibly|really|actually|exactly"
    r"|quite|be the|option|choice)"
)

_FILLER = re.compile(r"(?: (?:the|that|this|those|these|about|around|roughly|approximately))+$")
_DENIED_BY = re.compile(
    rf"(?:{_NOT}(?: {_LINK})*"
    r"|(?:(?:\bnot|n't) (?:think(?! twice)|believe|say|true)|(?<!no )(?<!without a )\bdoubt|\bno way"
    r"|\b(?:false|untrue) that|\b(?:wrong|incorrect) to (?:say|think|claim))\b[a-z' ]{0,40}"
    r"|\b(?:(?<!none )other than|rather than|instead of|(?:any|every)thing but|except|different (?:from|to|than)"
    r"|far from|nowhere near)|(?:^|\bis )no)$"
)
_DENIED_AFTER = re.compile(
    r"(?:is|was|would be|must be) (?:\w+ly )?(?:wrong|incorrect|false|impossible|too (?:high|low|big|small|large))\b"
    r"|(?:is not|isn't|(?:cannot|can't|can not|won't|will not|couldn't) be)"
    r" (?:it|right|correct|possible|(?:the|my|a) (?:right |correct )?(?:answer|result|sum|total|solution))\b"
    r"|(?:does not|doesn't) work\b"
)
_BEYOND = re.compile(
    rf"(?<!\bno )\b{_COMPARED} than$|\b(?:(?<!ed )(?<!own )(?<!see )(?<!the )(?<!from )(?:above|below)|beyond|exceeds?"
    r"|almost|nearly|(?:in excess|short|shy|upwards) of)$"
    r"|\b(?:is|are|was|were|be|'s|has|have|costs?|just|well|slightly|little|bit) (?:over|under)$|^(?:over|under)$"
)
_OPERATES_ON = re.compile(
    rf"\b(?:(?:{_FRACTION}|percent|square|cube|negative|opposite|reciprocal|inverse|factorial|power|root|log|logarithm"
    r"|sine|cosine|tangent|double) of|twice|thrice|double|triple|quadruple|negative|minus|plus|times"
    r"|(?:half|twice|times) as (?:much|many) as|away from|number (?:after|before)|(?:sum|product) of"
    r"|(?:divided|multiplied) by|(?:hundred|thousand|million) and"
    rf"|(?:one|{NUMBER_WORD}) (?:over|point))$|(?:^|\b(?:is|be|'s|square|cube|one) )(?:half|root)$|% of$"
)
_OPERATED_ON = re.compile(
    r",? ?(?:(?:squared|cubed)\b(?! (?:units?|[cmk]?m|feet|inches|met))|(?:factorial|doubled|tripled|halved|negated)\b)"
    r"|(?:plus|minus|(?:divided|multiplied) by|raised to|to the power|below zero|take away|\w+ in half)\b"
    rf"|negative(?! ?\w)|-(?:dozen|{_FRACTION})(?! ?\w)|less {_NUMBER}|{_COMPARED} than {_NUMBER}"
    rf"|[a-z]+ty-(?:first|second|{ORDINAL})s\b"
    rf"|to the (?:second|{ORDINAL}|\d+\w\w)(?: power|(?! ?\w))|times (?:itself|{_NUMBER})|point {_NUMBER}"
    rf"|over {_NUMBER}(?! ?\w)"
    rf"|{_UNIT}and (?:(?:a|one|{NUMBER_WORD})[ -]{_FRACTION}\b|(?:a bit|a little|change|up|above|over|more)(?! ?\w)"
    rf"|{NUMBER_WORD}(?:-\w+)? (?:cents|minutes|seconds|inches|ounces)\b)"
    rf"|{_UNIT}or (?:{_COMPARED}|so|above|below|over|under|thereabouts|{NUMBER_WORD})\b"
    r"|,? ?give or take|-?ish\b|-(?:odd|something|plus)\b"
)
# These are how one states a least or a greatest value, a divisor or a share. So they stand if that was asked for.
_AT_THE_LIMIT = re.compile(
    rf"(?:\bat (?:the )?(?:very )?(?:least|most)|\bno {_COMPARED} than|\bthan or equal to"
    r"|(?:^|\b(?:is|are|be) )(?:up to|a m(?:ax|in)imum of))$"
)
_LIMIT_AFTER = re.compile(rf",? ?{_UNIT}at (?:the )?(?:very )?(?:least|most)(?! ?\w)")
_NEEDS = re.compile(r"\b(?:need|require)\w* (?:to \w+ )?at least$")
_ASKS_FOR_LIMIT = re.compile(
    r"\b(?:least|most|min|max|minim\w+|maxim\w+|(?:few|small|larg|great|high|low|bigg|long|short)est|bound|need\w*"
    r"|requir\w+|must|should|can|could|enough|ha(?:ve|s) to)\b"
)
_RELATED = re.compile(r"(?<!by )\ba (?:multiple|factor|divisor) of$")
_ASKS_FOR_RELATED = re.compile(r"multiple|factor|divi")
_SHARE_OF = re.compile(rf"(?:%|percent) of {_NUMBER}")


def is_qualified(before: str, value: str, after: str, question: str = "") -> bool:
    """Whether the text on either side of a value makes it say something else."""
    before, after, question = _plain(before[-REACH:]).rstrip("( "), _plain(after[:REACH]), question.lower()
    before = _FILLER.sub("", re.split(r"[.!?] |\n", re.sub(r"(?<= of) ?\n", " ", before).rstrip(" "))[-1].lstrip())
    if _DENIED_BY.search(before) or changes_value(after, question):
        return True
    if "=" in value:  # in "half of 120 = 60", the words belong to the working
        return False
    if _AT_THE_LIMIT.search(before):
        return not (_ASKS_FOR_LIMIT.search(question) or _NEEDS.search(before))
    if _RELATED.search(before):
        return not _ASKS_FOR_RELATED.search(question)
    return bool(_BEYOND.search(before) or _OPERATES_ON.search(before))


def changes_value(after: str, question: str = "") -> bool:
    """Whether these lower-case words change or deny the value that they follow."""
    after = after.lstrip(" ")
    return bool(
        _OPERATED_ON.match(after)
        or _DENIED_AFTER.match(after.lstrip(") "))
        or (_LIMIT_AFTER.match(after) and not _ASKS_FOR_LIMIT.search(question))
        or (_SHARE_OF.match(after) and not re.search(r"percent|%", question))
    )


def _plain(text: str) -> str:
    """The text in lower case, without Markdown's emphasis and LaTeX's delimiters."""
    text = re.sub(r"\\text\w*\{|\\[()\[\]]|\\(?=[$%])|\\[,; ]|[{}$]|\*\*", " ", text.replace("\u2019", "'"))
    return re.sub(r"[ \t]+", " ", text.lower())
