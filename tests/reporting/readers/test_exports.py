import gzip
import json
import zipfile
from compression import zstd

import pytest

from langchain_context_budget import pin
from langchain_context_budget.messages.attachments import is_media
from langchain_context_budget.messages.marks import marks_of
from langchain_context_budget.reporting.readers import json_files
from langchain_context_budget.reporting.transcripts import TranscriptError, read_transcripts
from tests.reporting.readers.samples import (
    ANSWER,
    ASK,
    CHAT,
    CHATGPT,
    PROMPT,
    TOLD,
    node,
    said,
    tree,
)
from tests.reporting.readers.saving import only, read, told

BRANCH = [
    f"system: {PROMPT}",
    f"human: {ASK}",
    "ai: python(tides())",
    "python(tides()): 6, 9",
    f"ai: {ANSWER}",
]


@pytest.mark.parametrize(("current", "time"), [("n9", 9), (None, -9)])
def test_chatgpt_gives_the_branch_on_screen_or_else_the_newest(current, time):
    retry = {"message": node("assistant", "Never.", create_time=time), "parent": "n3"}
    mapping = {**CHATGPT["mapping"], "retry": retry}
    assert only({"mapping": mapping, "current_node": current}) == BRANCH


def test_the_thoughts_of_chatgpt_are_the_reasoning_of_the_next_reply():
    assert read(CHATGPT)[0].messages[2].content == [
        {"type": "reasoning", "reasoning": "Look it up."}
    ]


def test_the_thinking_that_chatgpt_once_saved_as_a_tools_is_no_call():
    thinking = node("tool", "Hm.", name="a8km123", metadata={"finished_text": "Thought for 2s"})
    [transcript] = read(tree(node("user", "When?"), thinking, node("assistant", "At 6.")))
    assert told(transcript) == ["human: When?", "ai: At 6."]
    assert transcript.messages[1].content[0] == {"type": "reasoning", "reasoning": "Hm."}


def test_the_memory_that_chatgpt_repeats_counts_once():
    memory = {"content_type": "model_editable_context", "model_set_context": "Sails."}
    turn = [node("user", "When?"), node("assistant", memory), node("assistant", "At 6.")]
    assert only(tree(*turn, *turn)).count("system: Sails.") == 1


def test_chatgpt_keeps_speech_images_and_uploads():
    parts = [
        {"content_type": "image_asset_pointer", "asset_pointer": "sediment://chart"},
        {"content_type": "audio_asset_pointer", "asset_pointer": "sediment://voice"},
        {"content_type": "audio_transcription", "text": "Read this."},
    ]
    [transcript] = read(
        tree(
            node("user", {"content_type": "multimodal_text", "parts": parts}),
            node("tool", {"content_type": "tether_quote", "text": "Page 1"}, name="files"),
        )
    )
    assert told(transcript) == ["human: Read this.", "ai: files()", "files(): Page 1"]
    assert [*map(is_media, transcript.messages[0].content)] == [True, False]


@pytest.mark.parametrize(
    "part",
    [
        {"inlineData": {"mimeType": "image/png", "data": "AAAA"}},
        {"file_data": {"mime_type": "video/mp4", "file_uri": "gs://boat/film"}},
        {"type": "blob", "modality": "image", "mime_type": "image/png", "content": "AAAA"},
        {"type": "uri", "modality": "audio", "uri": "gs://boat/horn"},
    ],
)
def test_a_file_in_a_part_is_media_and_not_text(part):
    [block] = read([{"role": "user", "parts": [part]}])[0].messages[0].content
    assert is_media(block)


def test_results_without_ids_are_paired_by_name_before_order():
    calls = [{"functionCall": {"name": name}} for name in ("wind", "tide")]
    results = [
        {"functionResponse": {"name": n, "response": {"output": n}}} for n in ("tide", "wind")
    ]
    contents = [{"role": "model", "parts": calls}, {"role": "user", "parts": results}]
    assert only(contents)[1:] == ["tide(): tide", "wind(): wind"]


