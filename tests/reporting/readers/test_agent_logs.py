import pytest

from tests.reporting.readers.samples import (
    CHAT,
    CLAUDE_CODE,
    HEADER,
    ITEMS,
    PROMPT,
    TOLD,
    TOOL,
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


def header(name, **fields):
    return {**HEADER, "payload": {**HEADER["payload"], "id": name, **fields}}


def attached(kind, rendered=None, **fields):
    line = {"type": "attachment", "attachment": {"type": kind, **fields}}
    return {**line, "rendered": [{"content": rendered}]} if rendered else line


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


def test_attachments_count_unless_a_compaction_only_put_them_back():
    chart = attached("file", content={"type": "text", "file": {"content": " Rocks."}})
    lines = linked(
        OPENING[0],
        chart,
        attached("date", " It is May."),
        attached("hook_success", stdout="Unseen."),
        OPENING[1],
        user("So far: a trip.", isCompactSummary=True),
        chart,
        user("Oban."),
        attached("date", " It is June."),
    )
    assert only(lines) == [
        "human: Plan a trip. Rocks. It is May.",
        OPENED[1],
        "human: Oban. It is June.",
    ]


def test_a_snapshot_gives_the_system_prompt_and_the_tools():
    tools = [{"name": "tide", "schema": TOOL}]
    first = attached("prompt_snapshot", systemPrompt=["Be brief."], tools=tools)
    last = attached("prompt_snapshot", systemPrompt=[PROMPT])
    [transcript] = read(linked(OPENING[0], first, OPENING[1], last))
    assert (told(transcript), transcript.tools) == ([TOLD[0], *OPENED], [TOOL])


def test_the_report_of_a_background_task_is_not_the_users():
    report = "<task-notification>Done.</task-notification>"
    lines = linked(*OPENING, user(report), attached("queued_command", prompt=report))
    names = [message.name for message in read(lines)[0].messages]
    assert names == [None, None, "task-notification", "task-notification"]


def test_ids_that_a_proxy_uses_again_lose_no_message():
    def asked(time):
        lines = [user("Oban?"), use("Oban"), result("Oban")]
        return [{**line, "timestamp": time} for line in lines]

    once = ["human: Oban?", "ai: tide(Oban)", "tide(Oban): 06:00"]
    assert only(linked(*asked("08:00"), *asked("09:00"))) == once * 2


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
    lines = [header("fork"), HEADER, *map(item, ITEMS), header("other"), *map(item, ITEMS)]
    assert [*map(told, read(lines))] == [TOLD, TOLD]


def test_a_header_that_codex_wrote_again_starts_nothing():
    assert only([HEADER, *map(item, ITEMS[:7]), HEADER, *map(item, ITEMS[7:])]) == TOLD


def test_a_rollout_whose_start_is_in_another_file_says_so():
    lines = [header("s", history_base={"thread_id": "first"}), *map(item, ITEMS[7:])]
    with pytest.warns(UserWarning, match="earlier turns are in the rollout of 'first'"):
        assert only(lines) == [TOLD[0], *TOLD[6:]]


def test_what_other_agents_tell_codex_can_be_shed_and_is_not_the_users():
    report = "<subagent_notification>The tide is out.</subagent_notification>"
    letter = {"type": "inter_agent_communication", "payload": {"content": "Wait."}}
    [transcript] = read([*map(item, [*ITEMS, spoken("user", report)]), letter])
    assert [(m.type, m.name, m.text) for m in transcript.messages[-2:]] == [
        ("human", "subagent_notification", report),
        ("human", "agent", "Wait."),
    ]


def test_a_notice_of_codex_does_not_part_a_call_from_its_result():
    notice = spoken("developer", "Approved.")
    lines = [HEADER, *map(item, [*ITEMS[:4], notice, *ITEMS[4:]])]
    assert only(lines) == [*TOLD[:5], "system: Approved.", *TOLD[5:]]


def test_a_demonstration_of_swe_agent_is_not_the_task():
    history = [said("user", "Like so.", is_demo=True), said("user", "Fix it.")]
    assert only({"trajectory": [], "history": history}) == ["system: Like so.", "human: Fix it."]


def test_each_attempt_and_each_agent_of_swe_agent_is_a_conversation():
    history = [*map(swe_agent, CHAT)]
    history.insert(3, said("user", "Find the file.", agent="helper"))
    attempts = {"attempts": [{"trajectory": [], "history": history}] * 2}
    assert [*map(told, read(attempts))] == [TOLD, ["human: Find the file."]] * 2
