"""Each field, block and item in the vendors' own types is honoured, declared idle, or refused."""

import ast
import inspect
import re
import typing
from pathlib import Path

import pytest

from sglang_cohere.chat import apis
from sglang_cohere.chat.apis.anthropic.request import MessagesRequest
from sglang_cohere.chat.apis.bodies import Body, Other, sentence_for
from sglang_cohere.chat.apis.cohere import v1_generate, v1_request, v2_request
from sglang_cohere.chat.apis.ollama import requests as ollama
from sglang_cohere.chat.apis.openai import chat_request, responses_request
from support.agents.apis import ask_vendor

RESPONSES = "openai.types.responses"
REQUESTS = {
    "openai.types.chat:CompletionCreateParams": chat_request.ChatRequest,
    f"{RESPONSES}:ResponseCreateParams": responses_request.ResponsesRequest,
    f"{RESPONSES}:InputTokenCountParams": responses_request.ResponsesRequest,
    f"{RESPONSES}:ResponseCompactParams": responses_request.CompactRequest,
    "anthropic.types:MessageCreateParams": MessagesRequest,
    "anthropic.types:MessageCountTokensParams": MessagesRequest,
    "anthropic.types.beta:MessageCreateParams": MessagesRequest,
    "ollama._types:ChatRequest": ollama.ChatRequest,
    "ollama._types:GenerateRequest": ollama.GenerateRequest,
    "cohere.v2.client:V2Client.chat": v2_request.ChatRequest,
    "cohere.base_client:BaseCohere.chat": v1_request.ChatRequest,
    "cohere.base_client:BaseCohere.generate": v1_generate.GenerateRequest,
}


def members_of(annotation):
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Literal:
        return [("literal", value) for value in arguments]
    if origin is dict:
        return [dict, *members_of(arguments[1])] if arguments[1] is not typing.Any else [typing.Any]
    if origin is typing.Annotated:
        arguments = arguments[:1]
    return [one for inner in arguments for one in members_of(inner)] if origin else [annotation]


def bodies_in(members):
    return [one for one in members if inspect.isclass(one) and issubclass(one, Body)]


def fields_of(body):
    fields = body.model_fields.items()
    return {
        spelling: members_of(own.annotation)
        for name, own in fields
        for spelling in (name, own.alias, *getattr(own.validation_alias, "choices", ()))
    }


def takes(body, key, tag):
    members = fields_of(body).get(key, [str])
    return not issubclass(body, Other) and (str in members or ("literal", tag) in members)


def gaps(theirs, ours, path):
    """The places in a vendor's type of which ours says nothing."""
    bodies = bodies_in(ours)
    if typing.Any in ours and not bodies:
        return  # Such a value, as a schema is, goes on whole.
    for member in theirs:
        if "literal" in member:
            if not {str, bool, ("literal", member["literal"])} & {*ours}:
                yield f"{path} = {member['literal']}"
            continue
        fields = member["fields"]
        key = "type" if "type" in fields else "role"
        for tag in [one["literal"] for one in fields.get(key, ()) if "literal" in one] or [None]:
            others = (body for body in bodies if issubclass(body, Other))
            meant = [body for body in bodies if tag is None or takes(body, key, tag)]
            if meant:
                yield from min(
                    (list(field_gaps(fields, b, f"{path}<{tag}>")) for b in meant), key=len
                )
            elif tag is None and str in ours and fields.keys() == {"value"}:
                continue  # Ollama's client wraps an image's text in a class.
            elif not any(re.fullmatch(other.expected, tag or "") for other in others):
                yield f"{path}<{tag}>"


def field_gaps(fields, body, path):
    own = fields_of(body)
    for name, theirs in fields.items():
        if name in own:
            # A tag has chosen this body already.
            if name != "type" or not any("literal" in one for one in theirs):
                yield from gaps(theirs, own[name], f"{path}.{name}")
        elif name not in body.idle and name not in body.refused:
            yield f"{path}.{name}"


def all_bodies(base=Body):
    for body in base.__subclasses__():
        yield from [body] if body.__module__.startswith("sglang_cohere.") else []
        yield from all_bodies(body)


@pytest.mark.parametrize("name", REQUESTS)
def test_nothing_in_the_vendors_request_is_dropped(name):
    theirs = ask_vendor(name, "describe", name)
    assert len(theirs[0]["fields"]) > 5
    assert sorted(set(gaps(theirs, [REQUESTS[name]], ""))) == []


def test_new_field_or_type_would_be_noticed():
    block = {"fields": {"type": [{"literal": "hologram"}]}}
    message = {"fields": {"role": [{"literal": "robot"}], "content": [block]}}
    user = {"fields": {"role": [{"literal": "user"}], "content": [block], "mood": []}}
    assert set(gaps([{"fields": {"messages": [message, user]}}], [MessagesRequest], "")) == {
        "<None>.messages<robot>",
        "<None>.messages<user>.content<hologram>",
        "<None>.messages<user>.mood",
    }


def test_each_of_sglangs_own_fields_on_chat_completions_is_accounted_for():
    from sglang.srt.entrypoints.openai.protocol import ChatCompletionRequest

    fields = dict.fromkeys(ChatCompletionRequest.model_fields, ())
    assert list(field_gaps(fields, chat_request.ChatRequest, "")) == []


def test_each_honoured_field_is_read():
    """By its name, or because its whole class goes to SGLang."""
    trees = [ast.parse(file.read_text()) for file in Path(apis.__file__).parent.rglob("*.py")]
    nodes = [node for tree in trees for node in ast.walk(tree)]
    read = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    read |= {name for node in nodes for name in getattr(node, "kwd_attrs", ())}
    read |= {one.value for node in nodes if isinstance(node, ast.Set) for one in node.elts}
    for body in all_bodies():
        read |= {*body.model_fields} if body.__name__ in ("_ForSglang", "_Sampling") else set()
    unread = {(body.__name__, name) for body in all_bodies() for name in body.model_fields}
    assert {pair for pair in unread if pair[1] not in read} == set()


def test_no_field_is_both_honoured_and_not():
    for body in all_bodies():
        assert body.model_fields.keys().isdisjoint({*body.idle, *body.refused}), body
        assert all(reason.endswith(".") for reason in body.idle.values()), body


def test_refused_field_gets_one_sentence_that_names_it():
    refusals = {(body, name) for body in all_bodies() for name in body.refused}
    assert refusals
    for body, name in refusals:
        with pytest.raises(ValueError, match=name) as refusal:
            body.model_validate({name: "a"})
        assert re.fullmatch(
            rf"{name} cannot be used, because [^\n]+\.", sentence_for(refusal.value)
        )
