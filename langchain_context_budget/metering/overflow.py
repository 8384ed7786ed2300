"""Recognizing a provider's word that a request was too large.

Providers agree on neither status, code nor wording, and gateways rewrap all three. So an error is
read for what it means: something about the input or the window, together with a word of excess,
and nothing about an allowance over time or about the reply's length alone. Only a provider's own
words are read: not the application's exceptions, nor the conversation where an error repeats it.
"""

import json
import re
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from traceback import walk_tb

from langchain_core.exceptions import ContextOverflowError, ModelError, OutputParserException
from langchain_core.messages import AIMessage, BaseMessage
from langgraph.errors import GraphBubbleUp
from pydantic import ValidationError


@dataclass(frozen=True)
class Overflow:
    """What a provider said about a request that it found too large.

    Attributes:
        limit: The token limit that it stated.
        requested: The total that it says was asked for.
        prompt: The prompt's share of that, where it can be told exactly.
        input_only: Whether `limit` caps the input alone, not input plus reply.
        too_many_bytes: Whether the limit is on the request's size or its media, not on tokens.
        media: What it has too many of: "images", "pages", "documents" or "recordings".
        most: The limit that it stated on those.
        large_only: Whether that limit holds only for requests with large images.
    """

    limit: int | None = None
    requested: int | None = None
    prompt: int | None = None
    input_only: bool = False
    too_many_bytes: bool = False
    media: tuple[str, ...] = ()
    most: int | None = None
    large_only: bool = False


_LONGEST_TEXT = 4_000
_SMALLEST_WINDOW = 128
_MOST_CAUSES = 8
_MOST_LARGE_IMAGES = 20
"""Claude takes only images of up to 2,000 pixels in a request that has more than this many."""

_SDKS = ("openai", "anthropic", "google", "botocore", "ollama", "litellm")
# Fields in which an error repeats the conversation, which may be about anything.
_ECHOES = {
    "input",
    "messages",
    "request",
    "instructions",
    "output",
    "failed_generation",
    "headers",
    "ResponseMetadata",
}

_STOP_REASONS = (
    "stop_reason",
    "stopReason",
    "finish_reason",
    "native_finish_reason",
    "incomplete_details",
)

# All patterns read lower-case text in which underscores have become spaces.
_WINDOW = (
    r"context.?(?:length|window|size|limit|overflow)|\bn ctx|(?:model|sequence|seq) len|上下文"
    r"|(?:model's|model|available|max\w*|\dk|token) context|context is (?:full|too)"
)
_WINDOW_EXCEEDED = rf"(?:{_WINDOW}) ?exceeded"
_INPUT = r"prompt|input(?! validation)|messages|message tokens|conversation|history|输入"
_REQUEST = rf"{_INPUT}|request(?! error)"
_REPLY = r"max.?(?:new |completion |output )?tokens|completion\b|output|predict"
_TOKENS = r"tokens|token (?:count|limit|length)"
_EXCESS = (
    r"exceed|overflow|too (?:long|large|big|many)|(?:long|larg|great|bigg)er than|\bfull\b"
    r"|more than|(?:not|n't) fit|must (?:be|have) (?:<|less|fewer|at most)|reduce|shorte[nr]"
    r"|however|reached|beyond|supports only|only supports|超|过长"
)
_LONG_INPUT = (
    rf"(?:{_INPUT})s?(?: length)?(?: is| was| are)? ?(?:too (?:long|large)|过长|超)"
    rf"|(?:{_INPUT})(?: length(?: \S+)? exceed| exceed\w* (?:\w+ ){{0,3}}length| length should)"
    rf"|(?:reduce|shorten) (?:the|your) (?:length of the )?(?:{_INPUT})"
    r"|too many (?:input |prompt |total )?tokens|token limit exceeded"
)
_ALLOWANCE = (
    r"rate.?limit|\bper[ -](?:sec|min|hour|day|week|month)|\b[ior]?[tr]p[md]\b|quota|throttl"
    r"|daily|monthly|credits|billing|balance|please wait|retry after"
)
_ONE_FIELD = r"(?:string|array|name|description) (?:is )?too long|budget tokens"
_BULK = (
    r"(?:request|payload|body|entity)(?: \w+){0,2} (?:too (?:large|big)|larger than)"
    r"|(?:request|payload|body)(?: \w+){0,2} exceed.{0,40}(?:size|bytes|\d ?mb)"
    r"|too many bytes|total (?:\w+ )?size.{0,40}exceed.{0,40}(?:bytes|\d ?[mg]i?b)"
)
_MEDIA = {
    "images": r"image",
    "pages": r"\bpages",
    "documents": r"documents|\bpdfs|(?<!image )(?<!video )(?<!audio )\bfiles",
    "recordings": r"video|audio",
}
_FILES = r"(?:\w+ )?(?:(?:image|video|audio)(?:s|\(s\))|pages|documents|pdfs|files|media)"
_A_FILE = r"(?:image|video|audio|page|document|file)"
_TOO_MUCH_MEDIA = (
    rf"too (?:many|much) {_FILES}|(?:at most|max\w*(?: number)? of|more than) (?:\d+ )?{_FILES}"
    rf"|(?:at most|more than) (?:1|one) {_A_FILE}"
    rf"|(?:number of {_FILES}|{_A_FILE} count).{{0,30}}exceed"
    rf"|\d {_FILES}\W+(?:which exceed|exceed|but .{{0,30}}(?:up to|only|max))"
)
_MOST_MEDIA = re.compile(
    r"(?:>|at most|more than|up to|max\w*|limit)"
    rf"(?:[ :(]+(?:is|of|allowed|number|{_FILES}))*[ :(]*"
    r"(\d{1,5}|one)\b(?![.,]\d| ?(?:[kmg]i?b|bytes|px|pixels|tokens))"
)
_WORD = re.compile(r"[a-z0-9]+|[^\W_]")

