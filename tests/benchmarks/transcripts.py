"""Recorded conversations, cut into the calls that their agents made."""

import gzip
import json
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property

from langchain_core.messages import convert_to_messages

from tests.benchmarks.provider import REPLY, prompt_tokens

HALVES = ("tune", "report")


@dataclass(frozen=True)
class Conversation:
    """One transcript. `messages` leaves out the system prompt, and ends with a reply."""

    id: str
    source: str
    kind: str
    tools: list
    system: list
    messages: list

    @classmethod
    def of(cls, row):
        messages = convert_to_messages(row["messages"])
        for at, message in enumerate(messages):
            message.id = f"m{at}"
        while messages[-1].type != "ai":
            messages.pop()
        system = messages[:1] if messages[0].type == "system" else []
        tools = row.get("tools") or []
        return cls(row["id"], row["source"], row["kind"], tools, system, messages[len(system) :])

    @cached_property
    def task(self):
        return next(m for m in self.messages if m.type == "human")

    @cached_property
    def calls(self):
        """The position of each reply. A greeting ahead of the task is history, not a call."""
        first = self.messages.index(self.task)
        return [at for at, m in enumerate(self.messages) if m.type == "ai" and at > first]

    def latest(self, at):
        """The latest user message ahead of a position."""
        return next(m for m in reversed(self.messages[:at]) if m.type == "human")

    def size(self, messages=()):
        """The provider's count of a request for these messages."""
        return prompt_tokens([*self.system, *messages], self.tools)

    def window(self, name):
        """A fixed window such as `16k`, or for `quarter` one that follows the conversation."""
        if name != "quarter":
            return int(name.removesuffix("k")) * 1000
        fixed = self.size([self.task])
        return fixed + REPLY + max(3000, (self.size(self.messages) - fixed) // 4)

    def protected_fits(self, window):
        later = [m for m in self.messages if m.type == "human"][1:]
        largest = max((self.size([self.task, m]) for m in later), default=self.size([self.task]))
        return largest + REPLY <= window


def load(folder):
    """Every conversation in a folder's `*.jsonl.gz` files."""
    paths = sorted(folder.glob("*.jsonl.gz"))
    if not paths:
        raise SystemExit(f"There are no *.jsonl.gz files in {folder}.")
    lines = (line for path in paths for line in gzip.decompress(path.read_bytes()).splitlines())
    return [Conversation.of(json.loads(line)) for line in lines]


def halves(conversations):
    """The half of each source. Largest first, each joins the half with less of its kinds."""
    kinds = defaultdict(Counter)
    for conversation in conversations:
        kinds[conversation.source][conversation.kind] += 1
    held, chosen = {half: Counter() for half in HALVES}, {}
    for source, own in sorted(kinds.items(), key=lambda item: (-item[1].total(), item[0])):
        loads = {half: (sum(n[kind] for kind in own), n.total()) for half, n in held.items()}
        chosen[source] = min(loads, key=loads.get)
        held[chosen[source]] += own
    return chosen
