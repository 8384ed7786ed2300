"""HTML: fragments for a notebook, and the report. Every value is escaped on its way in."""

from functools import cache
from typing import TYPE_CHECKING, Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from langchain_context_budget.reporting import tables
from langchain_context_budget.reporting.charts import Chart
from langchain_context_budget.reporting.plain import counted, printable

if TYPE_CHECKING:
    from langchain_context_budget.reporting.replay import Replay


def fragment(template: str, subject: object) -> str:
    """A notebook's view of an object. It takes its colours from the page around it."""
    return _environment().get_template("fragment.html").render(view=template, subject=subject)


def page(replay: Replay) -> str:
    """The whole report."""
    return _environment().get_template("page.html").render(subject=replay)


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
    environment.globals |= {"Chart": Chart, "counted": counted, "tables": tables}
    environment.filters["n"] = "{:,}".format
    return environment


def _visible(value: Any) -> Any:
    """Escaping leaves lone surrogates, which cannot be saved, and bidi overrides."""
    return printable(value) if type(value) is str else value
