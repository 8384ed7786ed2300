"""Make a quiz's model calls side by side, and stop them cleanly."""

import re
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from contextvars import copy_context
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import LanguageModelInput
from tqdm import tqdm

from langchain_context_budget.metering.bindings import Unwrapped
from langchain_context_budget.reporting.quizzing.scores import PlannedCalls

_ABOUT_TOOLS = ("tools", "tool_choice", "parallel_tool_calls")
_THINKING_ALOUD = re.compile(r"\A\s*<think>.*?(?:</think>|\Z)", re.DOTALL)


class Workers(BaseCallbackHandler):
    """Runs work side by side, and counts its model calls on a progress bar."""

    def __init__(self, workers: int) -> None:
        self._pool = ThreadPoolExecutor(workers)
        self._stopped = threading.Event()
        self._counting = threading.Lock()
        self._bar = tqdm(disable=True)

    @contextmanager
    def running(self, planned: PlannedCalls, progress: bool) -> Iterator[None]:
        """On an error or an interrupt, calls in flight finish and are saved, and no more start."""
        if progress:
            print(planned, file=sys.stderr, flush=True)
        self._bar = tqdm(total=planned.total, unit=" calls", leave=False, disable=not progress)
        try:
            yield
        finally:
            self._stopped.set()
            self._bar.close()
            self._pool.shutdown(cancel_futures=True)

    def each[T, R](self, stage: str, work: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """The result for each item, in order. The first error ends it."""
        self._bar.set_description(stage)
        futures = [self._pool.submit(copy_context().run, work, item) for item in items]
        for future in as_completed(futures):
            future.result()
        return [future.result() for future in futures]

    def check(self) -> None:
        """Raise if the quiz has been stopped."""
        if self._stopped.is_set():
            raise CancelledError

    def ask(self, model: Unwrapped, request: LanguageModelInput) -> str:
        """The text of a model's reply. It is given no tools."""
        self.check()
        kwargs = {name: value for name, value in model.kwargs.items() if name not in _ABOUT_TOOLS}
        reply = model.llm.invoke(request, {"callbacks": [self]}, **kwargs)
        return _THINKING_ALOUD.sub("", reply.text).strip()

    def on_llm_end(self, *args: Any, **kwargs: Any) -> None:
        with self._counting:
            self._bar.update()
