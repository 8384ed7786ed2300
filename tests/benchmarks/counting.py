"""Compare the meter with the input tokens that providers reported for recorded calls.

python -m tests.benchmarks.counting PATH/usage.jsonl.gz
"""

import argparse
import gzip
import json
import logging
import warnings
from collections import defaultdict
from itertools import takewhile
from unittest import mock

from langchain_core.messages import AIMessage, SystemMessage
from langchain_core.messages.utils import count_tokens_approximately

from langchain_context_budget.messages.history import History
from langchain_context_budget.metering.counters import ESTIMATE
from langchain_context_budget.metering.meter import Meter
from tests.benchmarks.wire import call_of, client

FITTED = {"0xPlaygrounds/rig", "pydantic/pydantic-ai", "crmne/ruby_llm", "Mirascope/mirascope"}
GROUPS = {
    ("openai", "chat"): "OpenAI chat",
    ("openai", "responses"): "OpenAI Responses",
    ("anthropic", "messages"): "Anthropic",
    ("google", "generateContent"): "Gemini",
}
ORDER = [*GROUPS.values(), "Other providers", "With a PDF", "With audio"]
LARGE = 1_000


def group_of(record):
    if "pdf" in record["features"]:
        return "With a PDF"
    if "audio" in record["features"]:
        return "With audio"
    return GROUPS.get((record["provider"], record["api"]), "Other providers")


def model_of(record):
    return client(record["provider"], record["api"], record["model"], bool(record.get("vertex")))


def metered(record, previous=None):
    """The estimate of a new meter that has seen at most the call before."""
    meter = Meter(model_of(record))
    if previous:
        tokens = previous["input_tokens"]
        usage = {"input_tokens": tokens, "output_tokens": 0, "total_tokens": tokens}
        meter.commit(estimate(meter, previous), AIMessage("", usage_metadata=usage))
    return estimate(meter, record)


def estimate(meter, record):
    messages, kwargs = call_of(record)
    system = list(takewhile(lambda message: isinstance(message, SystemMessage), messages))
    return meter.estimate(system, History.of(messages[len(system) :]), kwargs)


def approximately(record):
    messages, kwargs = call_of(record)
    return count_tokens_approximately(messages, tools=kwargs.get("tools"))


def by_chat_openai(record):
    """`None` for a request that it cannot count."""
    if record["provider"] != "openai":
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            return model_of(record).get_num_tokens_from_messages(
                call_of(record)[0], allow_fetching_images=False
            )
    except NotImplementedError, ValueError:
        return None


def percentile(values, share):
    return sorted(values)[min(int(share * len(values)), len(values) - 1)]


def summary(errors):
    if not errors:
        return "-"
    return f"{percentile(errors, 0.5):.1%} / {percentile(errors, 0.95):.1%} ({len(errors)})"


def print_table(header, rows):
    for cells in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(cells) + " |")
    print()


def report_errors(records, by_id):
    def anchored(record):
        previous = by_id.get(record.get("prev"))
        return previous and metered(record, previous).tokens

    counters = {
        "First call": lambda record: metered(record).tokens,
        "With the previous usage": anchored,
        "`count_tokens_approximately`": approximately,
        "`ChatOpenAI`": by_chat_openai,
    }
    errors = defaultdict(list)
    for record in records:
        for name, count in counters.items():
            if (tokens := count(record)) is not None:
                errors[group_of(record), name].append(abs(tokens / record["input_tokens"] - 1))
    rows = [[group, *(summary(errors[group, name]) for name in counters)] for group in ORDER]
    print_table(["Median / p95 error (calls)", *counters], rows)


def margin_row(label, records):
    spare = []
    for record in records:
        reading = metered(record)
        spare.append((reading.tokens + reading.margin) / record["input_tokens"] - 1)
    covered = sum(share >= 0 for share in spare)
    return [label, f"{covered} of {len(spare)} ({covered / len(spare):.1%})", summary(spare)]


def report_margins(records):
    large = [record for record in records if record["input_tokens"] >= LARGE]
    sets = {"All sources": large, "Held out": [r for r in large if r["source"] not in FITTED]}
    sets |= {group: [r for r in large if group_of(r) == group] for group in ORDER}
    rows = []
    for label, chosen in sets.items():
        if chosen:
            row = margin_row(label, chosen)
            with mock.patch(f"{Meter.__module__}.counter_named", return_value=ESTIMATE):
                rows.append(row + margin_row(label, chosen)[1:])
    header = ["Not undercounted", "Unused, median / p95"]
    print_table(
        [
            f"First calls of {LARGE:,} tokens or more",
            *header,
            *(f"{h}, no vocabulary" for h in header),
        ],
        rows,
    )


def main():
    logging.getLogger("pypdf").setLevel(logging.ERROR)  # Some recorded PDFs are damaged.
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", help="recorded calls, as gzipped JSON Lines")
    with gzip.open(parser.parse_args().path) as lines:
        records = [json.loads(line) for line in lines]
    by_id = {record["id"]: record for record in records}
    for title, fitted in [("Sources held out from fitting", False), ("Sources fitted to", True)]:
        if chosen := [record for record in records if (record["source"] in FITTED) == fitted]:
            print(f"{title}\n")
            report_errors(chosen, by_id)
    report_margins(records)


if __name__ == "__main__":
    main()
