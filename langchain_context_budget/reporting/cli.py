"""The `context-budget` command."""

import argparse
import io
import json
import os
import re
import sys
import warnings
from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import partial
from hashlib import sha256
from importlib.metadata import version
from itertools import product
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
from langchain_context_budget.reporting.arguments import is_openai, model_named
from langchain_context_budget.reporting.plain import inline, printable
from langchain_context_budget.reporting.quizzing.judge import NoQuestionsError
from langchain_context_budget.reporting.quizzing.quiz import CONCURRENCY, QUESTIONS, quiz
from langchain_context_budget.reporting.quizzing.scores import Quiz
from langchain_context_budget.reporting.replay import DEFAULT_MODEL, Replay, replay
from langchain_context_budget.reporting.transcripts import (
    Transcript,
    TranscriptError,
    read_transcripts,
)

_NAME = "context-budget"
_INTERRUPTED, _PIPE_CLOSED = 130, 141
_WINDOW_IN_PYTHON = re.compile(r"budget=Budget\(window=[\d_]+\)")
_COUNT = re.compile(r"(\d+)|(\d+(?:\.\d+)?)([km])")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and give its exit status."""
    args = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Not every console takes all of Unicode.
    try:
        # LANGSMITH_TRACING, set for some other project, would upload the conversations.
        with tracing_context(enabled=False), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _complain(f"warning: {message}")
            status: int = args.run(args)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes at exit.
        return _PIPE_CLOSED
    except KeyboardInterrupt:
        return _INTERRUPTED
    except Exception as error:  # Each provider's client raises classes of its own.
        plain = isinstance(error, ValueError | OSError | ImportError)
        message = f"{error}" if plain else f"{type(error).__name__}: {error}"
        _complain(one_line(_WINDOW_IN_PYTHON.sub("--window 32k", message), 600))
        return 1
    return status


def _demo(args: argparse.Namespace) -> int:
    real = args.model or args.base_url
    llm = _real(args.model, args, max_tokens=demo.REPLY_TOKENS) if real else None
    for line in demo.demo(llm, args.window, args.invoices):
        print(printable(line), flush=True)
    return 0


def _replay(args: argparse.Namespace) -> int:
    if not (args.window or args.max_prompt or args.model or args.base_url):
        args.parser.error("give --window or --max-prompt, or a --model or --base-url with a window")
    if not (transcripts := _read(args)):
        return 1
    model = _real(args.model, args) if args.base_url else args.model
    result = replay(
        transcripts,
        _budgets(args),
        model=model,
        summarizer=_summarizer(args) or (model if args.base_url else EXTRACTIVE),
        progress=sys.stderr.isatty(),
    )
    if not _show(result, args):
        return 0
    if args.find:
        for budget in result.budgets:
            for run in budget.runs:
                print(f"\n{inline(f'{run.name}, {budget.label}')}\n{run.find(args.find)}")
    elif len(result.runs) == 1:
        print(f"\n{result.runs[0].log}")
    return 0


def _quiz(args: argparse.Namespace) -> int:
    if not (args.model or args.base_url):
        args.parser.error("give the --model that is to answer, or the --base-url of its server")
    if not (transcripts := _read(args, args.questions, args.resume)):
        return 1
    cap = {"max_tokens": args.max_tokens} if args.max_tokens else {}
    # Unless it is named, the file of replies lasts only until the quiz has been run to its end.
    stamp = sha256(os.fsencode("\0".join(args.files))).hexdigest()[:8]
    unfinished = Path(f".{_NAME}-quiz-{stamp}.jsonl")
    try:
        result = quiz(
            transcripts,
            _budgets(args),
            model=_real(args.model, args, **cap),
            questions=args.questions,
            judge=args.judge and _real(args.judge, args),
            summarizer=_summarizer(args),
            resume=args.resume or unfinished,
            max_concurrency=args.jobs,
            dry_run=args.dry_run,
        )
        _show(result, args)
    except NoQuestionsError:
        unfinished.unlink(missing_ok=True)
        raise
    except BaseException:
        if (saved := Path(args.resume or unfinished)).is_file() and saved.stat().st_size:
            _complain(f"stopped. Run it again to go on from the replies in {saved}.")
        elif not args.resume:
            unfinished.unlink(missing_ok=True)
        raise
    if not (args.dry_run or args.resume):
        unfinished.unlink()
    return 0


def _budgets(args: argparse.Namespace) -> list[Budget]:
    """A budget for each window with each limit on the prompt."""
    names = ("reserve", "trigger", "keep_turns", "refetchable")
    settings = {name: value for name in names if (value := getattr(args, name)) is not None}
    sizes = product(args.window or [None], args.max_prompt or [None])
    return [Budget(window=window, max_prompt=most, **settings) for window, most in sizes]


def _show(result: Replay | Quiz, args: argparse.Namespace) -> bool:
    """Give the result in the forms that were asked for. True if it was printed as text."""
    if args.html == "-":
        sys.stdout.buffer.write(result.to_html().encode())
        return False
    if args.html:
        Path(args.html).write_text(result.to_html(), encoding="utf-8")
    print(json.dumps(result.to_dict()) if args.json else result)
    return not args.json


def _read(args: argparse.Namespace, *other_inputs: object) -> list[Transcript]:
    """All the conversations, or none if any file is bad. Every bad one is named."""
    if args.json and args.html == "-":
        args.parser.error("--json and --html - cannot both have standard output")
    if args.html and args.html != "-":
        report = Path(args.html).resolve()
        inputs = [Path(f).resolve() for f in (*args.files, *other_inputs) if isinstance(f, str)]
        in_folder = any(map(report.is_relative_to, inputs)) and report.suffix != ".html"
        if report in inputs or (in_folder and report.exists()):
            args.parser.error("--html would overwrite a transcript, or another input")
        if report.is_dir():
            args.parser.error(f"--html: {args.html} is a folder; name a file")
        if not report.parent.is_dir():
            args.parser.error(f"--html: there is no folder {report.parent}")
    transcripts, sound = [], True
    for file in args.files:
        try:
            transcripts += read_transcripts(file)
        except TranscriptError as error:
            _complain(str(error))
            sound = False
    return transcripts if sound else []


def _summarizer(args: argparse.Namespace) -> SummarizerLike | None:
    if args.summarizer in (None, EXTRACTIVE):
        return args.summarizer and EXTRACTIVE
    return _real(args.summarizer, args)


def _real(name: str | None, args: argparse.Namespace, **settings: Any) -> BaseChatModel:
    """A client for a model. OpenAI's insists on a key, even for a local server or a dry run."""
    key = os.environ.get("OPENAI_API_KEY") or "unused"
    if url := args.base_url:
        name = name or _only_model(url, key)
        return ChatOpenAI(model=name, base_url=url, api_key=SecretStr(key), **settings)
    assert name
    if args.dry_run and is_openai(name):
        settings["api_key"] = key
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


