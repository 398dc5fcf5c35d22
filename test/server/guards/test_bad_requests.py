"""Requests that would stop SGLang's scheduler, or read outside a table in our kernels."""

import http.client
import json
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest

from sglang_cohere.chat.limits import MAX_DOCUMENTS, MAX_MESSAGES, MAX_NESTING, MAX_TOOLS
from sglang_cohere.evals.client import RequestError
from sglang_cohere.evals.pictures import data_url, picture
from sglang_cohere.host.http import limits
from support.parity import ask, assert_parity, prompt

HI = {"role": "user", "content": "Hi"}
ROW = [0.5] * 108


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 1


def sampling(**settings):
    return {"input_ids": [5, 6], "sampling_params": {"max_new_tokens": 2, **settings}}


def assert_refused(served, body, message, route="/generate"):
    """While another request runs, which must not notice."""
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(ask, served.server, [prompt(12)], 10)
        with pytest.raises(RequestError, match=f"answered 400.*{message}"):
            served.server.post(route, {"sampling_params": {"max_new_tokens": 1}, **body})
        assert_parity(served, other.result())


REFUSED = [
    ({"input_ids": prompt(300)}, r"300 tokens.*context length.*25\d tokens"),
    ({"text": "x" * 20_000}, "far longer than the context"),
    ({"input_ids": [5, 331]}, "token id 331"),
    ({"input_ids": [-1, 5]}, "token id -1"),
    ({"input_ids": [[5], [2**40]]}, f"token id {2**40}"),
    ({"input_ids": []}, "empty"),
    ({"input_ids": [[5], []]}, "empty"),
    ({"text": ""}, "empty"),
    ({"text": []}, "empty"),
    ({"input_embeds": [ROW]}, "input_embeds"),
    ({"text": "a", "image_data": data_url(picture(2, 2))}, "takes no images"),
    ({"text": "a", "return_logprob": True, "token_ids_logprob": [331]}, "token_ids_logprob"),
    ({"text": "a", "return_logprob": True, "token_ids_logprob": [-1]}, "token_ids_logprob"),
    ({"text": "a", "return_logprob": True, "top_logprobs_num": 332}, "top logprobs is 332"),
    ({"text": "a", "return_logprob": True, "logprob_start_len": -5}, "logprob_start_len is -5"),
    ({"text": "a", "return_hidden_states": [False]}, "return_hidden_states must be one value"),
    ({"text": ["a", "b"], "top_logprobs_num": [1]}, "one for each prompt"),
    ({"text": ["a", "b"], "token_ids_logprob": [[1]]}, "one for each prompt"),
    ({"text": "a", "positional_embed_overrides": {"a": 1}}, "positional_embed_overrides"),
    ({"text": "a", "session_params": {"id": [1]}}, "session_params.id must be a str"),
    ({"text": "a", "session_params": {"name": "a"}}, "session_params has no name"),
    (sampling(logit_bias={"331": 1}), "logit_bias"),
    (sampling(logit_bias={"-1": 1}), "logit_bias"),
    (sampling(logit_bias={"5": 1e39}), "logit_bias"),
    (sampling(top_k=2**31), "top_k"),
    (sampling(repetition_penalty=1e-40), "repetition_penalty"),
    (sampling(stop_regex="("), "stop_regex"),
    (sampling(min_new_tokens=1, stop_token_ids=[331]), "stop token id is 331"),
    (sampling(min_new_tokens=1, regex="a"), "takes no min_new_tokens"),
    (sampling(n=limits.MAX_REPLIES + 1), "replies"),
    (sampling(custom_params=nested(MAX_NESTING + 2)), "nests JSON"),
]


@pytest.mark.parametrize(("body", "message"), REFUSED, ids=lambda value: str(value)[:50])
def test_bad_request_gets_a_400_while_others_carry_on(tight, body, message):
    assert_refused(tight, body, message)


@pytest.mark.parametrize(
    ("embeds", "message"),
    [
        ([], "empty"),
        ([ROW[1:]], r"shape \(1, 107\)"),
        ([ROW, ROW[1:]], "one list of 108"),
        ([[1e30] * 108], "huge or not finite"),
        ([ROW] * 600, "600 tokens"),
    ],
    ids=["none", "narrow", "ragged", "huge", "long"],
)
def test_misshapen_embeddings_get_a_400(staged, embeds, message):
    assert_refused(staged, {"input_embeds": embeds}, message)


