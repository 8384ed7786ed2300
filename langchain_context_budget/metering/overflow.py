"""Recognizing a provider's word that a request was too large.

Providers agree on neither status, code nor wording, and gateways rewrap all three. So an error is
read for what it means: something about the input or the window, together with a word of excess,
and nothing about an allowance over time or about the reply's length alone.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from langchain_core.exceptions import ContextOverflowError, OutputParserException
from langchain_core.messages import AIMessage
from pydantic import ValidationError


@dataclass(frozen=True)
class Overflow:
    """What a provider said about a request that it found too large.

    Attributes:
        limit: The token limit that it stated.
        requested: The total that it says was asked for.
        prompt: The prompt's share of that, where it can be told exactly.
        input_only: Whether `limit` caps the input alone, not input plus reply.
        too_many_bytes: Whether the limit is on the request's size or its images, not on tokens.
    """

    limit: int | None = None
    requested: int | None = None
    prompt: int | None = None
    input_only: bool = False
    too_many_bytes: bool = False


_LONGEST_TEXT = 4_000
_SMALLEST_WINDOW = 128
# Fields in which an error repeats the conversation, which may be about anything.
_ECHOES = {"input", "messages", "request", "instructions", "output", "failed_generation", "headers"}

# All patterns read lower-case text in which underscores have become spaces.
_WINDOW = (
    r"context.?(?:length|window|size|limit)|\bn ctx|(?:model|sequence|seq) len|上下文"
    r"|(?:model's|available|max\w*) context|context (?:overflow|is full)"
)
_INPUT = r"prompt|input(?! validation)|messages|conversation|history|输入"
_REPLY = r"max.?(?:new |completion |output )?tokens|completion|output|predict"
_EXCESS = (
    r"exceed|overflow|too (?:long|large|big|many)|(?:long|larg|great|bigg)er than|\bfull\b"
    r"|more than|(?:not|n't) fit|must (?:be|have) (?:<|less|fewer|at most)|reduce|shorte[nr]"
    r"|however|reached|beyond|over the|超|过长"
)
_ALLOWANCE = (
    r"rate.?limit|\bper[ -](?:sec|min|hour|day|week|month)|\b[tr]p[md]\b|quota|throttl|credits"
    r"|billing|please wait|retry after"
)
_WORDY_INPUT = (
    rf"(?:{_INPUT})(?: length| size)?(?: is| was| are)? (?:too (?:long|large)|exceed|过长|超)"
    r"|too many (?:\w+ )?tokens"
)
_BULK = (
    r"(?:request|payload|body|entity)(?: \w+){0,2} (?:too (?:large|big)|exceed)"
    r"|too (?:many|much) (?:\w+ )?(?:images|media|documents|bytes)"
    r"|(?:at most|max\w*(?: number)? of|more than) (?:\d+ )?image"
)

_NUMBER = re.compile(r"(?<![\w.\-/\[])(\d{1,3}(?:,\d{3})+|\d{1,10})(?![\w\-]|\.\d)")
# A figure is named by the words straight after it, or else by the last cue before it.
_NAMED_AFTER = re.compile(
    r"(?: tokens)? `?(?:(?:in|of|for|from) (?:the |your )?(?:text |tool |image )?)?"
    rf"(?:(?P<reply>{_REPLY})|(?P<prompt>{_INPUT}|functions|tools)|(?P<limit>max))"
)
_NAMED_BEFORE = re.compile(
    rf"(?P<other>\bby\b|\bpos\b|code|status|value=)|(?P<reply>{_REPLY})(?=\W*$)"
    rf"|(?P<limit>max\w* (?:{_INPUT})|{_WINDOW}|max|limit|allowed|exceed|less than|[<>])"
    rf"|(?P<prompt>{_INPUT}|resulted|n keep|keep the first)"
    r"|(?P<total>request|received|\bgot\b|given|total|current)"
)
_SUM = re.compile(r"(\d{1,10}) \+ (\d{1,10}) > (\d{1,10})")


def overflow_in(error: BaseException) -> Overflow | None:
    """Read an exception for an overflow.

    Returns:
        What the provider said, or `None` for any other error. Rate limits, caps on the reply
        and limits on one field are other errors, since shedding history does not cure them.
    """
    if isinstance(error, OutputParserException | ValidationError):
        return None  # These quote the model's own words.
    text = _text_of(error)
    status = getattr(error, "status_code", None) or getattr(error, "code", None)

    def says(pattern: str) -> bool:
        return re.search(pattern, text) is not None

    if says(_ALLOWANCE) or (says(_REPLY) and not says(_INPUT) and not _counts_both(text)):
        return None
    if says(_WINDOW) and says(_EXCESS):
        return _with_figures(text)
    if status in (401, 402, 403, 429):
        return None
    if not says("token") and (status == 413 or says(_BULK)) and not says(_WORDY_INPUT):
        return Overflow(too_many_bytes=True)
    if (
        says(_WORDY_INPUT)
        or (says(r"tokens|token (?:count|limit)") and says(f"{_INPUT}|request") and says(_EXCESS))
        or isinstance(error, ContextOverflowError)
    ):
        return _with_figures(text)
    return overflow_in(error.__cause__) if error.__cause__ else None


def overflowed(reply: AIMessage) -> bool:
    """Tell whether a reply's stop reason says that the window was hit, not the reply's own cap."""
    details = reply.response_metadata
    reasons = [details.get(key) for key in ("stop_reason", "stopReason", "finish_reason")]
    reasons += [details.get("native_finish_reason"), details.get("incomplete_details")]
    return re.search(_WINDOW, str(reasons).lower().replace("_", " ")) is not None


def _counts_both(text: str) -> bool:
    """Tell whether a message that mentions the reply's cap is about more than that cap."""
    return re.search(r"context.?(?:length|window|size|limit) ?exceeded", text) is not None


