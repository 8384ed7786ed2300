"""The messages that a digest does not yet stand for, and how notes on them extend it."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

from langchain_core.messages import BaseMessage
from langchain_core.runnables import RunnableConfig

from langchain_context_budget.digest import excerpts, prompts
from langchain_context_budget.digest.answers import Answer
from langchain_context_budget.digest.excerpts import Quote
from langchain_context_budget.digest.names import names_in
from langchain_context_budget.digest.sections import Digest, Notes, Sizes
from langchain_context_budget.flow import Flow
from langchain_context_budget.messages.history import hash_of
from langchain_context_budget.messages.quoting import quoted
from langchain_context_budget.messages.text import Count, whole_sentences
from langchain_context_budget.messages.turns import foreign_summary, voice_of
from langchain_context_budget.metering.model import MeteredModel
from langchain_context_budget.storage.entries import ThreadStorage

type Numbered = Sequence[tuple[int, BaseMessage]]
"""Messages, each with the number of its turn."""

_STAND_IN_SHARE = 0.25


@dataclass(frozen=True)
class Part:
    """What the summarizer wrote on messages `start` to `end` of a backlog, or on those old notes.

    Attributes:
        answers: One for each request that it took. None if it was not asked.
        tokens: The most that it was asked to write in each.
        reused: It was written, and paid for, before this call.
    """

    start: int
    end: int
    answers: Sequence[Answer] = ()
    tokens: int = 0
    reused: bool = False

    @property
    def failure(self) -> str | None:
        """Why it has no notes, or not all of them."""
        return next((answer.failure for answer in self.answers if answer.failure), None)

    def replies(self, count: Count) -> list[prompts.Reply]:
        """Its usable replies. Notes that are far too long are cut."""
        replies = (prompts.Reply.of(answer.text) for answer in self.answers if answer.text)
        return [replace(r, notes=whole_sentences(r.notes, 2 * self.tokens, count)) for r in replies]

    def is_trimmed(self, count: Count) -> bool:
        """Whether any of its notes were cut."""
        whole = [prompts.Reply.of(answer.text) for answer in self.answers if answer.text]
        return whole != self.replies(count)

    def notes(self, count: Count) -> str:
        """The notes in those replies."""
        return "\n".join(filter(None, (reply.notes for reply in self.replies(count))))


@dataclass(frozen=True)
class Backlog:
    """The messages after a digest, oldest first.

    Attributes:
        storage: Where the thread's notes are stored.
        owner: The budgeted model, as this call knows it.
        config: The call's config.
        refs: The ref of each.
        turns: The number of each one's turn in the conversation.
        staying: Those of them that stay in view for good, and so need not be quoted.
        task: The ref of the conversation's task.
        instructions: The user's own, for the summarizer.
        read: Gives the first so many messages, whole, as the model was given them.
        reread: Gives messages that were folded unread, as `Notes.unread` names them.
        context: Gives the task, and the user's last request ahead of the backlog.
    """

    digest: Digest
    storage: ThreadStorage
    owner: MeteredModel
    config: RunnableConfig
    refs: Sequence[str]
    turns: Sequence[int]
    staying: Collection[int]
    task: str
    instructions: str
    sizes: Sizes
    read: Callable[[int], Flow[Numbered]]
    reread: Callable[[tuple[str, int, int]], Flow[Numbered]]
    context: Callable[[], Flow[tuple[str, str]]]

    @property
    def count(self) -> Count:
        """Counts the tokens of a text, as the budgeted model does."""
        return self.owner.meter.count

    @cached_property
    def keys(self) -> list[str]:
        """For each number of messages, a hash of all that a summarizer could see up to there."""
        seed = hash_of(repr((self.instructions, self.digest.text, self.digest.turns, self.task)))
        return [*accumulate(self.refs, lambda key, ref: hash_of(key + ref), initial=seed)]

    def folded(self, messages: Numbered, parts: Sequence[Part], revised: Sequence[Part]) -> Digest:
        """The digest that also stands for these messages.

        Args:
            messages: The first so many of the backlog.
            parts: The notes on them, in order.
            revised: Shorter forms of the oldest notes, and notes on turns that were left unread.
        """
        digest = self._revised(revised)
        inherited = {at: m for at, (_, m) in enumerate(messages) if voice_of(m) == "summary"}
        theirs = [Notes(quoted(foreign_summary(message))) for message in inherited.values()]
        digest = replace(digest, notes=[*digest.notes, *theirs])
        unquoted = {*self.staying, *inherited}
        for part in parts:
            going = [messages[at] for at in range(part.start, part.end) if at not in unquoted]
            digest = self._with(digest, part, going)
        names = [*dict.fromkeys([*names_in([m for _, m in messages]), *digest.names])]
        turns = max(digest.turns, *(turn for turn, _ in messages[-1:]), 0)
        return replace(digest, names=names, turns=turns).within(self.sizes, self.count)

    def _revised(self, revised: Sequence[Part]) -> Digest:
        notes, count = [*self.digest.notes], 0
        shorter: list[Notes] = []
        for part in revised:
            text, old = part.notes(self.count), notes[part.start : part.end]
            if part.failure or not text:
                continue
            if old[0].unread and len(old) == 1:
                notes[part.start] = Notes(text)
            elif part.start == count and len(text) < sum(len(n.text) for n in old):
                count, shorter = part.end, [*shorter, Notes(text, "condensed")]
        return replace(self.digest, notes=notes).replacing(count, shorter)

    def _with(self, digest: Digest, part: Part, going: Numbered) -> Digest:
        """The digest, with one more part's notes, or excerpts where it has none."""
        quotes = excerpts.candidates(going, tools=bool(part.failure or not part.answers))
        replies = part.replies(self.count)
        notes = [*digest.notes, *([Notes(text)] if (text := part.notes(self.count)) else [])]
        if not part.answers:  # No model is to read them, so one choice is made among old and new.
            if notes and notes[-1].kind == "excerpts" and not notes[-1].unread:
                quotes = [*excerpts.quotes_in(notes.pop().text), *quotes]
            notes += self._excerpts([*digest.said, *quotes], self.sizes.notes * 9 // 10, None)
            return replace(digest, notes=notes, said=(), now="")
        if part.failure:
            unread = self.refs[part.start], part.end - part.start, self.turns[part.start]
            tokens = max(part.tokens, int(self.sizes.notes * _STAND_IN_SHARE))
            notes += self._excerpts(quotes, tokens, unread)
            replies = []
        said = self._said(digest.said, quotes, replies, going)
        return replace(digest, notes=notes, said=said, now=replies[-1].now if replies else "")

    def _excerpts(
        self, quotes: Sequence[Quote], tokens: int, unread: tuple[str, int, int] | None
    ) -> list[Notes]:
        text = "\n".join(map(str, excerpts.choose(quotes, tokens, self.count)))
        return [Notes(text, "excerpts", unread)] if text or unread else []

    def _said(
        self,
        earlier: Sequence[Quote],
        quotes: Sequence[Quote],
        replies: Sequence[prompts.Reply],
        going: Numbered,
    ) -> list[Quote]:
        """The user's rules: the summarizer's choice, checked, or where it made none, code's."""
        if not replies or any(reply.rules is None for reply in replies):
            own = [*filter(excerpts.is_users, quotes)]
            spoken = [*earlier, *own, *excerpts.warnings(own, quotes)]
            return excerpts.choose(spoken, self.sizes.said, self.count)
        lapsed = {turn for reply in replies for turn in reply.lapsed}
        named = [rule for reply in replies for rule in reply.rules or ()]
        rules = [*prompts.checked(named, going)]
        answers = [quote for quote in quotes if quote.speaker == excerpts.PERSON]
        chosen = dict.fromkeys([*rules, *excerpts.warnings(rules, quotes), *answers])
        new = sorted(chosen, key=lambda quote: quote.turn)
        return [*(quote for quote in earlier if quote.turn not in lapsed), *new]
