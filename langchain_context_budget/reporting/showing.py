"""What the objects that show themselves have in common."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any, ClassVar


class Shown:
    """Shows itself as its `str` at a prompt, and through its template in a notebook."""

    template: ClassVar[str]

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        from langchain_context_budget.reporting.pages import fragment

        return fragment(self.template, self)


def needing(module: str, package: str) -> Any:
    """Import an optional module, or say what to install."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(f"This needs {package}: pip install {package}") from error


def frame(rows: Sequence[dict[str, Any]]) -> Any:
    """The rows as a pandas `DataFrame`."""
    return needing("pandas", "pandas").DataFrame(rows)
