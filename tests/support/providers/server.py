"""What the four APIs share: the socket, the script, the record and admission."""

import json
import re
import threading
from collections import deque
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.providers.rules import (
    Rejected,
    check_calls_are_answered,
    check_shape,
    require,
    tokens_in,
    tokens_of_message,
    tokens_of_schema,
)


@dataclass(frozen=True)
class Reply:
    """What the model says next."""

    text: str = ""
    calls: list | tuple = ()  # (name, arguments)
    thinking: str = ""
    compaction: str = ""  # The provider's own summary of all that came before.
    stop: str | None = None  # In the provider's own words.
    input_tokens: int | None = None  # To report in place of the true count.

    @property
    def pieces(self):
        return re.findall(r"\s*\S+", self.text)

    @property
    def output_tokens(self):
        calls = sum(tokens_in(json.dumps(call)) for call in self.calls)
        return tokens_in(self.text) + tokens_in(self.thinking) + calls


@dataclass(frozen=True)
class Failure:
    """An error reply. With status 200 it arrives in a stream, once `after` has been said."""

    status: int
    body: object
    after: str = ""
    headers: dict = field(default_factory=dict)


@dataclass
class Request:
    """One request, as it came and as the server understood it."""

    number: int
    path: str
    body: dict
    size: int
    messages: list = field(default_factory=list)
    tokens: int = 0
    rejection: str | None = None

    @property
    def text(self):
        return "\n".join(message.text for message in self.messages)

    @property
    def images(self):
        return sum(message.images for message in self.messages)

    @property
    def streams(self):
        return bool(self.body.get("stream")) or "streamGenerateContent" in self.path


class Provider:
    """A provider on a free loopback port. Subclasses speak one API each.

    Args:
        window: Tokens for the prompt and the reply's cap together.
        ratio: This provider's tokens for each of o200k's.
        strict: Whether to insist on the shape that the strictest chat templates want.
        listed: Whether `/v1/models` gives the window, as on vLLM.
        max_bytes: The largest body.
        max_images: The most images in a request.
    """

    name = ""
    ratio = 1.0
    image_tokens = 85
    named_events = False

    def __init__(
        self,
        window=128_000,
        *,
        ratio=None,
        strict=True,
        listed=False,
        max_bytes=32_000_000,
        max_images=100,
    ):
        self.window, self.ratio, self.strict = window, ratio or self.ratio, strict
        self.max_bytes, self.max_images = max_bytes, max_images
        self.answer = lambda request: Reply("Noted, and carrying on.")
        self.requests = []
        self.pages = {}  # Path: the JSON or `Failure` that it serves, outside the chat API.
        self.visits = []  # (path, headers) of each request outside the chat API.
        if listed:
            self.pages["/v1/models"] = {"data": [{"id": self.name, "max_model_len": window}]}
        self._script = deque()
        self._lock = threading.Lock()
        self._http = _Server(("127.0.0.1", 0), _Handler)
        self._http.provider = self
        self.url = f"http://127.0.0.1:{self._http.server_port}"

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exc_info):
        self._http.shutdown()
        self._http.server_close()

    def script(self, *replies):
        """Queue replies, or failures, for the next requests that are admitted."""
        self._script.extend(Reply(reply) if isinstance(reply, str) else reply for reply in replies)

    @property
    def bodies(self):
        return [request.body for request in self.requests]

    @property
    def rejections(self):
        return [request.rejection for request in self.requests if request.rejection]

    def respond(self, path, raw):
        """Give a `Failure`, a JSON body, or a list of events."""
        with self._lock:
            request = Request(len(self.requests), path, json.loads(raw), len(raw))
            self.requests.append(request)
        try:
            refusal = self._admit(request)
        except Rejected as complaint:
            refusal = Failure(400, self.error(str(complaint)))
        if refusal:
            request.rejection = json.dumps(refusal.body)
            return refusal
        reply = self._script.popleft() if self._script else self.answer(request)
        if isinstance(reply, Reply):
            return (
                list(self.events(request, reply)) if request.streams else self.whole(request, reply)
            )
        if reply.status != 200 or not request.streams:
            return reply
        return [*self._events_until(request, reply.after), reply.body]

    def _admit(self, request):
        if request.size > self.max_bytes:
            return Failure(413, self.error("Request body is larger than this API accepts."))
        request.messages = self.read(request)
        check_calls_are_answered(request.messages)
        if self.strict:
            check_shape(request.messages)
        images = request.images
        require(images <= self.max_images, f"Too many images: {images} > {self.max_images}")
        words = sum(map(tokens_of_message, request.messages))
        words += tokens_of_schema(request.body.get("tools"))
        request.tokens = round(words * self.ratio) + images * self.image_tokens + 2
        cap = self.reply_cap(request.body) or 0
        if request.tokens + cap > self.window:
            return Failure(400, self.overflow(request.tokens, cap))
        return None

    def _events_until(self, request, said):
        reply = Reply(said or "unsaid")
        for event in self.events(request, reply):
            is_last = json.dumps(reply.pieces[-1]) in json.dumps(event)
            if said or not is_last:
                yield event
            if is_last:
                return


class _Server(ThreadingHTTPServer):
    request_queue_size = 128
    block_on_close = False


class _Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def do_GET(self):
        provider = self.server.provider
        provider.visits.append((self.path, self.headers))
        self._send(provider.pages.get(self.path, Failure(404, {"error": "Not found."})))

    def do_POST(self):
        raw = self.rfile.read(int(self.headers["Content-Length"]))
        if self.path in self.server.provider.pages:
            self.do_GET()
        else:
            self._send(self.server.provider.respond(self.path, raw))

    def _send(self, outcome):
        status, headers = 200, {"Content-Type": "application/json"}
        if isinstance(outcome, Failure):
            status, headers = outcome.status, headers | outcome.headers
            text = outcome.body
            text = text if isinstance(text, str | bytes) else json.dumps(text)
        elif isinstance(outcome, list):
            headers["Content-Type"] = "text/event-stream"
            text = "".join(map(self._event, outcome))
        else:
            text = json.dumps(outcome)
        payload = text if isinstance(text, bytes) else text.encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(payload)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(payload)

    def _event(self, data):
        name = f"event: {data.get('type', 'error')}\n" if self.server.provider.named_events else ""
        return f"{name}data: {data if isinstance(data, str) else json.dumps(data)}\n\n"

    def log_message(self, *args):
        pass
