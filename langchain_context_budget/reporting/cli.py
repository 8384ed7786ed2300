"""The `context-budget` command."""

import argparse
import io
import json
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from langchain_core.language_models import BaseChatModel
from langsmith import tracing_context
from pydantic import SecretStr
lazy from langchain_openai import ChatOpenAI
lazy from openai import OpenAI, OpenAIError

from langchain_context_budget.budget import Budget
from langchain_context_budget.digest.summarizer import EXTRACTIVE, SummarizerLike
from langchain_context_budget.messages.text import one_line
from langchain_context_budget.reporting import demo
from langchain_context_budget.reporting.arguments import model_named
from langchain_context_budget.reporting.plain import inline, printable
from langchain_context_budget.reporting.replay import DEFAULT_MODEL, replay
from langchain_context_budget.reporting.transcripts import (
    Transcript,
    TranscriptError,
    read_transcripts,
)

_NAME = "context-budget"
_INTERRUPTED, _PIPE_CLOSED = 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and give its exit status."""
    args = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Not every console takes all of Unicode.
    try:
        # LANGSMITH_TRACING, set for some other project, would upload the conversations.
        with tracing_context(enabled=False):
            status: int = args.run(args)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes at exit.
        return _PIPE_CLOSED
    except KeyboardInterrupt:
        return _INTERRUPTED
    except Exception as error:  # Each provider's client raises classes of its own.
        plain = isinstance(error, ValueError | OSError | ImportError)
        _complain(one_line(f"{error}" if plain else f"{type(error).__name__}: {error}", 600))
        return 1
    return status


def _demo(args: argparse.Namespace) -> int:
    real = args.model or args.base_url
    llm = _real(args.model, args.base_url, max_tokens=demo.REPLY_TOKENS) if real else None
    for line in demo.demo(llm, args.window, args.invoices):
        print(printable(line), flush=True)
    return 0


def _replay(args: argparse.Namespace) -> int:
    if not (args.window or args.model or args.base_url):
        args.parser.error("give --window, or a --model or --base-url that has one")
    if args.json and args.html == "-":
        args.parser.error("--json and --html - cannot both have standard output")
    if args.html and any(
        Path(args.html).resolve() == Path(f).resolve() for f in args.files if f != "-"
    ):
        args.parser.error("--html would overwrite a transcript")
    if not (transcripts := _read(args.files)):
        return 1
    given = {
        name: getattr(args, name) for name in ("reserve", "trigger", "keep_turns", "refetchable")
    }
    settings = {name: value for name, value in given.items() if value is not None}
    model = _real(args.model, args.base_url) if args.base_url else args.model
    result = replay(
        transcripts,
        [Budget(window=window, **settings) for window in args.window or [None]],
        model=model,
        summarizer=_summarizer(args, model),
        progress=sys.stderr.isatty(),
    )
    if args.html == "-":
        sys.stdout.buffer.write(result.to_html().encode())
        return 0
    if args.html:
        Path(args.html).write_text(result.to_html(), encoding="utf-8")
    if args.json:
        print(json.dumps(result.to_dict()))
        return 0
    print(result)
    for run in result.runs:
        if args.find:
            print(f"\n{inline(run.name)}, window {run.window:,}\n{run.find(args.find)}")
        elif len(result.runs) == 1:
            print(f"\n{run.log}")
    return 0


def _read(files: Sequence[str]) -> list[Transcript]:
    """All the conversations, or none if any file is bad. Every bad one is named."""
    transcripts, sound = [], True
    for file in files:
        try:
            transcripts += read_transcripts(file)
        except TranscriptError as error:
            _complain(str(error))
            sound = False
    return transcripts if sound else []


def _summarizer(args: argparse.Namespace, model: Any) -> SummarizerLike:
    if args.summarizer is None:
        return model if args.base_url else EXTRACTIVE
    return EXTRACTIVE if args.summarizer == EXTRACTIVE else _real(args.summarizer, args.base_url)


def _real(name: str | None, base_url: str | None, **settings: Any) -> BaseChatModel:
    """A model that will be called."""
    if base_url:
        key = os.environ.get("OPENAI_API_KEY") or "unused"
        name = name or _only_model(base_url, key)
        return ChatOpenAI(model=name, base_url=base_url, api_key=SecretStr(key), **settings)
    assert name
    return model_named(name, **settings)


def _only_model(base_url: str, key: str) -> str:
    try:
        with OpenAI(base_url=base_url, api_key=key, timeout=10, max_retries=0) as client:
            names = [model.id for model in client.models.list().data or ()]
    except OpenAIError as error:
        advice = "Check that the server is up, or give --model."
        raise ValueError(f"{base_url} did not list its models. {advice} ({error})") from None
    if len(names) != 1:
        raise ValueError(f"Give --model. {base_url} lists: {', '.join(names) or 'none'}.")
    return names[0]


def _complain(message: str) -> None:
    print(f"{_NAME}: {inline(message)}", file=sys.stderr)


def _tokens(text: str) -> int:
    """A count as people write it: 8000, 8,000, 8_000 or 8k."""
    digits = text.lower().replace(",", "").replace("_", "")
    digits = digits.removesuffix("k") + "000" if digits.endswith("k") else digits
    if not digits.isdecimal() or not int(digits):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(digits)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(_NAME, description="See what a context budget does.")
    parser.add_argument("--version", action="version", version=version("langchain-context-budget"))
    commands = parser.add_subparsers(required=True, metavar="{demo,replay}")

    about = "Run a long agent conversation bare, then budgeted. It needs no key and no network."
    command = commands.add_parser("demo", help=about, description=about)
    command.set_defaults(run=_demo)
    add = command.add_argument
    add("--window", type=_tokens, metavar="N", help=f"in tokens (default: {demo.WINDOW:,})")
    add("--invoices", type=_tokens, metavar="N", default=demo.INVOICES, help="how long it runs")
    add("--model", metavar="NAME", help="call this real model, as in anthropic:claude-haiku-4-5")
    add("--base-url", metavar="URL", help="call this OpenAI-compatible server")

    about = "Play recorded conversations: where each would have died, and what the policy did."
    command = commands.add_parser("replay", help=about, description=about)
    command.set_defaults(run=_replay, parser=command)
    add = command.add_argument
    add("files", nargs="+", metavar="FILE", help="JSON or JSON Lines, gzipped or not; - for stdin")
    add("--window", type=_tokens, metavar="N", action="append", help="repeat it to compare several")
    add("--reserve", type=int, metavar="N", help="tokens kept free for the reply")
    add("--trigger", type=float, metavar="SHARE", help="the share at which shedding starts")
    add("--keep-turns", type=int, metavar="N", help="recent turns that stay verbatim")
    add("--refetchable", metavar="TOOL", action="append", help="a tool that is safe to call again")
    add("--model", metavar="NAME", help=f"count and price as this one (default: {DEFAULT_MODEL})")
    add("--summarizer", metavar="NAME", help="call this real model for the summaries")
    add("--base-url", metavar="URL", help="an OpenAI-compatible server, for window and summaries")
    add("--html", metavar="FILE", help="also write a self-contained report")
    add = command.add_mutually_exclusive_group().add_argument
    add("--json", action="store_true", help="print everything as JSON")
    add("--find", metavar="TEXT", help="say when this was forgotten, and where it went")
    return parser
