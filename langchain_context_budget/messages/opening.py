"""Find a conversation's task, past the greetings, examples and summaries that may precede it."""

import re
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from langchain_core.messages import BaseMessage, HumanMessage

from langchain_context_budget.messages.blocks import blocks_of
from langchain_context_budget.messages.history import History
from langchain_context_budget.messages.marks import marks_of
from langchain_context_budget.messages.text import calls_of, content_text
from langchain_context_budget.messages.turns import role_of, user_words, voice_of

_MOST_EXAMPLES = 8
_LONGEST_EXAMPLE = 400
_LONGEST_REPLY = 300
_LABEL = re.compile(r"[\w-]{1,20}(?: [\w-]{1,20})?")
_DATA = re.compile(r"\{.*\}|\[[\[{\"\d].*\]|```.*```|SELECT .*", re.DOTALL)

_MOST_OPENERS = 3
_LONGEST_OPENER = 40
_A_WORD_OR_TWO = 12
LONGEST_GUESS = 6_000
"""The most characters that are protected on a guess. More is likely to be a pasted document."""

_CLAUSE_END = re.compile(r"[,.!?，。！？、]")
_QUESTION_MARK = re.compile(r"[?？؟]")
_SMALL_TALK = re.compile(
    r"""(?ix) \s* (?: (?:please\ )? (?:(?:can|could|will|would)\ you\ |i\ need\ )?
            (?:please\ |some\ |your\ )? help (?:\ me)? (?:\ out|\ with\ something)? (?:\ please)?
        | (?:(?:i\ have|i.ve\ got|can\ i\ ask(?:\ you)?)\ )? (?:a\ )? (?:quick\ )? question
        | (?:(?:do\ )?you\ )? (?:got|have)\ a\ (?:minute|moment|sec(?:ond)?)
        | who\ are\ you | what\ can\ you\ do | test(?:ing)? | ok(?:ay)? | thanks | thank\ you
    )? \s*"""
)


class Opening(NamedTuple):
    """How a conversation begins, by position.

    Attributes:
        examples: The few-shot examples ahead of the task.
        beside: Messages next to the task that may be part of it, or the real one.
    """

    task: int | None
    examples: list[int]
    beside: list[int]


def find_task(history: History) -> Opening:
    """Where the task stands, and what stays with it."""
    voices, messages = history.column(voice_of), history.messages
    if "user" not in voices:
        return Opening(None, [], [])
    task = voices.index("user")
    examples = [at for at in range(task) if voices[at] == "example"]
    examples = [*range(examples[0], task)] if examples else []
    after = task + 2 * _unmarked_examples(messages[task : task + 2 * _MOST_EXAMPLES + 2])
    if task < after < len(voices) and voices[after] == "user":
        return Opening(after, [*examples, *range(task, after)], [])
    beside: list[int] = []
    for _ in range(_MOST_OPENERS):
        if voices[task + 1 : task + 3] != [None, "user"] or messages[task + 1].type != "ai":
            break
        if marks_of(messages[task + 1]).get("role"):
            break
        if not _asks_nothing(messages[task]):
            if not _may_be_small_talk(*messages[task : task + 3]):
                break
            beside += task, task + 1
        task += 2
    return Opening(task, examples, [*beside, *_sent_with(history, task)])


def _asks_nothing(message: BaseMessage) -> bool:
    """Whether a message is only a greeting, or a question whether the assistant will help."""
    words = user_words(message)
    if len(words) > 2 * _LONGEST_OPENER or words != content_text(message.content):
        return False
    if any(block.get("type") not in (None, "text") for block in blocks_of(message)):
        return False
    return all(_SMALL_TALK.fullmatch(part) or _greets(part) for part in _CLAUSE_END.split(words))


def _greets(words: str) -> bool:
    return voice_of(HumanMessage(words)) == "greeting"


