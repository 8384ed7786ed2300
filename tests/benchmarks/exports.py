"""Time the reading of a large ChatGPT export: `python -m tests.benchmarks.exports [MB...]`."""

import json
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from langchain_context_budget.reporting.transcripts import read_transcripts
from tests.reporting.readers.samples import node, tree

LAYOUTS = {"One JSON array": ("[", ",", "]"), "JSON Lines": ("", "\n", "")}


def write(path, megabytes, start, between, end):
    """Conversations of 40 messages, each of about 700 characters."""
    turns = [node(role, "The tide turns at six. " * 30) for role in ("user", "assistant") * 20]
    text = json.dumps(tree(*turns))
    with path.open("w") as file:
        file.write(start + text)
        file.writelines(between + text for _ in range(megabytes * 10**6 // len(text) - 1))
        file.write(end)


def peak():
    """The most memory that this process has held, in MB. Linux gives it in KiB."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 10**6


def measure(path):
    memory, began = peak(), time.process_time()
    messages = sum(len(one.messages) for one in read_transcripts(path))
    return f"{messages:,} | {time.process_time() - began:.1f} | {peak() - memory:,.0f}"


def main(sizes):
    print("| Layout | File, MB | Messages | Seconds | Memory, MB |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "conversations.json")
        for layout, marks in LAYOUTS.items():
            for megabytes in sizes:
                write(path, megabytes, *marks)
                with ProcessPoolExecutor(1) as fresh:
                    print(f"| {layout} | {megabytes} | {fresh.submit(measure, path).result()} |")


if __name__ == "__main__":
    main([*map(int, sys.argv[1:])] or [20, 200])
