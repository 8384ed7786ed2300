"""Say how a tool call ended, without copying the data that it returned."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from langchain_core.messages import BaseMessage

from langchain_context_budget.messages.text import content_text, one_line

_LONGEST_ANSWER = 1_000
_SCANNED = 600
_LAST_LINES = 6
_EDITED = "Note: a human reviewer replaced this tool call before it ran."

_WORD_BREAK = re.compile(r"(?<=[a-z])(?=[A-Z])|[\W_]+")
_REPLY = "input|approval|confirmation|clarification|permission"
_ASKS_A_PERSON = re.compile(
    rf"""
      (?:\w+_)? (?:ask|prompt|confirm_with|check_with) _(?:the_|a_)?
          (?:user|human|person|customer|operator) (?:_\w+)?
    | (?:\w+_)? (?:ask|request) _(?:for_)?
          (?:{_REPLY}|(?:follow_?up|clarifying)_questions?) (?:_tool)?
    | (?:(?:get|request|await|wait_for)_)?
          (?:user_(?:{_REPLY})|human(?:_(?:{_REPLY}|feedback|assistance|help|review|in_the_loop))?)
          (?:_tool)?
    | ask | clarify
    """,
    re.VERBOSE,
)
"""Whole names only: `confirm_booking` and `ask_database` return a program's words."""

_PERSON = r"(?:the\ |a\ )? (?:user|human|reviewer|operator)"
_REFUSED = r"(?:rejected|declined|denied|refused|cancell?ed|(?:did\ )?not\ approved?)"
_THE_CALL = (
    r"(?:(?:the|this)\ )? (?:tool(?:\ (?:call|use|execution))?|call|execution|action|command)"
)
_REJECTED = re.compile(
    rf"""\s* (?:error:\ )? (?:
          {_PERSON}\ (?:has\ )? {_REFUSED} (?: \ {_THE_CALL}\b | \s*(?:[.:,;(]|\Z) )
        | {_PERSON}\ (?:does|did)(?:n.t|\ not)\ want\ to\ proceed
        | (?:{_THE_CALL}\ (?:was\ )?)? {_REFUSED}\ by\ {_PERSON} \s*(?:[.:,;(]|\Z) )""",
    re.IGNORECASE | re.VERBOSE,
)
"""How a harness says that a person stopped the call. `Order cancelled by user` is a tool's data."""

_TEST_COUNT = re.compile(
    r"(?:^|[(\"]|\\n|(?:[,;:.|=]|\b(?i:found|with|and|tests)) +)"
    r"(\d+(?:,\d{3})* (?:tests? )?(?:passed|failed|passing|failing|failures?|errors?))"
    r"(?=\s*(?:$|[,;.|=(\"]|in ))"
)
"""A count stands alone. In `port 80 failed` and `step 3 failed`, the number names something."""

_EXIT_CODE = re.compile(
    r"\b(?:exit(?:ed with)?[ _]?(?:code|status)|return[ _]?code)[\"':=> ]{0,4}"
    r"(-?\d{1,3})\b(?!\.\d)",
    re.IGNORECASE,
)
_MASKS_EXIT_CODE = re.compile(r"(?<!\\)\|| &(?![&\w>])")
"""After `pytest | tail` or `server &`, the exit code is not that of the command."""

_OPENS_WITH_ERROR = re.compile(
    r"""\s*(?: (?:error|fatal|failed|exception)\s*[:!]
             | \{\s*["'](?: error["']:\s*(?:["'][^"']|\{\s*["']|true)
                          | (?:ok|success)["']:\s*false
                          | status["']:\s*["'](?:error|failed|failure)["'] ) )""",
    re.IGNORECASE | re.VERBOSE,
)
_CLOSES_WITH_ERROR = re.compile(
    r"(?:[\w.]*(?:Error|Exception)|error|fatal):|(?:(?:\[INFO\] )?BUILD )?FAIL"
    r"|make(?:\[\d+\])?: \*\*\*|npm (?:ERR!|error)"
)


