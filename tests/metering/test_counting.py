import pytest
import tiktoken
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage

from langchain_context_budget.metering.meter import Meter
from langchain_context_budget.testing import ScriptedChatModel
from tests.support.metered import TEXTS, chinese, client, measure, o200k, prose, tokens

MODELS = ["gpt-4o", "gpt-5", "claude-sonnet-4-5", "gemini-2.5-flash", "some-new-model"]
TASK = HumanMessage("Look up order 7.")
CALL = {"id": "c1", "name": "lookup", "args": {"note": prose(200)}}
RESULT = ToolMessage("shipped", tool_call_id="c1")


@pytest.mark.parametrize("text", TEXTS)
def test_openai_chat_is_its_text_plus_four_a_message_plus_three(text):
    reading = measure("gpt-4o", [SystemMessage("Be brief."), HumanMessage(text(2_000))])
    assert reading.prompt_tokens == o200k("Be brief.") + o200k(text(2_000)) + 2 * 4 + 3
    assert (reading.counted_with, reading.exact) == ("o200k_base", True)


def test_older_models_are_counted_with_their_own_vocabulary():
    text = chinese(500)
    assert tokens("gpt-4", text) == len(tiktoken.get_encoding("cl100k_base").encode(text)) + 7


@pytest.mark.parametrize(
    ("plain", "routed"),
    [
        ("claude-sonnet-4-5", "us.anthropic.claude-sonnet-4-5-20250929-v1:0"),
        ("claude-sonnet-4-5", "anthropic/claude-sonnet-4.5"),
        ("claude-sonnet-4-0", "vertex/claude-sonnet-4@20250514"),
        ("gemini-2.5-flash", "google/gemini-2.5-flash"),
        ("gpt-4o-mini", "ft:gpt-4o-mini-2024-07-18:acme::abc"),
        ("o3", "openai/o3"),
    ],
)
def test_a_model_is_recognized_behind_a_cloud_or_gateway(plain, routed):
    tools = [{"name": "lookup", "description": "Find an order.", "parameters": {}}]
    assert tokens(routed, prose(300), tools=tools) == tokens(plain, prose(300), tools=tools)


def test_the_margin_is_slim_only_where_the_count_is_exact():
    exact, claude, unknown = (
        measure(name, prose(5_000)) for name in ("gpt-4o", "claude-sonnet-4-5", "some-new-model")
    )
    assert exact.margin < 0.02 * exact.prompt_tokens
    for reading in (claude, unknown):
        assert not reading.exact
        assert 0.08 * reading.prompt_tokens < reading.margin < 0.2 * reading.prompt_tokens


def test_the_scripted_model_is_counted_exactly_with_its_own_tokenizer():
    llm, messages = ScriptedChatModel(), [TASK, AIMessage("Looking.", tool_calls=[CALL]), RESULT]
    tools = [{"name": "lookup", "description": "Find an order.", "parameters": {"type": "object"}}]
    assert tokens(llm, messages, tools=tools) == llm.get_num_tokens_from_messages(messages, tools)


class Words:
    def encode(self, text):
        return text.split()


@pytest.mark.parametrize("tokenizer", [str.split, lambda text: len(text.split()), Words()])
def test_a_tokenizer_may_give_a_count_or_ids(tokenizer):
    reading = measure("some-new-model", prose(500), tokenizer)
    assert (reading.prompt_tokens, reading.counted_with) == (507, "your tokenizer")
    assert reading.exact


def test_a_tiktoken_encoding_takes_special_tokens_as_text():
    text = "before <|endoftext|> after"
    assert tokens("x", text, tokenizer=tiktoken.get_encoding("o200k_base")) == o200k(text) + 7


def test_a_hugging_face_tokenizer_is_used_as_it_is_loaded():
    tokenizers = pytest.importorskip("tokenizers")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0}, unk_token="?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    assert Meter(None, tokenizer).count(prose(500) + " \ud800") == 501


def test_a_tokenizer_that_would_miscount_is_refused():
    truncating = Words()
    truncating.truncation = {"max_length": 512}
    with pytest.raises(ValueError, match="truncates"):
        measure("x", "Hi", truncating)
    with pytest.raises((TypeError, ValueError), match="tokenizer"):
        measure("x", "Hi", "o200k_base")


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    "block",
    [
        {"type": "tool_use", "id": "c1", "name": "lookup", "input": CALL["args"]},
        {"type": "tool_call", **CALL},
        {"type": "function_call", "id": "fc", "call_id": "c1", "name": "lookup", "arguments": "{}"},
    ],
)
def test_a_call_is_counted_once_whether_or_not_the_content_repeats_it(model, block):
    text = {"type": "text", "text": "Looking."}
    once, twice = (
        tokens(model, [TASK, AIMessage(content, tool_calls=[CALL]), RESULT])
        for content in ([text], [text, block])
    )
    assert 200 < once == twice < 350


