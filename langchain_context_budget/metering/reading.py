"""What the meter says of one request, and the refusal that carries it."""

from dataclasses import dataclass
from typing import Any

from langchain_core.exceptions import ContextOverflowError
lazy from jinja2 import Environment, PackageLoader

PARTS = ("system", "tools", "protected", "digest", "history", "documents", "media")


@dataclass(frozen=True, kw_only=True)
class Reading:
    """The size of a request, against the model's window. All figures but a cost are tokens.

    Attributes:
        prompt_tokens: The best estimate of the prompt, without the margin. The parts sum to it.
        margin: How far under the truth that estimate could be.
        reserved: What is kept free for the reply.
        window: The model's window, prompt and reply together.
        window_source: Where the window came from.
        limit: The room for the prompt and the margin.
        trigger: The prompt size above which shedding starts.
        fits: Whether the request may leave as it is, limits on bytes and images included.
        counted_with: The tokenizer that was used, or that the count is an estimate.
        exact: Whether that is the model's own tokenizer.
        system: System messages.
        tools: Tool schemas and the response schema.
        protected: The task, the latest user message and pinned messages.
        digest: The digest and its bridges.
        history: All other turns.
        documents: Retrieved documents, wherever they stand.
        media: Images, audio, video and PDFs, wherever they stand.
        spent_tokens: What the thread spent before this request, summaries included. It is given
            to `on_reading` and with a refusal at a cap, for a call that names its thread.
        spent_cost: The same in US dollars, if every price is known.
    """

    prompt_tokens: int
    margin: int
    reserved: int
    window: int
    window_source: str
    limit: int
    trigger: int
    fits: bool
    counted_with: str
    exact: bool
    system: int
    tools: int
    protected: int
    digest: int
    history: int
    documents: int
    media: int
    spent_tokens: int | None = None
    spent_cost: float | None = None

    @property
    def parts(self) -> dict[str, int]:
        """The parts of the prompt, by name."""
        return {name: getattr(self, name) for name in PARTS}

    def __str__(self) -> str:
        parts = ", ".join(f"{name} {size:,}" for name, size in self.parts.items() if size)
        cost = "" if self.spent_cost is None else f" (${self.spent_cost:,.4f})"
        spent = self.spent_tokens and f" The thread has spent {self.spent_tokens:,} tokens{cost}."
        return (
            f"{self.prompt_tokens:,} prompt tokens ({parts or 'empty'}) and a margin of "
            f"{self.margin:,} {'fit' if self.fits else 'do not fit'} the limit of {self.limit:,}. "
            f"The window is {self.window:,} ({self.window_source}), with {self.reserved:,} "
            f"reserved for the reply. Counted with: {self.counted_with}.{spent or ''}"
        )

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        templates = Environment(loader=PackageLoader(__package__, ""), autoescape=True)
        templates.filters["n"] = "{:,}".format
        return templates.get_template("reading.html").render(r=self)


class BudgetExceededError(ContextOverflowError, ValueError):
    """The request cannot be made to fit, or could pass the thread's cap, and was not sent.

    It has both bases because `ModelRetryMiddleware` stops at the first and LangGraph's
    `RetryPolicy` at the second.

    Attributes:
        reading: The request as it stood when it was refused.
    """

    def __init__(self, message: str, reading: Reading) -> None:
        super().__init__(message)
        self.reading = reading

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.reading)
