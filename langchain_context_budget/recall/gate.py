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
_IN_A_QUESTION = 0.3
_IN_A_STATEMENT = 0.6
_LOOKING_BACK = 0.15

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


def is_plain(matches: Matches) -> bool:
    """Whether a shed passage holds nearly all of the message's words, and nothing in view does."""
    return matches.shed >= _PLAIN and matches.shed > matches.in_view


def is_likely(query: str, matches: Matches) -> bool:
    """Whether a shed passage holds enough of the message's words, and more than any in view."""
    enough = _IN_A_QUESTION if _ASKS.search(query) else _IN_A_STATEMENT
    if _LOOKS_BACK.search(query):
        enough = _LOOKING_BACK
    return matches.shed >= enough and matches.shed > matches.in_view


def may_need(matches: Matches) -> bool:
    """Whether the message has telling words, and no passage in view holds them all."""
    return matches.telling and matches.in_view < 1


def question(query: str, last_reply: str) -> str:
    """The prompt that asks the summarizer."""
    return _PROMPT.format(reply=fenced(last_reply[-200:]), message=fenced(query))


def words_in(answer: str) -> str | None:
    """The words to search for, "" if nothing is needed, or `None` if the answer says neither."""
    if found := re.match(r"\W*SEARCH\W*:(.{1,400})", answer, re.DOTALL):
        return found[1].strip() or None
    return "" if re.fullmatch(r"\W*NONE\W*", answer) else None
