"""Fold old turns into the digest."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from langchain_core.messages import BaseMessage

from langchain_context_budget.compaction.draft import Draft, Shed, Targets, folded
from langchain_context_budget.compaction.records import Reason
from langchain_context_budget.digest.sections import Digest
from langchain_context_budget.digest.summaries import Summaries
from langchain_context_budget.digest.summarizer import Brief, Summary
from langchain_context_budget.flow import Flow
from langchain_context_budget.messages.history import key_of
from langchain_context_budget.messages.marks import id_of, marks_of
from langchain_context_budget.messages.turns import user_words
from langchain_context_budget.storage.originals import restore

_TASK_CHARACTERS = 500


class Postponed(Exception):
    """The summary is being written in the background, and the request fits meanwhile."""


def fold_turns(
    draft: Draft,
    targets: Targets,
    *,
    start: int,
    summaries: Summaries,
    reason: Reason,
    focus: str | None,
) -> Flow[Shed | None]:
    """Fold the turns before `start`."""
    outline, request = draft.outline, draft.request
    read = [at for at in range(start) if at not in outline.staying and at not in outline.ours]
    background = draft.metered.budget.background and not summaries.summarizer.free
    if background:
        # If the user speaks again before the summary is applied, what is now their latest message
        # folds too. A summary that had skipped it would be wasted.
        read = sorted({*read, *(at for at in outline.asking if at < start)} - outline.fixed)
    originals = yield from restore(
        request.storage, request.records, [draft.original(at) for at in read]
    )
    fold = _Fold(draft, targets, _digest_in(draft.messages[:start]), read, originals, start)
    brief = fold.brief(focus)
    keys = summaries.keys(brief, [*map(key_of, originals)])
    if shed := (yield from _deeper(fold, summaries, brief, keys)):
        return shed
    if background and reason != "requested":
        if reason != "trigger":
            yield from summaries.wait(request.storage, keys)
        ready = yield from summaries.longest(request.storage, keys)
        if ready and fold.ends_well(ready[0]) and (shed := fold.shed(*ready)).draft.fits:
            return shed
        if reason == "trigger":
            summaries.start(request.storage, request.config, brief, keys)
            raise Postponed
    return fold.shed(
        len(read), (yield from summaries.get(request.storage, request.config, brief, keys))
    )


def shrink_digest(draft: Draft, targets: Targets) -> Shed | None:
    """Halve the digest until the request fits. All else has been tried, and the window is tiny."""
    if draft.fits or not draft.outline.ours:
        return None
    digest, sizes = _digest_in(draft.messages), targets.digest
    while not draft.fits and sizes.total:
        sizes = sizes.within(sizes.total // 2)
        smaller = digest.extended(digest.summary, [], [], sizes, draft.metered.meter.count)
        text, weights = smaller.render(recall=draft.request.toolset.recall)
        view = replace(draft.view, digest=text, weights=weights)
        if not view.cut:  # The digest is in the transcript, where an earlier rewrite put it.
            view = folded(draft, max(draft.outline.ours) + 1, text, weights)
        draft = draft.under(view)
    return Shed(draft, [])


def _digest_in(messages: Sequence[BaseMessage]) -> Digest:
    digests = [message for message in messages if marks_of(message).get("role") == "digest"]
    return Digest.parse(digests[-1]) if digests else Digest()


@dataclass(frozen=True)
class _Fold:
    """A fold up to `start`, whose summarizer reads the `originals` of the positions in `read`.

    A summary that was begun some turns ago covers only the first of those, and folds only them.
    """

    draft: Draft
    targets: Targets
    earlier: Digest
    read: Sequence[int]
    originals: Sequence[BaseMessage]
    start: int

    def brief(self, focus: str | None) -> Brief:
        draft, at = self.draft, self.draft.outline.task
        task = "" if at is None else user_words(draft.messages[at])[:_TASK_CHARACTERS]
        tokens, count = self.targets.digest.summary, draft.metered.meter.count
        return Brief(self.originals, self.earlier.summary, task, focus, tokens, count)

    def ends_well(self, covered: int) -> bool:
        """Whether that many messages end with a turn, and past any older digest."""
        outline, end = self.draft.outline, self._end(covered)
        return outline.roles[end] in ("user", "assistant") and end > max(outline.ours, default=-1)

    def shed(self, covered: int, summary: Summary) -> Shed:
        draft, staying, end = self.draft, self.draft.outline.staying, self._end(covered)
        pairs = zip(self.read[:covered], self.originals, strict=False)
        gone = {at: message for at, message in pairs if at not in staying}
        visible = [*draft.request.preamble, *draft.system, *draft.messages[end:]]
        visible += [draft.messages[at] for at in staying if at < end]
        sizes, count = self.targets.digest, draft.metered.meter.count
        digest = self.earlier.extended(summary.text, [*gone.values()], visible, sizes, count)
        view = folded(draft, end, *digest.render(recall=draft.request.toolset.recall))
        # These were edited in the transcript, and their originals could not be had.
        stubs = [id_of(message) for message in gone.values() if "ref" in marks_of(message)]
        run = summary.run.copy()
        run["unread"] = [*dict.fromkeys(run["unread"] + stubs)]
        return Shed(draft.under(view), [*gone], summarizer=run)

    def _end(self, covered: int) -> int:
        return self.start if covered == len(self.read) else self.read[covered]


def _deeper(
    fold: _Fold, summaries: Summaries, brief: Brief, keys: Sequence[str]
) -> Flow[Shed | None]:
    """A fold that goes further than this one, if its summary has been paid for already.

    Workers calibrate apart, so one that resumes a run may cut earlier than the one that died.
    """
    draft, outline = fold.draft, fold.draft.outline
    newest = outline.turns[-1].start
    more = [at for at in range(fold.start, newest) if at not in outline.staying]
    if not more or summaries.summarizer.free:
        return None
    extra = yield from restore(
        draft.request.storage, draft.request.records, [draft.original(at) for at in more]
    )
    wide = replace(
        fold, read=[*fold.read, *more], originals=[*fold.originals, *extra], start=newest
    )
    further = summaries.keys(brief, [*map(key_of, wide.originals)])[len(keys) :]
    if not (ready := (yield from summaries.longest(draft.request.storage, further))):
        return None
    covered = len(keys) + ready[0]
    return wide.shed(covered, ready[1]) if wide.ends_well(covered) else None
