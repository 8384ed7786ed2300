from langchain_core.messages import AIMessage, HumanMessage

from tests.support.conversation import Thread, opening, prose


def test_a_giant_result_beside_the_users_words_is_clipped_and_the_words_are_not(entry):
    words = {"type": "text", "text": f"Now sum it up. {prose(800)}"}
    result = {"type": "tool_result", "tool_use_id": "t1", "content": prose(9_000)}
    call = AIMessage("", tool_calls=[{"id": "t1", "name": "read", "args": {}}])
    history, thread = [*opening(), call, HumanMessage([result, words])], Thread(entry)
    thread.runnable.invoke(history if entry == "wrapper" else {"messages": history})
    clipped, said = thread.model.requests[-1][-1].content
    assert "characters clipped" in clipped["content"] and said == words
