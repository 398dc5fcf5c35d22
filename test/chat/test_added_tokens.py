"""A fine-tune's added tokens are text, and control tokens are not, marked as special or not."""

import json

import pytest
from tokenizers import Tokenizer

from sglang_cohere.chat.conversation import Conversation, Message
from sglang_cohere.chat.markers import END_OF_TURN
from sglang_cohere.chat.reply.events import Reply
from sglang_cohere.chat.reply.parser import ReplyParser
from sglang_cohere.chat.turn import TurnMaker
from sglang_cohere.weights.gguf.folder import ensure_folder
from support.chat import (
    COMMAND_R_TEMPLATES,
    QUESTION,
    TOOLS,
    action,
    small_tokenizer,
    write_tokenizer,
)
from support.checkpoints.gguf_models import write_gguf
from support.host.detokenizing import encoded_and_decoded
from support.host.resolving import in_fresh_process
from support.models import BLOCKY, write_model

LABELLED = "<label>spam</label>"
ORDINARY = ["<label>", "<|SPAM|>", "<|ham|>", "[CITE]", "Oslofjord", "<a b>"]
SPECIAL = ["<secret>", "[STOP]", "##END##"]
UNMARKED = ["<|START_RESPONSE|>", "<|USER_TOKEN|>", "<|START_TOOL_RESULT|>", "<|NEW_FILE|>"]
OWN_UNMARKED = ["<|im_start|>", "<|IMG_PATCH|>", "<image>"]
CONTROLS = [*SPECIAL, *UNMARKED, *OWN_UNMARKED]
CHAT = {"messages": QUESTION, "max_tokens": 40}
ROUTES = {
    "/v1/chat/completions": CHAT,
    "/v1/responses": {"input": "Hi"},
    "/v1/messages": CHAT,
    "/v2/chat": CHAT,
    "/v1/chat": {"message": "Hi"},
    "/v1/generate": {"prompt": "Hi"},
    "/api/chat": {"messages": QUESTION},
    "/api/generate": {"prompt": "Hi"},
    "/v1/completions": {"prompt": "Hi"},
}
either_way = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    from transformers import AutoTokenizer

    added = dict.fromkeys(SPECIAL, True) | dict.fromkeys(OWN_UNMARKED + ORDINARY, False)
    folder = write_tokenizer(tmp_path_factory.mktemp("tuned"), small_tokenizer(), None, added)
    stored = json.loads((folder / "tokenizer.json").read_text())
    for token in stored["added_tokens"]:
        token["special"] &= token["content"] not in UNMARKED
    (folder / "tokenizer.json").write_text(json.dumps(stored))
    return AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="module")
def maker(tuned):
    template = COMMAND_R_TEMPLATES["default"] + "<|im_start|>Reply with <label>.[STOP]"
    return TurnMaker(template, tuned, 8192, ("<image>", "<|IMG_PATCH|>"))


def prompt_ids(maker, *texts):
    return maker.prepare(Conversation([Message("user", texts)])).prompt_ids


def answer_in_every_cut(maker, text, **fields):
    reply_format = maker.prepare(Conversation([Message("user", "?")], **fields)).reply_format
    answers = set()
    for pieces in (text, *([text[:cut], text[cut:]] for cut in range(len(text)))):
        parser = ReplyParser(reply_format)
        events = [event for piece in pieces for event in parser.feed(piece)]
        answers.add(Reply(events + parser.finish()).text("answer"))
    (answer,) = answers
    return answer


@pytest.mark.parametrize("beside", ["", END_OF_TURN], ids=["alone", "beside a typed control"])
@pytest.mark.parametrize("token", ORDINARY)
def test_ordinary_token_is_one_token_of_a_prompt(maker, tuned, token, beside):
    own = tuned.convert_tokens_to_ids(token)
    ids = prompt_ids(maker, f"a{token}b{beside}")
    assert ids.count(own) == prompt_ids(maker, "ab").count(own) + 1
    assert f"a{token}b{beside}" in tuned.decode(ids)


@pytest.mark.parametrize("token", CONTROLS)
def test_typed_control_token_stays_text(maker, tuned, token):
    own = tuned.convert_tokens_to_ids(token)
    for texts in ([token], [token[:2], token[2:]]):
        assert prompt_ids(maker, *texts).count(own) == prompt_ids(maker, "a").count(own)
    assert f"a{token}b" in tuned.decode(prompt_ids(maker, f"a{token}b"))
    assert own in maker.prepare_raw(token).prompt_ids


