"""The older half of Cohere's own client, and the routes that it shares with OpenAI's."""

import cohere
import openai
import pytest

from support.chat import KEY, QUESTION, action

either_way = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
WEATHER = {"name": "weather", "description": "Ask."}
WEATHER["parameter_definitions"] = {"city": {"type": "str", "required": True}}


@pytest.fixture
def client(chatting):
    return cohere.Client(KEY, base_url=chatting.server.url)


def scripted(chatting, script):
    return {"request_options": {"additional_body_parameters": chatting.says(script)}}


def chat(client, stream, **fields):
    if not stream:
        return client.chat(**fields)
    first, *events, last = client.chat_stream(**fields)
    assert (first.event_type, last.event_type) == ("stream-start", "stream-end")
    texts = (event.text for event in events if getattr(event, "text", None))
    assert "".join(texts).startswith(last.response.text)
    return last.response


@either_way
def test_tool_loop_ends_in_an_answer_that_cites_its_result(chatting, client, stream):
    script = "<|START_THINKING|>I will ask.<|END_THINKING|>" + action(("weather", {"city": "Oslo"}))
    first = chat(client, stream, message="Cold?", tools=[WEATHER], **scripted(chatting, script))
    (call,) = first.tool_calls
    assert (first.text, call.name, call.parameters) == ("I will ask.", "weather", {"city": "Oslo"})
    second = chat(
        client,
        stream,
        message="",
        tools=[WEATHER],
        chat_history=first.chat_history,
        tool_results=[{"call": call, "outputs": [{"degrees": 4}]}],
        **scripted(chatting, "It is <co>4</co: 0:[0]>."),
    )
    assert (second.text, second.finish_reason) == ("It is 4.", "COMPLETE")
    assert second.citations[0].document_ids == [second.documents[0]["id"]]
    assert second.documents[0]["degrees"] == "4"
    assert [turn.role for turn in second.chat_history] == ["USER", "CHATBOT", "TOOL", "CHATBOT"]


@either_way
def test_documents_are_cited_by_their_ids(chatting, client, stream):
    documents = [{"text": "a"}, {"id": "wiki", "text": "b"}]
    script = scripted(chatting, "In <co>Oslo</co: 0:[0,1]>.")
    (citation,) = chat(client, stream, message="Where?", documents=documents, **script).citations
    assert (citation.start, citation.text, citation.document_ids) == (3, "Oslo", ["doc_0", "wiki"])


@either_way
def test_excluded_fields_come_back_and_stay_out_of_the_prompt(chatting, client, stream):
    def ask(**fields):
        script = scripted(chatting, "In <co>Oslo</co: 0:[0]>.")
        documents = [{"text": "a", **fields}]
        return chat(client, stream, message="Where?", documents=documents, **script)

    reply = ask(url="somewhere", _excludes=["url", "absent"])
    assert reply.documents == [{"id": "doc_0", "text": "a", "url": "somewhere"}]
    assert reply.meta.tokens.input_tokens == ask().meta.tokens.input_tokens
    for excludes in ("url", [["url"]]):
        with pytest.raises(cohere.BadRequestError, match="must be a list of names"):
            ask(url="somewhere", _excludes=excludes)


def test_generate_gives_several_answers_with_likelihoods(chatting, client):
    fields = {"prompt": "Count.", "num_generations": 2, **scripted(chatting, "one two three")}
    reply = client.generate(end_sequences=[" three"], return_likelihoods="GENERATION", **fields)
    assert [one.text for one in reply.generations] == ["one two"] * 2
    assert [one.token for one in reply.generations[0].token_likelihoods] == ["one", " two"]
    *events, last = client.generate_stream(stop_sequences=[" two"], **fields)
    assert "".join(event.text for event in events if event.index == 1) == "one two"
    assert last.response.generations[0].text == "one two"


def test_tokenising_goes_there_and_back_for_cohere_and_for_sglang(chatting, client):
    ids = chatting.tokenizer.encode("Grüße 😀", add_special_tokens=False)
    assert client.tokenize(text="Grüße 😀", model="any", offline=False).tokens == ids
    assert client.detokenize(tokens=ids, model="any", offline=False).text == "Grüße 😀"
    assert chatting.post("/v1/tokenize", {"prompt": "Grüße 😀"}).json()["tokens"] == [5, *ids]


def test_default_tokenising_falls_back_to_the_server(client):
    assert client.tokenize(text="Hi there", model="any").token_strings == ["Hi", " there"]


def test_both_clients_list_the_model(chatting, client):
    (ours,) = client.models.list().models
    assert [model.id for model in chatting.openai.models.list()] == [ours.name]
    assert client.models.get(ours.name).context_length == 8192
    assert chatting.openai.models.retrieve(ours.name).id == ours.name
    with pytest.raises(openai.NotFoundError):
        chatting.openai.models.retrieve("another")


def test_what_needs_the_hosted_service_is_refused_by_name(client):
    with pytest.raises(cohere.BadRequestError, match="connectors cannot be used"):
        client.chat(message="Hi", connectors=[{"id": "web-search"}])
    with pytest.raises(cohere.BadRequestError, match="does not embed"):
        client.embed(texts=["a"], model="any")
    with pytest.raises(cohere.BadRequestError, match="does not rerank"):
        client.rerank(query="a", documents=["b"], model="any")


def test_openais_client_works_under_the_compatibility_prefix(chatting):
    client = openai.OpenAI(base_url=f"{chatting.server.url}/compatibility/v1", api_key=KEY)
    reply = client.chat.completions.create(
        model="any", messages=QUESTION, extra_body=chatting.says("Hi")
    )
    assert reply.choices[0].message.content == "Hi"
