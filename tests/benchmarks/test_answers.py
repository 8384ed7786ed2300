"""The answers benchmark, end to end against a scripted endpoint."""

import gzip
import json
import re

from tests.benchmarks.answers import main
from tests.support.providers import OpenAIChat, Reply
from tests.support.quizzing import about, lockers, read, reply_to


def respond(request):
    texts = [message.text for message in request.messages]
    if texts[-1].startswith("Each line below is a question"):
        asked = re.findall(r'"number": (\d+), "question": "(.*?)"', texts[-1])
        lines = [json.dumps({"number": int(n), "text": f"Hm. {text}"}) for n, text in asked]
        return Reply("\n".join(lines))
    if texts[-1].startswith("Answer each of these"):
        asked = re.findall(r"\[(\d+)\] .*?locker (\d+)", texts[-1])
        return Reply("\n".join(f"[{n}] {read(' '.join(texts), locker)}" for n, locker in asked))
    return Reply(reply_to(texts))


def test_the_stages_run_apart_and_a_rerun_asks_nothing(tmp_path, capsys):
    def row(name, count, **more):
        return {"id": name, "source": "s", "kind": "chat", "messages": lockers(count)[1:], **more}

    def save(path, *rows):
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(gzip.compress("\n".join(map(json.dumps, rows)).encode()))

    qa = [about(n)[0] | {"evidence": [2 * n]} for n in range(12)]
    save(tmp_path / "traces" / "all.jsonl.gz", row("short", 12))
    save(tmp_path / "long_chats.jsonl.gz", row("first", 12, qa=qa), row("last", 30, qa=[]))

    with OpenAIChat(strict=False) as server:
        server.answer = respond

        def run(*arguments):
            options = ["--conversations", "short", "joined", "--together", "--jobs", "4"]
            options += ["--url", f"{server.url}/v1", "--questions", "2", "--joined-questions", "3"]
            main([str(tmp_path), str(tmp_path / "work"), *arguments, *options])
            return capsys.readouterr().out.partition("###")[2]

        run("write")
        run("ask", "--contenders", "peer")
        models = {request.body["model"] for request in server.requests}
        assert models == {"writer", "summarizer-peer", "reader-peer"}
        report = run("ask", "grade", "report", "--contenders", "ours")
        made = len(server.requests)
        assert run("--contenders", "ours", "peer") == report
        assert len(server.requests) == made
    assert "| 4x, all | ours | 4 | 4 (100.0%) |" in report
    assert "| 14x, reworded | peer | 3 | 0 (0.0%) | 0 | 3 |" in report
    assert "| joined chats | peer | summarize, in replay | 1 |" in report
