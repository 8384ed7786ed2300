"""Measure the package beside its peers, and print Markdown tables."""

import argparse
import warnings
from importlib import import_module
from pathlib import Path

from tests.benchmarks.contenders import CONTENDERS, installed
from tests.benchmarks.transcripts import HALVES

SECTIONS = ("quality", "speed", "scale")


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks", description=__doc__)
    add = parser.add_argument
    add("traces", type=Path, help="a folder of *.jsonl.gz conversations")
    add("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; by default all")
    add("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS), metavar="NAME",
        help=f"any of {', '.join(CONTENDERS)}")  # fmt: skip
    add("--half", choices=(*HALVES, "all"), help="by default report, with totals for both")
    add("--windows", nargs="+", default=["quarter", "16k", "32k"], help="quarter, or such as 16k")
    add("--details", action="store_true", help="list each death, and each value that we lose")
    add("--processes", type=int, default=2, help="for the quality section")
    options = parser.parse_args(arguments)
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"no such section: {', '.join(sorted(unknown))}")
    options.totals, options.half = not options.half, options.half or "report"
    if missing := [name for name in options.contenders if not installed(name)]:
        print(f"Not installed: {', '.join(missing)}.")
    options.contenders = [name for name in options.contenders if name not in missing]
    warnings.filterwarnings("ignore", module="langmem")
    for section in options.sections or SECTIONS:
        import_module(f"tests.benchmarks.{section}").run(options)


if __name__ == "__main__":
    main()
