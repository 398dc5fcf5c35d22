"""Runs in the clients' environment: one tool loop through each client, whole and streamed."""

import json
import sys

URL = sys.argv[1]
QUESTION = {"role": "user", "content": "How cold is Oslo?"}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "Ask.", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]


def with_litellm(stream, model, path):
    import litellm

    def ask(messages):
        fields = {"api_base": URL + path, "api_key": "any", "tools": TOOLS, "stream": stream}
        reply = litellm.completion(model, messages, **fields)
        return (litellm.stream_chunk_builder(list(reply)) if stream else reply).choices[0].message

    first = ask([QUESTION])
    (call,) = first.tool_calls
    result = {"role": "tool", "tool_call_id": call.id, "content": "4"}
    answer = ask([QUESTION, first.model_dump(exclude_none=True), result]).content
    return call.function.name, json.loads(call.function.arguments), answer


def with_langchain(stream, vendor):
    from langchain_cohere import ChatCohere
    from langchain_core.messages import AIMessage, ToolMessage
    from langchain_openai import ChatOpenAI

    if vendor == "cohere":
        model = ChatCohere(model="any", base_url=URL, cohere_api_key="any")
    else:
        model = ChatOpenAI(model="any", base_url=f"{URL}/v1", api_key="any")
    model = model.bind_tools([{"title": "weather", "description": "Ask.", **SCHEMA}])

    def ask(messages):
        if not stream:
            return model.invoke(messages)
        first, *rest = model.stream(messages)
        return sum(rest, first)

    first = ask([QUESTION])
    if stream and vendor == "cohere":
        # This client gives each piece of a streamed call a random id, so only its summary is whole.
        first = AIMessage(
            "", additional_kwargs={"tool_calls": first.additional_kwargs["tool_calls"]}
        )
    (call,) = first.tool_calls
    answer = ask([QUESTION, first, ToolMessage("4", tool_call_id=call["id"])]).content
    return call["name"], call["args"], answer


def with_ollama(stream):
    import ollama

    client = ollama.Client(URL)

    def ask(messages, **fields):
        reply = client.chat("command-r7b:latest", messages, stream=stream, **fields)
        parts = [chunk.message for chunk in (reply if stream else [reply])]
        texts = {k: "".join(part.get(k) or "" for part in parts) for k in ("content", "thinking")}
        calls = [call for part in parts for call in part.tool_calls or ()]
        return {"role": "assistant", "tool_calls": calls, **texts}

    first = ask([QUESTION], tools=TOOLS, think=True)
    assert (first["thinking"], first["content"]) == ("I will ask.", "")
    (call,) = first["tool_calls"]
    answer = ask([QUESTION, first, {"role": "tool", "tool_name": "weather", "content": "4"}])
    shaped = ask([QUESTION], format={"enum": ["Oslo", "Lima"]})
    assert json.loads(shaped["content"]) in ("Oslo", "Lima")
    assert "tools" in client.show(client.list().models[0].model).capabilities
    assert client.generate("any", "Hi", options={"num_predict": 3}).done_reason == "length"
    return call.function.name, call.function.arguments, answer["content"]


LOOPS = {
    "LiteLLM on Cohere's v2": (with_litellm, "cohere_chat/command-r", "/v2/chat"),
    "LiteLLM on OpenAI's": (with_litellm, "openai/any", "/v1"),
    "LiteLLM on Ollama's": (with_litellm, "ollama_chat/any", ""),
    "LangChain on Cohere's": (with_langchain, "cohere"),
    "LangChain on OpenAI's": (with_langchain, "openai"),
    "Ollama": (with_ollama,),
}

if __name__ == "__main__":
    loops = {
        name: [loop(stream, *arguments) for stream in (False, True)]
        for name, (loop, *arguments) in LOOPS.items()
    }
    print(json.dumps(loops))
