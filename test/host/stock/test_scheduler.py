"""What stops the scheduler, and what it makes of numbers that are not finite."""

import math

import pytest

from support.host.stock import mended_at
from support.host.stock_engine import Engine, SchedulerStoppedError, llama

_STAGES = "managers.scheduler_pp_mixin.SchedulerPPMixin"


def with_nan_logits(folder):
    engine = Engine(folder)
    engine.runner.model.get_parameter("model.norm.weight").data.fill_(math.nan)
    return engine


@mended_at("managers.schedule_batch.ScheduleBatch.prepare_for_extend")
def test_embeddings_beside_a_prompt_of_tokens_stop_the_scheduler(tmp_path):
    engine = Engine(llama(tmp_path), disable_radix_cache=True)
    embedded = {"input_embeds": [[0.5] * engine.scheduler.model_config.hidden_size] * 2}
    assert all(reply.is_success for reply in engine.generate_in_one_batch(embedded, embedded))
    with pytest.raises(SchedulerStoppedError, match="invalid for input of size"):
        engine.generate_in_one_batch(embedded, {"input_ids": [5, 6, 7]})


@mended_at(
    "model_executor.model_runner.ModelRunner.forward",
    "managers.scheduler_components.batch_result_processor"
    ".SchedulerBatchResultProcessor.snapshot_auxiliary_output_starts",
    f"{_STAGES}._pp_prepare_tensor_dict",
    f"{_STAGES}._pp_prep_batch_result",
)
def test_request_goes_on_with_tokens_that_are_drawn_from_nans(tmp_path):
    reply = with_nan_logits(tmp_path).generate(sampling_params={"temperature": 1})
    assert reply.json()["meta_info"]["finish_reason"]["type"] == "length"


@mended_at("managers.tokenizer_manager.TokenizerManager.generate_request")
def test_scores_that_are_not_finite_are_sent_as_null(tmp_path):
    reply = with_nan_logits(tmp_path).generate(return_logprob=True)
    assert reply.json()["meta_info"]["output_token_logprobs"][0][0] is None
