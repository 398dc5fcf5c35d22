"""The requests that SGLang takes without a check or a bound."""

import json

import pytest

from support.host.stock import mended_at
from support.host.stock_engine import TINY, Engine, SchedulerStoppedError, flags_of, llama

_MANAGER = "managers.tokenizer_manager.TokenizerManager"
_GENERATE = f"{_MANAGER}.generate_request"
_VALIDATE = f"{_MANAGER}._validate_one_request"
_START = f"{_MANAGER}.init_tokenizer_and_processor"
_APP = "entrypoints.http_server.app"


def tokenize(folder, **body):
    from sglang.srt.entrypoints.http_server import app
    from sglang.srt.entrypoints.openai.serving_tokenize import OpenAIServingTokenize

    engine = Engine(folder)
    app.state.openai_serving_tokenize = OpenAIServingTokenize(engine.manager)
    return engine.post("/v1/tokenize", body)


@mended_at(f"{_APP}.middleware_stack")
def test_page_of_another_site_may_use_a_server_without_a_key(tmp_path):
    origin = "https://other.example"
    body = {"input_ids": [5], "sampling_params": {"max_new_tokens": 1}}
    reply = Engine(tmp_path).post("/generate", body, headers={"Origin": origin})
    assert reply.is_success
    assert reply.headers["access-control-allow-origin"] in (origin, "*")


@mended_at(f"{_APP}.build_middleware_stack")
def test_key_in_anthropics_header_is_refused(tmp_path):
    engine = Engine(tmp_path, api_key="key")
    ways = ({"x-api-key": "key"}, {"Authorization": "Bearer key"})
    body = {"input_ids": [5], "sampling_params": {"max_new_tokens": 1}}
    assert [engine.post("/generate", body, headers=way).status_code for way in ways] == [401, 200]


@mended_at(_START)
def test_image_may_name_a_file_of_the_servers(tmp_path):
    from PIL import Image
    from sglang.srt.multimodal.media_io import load_image

    Image.new("RGB", (3, 2)).save(tmp_path / "private.png")
    assert flags_of(tmp_path).allow_local_media_files
    assert load_image(str(tmp_path / "private.png"))[0].size == (3, 2)


@mended_at(f"{_APP}.router.middleware_stack")
def test_body_far_larger_than_the_context_is_parsed(tmp_path):
    unread = {"text": "a" * 2**25, "lists": [[]] * 2**18}
    assert tokenize(tmp_path, prompt="a", unread=unread).is_success


@mended_at(f"{_MANAGER}.tokenizer.encode")
def test_tokenize_route_takes_a_text_far_longer_than_the_context(tmp_path):
    length = 1000 * TINY["max_position_embeddings"]
    assert tokenize(tmp_path, prompt="a" * length).json()["count"] > length


@mended_at(_GENERATE)
def test_prompt_far_longer_than_the_context_is_tokenised_whole_before_it_is_refused(tmp_path):
    length = 100 * TINY["max_position_embeddings"]
    reply = Engine(tmp_path).generate(text="a" * length)
    assert f"{length + 1} tokens" in reply.text


@mended_at(_GENERATE)
def test_replies_to_all_prompts_of_a_batch_have_no_bound_together():
    from sglang.srt.managers.io_struct import GenerateReqInput

    request = GenerateReqInput(input_ids=[[5]] * 10, sampling_params={"n": 4000})
    request.normalize_batch_and_arguments()
    assert len(request.input_ids) == 40_000


@mended_at(_GENERATE)
def test_misshapen_session_gets_a_500(tmp_path):
    assert Engine(tmp_path).generate(session_params={"unknown": 1}).status_code == 500


@mended_at(_GENERATE)
def test_each_chunk_of_a_stream_repeats_the_logprobs_before_it(tmp_path):
    settings = {"max_new_tokens": 8}
    reply = Engine(tmp_path).generate(stream=True, return_logprob=True, sampling_params=settings)
    lines = [line.removeprefix("data: ") for line in reply.text.splitlines() if "{" in line]
    counts = [len(json.loads(line)["meta_info"]["output_token_logprobs"]) for line in lines]
    assert counts[-1] == 8 < sum(counts)


@mended_at(_VALIDATE)
@pytest.mark.parametrize("token", [-1, 10 * TINY["vocab_size"]])
def test_id_outside_the_vocabulary_stops_the_scheduler(tmp_path, token):
    with pytest.raises(SchedulerStoppedError, match="IndexError"):
        Engine(tmp_path).generate(input_ids=[5, token])


@mended_at(_VALIDATE)
def test_embedding_of_the_wrong_width_stops_the_scheduler(tmp_path):
    engine = Engine(llama(tmp_path), disable_radix_cache=True)
    width = engine.scheduler.model_config.hidden_size
    assert engine.generate(input_embeds=[[0.5] * width]).is_success
    with pytest.raises(SchedulerStoppedError, match="hidden_size"):
        engine.generate(input_embeds=[[0.5] * (width - 1)])


@mended_at(_VALIDATE)
def test_empty_text_stops_the_scheduler_where_no_bos_is_added(tmp_path):
    engine = Engine(tmp_path)
    engine.manager.tokenizer.backend_tokenizer.post_processor = None
    with pytest.raises(SchedulerStoppedError, match="0 elements"):
        engine.generate(text="")


@mended_at(_VALIDATE)
def test_stop_regex_that_is_no_pattern_gets_a_500(tmp_path):
    assert Engine(tmp_path).generate(sampling_params={"stop_regex": "("}).status_code == 500


@mended_at("entrypoints.openai.serving_base.OpenAIServingBase._parse_model_parameter")
def test_tag_in_a_models_name_is_taken_for_an_adapter_although_lora_is_off(tmp_path):
    from sglang.srt.entrypoints.openai.serving_completions import OpenAIServingCompletion

    manager = Engine(tmp_path, served_model_name="command-r7b").manager
    serving = OpenAIServingCompletion(manager, None)
    assert serving._parse_model_parameter("command-r7b:latest") == ("command-r7b", "latest")
