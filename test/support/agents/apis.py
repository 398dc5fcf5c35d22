"""One conversation in the form of each API that agents use, and the parts of each reply."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from support.chat import CITY, KEY, chatting_with
from support.clients import client_program
from support.external.published import template_text

NORTHS_CONTEXT = 3000


def ask_vendor(type_name, *arguments, given=None):
    is_apart = type_name.startswith(("openai", "ollama"))
    python = client_program("python") if is_apart else sys.executable
    command = [python, "-P", Path(__file__).with_name("vendor_types.py"), *arguments]
    return json.loads(subprocess.check_output(command, input=json.dumps(given), text=True))


def events_of(reply):
    lines = (line.removeprefix("data: ") for line in reply.text.splitlines())
    return [json.loads(line) for line in lines if line.startswith("{")]


@pytest.fixture(scope="session")
def north(tmp_path_factory):
    """North's template, a KV cache smaller than the context, and the flags that change an API."""
    flags = ["--max-total-tokens", NORTHS_CONTEXT, "--allow-auto-truncate"]
    flags += ["--enable-response-store", "--incremental-streaming-output", "--admin-api-key", KEY]
    folder = tmp_path_factory.mktemp("north")
    with chatting_with(folder, template_text("north-mini-code"), *flags) as served:
        yield served


class Completions:
    route = "/v1/chat/completions"
    reply_type = "openai.types.chat:ChatCompletion"
    event_type = "openai.types.chat:ChatCompletionChunk"
    overflow = '"code": "context_length_exceeded"'
    no_reasoning = {"reasoning_effort": "none"}

    def body(self, history, **fields):
        return {"model": "any", "messages": history, "stream": False, **fields}

    def tools(self, schema=CITY, **fields):
        function = {"name": "weather", "description": "Ask.", "parameters": schema, **fields}
        return {"tools": [{"type": "function", "function": function}]}

    def limit(self, tokens):
        return {"max_tokens": tokens}

    def stop(self, text):
        return {"stop": [text]}

    def said(self, reply):
        return [reply["choices"][0]["message"]]

    def answer(self, reply):
        return self.said(reply)[0]["content"]

    def arguments(self, reply):
        return json.loads(self.said(reply)[0]["tool_calls"][0]["function"]["arguments"])

    def result(self, reply, text, image=None):
        parts = [{"type": "text", "text": text}, {"type": "image_url", "image_url": {"url": image}}]
        call_id = self.said(reply)[0]["tool_calls"][0]["id"]
        return {"role": "tool", "tool_call_id": call_id, "content": parts if image else text}

    def counts(self, reply):
        """The tokens of the prompt, those of them that were cached, and those of the reply."""
        usage = reply["usage"]
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        return usage["prompt_tokens"], cached, usage["completion_tokens"]


class Responses(Completions):
    route = "/v1/responses"
    reply_type = "openai.types.responses:Response"
    event_type = "openai.types.responses:ResponseStreamEvent"
    no_reasoning = {"reasoning": {"effort": "none"}}

    def body(self, history, **fields):
        return {"model": "any", "input": history, **fields}

    def tools(self, schema=CITY, **fields):
        function = super().tools(schema, **fields)["tools"][0]["function"]
        return {"tools": [{"type": "function", **function}]}

    def limit(self, tokens):
        return {"max_output_tokens": tokens}

    def said(self, reply):
        return reply["output"]

    def answer(self, reply):
        return reply["output"][-1]["content"][0]["text"]

    def arguments(self, reply):
        return json.loads(reply["output"][-1]["arguments"])

    def result(self, reply, text, image=None):
        parts = [{"type": "input_text", "text": text}, {"type": "input_image", "image_url": image}]
        item = {"type": "function_call_output", "call_id": reply["output"][-1]["call_id"]}
        return item | {"output": parts if image else text}

    def counts(self, reply):
        usage = reply["usage"]
        cached = usage["input_tokens_details"]["cached_tokens"]
        return usage["input_tokens"], cached, usage["output_tokens"]


class Messages(Completions):
    route = "/v1/messages"
    reply_type = "anthropic.types:Message"
    event_type = "anthropic.types:RawMessageStreamEvent"
    overflow = '"message": "prompt is too long: '
    no_reasoning = {"thinking": {"type": "disabled"}}

    def tools(self, schema=CITY, **fields):
        return {"tools": [{"name": "weather", "input_schema": schema, **fields}]}

    def stop(self, text):
        return {"stop_sequences": [text]}

    def said(self, reply):
        return [{"role": "assistant", "content": reply["content"]}]

    def answer(self, reply):
        return reply["content"][-1]["text"]

    def arguments(self, reply):
        return reply["content"][-1]["input"]

    def result(self, reply, text, image=None):
        source = {"type": "base64", "media_type": "image/png", "data": _base64_of(image)}
        parts = [{"type": "text", "text": text}, {"type": "image", "source": source}]
        block = {"type": "tool_result", "tool_use_id": reply["content"][-1]["id"]}
        return {"role": "user", "content": [block | {"content": parts if image else text}]}

    def counts(self, reply):
        usage = reply["usage"]
        cached = usage["cache_read_input_tokens"]
        return usage["input_tokens"] + cached, cached, usage["output_tokens"]


class Ollama(Completions):
    route = "/api/chat"
    reply_type = event_type = "ollama:ChatResponse"
    overflow = "prompt too long; exceeded max context length"
    no_reasoning = {"think": False}

    def limit(self, tokens):
        return {"options": {"num_predict": tokens}}

    def stop(self, text):
        return {"options": {"stop": [text]}}

    def said(self, reply):
        return [reply["message"]]

    def arguments(self, reply):
        return reply["message"]["tool_calls"][0]["function"]["arguments"]

    def result(self, reply, text, image=None):
        return {"role": "tool", "content": text, "images": image and [_base64_of(image)]}

    def counts(self, reply):
        return reply["prompt_eval_count"], reply["prompt_eval_cached_count"], reply["eval_count"]


class Cohere(Completions):
    route = "/v2/chat"
    reply_type = "cohere:V2ChatResponse"
    event_type = "cohere:V2ChatStreamResponse"
    overflow = "too many tokens"
    no_reasoning = Messages.no_reasoning
    stop = Messages.stop
    said = Ollama.said

    def answer(self, reply):
        return reply["message"]["content"][-1]["text"]

    def counts(self, reply):
        usage = reply["usage"]
        tokens = usage["tokens"]
        return tokens["input_tokens"], usage["cached_tokens"], tokens["output_tokens"]


def _base64_of(url):
    return url and url.partition(",")[2]


APIS = [Completions(), Responses(), Messages(), Ollama(), Cohere()]
each_api = pytest.mark.parametrize("api", APIS, ids=lambda api: type(api).__name__)


def reply_to(served, route, body, script=None):
    reply = served.post(route, body | ({} if script is None else served.says(script)))
    assert reply.ok, reply.text
    return events_of(reply) if body.get("stream") else reply.json()


@pytest.fixture(scope="session")
def shown(tokenizer):
    """Takes the class of a request and its fields, and gives North's prompt for it."""
    from sglang_cohere.chat.turn import TurnMaker

    maker = TurnMaker(template_text("north-mini-code"), tokenizer, 8192)
    return lambda api, **body: tokenizer.decode(api.model_validate(body).prepare(maker).prompt_ids)
