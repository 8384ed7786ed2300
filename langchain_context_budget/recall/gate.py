"""Judge whether a user's message needs something that has been shed.

Recalling on every turn would double a chat's cost, so code settles the clear cases. Once notes have
been hidden, the summarizer settles the rest, and gives the words to search for: people seldom
repeat their old words.
"""

import re

from langchain_context_budget.messages.quoting import fenced
from langchain_context_budget.recall.search import Matches

_LONGEST_QUERY = 600
_PLAIN = 0.75
_MOSTLY = 0.6

# The share of a message's words that a shed passage must hold, and its lead over any in view.
_LOOKING_BACK = 0.15, 0.0
_QUESTION = 0.25, 0.0
_PARTLY_A_QUESTION = 0.4, 0.15
_STATEMENT = 0.4, 0.2
_EXCLAMATION = 0.8, 0.5

_SENTENCE = re.compile(r"(?:[^.!?。！？؟\n]|\.(?=\S))+[.!?。！？؟]*")
_ASKS = re.compile(r"[?？؟]|[吗呢]")
_LOOKS_BACK = re.compile(
    r"(?i)\b(?:last time|earlier|previous|remind me|remember|the usual|same (?:one|place|as)"
    r"|(?:i|we|you) (?:had |already )?"
    r"(?:said|told|mentioned|liked|gave|sent|chose|picked|agreed|discussed|talked)"
    r"|letzte[sn]? mal|vorhin|neulich|damals|erwähnt|erinner\w*"
    r"|última vez|mencion\w*|dernière fois)\b"
    r"|上次|上回|之前|以前|刚才|记得|说过|提[到过]|前回|さっき|지난번"
)
_PROMPT = """\
A long conversation's older turns are in a search index. Decide whether replying to the user's \
message needs facts from them: it asks about, or asks to use, something said long before. Small \
talk, news, reactions and follow-ups on the last reply do not.

<assistant>{reply}</assistant>
<user>{message}</user>

Reply with one line: NONE, or
SEARCH: a dozen words likely to stand in those turns (names, synonyms, specifics), \
in their language"""


def query_of(message: str) -> str:
    """What to search for. In a long message, the request is at the start or at the end."""
    if len(message) <= _LONGEST_QUERY:
        return message
    return f"{message[: _LONGEST_QUERY // 2]} … {message[-_LONGEST_QUERY // 2 :]}"


def is_likely(query: str, matches: Matches) -> bool:
    """Whether a shed passage holds enough of the message's words, and more than any in view.

    A question needs the least to count, and small talk the most.
    """
    asking = sum(len(said) for said in _SENTENCE.findall(query) if _ASKS.search(said))
    if _LOOKS_BACK.search(query):
        share, lead = _LOOKING_BACK
    elif asking:
        share, lead = _QUESTION if asking >= _MOSTLY * len(query) else _PARTLY_A_QUESTION
    elif matches.words < 2:  # "Agreed." and "Continue." ask for nothing.
        return False
    else:
        share, lead = _EXCLAMATION if re.search("[!！]", query) else _STATEMENT
    # A passage in view that holds only some of a question's words does not answer it.
    tied = not lead and matches.shed == matches.in_view < _PLAIN
    return matches.shed >= share and (tied or matches.shed > matches.in_view + lead)


def is_open(query: str, matches: Matches) -> bool:
    """Whether code cannot settle the matter, so that the summarizer is worth asking.

    It is settled if the message has no telling words, if a passage in view holds them all, or if a
    shed one holds so many that no others are needed.
    """
    plain = matches.shed >= _PLAIN and is_likely(query, matches)
    return matches.words > 0 and matches.in_view < 1 and not plain


def question(query: str, last_reply: str) -> str:
    """The prompt that asks the summarizer."""
    return _PROMPT.format(reply=fenced(last_reply[-200:]), message=fenced(query))


def words_in(answer: str) -> str | None:
    """The words to search for, "" if nothing is needed, or `None` if the answer says neither."""
    if found := re.match(r"\W*SEARCH\W*:(.{1,400})", answer, re.DOTALL):
        return found[1].strip() or None
    return "" if re.fullmatch(r"\W*NONE\W*", answer) else None