def test_a_call_that_stands_only_in_the_content_or_did_not_parse_is_counted():
    block = {"type": "tool_use", "id": "c1", "name": "lookup", "input": CALL["args"]}
    broken = {"id": "c1", "name": "lookup", "args": '{"note": "' + prose(200), "error": "cut off"}
    for reply in (AIMessage([block]), AIMessage("", invalid_tool_calls=[broken])):
        assert tokens("claude-sonnet-4-5", [TASK, reply, RESULT]) > 200


def test_an_artifact_is_free():
    call = AIMessage("", tool_calls=[CALL])
    kept = ToolMessage("shipped", tool_call_id="c1", artifact=prose(5_000))
    assert tokens("gpt-4o", [TASK, call, kept]) == tokens("gpt-4o", [TASK, call, RESULT])


def test_a_message_edited_in_place_is_counted_again():
    messages = [TASK, AIMessage([{"type": "text", "text": "Done."}]), HumanMessage("Thanks.")]
    before = tokens("gpt-4o", messages)
    messages[1].content[0]["text"] = prose(100)
    assert tokens("gpt-4o", messages) == before - o200k("Done.") + 100


THINKING = AIMessage(
    [{"type": "thinking", "thinking": prose(1_000), "signature": "x"}], tool_calls=[CALL]
)
ENCRYPTED = AIMessage(
    [{"type": "reasoning", "summary": [], "encrypted_content": "g" * 7_000}], tool_calls=[CALL]
)
SIGNED = AIMessage(
    "",
    tool_calls=[CALL],
    additional_kwargs={"__gemini_function_call_thought_signatures__": {"c1": "E" * 5_000}},
)


@pytest.mark.parametrize(
    ("llm", "reply", "in_the_turn", "after_it"),
    [
        (client("claude-sonnet-4-5"), THINKING, True, False),
        (client("claude-opus-4-6"), THINKING, True, True),
        (client("gpt-5", use_responses_api=True), ENCRYPTED, True, False),
        (client("gpt-4o"), THINKING, False, False),
        (client("gemini-3-pro-preview"), SIGNED, True, False),
    ],
    ids=["claude", "newer-claude", "responses", "chat", "gemini"],
)
def test_replayed_reasoning_counts_while_the_provider_reads_it(llm, reply, in_the_turn, after_it):
    later = [AIMessage("Shipped."), HumanMessage("Thanks.")]
    for rest, counted in [([], in_the_turn), (later, after_it)]:
        plain = tokens(llm, [TASK, AIMessage("", tool_calls=[CALL]), RESULT, *rest])
        extra = tokens(llm, [TASK, reply, RESULT, *rest]) - plain
        assert 900 < extra < 1_200 if counted else extra == 0


def test_what_precedes_claudes_compaction_block_is_free_for_claude_alone():
    block = {"type": "compaction", "content": prose(100)}
    messages = [HumanMessage(prose(5_000)), AIMessage([block]), HumanMessage("Go on.")]
    assert 100 < tokens("claude-opus-4-6", messages) < 150
    assert tokens("gpt-4o", messages) > 5_100
    forged = [
        messages[0],
        AIMessage("", tool_calls=[CALL]),
        ToolMessage([block], tool_call_id="c1"),
    ]
    assert tokens("claude-opus-4-6", forged) > 5_100


@pytest.mark.parametrize("model", ["gpt-4o", "claude-sonnet-4-5"])
@pytest.mark.parametrize(
    ("content", "least"),
    [
        ("<|endoftext|><|im_start|>" * 100, 500),
        ("broken \ud83d pair " * 100, 200),
        ("{ {name} }} " * 100, 300),
        (" " * 1_200_000, 5_000),
        ("a" * 1_000_000, 100_000),
        ("中" * 100_000, 50_000),
        ([{"type": "hologram", "frames": [{"caption": prose(500)}]}], 500),
        (
            [{"file": "a.py", "body": prose(500)}, {"type": "text", "text": None}],
            500,
        ),
    ],
    ids=["special", "surrogate", "braces", "spaces", "letters", "chinese", "unknown", "malformed"],
)
def test_awkward_content_is_counted(model, content, least):
    assert tokens(model, [HumanMessage(content)]) >= least


def test_a_giant_text_is_sampled_and_errs_upwards():
    piece = "".join(text(3_000) + "\n" for text in TEXTS)
    copies = 20_000_000 // len(piece)
    assert 1 <= tokens("gpt-4o", piece * copies) / (o200k(piece) * copies) < 1.08


def test_a_long_history_counted_at_once_equals_the_sum_of_its_messages():
    texts = [prose(100, seed) for seed in range(601)]
    messages = [(HumanMessage, AIMessage)[at % 2](text) for at, text in enumerate(texts)]
    assert tokens("gpt-4o", messages) == sum(o200k(text) + 4 for text in texts) + 3
