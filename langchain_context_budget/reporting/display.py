"""Show results as text at a prompt, and as HTML, with every value escaped on its way in."""

from collections.abc import Mapping, Sequence
from functools import cache
from importlib import import_module
from typing import Any, ClassVar

lazy from jinja2 import Environment, PackageLoader, StrictUndefined

from langchain_context_budget.reporting.plain import counted, printable


class Displayed:
    """Shows itself as its `str` at a prompt, and through its template in a notebook."""

    template: ClassVar[str]
    helpers: ClassVar[Mapping[str, Any]] = frozendict()
    """What the template may call."""

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self._render("fragment.html")

    def _render(self, frame: str) -> str:
        return _environment().get_template(frame).render(subject=self, **self.helpers)


class Report(Displayed):
    """A result that can also be saved as a page."""

    def to_html(self) -> str:
        """A report in one page, which loads nothing and runs no script."""
        return self._render("page.html")


def needing(module: str, package: str) -> Any:
    """Import an optional module, or say what to install."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(f"This needs {package}: pip install {package}") from error


def frame(rows: Sequence[dict[str, Any]]) -> Any:
    """The rows as a pandas `DataFrame`."""
    return needing("pandas", "pandas").DataFrame(rows)


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_visible,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals["counted"] = counted
    environment.filters["n"] = "{:,}".format
    return environment


def _visible(value: Any) -> Any:
    """Escaping leaves lone surrogates, which cannot be saved, and bidi overrides."""
    return printable(value) if type(value) is str else value
