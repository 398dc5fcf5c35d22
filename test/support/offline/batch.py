"""A user's program: sends batches and images to a vision model's engine, and prints what it got."""

import json
import sys

import sglang as sgl

from sglang_cohere import OfflineChat
from sglang_cohere.evals.pictures import data_url, picture
from support.images import ON_NOTHING, ON_WHITE

CONTEXT = 200


def asking(content, **fields):
    messages = [{"role": "user", "content": content}]
    return {"messages": messages, "max_tokens": 3, "temperature": 0, **fields}


def showing(*images):
    return asking([{"type": "image_url", "image_url": {"url": data_url(one)}} for one in images])


def in_json(schema):
    return asking("Hi", response_format={"type": "json_object", "json_schema": schema})


GOOD = [asking("Hi"), showing(ON_WHITE), in_json({"type": "object"})]
BAD = {
    "too long": asking("a" * (CONTEXT + 1)),
    "far too long": asking("a" * 100_000),
    "too long with its images": showing(*[picture(300, 300)] * 8),
    "broken image": showing(b"not an image"),
    "bad schema": in_json({"type": "no such type"}),
    "unknown field": asking("Hi", colour="red"),
    "no dictionary": "Hi",
}


def outcome(reply):
    is_error = isinstance(reply, ValueError)
    return {"index": reply.index, "error": str(reply)} if is_error else reply["message"]


if __name__ == "__main__":
    engine = sgl.Engine(model_path=sys.argv[1], context_length=CONTEXT, dtype="float32")
    chat = OfflineChat(engine)
    manager = engine.tokenizer_manager
    generate, begun = manager.generate_request, []
    manager.generate_request = lambda *args: begun.append(args) or generate(*args)
    found = {"refused": {}}
    for name, request in BAD.items():
        try:
            chat.chat_many([*GOOD, request, *GOOD])
        except ValueError as error:
            found["refused"][name] = outcome(error)
    found["begun"] = len(begun)
    found["good"] = list(map(outcome, chat.chat_many(iter(GOOD))))
    found["each"] = list(map(outcome, chat.chat_many([*BAD.values(), *GOOD], return_errors=True)))
    found["logprobs"] = [
        engine.generate(
            "<|IMG_PATCH|>",
            {"max_new_tokens": 1, "temperature": 0},
            image_data=image,
            return_logprob=True,
        )["meta_info"]["output_token_logprobs"][0][0]
        for image in (ON_WHITE, ON_NOTHING, ON_NOTHING.convert("RGB"))
    ]
    print(json.dumps(found), flush=True)
    engine.shutdown()
