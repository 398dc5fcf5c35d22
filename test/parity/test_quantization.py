"""Each width through the stock launcher, against transformers on the unrounded weights."""

import pytest
import torch

from sglang_cohere.evals.random_model import SMALL
from sglang_cohere.evals.server import StartError, serve
from support.models import COMMAND_R, WINDOW, soften, write_model
from support.parity import INT4_MEAN_ERROR, INT5_MEAN_ERROR, INT8_MEAN_ERROR, ask, errors, prompt
from support.servers import CHUNK, serving

MEAN_ERRORS = {"int8": INT8_MEAN_ERROR, "int5": INT5_MEAN_ERROR, "int4": INT4_MEAN_ERROR}


@pytest.fixture(scope="module", params=list(MEAN_ERRORS))
def quantised(request, tmp_path_factory):
    path = write_model(tmp_path_factory.mktemp(request.param), SMALL, soften)
    flags = ["--quantization", request.param, "--chunked-prefill-size", CHUNK]
    with serving(path, "float32", *flags) as served:
        yield request.param, served


def test_start_up_line_names_the_format(quantised):
    method, served = quantised
    assert f"joined, packed matrices in {method}" in served.server.log


def test_logprobs_are_as_close_as_the_rounding_allows(quantised):
    method, served = quantised
    replies = ask(served.server, [prompt(40), prompt(70)], prompt_logprobs=True)
    error = errors(served.reference, replies).mean()
    print(f"{method}: mean error {error:.3f}")
    assert MEAN_ERRORS[method] / 20 < error < MEAN_ERRORS[method]
    for window in (WINDOW - 1, WINDOW + 1):
        assert error < errors(served.reference_with(sliding_window=window), replies).mean()


def test_prefix_hit_and_batch_do_not_change_a_reply(quantised):
    _, served = quantised
    served.server.flush_cache()
    (alone,) = ask(served.server, [prompt(33)], 1)
    batch = ask(served.server, [prompt(50), prompt(33)], 1)
    assert batch[1]["cached_tokens"] == 32
    found, expected = (
        torch.tensor([row[0] for row in r["output_top_logprobs"][0]]) for r in (batch[1], alone)
    )
    torch.testing.assert_close(found, expected, atol=0.05, rtol=0)


@pytest.mark.slow
def test_int4_on_two_ranks_with_qk_norm_and_an_untied_head(tmp_path):
    flags = ["--quantization", "int4", "--tp-size", 2]
    with serving(write_model(tmp_path, COMMAND_R, soften), "bfloat16", *flags) as served:
        replies = ask(served.server, [prompt(40)], prompt_logprobs=True)
    assert errors(served.reference, replies).mean() < MEAN_ERRORS["int4"]


@pytest.mark.slow
def test_missing_tensor_is_named_while_layers_wait_for_calibration(tmp_path):
    name = "model.layers.1.self_attn.v_proj.weight"
    path = write_model(tmp_path, SMALL, lambda tensors: tensors.pop(name))
    with pytest.raises(StartError, match=f"lacks {name}"), serve(path, "--quantization", "int4"):
        pass
