"""Say why a request cannot be sent, and what to change."""

from langchain_context_budget.compaction.draft import Draft
from langchain_context_budget.messages.marks import id_of
from langchain_context_budget.messages.turns import role_of
from langchain_context_budget.metering.reading import BudgetExceededError


def refusal(draft: Draft) -> BudgetExceededError:
    """The error for a draft that shedding cannot make fit. It quotes no conversation text."""
    reading = draft.reading()
    message = f"Request refused: {reading} {_largest(draft)} {_advice(draft)}"
    return BudgetExceededError(message, reading)


def _largest(draft: Draft) -> str:
    estimate = draft.estimate
    messages = [*draft.request.preamble, *draft.system, *draft.messages]
    costs = [*estimate.system, *map(estimate.cost, range(len(draft.messages)))]
    if not costs or estimate.tools > max(costs):
        return f"The largest item is the tools and schemas, at {estimate.tools:,} tokens."
    message = messages[costs.index(max(costs))]
    return (
        f"The largest item is the {role_of(message)} message {id_of(message)}, "
        f"at {max(costs):,} tokens."
    )


def _advice(draft: Draft) -> str:
    room, budget, estimate = draft.room, draft.metered.budget, draft.estimate
    if room.reserved > room.limits.window // 2:
        return f"Lower {room.reserved_by}, which takes {room.reserved:,} tokens of the window."
    if room.bulk(estimate) > 1:
        limits = room.limits
        sizes = {
            "bytes": (estimate.size, limits.max_bytes),
            "images": (estimate.images, limits.max_images),
            "PDF pages": (estimate.pages, limits.max_pages),
            "documents": (estimate.documents, limits.max_documents),
            "sounds and videos": (estimate.recordings, limits.max_recordings),
        }
        over = (
            f"{held:,} {name} (limit {most:,})"
            for name, (held, most) in sizes.items()
            if most is not None and held > most
        )
        return f"Send less media: it has {' and '.join(over)}."
    setting = "max_prompt" if room.limit == budget.max_prompt else "window"
    shed = "Allow shedding with Budget(steps=...)" if not budget.steps else _PROTECTED
    return (
        f"{shed}, lower {room.reserved_by}, or raise Budget({setting}=...) if the model allows it."
    )


_PROTECTED = (
    "Tools, system messages, the task, the latest user message and pins are never shed: "
    'shorten them, mark retrieved text with documents(), set Budget(oversized="excerpt")'
)
