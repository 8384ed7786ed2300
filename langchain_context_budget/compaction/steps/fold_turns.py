"""Fold old turns into the digest."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

from langchain_core.messages import BaseMessage

from langchain_context_budget.compaction.draft import Draft, Shed, Targets, folded
from langchain_context_budget.compaction.earlier import Earlier
from langchain_context_budget.digest.answers import SummarizerRun, run_of
from langchain_context_budget.digest.backlog import Backlog, Numbered
from langchain_context_budget.digest.jobs import Written
from langchain_context_budget.digest.sections import Sizes
from langchain_context_budget.digest.writer import Cached
from langchain_context_budget.flow import Flow
from langchain_context_budget.messages.marks import id_of, marks_of, ref_of
from langchain_context_budget.messages.text import both_ends
from langchain_context_budget.messages.turns import is_nudge, role_of, user_words, voice_of
from langchain_context_budget.storage.originals import restore

_STAYING_TOKENS = 300
"""How much the summarizer reads of a message that stays in view for good."""

_STAYS = "[Shortened only here. The assistant still sees all of this message.]"


@dataclass(frozen=True)
class Fold:
    """The messages of a draft that could fold: those after its digest, and before `deepest`.

    The summarizer reads each once, in its place, even one that stays in view for now. So its notes
    show what was asked before they show what was done.

    Attributes:
        focus: What the notes should keep above all.
    """

    draft: Draft
    sizes: Sizes
    deepest: int
    focus: str | None = None

    @cached_property
    def positions(self) -> list[int]:
        """Where the backlog's messages stand in the draft."""
        draft, outline = self.draft, self.draft.outline
        first = 0 if outline.digest is None else outline.digest + 1
        new = [at for at in range(first, self.deepest) if at not in outline.ours]
        held = draft.digest.held
        new = new[len(held) :] if [*map(self._ref, new[: len(held)])] == [*held] else new
        return [*(at for at in range(first) if voice_of(draft.messages[at]) == "summary"), *new]

    @cached_property
    def backlog(self) -> Backlog:
        """Those messages, for the summarizer."""
        draft, outline, budget = self.draft, self.draft.outline, self.draft.metered.budget
        wishes = [budget.summary_prompt, self.focus and f"Above all, keep this: {self.focus}"]
        for_good = outline.staying - {*outline.held}
        return Backlog(
            digest=draft.digest,
            storage=draft.request.storage,
            owner=draft.metered,
            config=draft.request.config,
            refs=[*map(self._ref, self.positions)],
            turns=_turns([draft.messages[at] for at in self.positions], draft.digest.turns),
            staying={n for n, at in enumerate(self.positions) if at in for_good},
            task="" if outline.task is None else self._ref(outline.task),
            instructions="".join(f"{wish}\n" for wish in wishes if wish),
            sizes=self.sizes,
            read=self._read,
            reread=self._reread,
            context=self._context,
        )

    def count(self, start: int) -> int:
        """How many of the backlog's messages stand before this position."""
        return bisect_left(self.positions, start)

    def start(self, count: int) -> int:
        """Where the turn after so many of the backlog's messages starts."""
        at = self.positions[count] if count < len(self.positions) else self.deepest
        turn = next((turn for turn in self.draft.outline.turns if at in turn), None)
        return at if turn is None or self.positions[count - 1] in turn else turn.start

    def cached(self, sent: Draft, start: int) -> Flow[Cached | None]:
        """The conversation up to `start` as it was last sent, which was as `sent` shows it."""
        request = sent.request
        if len(sent.messages) != len(self.draft.messages):
            sent = self.draft
        tokens = sent.tokens + sent.estimate.margin - sent.cost(range(start, len(sent.messages)))
        if tokens > sent.room.limits.window or sent.room.bulk(sent.estimate) > 1:
            return None
        messages = [*sent.messages[:start]]
        messages = (yield from request.as_given(messages)) if request.as_given else messages
        folding = [sent.messages[at] for at in self.positions[: self.count(start)]]
        edited = [n for n, m in enumerate(folding) if _is_edited(m) and role_of(m) != "assistant"]
        tools = request.tools or request.kwargs.get("tools") or ()
        conversation = [*request.preamble, *sent.system, *messages]
        return Cached(conversation, tools, request.kwargs, tokens, edited)

    def shed(self, written: Written, start: int, summarizer: str) -> Flow[Shed]:
        """The outcome of folding all before `start`, with these notes on it."""
        draft, outline = self.draft, self.draft.outline
        messages = yield from self._read(written.end)
        digest = self.backlog.folded(messages, written.parts, written.revised or ())
        digest = replace(digest, held=[self._ref(at) for at in sorted(outline.held) if at < start])
        going = [at for at in range(start) if at not in outline.staying and at not in outline.ours]
        saved = draft.view.saved + max(draft.cost(going) - self.sizes.total, 0)
        view = replace(folded(draft, start, digest), saved=saved)
        run = self._account(summarizer, written, messages, going)
        return Shed(draft.under(view), going, summarizer=run, notes=digest.hiding)

    def _account(
        self, summarizer: str, written: Written, messages: Numbered, going: Sequence[int]
    ) -> SummarizerRun:
        """How the notes were written, for the record."""
        failed = {n for part in written.parts if part.failure for n in range(part.start, part.end)}
        # A message that is still edited had an original that could not be had.
        missed = {
            self.positions[n] for n, (_, m) in enumerate(messages) if n in failed or _is_edited(m)
        }
        parts = [*written.parts, *(written.revised or ())]
        return run_of(
            summarizer,
            [answer for part in parts for answer in part.answers],
            reused=any(part.reused for part in parts),
            trimmed=any(part.is_trimmed(self.backlog.count) for part in parts),
            unread=[id_of(self.draft.original(at)) for at in going if at in missed],
        )

    def _ref(self, at: int) -> str:
        return ref_of(self.draft.messages[at], self.draft.shown.keys[at])

    def _context(self) -> Flow[tuple[str, str]]:
        """The task, and the user's last request ahead of the backlog."""
        draft, outline = self.draft, self.draft.outline
        ahead = reversed(range(min(self.positions, default=0)))
        asked = (at for at in ahead if outline.is_users(at) and not is_nudge(draft.messages[at]))
        places = [outline.task, next(asked, None)]
        originals = [draft.original(at) for at in places if at is not None]
        given = yield from draft.request.given(originals)
        words = (user_words(message) for message in given)
        task, request = ("" if at is None else next(words) for at in places)
        return task, request

    def _read(self, count: int) -> Flow[Numbered]:
        """The first so many of the backlog's messages, as the model was first given them."""
        request = self.draft.request
        originals = [self.draft.original(at) for at in self.positions[:count]]
        messages = yield from restore(request.storage, request.records, originals)
        messages = yield from request.given(messages)
        for n in self.backlog.staying:
            if n < count and isinstance(text := messages[n].content, str):
                ends = both_ends(text, _STAYING_TOKENS, self.backlog.count)
                content = text if ends == text else f"{ends}\n{_STAYS}"
                messages[n] = messages[n].model_copy(update={"content": content})
        return [*zip(self.backlog.turns, messages, strict=False)]

    def _reread(self, unread: tuple[str, int, int]) -> Flow[Numbered]:
        """Messages that an earlier fold left unread."""
        (ref, count, turn), request = unread, self.draft.request
        earlier = yield from Earlier.of(request.storage, request.records, request.history)
        said = [one for one in earlier.said if not marks_of(one.message).get("role")]
        if not (places := [at for at, one in enumerate(said) if one.ref == ref]):
            return []
        # Equal messages have equal refs, so the turn tells which one it is.
        turns = _turns([one.message for one in said], 0)
        start = min(places, key=lambda at: abs(turns[at] - turn))
        messages = yield from request.given([one.message for one in said[start : start + count]])
        return [*zip(_turns(messages, turn - 1), messages, strict=True)]


def shrink_digest(draft: Draft, targets: Targets) -> Shed | None:
    """Halve the digest until the request fits. All else has been tried, and the window is tiny."""
    if draft.fits or (at := draft.outline.digest) is None:
        return None
    digest, sizes, smaller = draft.digest, targets.digest, draft
    while not smaller.fits and sizes.total:
        sizes = sizes.within(sizes.total // 2)
        digest = digest.within(sizes, draft.metered.meter.count)
        text, state = digest.render(draft.request.toolset.recall)
        view = replace(draft.view, digest=text, state=state)
        if not view.cut:  # The digest is in the transcript, where an earlier rewrite put it.
            view = folded(draft, at + 1, digest)
        smaller = draft.under(view)
    return Shed(smaller, [], notes=digest.hiding)


def _turns(messages: Sequence[BaseMessage], before: int) -> list[int]:
    """The number of each message's turn, counting on from so many."""
    opens_one = (role_of(message) in ("user", "assistant") for message in messages)
    return [before + opened for opened in accumulate(opens_one)]


def _is_edited(message: BaseMessage) -> bool:
    return "ref" in marks_of(message)