_NUMBER = re.compile(r"(?<![\w.\-/\[])(\d{1,3}(?:,\d{3})+|\d{1,10})(?![\w\-]|\.\d)")
# A figure is named by the words straight after it, or else by the last cue before it.
_NAMED_AFTER = re.compile(
    r"(?: tokens)? `?(?:(?:in|of|for|from) (?:the |your )?(?:text |tool |image )?)?"
    rf"(?:(?P<reply>{_REPLY})|(?P<part>{_INPUT}|functions|tools)|(?P<limit>max))"
)
_NAMED_BEFORE = re.compile(
    rf"(?P<other>\bby\b|\bpos\b|code|status|value=)|(?P<reply>{_REPLY})"
    rf"|(?P<limit>max\w* (?:allowed )?(?:{_INPUT})|{_WINDOW}"
    r"|max|limit|allowed|exceed|less than|[<>]|\[\d+,)"
    rf"|(?P<prompt>{_INPUT}|resulted|n keep|keep the first)"
    r"|(?P<total>request|received|\bgot\b|given|total|current)"
)
_SUM = re.compile(r"(\d{1,10}) \+ (\d{1,10}) > (\d{1,10})")


def overflow_in(error: BaseException, sent: Sequence[BaseMessage] = ()) -> Overflow | None:
    """Read an exception, or the one that caused it, for an overflow.

    Args:
        error: What a model call raised.
        sent: The messages of that call. Most clients' errors carry the request themselves.

    Returns:
        What the provider said, or `None` for any other error. Rate limits, caps on the reply
        and limits on one field are other errors, since shedding history does not cure them.
    """
    cause: BaseException | None = error
    for _ in range(_MOST_CAUSES):
        # An interrupt is the application's, and the other two quote the model's own words.
        if cause is None or isinstance(
            cause, GraphBubbleUp | OutputParserException | ValidationError
        ):
            break
        if _is_providers(cause) and (overflow := _read(cause, sent)):
            return overflow
        cause = cause.__cause__
    return None


def overflowed(reply: AIMessage) -> bool:
    """Tell whether a reply's stop reason says that the window was hit, not the reply's own cap."""
    details = reply.response_metadata
    reasons = [details[key] for key in _STOP_REASONS if key in details]
    return _names_window(str(reasons))


@lru_cache(64)
def _names_window(reasons: str) -> bool:
    return re.search(_WINDOW, reasons.lower().replace("_", " ")) is not None


def _is_providers(error: BaseException) -> bool:
    """Whether a model's client raised this, and not middleware, a callback or other code."""
    if isinstance(error, ModelError) or type(error).__module__.partition(".")[0] in _SDKS:
        return True
    modules = [frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__)]
    ours = [
        m
        for m in modules
        if m.startswith(("langchain_core.language_models", "langchain_core.callbacks"))
    ]
    return bool(ours) and ours[-1].startswith("langchain_core.language_models")


def _read(error: BaseException, sent: Sequence[BaseMessage]) -> Overflow | None:
    status = getattr(error, "status_code", None) or getattr(error, "code", None)
    text, typed = _text_of(error), isinstance(error, ContextOverflowError)
    if not typed and not _meaning(text, status):
        return None
    text = _without_echoes(text, " ".join([*(m.text for m in sent), *_request_in(error)]))
    return _meaning(text, status) or (_with_figures(text) if typed else None)


