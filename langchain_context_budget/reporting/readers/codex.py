"""Read a Codex rollout: `~/.codex/sessions/**/rollout-*.jsonl`.

The conversation is its Responses items. Today each is the `payload` of a `response_item` line.
Early rollouts have bare items under a header.
"""

import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from langchain_core.messages import BaseMessage, HumanMessage, SystemMessage

from langchain_context_budget.messages.text import content_text
from langchain_context_budget.reporting.readers.dialects import as_blocks, joined, messages_in
from langchain_context_budget.reporting.readers.saved import (
    Saved,
    Transcript,
    described,
    numbered,
    reading,
)

_LINES = ("session_meta", "response_item", "event_msg", "turn_context", "compacted")
_BOOKKEEPING = (
    *("ghost_snapshot", "compaction", "compaction_summary", "compaction_trigger"),
    *("context_compaction", "configuration_update", "additional_tools", "other"),
)
_INJECTED = re.compile(
    r"\s*(?:# AGENTS\.md instructions|<(?:environment_context|user_instructions|skill|turn_aborted"
    r"|hook_prompt|recommended_plugins|goal_context|codex_internal_context)[ >])"
)
_REPORT = re.compile(r"\s*<(subagent_notification|user_shell_command)>")


@dataclass
class _Rollout:
    """A session so far. `prompts` are the places of the messages that start a turn."""

    ids: set[str] = field(default_factory=set)
    messages: list[BaseMessage] = field(default_factory=list)
    instructions: set[str] = field(default_factory=set)
    prompts: list[int] = field(default_factory=list)

    @property
    def has_begun(self) -> bool:
        """Whether it holds more than instructions."""
        return len(self.messages) > len(self.instructions)

    def add(self, item: dict[str, Any]) -> None:
        if item.get("type") in _BOOKKEEPING:
            return
        if item.get("type") == "agent_message":  # From another agent, in the user's place.
            item = {"role": "user", "name": "agent", "content": item["content"]}
        for message in messages_in(item):
            if message.type in ("human", "system"):
                self._add_input(message)
            else:
                self.messages.append(message)

    def _add_input(self, message: BaseMessage) -> None:
        """Tell the user's own words from what Codex sends in the user's role."""
        own = []
        for block in as_blocks(message.content):
            text = content_text(block)
            if message.type == "system" or _INJECTED.match(text):
                self.instruct(text)
            elif report := _REPORT.match(text):
                self.messages.append(HumanMessage(text, name=report[1]))
            else:
                own.append(block)
        if own:
            self.prompts.append(len(self.messages))
            self.messages.append(HumanMessage(own, name=message.name))

    def instruct(self, text: str) -> None:
        """Add a system message, once: Codex repeats them after each compaction."""
        if text and text not in self.instructions:
            self.instructions.add(text)
            self.messages.append(SystemMessage(text))

    def roll_back(self, turns: int) -> None:
        """Undo the last user messages, and all that followed them."""
        for _ in range(min(turns, len(self.prompts))):
            start = self.prompts.pop()
            self.instructions -= {m.text for m in self.messages[start:] if m.type == "system"}
            del self.messages[start:]


def is_line(value: dict[str, Any]) -> bool:
    """Whether an object is a line that only Codex writes."""
    return (
        (value.get("type") in _LINES and "payload" in value)
        or value.get("record_type") == "state"
        or _is_header(value)
    )


def read(lines: Sequence[Saved]) -> Iterator[Transcript]:
    """Each session's whole conversation: its compactions are ignored, and its rollbacks made."""
    sessions = [_Rollout()]
    for place, line in lines:
        with reading(place):
            match line:
                case {"type": "session_meta", "payload": header}:
                    _start(sessions, header)
                case {"type": "response_item"}:
                    sessions[-1].add(line["payload"])
                case {"type": "inter_agent_communication", "payload": {"content": str(text)}}:
                    sessions[-1].add({"type": "agent_message", "content": text})
                case {"payload": {"type": "thread_rolled_back", "num_turns": turns}}:
                    sessions[-1].roll_back(int(turns))
                case {"type": "compacted", "payload": compacted}:
                    _resume(sessions[-1], place, compacted)
                case {"payload": {"type": kind}} if line.get("type") not in _LINES and (
                    kind in ("message", "reasoning") or kind.endswith(("_call", "_output"))
                ):
                    raise ValueError(f"it holds a {kind!r}, but its type is not 'response_item'")
                case {"type": _, "payload": _} | {"record_type": _}:
                    pass
                case dict() if _is_header(line):
                    _start(sessions, line)
                case {"type": _} | {"role": _}:
                    sessions[-1].add(line)
                case _:
                    raise ValueError(f"it is {described(line)}, not a line of a Codex rollout")
    return (Transcript("", [*joined(session.messages)]) for session in sessions)


def _is_header(value: dict[str, Any]) -> bool:
    return {"id", "timestamp"} <= value.keys() <= {"id", "timestamp", "instructions", "git"}


def _start(sessions: list[_Rollout], header: dict[str, Any]) -> None:
    """Begin a session, unless this header is written again, or is a fork's copy of its parent's."""
    if (name := str(header.get("id"))) in sessions[-1].ids:
        return
    if sessions[-1].has_begun:
        sessions.append(_Rollout())
    sessions[-1].ids.add(name)
    if earlier := header.get("history_base"):
        warnings.warn(
            f"The Codex rollout {name!a} starts midway. Its earlier turns are in the rollout of "
            f"{earlier.get('thread_id')!a}, and are not replayed with it.",
            stacklevel=1,
        )
    # Plain `instructions` are the user's, which the first message repeats.
    base = header.get("base_instructions") or ""
    sessions[-1].instruct(base if isinstance(base, str) else content_text(base["text"] or ""))


def _resume(session: _Rollout, place: str, compacted: dict[str, Any]) -> None:
    """Take a compaction's history only if the file has nothing from before it."""
    if session.has_begun:
        return
    summary = [{"role": "user", "content": compacted.get("message")}]
    for within, item in numbered(place, "item", compacted.get("replacement_history") or summary):
        with reading(within):
            session.add(item)
