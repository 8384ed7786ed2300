"""`python -m langchain_context_budget`, which is the same as `context-budget`."""

import sys

from langchain_context_budget.reporting.cli import main

if __name__ == "__main__":
    sys.exit(main())