def _meaning(text: str, status: object = None) -> Overflow | None:
    """What the words of an error say was too large, if they do."""
    stated = _with_figures(text)

    def says(pattern: str) -> bool:
        return re.search(pattern, text) is not None

    only_the_reply = says(_REPLY) and not says(_INPUT) and not says(_WINDOW_EXCEEDED)
    if says(_ALLOWANCE) or only_the_reply:
        return None
    is_over = says(_EXCESS) or bool(stated.limit and stated.requested)
    if says(_WINDOW) and is_over:
        return stated
    # Gateways pass overflows on under any status, but these need the window named to count.
    if status in (401, 402, 403, 429) or says(_ONE_FIELD):
        return None
    if says("many.image request"):
        return Overflow(
            too_many_bytes=True, media=("images",), most=_MOST_LARGE_IMAGES, large_only=True
        )
    if says(_TOO_MUCH_MEDIA):
        media = tuple(kind for kind, pattern in _MEDIA.items() if says(pattern))
        most = int(found[1].replace("one", "1")) if (found := _MOST_MEDIA.search(text)) else None
        return Overflow(too_many_bytes=True, media=media or tuple(_MEDIA), most=most)
    if says(_LONG_INPUT) or (says(_TOKENS) and says(_REQUEST) and is_over):
        return stated
    return Overflow(too_many_bytes=True) if status == 413 or says(_BULK) else None


def _without_echoes(text: str, request: str) -> str:
    """Take out each run of the request's own words that would pass for an overflow or a limit."""
    said = f" {' '.join(_WORD.findall(request.lower()))} "
    figure = _with_figures(text).requested
    if figure and f" {figure} " not in said and f" {figure:,} ".replace(",", " ") not in said:
        return text  # The provider has measured the request, whatever errors that quotes.
    words, echoed = [*_WORD.finditer(text)], set[int]()
    for at in range(len(words) - 2):
        if f" {' '.join(word[0] for word in words[at : at + 3])} " in said:
            echoed.update(range(at, at + 3))
    for is_echo, group in groupby(range(len(words)), echoed.__contains__):
        places = [*group]
        start, end = words[places[0]].start(), words[places[-1]].end()
        if is_echo and (_meaning(run := text[start:end]) or _with_figures(run).limit):
            text = text[:start] + " " * len(run) + text[end:]
    return text


def _request_in(error: BaseException) -> Iterator[str]:
    """The strings in the body of the request that an HTTP client's error is about."""
    with suppress(AttributeError, KeyError, RuntimeError, TypeError, ValueError):  # It kept none.
        request = getattr(error, "request", None) or vars(error)["response"].request
        yield from _statements(json.loads(request.content), skipped=())


def _text_of(error: BaseException) -> str:
    """Give the provider's words, from the parsed body where the client kept one."""
    bodies = [getattr(error, name, None) for name in ("body", "details", "response")]
    body = next((b for b in (*bodies, *error.args) if isinstance(b, Mapping | list) and b), None)
    text = "\n".join(dict.fromkeys(_statements(body))) or str(error)
    return re.sub(r"https?://\S+", "", text[:_LONGEST_TEXT]).lower().replace("_", " ")


def _statements(body: object, key: str = "", skipped: Container[str] = _ECHOES) -> Iterator[str]:
    if isinstance(body, Mapping):
        for name, value in body.items():
            if name not in skipped:
                yield from _statements(value, str(name), skipped)
    elif isinstance(body, list):
        for value in body:
            yield from _statements(value, key, skipped)
    elif isinstance(body, str):
        yield body
    elif isinstance(body, int) and re.search("token|ctx|context|limit", key):
        yield f"{key}: {body}"


def _figures(text: str) -> dict[str, list[int]]:
    """Sort the numbers in a message into limit, total, reply, prompt and parts of the prompt."""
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
        found.setdefault(kind or "other", []).append(int(number[1].replace(",", "")))
        start = number.end()
    return found


def _with_figures(text: str) -> Overflow:
    figures = _figures(text)
    limit = next(iter(figures.get("limit", [])), None)
    reply = max(figures.get("reply", []), default=None)
    prompt = max([sum(set(figures.get("part", []))), *figures.get("prompt", [])]) or None
    requested = max([(prompt or 0) + (reply or 0), *figures.get("total", [])]) or None
    if limit is not None and not _SMALLEST_WINDOW <= limit <= (requested or limit):
        limit = None
    input_only = limit is not None and reply is None and _caps_input(text, limit)
    if input_only and prompt is None:
        prompt = requested
    if "at least" in text:
        prompt = None  # The server stopped counting once it was over.
    return Overflow(limit, requested, prompt, input_only)


def _caps_input(text: str, limit: int) -> bool:
    if "parameter=input tokens" in text:
        return True  # vLLM says "context length", but has taken the reply's cap off it.
    statement = next(line for line in text.replace(",", "").split("\n") if str(limit) in line)
    before = statement.partition(str(limit))[0]
    return not re.search(_WINDOW, statement) and not re.search(_REPLY, before)
