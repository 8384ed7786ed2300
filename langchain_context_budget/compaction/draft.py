"""A request, and the drafts of it that the shedding steps hand on to one another."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from langchain_core.messages import BaseMessage
from langchain_core.runnables import RunnableConfig

from langchain_context_budget.compaction.protection import Protection
from langchain_context_budget.compaction.records import Compaction
from langchain_context_budget.compaction.toolset import Toolset
from langchain_context_budget.compaction.view import View
from langchain_context_budget.digest.answers import SummarizerRun
from langchain_context_budget.flow import Flow
from langchain_context_budget.messages.blocks import can_lead
from langchain_context_budget.messages.history import History, key_of
from langchain_context_budget.messages.marks import marks_of
from langchain_context_budget.messages.outline import Outline, traits_of
from langchain_context_budget.messages.splices import Splice
from langchain_context_budget.metering.meter import Estimate
from langchain_context_budget.metering.model import MeteredModel, Room
from langchain_context_budget.metering.reading import PARTS, Reading
from langchain_context_budget.storage.entries import ThreadStorage
lazy from langchain_context_budget.digest.sections import Digest

if TYPE_CHECKING:  # A dataclass would load a lazy import, to read its annotation.
    from langchain_context_budget.digest.sections import Sizes


@dataclass(frozen=True)
class Request:
    """One call, as its caller gave it.

    Attributes:
        system: The leading system messages.
        history: All the others.
        kwargs: The call's keywords: tools, schemas and the cap on the reply.
        storage: Where this thread's summaries and originals are stored.
        records: The thread's compactions so far, where its state keeps them.
        tools: The tools as they were declared, before a client formatted them.
        preamble: System messages that someone else will add, which count but cannot be edited.
        as_given: Turns a list of messages into what the model would be given for it, where
            something between us and the model may redact or hide. Whatever a summarizer or recall
            reads goes through it first.
    """

    system: Sequence[BaseMessage]
    history: History
    kwargs: Mapping[str, Any]
    config: RunnableConfig
    storage: ThreadStorage
    records: Sequence[Compaction] = ()
    tools: Sequence[Any] = ()
    preamble: Sequence[BaseMessage] = ()
    as_given: Callable[[list[BaseMessage]], Flow[list[BaseMessage]]] | None = None

    @cached_property
    def toolset(self) -> Toolset:
        """What the policy needs to know of the tools."""
        return Toolset.of([*self.tools, *(self.kwargs.get("tools") or ())])

    def given(self, messages: Sequence[BaseMessage]) -> Flow[list[BaseMessage]]:
        """Each of these messages as the model would be given it. One that it would not is blank."""
        if not self.as_given or not messages:
            return [*messages]
        named = [
            m if m.id else m.model_copy(update={"id": f"unnamed-{at}"})
            for at, m in enumerate(messages)
        ]
        given = {message.id: message for message in (yield from self.as_given(named))}
        return [
            given.get(m.id)
            or m.model_copy(
                update={
                    "content": "",
                    **dict.fromkeys(vars(m).keys() & {"tool_calls", "invalid_tool_calls"}, ()),
                }
            )
            for m in named
        ]


class Draft:
    """A request under one view, metered.

    Positions count from the first message after the leading system ones. Those have negative
    positions, so that a step can edit either kind.
    """

    def __init__(
        self,
        request: Request,
        view: View,
        metered: MeteredModel,
        room: Room,
        protection: Protection | None = None,
    ) -> None:
        self._protection = protection
        self.request, self.view, self.metered, self.room = request, view, metered, room
        self.system = view.system(request.system)
        self.shown = request.history
        self.origins: Sequence[int | None] = range(len(self.shown))
        if view.changes_history:
            messages, self.origins = view.arrange(request.history)
            self.shown = History.of(messages)
        self.messages = self.shown.messages

    @cached_property
    def estimate(self) -> Estimate:
        """What it would cost."""
        system = [*self.request.preamble, *self.system]
        return self.metered.meter.estimate(system, self.shown, self.request.kwargs)

    @cached_property
    def outline(self) -> Outline:
        """Its turns and its protected messages."""
        protection = self.protection
        named = {protection.task, *protection.kept, *protection.released}
        place = {
            origin: at
            for at, origin in enumerate(self.origins)
            if origin in named and origin is not None
        }
        kept, released = (
            {place[n] for n in some if n in place}
            for some in (protection.kept, protection.released)
        )
        return Outline(
            self.shown,
            None if protection.task is None else place.get(protection.task),
            kept,
            released,
        )

    @property
    def protection(self) -> Protection:
        """What the budget protects in it. The drafts that are made from it protect the same."""
        if self._protection is None:
            self._protection = Protection.of(
                self.request.history, self.shown, self.origins, self.metered.budget
            )
        return self._protection

    @cached_property
    def digest(self) -> Digest:
        """The digest that it shows, or an empty one."""
        if self.outline.digest is None:
            return Digest()
        message = self.messages[self.outline.digest]
        return Digest.parse(message.text, marks_of(message).get("state", ""))

    @property
    def tokens(self) -> int:
        """The best estimate of the prompt."""
        return self.estimate.tokens

    @property
    def fits(self) -> bool:
        """Whether it may leave."""
        return self.room.holds(self.estimate)

    @property
    def easy(self) -> bool:
        """Whether it fits and is under the trigger."""
        return self.fits and self.tokens <= self.room.trigger

    def cost(self, positions: Iterable[int]) -> int:
        """The tokens of these messages."""
        return sum(map(self.estimate.cost, positions))

    def message(self, at: int) -> BaseMessage:
        """A message as it would be sent."""
        return self.system[at] if at < 0 else self.messages[at]

    def original(self, at: int) -> BaseMessage:
        """A message as the caller gave it."""
        if at < 0:
            return self.request.system[at]
        origin = self.origins[at]
        return self.messages[at] if origin is None else self.request.history.messages[origin]

    def name(self, at: int) -> str:
        """What a view calls a message. The digest and bridges that it made have no name."""
        if at < 0:
            return key_of(self.request.system[at])
        origin = self.origins[at]
        return "" if origin is None else self.request.history.chains[origin]

    def under(self, view: View) -> Draft:
        """The same request under another view."""
        return Draft(self.request, view, self.metered, self.room, self._protection)

    def releasing(self, positions: Iterable[int]) -> Draft:
        """This draft, with these messages no longer protected."""
        origins = {origin for at in positions if (origin := self.origins[at]) is not None}
        protection = replace(self.protection, released=self.protection.released | origins)
        return Draft(self.request, self.view, self.metered, self.room, protection)

    def edited(self, splices: Mapping[int, Sequence[Splice]]) -> Draft:
        """This draft with more splices, which are given against its messages as they now stand."""
        edits = self.view.edits
        more = {(name := self.name(at)): [*edits.get(name, ()), *s] for at, s in splices.items()}
        return self.under(replace(self.view, edits={**edits, **more})) if more else self

    def reading(self) -> Reading:
        """The public account of it."""
        estimate, room = self.estimate, self.room
        return Reading(
            prompt_tokens=estimate.tokens,
            margin=estimate.margin,
            reserved=room.reserved,
            window=room.limits.window,
            window_source=room.limits.source,
            limit=room.limit,
            trigger=room.trigger,
            fits=self.fits,
            counted_with=estimate.counted_with,
            exact=estimate.exact,
            **self._parts(),
        )

    def _parts(self) -> dict[str, int]:
        estimate, outline = self.estimate, self.outline
        parts = Counter(tools=estimate.tools, media=estimate.all_media)
        system = zip([*self.request.preamble, *self.system], estimate.system, strict=True)
        notable = [("system", cost, traits_of(message)) for message, cost in system]
        for at in {*outline.traits, *outline.protected}:
            part = "protected" if at in outline.protected else "history"
            part = "digest" if at in outline.ours else part
            part = "system" if outline.roles[at] == "system" else part
            notable.append((part, estimate.cost(at) - estimate.media(at), outline.traits.get(at)))
        for part, cost, traits in notable:
            documents = round(cost * traits.documents) if traits else 0
            parts["documents"] += documents
            parts[part] += cost - documents
        # The rest is ordinary turns. Without any it is framing, which shows least in a large part.
        rest = estimate.tokens - parts.total()
        ordinary = rest > 0 and len(notable) < len(estimate.system) + len(self.messages)
        parts["history" if ordinary else max(PARTS, key=parts.__getitem__)] += rest
        return {name: parts[name] for name in PARTS}


@dataclass(frozen=True)
class Shed:
    """What a step did: the draft that it left, and the positions in the old one that it touched."""

    draft: Draft
    touched: Sequence[int]
    documents: Mapping[str, str] = field(default_factory=dict)
    summarizer: SummarizerRun | None = None
    notes: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def by(cls, draft: Draft, splices: Mapping[int, Sequence[Splice]]) -> Shed:
        """The outcome of making these splices."""
        return cls(draft.edited(splices), sorted(splices))


@dataclass(frozen=True)
class Targets:
    """Prompt sizes, in tokens, for one compaction.

    Attributes:
        floor: What cannot be shed: tools, protected messages and an empty digest.
        free: The room above the floor, less margins. Negative if the floor does not fit.
        high: The trigger, taken as a share of the free room. What is new is cut no further.
        low: The low-water mark. Shedding deeply makes compactions, and cache misses, rare.
        tail: The room for the turns that stay verbatim. A small window still keeps short ones.
        start: A request that fits and is under this is left alone, even if a large floor has put
            it over the trigger.
        worthwhile: A request that fits is compacted only if that brings it down to this.
        digest: The sizes of the digest's parts.
    """

    floor: int
    free: int
    high: int
    low: int
    tail: int
    start: int
    worthwhile: int
    digest: Sizes


def folded(draft: Draft, start: int, digest: Digest | None = None) -> View:
    """The view in which a digest, by default an empty one, stands for all before `start`."""
    outline, history = draft.outline, draft.request.history
    kept = sorted(at for at in outline.staying if at < start)
    gone = [at for at in range(start) if at not in outline.ours]
    if len(gone) == len(kept) and not (outline.ours and (digest or start == len(draft.messages))):
        return draft.view
    # A system message goes ahead of the rest, because few providers take one anywhere else.
    kept.sort(key=lambda at: outline.roles[at] != "system" or not can_lead(draft.messages[at]))
    origins = [origin for origin in draft.origins[start:] if origin is not None]
    later = {history.chains[origin] for origin in origins}
    names = later | {draft.name(at) for at in (*kept, *range(-len(draft.system), 0))}
    first = origins[0] if origins else len(history)
    text, state = (digest or Digest()).render(draft.request.toolset.recall)
    return replace(
        draft.view,
        cut=history.chains[first - 1],
        head=[draft.name(at) for at in kept if at not in outline.held],
        held=[draft.name(at) for at in kept if at in outline.held],
        digest=text,
        state=state,
        edits={name: splices for name, splices in draft.view.edits.items() if name in names},
        dropped=[
            name
            for name in draft.view.dropped
            if name in history and history.position(name) > first
        ],
        recalled={name: lines for name, lines in draft.view.recalled.items() if name in later},
        bridge=None,
    )