@pytest.mark.parametrize(
    ("route", "activities"),
    [
        ("/release_memory_occupation", None),
        ("/start_profile", ["GPU"]),
        ("/start_profile", ["CPU", "MEM"]),
        ("/start_profile", ["RPD"]),
    ],
    ids=str,
)
def test_request_for_what_only_a_gpu_has_gets_a_400(tight, route, activities):
    assert_refused(tight, {"activities": activities}, "has no GPU", route)


def test_token_ids_are_checked_on_the_openai_route_too(tight):
    assert_refused(tight, {"model": "m", "prompt": [-3]}, "token id -3", "/v1/completions")


def test_grammar_that_allows_no_token_ends_only_its_own_request(tight):
    assert_refused(tight, sampling(ebnf="root ::= root"), "grammar")


def test_huge_embedding_override_gets_a_400(tight):
    body = {"model": "m", "query": [5, 7], "items": [[8]], "label_token_ids": [9]}
    body |= {"embed_override_token_id": 7, "query_embed_overrides": [[1e38] * 108]}
    assert_refused(tight, body, "huge or not finite", "/v1/score")


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        ("/start_expert_distribution_record", {}, "recorder-mode"),
        ("/dump_expert_distribution_record", {}, "recorder-mode"),
        ("/configure_logging", {"log_requests": True, "log_requests_level": 99}, "0 to 3"),
        ("/configure_logging", {"log_level": "loud"}, "no log_level"),
        ("/start_profile", {"profile_by_stage": True}, "needs num_steps"),
        ("/start_profile", {"output_dir": __file__, "num_steps": 1}, "output_dir"),
        ("/slow_down", {"forward_sleep_time": 1e300}, "at most"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_operators_mistake_gets_a_400(tight, route, body, cause):
    assert_refused(tight, body, cause, route)


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        ("/generate", {"text": "a", "custom_labels": {"a": "b"}}, "custom_labels"),
        ("/v1/detokenize", {"tokens": [-1]}, "-1"),
        ("/v1/detokenize", {"tokens": [[5], [2**40]]}, str(2**40)),
        ("/api/chat", {"model": "m", "messages": [{"role": "robot"}]}, "role"),
        ("/api/generate", {"model": "m", "prompt": "a", "options": {"top_k": "x"}}, "top_k"),
        ("/v2/chat", {"messages": [HI] * (MAX_MESSAGES + 1)}, f"limit is {MAX_MESSAGES}"),
        ("/v1/chat/completions", {"messages": [{**HI, "content": "<" * 2**20}]}, "far longer"),
        ("/v1/tokenize", {"prompt": "\1" * 2**21}, "far longer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_odd_body_gets_a_400_and_the_server_goes_on(chatting, route, body, cause):
    reply = chatting.post(route, body)
    assert (reply.status_code, cause in reply.text) == (400, True), reply.text
    assert chatting.server.generate("a", 1)["meta_info"]["completion_tokens"] == 1


def test_body_of_countless_small_values_is_refused_unparsed(chatting):
    reply = chatting.post("/v1/chat/completions", {"messages": [{}] * 2**18})
    assert (reply.status_code, str(limits.MAX_CONTAINERS) in reply.text) == (413, True)


def test_too_many_images_are_refused(seeing):
    count = limits.MAX_IMAGES + 1
    body = {"text": seeing.processor.image_token * count, "image_data": ["unread"] * count}
    assert_refused(seeing, body, str(limits.MAX_IMAGES))


def test_huge_body_is_refused_before_it_is_sent(tight):
    connection = http.client.HTTPConnection(urlsplit(tight.server.url).netloc, timeout=30)
    headers = {"Content-Type": "application/json", "Content-Length": limits.MAX_BODY_BYTES + 1}
    connection.request("POST", "/generate", json.dumps({"text": "a"}), headers)
    assert connection.getresponse().status == 413


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v2/chat"])
@pytest.mark.parametrize("field", ["documents", "tools", "nesting"])
def test_chat_past_a_limit_gets_a_400_that_states_it(chatting, route, field):
    def tool(index, **parameters):
        return {"type": "function", "function": {"name": f"f{index}", "parameters": parameters}}

    limit, fields = {
        "documents": (MAX_DOCUMENTS, {"documents": ["a"] * (MAX_DOCUMENTS + 1)}),
        "tools": (MAX_TOOLS, {"tools": list(map(tool, range(MAX_TOOLS + 1)))}),
        "nesting": (MAX_NESTING, {"tools": [tool(0, **nested(MAX_NESTING + 2))]}),
    }[field]
    messages = [{"role": "user", "content": "Hi"}]
    reply = chatting.post(route, {"model": "m", "messages": messages, **fields})
    assert reply.status_code == 400
    assert str(limit) in reply.text.replace(",", "")
