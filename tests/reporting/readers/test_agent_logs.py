from tests.reporting.readers.samples import (
    CHAT,
    CLAUDE_CODE,
    HEADER,
    ITEMS,
    PROMPT,
    TOLD,
    item,
    linked,
    reply,
    result,
    said,
    spoken,
    swe_agent,
    use,
    user,
)
from tests.reporting.readers.saving import only, read, told

OPENING = [user("Plan a trip."), reply("a", "Where to?")]
OPENED = ["human: Plan a trip.", "ai: Where to?"]


def test_a_rewind_in_claude_code_drops_the_abandoned_branch():
    lines = linked(
        *OPENING,
        user("Oban."),
        reply("b", "No."),
        user("Wick.", parentUuid="1"),
        reply("c", "Yes."),
    )
    assert only(lines) == [*OPENED, "human: Wick.", "ai: Yes."]


def test_a_prompt_that_starts_afresh_is_another_conversation():
    lines = linked(*OPENING, user("Anew.", parentUuid=None), reply("b", "Fine."))
    assert [*map(told, read(lines))] == [OPENED, ["human: Anew.", "ai: Fine."]]


def test_a_lost_parent_loses_no_lines():
    assert only(linked(*OPENING, user("Oban.", parentUuid="lost"))) == [*OPENED, "human: Oban."]


def test_lines_that_were_written_again_count_once():
    again = [{**line, "uuid": f"again-{line['uuid']}"} for line in CLAUDE_CODE[3:7]]
    assert only([*CLAUDE_CODE[:7], *again, *CLAUDE_CODE[1:]]) == TOLD


def test_a_summary_stays_when_it_is_all_that_is_left_of_the_start():
    lines = linked(user("So far: tides.", isCompactSummary=True), reply("a", "Go on."))
    assert only(lines) == ["human: So far: tides.", "ai: Go on."]


def test_a_subagents_own_file_is_its_conversation():
    assert only(linked(*({**line, "isSidechain": True} for line in OPENING))) == OPENED


def test_local_commands_and_failed_calls_are_left_out():
    lines = linked(
        user("<local-command-caveat>Ignore these.</local-command-caveat>", isMeta=True),
        user("<command-name>/model</command-name>"),
        user("<local-command-stdout>Set.</local-command-stdout>"),
        user("<command-name>/clear</command-name>"),
        OPENING[0],
        reply("error", "Overloaded.", isApiErrorMessage=True),
        OPENING[1],
    )
    assert only(lines) == OPENED


def test_injected_text_joins_the_message_that_caused_it():
    lines = linked(
        user("<command-name>/tides</command-name>"),
        user(" Look them up.", isMeta=True),
        use("Oban"),
        result("Oban"),
        user(" [Request interrupted by user]"),
        {"type": "attachment", "attachment": {"type": "queued_command", "prompt": "Wick too."}},
    )
    assert only(lines) == [
        "human: <command-name>/tides</command-name> Look them up.",
        "ai: tide(Oban)",
        "tide(Oban): 06:00 [Request interrupted by user]",
        "human: Wick too.",
    ]


def test_images_and_failures_of_tools_are_kept():
    image = {"type": "image", "source": {"type": "base64", "data": "AAAA"}}
    failed = {"type": "tool_result", "tool_use_id": "Oban", "content": [image], "is_error": True}
    [transcript] = read(linked(user([image]), use("Oban"), user([failed])))
    asked, _, answered = transcript.messages
    assert (asked.content, answered.content, answered.status) == ([image], [image], "error")


def test_the_stream_of_claude_code_is_read_without_its_subagents():
    lines = [{**line, "parent_tool_use_id": None} for line in OPENING]
    aside = reply("b", "Searching.", parent_tool_use_id="task")
    assert (
        only([{"type": "system", "subtype": "init"}, *lines, aside, {"type": "result"}]) == OPENED
    )


def test_what_codex_injects_is_not_the_users_and_counts_once():
    context = "<environment_context>A boat.</environment_context>"
    lines = [HEADER, item(spoken("user", context, "Sail.")), item(spoken("user", context))]
    assert only(lines) == [f"system: {PROMPT}", f"system: {context}", "human: Sail."]


def test_a_compaction_of_codex_counts_only_when_nothing_precedes_it():
    compacted = {"type": "compacted", "payload": {"replacement_history": ITEMS[:7]}}
    whole = [*map(item, ITEMS)]
    assert only([HEADER, *whole[:7], compacted, *whole[7:]]) == TOLD
    assert only([HEADER, compacted, *whole[7:]]) == TOLD


def test_a_rollback_in_codex_undoes_turns():
    rollback = {"type": "event_msg", "payload": {"type": "thread_rolled_back", "num_turns": 1}}
    assert only([HEADER, *map(item, ITEMS), rollback]) == TOLD[:6]


def test_the_other_tools_of_codex_are_calls_too():
    items = [
        {"type": "custom_tool_call", "call_id": "a", "name": "apply_patch", "input": "+ sail"},
        {"type": "local_shell_call", "call_id": "b", "action": "ls"},
        {"type": "ghost_snapshot"},
        {"type": "custom_tool_call_output", "call_id": "a", "output": "Done."},
        {"type": "function_call_output", "call_id": "b", "output": "log"},
    ]
    assert only([*map(item, items)]) == [
        "ai: apply_patch(+ sail) local_shell(ls)",
        "apply_patch(+ sail): Done.",
        "local_shell(ls): log",
    ]


def test_rollouts_that_were_joined_stay_apart():
    assert [*map(told, read([HEADER, HEADER, *map(item, ITEMS)] * 2))] == [TOLD, TOLD]


def test_a_demonstration_of_swe_agent_is_not_the_task():
    history = [said("user", "Like so.", is_demo=True), said("user", "Fix it.")]
    assert only({"trajectory": [], "history": history}) == ["system: Like so.", "human: Fix it."]


def test_each_attempt_and_each_agent_of_swe_agent_is_a_conversation():
    history = [*map(swe_agent, CHAT)]
    history.insert(3, said("user", "Find the file.", agent="helper"))
    attempts = {"attempts": [{"trajectory": [], "history": history}] * 2}
    assert [*map(told, read(attempts))] == [TOLD, ["human: Find the file."]] * 2
