"""Find a conversation's task, past the greetings, examples and summaries that may precede it."""

import re
from collections.abc import Sequence
from itertools import takewhile

from langchain_core.messages import BaseMessage

from langchain_context_budget.messages.history import History
from langchain_context_budget.messages.marks import marks_of
from langchain_context_budget.messages.text import calls_of, content_text
from langchain_context_budget.messages.turns import role_of, user_words, voice_of

_MOST_EXAMPLES = 8
_LONGEST_EXAMPLE = 400
_LONGEST_REPLY = 300
_LABEL = re.compile(r"[\w-]{1,20}(?: [\w-]{1,20})?")


def find_task(history: History) -> tuple[int | None, list[int]]:
    """Where the task stands, and the few-shot examples ahead of it."""
    voices, messages = history.column(voice_of), history.messages
    if "user" not in voices:
        return None, []
    task = voices.index("user")
    examples = [at for at in range(task) if voices[at] == "example"]
    examples = [*range(examples[0], task)] if examples else []
    after = task + 2 * _unmarked_examples(messages[task : task + 2 * _MOST_EXAMPLES + 2])
    if after < len(voices) and voices[after] == "user":
        return after, [*examples, *range(task, after)]
    return task, examples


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

    They are a few short pairs with different answers, in which either the inputs are all of one
    form or the answers are bare labels.
    """
    short = takewhile(
        lambda pair: 0 < len(user_words(pair[0])) <= _LONGEST_EXAMPLE and _is_short_reply(pair[1]),
        zip(messages[::2], messages[1::2], strict=False),
    )
    pairs = [(user_words(asked), answer.text.strip()) for asked, answer in short]
    if not pairs:
        return 0
    alike = [*takewhile(lambda pair: _form(pair[0]) == _form(pairs[0][0]), pairs)]
    labelled = [*takewhile(lambda pair: _LABEL.fullmatch(pair[1]), pairs)]
    found = max(alike, labelled, key=len)
    return (
        len(found)
        if len({answer for _, answer in found}) > 1 and len(found) <= _MOST_EXAMPLES
        else 0
    )


def _form(text: str) -> str:
    """A text's first three words or its label, such as `Translate:`, with numbers made alike."""
    return re.sub(r"\d+", "0", " ".join(text.partition(":")[0].split()[:3]))
