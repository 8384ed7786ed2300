"""Read the user's own questions, and find the turn that holds a question's answer."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from langchain_core.messages import BaseMessage

from langchain_context_budget.messages.text import one_line, text_of
from langchain_context_budget.reporting.events import turns_of
from langchain_context_budget.reporting.plain import excerpt
from langchain_context_budget.reporting.quizzing.questions import Question
from langchain_context_budget.reporting.readers.json_files import single_file
from langchain_context_budget.reporting.readers.saved import (
    Saved,
    Transcript,
    TranscriptError,
    numbered,
)

_CONTEXT = 80
_LEAST_TELLING = 4
"""A shorter answer, such as "yes" or "12", may stand in any turn by chance."""


def questions_by_conversation(
    given: Any, transcripts: Sequence[Transcript]
) -> list[list[Question]]:
    """The questions in a list or a file, shared out among the conversations.

    Raises:
        ValueError: If one cannot be read. The message says which, and why.
    """
    if isinstance(given, str | os.PathLike):
        items = _items_in(os.fspath(given))
    elif isinstance(given, Sequence):
        items = [Saved(f"question {number}", item) for number, item in enumerate(given, 1)]
    else:
        raise TypeError(
            f"questions must be a number, a list or a file, not {type(given).__name__}."
        )
    if not items:
        raise ValueError("There are no questions in what was given.")
    found: list[list[Question]] = [[] for _ in transcripts]
    lengths = [max(turns_of(transcript.messages), default=0) for transcript in transcripts]
    for place, item in items:
        try:
            if isinstance(item, tuple | list) and len(item) == 2:
                item = {"question": item[0], "answer": item[1]}
            if not isinstance(item, Mapping):
                raise ValueError('it must be an object with a "question" and an "answer"')
            number = _conversation(item.get("conversation"), transcripts)
            found[number].append(_question(item, lengths[number]))
        except ValueError as error:
            raise ValueError(f"{place}: {error}.") from None
    return found


class Evidence:
    """Finds where a conversation held the answers."""

    def __init__(self, messages: Sequence[BaseMessage]) -> None:
        texts = defaultdict(list)
        for turn, message in zip(turns_of(messages), messages, strict=True):
            texts[turn].append(text_of(message))
        self._turns = {turn: "\n".join(parts) for turn, parts in texts.items() if turn}

    def of(self, question: Question) -> tuple[int | None, str]:
        """The question's turn, or else the first that has its answer verbatim; and its words."""
        words = r"\s+".join(map(re.escape, question.answer.split()))
        search = re.compile(rf"(?<![A-Za-z0-9]){words}(?![A-Za-z0-9])", re.IGNORECASE).search
        turn = question.turn
        if turn is None and len(question.answer) >= _LEAST_TELLING:
            turn = next((number for number, text in self._turns.items() if search(text)), None)
        text = self._turns.get(turn or 0, "")
        start = max(found.start() - _CONTEXT, 0) if (found := search(text)) else 0
        return turn, excerpt(text, start, start + 4 * _CONTEXT)


def _items_in(path: str) -> list[Saved]:
    """The items of a JSON list, or of JSON Lines, each with where it stands."""
    try:
        values = single_file(path).values()
    except TranscriptError as error:
        raise ValueError(f"{path}: {error}") from None
    if len(values) == 1 and isinstance(values[0].value, list):
        return numbered(path, "question", values[0].value)
    return [Saved(f"{path}: {place}", value) for place, value in values]


def _conversation(name: object, transcripts: Sequence[Transcript]) -> int:
    matches = [n for n, one in enumerate(transcripts) if name is None or one.name == str(name)]
    if len(matches) != 1:
        names = one_line(", ".join(repr(transcript.name) for transcript in transcripts), 200)
        raise ValueError(f'its "conversation" must name just one of {names}')
    return matches[0]


def _question(item: Mapping[str, Any], turns: int) -> Question:
    for key in ("question", "answer"):
        if not isinstance(item.get(key), str | int | float) or not str(item[key]).strip():
            raise ValueError(f'it needs text for its "{key}"')
    turn = item.get("turn")
    if not turns:
        raise ValueError("its conversation has no finished exchange")
    if turn is not None and not (isinstance(turn, int) and 1 <= turn <= turns):
        raise ValueError(f'its "turn" is {turn!r}, and must be from 1 to {turns:,}')
    return Question(str(item["question"]).strip(), str(item["answer"]).strip(), turn)
