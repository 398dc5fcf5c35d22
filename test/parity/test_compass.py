"""Cohere Compass through the stock launcher, against a transformers that has the model right."""

import contextlib
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from PIL import Image

from sglang_cohere import ConfigError, parse_spec
from sglang_cohere.cli.main import run
from sglang_cohere.evals.checkpoint import read_tensors
from sglang_cohere.evals.client import RequestError
from sglang_cohere.evals.pictures import data_url, picture
from sglang_cohere.evals.reference import Reference
from sglang_cohere.spec import with_overrides
from sglang_cohere.weights.spellings import usual_tensors
from support.compass import IMAGE, LIBRARY, CompassReference
from support.drafts import draft_flags, write_eagle_head
from support.emulated_gpu import assert_real_loop, emulating
from support.models import COMPASS, GPU_SHAPED_COMPASS, SMALL, WINDOW, soften, write_model
from support.parity import (
    BFLOAT16_MEAN_ERROR,
    FLOAT32_LARGEST_ERROR,
    INT4_MEAN_ERROR,
    INT8_MEAN_ERROR,
    ask,
    assert_matches,
    errors,
    prompt,
)
from support.servers import CHUNK, serving

slow = pytest.mark.slow
THREE_SHAPES = [picture(70, 25, 1), picture(16, 16, 2), picture(33, 90, 3)]
ABOUT_THREE = f"Here {IMAGE}{IMAGE} and then {IMAGE}: which?"


@contextlib.contextmanager
def serving_compass(path, dtype, *flags, **options):
    with serving(path, dtype, "--chunked-prefill-size", CHUNK, *flags, **options) as served:
        served.reference = CompassReference(path)
        yield served


@pytest.fixture(scope="module")
def compass(tmp_path_factory):
    """Its files are as transformers saves them."""
    folder = tmp_path_factory.mktemp("compass")
    path = CompassReference(write_model(folder / "ours", COMPASS)).save_again(folder / "saved")
    flags = ["--enable-mixed-chunk", "--max-total-tokens", 450, "--schedule-conservativeness", 0.05]
    with serving_compass(path, "float32", *flags) as served:
        yield served


def ask_about(served, text, images, new_tokens=20, **fields):
    fields = {"image_data": list(map(data_url, images)), **fields}
    reply = served.server.generate(
        text, new_tokens, return_logprob=True, top_logprobs_num=5, **fields
    )
    return reply["meta_info"]


def assert_sees(served, text, images, **fields):
    reply = ask_about(served, text, images, **fields)
    found = served.reference.errors(text, images, reply)
    print(f"{len(found)} logprobs: largest error {found.max():.2g}")
    assert found.max() <= FLOAT32_LARGEST_ERROR
    return reply


def test_text_matches_past_a_window_that_counts_the_tokens_own_key(compass):
    assert_matches(compass)
    assert compass.server.memory_usage()["token_capacity_swa"]
    replies = ask(compass.server, [prompt(40)], prompt_logprobs=True)
    for window in (WINDOW - 1, WINDOW + 1):
        assert errors(CompassReference(compass.path, sliding_window=window), replies).max() > 0.1


@pytest.mark.parametrize("size", [(1, 1), (30, 20), (150, 40), (33, 170)], ids=str)
def test_image_matches_at_its_own_resolution(compass, size):
    assert_sees(compass, f"Look: {IMAGE} What is it?", [picture(*size)])


def test_images_of_several_shapes_match_in_chunks_and_on_a_prefix_hit(compass):
    cold = assert_sees(compass, ABOUT_THREE, THREE_SHAPES)
    warm = assert_sees(compass, ABOUT_THREE + " Why?", THREE_SHAPES)
    assert warm["cached_tokens"] >= cold["prompt_tokens"] - 1 > 4 * CHUNK


def test_parity_fails_with_other_sections_or_other_deep_layers(compass):
    reply = assert_sees(compass, ABOUT_THREE, THREE_SHAPES)
    rules = COMPASS["text_config"]["rope_parameters"]
    rules = {
        **rules,
        "sliding_attention": {**rules["sliding_attention"], "mrope_section": [10, 1, 1]},
    }
    for change in (
        {"rope_parameters": rules},
        {"vision_config": {"deepstack_visual_indexes": [0, 2]}},
    ):
        wrong = CompassReference(compass.path, **change)
        assert wrong.errors(ABOUT_THREE, THREE_SHAPES, reply).max() > 0.02


def test_caches_tell_apart_two_shapes_of_the_same_pixels(compass):
    for size in ((64, 32), (32, 64)):
        assert_sees(compass, f"Flat: {IMAGE}?", [Image.new("RGB", size, "teal")])


def test_positions_hold_in_mixed_batches_and_after_a_retraction(compass):
    def is_retracted(seed):
        # With ignore_eos the scheduler would reserve room for the whole reply.
        sampling = {"temperature": 0, "max_new_tokens": 200}
        images = [picture(40 + 8 * seed, 24, seed)]
        reply = assert_sees(compass, f"{IMAGE} and", images, sampling_params=sampling)
        return reply["num_retractions"]

    with ThreadPoolExecutor(8) as pool:
        assert any(list(pool.map(is_retracted, range(8))))


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v2/chat"])
def test_chat_takes_an_image(compass, route):
    parts = [{"type": "image_url", "image_url": {"url": data_url(picture(48, 24))}}]
    message = {"role": "user", "content": [*parts, {"type": "text", "text": "Hi"}]}
    body = {"model": "x", "messages": [message], "max_tokens": 2}
    usage = compass.server.post(route, body)["usage"]
    # The BOS, two marks, two letters, and six by three tokens.
    assert (usage.get("prompt_tokens") or usage["tokens"]["input_tokens"]) == 5 + 18