def _text_of(error: BaseException) -> str:
    """Give the provider's words, from the parsed body where the client kept one."""
    bodies = [getattr(error, name, None) for name in ("body", "details", "response")]
    body = next((b for b in (*bodies, *error.args) if b and isinstance(b, Mapping | list)), None)
    text = "\n".join(dict.fromkeys(_statements(body))) if body else str(error)
    return re.sub(r"https?://\S+", "", text[:_LONGEST_TEXT]).lower().replace("_", " ")


def _statements(body: object, key: str = "") -> Iterator[str]:
    if isinstance(body, Mapping):
        for name, value in body.items():
            if name not in _ECHOES and name != "ResponseMetadata":
                yield from _statements(value, str(name))
    elif isinstance(body, list):
        for value in body:
            yield from _statements(value, key)
    elif isinstance(body, str):
        yield body
    elif isinstance(body, int) and re.search("token|ctx|context|limit", key):
        yield f"{key}: {body}"


def _figures(text: str) -> dict[str, list[int]]:
    """Sort the numbers in a message into limit, total, prompt and reply."""
    if added := _SUM.search(text):
        prompt, reply, limit = map(int, added.groups())
        return {"prompt": [prompt], "reply": [reply], "limit": [limit]}
    found: dict[str, list[int]] = {}
    start = 0
    for number in _NUMBER.finditer(text):
        cues = list(_NAMED_BEFORE.finditer(text[start : number.start()].rpartition("\n")[2]))
        before = cues[-1].lastgroup if cues else None
        after = _NAMED_AFTER.match(text, number.end())
        # "A maximum of 8000 input tokens" is a limit, whatever follows the number.
        is_limit = before == "limit" and "limit" not in found
        kind = after.lastgroup if after and not is_limit else before
        if kind == "prompt" and after and after.lastgroup == "prompt":
            kind = "part"
        found.setdefault(kind or "other", []).append(int(number[1].replace(",", "")))
        start = number.end()
    return found


def _with_figures(text: str) -> Overflow:
    figures = _figures(text)
    limit = next(iter(figures.get("limit", [])), None)
    reply = max(figures.get("reply", []), default=None)
    prompt = max([sum(set(figures.get("part", []))), *figures.get("prompt", [])]) or None
    requested = max([(prompt or 0) + (reply or 0), *figures.get("total", [])]) or None
    input_only = (
        limit is not None
        and reply is None
        and not re.search(_REPLY, text.partition(str(limit))[0])
        # vLLM calls it the context length, but has already taken the reply's cap off it.
        and (not re.search(_WINDOW, text) or "parameter=input tokens" in text)
    )
    if input_only and prompt is None:
        prompt = requested
    if "at least" in text:
        prompt = None  # The server stopped counting once it was over.
    if limit is not None and (limit < _SMALLEST_WINDOW or limit > (requested or limit)):
        limit = None
    return Overflow(limit, requested, prompt, input_only and limit is not None)
