"""Remember which prompts the provider has measured, and decide which figures to believe."""

import threading
from collections import OrderedDict
from dataclasses import dataclass, replace
from itertools import repeat
from typing import NamedTuple

from cachetools import LRUCache

from langchain_context_budget.messages.history import History
from langchain_context_budget.metering import usage
from langchain_context_budget.metering.calibration import Calibration
from langchain_context_budget.metering.kinds import NOTHING, Kinds
from langchain_context_budget.metering.ledger import Row

_ANCHORS = 20_000
_CONVERSATIONS = 2_000
_INFLATED = 1.3

# Truncation needs a window to truncate to. Figures this small come from test doubles.
_SMALLEST_WINDOW = 128
_SMALLEST_LOSS = 150

Key = tuple[str, str]


class Measured(NamedTuple):
    """A prompt, and the provider's count of it."""

    kinds: Kinds
    tokens: int


@dataclass(frozen=True, slots=True)
class Prompt:
    """A prompt, and where it stands among those that were measured.

    Attributes:
        owner: Who placed it, and will learn from it.
        key: Names the system messages and keywords, and then all other messages.
        conversation: The same for its first message alone, which outlasts every compaction.
        length: The number of those messages.
        kinds: Its make-up.
        anchor: The longest prefix that was measured.
        newest: The latest reply and what follows it, which the request before did not hold.
        hosted: Whether it offers tools that the provider runs itself.
    """

    owner: Anchors
    key: Key
    conversation: Key
    length: int
    kinds: Kinds
    anchor: Measured | None
    newest: Kinds
    hosted: bool


class Anchors:
    """All that one provider's reports have taught.

    Attributes:
        agrees: Whether the provider still seems to count text as we do.
    """

    def __init__(self, belief: Calibration) -> None:
        self.agrees = True
        self._belief, self._usual = belief, belief.weights
        self._anchors: OrderedDict[Key, tuple[int, int]] = OrderedDict()
        self._smallest: LRUCache[Key, Measured] = LRUCache(_CONVERSATIONS)
        self._doubted: LRUCache[Key, Measured] = LRUCache(_CONVERSATIONS)
        self._overstated = 0
        self._lock = threading.Lock()

    @property
    def weights(self) -> Kinds:
        """What each kind of content is believed to cost."""
        return self._belief.weights

    def locate(
        self, name: str, head: Kinds, history: History, rows: list[Row], hosted: bool
    ) -> Prompt:
        """Place a request whose system messages and keywords are called `name` and hold `head`."""
        if not rows:
            return Prompt(self, (name, ""), (name, ""), 0, head, None, NOTHING, hosted)
        chains, last, anchor = history.chains, rows[-1], None
        if self._anchors:
            found = map(self._anchors.get, zip(repeat(name), reversed(chains)))
            with self._lock:
                length, tokens = next(filter(None, found), (0, 0))
            if length > last.start:
                anchor = Measured(head.plus(rows[length - 1].total), tokens)
        newest = last.total.minus(rows[last.reply - 1].total) if last.reply else NOTHING
        key, conversation = (name, chains[-1]), (name, chains[0])
        kinds = head.plus(last.total)
        return Prompt(self, key, conversation, len(rows), kinds, anchor, newest, hosted)

    def predict(self, request: Prompt) -> tuple[float, float]:
        """The best estimate of a request, and its margin."""
        belief, base = self._belief, request.anchor or self._hidden(request)
        new = request.kinds.minus(base.kinds)
        tokens = max(base.tokens + new.dot(belief.weights), usage.least(request.kinds))
        return tokens, belief.margin(new, tokens)

    def observe(self, request: Prompt, reported: int) -> bool:
        """Learn from a reply's figure if it can be believed. True if it shows truncation."""
        # A double that always reports one figure first overstates a prompt, then understates.
        if reported == self._overstated:
            return False
        usual = request.kinds.dot(self._usual)
        if request.anchor and 0.9 * usual <= reported < 0.8 * request.anchor.tokens:
            request = replace(request, anchor=None)  # It was the earlier figure that was wrong.
        base = request.anchor or self._hidden(request)
        new = request.kinds.minus(base.kinds)
        inflated = reported > _INFLATED * (base.tokens + new.dot(self.weights))
        if inflated:
            self._overstated = reported
        if reported < (floor := _floor(request)):
            # Some servers count only what their cache did not hold.
            newest = request.newest.dot(self.weights)
            uncached = usage.least(request.newest) <= reported <= _INFLATED * newest + 50
            return _SMALLEST_WINDOW <= reported <= floor - _SMALLEST_LOSS and not uncached
        if inflated and request.hosted:
            return False
        if reported - base.tokens <= usage.most(new):
            self.learn(request, reported)
        elif earlier := self._confirming(request, reported):
            self._keep(request, reported, earlier)
        return False

    def learn(self, request: Prompt, tokens: int, *, certain: bool = False) -> None:
        """Take `tokens` as the size of a request; `certain` if we were shown all of it."""
        base = request.anchor or self._hidden(request)
        new = request.kinds.minus(base.kinds)
        if any(new):
            with self._lock:
                self._belief = belief = self._belief.taught(
                    new, tokens - base.tokens, certain=certain
                )
            self.agrees = belief.predictable or belief.counts_as_we_do(request.kinds)
        self._keep(request, tokens, Measured(request.kinds, tokens))

    def _keep(self, request: Prompt, tokens: int, sample: Measured) -> None:
        with self._lock:
            self._anchors[request.key] = request.length, tokens
            self._anchors.move_to_end(request.key)
            if len(self._anchors) > _ANCHORS:
                self._anchors.popitem(last=False)
            smallest = self._smallest.get(request.conversation)
            if smallest is None or sample.kinds.tokens <= smallest.kinds.tokens:
                self._smallest[request.conversation] = sample

    def _confirming(self, request: Prompt, reported: int) -> Measured | None:
        """Hold back an impossible figure until the next one shows the same excess.

        An excess that stays is a prompt that we are not shown; one that varies is other work.
        """
        with self._lock:
            earlier = self._doubted.get(request.conversation)
            self._doubted[request.conversation] = Measured(request.kinds, reported)
        if earlier is None:
            return None
        growth, new = reported - earlier.tokens, request.kinds.minus(earlier.kinds)
        return earlier if 0 < usage.least(new) <= growth <= 2 * new.dot(self.weights) + 50 else None

    def _hidden(self, request: Prompt) -> Measured:
        """What this conversation's requests hold that we are not shown, as an empty prefix."""
        with self._lock:
            smallest = self._smallest.get(request.conversation)
        if smallest is None or self._belief.explains(*smallest):
            return Measured(NOTHING, 0)
        return Measured(NOTHING, max(round(smallest.tokens - smallest.kinds.dot(self.weights)), 0))


def _floor(request: Prompt) -> float:
    """The fewest tokens that a provider which read the whole request could report."""
    if request.anchor is None:
        return usage.least(request.kinds)
    kinds, tokens = request.anchor
    # It may have stopped reading earlier reasoning, of which we have only a rough measure.
    grown = tokens - 2 * kinds.reasoning + usage.least(request.kinds.minus(kinds))
    return max(usage.least(request.kinds), grown)
