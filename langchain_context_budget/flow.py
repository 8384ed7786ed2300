"""Write logic once, and run it in sync or async code.

A `Flow` is a generator that yields whatever it must wait for, as an `Io`, and is sent the result
or thrown the error. The two drivers here are the only place where sync and async differ.
"""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Coroutine, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing, suppress
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from typing import Any, cast


@dataclass(frozen=True)
class Io:
    """One wait, in both of its forms."""

    run: Callable[[], Any]
    arun: Callable[[], Awaitable[Any]]


type Flow[T] = Generator[Io, Any, T]

HEAVY = Io(lambda: None, lambda: asyncio.sleep(0))
"""Yielded ahead of work that must not hold up an event loop."""


def io(
    run: Callable[..., Any], arun: Callable[..., Awaitable[Any]], /, *args: Any, **kwargs: Any
) -> Io:
    """The `Io` that calls one of two twin functions with the same arguments."""
    return Io(partial(run, *args, **kwargs), partial(arun, *args, **kwargs))


def blocking[T](function: Callable[..., Coroutine[Any, Any, T]]) -> Callable[..., T]:
    """The sync twin of an async function. It uses a thread, as this one may have a loop running."""

    def call(argument: Any) -> T:
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(asyncio.run, function(argument)).result()

    return call


def in_thread[T](function: Callable[[], T]) -> Future[T]:
    """Call a function in a thread of its own, which never holds the process open."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(
        target=copy_context().run, args=[work], name="context-budget", daemon=True
    ).start()
    return future


def threaded(function: Callable[[], Any]) -> Io:
    """The `Io` of a sync function, which async code runs in a thread of its own."""
    return Io(function, lambda: asyncio.wrap_future(in_thread(function)))


def within(seconds: float, call: Io) -> Io:
    """The same wait, which raises `TimeoutError` after this long. A sync call is left running."""
    return Io(
        lambda: in_thread(call.run).result(seconds), lambda: asyncio.wait_for(call.arun(), seconds)
    )


def together[T](flows: Sequence[Flow[T]], at_once: int) -> Flow[list[T]]:
    """Run flows side by side, and give their results in order."""
    if len(flows) <= 1:
        return [(yield from flows[0])] if flows else []
    results: dict[int, T] = {}
    waiting = iter([*enumerate(flows)])  # Shared: each worker takes the next that is left.

    def worker() -> Flow[None]:
        for at, flow in waiting:
            results[at] = yield from flow

    workers = [worker() for _ in flows[:at_once]]
    yield Io(
        lambda: [done.result() for done in [in_thread(partial(drive, w)) for w in workers]],
        lambda: asyncio.gather(*map(adrive, workers)),
    )
    return [results[at] for at in range(len(flows))]


def start[T](flow: Flow[T], seconds: float | None) -> Io:
    """Start a flow, and wait for it up to this long. Gives its future, which may not be done.

    It goes on after the wait, unless the caller was cancelled.
    """

    def run() -> Future[T]:
        wait([future := in_thread(partial(drive, flow))], seconds)
        return future

    async def arun() -> asyncio.Task[T]:
        _tasks.add(task := asyncio.create_task(adrive(flow)))
        task.add_done_callback(_tasks.discard)
        try:
            await asyncio.wait([task], timeout=seconds)
        except asyncio.CancelledError:
            task.cancel()
            raise
        return task

    return Io(run, arun)


_tasks: set[asyncio.Task[Any]] = set()
"""An event loop holds its tasks only weakly."""


def until(future: Future[Any], seconds: float) -> Io:
    """Wait for a future up to this long, without cancelling it."""
    return Io(
        partial(wait, [future], seconds),
        lambda: asyncio.wait([asyncio.wrap_future(future)], timeout=seconds),
    )


def drive[T](flow: Flow[T]) -> T:
    """Run a flow in this thread."""
    with closing(flow):
        resume = partial(flow.send, None)
        while isinstance(step := _advance(resume), Io):
            try:
                resume = partial(flow.send, step.run())
            except Exception as error:
                resume = partial(flow.throw, error)
        return cast(T, step)


async def adrive[T](flow: Flow[T], *, light: bool = False) -> T:
    """Run a flow's waits on the event loop, and its counting and hashing off it.

    Args:
        flow: The flow.
        light: It has less work to do than a trip to a thread costs, unless it yields `HEAVY`.
    """
    try:
        resume = partial(flow.send, None)
        while isinstance(
            step := _advance(resume) if light else await asyncio.to_thread(_advance, resume), Io
        ):
            light &= step is not HEAVY
            try:
                resume = partial(flow.send, await step.arun())
            except Exception as error:
                resume = partial(flow.throw, error)
        return cast(T, step)
    finally:
        with suppress(ValueError):  # Cancelled in mid-step: it closes when its thread lets go.
            flow.close()


def _advance(resume: Callable[[], Io]) -> Any:
    try:
        return resume()
    except StopIteration as done:
        return done.value
