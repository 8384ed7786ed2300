"""Guess from its wording whether a text is a rule, a correction, a warning, a yes or no, or dated.

These guesses decide what is quoted beside what, and never what a text is taken to mean.
"""

import re

RULE = re.compile(
    r"\b(?:never|always|from (?:now|here) on|going forward|at all times|under no|must|do not|rules?"
    r"|prefer|allergic|call me|nunca|siempre|sempre|jamais|toujours"
    r"|nie(?:mals)?|immer|никогда|всегда)\b"
    r"|(?:^|[.!,:;] |please )(?:don['’]t|stop|avoid|only)\b"
    r"|不要|不准|不许|不得|禁止|永远|始终|一律|务必|必须|记住|总是|过敏|必ず|絶対|いつも|항상|절대",
    re.IGNORECASE,
)
CHANGE = re.compile(
    r"\b(?:actually|instead|rather|better|no longer|any ?more|after all|on second thought"
    r"|from now on|(?:forget|ignore|scratch|cancel) (?:that|what|the|my)|never ?mind|correction"
    r"|chang(?:ed?|ing)|moved|switch|doch|lieber|besser|stattdessen|nicht mehr"
    r"|ab (?:jetzt|sofort)|vergiss|umgezogen|mejor|ya no|en realidad"
    r"|plutôt|finalement|désormais|лучше|больше не"
    r"|new (?:address|number|e-?mail|place)|invece|d['’]ora in poi|a partir de (?:ahora|agora))\b"
    r"|改|还是|不再|其实|从现在|今后|やっぱり|やはり|方が|ほうが|今後|これから|変更|引っ越"
    r"|이제부터|앞으로는|대신|바꿔|변경",
    re.IGNORECASE,
)
WARNING = re.compile(
    r"\b(?:scam|phish|fraud|suspicious|spoof|impersonat|not legit|betrug|betrüg|arnaque|escroq"
    r"|estafa|truffa|golpe\b|мошенни)|诈骗|詐騙|骗局|詐欺|사기[가는를입예]|피싱",
    re.IGNORECASE,
)
"""A reply that takes the message before it for someone else's, and not to be trusted."""

YES_OR_NO = re.compile(
    r"\W{0,4}(?:\w{1,20}: +)?(?:oh,? )?"  # In a group, a message may open with its speaker's name.
    r"(?:(?:yes|yeah|yep|yup|sure|ok(?:ay)?|absolutely|definitely|of course|agreed|exactly"
    r"|go ahead|sounds (?:good|great)|no|nope|ja|nein|genau|gerne?|s[ií]|claro|oui|non|да|нет)"
    r"(?=\s*(?:[,.!—–]|please|$))|好的|是的|可以|不行|不用|はい|いいえ)",
    re.IGNORECASE,
)
"""The start of a message that means nothing, or the wrong thing, without the one before it."""

_YEAR = r"(?:19|20)\d\d"
_MONTH = (
    r"(?:jan|ene|gen|f[eé][bv]|m[aä][ryig]|a[pbv]r|ju[nli]|giu|lug|aug|ao[uû]|ago|se[pt]"
    r"|o[cktu]t|nov|d[eéi][cz])[^\W\d]{0,7}\.?"
)
_DAY = r"\d\d?(?:st|nd|rd|th|\.)?"
_DATE = (
    rf"(?<!\d)(?:{_YEAR}[-/.年] ?\d\d?[-/.月] ?\d\d?日?|\d\d?[./]\d\d?[./]{_YEAR}"
    rf"|{_DAY} (?:de )?{_MONTH},? (?:de )?{_YEAR}|\b{_MONTH} {_DAY},? {_YEAR})(?!\d)"
)
_STAMPS = (
    rf"[(\[【<][^\n()\[\]【】]{{0,30}}?({_DATE})[^\n()\[\]【】]{{0,30}}[)\]】>]",
    rf"({_DATE}),?[ T]\d\d?:\d\d",
    rf"(?:today is|today['’]s date(?: is|:)|current (?:date|time)[\w ]{{0,12}}:)"
    rf" (?:\w+, )?({_DATE})",
)
_STAMP = re.compile(rf"\s{{0,4}}(?:{'|'.join(_STAMPS)})", re.IGNORECASE)


def date_stamp(text: str) -> str:
    """The date that an application put at the start of a message, as it is written, or "".

    A date in a sentence does not count: it says when something happened, not when it was said.
    """
    found = _STAMP.match(text)
    return next(filter(None, found.groups())) if found else ""
