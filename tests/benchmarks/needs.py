"""The exact values that a recorded tool call needed. Independent of the package's own index."""

import re

_ESCAPE = re.compile(r"\\[A-Za-z]")
_RUN = re.compile(r"(?:[A-Za-z0-9_@./-]|:(?=//|\d))+")
_PART = re.compile(r"[A-Za-z0-9_]+")
_EXACT = re.compile(
    r"""
      [A-Za-z].*\d | \d.*[A-Za-z]  # an id
    | \d{5} | \d[.:-]\d            # a long number, an amount, a date
    | \w[/.@]\w                    # a path, a dotted name, an address
    | _ | [a-z][A-Z] | ^[A-Z]{5,}$ # a symbol, a code
    """,
    re.VERBOSE,
)


def _leaves(value):
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
    else:
        yield str(value)


def _arguments(message):
    return [*_leaves([call["args"] for call in message.tool_calls])] if message.type == "ai" else []


def text_of(messages):
    """All that a model could copy a value from."""
    return "\n".join(text for m in messages for text in (m.text, *_arguments(m)))


def _joins(character):
    return character.isascii() and (character.isalnum() or character == "_")


def holds(text, value):
    """Whether the value is in the text, other than as a piece of a longer word."""
    at = -1
    while (at := text.find(value, at + 1)) >= 0:
        before, end = text[max(at - 2, 0) : at], at + len(value)
        starts = before in (r"\n", r"\t") or not (_joins(value[0]) and _joins(before[-1:]))
        if starts and not _joins(text[end : end + 1]):
            return True
    return False


def needed(reply, earlier, given):
    """The values in a reply's tool calls that are in `earlier`, and not in `given`.

    A compound that is new as a whole, such as a path, needs those of its parts that are not.
    """

    def known(value):
        return len(value) >= 4 and _EXACT.search(value) and holds(earlier, value)

    arguments = _ESCAPE.sub(" ", "\n".join(_arguments(reply)))
    runs = {run.strip("./:@-") for run in _RUN.findall(arguments)}
    values = {
        v for run in runs for v in ([run] if known(run) else filter(known, _PART.findall(run)))
    }
    return sorted(value for value in values if not holds(given, value))


def needs_of(conversation):
    """The values needed by the reply at each position."""
    given = f"{text_of(conversation.system)}\n{conversation.tools}"
    needs, earlier = {}, ""
    for at, message in enumerate(conversation.messages):
        needs[at] = needed(message, earlier, given)
        earlier += f"{text_of([message])}\n"
    return needs


def last_seen(conversation, at, value):
    """Where a value last appeared ahead of a position, and the words around it."""
    for back, message in enumerate(reversed(conversation.messages[:at]), 1):
        if holds(text := text_of([message]), value):
            start = text.find(value)
            around = text[max(start - 30, 0) : start + len(value) + 30]
            return f"{message.type}, {back} messages back: {around!a}"
    raise LookupError(value)
