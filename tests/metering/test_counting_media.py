import base64
import io
import random
import wave

import pytest
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from PIL import Image
from pypdf import PdfWriter

from tests.support.metered import measure, prose


def encoded(data):
    return base64.b64encode(data).decode()


def png(width, height):
    """Noise, which does not compress."""
    file = io.BytesIO()
    Image.frombytes("L", (width, height), random.Random(0).randbytes(width * height)).save(
        file, "PNG"
    )
    return file.getvalue()


def wav(seconds):
    file = io.BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setparams((1, 2, 16_000, 0, "NONE", ""))
        sound.writeframes(bytes(32_000 * seconds))
    return file.getvalue()


def pdf(pages):
    writer, file = PdfWriter(), io.BytesIO()
    for _ in range(pages):
        writer.add_blank_page(612, 792)
    writer.write(file)
    return file.getvalue()


def about(cost):
    """A reading puts the few tokens that frame the request into its largest part."""
    return pytest.approx(cost, abs=5)


def media(model, block):
    reading = measure(model, [HumanMessage([block])])
    assert reading.prompt_tokens - reading.media < 60
    return reading.media


PICTURE = png(1_000, 1_000)
DATA = encoded(PICTURE)
URL = f"data:image/png;base64,{DATA}"
IMAGES = {
    "openai": {"type": "image_url", "image_url": {"url": URL}},
    "responses": {"type": "input_image", "image_url": URL},
    "anthropic": {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": DATA},
    },
    "gemini": {"type": "media", "mime_type": "image/png", "data": PICTURE},
    "gemini-wire": {"inlineData": {"mimeType": "image/png", "data": DATA}},
    "bedrock": {"image": {"format": "png", "source": {"bytes": PICTURE}}},
    "v0": {"type": "image", "source_type": "base64", "mime_type": "image/png", "data": DATA},
    "v1": {"type": "image", "mime_type": "image/png", "base64": DATA},
    "mcp": {"type": "image", "mimeType": "image/png", "data": DATA},
}


@pytest.mark.parametrize("block", IMAGES.values(), ids=IMAGES)
def test_an_image_is_priced_by_its_dimensions_in_any_dialect(block):
    assert media("claude-sonnet-4-5", block) == about(36 * 36)


@pytest.mark.parametrize(
    ("model", "size", "cost"),
    [
        ("gpt-4o", (1_024, 1_024), 765),
        ("gpt-4o", (100, 100), 255),
        ("gpt-4o-mini", (100, 100), 8_500),
        ("gpt-4.1-mini", (1_024, 1_024), 1_659),
        ("claude-sonnet-4-5", (2_000, 2_000), 39 * 39),
        ("claude-opus-4-7", (1_400, 1_400), 50 * 50),
        ("gemini-2.5-flash", (1_024, 1_024), 258),
    ],
)
def test_each_family_has_its_own_rule_for_images(model, size, cost):
    assert media(model, {"type": "image", "base64": encoded(png(*size))}) == about(cost)


def test_low_detail_is_cheap():
    assert media(
        "gpt-4o", {"type": "image_url", "image_url": {"url": URL, "detail": "low"}}
    ) == about(85)


@pytest.mark.parametrize(
    "content",
    [
        [IMAGES["v1"]],
        [{"type": "tool_result", "tool_use_id": "c1", "content": [IMAGES["anthropic"]]}],
        [{"type": "computer_call_output", "output": IMAGES["responses"]}],
    ],
    ids=["plain", "anthropic", "computer"],
)
def test_an_image_inside_a_tool_result_is_media(content):
    call = AIMessage("", tool_calls=[{"id": "c1", "name": "screenshot", "args": {}}])
    reading = measure(
        "gpt-4o", [HumanMessage("Look."), call, ToolMessage(content, tool_call_id="c1")]
    )
    assert reading.media == about(765)
    assert reading.prompt_tokens < 850


@pytest.mark.parametrize("model", ["gpt-4o", "claude-sonnet-4-5", "gemini-2.5-flash"])
def test_a_pdf_is_priced_by_its_pages(model):
    one = {"type": "file", "mime_type": "application/pdf", "base64": encoded(pdf(1))}
    many = {
        "type": "file",
        "file": {"file_data": f"data:application/pdf;base64,{encoded(pdf(30))}"},
    }
    assert media(model, many) == pytest.approx(30 * media(model, one), rel=0.02)
    assert media(model, one) > 200


def test_audio_is_priced_by_its_length_even_if_its_header_lies():
    sound = wav(30)
    streamed = sound[:40] + b"\xff\xff\xff\xff" + sound[44:]
    for data in (sound, streamed):
        block = {"type": "input_audio", "input_audio": {"data": encoded(data), "format": "wav"}}
        assert media("gpt-audio", block) == about(300)
        assert media("gemini-2.5-flash", block) == about(960)


@pytest.mark.parametrize("kind", ["image", "audio", "video", "file"])
@pytest.mark.parametrize(
    "source",
    [
        {"base64": "QUJD" * 250_000},
        {"base64": "née"},
        {"url": "http://127.0.0.1:9/a"},
        {"file_id": "f"},
    ],
    ids=["junk", "broken", "url", "id"],
)
def test_what_cannot_be_read_is_priced_as_a_usual_item_of_its_kind(kind, source):
    assert 500 < media("gpt-4o", {"type": kind, **source}) < 20_000


@pytest.mark.parametrize(
    "block",
    [
        {
            "type": "document",
            "source": {"type": "text", "media_type": "text/plain", "data": prose(900)},
        },
        {"type": "text-plain", "mime_type": "text/plain", "text": prose(900)},
        {"type": "file", "mime_type": "text/plain", "base64": encoded(prose(900).encode())},
        {"document": {"format": "txt", "source": {"bytes": prose(900).encode()}}},
        {"type": "file", "path": "notes.txt", "preview": prose(900)},
    ],
    ids=["anthropic", "v1", "base64", "bedrock", "a-tools-record"],
)
def test_a_text_document_is_text(block):
    reading = measure("gpt-4o", [HumanMessage([block])])
    assert reading.media == 0
    assert 900 < reading.prompt_tokens < 930
