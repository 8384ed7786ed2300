"""Tell real error replies apart, as the exceptions that real clients raise for them.

    python -m tests.benchmarks.errors PATH

PATH is JSON Lines, each with `provider`, `status`, `body`, `overflow`, `limit` and `requested`.
Every reply is served from loopback to its provider's client, for a plain and a streamed call.
"""

import argparse
import json
import sys
from collections import Counter
from pathlib import Path

from langchain_context_budget.metering.overflow import Overflow, overflow_in
from tests.support.providers.failures import raised_by


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", type=Path)
    rows = [json.loads(line) for line in parser.parse_args().path.read_text("utf-8").splitlines()]
    right, total, size_limits = Counter(), Counter(), 0
    for row in rows:
        errors = raised_by(row["provider"], row["status"] or 400, row["body"])
        found = [overflow_in(error) for error in errors]
        size_limits += all(f and f.too_many_bytes for f in found)
        found = [None if f and f.too_many_bytes else f for f in found]
        checks = {"told apart": all(bool(f) == row["overflow"] for f in found)}
        if row["overflow"]:
            for figure in ("limit", "requested"):
                checks[figure] = all(getattr(f or Overflow(), figure) == row[figure] for f in found)
        total.update(checks.keys())
        right.update(name for name, passed in checks.items() if passed)
        if not all(checks.values()):
            print(f"Wrong: {errors!r} gave {found}")
    for name in total:
        print(f"{name:<12}{right[name]:>3} of {total[name]}")
    print(f"{size_limits} of the look-alikes were read as limits on bytes or images.")
    return right != total


if __name__ == "__main__":
    sys.exit(main())