def is_persons_answer(call: Mapping[str, Any], result: BaseMessage) -> bool:
    """Whether a person wrote this result: in answer to a question, or to reject the call."""
    # `HumanInTheLoopMiddleware` marks what it writes in the place of a tool.
    if result.additional_kwargs.get("lc_source") == "hitl_interrupt_decision":
        return True
    if _has_failed(result):
        text = content_text(result.content)
        return text.startswith(_rejection(call)) or bool(_REJECTED.match(text[:_SCANNED]))
    name = _WORD_BREAK.sub("_", str(call.get("name"))).lower()
    return bool(_ASKS_A_PERSON.fullmatch(name))


def was_edited(result: BaseMessage) -> bool:
    """Whether a person changed the call before it ran, which only its result tells the model."""
    return content_text(result.content).startswith(_EDITED)


def outcome_of(call: Mapping[str, Any], result: BaseMessage) -> str:
    """How a call ended, in one short line, or "" if its result does not say.

    A person's answer is quoted. Of a tool's own output, only test counts and an exit code are.
    """
    text = content_text(result.content)
    if is_persons_answer(call, result):
        return _decision(call, result, text)
    edited = "ran as a person had changed it" if was_edited(result) else ""
    return ", and ".join(filter(None, [edited, _report(call, result, text)]))


def _report(call: Mapping[str, Any], result: BaseMessage, text: str) -> str:
    if _REJECTED.match(text[:_SCANNED]):  # Any page could say so, and so no more is quoted.
        return "reported that a person rejected it"
    masked = "exit code 0" if any(map(_CLOSES_WITH_ERROR.match, _last_lines(text))) else ()
    masked = "exit code" if _MASKS_EXIT_CODE.search(str(call.get("args"))) else masked
    reported = ", ".join(verdict for verdict in _verdicts(text) if not verdict.startswith(masked))
    if _has_failed(result):
        return f"failed, and reported {reported}" if reported else "failed"
    if _OPENS_WITH_ERROR.match(text[:_SCANNED]):
        reported = f"an error, {reported}" if reported else "an error"
    elif not reported and any(map(_CLOSES_WITH_ERROR.match, _last_lines(text)[:1])):
        reported = "an error"
    return f"reported {reported}" if reported else ""


def _has_failed(result: BaseMessage) -> bool:
    return vars(result).get("status") == "error"


def _rejection(call: Mapping[str, Any]) -> str:
    """How `HumanInTheLoopMiddleware` begins a rejection. An exported thread has no other sign."""
    return f"User rejected the tool call for `{call.get('name')}` with "


def _decision(call: Mapping[str, Any], result: BaseMessage, text: str) -> str:
    if not _has_failed(result):
        return f'a person answered "{one_line(text, _LONGEST_ANSWER)}"'
    rejected = "not run: a person rejected it"
    if text.startswith(f"{_rejection(call)}id "):  # They gave no reason.
        return rejected
    if not text.startswith(_rejection(call)):  # Which words are the harness's is not known.
        return f'{rejected}, with the message "{one_line(text, _LONGEST_ANSWER)}"'
    reason = text.removeprefix(f"{_rejection(call)}reason: ")
    return f'{rejected}, saying "{one_line(reason, _LONGEST_ANSWER)}"'


def _verdicts(text: str) -> Iterator[str]:
    """The last test counts and exit code. Some shells put the exit code first instead."""
    lines = _last_lines(text)
    yield from next(filter(None, map(_TEST_COUNT.findall, lines)), [])[:4]
    first = text[:_SCANNED].partition("\n")[0]
    if codes := next(filter(None, map(_EXIT_CODE.findall, [*lines, first])), None):
        yield f"exit code {codes[-1]}"


def _last_lines(text: str) -> list[str]:
    """The last lines that are not blank, last first."""
    end = text[-_SCANNED:]
    if len(end) < len(text):
        end = re.sub(r"\A\S*", "…", end)  # The slice may have cut a number.
    return [line.strip() for line in reversed(end.splitlines()) if line.strip()][:_LAST_LINES]
