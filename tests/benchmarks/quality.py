"""Survival, lost values and cost, on recorded conversations."""

import logging
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from tests.benchmarks.contenders import CONTENDERS, OURS, PEERS
from tests.benchmarks.needs import last_seen, needs_of
from tests.benchmarks.playback import Outcome, play
from tests.benchmarks.provider import summarizing
from tests.benchmarks.tables import ratio, table
from tests.benchmarks.transcripts import halves, load


def run(options):
    conversations = load(options.traces)
    half_of = halves(conversations)
    chosen = [c for c in conversations if options.half in ("all", half_of[c.source])]
    # The other half is played only for the totals, which are about our own contenders.
    others = [c for c in conversations if options.totals and c not in chosen]
    names = options.contenders
    ours = [name for name in names if name in OURS]
    with ProcessPoolExecutor(options.processes) as pool:
        played = pool.map(partial(play_all, options.windows, names), chosen)
        rest = pool.map(partial(play_all, options.windows, ours), others)
        results = list(zip([*chosen, *others], [*played, *rest], strict=True))

    print(f"\n## Quality: {options.half}\n")
    for (source, kind), count in sorted(Counter((c.source, c.kind) for c in chosen).items()):
        print(f"- {source}: {count} {kind}")
    for window in options.windows:
        fitting = [(c, runs[window]) for c, runs in results[: len(chosen)] if window in runs]
        runs = [by_name for _, by_name in fitting]
        apart = f"{len(chosen) - len(runs)} left out, whose protected part cannot fit"
        table(f"Survival, {window} window ({apart})", [survival(runs, name) for name in names])
        table(
            f"Each on the conversations it finishes, {window} window",
            [spending(runs, name) for name in names],
        )
        pairs = [paired(runs, own, peer) for own in ours for peer in names if peer in PEERS]
        table(f"Pairs, {window} window, on the conversations that both finish", pairs)
        if options.details:
            _details(fitting, ours)
    for window in options.windows if options.totals else ():
        runs = [runs[window] for _, runs in results if window in runs]
        title = f"Both halves, {window} window ({len(results) - len(runs)} left out)"
        table(title, [survival(runs, name) for name in ours])


def play_all(windows, names, conversation):
    """Outcomes by window and contender, for each window that the protected part fits."""
    needs, summarize = needs_of(conversation), summarizing(conversation.messages)
    sizes = {window: conversation.window(window) for window in windows}
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            return {
                window: {
                    n: play(CONTENDERS[n], conversation, size, needs, summarize) for n in names
                }
                for window, size in sizes.items()
                if conversation.protected_fits(size)
            }
    finally:
        logging.disable(logging.NOTSET)


def survival(runs, name):
    outcomes = [by_name[name] for by_name in runs]
    return {
        "Contender": name,
        "Finished": f"{sum(not o.error for o in outcomes)} of {len(outcomes)}",
        "Rejected": sum(o.model["rejected"] for o in outcomes),
        "Summaries rejected": sum(o.summarizer["rejected"] for o in outcomes),
        "Calls": sum(o.calls for o in outcomes),
        "Without the task": sum(o.no_task for o in outcomes),
        "Without the latest message": sum(o.no_latest for o in outcomes),
    }


def spending(runs, name):
    """A contender's figures on the conversations that it finishes, so not for comparing."""
    outcomes = [by_name[name] for by_name in runs if not by_name[name].error]
    costs = {part: round(sum(o.costs[part] for o in outcomes)) for part in Outcome().costs}
    return {
        "Contender": name,
        "Finished": len(outcomes),
        "Needed": sum(o.needed for o in outcomes),
        "Lost": sum(len(o.lost) for o in outcomes),
        "Cost": sum(costs.values()),
        **costs,
    }


def paired(runs, own, peer):
    both = [(r[own], r[peer]) for r in runs if not (r[own].error or r[peer].error)]
    lost = [sum(len(pair[side].lost) for pair in both) for side in (0, 1)]
    cost = [sum(pair[side].cost for pair in both) for side in (0, 1)]
    return {
        "Ours": own,
        "Peer": peer,
        "Conversations": len(both),
        "Calls": sum(outcome.calls for outcome, _ in both),
        "Needed": sum(outcome.needed for outcome, _ in both),
        "We lose": lost[0],
        "It loses": lost[1],
        "Lost, ours / its": ratio(*lost),
        "Cost, ours / its": ratio(*cost),
    }


def _details(fitting, ours):
    print("\n```")
    for conversation, by_name in fitting:
        for name, outcome in by_name.items():
            if outcome.error:
                print(f"{name} {conversation.id} died at {outcome.error[:300]!a}")
            for at, value in outcome.lost if name in ours else ():
                print(
                    f"{name} {conversation.id} #{at} {value} ({last_seen(conversation, at, value)})"
                )
    print("```")