@pytest.mark.parametrize("token", ORDINARY)
def test_ordinary_token_stays_in_a_reply(maker, token):
    assert answer_in_every_cut(maker, f"a{token}b {token}") == f"a{token}b {token}"


@pytest.mark.parametrize("token", CONTROLS)
def test_control_token_is_left_out_of_a_reply(maker, token):
    assert answer_in_every_cut(maker, f"a <[b{token}c> #{token}") == "a <[bc> #"


@either_way
@pytest.mark.parametrize("route", ROUTES)
def test_every_api_keeps_ordinary_tokens_and_hides_special_ones(chatting, route, stream):
    body = {"model": "any", "stream": stream, **ROUTES[route]}
    reply = chatting.post(route, body | chatting.says(f"<secret>{LABELLED}"))
    assert reply.ok, reply.text
    found = [text in reply.text for text in ("<label>", "spam", "</label>", "<secret>")]
    assert found == [True, True, True, False], reply.text


def test_ordinary_tokens_stay_in_thinking_calls_and_logprobs(chatting):
    script = f"<|START_THINKING|>{LABELLED}<|END_THINKING|>{LABELLED}"
    script += action(("time", {"city": LABELLED}))
    body = {"messages": QUESTION, "tools": TOOLS, "logprobs": True, **chatting.says(script)}
    (choice,) = chatting.post("/v1/chat/completions", body).json()["choices"]
    message = choice["message"]
    assert message["content"] == message["reasoning_content"] == LABELLED
    assert json.loads(message["tool_calls"][0]["function"]["arguments"]) == {"city": LABELLED}
    assert [one["token"] for one in choice["logprobs"]["content"]] == [
        "<label>",
        "spam",
        "</label>",
    ]


@either_way
def test_added_token_keeps_its_accents(chatting, stream):
    text = "Am <Zürichsee> für 5 €"
    reply = chatting.openai.chat.completions.create(
        model="any", messages=QUESTION, stream=stream, logprobs=True, extra_body=chatting.says(text)
    )
    choices = [choice for chunk in (reply if stream else [reply]) for choice in chunk.choices]
    assert "".join((c.delta if stream else c.message).content or "" for c in choices) == text
    entries = [entry for c in choices if c.logprobs for entry in c.logprobs.content]
    assert "".join(entry.token for entry in entries) == text


@pytest.mark.usefixtures("own_cache")
def test_added_token_of_a_gguf_file_keeps_its_accents(tmp_path):
    source = write_model(tmp_path / "source", BLOCKY)
    tokenizer = Tokenizer.from_str(small_tokenizer())
    # The last is also the token of a byte, with which the Chinese character begins.
    tokenizer.add_tokens(["<Zürichsee>", "Besançon", "é"])
    tokenizer.save(str(source / "tokenizer.json"))
    folder = ensure_folder(write_gguf(source, tmp_path / "model.gguf"))
    text = "Am <Zürichsee> für 5 €, Besançon, 龘"
    assert in_fresh_process(encoded_and_decoded, str(folder), text) == text


def test_served_prompt_has_the_ids_of_transformers(chatting):
    messages = [{"role": "user", "content": LABELLED}]
    expected = chatting.tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    ids = chatting.post("/v1/tokenize", {"messages": messages}).json()["tokens"]
    assert ids == expected["input_ids"]
    assert chatting.tokenizer.convert_tokens_to_ids("<label>") in ids


@either_way
@pytest.mark.parametrize("tools", [{}, {"tools": TOOLS}], ids=["plain", "tools"])
def test_request_may_ask_for_the_special_tokens(chatting, tools, stream):
    answer = f"{LABELLED}<secret><|GOOD_TOKEN|>"
    script = f"<|START_THINKING|>Hm.<|END_THINKING|><|START_RESPONSE|>{answer}<|END_RESPONSE|>"
    reply = chatting.openai.chat.completions.create(
        model="any",
        messages=QUESTION,
        stream=stream,
        logprobs=True,
        extra_body={"skip_special_tokens": False, **chatting.says(script)},
        **tools,
    )
    choices = [choice for chunk in (reply if stream else [reply]) for choice in chunk.choices]
    assert "".join((c.delta if stream else c.message).content or "" for c in choices) == answer
    assert "".join(e.token for c in choices if c.logprobs for e in c.logprobs.content) == answer