def _may_be_small_talk(opener: BaseMessage, reply: BaseMessage, following: BaseMessage) -> bool:
    """Whether, in any language, the user seems to come to the point only in their next message.

    It is much longer than the first, which was a word or two, began with a greeting, or left the
    assistant asking. "Book a flight" can look the same, so the caller keeps both.
    """
    said, then = content_text(opener.content), content_text(following.content)
    if len(said) > _LONGEST_OPENER or not 2 * len(said) <= len(then) <= LONGEST_GUESS:
        return False
    greets = _greets(_CLAUSE_END.split(said)[0]) or _greets(said.partition(" ")[0])
    asked_back = bool(_QUESTION_MARK.search(reply.text))
    return _is_short_reply(reply) and (len(said) <= _A_WORD_OR_TWO or greets or asked_back)


def _sent_with(history: History, task: int) -> list[int]:
    """The user's next few messages, if they all came before any reply, as one request in parts."""
    voices, messages = history.column(voice_of), history.messages
    following = range(task + 1, min(task + 1 + _MOST_OPENERS, len(voices)))
    run = [*takewhile(lambda at: voices[at] == "user", following)]
    if len(run) == _MOST_OPENERS:
        return []
    own = (at for at in run if messages[at].name == messages[task].name)
    return [at for at in own if len(str(messages[at].content)) <= LONGEST_GUESS]


def may_be_example(messages: Sequence[BaseMessage], at: int) -> bool:
    """Whether a message and its reply could be a few-shot pair, though nothing marks them as one.

    The reply is short, and is a bare label, or the next reply is as short. Once they stand ahead of
    the digest, that has been settled.
    """
    reply, *later = messages[at + 1 : at + 4] or [messages[at]]
    if not _is_short_reply(reply):
        return False
    settled = any(marks_of(message).get("role") == "digest" for message in later[:1])
    paired = (
        len(later) == 2
        and _is_short_reply(later[1])
        and len(later[1].text) <= 2 * len(reply.text) + 40
    )
    return settled or paired or bool(_LABEL.fullmatch(reply.text))


def _is_short_reply(message: BaseMessage) -> bool:
    """Whether a message is the assistant's own, makes no call, and has a sentence or two."""
    plain = role_of(message) == "assistant" and not calls_of(message)
    return (
        plain
        and not marks_of(message).get("role")
        and 0 < len(content_text(message.content)) <= _LONGEST_REPLY
        and len(str(message.content)) <= 2 * _LONGEST_REPLY
    )


def _unmarked_examples(messages: Sequence[BaseMessage]) -> int:
    """How many pairs at the front are few-shot examples, as a prompt template writes them.

    They are a few short pairs with different answers, in which the inputs or the answers are all
    of one form, or the answers are bare labels or data.
    """
    short = takewhile(
        lambda pair: 0 < len(user_words(pair[0])) <= _LONGEST_EXAMPLE and _is_short_reply(pair[1]),
        zip(messages[::2], messages[1::2], strict=False),
    )
    pairs = [(user_words(asked), answer.text.strip()) for asked, answer in short]
    if not pairs:
        return 0
    alike = [*takewhile(lambda pair: _form(pair[0]) == _form(pairs[0][0]), pairs)]
    labelled = [*takewhile(lambda pair: _is_bare(pair[1]), pairs)]
    templated = [*takewhile(lambda pair: _form(pair[1]) == _form(pairs[0][1]), pairs)]
    terse = all(len(answer) <= _LONGEST_OPENER for _, answer in templated)
    found = max(alike, labelled, templated if terse else [], key=len)
    differ = len({answer for _, answer in found}) > 1
    return len(found) if differ and len(found) <= _MOST_EXAMPLES else 0


def _is_bare(answer: str) -> bool:
    return bool(_LABEL.fullmatch(answer) or _DATA.fullmatch(answer))


def _form(text: str) -> str:
    """A text's first three words or its label, such as `Translate:`, with numbers made alike."""
    return re.sub(r"\d+", "0", " ".join(text.partition(":")[0].split()[:3]))