def _tokens(text: str, least: int = 1) -> int:
    """A count as people write it: 8000, 8,000, 8_000, 8k or 1.5m."""
    if found := _COUNT.fullmatch(text.lower().replace(",", "").replace("_", "")):
        scale = {None: 1, "k": 1_000, "m": 1_000_000}[found[3]]
        if (count := int(Decimal(found[1] or found[2]) * scale)) >= least:
            return count
    raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of {least} or more")


def _number_or_file(text: str) -> int | str:
    return _tokens(text) if text.isdecimal() else text


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(_NAME, description="See what a context budget does.")
    parser.add_argument("--version", action="version", version=version("langchain-context-budget"))
    parser.set_defaults(dry_run=False)
    commands = parser.add_subparsers(required=True, metavar="{demo,replay,quiz}")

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
    add, add_output = command.add_argument, _add_shared(command)
    add("--model", metavar="NAME", help=f"count and price as this one (default: {DEFAULT_MODEL})")
    add("--summarizer", metavar="NAME", help="call this real model for the summaries")
    add("--base-url", metavar="URL", help="an OpenAI-compatible server, for window and summaries")
    add_output("--find", metavar="TEXT", help="say when this was forgotten, and where it went")

    about = "Ask a real model about recorded conversations under each budget, and grade it."
    command = commands.add_parser("quiz", help=about, description=about)
    command.set_defaults(run=_quiz, parser=command)
    _add_shared(command)
    add = command.add_argument
    add("--model", metavar="NAME", help="the model that answers, as in anthropic:claude-haiku-4-5")
    add("--summarizer", metavar="NAME", help="another model for the summaries, or extractive")
    add("--judge", metavar="NAME", help="another model to write the questions and grade")
    add("--base-url", metavar="URL", help="an OpenAI-compatible server that has these models")
    add("--questions", type=_number_or_file, metavar="N|FILE", default=QUESTIONS,
        help=f"how many for each conversation (default: {QUESTIONS}), or your own")  # fmt: skip
    add("--max-tokens", type=_tokens, metavar="N", help="a cap on each of the model's replies")
    add("--jobs", type=_tokens, metavar="N", default=CONCURRENCY, help="calls side by side")
    add("--resume", metavar="FILE", help="keep the models' replies here, and reuse them")
    add("--dry-run", action="store_true", help="only say how many calls it would take")
    return parser


def _add_shared(command: argparse.ArgumentParser) -> Callable[..., object]:
    """Add the options of both `replay` and `quiz`, and return what adds another form of output."""
    add = command.add_argument
    add("files", nargs="+", metavar="PATH", help="a transcript, a folder of them, or - for stdin")
    add("--window", type=_tokens, metavar="N", action="append", help="repeat it to compare several")
    add("--max-prompt", type=_tokens, metavar="N", action="append",
        help="a limit on the prompt, inside the window; repeat it to compare several")  # fmt: skip
    add("--reserve", type=partial(_tokens, least=0), metavar="N", help="tokens kept for the reply")
    add("--trigger", type=float, metavar="SHARE", help="the share at which shedding starts")
    add("--keep-turns", type=int, metavar="N", help="recent turns that stay verbatim")
    add("--refetchable", metavar="TOOL", action="append", help="a tool that is safe to call again")
    add("--html", metavar="FILE", help="also write a self-contained report")
    add_output = command.add_mutually_exclusive_group().add_argument
    add_output("--json", action="store_true", help="print everything as JSON")
    return add_output
