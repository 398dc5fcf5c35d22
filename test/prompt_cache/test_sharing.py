"""What later requests share with earlier ones, with no disk."""

import random
import string

import numpy as np
import pytest

from sglang_cohere.chat.apis.cohere.v2_request import ChatRequest
from sglang_cohere.chat.turn import TurnMaker
from sglang_cohere.host.scheduler.branch_points import branch_points
from support.agents.apis import APIS, reply_to
from support.chat import COMMAND_R_TEMPLATES, QUESTION, chatting_with
from support.external.published import template_text
from support.servers import FIXED_POOLS

DOCUMENTS = [{"id": "cold", "data": {"text": "Oslo is cold. " * 50}}, "Lima is mild."]


def said(role, seed, length):
    letters = random.Random(seed).choices(string.ascii_uppercase, k=length)
    return {"role": role, "content": "".join(letters)}


@pytest.mark.parametrize("env", [{}, pytest.param(FIXED_POOLS, marks=pytest.mark.slow)], ids=str)
def test_branch_points_survive_a_session_that_fills_the_pool(tmp_path, env):
    flags = ["--max-total-tokens", 4096, "--chunked-prefill-size", 64]
    flags += ["--json-model-override-args", '{"sliding_window": 256}']
    session = [said("system", 0, 500)]
    session += [said(("assistant", "user")[n % 2], n, 330) for n in range(1, 9)]

    with chatting_with(tmp_path, template_text("north-mini-code"), *flags, env=env) as served:

        def computed(messages):
            body = {"messages": messages, "max_tokens": 1}
            prompt, cached, _ = APIS[0].counts(reply_to(served, APIS[0].route, body))
            return prompt - cached

        assert computed([*session, *QUESTION]) > 3600
        assert computed([*session[:-1], *QUESTION]) < 40
        assert computed([session[0], *QUESTION]) < 40


def test_system_prompt_ends_before_the_first_question_and_the_last_turns_count_most(tokenizer):
    turns = ["SYSTEM", "SYSTEM", *["USER", "CHATBOT"] * 4]
    text = "".join(f"<|{role}_TOKEN|>a<|END_OF_TURN_TOKEN|>" for role in turns)
    tokens = np.array(tokenizer.encode(text, add_special_tokens=False))
    assert branch_points(tokens, tokenizer) == [18, 21, 6, 24, 27]
    assert branch_points(tokens[:2], tokenizer) == []


@pytest.mark.parametrize("api", [api for api in APIS if api.route != "/api/chat"], ids=type)
def test_new_question_about_the_same_documents_costs_only_itself(chatting, api):
    def computed(question, **fields):
        body = api.body([{"role": "user", "content": question}], documents=DOCUMENTS, **fields)
        prompt, cached, _ = api.counts(reply_to(chatting, api.route, body, "Yes."))
        return prompt - cached

    # This model's window is shorter than a chunk, so the second question makes the branch point.
    for opening in ("Is it cold", "Say where"):
        computed(f"{opening}, {api.route}?", documents_first=True)
    assert computed(f"{api.route}, where is it mild?", documents_first=True) < 20
    assert computed(f"Once more, {api.route}?") > 200


def test_citations_of_documents_that_come_first_resolve(chatting):
    body = {"messages": QUESTION, "documents": DOCUMENTS, "documents_first": True}
    script = "<|START_RESPONSE|>It is <co>cold</co: 0:[0]>.<|END_RESPONSE|>"
    (citation,) = reply_to(chatting, "/v2/chat", body, script)["message"]["citations"]
    assert (citation["text"], citation["sources"][0]["id"]) == ("cold", "cold")


@pytest.mark.parametrize(
    "template", ["cmd3-v1", "north-mini-code", "{% for m in messages %}{{ m.content }}{% endfor %}"]
)
def test_documents_come_before_the_question_in_each_format(tokenizer, template):
    maker = TurnMaker(template if "{" in template else template_text(template), tokenizer, 8192)
    request = ChatRequest(messages=QUESTION, documents=DOCUMENTS, documents_first=True)
    text = tokenizer.decode(request.prepare(maker).prompt_ids)
    assert text.index("Lima is mild.") < text.index(QUESTION[0]["content"])


def test_command_r_cannot_put_its_documents_first(tokenizer):
    request = ChatRequest(messages=QUESTION, documents=DOCUMENTS, documents_first=True)
    with pytest.raises(ValueError, match="documents_first cannot be used"):
        request.prepare(TurnMaker(COMMAND_R_TEMPLATES, tokenizer, 8192))