def test_only_the_marks_that_can_hold_in_a_file_are_kept():
    def marked(name, **marks):
        return said("user", "Hello", id=name, response_metadata={"context_budget": marks})

    saved = [
        pin(("user", "Hello")).model_dump(),
        marked("digest-1", role="digest", saved_in="elsewhere"),
        marked("2", role="digest", pinned="no"),
        marked("System-3", role="System", ref=True),
    ]
    assert [*map(marks_of, read(saved)[0].messages)] == [
        {"pinned": True},
        {"role": "digest"},
        {},
        {},
    ]


@pytest.fixture(params=["folder", "zip"])
def pack(request, tmp_path):
    def pack(files):
        root = tmp_path / "export"
        with zipfile.ZipFile(tmp_path / "export.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            for name, value in files.items():
                data = value if isinstance(value, bytes) else json.dumps(value).encode()
                archive.writestr(name, data)
            archive.extractall(root)
        return root if request.param == "folder" else tmp_path / "export.zip"

    return pack


def test_a_folder_gives_the_conversations_of_all_its_files(pack):
    data = json.dumps(CHAT).encode()
    files = {
        "b.JSON": data,
        "a/c.jsonl.zst": zstd.compress(data),
        "a/d.traj.gz": gzip.compress(data),
        "notes.md": b"# Notes",
        ".cache/e.json": b"{",
        "session/tool-results/f.json": b"{",
    }
    found = read_transcripts(pack(files))
    assert [one.name for one in found] == ["a/c.jsonl.zst", "a/d.traj.gz", "b.JSON"]
    assert [*map(told, found)] == [TOLD] * 3


def test_a_chatgpt_export_is_read_without_its_other_files(pack):
    files = {
        "conversations-000.json": [CHATGPT, tree(title="Empty"), CHATGPT],
        "conversations-001.json": [{**CHATGPT, "title": None}],
        "chat.html": b"",
        "uploads/broken.json": b"{",
    }
    names = [one.name for one in read_transcripts(pack(files))]
    assert names == ["Tides #1", "Tides #2", "conversations-001.json"]


def test_other_data_in_a_folder_is_left_out_by_name(pack):
    files = {"a.json": CHAT, "b\x1b.json": {"score": 1}, "c.json": [{"type": "text", "text": "x"}]}
    with pytest.warns(UserWarning, match=r"2 file.*b\\x1b\.json.*'score'.*c\.json"):
        assert len(read_transcripts(pack(files))) == 1


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"a.json": CHAT, "b.json": b"["}, "b.json: line 1: not JSON"),
        ({"a.json": b"{", "b.json": b"["}, "a.json: line 1: not JSON.*b.json: line 1: not JSON"),
        ({"a.json": CHAT, "b.json": [*CHAT, {}]}, "b.json: line 1, message 9: it has no"),
        ({"a.json": CHAT, "b.json": [CHAT, {"score": 1}]}, "b.json: line 1, item 2"),
        ({"a.json.zst": zstd.compress(b"[]")[:-2]}, "zstd data is damaged"),
        ({"a.json": {"score": 1}}, "no conversation was found: .*a.json.*'score'"),
        ({"a.txt": b""}, "it has no .json"),
        ({"a.json": b" " * 2**21}, "more than 1 MiB"),
    ],
)
def test_one_bad_file_stops_a_folder(pack, monkeypatch, files, cause):
    monkeypatch.setattr(json_files, "MAX_BYTES", 2**20)
    with pytest.raises(TranscriptError, match=cause):
        read_transcripts(pack(files))


def test_a_damaged_archive_is_named(tmp_path):
    (tmp_path / "export.zip").write_bytes(b"PK\x03\x04 half a download")
    with pytest.raises(TranscriptError, match=r"export\.zip: its zip data is damaged"):
        read_transcripts(tmp_path / "export.zip")
