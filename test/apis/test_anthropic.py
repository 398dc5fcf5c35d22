"""What is particular to Anthropic's API."""

import anthropic
import pytest

from sglang_cohere.chat.apis.anthropic.request import MessagesRequest
from support.agents.apis import NORTHS_CONTEXT
from support.chat import KEY, QUESTION

CALL = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {}}]}
either_way = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def respond(served, script, stream=False, **fields):
    client = anthropic.Anthropic(base_url=served.server.url, api_key=KEY, max_retries=0)
    fields = {"model": "any", "max_tokens": 4000, "messages": QUESTION, **fields}
    if not stream:
        return client.messages.create(**fields, extra_body=served.says(script))
    with client.messages.stream(**fields, extra_body=served.says(script)) as events:
        return events.get_final_message()


def after_result(content, **fields):
    result = {"type": "tool_result", "tool_use_id": "a", "content": content, **fields}
    return [*QUESTION, CALL, {"role": "user", "content": [result]}]


def document(text, **fields):
    source = {"type": "text", "media_type": "text/plain", "data": text}
    return {"type": "document", "source": source, "citations": {"enabled": True}, **fields}


@pytest.mark.parametrize("form", [list, "\n".join], ids=["blocks", "one text"])
def test_billing_header_stays_out_of_the_prompt(shown, form):
    system = form(["x-anthropic-billing-header: cch=1a2b;", "Be brief."])
    system = system if isinstance(system, str) else [{"type": "text", "text": t} for t in system]
    expected = shown(MessagesRequest, messages=QUESTION, system="Be brief.")
    assert shown(MessagesRequest, messages=QUESTION, system=system) == expected


@pytest.mark.parametrize("content", ["w_gone", [{"type": "text", "text": "w_gone"}]])
@pytest.mark.parametrize("fields", [{"is_error": True}, {"status": "failed"}])
def test_failed_call_is_told_from_a_success(shown, content, fields):
    assert '{"error": "w_gone"}' in shown(MessagesRequest, messages=after_result(content, **fields))
    assert '{"error"' not in shown(MessagesRequest, messages=after_result(content, is_error=False))


def test_each_block_of_a_result_reaches_the_prompt(shown):
    pdf = {"type": "document", "source": {"type": "base64", "data": "JVBERg=="}}
    blocks = [{"type": "tool_reference", "tool_name": "w_tool"}, document("w_page"), pdf]
    prompt = shown(MessagesRequest, messages=after_result(blocks))
    assert [text for text in ("w_tool", "w_page", "left out") if text not in prompt] == []


@either_way
def test_documents_and_search_results_are_cited(chatting, shown, stream):
    found = {"type": "search_result", "source": "wiki", "title": "Lima"}
    found["content"] = [{"type": "text", "text": "Warm."}]
    blocks = [document("Cold.", title="Oslo"), found, {"type": "text", "text": "Which?"}]
    asked = [{"role": "user", "content": blocks}]
    script = "<co>Cold</co: 0:[0]><co> or warm</co: 0:[1]>."
    content = respond(chatting, script, stream, messages=asked).content
    assert [block.text for block in content] == ["Cold", " or warm", "."]
    (page,), (result,) = content[0].citations, content[1].citations
    assert (page.document_index, page.document_title, page.cited_text) == (0, "Oslo", "Cold.")
    assert (result.search_result_index, result.source, result.cited_text) == (0, "wiki", "Warm.")
    said = {"role": "assistant", "content": [block.model_dump() for block in content]}
    assert "Cold or warm." in shown(MessagesRequest, messages=[*asked, said, *QUESTION])


@either_way
def test_stop_reason_names_the_stop_string(chatting, stream):
    reply = respond(chatting, "Go on HALT now", stream, stop_sequences=["never", "HALT"])
    assert (reply.content[0].text, reply.stop_reason) == ("Go on ", "stop_sequence")
    assert reply.stop_sequence == "HALT"


def test_full_context_is_told_from_the_requests_own_limit(north):
    nearly_full = [{"role": "user", "content": "x" * (NORTHS_CONTEXT - 800)}]
    reasons = [
        respond(north, "y" * 400, messages=nearly_full, max_tokens=limit).stop_reason
        for limit in (5, 4000)
    ]
    assert reasons == ["max_tokens", "model_context_window_exceeded"]


def test_last_message_of_the_assistant_is_continued(north, shown):
    messages = [*QUESTION, {"role": "assistant", "content": "The sky is"}]
    assert shown(MessagesRequest, messages=messages).endswith("<|START_TEXT|>The sky is")
    assert [block.text for block in respond(north, " blue.", messages=messages).content] == [
        " blue."
    ]


@either_way
def test_hidden_thinking_returns_in_its_signature(north, shown, stream):
    hidden = {"type": "adaptive", "display": "omitted"}
    content = respond(north, "w_hm<|END_THINKING|>Hi", stream, thinking=hidden).content
    assert content[0].thinking == ""
    said = {"role": "assistant", "content": [block.model_dump() for block in content]}
    assert "w_hm<|END_THINKING|>" in shown(MessagesRequest, messages=[*QUESTION, said, *QUESTION])


def test_hosted_tool_is_not_offered_and_a_built_in_one_is_refused(shown):
    search = [{"type": "web_search_20250305", "name": "web_search"}]
    plain = shown(MessagesRequest, messages=QUESTION)
    assert shown(MessagesRequest, messages=QUESTION, tools=search) == plain
    with pytest.raises(ValueError, match="bash_20250124"):
        shown(MessagesRequest, messages=QUESTION, tools=[{"type": "bash_20250124", "name": "bash"}])