@pytest.mark.parametrize(
    ("text", "size", "message"),
    [
        (IMAGE * 2, (30, 30), "1 images, but its prompt has 2"),
        (IMAGE, (900, 4), "aspect ratio"),
        (IMAGE, (300, 300), "512 tokens"),
    ],
)
def test_unusable_request_gets_a_400(compass, text, size, message):
    with pytest.raises(RequestError, match=f"400.*{message}"):
        ask_about(compass, text, [picture(*size)])


def test_video_is_refused(compass):
    with pytest.raises(RequestError, match=r"400.*neither audio nor video"):
        compass.server.generate("<|VIDEO_PAD|>", 1, video_data=[data_url(picture(16, 16))])


@slow
def test_verify_passes_from_an_environment_with_the_newer_transformers(compass, tmp_path):
    command = [sys.executable, "-m", "sglang_cohere", "verify", "--url", compass.server.url]
    command += ["--skip", "retrieval", "smoke", "--output", tmp_path / "verify.json"]
    subprocess.run(command, check=True, env={**os.environ, "PYTHONPATH": str(LIBRARY)})
    checks = json.loads((tmp_path / "verify.json").read_text())["checks"]
    assert {"image", "decode past the window"} <= {check["name"] for check in checks}


def test_plan_counts_the_tower_too(compass, capsys):
    run(["plan", str(compass.path), "--json", "--memory", "80"])
    weights = sum(tensor.numel() for _, tensor in read_tensors(compass.path))
    assert json.loads(capsys.readouterr().out)["weight_bytes"] == 2 * weights


def test_patch_kernel_that_mlx_saved_gets_its_colours_first():
    kernel = torch.randn(5, 3, 2, 4, 4)
    for saved in (kernel, kernel.movedim(1, -1)):
        ((name, found),) = usual_tensors([("model.visual.patch_embed.proj.weight", saved)])
        assert name == "vision_tower.patch_embed.proj.weight"
        assert torch.equal(found, kernel)


def test_sglangs_own_transformers_is_refused_as_a_reference(compass):
    with pytest.raises(ValueError, match="may compute Cohere Compass wrongly"):
        Reference(compass.path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rope_parameters": {"sliding_attention": {"mrope_interleaved": False}}}, "interleaved"),
        ({"rope_parameters": {"sliding_attention": {"mrope_section": [6, 6]}}}, "three shares"),
        ({"rope_parameters": {"sliding_attention": {"rope_type": "yarn"}}}, "yarn"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "one rule"),
        ({"vision_config": {"deepstack_visual_indexes": [3]}}, "deepstack_visual_indexes"),
        ({"vision_config": {"out_hidden_size": 7}}, "out_hidden_size"),
    ],
)
def test_config_that_we_would_compute_wrongly_is_refused(change, message):
    with pytest.raises(ConfigError, match=message):
        parse_spec(with_overrides(COMPASS, change))


@pytest.mark.parametrize(
    ("flags", "bound"),
    [
        pytest.param([], BFLOAT16_MEAN_ERROR, marks=slow),
        pytest.param(["--quantization", "int8"], INT8_MEAN_ERROR, marks=slow),
        (["--quantization", "int4"], INT4_MEAN_ERROR),
    ],
)
def test_narrower_weights_stay_within_their_bounds(tmp_path, flags, bound):
    with serving_compass(write_model(tmp_path, COMPASS, soften), "bfloat16", *flags) as served:
        reply = ask_about(served, ABOUT_THREE, THREE_SHAPES)
    assert served.reference.errors(ABOUT_THREE, THREE_SHAPES, reply).mean() < bound


@slow
@pytest.mark.parametrize("flags", [["--tp-size", 2], ["--pp-size", 2]], ids=str)
def test_two_ranks_match(tmp_path, flags):
    with serving_compass(write_model(tmp_path, COMPASS), "float32", *flags) as served:
        assert_sees(served, ABOUT_THREE, THREE_SHAPES)


@slow
def test_chains_of_different_lengths_keep_their_positions_after_images(tmp_path):
    head = write_eagle_head(tmp_path / "draft", SMALL)
    path = write_model(tmp_path / "model", COMPASS)

    def check(n):
        assert_sees(served, IMAGE, [picture(24 * n, 24)], new_tokens=15 * n)

    flags = draft_flags("EAGLE", head)
    with serving_compass(path, "float32", *flags) as served, ThreadPoolExecutor() as pool:
        list(pool.map(check, (1, 2, 3)))


@pytest.mark.parametrize(
    ("backend", "prefill"),
    [
        pytest.param("triton", "disabled", marks=slow),
        pytest.param("fa3", "disabled", marks=slow),
        ("fa3", "breakable"),
    ],
)
def test_emulated_gpu_matches(tmp_path, backend, prefill):
    flags = ["--attention-backend", backend, "--skip-server-warmup", "--max-total-tokens", 1024]
    flags += ["--cuda-graph-backend-prefill", prefill, "--chunked-prefill-size", 32]
    path = write_model(tmp_path, GPU_SHAPED_COMPASS)
    with serving_compass(path, "float32", *flags, env=emulating()) as served:
        assert "our Triton kernels" in served.server.log
        assert_sees(
            served, f"{IMAGE} or {IMAGE}?", [picture(40, 16), picture(16, 24)], new_tokens=4
        )
        assert_real_loop(served.server, "Decode", *["Prefill"] * (prefill != "disabled"))
