"""Keep a loopback provider's own count of what it has served."""

import threading

from tests.support.providers import Reply

NOTES = "<notes>\n- The parcel left the north depot.\n</notes><rules></rules>"


def is_for_summarizer(request):
    return "<notes>" in request.messages[-1].text or "search" in request.messages[-1].text.lower()


class Till:
    """Answers for a server, and sums each reply's tokens, and their price as gpt-4.1's."""

    def __init__(self, server, answer=lambda request: Reply("Noted, and carrying on.")):
        self.tokens, self.dollars, self.summaries = 0, 0.0, 0
        self.answer, self._lock = answer, threading.Lock()
        self.notes = lambda: NOTES
        server.answer = self._serve

    def _serve(self, request):
        summary = is_for_summarizer(request)
        reply = Reply(self.notes()) if summary else self.answer(request)
        if isinstance(reply, Reply):
            with self._lock:
                self.tokens += request.tokens + reply.output_tokens
                self.dollars += (2 * request.tokens + 8 * reply.output_tokens) / 1e6
                self.summaries += summary
        return reply
