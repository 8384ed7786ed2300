"""The model calls of a recorded conversation."""

from collections.abc import Sequence

from langchain_core.messages import BaseMessage

from langchain_context_budget.messages.turns import role_of


def with_usage(reply: BaseMessage, prompt: int, output: int) -> BaseMessage:
    """A recorded reply, with the usage that a provider which counts as we do would report.

    Without it every call would carry the wide margin of a first one.
    """
    usage = {"input_tokens": prompt, "output_tokens": output, "total_tokens": prompt + output}
    return reply.model_copy(update={"usage_metadata": usage})


def call_points(messages: Sequence[BaseMessage]) -> set[int]:
    """Where the model was called: before each reply but a greeting, and at an unanswered end."""
    roles = [*map(role_of, messages), "assistant"]
    first = next((at for at, role in enumerate(roles) if role in ("user", "tool")), len(roles))
    return {at for at in range(first + 1, len(roles)) if roles[at] == "assistant" != roles[at - 1]}
